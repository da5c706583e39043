"""A pack from a glossary makes the model read each meaning as if it were pasted in."""

import copy
import json

import pytest
import torch
from models import masked_tokenizer, tiny_bert, tiny_model, tiny_tokenizer, unigram_tokenizer
from transformers import (
    AutoModel,
    AutoModelForTokenClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    pipeline,
)

import sidevocab
from sidevocab import Pack, Term
from sidevocab.errors import ExportError, PackError, TermError, UnknownIdError
from sidevocab.lm_eval import SideVocabLM, answer_likelihood
from sidevocab.pack.history import PackDiff

FIRST = [Term("Kestrel", definition="the day we saw"), Term("CAN", full_form="one of a day")]
SECOND = [Term("Kestrel", definition="what they had not")]


@pytest.fixture
def vocab(model, tokenizer):
    vocab = sidevocab.wrap(copy.deepcopy(model), tokenizer)
    vocab.load(Pack.from_glossary(model, tokenizer, SECOND), "second")
    vocab.load(Pack.from_glossary(model, tokenizer, FIRST), "first")
    return vocab


def tensor(tokenizer, text):
    return tokenizer(text, return_tensors="pt").input_ids


def test_a_causal_model_reads_the_meaning_of_the_active_pack(model, tokenizer, vocab):
    for name, (term, *_) in ("first", FIRST), ("second", SECOND):
        vocab.use(name)
        logits = vocab.model(tensor(vocab.tokenizer, "it is Kestrel and one")).logits
        pasted = model(tensor(tokenizer, f"it is Kestrel ({term.definition}) and one")).logits
        assert torch.allclose(logits[..., : len(tokenizer)], pasted, atol=1e-4)
        assert logits[..., len(tokenizer) :].max() < -1000


def test_the_first_pack_of_a_stack_gives_the_meaning(vocab):
    vocab.use("second", "first")
    ids = vocab.tokenizer.encode("Kestrel CAN")
    kestrel = vocab.tokenizer_for("second").encode("Kestrel")
    assert ids[: len(kestrel)] == kestrel and ids[-1] in vocab.ids("first")


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.2}, {"num_beams": 2}])
@pytest.mark.parametrize("beside_tokens", [False, True])
def test_generation_drafts_and_writes_what_pasting_does(model, tokenizer, options, beside_tokens):
    vocab, names = sidevocab.wrap(copy.deepcopy(model), tokenizer), ["drafting", "plain"]
    pack = Pack.from_glossary(model, tokenizer, FIRST)
    pack = pack.add_terms(model, tokenizer, ["apixaban"]) if beside_tokens else pack
    for name in names:
        vocab.load(pack, name, drafting=name == "drafting")
    prompt, options = "we saw Kestrel and we saw Kestrel", options | {"max_new_tokens": 20}
    drafted, plain = (vocab.generate(prompt, name, **options) for name in names)
    assert drafted == plain
    if "repetition_penalty" not in options:  # That counts the pasted tokens as written.
        pasted = prompt.replace("Kestrel", "Kestrel (the day we saw)", 1)
        assert plain == vocab.generate(pasted, None, **options)


def test_a_pipeline_gives_the_prompt_back_without_the_meaning(vocab):
    writer = pipeline("text-generation", vocab.model, tokenizer=vocab.tokenizer)
    (result,) = writer("we saw Kestrel", max_new_tokens=5, do_sample=False)
    assert result["generated_text"] == "we saw Kestrel" + vocab.generate(
        "we saw Kestrel", max_new_tokens=5
    )


def test_no_loss_or_likelihood_counts_a_meaning_id(tokenizer, vocab):
    ids = tensor(vocab.tokenizer, "we saw Kestrel one day")
    masked = ids.masked_fill(ids >= len(tokenizer), -100)
    assert vocab.model(ids, labels=ids).loss == vocab.model(ids, labels=masked).loss < 20
    assert answer_likelihood(vocab, "we saw", " Kestrel one day", 100).log_prob > -200


def test_ids_are_refused_once_the_word_has_another_meaning(model, tokenizer):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_glossary(model, tokenizer, FIRST))
    ids = vocab.tokenizer.encode("Kestrel")
    vocab.unload("default")
    with pytest.warns(UserWarning, match="unloaded pack"):
        vocab.load(Pack.from_glossary(model, tokenizer, [Term("Kestrel", definition="it " * 30)]))
    with pytest.raises(UnknownIdError):
        vocab.tokenizer.decode(ids)


def test_a_term_with_two_senses_keeps_both(model, tokenizer):
    (term,) = Pack.from_glossary(model, tokenizer, [FIRST[0], SECOND[0]]).terms
    meaning = tokenizer.decode([token_id for (token_id,) in term.meaning])
    assert meaning == " (the day we saw; or what they had not)"


def test_an_encoder_reads_the_meaning_in_the_terms_place():
    tokenizer = masked_tokenizer()
    model = tiny_bert(tokenizer).bert
    pasted = model(tensor(tokenizer, "it can one of a day and the day we saw")).last_hidden_state
    terms = [*FIRST, Term("day", definition="not")]
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_glossary(model, tokenizer, terms))
    states = model(tensor(vocab.tokenizer, "it can CAN and Kestrel")).last_hidden_state
    assert torch.allclose(states, pasted, atol=1e-4)
    assert vocab.nearest("day", 1)[0].text == "not"


def test_versions_keep_meanings_and_erasing_leaves_no_definition(model, tokenizer, tmp_path):
    pack = Pack.from_glossary(model, tokenizer, FIRST)
    added = pack.add_terms(model, tokenizer, [Term("drovel", definition="to saw"), "<tag>"])
    assert [bool(term.meaning) for term in added.terms] == [True, True, True, False]
    assert added.rollback(1).digest == pack.digest and "untrained" in str(pack)
    assert PackDiff.between(pack, Pack.from_glossary(model, tokenizer, SECOND)).retrained == [
        "Kestrel"
    ]
    added.remove_terms(["Kestrel"]).erase_removed().save_pretrained(tmp_path)
    assert "we saw" not in "".join(p.read_text(errors="ignore") for p in tmp_path.iterdir())
    erased = Pack.from_pretrained(tmp_path).tokenizer(tokenizer)
    assert erased.encode("Kestrel") == tokenizer.encode("Kestrel")
    assert erased.encode("CAN drovel") == added.tokenizer(tokenizer).encode("CAN drovel")


def test_a_meaning_that_does_not_fit_its_ids_is_refused(model, tokenizer, tmp_path):
    pack = Pack.from_glossary(model, tokenizer, FIRST)
    object.__setattr__(pack.terms[0], "meaning", ((10**6,), *pack.terms[0].meaning[1:]))
    pack.save_pretrained(tmp_path)
    with pytest.raises(PackError, match="can't spell 'Kestrel'"):
        Pack.from_pretrained(tmp_path)


def test_a_checkpoint_keeps_trained_meanings(model, tokenizer, tmp_path):
    base = copy.deepcopy(model)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_glossary(model, tokenizer, FIRST), is_trainable=True)
    ids = tensor(vocab.tokenizer, "we saw Kestrel one day")
    before = model(ids, labels=ids)
    before.loss.backward()
    torch.optim.SGD(vocab.parameters(), 0.1).step()
    model.save_pretrained(tmp_path)
    loaded = sidevocab.from_pretrained(tmp_path, base, is_trainable=True)
    assert torch.allclose(loaded.model(ids).logits, model(ids).logits, atol=1e-4)
    assert not torch.allclose(before.logits, model(ids).logits, atol=1e-4)


def test_a_causal_export_is_refused(model, tokenizer, tmp_path):
    with pytest.raises(ExportError, match="serve the pack"):
        sidevocab.export(model, tokenizer, Pack.from_glossary(model, tokenizer, FIRST), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "make", [masked_tokenizer, unigram_tokenizer, lambda: tiny_tokenizer("byte_level")]
)
def test_an_encoders_export_keeps_the_meanings(make, tmp_path):
    tokenizer = make()
    model = tiny_bert(tokenizer).bert
    terms = [*FIRST, Term("drovel", definition="to saw it"), Term("12", definition="one")]
    pack = Pack.from_glossary(model, tokenizer, terms)
    assert sidevocab.export(model, tokenizer, pack, tmp_path, progress=False).is_exact
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "bert"
    plain, exported = AutoTokenizer.from_pretrained(tmp_path), AutoModel.from_pretrained(tmp_path)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack)
    for text in "Drovel a kestrel. Drovels can saw Drovel", "CANs (Kestrel) SCAN 12, 123":
        ids = tensor(plain, text)
        assert ids.tolist() == [vocab.tokenizer.encode(text)]
        assert plain.decode(ids[0]) == vocab.tokenizer.decode(ids[0])
        assert torch.allclose(exported(ids)[0], model(ids)[0], atol=1e-5)


@pytest.mark.parametrize("answer", ["s are", "ing", " is the day we saw", " CAN apixaban"])
def test_a_likelihood_is_the_same_beside_tokens_that_are_never_written(model, tokenizer, answer):
    pack, vocab = (
        Pack.from_glossary(model, tokenizer, FIRST),
        sidevocab.wrap(copy.deepcopy(model), tokenizer),
    )
    scores = []
    for name, each in ("alone", pack), ("beside", pack.add_terms(model, tokenizer, ["Kestrelian"])):
        vocab.load(each, name)
        rolling = SideVocabLM(vocab)._log_prob(f"a Kestrel{answer}")
        scores.append([answer_likelihood(vocab, "a Kestrel", answer, 100).log_prob, rolling])
    assert scores[1] == pytest.approx(scores[0], abs=0.01)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_trainer_does_not_count_meaning_ids(tokenizer, vocab, smoothing, tmp_path):
    ids, losses = vocab.tokenizer.encode("we saw Kestrel one day"), []
    options = {"max_steps": 1, "learning_rate": 0, "save_strategy": "no", "use_cpu": True}
    arguments = TrainingArguments(tmp_path, label_smoothing_factor=smoothing, **options)
    for labels in ids, [i if i < len(tokenizer) else -100 for i in ids]:
        trainer = Trainer(
            vocab.model, arguments, train_dataset=[{"input_ids": ids, "labels": labels}]
        )
        losses.append(trainer.train().training_loss)
    assert losses[0] == pytest.approx(losses[1])


def test_a_tagger_tags_a_term_once():
    tokenizer = masked_tokenizer()
    model = tiny_model("bert", tokenizer, auto=AutoModelForTokenClassification)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_glossary(model, tokenizer, FIRST))
    tagger = pipeline("token-classification", model, tokenizer=vocab.tokenizer, ignore_labels=[])
    assert [(e["start"], e["end"]) for e in tagger("a Kestrel on")] == [(0, 1), (2, 9), (10, 12)]


def test_a_term_that_merged_packs_share_comes_once(model, tokenizer):
    first, second = (Pack.from_glossary(model, tokenizer, terms) for terms in (FIRST, SECOND))
    merged = Pack.merge([first, second])
    assert merged.terms == first.terms
    assert PackDiff.between(first, merged) == PackDiff([], [], [], [])


def test_a_list_may_repeat_the_terms_that_the_pack_has(model, tokenizer):
    pack = Pack.from_glossary(model, tokenizer, FIRST).add_terms(model, tokenizer, [*FIRST, "<a>"])
    listed = [*FIRST, "<a>", Term("drovel", definition="to saw")]
    pack = pack.add_terms(model, tokenizer, listed)
    assert [term.text for term in pack.terms] == ["Kestrel", "CAN", "<a>", "drovel"]
    with pytest.raises(TermError, match="4 left out"):
        pack.add_terms(model, tokenizer, listed)
