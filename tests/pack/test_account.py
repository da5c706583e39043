import unicodedata

from models import QUICK, domain_documents

from sidevocab import Pack, Term, build
from sidevocab.pack.account import AccountEntry, Outcome, tally, with_outcome


def test_a_later_outcome_reaches_added_terms_alone_and_keeps_their_caveat():
    account = [AccountEntry(outcome.name, outcome) for outcome in Outcome]
    changed = with_outcome(account, {outcome.name for outcome in Outcome}, Outcome.NO_TEXT)
    assert [entry.detail for entry in changed if entry.outcome is Outcome.NO_TEXT] == [
        "",
        "never found in the corpus",
        "--tokens was too low to train it on synthetic text",
        "a base token usually spans its start or end",
        "usually one token already",
    ]
    assert changed[5:] == tuple(account[5:])
    assert with_outcome(account, {"another"}, Outcome.NO_TEXT) == tuple(account)


def test_the_tally_gives_a_few_examples_of_each_surprise():
    account = [AccountEntry(letter, Outcome.ONE_TOKEN) for letter in "abcdef"]
    account += [AccountEntry("x", Outcome.NEVER_FOUND), AccountEntry("y", Outcome.ADDED)]
    assert tally(account) == [
        "1 added",
        "1 added, but never found in the corpus ('x')",
        "6 left out: already one token ('a', 'b', 'c', 'd', 'e' and 1 more)",
    ]


def test_listed_terms_follow_a_corpus_with_decomposed_accents(model, tokenizer):
    documents = [unicodedata.normalize("NFD", document) for document in domain_documents(40)]
    earlier = Pack.from_terms(model, tokenizer, ["apixaban"])
    for pack in (
        Pack.from_terms(model, tokenizer, ["Sjögren"], documents=documents),
        earlier.add_terms(model, tokenizer, ["Sjögren"], documents=documents),
        build(model, tokenizer, documents, terms=["Sjögren"], **QUICK | {"size": None}),
    ):
        assert pack.account == (AccountEntry("Sjo\u0308gren", Outcome.ADDED),)
        assert max(pack.tokenizer(tokenizer).encode("in Sjo\u0308gren")) >= len(tokenizer)


def test_a_long_meaning_is_cut_at_a_space_only_in_a_script_that_has_them(model, tokenizer):
    chinese = Term("AF", full_form="房颤", definition="心肌梗死" * 100)
    english = Term("Kestrel", definition="renal artery stenosis " * 100)
    pack = Pack.from_glossary(model, tokenizer, [chinese, english])
    assert [entry.outcome for entry in pack.account] == [Outcome.CUT] * 2
    for listed, term in zip([chinese, english], pack.terms, strict=True):
        assert listed.gloss.startswith(term.gloss) and 110 < len(term.meaning) <= 128
    assert english.gloss[len(pack.terms[1].gloss)] == " "
