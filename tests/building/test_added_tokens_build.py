"""A build counts and trains a tag wherever the pack's tokenizer will find it."""

import pytest
from models import COMMON, QUICK, masked_tokenizer, sentences, tiny_bert, tiny_model

import sidevocab
from sidevocab import Outcome, Term
from sidevocab.readers.corpus import Corpus

DOCUMENTS = sentences(
    [*COMMON, "<b>apixaban</b>.", "(<b>", "CATGC", "ATGATG", "renal stenosis", "warfarin"], 40
)
TERMS = ["<b>", "</b>", Term("ATG", anywhere=True), "apixaban"]


@pytest.mark.parametrize("kind", ["causal", "masked"])
def test_the_recorded_uses_are_those_of_the_packs_tokenizer(kind, tokenizer):
    tokenizer = tokenizer if kind == "causal" else masked_tokenizer()
    if kind == "causal":
        model = tiny_model("llama", tokenizer, max_position_embeddings=512)
    else:
        model = tiny_bert(tokenizer, max_position_embeddings=512, pad_token_id=0)
    options = QUICK | {"size": 8, "max_cost": 50, "progress": False}
    pack = sidevocab.build(model, tokenizer, DOCUMENTS, terms=TERMS, **options)
    assert pack.trained and {entry.outcome for entry in pack.account} == {Outcome.ADDED}
    text = "".join(Corpus.split(DOCUMENTS).train)
    listed, mined = pack.terms[: len(TERMS)], pack.terms[len(TERMS) :]
    counts = [text.count(term.text) for term in listed]
    assert [term.uses for term in listed] == pytest.approx(counts, rel=0.1)  # Windows cut a few.
    merging = pack.tokenizer(tokenizer)
    used = {
        merging.backend_tokenizer.entry(i)[0] for i in merging.encode(text) if i >= len(tokenizer)
    }
    assert used >= set(mined) and (mined or kind == "masked")
    report = sidevocab.evaluate(model, tokenizer, pack, DOCUMENTS[:4], progress=False)
    assert next(check for check in report.checks if check.label == "Round trip").passed
