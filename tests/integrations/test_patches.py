"""Other libraries patch the same classes and objects, and rename what we patch."""

import inspect
import subprocess
import sys
import weakref

import pytest
import torch
import trl.trainer.dpo_trainer
from models import save_base
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTuner
from torch.nn.utils import parametrize

import sidevocab
from sidevocab import SideVocabError
from sidevocab.integrations.patches import VERSIONS, Installer, installer


def recording(function, calls):
    def patch(*args, **kwargs):
        calls.append(function)
        return function(*args, **kwargs)

    return patch


def test_a_later_patch_of_a_class_stays_and_ours_falls_silent(model, tokenizer, monkeypatch):
    user, ours, theirs = sidevocab.wrap(model, tokenizer).patched, [], []
    table = {"PeftModel.get_base_model": lambda *args: ours.append(args)}
    patches = Installer({"peft.peft_model": table})
    monkeypatch.setattr(PeftModel, "get_base_model", lambda model: "the original")
    patches.add(user)
    PeftModel.get_base_model = later = recording(PeftModel.get_base_model, theirs)
    patches.remove(weakref.ref(user))
    assert PeftModel.get_base_model is later and later(model) == "the original" and not ours

    patches.add(user)
    PeftModel.get_base_model(model)
    assert PeftModel.get_base_model(None) == "the original"
    patches.remove(weakref.ref(user))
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


@pytest.fixture
def changed_library(model, tokenizer):
    """Lets a test change a library, and then install the patches on it."""
    sidevocab.wrap(model, tokenizer)
    installer.uninstall()
    with pytest.MonkeyPatch.context() as change:
        yield change
        installer.uninstall()
    installer.install()


@pytest.mark.parametrize("name", ["use_adapter", "create_model_from_path"])
def test_a_trainer_whose_function_was_renamed_is_refused(model, changed_library, name):
    changed_library.delattr(trl.trainer.dpo_trainer, name)
    with pytest.warns(UserWarning, match=f"has no {name}"):
        installer.install()
    with pytest.raises(SideVocabError, match=name):
        trl.DPOTrainer(model)


def test_peft_is_refused_if_a_function_was_renamed(model, changed_library):
    changed_library.delattr(BaseTuner, "inject_adapter")
    with pytest.warns(UserWarning, match="has no BaseTuner.inject_adapter"):
        installer.install()
    with pytest.raises(SideVocabError, match="inject_adapter"):
        get_peft_model(model, LoraConfig())


def test_a_version_out_of_bounds_is_refused(model, changed_library):
    changed_library.setitem(VERSIONS, "trl", "<1")
    with pytest.warns(UserWarning, match="trl<1"):
        installer.install()
    with pytest.raises(SideVocabError, match="pip install 'trl<1'"):
        trl.DPOTrainer(model)


ONLY_WHILE_WRAPPED = """
import sys

import sidevocab
from transformers import AutoConfig

assert not [finder for finder in sys.meta_path if "sidevocab" in repr(finder)]
assert AutoConfig.from_pretrained(sys.argv[1]).model_type == "sidevocab"

from sidevocab.integrations.patches import installer

assert installer not in sys.meta_path
vocab = sidevocab.from_pretrained(*sys.argv[1:])
from transformers import FillMaskPipeline

patched = FillMaskPipeline.postprocess
vocab.unwrap()
assert FillMaskPipeline.postprocess is patched.__wrapped__ and installer not in sys.meta_path
"""


def test_the_process_is_left_alone_until_a_model_is_wrapped(model, tokenizer, tmp_path):
    save_base(model, tokenizer, tmp_path / "base")
    sidevocab.wrap(model, tokenizer).model.save_pretrained(tmp_path / "saved")
    command = [sys.executable, "-c", ONLY_WHILE_WRAPPED, tmp_path / "saved", tmp_path / "base"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
