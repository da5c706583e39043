import pytest
from models import masked_tokenizer, tiny_bert, tiny_model
from transformers import AutoModelForTokenClassification

import sidevocab
from sidevocab import Pack, SideVocabError, Term


def test_a_terms_nearest_tokens_are_those_that_it_started_from():
    tokenizer = masked_tokenizer()
    vocab = sidevocab.wrap(tiny_bert(tokenizer), tokenizer)
    terms = [Term("apixaban", similar=["day"]), Term("warfarin", similar=["day", "one"])]
    vocab.load(Pack.from_terms(vocab.model, tokenizer, terms, initializer="similar"))
    first, second = vocab.nearest("APIXABAN", 2)
    assert first == ("day", False, pytest.approx(1, abs=0.01))
    assert second[:2] == ("warfarin", True)
    with pytest.raises(SideVocabError, match="No active pack has"):
        vocab.nearest("day")


def test_a_tagger_reads_whole_text_as_it_reads_pre_split_text(tmp_path):
    tokenizer = masked_tokenizer()
    tagger = tiny_model("bert", tokenizer, auto=AutoModelForTokenClassification)
    pack = Pack.from_terms(tagger, tokenizer, ["心死", "renal stenosis", "apixaban", "肌"])
    vocab = sidevocab.wrap(tagger, tokenizer)
    vocab.load(pack)
    text, words = "心死肌 renal stenosis apixaban", [*"心死肌", "renal", "stenosis", "apixaban"]
    ids = vocab.tokenizer(words, is_split_into_words=True).input_ids
    assert vocab.tokenizer.encode(text) == ids and sum(i >= len(tokenizer) for i in ids) == 2
    vocab.tokenizer.save_pretrained(tmp_path)
    assert sidevocab.from_pretrained(tmp_path).encode(text) == ids

    vocab.load(pack, "whole texts", phrases=True)
    assert len(vocab.tokenizer.tokenize(text)) == 4
