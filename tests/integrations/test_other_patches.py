"""Other libraries patch the same classes and objects, and rename what we wrap."""

import inspect

import pytest
import torch
import trl.trainer.dpo_trainer
from peft import PeftModel
from torch.nn.utils import parametrize

import sidevocab
from sidevocab import SideVocabError
from sidevocab.integrations.library import LibraryPatches
from sidevocab.integrations.trl import TrlIntegration


def recording(function, calls):
    def patch(*args, **kwargs):
        calls.append(function)
        return function(*args, **kwargs)

    return patch


def test_a_later_patch_of_a_class_stays_and_ours_falls_silent(monkeypatch):
    patches, ours, theirs = LibraryPatches(), [], []
    patches.around("peft.peft_model", "PeftModel.get_base_model")(lambda *args: ours.append(args))
    monkeypatch.setattr(PeftModel, "get_base_model", lambda model: "the original")
    patches.add(patches)
    PeftModel.get_base_model = later = recording(PeftModel.get_base_model, theirs)
    patches.remove(patches)
    assert PeftModel.get_base_model is later and later(None) == "the original" and not ours

    patches.add(patches)
    PeftModel.get_base_model(None)
    patches.remove(patches)
    assert len(ours) == 1 and PeftModel.get_base_model is later


def test_a_later_patch_of_a_model_stays_and_calls_its_own_method(model, tokenizer, tmp_path):
    vocab, calls = sidevocab.wrap(model, tokenizer), []
    assert "save_directory" in inspect.signature(model.save_pretrained).parameters
    model.save_pretrained = recording(model.save_pretrained, calls)
    vocab.unwrap().save_pretrained(tmp_path)
    assert calls and not (tmp_path / "sidevocab.json").exists()


def test_an_earlier_patch_of_a_model_comes_back(model, tokenizer):
    model.generate = earlier = recording(model.generate, [])
    assert sidevocab.wrap(model, tokenizer).unwrap().generate is earlier


def test_a_class_that_the_head_was_given_later_stays(model, tokenizer):
    vocab, ids = sidevocab.wrap(model, tokenizer), torch.tensor([[5, 6]])
    parametrize.register_parametrization(model.lm_head, "weight", torch.nn.Tanh())
    expected = model(ids).logits
    torch.testing.assert_close(vocab.unwrap()(ids).logits, expected)


@pytest.mark.parametrize("name", ["use_adapter", "add_fused_lm_head", "create_model_from_path"])
def test_a_trainer_whose_function_was_renamed_is_refused(model, tokenizer, monkeypatch, name):
    others = TrlIntegration.patches.users  # Other tests' models keep the patches in place.
    for other in others:
        other.detach()
    monkeypatch.delattr(trl.trainer.dpo_trainer, name)
    with pytest.warns(UserWarning, match=f"has no {name}"):
        vocab = sidevocab.wrap(model, tokenizer)
    with pytest.raises(SideVocabError, match=name):
        trl.DPOTrainer(model)
    vocab.unwrap()
    monkeypatch.undo()
    for other in others:
        other.attach()
