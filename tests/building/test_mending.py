import pytest
import torch
from models import QUICK, domain_documents

import sidevocab
from sidevocab import Pack, SideVocabError, Term
from sidevocab.evaluation.figures import related_embedding
from sidevocab.model.view import ModelView
from sidevocab.pack.initializers import Sources
from sidevocab.tokenization.base_encoder import BaseEncoder

TEXTS = [document[:100].strip() for document in domain_documents(8, seed=5)]
RETRAINING = QUICK | {"size": None, "progress": False}


def evaluate(model, tokenizer, pack):
    return sidevocab.evaluate(model, tokenizer, pack, TEXTS, progress=False)


@pytest.mark.parametrize("how", ["prune", "pull", "retrain"])
def test_poor_terms_are_mended_in_one_step(model, tokenizer, how):
    def away(term, sources):
        return -sources.row("day") / 2 if term.similar else None

    terms = [Term("apixaban", similar=["day"]), "never in the text"]
    pack = Pack.from_terms(model, tokenizer, terms, initializer=away)
    report = evaluate(model, tokenizer, pack)
    assert report.poor_terms == ["apixaban"]
    mended = sidevocab.mend(model, tokenizer, pack, report, how, domain_documents(40), **RETRAINING)
    assert mended.rollback(1).files() == pack.files()
    after = {term.text: term for term in evaluate(model, tokenizer, mended).terms}
    with pytest.raises(SideVocabError, match="another pack"):
        sidevocab.mend(model, tokenizer, mended, report, how)
    if how == "prune":
        assert list(after) == ["never in the text"]
    elif how == "pull":
        assert after["apixaban"].nearest[0] == "day"
    else:
        assert after["apixaban"].is_near_related and mended.versions[-1].training


@pytest.mark.parametrize("table", ["full", "clusters", "none"])
def test_pulling_moves_an_embedding_half_way_and_leaves_the_head_as_it_was(model, tokenizer, table):
    built = sidevocab.build(
        model, tokenizer, domain_documents(40), progress=False, table=table, **QUICK
    )
    pack = built.add_terms(model, tokenizer, [Term("warfarin", similar=["day"])])
    report, view = evaluate(model, tokenizer, pack), ModelView(model, tokenizer)
    poor = [report.terms[at].model_copy(update={"is_near_related": False}) for at in (1, 3, -1)]
    pulled = sidevocab.mend(
        model, tokenizer, pack, report.model_copy(update={"terms": poor}), "pull"
    )
    before, after = pack.fold(view), pulled.fold(view)
    for old, new in zip([pack.terms[at] for at in (1, 3, -1)], pulled.terms[-3:], strict=True):
        assert old == new and (old in pack.trained_terms) == (new in pulled.trained_terms)
        was, now = list(pack.slots(old)), list(pulled.slots(new))
        related = related_embedding(old, Sources(view, BaseEncoder(tokenizer)))
        distances = [
            (rows - related).norm(dim=1) for rows in (before.inputs[was], after.inputs[now])
        ]
        torch.testing.assert_close(distances[1], distances[0] / 2, atol=0.02, rtol=0)
        torch.testing.assert_close(after.outputs[now], before.outputs[was])
        torch.testing.assert_close(after.bias[now], before.bias[was])
    assert b"when version 1's terms were trained" in pulled.files()["README.md"]
    assert pulled.rollback(2).files() == pack.files() and len(pulled.terms) == len(pack.terms)


@pytest.mark.parametrize("how", ["pull", "retrain"])
def test_a_pack_of_one_poor_term_can_be_mended(model, tokenizer, how, tmp_path):
    pack = Pack.from_terms(model, tokenizer, ["apixaban"], initializer=lambda t, s: -s.row(t.text))
    arguments = model, tokenizer, pack, evaluate(model, tokenizer, pack)
    with pytest.raises(SideVocabError, match="none would be left"):
        sidevocab.mend(*arguments, "prune")
    sidevocab.mend(*arguments, how, domain_documents(40), **RETRAINING).save_pretrained(tmp_path)
    mended = Pack.from_pretrained(tmp_path)
    assert [t.text for t in mended.terms] == ["apixaban"] and mended.trained == (how == "retrain")


def test_a_pack_without_poor_terms_stays_and_an_unknown_method_is_refused(model, tokenizer):
    pack = Pack.from_terms(model, tokenizer, ["never in the text"])
    report = evaluate(model, tokenizer, pack)
    assert sidevocab.mend(None, None, pack, report, "prune") is pack
    with pytest.raises(SideVocabError, match="not 'drop'"):
        sidevocab.mend(model, tokenizer, pack, report, "drop")
