"""xgrammar and llguidance, which each build a token table from the tokenizer."""

import re

import llguidance
import llguidance.hf
import pytest
import xgrammar
from models import qwen_tokenizer, tiny_model, tiny_tokenizer

import sidevocab
from sidevocab import Pack, Term

TERMS = ["apixaban", "atrial fibrillation", "Sjögren", "心肌梗死", Term("ATG", anywhere=True)]


def xgrammar_table(tokenizer, size):
    return xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=size)


class XGrammar:
    def __init__(self, tokenizer, size, pattern):
        table = xgrammar_table(tokenizer, size)
        grammar = xgrammar.GrammarCompiler(table, max_threads=1).compile_regex(pattern)
        self.matcher, self.size = xgrammar.GrammarMatcher(grammar), size
        self.bytes_of, self.accept = table.decoded_vocab.__getitem__, self.matcher.accept_token

    def allowed(self):
        mask = xgrammar.allocate_token_bitmask(1, self.size)
        self.matcher.fill_next_token_bitmask(mask)
        return [i for i in range(self.size) if int(mask[0, i // 32]) >> i % 32 & 1]


class LLGuidance:
    def __init__(self, tokenizer, size, pattern):
        table = llguidance.hf.from_tokenizer(tokenizer, n_vocab=size)
        self.matcher = llguidance.LLMatcher(table, llguidance.LLMatcher.grammar_from_regex(pattern))
        self.bytes_of, self.accept = lambda i: table.decode_bytes([i]), self.matcher.consume_token

    def allowed(self):
        return [i for i, bias in enumerate(self.matcher.compute_logit_bias()) if bias]


@pytest.fixture(params=[XGrammar, LLGuidance])
def engine(request):
    return lambda vocab, pattern: request.param(
        vocab.tokenizer, vocab.model.config.vocab_size, pattern
    )


@pytest.fixture(params=["byte_level", "byte_fallback", "padded"])
def wrapped(request):
    """Return a function that loads a pack for each list of terms, and activates the last."""
    is_padded = request.param == "padded"
    base = qwen_tokenizer() if is_padded else tiny_tokenizer(request.param)
    model = tiny_model("llama", base, vocab_size=len(base) + 7 * is_padded)

    def wrap(**lists):
        packs = {name: Pack.from_terms(model, base, terms) for name, terms in lists.items()}
        vocab = sidevocab.wrap(model, base)
        for name, pack in packs.items():
            vocab.load(pack, name)
            vocab.use(name)
        return vocab

    return wrap


def test_an_engine_knows_the_text_of_each_side_id(engine, wrapped):
    vocab = wrapped(terms=TERMS)
    table, before = engine(vocab, ".*"), vocab.tokenizer.convert_tokens_to_ids("a")
    for token_id in vocab.ids("terms"):
        assert "a" + table.bytes_of(token_id).decode() == vocab.tokenizer.decode([before, token_id])
    assert set(vocab.ids("terms")) <= set(table.allowed())


@pytest.mark.parametrize("tag", ["<dose>", "[dose]"])
def test_a_pattern_is_written_with_side_ids(engine, wrapped, tag):
    vocab = wrapped(terms=[*TERMS, tag])
    pattern = rf"{re.escape(tag)} of (apixaban|warfarin) for (Sjögren|gout)"
    matcher, tokenizer, ids = engine(vocab, pattern), vocab.tokenizer, []
    while tokenizer.eos_token_id not in (allowed := matcher.allowed()):
        ids.append(max(allowed, key=lambda i: (i in vocab.ids("terms"), len(matcher.bytes_of(i)))))
        assert matcher.accept(ids[-1])
    assert tokenizer.decode(ids) == f"{tag} of apixaban for Sjögren"
    written = [tokenizer.decode([i]).strip() for i in ids if i in vocab.ids("terms")]
    assert written[-2:] == ["apixaban", "Sjögren"]


def test_ids_that_cannot_be_written_are_never_allowed(engine, wrapped):
    vocab = wrapped(gone=["warfarin"], terms=["apixaban", Term("day", anywhere=True)])
    vocab.unload("gone")
    side_ids = set(engine(vocab, "(.|\n)*").allowed()) - set(
        range(len(vocab.tokenizer.base_tokenizer))
    )
    assert {vocab.tokenizer.decode([i]).strip() for i in side_ids} == {"apixaban"}


def test_without_terms_the_table_is_the_bases(engine, wrapped):
    vocab = wrapped()
    base = vocab.tokenizer.base_tokenizer
    assert llguidance.hf.from_tokenizer(vocab.tokenizer).vocab_size == len(base)
    matcher = engine(vocab, "the (day|one)")
    assert (
        matcher.allowed()
        == type(matcher)(base, vocab.model.config.vocab_size, "the (day|one)").allowed()
    )


def test_llguidance_forces_no_token_of_an_inactive_pack(wrapped):
    vocab = wrapped(other=["[dose]"], terms=["[unit]", Term("é1", anywhere=True)])
    table = llguidance.hf.from_tokenizer(vocab.tokenizer)
    assert not set(table.tokenize_str("[dose]")) & set(vocab.ids("other"))
    assert table.tokenize_str("[unit]") == [vocab.tokenizer.convert_tokens_to_ids("[unit]")]
    assert table.decode_str([vocab.tokenizer.convert_tokens_to_ids("é1")]) == "é1"
