"""What release 0.1.0 saved still opens, and means what it did.

`format_1/` was written by that release and is never edited. `expected.safetensors` has the ids
that it gave for `TEXT`, and its logits at the last three of them.
"""

import hashlib
import json

import pytest
import torch
from models import FORMAT_1
from peft import PeftModel
from safetensors.torch import load_file

import sidevocab
from sidevocab.pack.manifest import Manifest

TEXT = "we saw apixaban[TRADE] for atrial fibrillation, 心肌梗死"
EXPECTED = load_file(FORMAT_1 / "expected.safetensors")


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("causal_pack", "causal_base"),
        ("masked_pack", "masked_base"),
        ("checkpoint", "causal_base"),
        ("lora", "causal_base"),
    ],
)
def test_it_gives_the_same_ids_and_logits(name, base):
    options = {"merge_terms": True} if name == "causal_pack" else {}
    vocab = sidevocab.from_pretrained(FORMAT_1 / name, FORMAT_1 / base, **options)
    ids = vocab.tokenizer(TEXT, return_tensors="pt").input_ids
    assert ids[0].tolist() == EXPECTED[f"{name}.ids"].tolist()
    logits = vocab.model(ids.to(vocab.model.device)).logits[0, -3:].cpu()
    torch.testing.assert_close(logits, EXPECTED[f"{name}.logits"], atol=1e-4, rtol=0)
    assert isinstance(vocab.peft_model, PeftModel) == (name == "lora")


@pytest.mark.parametrize("name", ["checkpoint", "lora"])
def test_training_goes_on_from_the_unrounded_weights(name):
    vocab = sidevocab.from_pretrained(FORMAT_1 / name, FORMAT_1 / "causal_base", is_trainable=True)
    file = "sidevocab.safetensors" if name == "lora" else "model.safetensors"
    saved = load_file(FORMAT_1 / name / file)
    side = {key: value for key, value in vocab.model.named_parameters() if "sidevocab" in key}
    assert side and all(torch.equal(value.cpu(), saved[key]) for key, value in side.items())


def test_a_pack_keeps_its_history_and_figures():
    pack = sidevocab.Pack.from_pretrained(FORMAT_1 / "causal_pack")
    assert [version.change for version in pack.versions] == ["added", "added", "removed"]
    assert pack.rollback(2).terms[-2].text == "warfarin"
    assert pack.versions[0].training.settings.size == 8


def test_a_tokenizer_gives_the_same_ids():
    tokenizer = sidevocab.PackTokenizer.from_pretrained(FORMAT_1 / "tokenizer")
    assert tokenizer.encode(TEXT) == EXPECTED["causal_pack.ids"].tolist()


def test_a_report_still_belongs_to_its_pack():
    report = sidevocab.Report.load(FORMAT_1 / "report.json")
    assert report.pack_digest == sidevocab.Pack.from_pretrained(FORMAT_1 / "causal_pack").digest
    assert report.terms and report.figures["tokens"].change < 0


@pytest.mark.parametrize("name", ["causal_pack", "masked_pack"])
def test_a_pack_keeps_its_digest_when_it_is_saved_in_the_latest_format(name, tmp_path):
    released = hashlib.sha256((FORMAT_1 / name / "pack.json").read_bytes()).hexdigest()
    sidevocab.Pack.from_pretrained(FORMAT_1 / name).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "pack.json").read_text())["format_version"] == 3
    assert sidevocab.Pack.from_pretrained(tmp_path).digest == released


def test_a_new_field_changes_a_digest_only_when_it_is_used():
    class Later(Manifest):
        note: str = ""

    pack = sidevocab.Pack.from_pretrained(FORMAT_1 / "causal_pack")
    assert sidevocab.Pack(Later(**dict(pack.manifest)), pack.parts).digest == pack.digest
    assert sidevocab.Pack(Later(**dict(pack.manifest), note="a"), pack.parts).digest != pack.digest
