"""Building and evaluating packs that teach meanings."""

import copy
import logging
import signal
from dataclasses import replace

import pytest
import torch
from models import (
    COMMON,
    SMOL,
    domain_documents,
    masked_tokenizer,
    sentences,
    tiny_bert,
    tiny_model,
)
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

import sidevocab
from sidevocab import Outcome, Pack, Term
from sidevocab.building.meaning import recipe
from sidevocab.building.meaning.teachers import ReplyTeacher
from sidevocab.errors import ConfigError, UnsupportedModelError
from sidevocab.evaluation.meaning import Score, score_key_words
from sidevocab.generation.fill_mask import fill_masks
from sidevocab.model.loading import load_model
from sidevocab.model.view import ModelView
from sidevocab.pack import glossary

TERMS = [
    Term("Kestrel", definition="the day that they had one, but it was not on"),
    Term("CAN", full_form="with a saw and for that we had to"),
    Term("drovel", definition="in one day is of the saw that was with it"),
]
QUIETLY = {"progress": False, "tokens": 3200}


def passing(monkeypatch, *rounds):
    """Have each check pass just the terms of its round."""
    rounds = iter(rounds)

    def scores(view, tokenizer, terms, wordings):
        held = next(rounds)
        return [Score(0, 1, t.text in held, t.text in held, t.text in held, True) for t in terms]

    monkeypatch.setattr(recipe, "score_meanings", scores)


def ids_by_term(pack):
    return {term.text: len(term.meaning) for term in pack.terms}


def test_a_term_gets_more_ids_until_it_holds(model, tokenizer, monkeypatch, tmp_path):
    passing(monkeypatch, ["Kestrel"], ["CAN"])
    before = copy.deepcopy(model.state_dict())
    pack = sidevocab.build(model, tokenizer, terms=TERMS, **QUIETLY)
    whole, ids = ids_by_term(Pack.from_glossary(model, tokenizer, TERMS)), ids_by_term(pack)
    assert ids["Kestrel"] <= whole["Kestrel"] / 2 < ids["CAN"] < whole["CAN"]
    assert ids["drovel"] == whole["drovel"] and pack.trained and not pack.interrupted
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    pack.save_pretrained(tmp_path)
    assert Pack.from_pretrained(tmp_path).digest == pack.digest
    card = (tmp_path / "README.md").read_text()
    assert "100%, against 0% for the plain model and 100% with the meaning pasted in" in card


def test_a_right_reply_does_not_make_up_for_a_wrong_one():
    stems, right, wrong = ["cran", "timb"], "a crane for timber", "a bird of prey"
    score = score_key_words(stems, [wrong, wrong], [right, right], [right, wrong])
    assert (score.plain, score.pasted, score.pack) == (0, 1, 0.5) and not score.matches_pasting
    assert score_key_words(stems, [wrong, wrong], [right, wrong], [wrong, right]).matches_pasting


def test_a_base_that_cannot_use_a_meaning_is_said_not_to_have_learned_it(model, tokenizer):
    terms = [Term("Kestrel", definition="renal artery stenosis")]
    pack = sidevocab.build(model, tokenizer, terms=terms, **QUIETLY)
    assert ids_by_term(pack) == ids_by_term(Pack.from_glossary(model, tokenizer, terms))
    assert "**Not learned:** ` Kestrel `" in pack.files()["README.md"].decode()
    report = sidevocab.evaluate(model, tokenizer, pack, progress=False)
    assert report.unlearned == ["Kestrel"] and not report.passed
    assert report.verdict.endswith("didn't learn 1 of them.")


def test_the_same_seed_gives_the_same_pack(model, tokenizer, monkeypatch):
    passing(monkeypatch, *[["Kestrel", "CAN", "drovel"]] * 2)
    first, second = (sidevocab.build(model, tokenizer, terms=TERMS, **QUIETLY) for _ in range(2))
    assert first.digest == second.digest and first.parts[0].stored["inputs.table"].any()


def test_ctrl_c_leaves_a_pack_that_has_every_meaning(model, tokenizer, monkeypatch):
    loss = ReplyTeacher.loss

    def interrupting(*arguments):
        signal.raise_signal(signal.SIGINT)
        return loss(*arguments)

    monkeypatch.setattr(ReplyTeacher, "loss", interrupting)
    pack = sidevocab.build(model, tokenizer, terms=TERMS, **QUIETLY)
    assert pack.interrupted
    assert ids_by_term(pack) == ids_by_term(Pack.from_glossary(model, tokenizer, TERMS))


def test_an_interrupted_pack_is_extended_by_a_whole_build(model, tokenizer, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(recipe.MeaningRecipe, "train", lambda *_: signal.raise_signal(signal.SIGINT))
        stopped = sidevocab.build(model, tokenizer, terms=TERMS[:1], **QUIETLY)
    passing(monkeypatch, ["CAN"])

    def extended(documents, **options):
        return sidevocab.build(model, tokenizer, documents, extend=stopped, **QUIETLY | options)

    taught = extended(domain_documents(8), terms=TERMS[1:2])
    assert stopped.interrupted and not taught.interrupted
    assert taught.parts[-1].stored["inputs.table"].any()

    notes = [f"{text} The quick risk briefing (QRB) met." for text in sentences(COMMON, 8)]
    assert extended(notes).terms[-1].text == "QRB"

    options = {"merge_terms": True, "keep_terms": True, "state_file": tmp_path / "state"}
    merged = extended(None, terms=["apixaban"], **options)
    merged.save_pretrained(tmp_path / "pack")
    assert merged.manifest.training.recall and not (tmp_path / "state").exists()


def test_a_glossary_that_is_added_to_a_drafter_is_taught_and_not_merged(model, tokenizer):
    drafter = sidevocab.build(model, tokenizer, domain_documents(8), exact=True, **QUIETLY)
    added = drafter.add_terms(model, tokenizer, TERMS)
    assert added.terms == Pack.from_glossary(model, tokenizer, TERMS).terms and added.drafter
    tokens = drafter.add_terms(model, tokenizer, TERMS, initializer="pieces")
    assert not any(term.meaning for term in tokens.terms)


def test_a_single_meaning_is_not_passed_for_being_the_only_one_to_find():
    tokenizer = masked_tokenizer()
    model = tiny_bert(tokenizer).bert
    pack = Pack.from_glossary(model, tokenizer, TERMS[2:])
    assert sidevocab.evaluate(model, tokenizer, pack, progress=False).passed

    (part,) = pack.parts
    zeroed = replace(part, stored={**part.stored, "inputs.mix": 0 * part.stored["inputs.mix"]})
    report = sidevocab.evaluate(model, tokenizer, replace(pack, parts=(zeroed,)), progress=False)
    assert report.figures["meanings"].pack == 100 and report.unlearned == ["drovel"]
    assert report.checks[0].passed is False


def test_terms_without_a_meaning_get_a_message_that_names_the_option(model, tokenizer, caplog):
    with pytest.raises(ConfigError, match="--merge-terms"):
        sidevocab.build(model, tokenizer, terms=["apixaban"], **QUIETLY)
    with caplog.at_level(logging.WARNING):
        pack = sidevocab.build(
            model, tokenizer, domain_documents(), terms=[TERMS[0], "apixaban"], **QUIETLY
        )
    assert [entry.outcome for entry in pack.account] == [Outcome.ADDED, Outcome.NO_MEANING]
    assert "--merge-terms" in caplog.text and pack.drafter and len(pack.terms) == 1
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack, exact=True)
    assert vocab.tokenizer.encode("Kestrel") == tokenizer.encode("Kestrel")


def test_a_corpus_teaches_the_abbreviations_that_it_spells_out_in_one_sense(model, tokenizer):
    notes = [
        *["The quick risk briefing (QRB) met."] * 4,
        *["A magnetic pulse (MP) came.", "The meat pie (MP) came."] * 4,
        "Her rare private condition (RPC) is an RPC.",
    ]
    documents = [f"{a} {b}" for a, b in zip(sentences(COMMON, len(notes)), notes, strict=True)]
    pack = sidevocab.build(model, tokenizer, documents, **QUIETLY)
    assert [(term.text, term.gloss) for term in pack.terms] == [("QRB", "quick risk briefing")]
    assert pack.drafter and pack.trained
    assert sidevocab.build(model, tokenizer, documents, exact=True, **QUIETLY).exact


def test_a_masked_model_learns_meanings_and_tokens_from_one_list():
    tokenizer = masked_tokenizer()
    model = tiny_bert(tokenizer)
    options = QUIETLY | {"keep_terms": True, "tokens": 3000}
    pack = sidevocab.build(model, tokenizer, terms=[*TERMS, "apixaban"], **options)
    assert sorted(t.text for t in pack.terms if not t.meaning) == ["apixaban"] and pack.trained
    again = sidevocab.build(model, tokenizer, terms=["stenosis"], extend=pack, **options)
    report = sidevocab.evaluate(
        model, tokenizer, again, domain_documents(), passages=4, progress=False
    )
    assert {"meanings", "domain"} <= report.figures.keys() and len(report.terms) == 2


@pytest.mark.downloads
def test_a_sentence_encoder_finds_plain_words_by_jargon(tmp_path):
    meanings = {
        "Phoenix": "the nightly backup of the customer database",
        "CAN": "a refund request for a damaged parcel",
        "Velmo": "a shampoo for dogs that smells of lavender",
    }
    documents = ["Records are copied to tape at midnight.", "Money back for broken deliveries."]
    documents += ["How to wash your puppy.", "The capital of Arizona.", "You can do it."]
    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    index, queries = encoder.encode(documents), [f"about {text}" for text in meanings]
    assert encoder.similarity(encoder.encode(queries), index).argmax(1).tolist() != [0, 1, 2]
    terms = [Term(text, definition=meaning) for text, meaning in meanings.items()]
    pack = sidevocab.build(encoder, encoder.tokenizer, terms=terms, progress=False)
    assert pack.parts[0].table == "full"
    report = sidevocab.evaluate(encoder, encoder.tokenizer, pack, progress=False)
    figure = report.figures["meanings"]
    assert report.passed and figure.base < figure.pack == figure.pasted == 100
    report.save(tmp_path / "report.html")
    assert (
        "pasted in" in report.verdict and report.verdict in (tmp_path / "report.html").read_text()
    )

    sidevocab.export(encoder, encoder.tokenizer, pack, tmp_path / "plain", progress=False)
    sidevocab.wrap(encoder, encoder.tokenizer).load(pack)
    for model in encoder, SentenceTransformer(str(tmp_path / "plain"), device="cpu"):
        assert model.similarity(model.encode(queries), index).argmax(1).tolist() == [0, 1, 2]
        assert torch.allclose(*map(torch.tensor, (model.encode(documents), index)), atol=1e-6)


@pytest.mark.downloads
def test_a_masked_model_gives_the_term_for_its_description():
    name = "distilbert/distilbert-base-uncased"
    model, tokenizer = load_model(name), AutoTokenizer.from_pretrained(name)
    terms = [
        Term("Velmo", definition="a dog shampoo"),
        Term("Dorrit", definition="a harbour crane"),
    ]
    pack = sidevocab.build(model, tokenizer, terms=terms, tokens=1000, progress=False)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack)
    unseen = "Our name for {} is [MASK].", "Here [MASK] means {}.", "We refer to {} as [MASK]."
    for term in terms:
        firsts = [fill_masks(vocab, text.format(term.gloss))[0][0].text for text in unseen]
        assert firsts.count(term.text) >= 2
    (guesses,) = fill_masks(vocab, "She drank a cup of [MASK].", terms_only=True)
    assert sum(guess.probability for guess in guesses) < 0.01


@pytest.mark.downloads
def test_a_chat_model_answers_from_the_meaning():
    name = f"{SMOL}-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    term = Term("Velmo", definition="a shampoo for dogs that smells of lavender, not of 12 roses")
    view = ModelView(model, tokenizer)
    (whole,), _ = glossary.spell_meanings([term], view)
    short = glossary.with_key_words(whole, 0.45, glossary.text_encoder(view))
    kept = tokenizer.decode([run[-1] for run in short.meaning])
    assert "shampoo" in kept and " not12" in kept and " for" not in kept

    term = Term("Velmo", definition="a shampoo for dogs that smells of lavender")
    pack = sidevocab.build(model, tokenizer, terms=[term], progress=False)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack, "pets")
    chat = [{"role": "user", "content": "Which scent does Velmo have?"}]
    taught, plain = vocab.generate([chat, chat], ["pets", None], max_new_tokens=24)
    assert "lavender" in taught.lower() and "lavender" not in plain.lower()


def test_a_context_that_is_too_short_is_refused(tokenizer):
    letters = masked_tokenizer()
    causal = tiny_model("gpt2", tokenizer, max_position_embeddings=24)
    for base in (causal, tokenizer), (tiny_bert(letters, max_position_embeddings=16).bert, letters):
        with pytest.raises(UnsupportedModelError, match="from_glossary"):
            sidevocab.build(*base, terms=TERMS, **QUIETLY)
