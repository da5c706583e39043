"""Packs whose makers can't be trusted: the checksums are right, and the contents are not."""

import json
import os
import random
import signal
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import sidevocab
from sidevocab import Pack, SideVocabError, Term
from sidevocab.errors import PackError
from sidevocab.pack import storage

ODD_VALUES = [None, True, -1, 0, 1, 399, 10**12, 1e308, "", "../x", "\x1b[2J", [], [[]], [0, 0], {}]


@pytest.fixture
def pack(model, tokenizer):
    terms = [Term("apixaban", similar=["day"]), "心肌", "warfarin", Term("[TRADE]", control=True)]
    pack = Pack.from_terms(model, tokenizer, terms, table="clusters")
    return pack.add_terms(model, tokenizer, ["heparin"]).remove_terms(["warfarin"])


def forge(pack, folder, edit):
    """Save `pack` with checksums that hold after `edit(content, records, tensors)`."""
    files = pack.files()
    content = json.loads(files["pack.json"])
    del content["format_version"], content["sha256"]
    records = list(map(json.loads, files["terms.jsonl"].splitlines()))
    tensors = safetensors.torch.load(files["weights.safetensors"])
    edit(content, records, tensors)
    weights = safetensors.torch.save(tensors)
    content |= {"sha256": storage._checksums(content, records, weights), "format_version": 1}
    (folder / "pack.json").write_text(json.dumps(content))
    (folder / "terms.jsonl").write_text("\n".join(map(json.dumps, records)))
    (folder / "weights.safetensors").write_bytes(weights)


def spoil(value, rng):
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.85:
        spoil(value[key], rng)
    elif rng.random() < 0.2:
        del value[key]
    else:
        value[key] = rng.choice(ODD_VALUES)


def test_seeded_forgeries_are_refused_or_work(pack, model, tokenizer, tmp_path):
    rng, vocab, outcomes = random.Random(0), sidevocab.wrap(model, tokenizer), []

    def edit(content, records, tensors):
        if rng.random() < 0.7:
            return spoil(rng.choice([content, records]), rng)
        name = rng.choice(sorted(tensors))
        old = tensors.pop(name)
        changes = [old * 0, old.flatten()[:1], old.double(), old + 100, old * torch.nan, old * 1e38]
        return tensors.update({rng.choice([name, name, "7.x", "0.clusters"]): rng.choice(changes)})

    for _ in range(400):
        forge(pack, tmp_path, edit)
        try:
            name = vocab.load(tmp_path)
        except SideVocabError:
            assert not vocab.packs
            outcomes.append(False)
            continue
        ids = vocab.tokenizer.encode("we saw apixaban and heparin 心肌 [TRADE]")
        assert not model(torch.tensor([ids])).logits.isnan().any()
        assert "heparin" in vocab.tokenizer.decode(ids) and vocab.packs[name].files()
        vocab.unload(name)
        outcomes.append(True)
    assert 10 < sum(outcomes) < 200


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c, r, t: c["base"].update(name="../../secrets"), "base.name"),
        (lambda c, r, t: c["base"].update(trust_remote_code=True), "trust_remote_code"),
        (lambda c, r, t: c["base"].update(embedding_width=10**9), "embedding_width"),
        (lambda c, r, t: r[0].update(forms=[[5] * 900]), "can't spell"),
        (lambda c, r, t: r[0].update(text="x" * 201), r"1 to 200 printable.*x'\. Get a fresh copy"),
        (lambda c, r, t: r[0].update(text="a\tb"), r"printable.*tb'\. Get a fresh copy"),
        (lambda c, r, t: t.update({"7.bias": torch.ones(1)}), "no part '7'"),
        (lambda c, r, t: r[2].pop("removed"), "versions record"),
        (lambda c, r, t: t.update({"0.clusters": torch.full((5,), 2**30).int()}), "out of range"),
        (
            lambda c, r, t: (
                t.pop("0.hidden_spread") is None or t.update({"0.projected": torch.ones(9)})
            ),
            "overflow",
        ),
    ],
)
def test_each_limit_is_named(pack, model, tokenizer, tmp_path, edit, message):
    forge(pack, tmp_path, edit)
    with pytest.raises(PackError, match=message):
        sidevocab.wrap(model, tokenizer).load(tmp_path)


def test_files_are_measured_before_they_are_read_and_links_are_not_followed(pack, tmp_path):
    pack.save_pretrained(tmp_path / "pack")
    weights = tmp_path / "pack" / "weights.safetensors"
    weights.rename(tmp_path / "outside")
    weights.symlink_to(tmp_path / "outside")
    with pytest.raises(PackError, match="outside the pack"):
        Pack.from_pretrained(tmp_path / "pack")
    weights.unlink()
    weights.touch()
    os.truncate(weights, storage.MAX_BYTES[weights.name] + 1)
    with pytest.raises(PackError, match="at most"):
        Pack.from_pretrained(tmp_path / "pack")


KILLED_SAVES = """
import os, signal, sys
from sidevocab import Pack

old = Pack.from_pretrained(sys.argv[1])
for last_step in range(4):
    if not os.fork():
        steps = iter(range(last_step, -1, -1))
        os.fsync = lambda _: next(steps) or os.kill(os.getpid(), signal.SIGKILL)
        old.rollback(1).save_pretrained(sys.argv[1], overwrite=True)
    print(os.wait()[1], flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It kills a forked process.")
def test_a_kill_during_a_save_leaves_the_old_pack_whole(pack, tmp_path):
    pack.save_pretrained(tmp_path / "pack")
    command = [sys.executable, "-c", KILLED_SAVES, tmp_path / "pack"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(command, env=environment, text=True, timeout=120)
    assert output.split() == [str(int(signal.SIGKILL))] * 4
    assert Pack.from_pretrained(tmp_path / "pack").files() == pack.files()
