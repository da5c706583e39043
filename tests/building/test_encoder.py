import copy
import random
import re
import signal
from statistics import fmean

import pytest
import torch
from models import COMMON, masked_tokenizer, sentences, tiny_model, tiny_tokenizer, with_bias
from transformers import AutoModelForMaskedLM, pipeline

import sidevocab
from sidevocab import BuildConfig, Outcome, Pack, SideVocabError, Term
from sidevocab.building.job import Job
from sidevocab.building.merged import encoder
from sidevocab.building.merged.encoder import HeadStage, InputStage
from sidevocab.building.merged.encoder_data import MaskedStudent
from sidevocab.distributed import Distributed
from sidevocab.errors import BudgetError
from sidevocab.evaluation import losses
from sidevocab.evaluation.predictor import MEASURING_RATES, MaskRates, draw_masks
from sidevocab.generation.fill_mask import fill_masks
from sidevocab.model.view import ModelView
from sidevocab.readers.corpus import Corpus

# Each term has a neighbour of its own. The base doesn't know 肌 or 梗.
PHRASES = ["with apixaban for", "had renal stenosis on", "心肌", "梗死"]
QUICK = {"tokens": 6000, "precision": "float32", "progress": False}
QUICK |= {"max_cost": 50, "max_ordinary_cost": 50}


def documents(count, seed=0):
    rng = random.Random(seed)
    words = COMMON + PHRASES * 2
    return [" ".join(rng.choices(words, k=rng.randint(10, 20))) + "." for _ in range(count)]


DOCUMENTS = documents(240)
TERMS = ["apixaban", "renal stenosis", "肌", "梗"]


def masked_model(model_type="bert", tokenizer=None, **changes):
    tokenizer = tokenizer or masked_tokenizer()
    changes |= {"auto": AutoModelForMaskedLM, "pad_token_id": tokenizer.pad_token_id}
    return tiny_model(model_type, tokenizer, initializer_range=0.3, **changes), tokenizer


def build(model, tokenizer, **changes):
    return sidevocab.build(model, tokenizer, DOCUMENTS, **QUICK | changes)


@pytest.fixture(scope="module")
def built():
    return build(*masked_model())


@pytest.fixture(scope="module")
def unguarded():
    """Its head isn't held down outside the domain, which a random base can hardly tell apart."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoder, "_OUT_OF_DOMAIN_MARGIN", -100)
        return build(*masked_model())


def test_unknown_characters_and_whole_terms_are_mined(built):
    texts = [term.text for term in built.terms]
    assert set(texts[:2]) == {"肌", "梗"}
    assert not {word for text in texts for word in (text.split()[0], text.split()[-1])} & {*COMMON}
    figures = built.manifest.training.held_out
    assert figures.base_unknowns > 10 and figures.pack_unknowns == 0
    assert built.manifest.training.ordinary_text == "written by the base"
    assert not built.manifest.anchored
    assert all(label in built.files()["README.md"] for label in (b"Masked loss", b"Neighbours'"))


def test_side_logits_are_low_on_text_that_is_unlike_the_domain(built, unguarded):
    vocab = sidevocab.wrap(*masked_model())
    vocab.load(built, "built")
    vocab.load(unguarded, "unguarded")
    rng = random.Random(0)
    texts = [" ".join(rng.sample([*"qzxjkvwyfg", *["[MASK]"] * 3], 13)) for _ in range(20)]

    def share_of_terms(name):
        with vocab.request(texts, name) as inputs:
            probabilities = vocab.model(**inputs).logits.softmax(-1)
        at_masks = probabilities[inputs.input_ids == vocab.tokenizer.mask_token_id]
        return at_masks[:, vocab.router.side_start :].sum(-1).mean()

    assert share_of_terms("built") < share_of_terms("unguarded") / 2


def test_a_masked_pack_opens_with_its_figures(built, tmp_path):
    built.save_pretrained(tmp_path / "pack")
    assert Pack.from_pretrained(tmp_path / "pack").manifest == built.manifest


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("bert", {}),
        ("roberta", {}),  # Positions are counted from what isn't padding.
        ("albert", {"embedding_size": 16}),  # No stack of layers.
        ("esm", {"mask_token_id": 4}),  # A bias outside the head.
        ("rembert", {"input_embedding_size": 16, "output_embedding_size": 24}),
    ],
)
def test_the_reported_losses_are_those_of_the_base_and_the_loaded_pack(
    model_type, changes, monkeypatch
):
    model, tokenizer = masked_model(model_type, **changes)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    before, seen, score = copy.deepcopy(model.state_dict()), {}, losses._score_masked

    def spy(predictor, passages):
        for passage in passages:
            ids, generator = predictor.encoder.encode(passage.text), losses._generator_for(passage)
            seen[passage] = predictor.encoder.example(ids, MEASURING_RATES, generator)
        return score(predictor, passages)

    monkeypatch.setattr(losses, "_score_masked", spy)
    pack = build(model, tokenizer, terms=TERMS, tokens=2000, keep_terms=True)
    assert all(torch.equal(before[key], value) for key, value in model.state_dict().items())
    held_out = " ".join(Corpus.split(DOCUMENTS).held_out)
    seen = {window: example for window, example in seen.items() if window.text in held_out}

    base, vocab = copy.deepcopy(model), sidevocab.wrap(model, tokenizer)
    start = vocab.ids(vocab.load(pack)).start
    base_losses, pack_losses, weights = [], [], []
    for window, example in seen.items():
        assert example.labels.tolist() == vocab.tokenizer.encode(window.text)
        at = example.is_masked & (example.labels < start)
        base_logits = base(example.base_ids[None]).logits[0, example.base_places[at]]
        pack_logits = model(example.ids[None]).logits[0, at]
        weights += (window.weight * example.mask_weights[at]).tolist()
        for found, logits in ((base_losses, base_logits), (pack_losses, pack_logits)):
            found += (-logits.log_softmax(-1)).gather(1, example.labels[at, None])[:, 0].tolist()
    figures = pack.manifest.training.held_out
    assert figures.masked_tokens == len(weights) > figures.neighbours.masked_tokens > 10
    assert figures.base_loss == pytest.approx(fmean(base_losses, weights), abs=2e-3)
    assert figures.pack_loss == pytest.approx(fmean(pack_losses, weights), abs=2e-3)


def test_weighted_masks_stand_for_every_base_token_alike():
    is_term = torch.arange(100_000) % 10 == 0
    weights = draw_masks(
        is_term, is_term & False, MEASURING_RATES, torch.Generator().manual_seed(0)
    )
    assert weights.view(-1, 10).mean(0).tolist() == pytest.approx([0] + [1] * 9, abs=0.08)


def test_an_example_spells_the_base_tokens_and_masks_only_neighbours(monkeypatch):
    model, tokenizer = masked_model()
    seen = []
    monkeypatch.setattr(InputStage, "step", lambda self, _: seen.append(self))
    build(model, tokenizer, terms=TERMS, tokens=1000, keep_terms=True)
    maker, windows = seen[0].student.encoder, seen[0].student.data.train
    generator = torch.Generator().manual_seed(0)
    assert windows
    for window in windows:
        unmasked = maker.example(maker.encode(window.text))
        assert unmasked.base_ids.tolist() == tokenizer.encode(window.text)
        example = maker.example(maker.encode(window.text), MaskRates(0, 1, 0), generator)
        is_term = (example.labels >= len(tokenizer)).tolist()
        inner = range(1, len(is_term) - 1)
        expected = [(is_term[i - 1] or is_term[i + 1]) and not is_term[i] for i in inner]
        assert example.is_masked.tolist() == [False, *expected, False]


def pairs(first, second, count, seed):
    """Short texts in which `first` always follows 心, and `second` always follows 死."""
    rng = random.Random(seed)
    endings = (rng.choice([f"心{first}", f"死{second}"]) for _ in range(count))
    return [f"{' '.join(rng.choices(COMMON, k=2))} {ending}" for ending in endings]


def test_an_unknown_character_is_learned_from_its_contexts():
    tokenizer = masked_tokenizer()
    model = tiny_model("bert", tokenizer, auto=AutoModelForMaskedLM, pad_token_id=0)

    def loss(tokenizer, texts):
        ids = tokenizer(texts, return_tensors="pt").input_ids
        logits = model(ids.index_fill(1, torch.tensor(3), tokenizer.mask_token_id)).logits
        return torch.nn.functional.cross_entropy(logits[:, 3], ids[:, 3])

    # The base learns the rule on letters that it knows. To it, 肌 and 梗 are the same token.
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for seed in range(60):
        loss(tokenizer, pairs("q", "z", 16, seed)).backward()
        optimizer.step()
        optimizer.zero_grad()
    unseen = pairs("肌", "梗", 50, seed=1)
    assert loss(tokenizer, unseen) > 0.6

    pack = sidevocab.build(
        model, tokenizer, pairs("肌", "梗", 200, seed=0), terms=["肌", "梗"], **QUICK
    )
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack)
    assert loss(vocab.tokenizer, unseen) < 0.3
    guesses = [fill_masks(vocab, f"we saw {cue}[MASK]", 1, terms_only=True) for cue in "心死"]
    assert [guess.text for ((guess,),) in guesses] == ["肌", "梗"]


def test_one_mask_is_filled_with_a_whole_term(built):
    model, tokenizer = masked_model()
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(built)
    first, second = fill_masks(vocab, "we saw [MASK] for one <mask> day", 3, terms_only=True)
    assert first != second and len(first) == 3 and all(guess.is_term for guess in first)

    text = "we saw [MASK] for one day"
    theirs = pipeline("fill-mask", model=model, tokenizer=vocab.tokenizer)(
        text, top_k=len(vocab.tokenizer)
    )
    (ours,) = fill_masks(vocab, text, 200)
    assert {guess.text: guess.probability for guess in ours}["apixaban"] == pytest.approx(
        next(guess["score"] for guess in theirs if guess["token_str"] == "apixaban")
    )
    for bad, message in [("no gap", "no mask"), ("[MASK] " * 300, "context of 256")]:
        with pytest.raises(SideVocabError, match=message):
            fill_masks(vocab, bad)


def test_terms_are_about_as_likely_as_they_are_frequent(unguarded):
    model, tokenizer = masked_model()
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(unguarded)
    inputs = vocab.tokenizer(documents(60, seed=1), padding=True, return_tensors="pt")
    is_text = inputs.input_ids > tokenizer.mask_token_id
    share = (inputs.input_ids[is_text] >= len(tokenizer)).float().mean()
    at = is_text & (torch.rand(is_text.shape, generator=torch.manual_seed(0)) < 0.15)
    inputs.input_ids[at] = tokenizer.mask_token_id
    expected = model(**inputs).logits[at].softmax(-1)[:, len(tokenizer) :].sum(-1).mean()
    assert 0.6 * share < expected < 1.5 * share


def test_given_ordinary_text_is_measured_all_over():
    ordinary = sentences([*COMMON, "apixaban"], 40, seed=2)
    training = build(*masked_model(), ordinary=ordinary).manifest.training
    assert training.ordinary_text == "given"
    assert training.ordinary.masked_tokens > 2 * training.ordinary.term_uses


def test_a_cost_that_rests_on_a_few_masks_fits_no_budget():
    with pytest.raises(BudgetError, match="too seldom"):
        sidevocab.build(*masked_model(), DOCUMENTS[:40], **QUICK)
    pack = sidevocab.build(*masked_model(), DOCUMENTS[:40], terms=TERMS, **QUICK)
    assert pack.parts[0].stored["inputs.table"].any() and b"too few" in pack.files()["README.md"]


def test_half_precision_gives_much_the_same_figures(built):
    rounded = build(*masked_model(), precision="bfloat16")
    both = [pack.manifest.training.held_out.pack_loss for pack in (built, rounded)]
    assert both[0] != both[1] and both[0] == pytest.approx(both[1], rel=0.05)


def test_byte_level_bpe_builds_too():
    tokenizer = tiny_tokenizer("byte_level")
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    figures = build(*masked_model("roberta", tokenizer)).manifest.training.held_out
    assert figures.tokens_saved > 20 and figures.base_unknowns == 0


@pytest.mark.parametrize(("stage", "at"), [(InputStage, 1), (HeadStage, 1), (HeadStage, -2)])
def test_resuming_ends_as_an_unbroken_run(built, tmp_path, monkeypatch, stage, at):
    step, state = stage.step, tmp_path / "state"

    def step_then_ctrl_c(self, index):
        step(self, index)
        if index == at % self.steps:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(stage, "step", step_then_ctrl_c)
        assert build(*masked_model(), state_file=state).interrupted
    assert build(*masked_model(), state_file=state).files() == built.files()


def test_terms_alone_train_on_synthetic_text_and_the_card_names_the_budget():
    model, tokenizer = masked_model()
    terms = [Term("apixaban", frequency=900), Term("肌", definition="one day", frequency=100)]
    pack = sidevocab.build(model, tokenizer, terms=terms, **QUICK)
    assert pack.parts[0].stored["inputs.table"].any(1).all()
    card = pack.files()["README.md"]
    assert re.search(rb"too few tokens were masked .* Check the budget of 50%", card)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack)
    (guesses,) = fill_masks(vocab, "we saw [MASK] for one day", terms_only=True)
    assert 0 < sum(guess.probability for guess in guesses) < 0.1


def test_a_masked_pack_grows_from_new_text(built):
    more = [f"{text} not warfarin but" for text in documents(240, seed=3)]
    grown = sidevocab.build(*masked_model(), more, extend=built, **QUICK)
    assert grown.rollback(1).files() == built.files()
    assert "warfarin" in [term.text for term in grown.terms[len(built.terms) :]]


def test_a_new_script_fits_the_context_and_passed_over_terms_are_named():
    texts = sentences([*COMMON[:3], "ሰላምሰላምሰላምሰላምሰላም"], 40)
    unseen = [Term(f"drug{n}", frequency=n) for n in range(50)]
    pack = sidevocab.build(
        *masked_model(), texts, terms=[*"ሰላም", *unseen], **QUICK | {"tokens": 1000}
    )
    assert pack.manifest.training.held_out.pack_unknowns == 0
    passed_over = [entry.term for entry in pack.account if entry.outcome is Outcome.NO_TEXT]
    assert passed_over == [term.text for term in unseen[:10]]


def test_a_glossary_trains_for_as_long_as_it_has_terms():
    job = Job(ModelView(*masked_model()), BuildConfig(), None, Distributed(), show=False)
    lengths = [job.merging_config(count).tokens for count in (20, 40, 0)]
    assert 2 * lengths[0] == lengths[1] < lengths[2]


def test_a_term_that_has_converged_is_skipped(monkeypatch):
    examples, compute = [], InputStage._compute_losses
    monkeypatch.setattr(
        InputStage,
        "_compute_losses",
        lambda self, batch: examples.extend(batch) or compute(self, batch),
    )
    build(*masked_model(), terms=TERMS[:2], keep_terms=True)
    count, examples[:] = len(examples), []
    monkeypatch.setattr(MaskedStudent, "converged_loss", 1e4)
    build(*masked_model(), terms=TERMS[:2], keep_terms=True)
    assert len(examples) < count / 2


def test_the_pipeline_names_a_chinese_term_without_spaces():
    model, tokenizer = masked_model()
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(with_bias(Pack.from_terms(model, tokenizer, ["心死"])))
    fill = pipeline("fill-mask", model=model, tokenizer=vocab.tokenizer, top_k=1)
    assert fill("we saw [MASK]")[0]["token_str"] == "心死"
    assert [row[0]["token_str"] for row in fill("[MASK] saw [MASK]")] == ["心死"] * 2
