import copy
import itertools
import math
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import COMMON, QUICK, domain_documents, sentences, tiny_model, tiny_tokenizer
from scoring import TextScores
from transformers import AutoModelForMaskedLM

import sidevocab
from sidevocab import Fidelity, Pack, SideVocabError, Term
from sidevocab.building import job
from sidevocab.building.merged import causal, trainer
from sidevocab.building.merged.budget import Validation, largest_within
from sidevocab.building.merged.copying import PointerFit
from sidevocab.building.teacher import FrozenModel
from sidevocab.config import BuildConfig
from sidevocab.errors import BudgetError, UnsupportedModelError
from sidevocab.evaluation import fidelity
from sidevocab.model.view import ModelView
from sidevocab.pack.account import Outcome
from sidevocab.readers.corpus import Corpus

DOCUMENTS = domain_documents(40)
PER_LAYER_EMBEDDINGS = {
    "vocab_size_per_layer_input": 512,
    "hidden_size_per_layer_input": 8,
    "global_head_dim": 16,
}


def build(model, tokenizer, **changes):
    return sidevocab.build(model, tokenizer, DOCUMENTS, progress=False, **QUICK | changes)


@pytest.fixture(scope="module")
def built():
    tokenizer = tiny_tokenizer("byte_level")
    return build(tiny_model("llama", tokenizer), tokenizer)


def bits_per_byte(model, tokenizer, texts):
    total = sum(TextScores.of(model, tokenizer, texts, len(texts)).sample_bits)
    return total / len("".join(texts).encode())


@pytest.mark.parametrize(
    ("model_type", "family", "changes"),
    [
        ("llama", "byte_level", {"num_key_value_heads": 1}),
        ("gpt2", "byte_level", {}),
        ("phi", "byte_fallback", {}),
        ("gemma2", "byte_fallback", {"final_logit_softcapping": 5.0}),
        ("cohere", "byte_level", {"logit_scale": 0.25}),
        ("gemma4_text", "byte_level", PER_LAYER_EMBEDDINGS),
    ],
)
def test_the_reported_figures_are_those_of_the_loaded_pack(model_type, family, changes):
    tokenizer = tiny_tokenizer(family)
    model = tiny_model(model_type, tokenizer, max_position_embeddings=512, **changes).train()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    pack = build(model, tokenizer, tokens=5000)
    assert all(torch.equal(before[key], value) for key, value in model.state_dict().items())
    assert all(p.requires_grad and p.grad is None for p in model.parameters()) and model.training
    assert torch.equal(torch.get_rng_state(), random_state)

    held_out, figures = Corpus.split(DOCUMENTS).held_out, pack.manifest.training.held_out
    assert figures.bytes == len("".join(held_out).encode())
    base = bits_per_byte(model.eval(), tokenizer, held_out)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack)
    assert figures.base_bits_per_byte == pytest.approx(base, abs=2e-3)
    assert figures.pack_bits_per_byte == pytest.approx(
        bits_per_byte(model, vocab.tokenizer, held_out), abs=2e-3
    )
    assert figures.tokens_saved > 40 and figures.cost < 0


@pytest.mark.parametrize("table", ["full", "clusters"])
def test_a_build_that_drops_terms_at_every_step_saves_the_weights_that_it_measured(
    model, tokenizer, tmp_path, monkeypatch, table
):
    """Terms go before joint training, for the loss, and for recall. The build is resumed, too."""
    candidates, step = [], causal.JointTraining.step

    def trim_early(student):
        candidates.extend(term.text for term in student.terms)
        return Validation(student.with_first(20), quick=True)

    def step_then_ctrl_c(stage, index):
        step(stage, index)
        if index == 1:
            signal.raise_signal(signal.SIGINT)

    def recall_trials(predictor, terms, wording=0):
        return [(True, term.text != candidates[0]) for term in terms]

    def verdicts(rates):
        return {"copied": True, "written": True, "recalled": rates.recalled.pack == 100}

    monkeypatch.setattr(trainer, "trim_early", trim_early)
    monkeypatch.setattr(causal.JointTraining, "step", step_then_ctrl_c)
    monkeypatch.setattr(Validation, "excess", lambda self, _: self.student.count - 15.1)
    monkeypatch.setattr(fidelity, "recall_trials", recall_trials)
    monkeypatch.setattr(Fidelity, "verdicts", property(verdicts))
    options = {"table": table, "initializer": "noise", "state_file": tmp_path / "state"}
    assert build(model, tokenizer, **options).interrupted
    build(model, tokenizer, **options).save_pretrained(tmp_path / "pack")
    pack = Pack.from_pretrained(tmp_path / "pack")
    assert len(candidates) == len(set(candidates)) > 20  # Resuming didn't trim again.
    assert [term.text for term in pack.terms] == candidates[1:15]

    vocab, held_out = sidevocab.wrap(model, tokenizer), Corpus.split(DOCUMENTS).held_out
    vocab.load(pack)
    assert pack.manifest.training.held_out.pack_bits_per_byte == pytest.approx(
        bits_per_byte(model, vocab.tokenizer, held_out), abs=2e-3
    )


def test_training_beats_the_same_terms_untrained(model, tokenizer, built):
    vocab = sidevocab.wrap(model, tokenizer)
    scores = []
    for name, pack in enumerate([built, Pack.from_terms(model, tokenizer, built.terms)]):
        vocab.load(pack, str(name))
        scores.append(bits_per_byte(model, vocab.tokenizer, domain_documents(5, seed=1)))
    assert scores[0] < 0.7 * scores[1]
    assert "renal artery stenosis" in [term.text for term in built.terms]
    assert len(built.terms) <= QUICK["size"]


def test_the_seed_reproduces_the_pack(model, tokenizer, built):
    with torch.no_grad():
        assert build(model, tokenizer).files() == built.files()
    assert build(model, tokenizer, seed=1).files() != built.files()


def test_keywords_override_the_config(model, tokenizer, built):
    config = BuildConfig(**QUICK, seed=1)
    pack = sidevocab.build(model, tokenizer, DOCUMENTS, config=config, seed=0, progress=False)
    assert pack.files() == built.files()


def test_validating_fewer_terms_leaves_the_student_as_it_was(model, tokenizer, monkeypatch):
    seen = []
    monkeypatch.setattr(causal.HeadFit, "step", lambda self, _: seen.append(self))
    build(model, tokenizer)
    student = seen[0].student
    before = Validation(student).held_out
    fewer = Validation(student.with_first(1))
    assert fewer.held_out.tokens_saved < before.tokens_saved
    assert Validation(student).held_out == before


def test_rounds_read_new_text_until_they_stop_helping(model, tokenizer, monkeypatch):
    gains, read = iter([1, 1, 1, 0, 1]), []

    def keep_best(self):
        self._progress.best_cost -= next(gains)

    def step(stage, index):
        stage.loss = 1.0
        if index == 0:
            read.append(
                {
                    w.teacher.index
                    for w in stage._windows()
                    if w.teacher.text is stage.side.text.train
                }
            )

    monkeypatch.setattr(trainer.Trainer, "_keep_best", keep_best)
    monkeypatch.setattr(causal.JointTraining, "step", step)
    pack = build(model, tokenizer, tokens=1000, rounds=9, max_cost=1e3, fidelity=False)
    names = [name for name in pack.manifest.training.curves if "together" in name]
    assert [name.partition(", ")[2] for name in names] == ["", "round 2", "round 3"]
    assert not read[0] & read[1] and not read[1] & read[2]


def test_more_tokens_than_can_be_stored_are_split_into_rounds(model, tokenizer, monkeypatch):
    monkeypatch.setattr(job, "_STORED_STATE_BYTES", 1200 * 3 * 4 * 32)
    training = build(model, tokenizer).manifest.training
    assert (training.settings.tokens, training.settings.rounds) == (1000, 3)
    assert "Training both sides together, round 2" in training.curves


def test_accumulating_and_checkpointing_change_only_the_rounding(model, tokenizer, built):
    frugal = build(model, tokenizer, micro_batch_tokens=1, gradient_checkpointing=True)
    assert frugal.terms == built.terms
    costs = (pack.manifest.training.held_out.cost for pack in (frugal, built))
    assert next(costs) == pytest.approx(next(costs), abs=0.2)


@pytest.mark.parametrize(
    "stage", [causal.HeadFit, causal.Distillation, causal.JointTraining, PointerFit]
)
def test_ctrl_c_keeps_a_pack_and_resuming_ends_as_an_unbroken_run(
    model, tokenizer, built, tmp_path, monkeypatch, stage
):
    step, state = stage.step, tmp_path / "state"

    def step_then_ctrl_c(self, index):
        step(self, index)
        if index == 1:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(stage, "step", step_then_ctrl_c)
        partial = build(model, tokenizer, state_file=state)
    assert (
        not partial.manifest.training.completed and b"interrupted" in partial.files()["README.md"]
    )
    with pytest.raises(SideVocabError, match="another model, corpus or settings"):
        build(model, tokenizer, state_file=state, seed=1)
    resumed = build(model, tokenizer, state_file=state)
    assert resumed.files() == built.files() and state.exists()
    resumed.save_pretrained(tmp_path / "pack")
    assert list(tmp_path.iterdir()) == [tmp_path / "pack"]


@pytest.mark.parametrize("damage", [50.0, math.nan])
def test_a_run_that_diverges_keeps_its_initial_weights(model, tokenizer, monkeypatch, damage):
    def ruin(self, index):
        self.side.weights.bias.data += damage

    for stage in (causal.HeadFit, causal.Distillation, causal.JointTraining):
        monkeypatch.setattr(stage, "step", ruin)
    pack = build(model, tokenizer)
    assert (pack.parts[0].stored["bias"] < 0).all() and pack.manifest.training.held_out.cost < 0


def test_the_head_is_not_validated_before_the_terms_can_be_read(model, tokenizer, monkeypatch):
    distil = causal.Distillation.step
    fitted = []

    def step(self, index):
        fitted.append(bool(self.side.weights.outputs.table.any()))
        distil(self, index)

    monkeypatch.setattr(causal.Distillation, "step", step)
    measure, rising = Validation._measure, itertools.count()

    def ever_worse(self, *arguments):
        figures, harms = measure(self, *arguments)
        return figures.model_copy(update={"cost": next(rising)} if self.quick else {}), harms

    monkeypatch.setattr(Validation, "_measure", ever_worse)
    build(model, tokenizer, max_cost=100)
    assert fitted[0]


def test_listed_terms_can_be_kept_at_any_cost_and_measured(model, tokenizer):
    listed = ["apixaban", "never in the text"]
    alone = build(model, tokenizer, terms=listed, size=None, max_ordinary_cost=0, keep_terms=True)
    assert [(term.text, term.uses > 0) for term in alone.terms] == [
        (listed[0], True),
        (listed[1], False),
    ]
    assert alone.manifest.training.listed_terms.tokens_saved > 5
    assert [entry.outcome for entry in alone.account] == [Outcome.ADDED, Outcome.NEVER_FOUND]
    assert alone.parts[0].stored["inputs.table"][1].any()  # It was trained on synthetic text.
    assert alone.manifest.training.ordinary.term_uses < 20
    assert b"with few uses of terms" in alone.files()["README.md"]

    both = build(model, tokenizer, terms=listed, size=5, ordinary=sentences(COMMON, 30, seed=3))
    training = both.manifest.training
    assert [term.text for term in both.terms[:2]] == listed and 2 < len(both.terms) <= 5
    assert training.listed_terms.tokens_saved < training.held_out.tokens_saved
    assert training.ordinary_text == "given"


def test_a_corpus_with_nothing_to_mine_says_what_would_help(model, tokenizer):
    with pytest.raises(BudgetError, match="more text"):
        sidevocab.build(model, tokenizer, [f"{n}" * 40 for n in range(100, 140)], **QUICK)


@pytest.mark.parametrize(("stop", "advice"), [(False, "--max-cost"), (True, "--resume")])
def test_when_nothing_fits_only_an_unfinished_build_keeps_its_state(
    model, tokenizer, tmp_path, monkeypatch, stop, advice
):
    monkeypatch.setattr(Validation, "excess", lambda *_: 1.0)
    if stop:
        monkeypatch.setattr(causal.HeadFit, "step", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(BudgetError, match=advice):
        build(model, tokenizer, state_file=tmp_path / "state")
    assert (tmp_path / "state").exists() == stop


def test_bad_requests_are_refused_before_any_work(model, tokenizer, capsys):
    for other, message in [
        (tiny_model("bert", tokenizer, auto=AutoModelForMaskedLM), "no mask token"),
        (tiny_model("roberta", tokenizer), "no causal, masked or text-to-text"),
    ]:
        with pytest.raises(UnsupportedModelError, match=message):
            sidevocab.build(other, tokenizer, DOCUMENTS)
    for options, message in [
        ({"size": 0}, "size=0"),
        ({"max_cost": -1}, "max_cost"),
        ({"sise": 5}, "sise"),
        ({"config": {"size": 5}}, "BuildConfig"),
        ({"state_file": Path(__file__, "state")}, "Can't write"),
        ({"terms": [Term("[TRADE]", control=True)]}, "from_terms"),
    ]:
        with pytest.raises(SideVocabError, match=message):
            sidevocab.build(model, tokenizer, DOCUMENTS, merge_terms=True, **options)
    assert "Generating" not in capsys.readouterr().err


@pytest.mark.parametrize("model_type", ["phi", "gemma2"])
def test_the_sliced_normalizer_has_the_true_gradient(tokenizer, model_type):
    model = tiny_model(model_type, tokenizer, vocab_size=5000, final_logit_softcapping=3.0)
    head = FrozenModel(ModelView(model, tokenizer), torch.float32).head
    device = model.to(head.module.weight.device).device
    hidden, ids = torch.randn(7, 32).mul(3).to(device).requires_grad_(), torch.arange(7).to(device)
    ours = (head.log_normalizer(hidden) - head.logits_of(hidden, ids)).mean()
    logits = model.lm_head(hidden)
    logits = 3 * torch.tanh(logits / 3) if model_type == "gemma2" else logits
    plain = torch.nn.functional.cross_entropy(logits, ids)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        torch.autograd.grad(ours, hidden), torch.autograd.grad(plain, hidden)
    )


@given(st.integers(1, 4000), st.floats(0.3, 3), st.floats(0.1, 40))
def test_the_budget_search_returns_only_a_count_that_it_saw_fit(most, power, cost_of_all):
    tried = {}

    def excess(count):
        return tried.setdefault(count, cost_of_all * (count / most) ** power - 2)

    count = largest_within(excess, 0, -2, most, tries=3)
    assert tried[count] <= 0 if count else excess(1) > 0
    assert count == most or cost_of_all > 2
    assert len(tried) < 16


def test_the_search_does_not_stall_when_the_last_terms_cost_most():
    assert largest_within(lambda count: max(0, count - 4000) / 50 - 2, 0, -2, 5000, tries=3) > 3500


def test_two_processes_build_one_pack(tmp_path):
    script = Path(__file__).with_name("two_process_build.py")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [*launcher, *address, script, tmp_path], check=True, timeout=240, env=environment
    )
    for name in ("mined", "masked", "one_window"):
        first, second = (Pack.from_pretrained(tmp_path / f"{name}{rank}") for rank in (0, 1))
        assert first.files() == second.files() and first.manifest.training.completed
        assert first.parts[0].stored["inputs.table"].any()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_terms_alone_train_on_synthetic_text(model, tokenizer):
    terms = [Term("apixaban", definition="one day"), "atrial fibrillation"]
    pack = sidevocab.build(model, tokenizer, terms=terms, **QUICK | {"size": None})
    assert b"not on real text" in pack.files()["README.md"] and not pack.terms[0].uses
    vocab, gaps, text = sidevocab.wrap(model, tokenizer), [], "we saw apixaban for the"
    teacher_logits = model(**tokenizer(text, return_tensors="pt")).logits[0, -3:]
    for name, loaded in enumerate([pack, Pack.from_terms(model, tokenizer, terms)]):
        vocab.load(loaded, str(name))
        own = model(**vocab.tokenizer(text, return_tensors="pt")).logits[0, -3:]
        gaps.append((own[:, : len(tokenizer)] - teacher_logits).norm())
    assert gaps[0] < 0.9 * gaps[1]
