"""Exports of bases that mark spaces with "▁", in each of the ways that they do it."""

from tempfile import TemporaryDirectory

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from models import real_tokenizer, tiny_model, tiny_tokenizer, unigram_tokenizer
from tokenizers import normalizers
from tokenizers.decoders import DecodeStream
from tokenizers.pre_tokenizers import Metaspace
from transformers import AutoTokenizer

from sidevocab import Pack
from sidevocab.exporting.tokenizer import plain_tokenizer

TERMS = ["apixaban", "atrial fibrillation", "fibrillation", "Sjögren", "<think>"]
WORDS = [*TERMS, "apixabans", "(apixaban)", "atrial", "the", "day,", "</s>", "</s>apixaban"]
WORDS += ["<think>apixaban", "day<think>", "apixaban.\nfibrillation"]


def base_tokenizer(family):
    if "/" in family:
        return real_tokenizer(family)
    if family == "t5":
        return unigram_tokenizer()
    tokenizer = tiny_tokenizer("byte_fallback")
    backend, marking = tokenizer.backend_tokenizer, normalizers.Replace(" ", "▁")
    if family == "legacy_llama":
        backend.pre_tokenizer = Metaspace(prepend_scheme="always", split=False)
    elif family == "gemma":
        backend.normalizer, backend.pre_tokenizer = marking, None
    elif family == "prepending":
        steps = [normalizers.Prepend("▁"), marking]
        backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), None
    return tokenizer


@pytest.fixture(
    scope="module",
    params=[
        *("llama", "legacy_llama", "prepending", "gemma", "t5"),
        pytest.param("google-t5/t5-small", marks=pytest.mark.downloads),
    ],
)
def both(request):
    tokenizer = base_tokenizer(request.param)
    model = tiny_model("phi", tokenizer, hidden_size=8, head_dim=4)
    merging = Pack.from_terms(model, tokenizer, TERMS).tokenizer(tokenizer)
    with TemporaryDirectory() as folder:
        plain_tokenizer(merging).save_pretrained(folder)
        return merging, AutoTokenizer.from_pretrained(folder)


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=6).map(" ".join))
def test_ids_and_text_are_the_packs(both, text):
    merging, plain = both
    assume("▁▁" not in "".join(merging.base_tokenizer.tokenize(text)))  # A pack merges less there.
    ids = merging.encode(text)
    assert plain.encode(text) == ids
    expected = merging.decode(ids, skip_special_tokens=True)
    assert plain.decode(ids, skip_special_tokens=True) == expected
    stream = DecodeStream(skip_special_tokens=True)
    assert "".join(stream.step(plain.backend_tokenizer, i) or "" for i in ids) == expected
