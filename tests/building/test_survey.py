"""`mine`, and the lists that it writes."""

import unicodedata

import pytest
from models import COMMON, SMOL, domain_documents, real_tokenizer, sentences, tiny_model
from transformers import AutoModel

import sidevocab
from sidevocab import Pack, SideVocabError
from sidevocab.building.mining.candidates import full_forms
from sidevocab.building.mining.text import with_corpus
from sidevocab.pack.account import Outcome, spell_listed
from sidevocab.tokenization.base_encoder import BaseEncoder

DOCUMENTS = domain_documents(60)
BERT = "distilbert/distilbert-base-uncased"


def texts(survey):
    return [term.text for term in survey.terms]


def test_the_counts_and_savings_are_those_of_the_real_tokenizer(model, tokenizer, tmp_path):
    survey = sidevocab.mine(tokenizer, DOCUMENTS, size=5)
    assert texts(survey)[0] == "atrial fibrillation" and len(survey.terms) == 5
    assert survey.terms[0].uses == sum(text.count("atrial fibrillation") for text in DOCUMENTS)

    survey.save(tmp_path / "terms.csv")
    listed = sidevocab.read_terms(tmp_path / "terms.csv")
    assert [(term.text, term.frequency) for term in listed] == [
        (term.text, term.uses) for term in survey.terms
    ]
    merging = Pack.from_terms(model, tokenizer, listed).tokenizer(tokenizer)
    assert survey.tokens_with_terms == pytest.approx(
        sum(map(len, merging(DOCUMENTS).input_ids)), rel=0.02
    )
    with pytest.raises(SideVocabError, match="--overwrite"):
        survey.save(tmp_path / "terms.csv")


@pytest.mark.downloads
def test_words_only_and_specificity():
    tokenizer = real_tokenizer(SMOL)
    documents = sentences([*COMMON, *["of the"] * 9, "apixaban"], 60)
    assert texts(sidevocab.mine(tokenizer, documents, size=1)) == ["of the"]
    assert texts(sidevocab.mine(tokenizer, documents, size=1, kind="words")) == ["apixaban"]
    assert "apixaban" in texts(sidevocab.mine(tokenizer, documents, size=1, rank="specificity"))[0]


@pytest.mark.parametrize("files", [False, True])
def test_a_string_of_two_long_records_or_files_is_never_mined(tokenizer, tmp_path, files):
    private = ["\n".join(sentences([*COMMON, "Jane Q Public"], 90, seed)) for seed in (1, 2)]
    documents = [*DOCUMENTS, *private]
    for number, document in enumerate(documents if files else []):
        (tmp_path / f"{number}.txt").write_text(document, encoding="utf-8")
    found = texts(sidevocab.mine(tokenizer, tmp_path if files else documents))
    assert "apixaban" in found and "Jane" not in str(found)


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ("ASIA", "American Spinal Injury Association"),
        ("MMR", "measles, mumps, rubella"),
        ("ACCI", "Asthma Control and Communication Instrument"),
        ("ET-1", "endothelin-1"),
    ],
)
def test_a_full_form_has_all_its_words_and_no_more(short, full):
    assert full_forms([f"There is evidence that {full} ({short}) matters."]) == {short: full}


def test_abbreviations_are_paired_with_their_full_forms(tokenizer):
    text = "We saw new atrial fibrillation (AF), a high BMI (body mass index) and pain (NRS)."
    assert full_forms([text]) == {"AF": "atrial fibrillation", "BMI": "body mass index"}
    documents = [text, *(f"{document} AF" for document in DOCUMENTS)]
    (term,) = sidevocab.mine(tokenizer, documents, kind="abbreviations").terms
    assert (term.text, term.full_form) == ("AF", "atrial fibrillation")


@pytest.mark.downloads
@pytest.mark.parametrize("name", [BERT, SMOL, "google-t5/t5-small"])
def test_listing_unknown_characters_adds_a_script(name):
    tokenizer = real_tokenizer(name)
    documents = sentences([*COMMON, "ሰላም", "ምሰ"], 30)
    survey = sidevocab.mine(tokenizer, documents, kind="characters")
    assert set(texts(survey)) == set("ሰላም") and (survey.unknown_tokens > 0) == (name != SMOL)

    model = tiny_model("bert", tokenizer, auto=AutoModel)
    merging = Pack.from_terms(model, tokenizer, survey.terms).tokenizer(tokenizer)
    text = "we ላምሰ saw"
    ids = merging.encode(text, add_special_tokens=False)
    assert sum(token_id >= len(tokenizer) for token_id in ids) == 3
    assert merging.decode(ids) == text
    assert merging.decode(merging.encode("aምb", add_special_tokens=False)) == "aምb"


@pytest.mark.downloads
def test_a_script_with_combining_marks_and_no_spaces_is_added_too():
    tokenizer, documents = real_tokenizer(BERT), sentences([*COMMON, "កម្ពុជា"], 30)
    survey = sidevocab.mine(tokenizer, documents, kind="characters")
    model = tiny_model("bert", tokenizer, auto=AutoModel)
    merging = Pack.from_terms(model, tokenizer, survey.terms).tokenizer(tokenizer)
    assert survey.unknown_tokens and tokenizer.unk_token_id not in merging.encode("ជាកម្ពុ")


@pytest.mark.downloads
def test_terms_that_the_corpus_lacks_or_the_base_blocks_are_named():
    base_encoder = BaseEncoder(real_tokenizer(SMOL))
    terms, account = spell_listed(["apixaban", "warfarin", "C++17", "et al."], base_encoder)
    documents = ["apixaban (Ng et al., 2020; Li et al., 2021), as in C++17 and Wu et al. said"]
    assert [entry[1:] for entry in with_corpus(account, terms, documents, base_encoder)] == [
        (Outcome.ADDED, ""),
        (Outcome.NEVER_FOUND, ""),
        (Outcome.ADDED, ""),
        (Outcome.BLOCKED, "usable in 1 of 3 places"),
    ]


def test_a_term_that_is_one_token_after_a_space_is_not_called_blocked(tokenizer):
    base_encoder = BaseEncoder(tokenizer)
    word = next(word for word in COMMON if base_encoder.with_forms([sidevocab.Term(word)]))
    assert len(tokenizer.tokenize(f" {word}")) == 1
    terms, account = spell_listed([word], base_encoder)
    (entry,) = with_corpus(account, terms, [f"{word} x {word} y {word} z {word}"], base_encoder)
    assert entry[1:] == (Outcome.MOSTLY_ONE_TOKEN, "needed in 1 of 4 places")


@pytest.mark.parametrize("corpus_form", ["NFC", "NFD"])
@pytest.mark.parametrize("listed", ["Sjögren", "Sjo\u0308gren", "Sjö\u00adgren\u200b"])
def test_a_listed_term_is_spelled_as_the_corpus_spells_it(tokenizer, listed, corpus_form):
    base_encoder = BaseEncoder(tokenizer)
    documents = [unicodedata.normalize(corpus_form, document) for document in DOCUMENTS]
    terms, account = spell_listed([listed], base_encoder, documents=documents)
    assert with_corpus(account, terms, documents, base_encoder) == (
        (unicodedata.normalize(corpus_form, "Sjögren"), Outcome.ADDED, ""),
    )


@pytest.mark.parametrize("kind", ["characters", "abbreviations"])
def test_finding_nothing_is_explained(tokenizer, kind):
    with pytest.raises(SideVocabError, match=f"no {kind} that recur"):
        sidevocab.mine(tokenizer, sentences(COMMON, 10), kind=kind)


def test_a_list_is_saved_in_the_home_folder_and_never_in_a_pack(
    model, tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    survey = sidevocab.mine(tokenizer, DOCUMENTS, size=2)
    survey.save("~/terms.csv")
    assert len(sidevocab.read_terms(tmp_path / "terms.csv")) == 2
    Pack.from_terms(model, tokenizer, ["apixaban"]).save_pretrained("~/pack")
    with pytest.raises(SideVocabError, match="shipped with a pack"):
        survey.save("~/pack/terms.csv")
