"""What release 0.2.0 saved still opens, and means what it did.

`format_2/` was written by that release, on the bases of `format_1/`, and is never edited.
`expected.safetensors` has the ids that it gave for `TEXT`, its logits at the last three of them,
and its greedy ids after them. `checkpoint` is step 2 of 4, and "finished" is the end of that run.
"""

import json

import pytest
import torch
from models import FORMAT_1
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import sidevocab
from sidevocab import Pack, Term, loading
from sidevocab.model.pointer_features import Context, TermTable

FORMAT_2 = FORMAT_1.with_name("format_2")
TEXT = "we saw apixaban[TRADE] for <dose> atrial fibrillation, one day 心肌梗死 xATGx"
EXPECTED = load_file(FORMAT_2 / "expected.safetensors")
PACKS = ["causal_pack", "read_only_pack", "exact_pack", "listed_pack", "masked_pack"]


def load(name, **options):
    base = FORMAT_1 / ("masked_base" if name == "masked_pack" else "causal_base")
    return sidevocab.from_pretrained(FORMAT_2 / name, base, device_map="cpu", **options)


def assert_logits(model, ids, name):
    logits = model(ids).logits[0, -3:]
    torch.testing.assert_close(logits, EXPECTED[f"{name}.logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [*PACKS, "checkpoint"])
def test_it_gives_the_same_ids_logits_and_text(name, monkeypatch):
    # Generation has gained these rules since. Without them, a saved pointer does what it did.
    monkeypatch.setattr(Context, "keep_words_whole", lambda self, positions, log_probs: log_probs)
    monkeypatch.setattr(TermTable, "respelled", lambda self, ids: ids)
    monkeypatch.setattr(TermTable, "unspaced", lambda self, ids: ids)
    vocab = load(name, **{"merge_terms": True} if name == "causal_pack" else {})
    ids = vocab.tokenizer(TEXT, return_tensors="pt").input_ids
    assert ids[0].tolist() == EXPECTED[f"{name}.ids"].tolist()
    assert_logits(vocab.model, ids, name)
    if name != "masked_pack":
        written = vocab.model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
        assert written.tolist() == EXPECTED[f"{name}.greedy"].tolist()


def test_a_built_causal_pack_merges_nothing_by_default():
    assert load("causal_pack").tokenizer.encode(TEXT) == EXPECTED["exact_pack.ids"].tolist()


@pytest.mark.parametrize("name", PACKS)
def test_a_pack_opens_whole_and_loses_nothing_when_it_is_saved_again(name, tmp_path):
    old, pack = FORMAT_2 / name, Pack.from_pretrained(FORMAT_2 / name)
    assert (pack.drafter is None) == (name in ("listed_pack", "masked_pack"))
    pack.save_pretrained(tmp_path)
    weights = (load_file(folder / "weights.safetensors") for folder in (tmp_path, old))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    terms = [(folder / "terms.jsonl").read_bytes().splitlines() for folder in (tmp_path, old)]
    assert list(map(json.loads, terms[0])) == list(map(json.loads, terms[1]))
    assert Pack.from_pretrained(tmp_path).digest == pack.digest


def test_listed_terms_keep_their_options_and_what_their_definitions_gave():
    pack = Pack.from_pretrained(FORMAT_2 / "listed_pack")
    terms = {term.text: term for term in pack.terms}
    assert "definition=1.000 (2)" in pack.versions[0].initializer  # Their texts weren't stored.
    assert terms["AF"].full_form == "atrial fibrillation"
    assert terms["[TRADE]"].control and terms["ATG"].anywhere
    assert terms["day"].lstrip and terms["day"].base_id == 282


def test_the_script_that_saved_the_checkpoint_resumes_it(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(FORMAT_1 / "causal_base").requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(FORMAT_1 / "causal_base")
    model.model.norm.requires_grad_(True)
    vocab, terms = sidevocab.wrap(model, tokenizer), ["apixaban", Term("[TRADE]", True), "<dose>"]
    vocab.load(Pack.from_terms(model, tokenizer, terms), "desk", is_trainable=True)
    ids = vocab.tokenizer.encode(TEXT)
    settings = TrainingArguments(tmp_path, max_steps=4, learning_rate=1e-2, use_cpu=True)
    trainer = Trainer(model, settings, train_dataset=[{"input_ids": ids, "labels": ids}])
    trainer.train(str(FORMAT_2 / "checkpoint"))
    assert_logits(model.eval(), torch.tensor([ids]), "finished")


def test_the_auto_classes_get_past_the_checkpoints_guards(monkeypatch):
    monkeypatch.setattr(loading, "base_name", lambda *unused: (str(FORMAT_1 / "causal_base"), None))
    model = AutoModelForCausalLM.from_pretrained(FORMAT_2 / "checkpoint")
    ids = AutoTokenizer.from_pretrained(FORMAT_2 / "checkpoint").encode(TEXT)
    assert_logits(model, torch.tensor([ids]), "checkpoint")


def test_a_tokenizer_gives_the_same_ids_and_keeps_its_settings():
    tokenizer = AutoTokenizer.from_pretrained(FORMAT_2 / "tokenizer")
    assert tokenizer.encode(TEXT) == EXPECTED["listed_pack.ids"].tolist()
    assert (tokenizer.pad_token, tokenizer.padding_side) == ("[TRADE]", "left")


def test_a_report_still_belongs_to_its_pack():
    report = sidevocab.Report.load(FORMAT_2 / "report.json")
    saved = json.loads((FORMAT_2 / "report.json").read_bytes())
    assert report.pack_digest == Pack.from_pretrained(FORMAT_2 / "causal_pack").digest
    assert len(report.terms) == len(saved["terms"]) and len(report.checks) == len(saved["checks"])
    assert report.figures.keys() == saved["figures"].keys() and report.figures["tokens"].change < 0
