"""A sentence encoder with a pack: its trainer, and loading what it saved."""

import json

import pytest
import torch
from datasets import Dataset
from models import masked_tokenizer, save_base, tiny_model
from peft import LoraConfig, PeftModel, get_peft_model
from sentence_transformers import (
    CrossEncoder,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Dense
from transformers import AutoModel

import sidevocab
from sidevocab import Pack, SideVocabError, Term, loading

PAIRS = {
    "anchor": ["[QRY] apixaban", "[QRY] one day", "[QRY] we saw", "[QRY] it is not"],
    "positive": ["they had apixaban", "a day", "we saw that", "but it is"],
}


@pytest.fixture
def base(tmp_path):
    tokenizer = masked_tokenizer()
    save_base(tiny_model("bert", tokenizer, auto=AutoModel), tokenizer, tmp_path / "base")
    return tmp_path / "base"


def with_pack(encoder):
    pack = Pack.from_terms(encoder, encoder.tokenizer, [Term("[QRY]", control=True), "apixaban"])
    sidevocab.wrap(encoder, encoder.tokenizer).load(pack, "search", is_trainable=True)
    return encoder


def new_encoder(base, adapter=None):
    torch.manual_seed(0)
    encoder = SentenceTransformer(str(base), device="cpu", local_files_only=True)
    encoder.append(Dense(32, 8))
    encoder.max_seq_length, encoder.prompts = 9, {"query": "[QRY] "}
    with_pack(encoder)
    lora = LoraConfig(target_modules=["query"], r=2)
    if adapter == "add_adapter":
        encoder.add_adapter(lora)
    if adapter == "get_peft_model":
        encoder[0].model = get_peft_model(encoder[0].model, lora)
    return encoder


def trainer(encoder, folder, **changes):
    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2} | changes
    data = Dataset.from_dict(PAIRS)
    return SentenceTransformerTrainer(
        encoder,
        SentenceTransformerTrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings),
        data,
        data,
        MultipleNegativesRankingLoss(encoder),
    )


def embeddings(encoder):
    return encoder.encode(PAIRS["positive"], prompt_name="query", convert_to_tensor=True).cpu()


@pytest.mark.parametrize("adapter", ["add_adapter", "get_peft_model"])
def test_the_trainer_trains_the_pack_resumes_and_saves_an_encoder(base, tmp_path, adapter):
    whole, resumed = new_encoder(base, adapter), new_encoder(base, adapter)
    trainer(whole, tmp_path / "whole").train()
    trainer(resumed, tmp_path / "resumed").train(str(tmp_path / "whole" / "checkpoint-2"))
    assert whole.sidevocab.packs["search"].trained
    torch.testing.assert_close(embeddings(resumed), embeddings(whole))

    reloaded = sidevocab.from_pretrained(
        tmp_path / "whole" / "checkpoint-4", base, is_trainable=True
    )
    assert type(reloaded) is SentenceTransformer and reloaded.max_seq_length == 9
    assert reloaded.tokenizer is reloaded.sidevocab.tokenizer
    assert isinstance(reloaded[0].model, PeftModel) == (adapter == "get_peft_model")
    torch.testing.assert_close(embeddings(reloaded), embeddings(whole))
    reloaded.save(str(tmp_path / "again"))
    again = sidevocab.from_pretrained(tmp_path / "again", base)
    torch.testing.assert_close(embeddings(again), embeddings(whole))


def test_the_best_checkpoint_is_loaded_at_the_end(base, tmp_path):
    encoder = new_encoder(base)
    worst = {"metric_for_best_model": "loss", "greater_is_better": True, "eval_steps": 2}
    trainer(encoder, tmp_path, load_best_model_at_end=True, eval_strategy="steps", **worst).train()
    early, late = (sidevocab.from_pretrained(tmp_path / f"checkpoint-{n}", base) for n in (2, 4))
    torch.testing.assert_close(embeddings(encoder), embeddings(early))
    assert not torch.allclose(embeddings(encoder), embeddings(late))


def test_the_librarys_own_loader_needs_a_base_that_it_can_find(base, tmp_path, monkeypatch):
    encoder, folder = new_encoder(base), str(tmp_path / "saved")
    encoder.save(folder)
    with pytest.raises(SideVocabError, match=r"sidevocab\.from_pretrained"):
        SentenceTransformer(folder, local_files_only=True)
    monkeypatch.setattr(loading, "base_name", lambda *unused: (str(base), None))
    reloaded = SentenceTransformer(folder, device="cpu", local_files_only=True)
    torch.testing.assert_close(embeddings(reloaded), embeddings(encoder))


def test_a_cross_encoder_comes_back_as_one(base, tmp_path):
    encoder = with_pack(CrossEncoder(str(base), device="cpu", local_files_only=True))
    encoder.save(str(tmp_path / "saved"))
    reloaded, pair = sidevocab.from_pretrained(tmp_path / "saved", base), ("[QRY] a", "apixaban")
    assert type(reloaded) is CrossEncoder
    assert reloaded.predict([pair]) == pytest.approx(encoder.predict([pair]))


@pytest.mark.parametrize("position", [0, 1])
def test_no_module_is_imported_from_outside_the_library(base, tmp_path, position):
    new_encoder(base).save(str(tmp_path / "saved"))
    listing = tmp_path / "saved" / "modules.json"
    modules = json.loads(listing.read_bytes())
    modules[position]["type"] = "my_modules.Custom"
    listing.write_text(json.dumps(modules))
    with pytest.raises(SideVocabError, match="Build the encoder yourself"):
        sidevocab.from_pretrained(tmp_path / "saved", base)
