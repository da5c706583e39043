import json
import os
import random
from dataclasses import replace

import pytest
import torch
from huggingface_hub import ModelCard
from models import FORMAT_1, SMOL, real_tokenizer, tiny_model, tiny_tokenizer, unchanging_model
from transformers import AutoModelForCausalLM

import sidevocab
from sidevocab import Pack, SideVocabError, Term
from sidevocab.errors import PackError, WrongBaseError

TERMS = ["apixaban", "心肌梗死", "`<script>`", Term("[TRADE]", control=True)]


@pytest.fixture
def pack(model, tokenizer):
    return Pack.from_terms(model, tokenizer, TERMS)


@pytest.fixture
def saved(pack, tmp_path):
    pack.save_pretrained(tmp_path / "pack")
    return tmp_path / "pack"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new, 1), encoding="utf-8")


def test_a_saved_pack_comes_back_whole(pack, saved):
    loaded = Pack.from_pretrained(saved)
    assert (loaded.terms, loaded.manifest) == (pack.terms, pack.manifest)
    assert loaded.files() == contents(saved)
    lines = (saved / "terms.jsonl").read_text(encoding="utf-8").splitlines()
    assert lines[1].startswith('{"text":"心肌梗死"')


def test_the_card_says_untrained_and_shows_terms_as_code(saved):
    card = ModelCard.load(saved / "README.md")
    assert card.data.library_name == "sidevocab"
    assert "untrained" in card.text and "- `` `<script>` ``" in card.text


@pytest.mark.downloads
def test_a_pack_of_format_1_still_opens_and_means_the_same():
    pack = Pack.from_pretrained(FORMAT_1 / "smollm_pack")
    assert [(term.text, term.control) for term in pack.terms] == [
        ("apixaban", False),
        ("心肌梗死", False),
        ("[TRADE]", True),
    ]
    tokenizer = real_tokenizer(SMOL)
    vocab = sidevocab.wrap(unchanging_model(tokenizer), tokenizer)
    vocab.load(pack, merge_terms=True)
    ids = vocab.tokenizer("[TRADE] apixaban心肌梗死", return_tensors="pt").input_ids
    assert ids.tolist() == [[49156, 49152, 49155]]
    side_logits = vocab.model(ids).logits[0, -1, len(tokenizer) :].tolist()
    assert side_logits == pytest.approx(
        [-10.7964, -10.2825, -12.0394, -13.0132, -11.7764], abs=1e-3
    )


def test_terms_that_need_no_id_are_reported(model, tokenizer, caplog):
    pack = Pack.from_terms(model, tokenizer, [" apixaban ", "apixaban", "a"])
    assert [term.text for term in pack.terms] == ["apixaban"]
    assert "'a'" in caplog.text


@pytest.mark.parametrize("terms", [[], ["a"], [""], "apixaban", [7], ["a\nb"], ["x" * 201]])
def test_bad_term_lists_are_refused(model, tokenizer, terms):
    with pytest.raises(SideVocabError):
        Pack.from_terms(model, tokenizer, terms)


def test_windows_line_ends_do_no_harm(pack, saved):
    for name in ("pack.json", "terms.jsonl"):
        (saved / name).write_bytes((saved / name).read_bytes().replace(b"\n", b"\r\n"))
    assert Pack.from_pretrained(saved).terms == pack.terms


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("terms.jsonl", "apixaban", "apixabon", r"terms\.jsonl is damaged: it was changed"),
        ("pack.json", '"anchored": true', '"anchored": false', r"pack\.json is damaged"),
        ("pack.json", '"format_version": 3', '"format_version": 4', "Upgrade sidevocab"),
    ],
)
def test_an_edited_pack_is_refused(saved, name, old, new, message):
    edit(saved / name, old, new)
    with pytest.raises(PackError, match=message):
        Pack.from_pretrained(saved)


@pytest.mark.parametrize("name", ["pack.json", "terms.jsonl", "weights.safetensors"])
def test_damage_gives_a_refusal_or_the_same_pack(pack, saved, name):
    rng, whole = random.Random(0), (saved / name).read_bytes()
    refusals = 0
    for _ in range(60):
        at = rng.randrange(len(whole))
        tail = rng.choice([b"", whole[at + 1 :], bytes([rng.randrange(256)]) + whole[at + 1 :]])
        (saved / name).write_bytes(whole[:at] + tail)
        try:
            assert Pack.from_pretrained(saved).files() == pack.files()
        except PackError:
            refusals += 1
    assert refusals > 40
    (saved / name).unlink()
    with pytest.raises(PackError, match=name):
        Pack.from_pretrained(saved)


@pytest.mark.parametrize("bias", [torch.ones(1), torch.full((7,), torch.nan)])
def test_weights_that_dont_fit_are_refused_despite_their_checksum(pack, tmp_path, bias):
    (part,) = pack.parts
    part = replace(part, stored={**part.stored, "bias": bias})
    Pack(pack.manifest, (part,)).save_pretrained(tmp_path)
    with pytest.raises(PackError, match="'bias'"):
        Pack.from_pretrained(tmp_path)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(PackError, match=r"no pack at .*biomd"):
        Pack.from_pretrained(str(tmp_path / "biomd"))


def test_only_a_pack_is_ever_replaced(model, tokenizer, saved):
    other = Pack.from_terms(model, tokenizer, ["rivaroxaban"])
    with pytest.raises(PackError, match="--overwrite"):
        other.save_pretrained(saved)
    other.save_pretrained(saved, overwrite=True)
    assert contents(saved) == other.files() and list(saved.parent.iterdir()) == [saved]

    (saved / "notes.txt").write_text("mine")
    for destination in (saved, saved / "notes.txt", saved / "notes.txt" / "pack", saved.parent):
        with pytest.raises(PackError):
            other.save_pretrained(destination, overwrite=True)
    assert contents(saved) == other.files() | {"notes.txt": b"mine"}


def test_a_failed_save_leaves_the_old_pack(model, tokenizer, pack, saved, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(PackError, match="No space"):
        Pack.from_terms(model, tokenizer, ["rivaroxaban"]).save_pretrained(saved, overwrite=True)
    assert contents(saved) == pack.files() and list(saved.parent.iterdir()) == [saved]


def test_a_local_base_leaves_no_path_in_the_pack(model, tokenizer, tmp_path):
    model.save_pretrained(tmp_path / "secret_project")
    local = AutoModelForCausalLM.from_pretrained(tmp_path / "secret_project")
    files = Pack.from_terms(local, tokenizer, TERMS).files()
    assert json.loads(files["pack.json"])["base"]["name"] is None
    assert not any(b"secret_project" in content for content in files.values())


def test_another_shape_or_tokenizer_is_always_refused(pack, tokenizer):
    other_tokenizer = tiny_tokenizer("byte_fallback")
    for model, its_tokenizer, what in [
        (tiny_model("llama", tokenizer, num_hidden_layers=3), tokenizer, "layers"),
        (tiny_model("llama", other_tokenizer), other_tokenizer, "tokenizer"),
    ]:
        vocab = sidevocab.wrap(model, its_tokenizer)
        with pytest.raises(WrongBaseError, match=what):
            vocab.load(pack, allow_other_weights=True)
        assert not vocab.packs and model.config.vocab_size == len(its_tokenizer)


def round_to_bits(model, bits):
    for weight in (p.data for p in model.parameters() if p.ndim == 2):
        groups = weight.view(-1, 64)
        step = groups.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        groups.copy_((groups / step).round() * step)
    return model


@pytest.mark.downloads
def test_the_base_is_known_in_any_precision_and_its_instruct_twin_is_not():
    def load(name, dtype=torch.float32):
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    tokenizer = real_tokenizer(SMOL)
    pack = Pack.from_terms(load(SMOL), tokenizer, ["apixaban"])
    assert pack.manifest.base.name == SMOL and len(pack.manifest.base.revision) == 40
    for same in (load(SMOL, torch.float16), *(round_to_bits(load(SMOL), bits) for bits in (8, 4))):
        assert sidevocab.wrap(same, tokenizer).load(pack) == "default"

    instruct = f"{SMOL}-Instruct"
    for other in (load(instruct), round_to_bits(load(instruct), 4)):
        vocab = sidevocab.wrap(other, real_tokenizer(instruct))
        with pytest.raises(WrongBaseError, match="allow_other_weights"):
            vocab.load(pack)
        assert vocab.load(pack, allow_other_weights=True) == "default"
