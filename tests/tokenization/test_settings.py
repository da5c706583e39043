"""What is set on a pack tokenizer, language codes among it, comes back from a saved folder."""

import copy
from string import ascii_letters

import pytest
import torch
from models import tiny_model
from transformers import AutoModelForSeq2SeqLM, MBart50Tokenizer, NllbTokenizer

import sidevocab
from sidevocab import Pack, PackTokenizer, SideVocabError, Term

SETTINGS = {
    "padding_side": "left",
    "truncation_side": "left",
    "model_max_length": 12,
    "model_input_names": ["input_ids", "token_type_ids"],
    "clean_up_tokenization_spaces": True,
    "split_special_tokens": True,
    "chat_template": "{{ messages[0].content }}<end>",
}
WITH_TERMS = {
    "pad_token": "<unk>",
    "bos_token": "<begin>",
    "eos_token": "<end>",
    "extra_special_tokens": ["<tool>", "</s>"],
    "add_bos_token": True,
}
TEXTS = ["we saw<tool>", "one day " * 20]


def set_all(tokenizer, settings):
    for name, value in settings.items():
        setattr(tokenizer, name, value)


@pytest.mark.parametrize("before_wrap", [False, True])
def test_settings_survive_a_tokenizer_and_a_checkpoint(model, tokenizer, before_wrap, tmp_path):
    bases = [copy.deepcopy(model) for _ in range(2)]
    set_all(tokenizer, SETTINGS if before_wrap else {})
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, ["<begin>", "<end>", "<tool>"]))
    set_all(vocab.tokenizer, SETTINGS | WITH_TERMS)
    expected = vocab.tokenizer(TEXTS, padding=True, truncation=True)
    vocab.tokenizer.save_pretrained(tmp_path / "tokenizer")
    model.save_pretrained(tmp_path / "model")

    first = PackTokenizer.from_pretrained(tmp_path / "tokenizer")
    first.save_pretrained(tmp_path / "again")
    for loaded in [
        first,
        PackTokenizer.from_pretrained(tmp_path / "again"),
        sidevocab.from_pretrained(tmp_path / "model", bases[0]).tokenizer,
        sidevocab.from_pretrained(tmp_path / "model", bases[1], tokenizer).tokenizer,
    ]:
        wanted = SETTINGS | WITH_TERMS
        assert {name: getattr(loaded, name) for name in wanted} == wanted
        assert loaded(TEXTS, padding=True, truncation=True) == expected
        assert len(loaded.base_tokenizer) == len(tokenizer)


def translator(kind):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *ascii_letters]
    if kind == "nllb":
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        tokenizer = NllbTokenizer(vocab=vocabulary, extra_special_tokens=["eng_Latn"])
    else:
        tokenizer = MBart50Tokenizer(vocab=[(piece, -1.0) for piece in pieces])
    sizes = {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_layers": 1}
    sizes |= {"decoder_attention_heads": 2, "decoder_start_token_id": 2, "pad_token_id": 1}
    model_type = "m2m_100" if kind == "nllb" else "mbart"
    return tiny_model(model_type, tokenizer, auto=AutoModelForSeq2SeqLM, **sizes), tokenizer


@pytest.mark.parametrize("kind", ["nllb", "mbart50"])
def test_a_new_language_code_starts_its_texts_and_survives_a_checkpoint(kind, tmp_path):
    model, tokenizer = translator(kind)
    base = copy.deepcopy(model)
    vocab = sidevocab.wrap(model, tokenizer)
    codes = [Term("tyv_Cyrl", control=True, similar="abc"), Term("myv_Cyrl", control=True)]
    vocab.load(Pack.from_terms(model, tokenizer, codes), is_trainable=True)
    source, target = vocab.ids("default")
    vocab.tokenizer.src_lang, vocab.tokenizer.tgt_lang = "tyv_Cyrl", "myv_Cyrl"
    batch = vocab.tokenizer("a b", text_target="c d", return_tensors="pt")
    assert (batch.input_ids[0, 0], batch.labels[0, 0]) == (source, target)
    assert vocab.tokenizer.decode(batch.labels[0], skip_special_tokens=True) == "c d"
    assert model(**batch).loss.isfinite()
    assert model.generate(batch.input_ids, forced_bos_token_id=target)[0, 1] == target

    model.save_pretrained(tmp_path)
    again = sidevocab.from_pretrained(tmp_path, base).tokenizer
    reloaded = again("a b", text_target="c d", return_tensors="pt")
    assert all(torch.equal(reloaded[key], batch[key]) for key in batch)

    vocab.unload("default")
    with pytest.raises(SideVocabError, match="src_lang"):
        vocab.tokenizer("a b")
