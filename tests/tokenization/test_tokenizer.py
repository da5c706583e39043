import copy
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import SMOL, real_tokenizer, tiny_tokenizer

from sidevocab import Pack
from sidevocab.errors import SideVocabError, UnknownIdError
from sidevocab.terms import Term
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.tokenization.tokens import TokenStream

CASES = Path(__file__).with_name("cases.jsonl").read_text(encoding="utf-8").splitlines()
BERT, ROBERTA, T5 = (
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "google-t5/t5-small",
)
FAMILIES = [
    "byte_fallback",
    *(pytest.param(name, marks=pytest.mark.downloads) for name in (SMOL, ROBERTA, BERT, T5)),
]
TERMS = ["apixaban", "atrial fibrillation", "IL-6", ", however"]
TEXT = "Take apixaban for atrial fibrillation, however low (IL-6) is."


def base_tokenizer(name):
    return tiny_tokenizer(name) if name == "byte_fallback" else real_tokenizer(name)


@cache
def _empty_pack_tokenizer(name):
    base = base_tokenizer(name)
    return PackTokenizer.over(base, len(base))


def with_terms(name, terms):
    tokenizer = _empty_pack_tokenizer(name)
    backend = tokenizer.backend_tokenizer
    for term_index in backend.loaded:
        backend.remove(term_index)
    terms = backend.base_encoder.with_forms(
        term if isinstance(term, Term) else Term(term) for term in terms
    )
    backend.active = (backend.add(terms, backend.side_start),)
    return base_tokenizer(name), tokenizer


def matches(tokenizer, text):
    encoded = tokenizer(text, return_offsets_mapping=True)
    return [
        text[start:end].strip()
        for token_id, (start, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True)
        if token_id >= tokenizer.backend_tokenizer.side_start
    ]


def case_of(line):
    case = json.loads(line)
    marks = [] if case["model"] == "byte_fallback" else [pytest.mark.downloads]
    return pytest.param(case, id=case["id"], marks=marks)


@pytest.mark.parametrize("case", [case_of(line) for line in CASES])
def test_case(case):
    base, tokenizer = with_terms(case["model"], case["terms"])
    assert matches(tokenizer, case["text"]) == case["matches"], case["why"]

    decoded = tokenizer.decode(tokenizer.encode(case["text"]))
    if base.unk_token_id == base.eos_token_id or base.unk_token_id not in base.encode(case["text"]):
        assert decoded == base.decode(base.encode(case["text"]))
    else:
        assert all(match in decoded for match in case["matches"])


WORDS = [
    "apixaban",
    "Sjögren",
    "IL-6",
    "心肌",
    "梗死",
    "インスリン",
    "ยา",
    "сердце",
    "قلب",
    "🩺",
    "e\u0301",
]
GLUE = [" ", " ", "  ", "\n", "", "-", "(", ").", "s", "7", "\u0301", "\u200d", "<s>", "的"]
mixed_text = st.lists(st.sampled_from(WORDS + GLUE) | st.text(max_size=2), max_size=14).map("".join)
mixed_terms = st.lists(
    st.lists(st.sampled_from([*WORDS, " ", "-"]), min_size=1, max_size=3)
    .map("".join)
    .map(str.strip),
    max_size=8,
).map(lambda terms: list(filter(None, [*terms, *WORDS[::2]])))


@pytest.mark.parametrize("name", FAMILIES)
@given(terms=mixed_terms, texts=st.lists(mixed_text, min_size=1, max_size=3))
def test_merging_is_lossless(name, terms, texts):
    base, tokenizer = with_terms(name, terms)
    backend = tokenizer.backend_tokenizer
    batch = tokenizer(texts)
    for index, text in enumerate(texts):
        ids, base_ids = batch.input_ids[index], base.encode(text)
        assert ids == tokenizer.encode(text) == batch[index]._whole.ids
        assert tokenizer.convert_tokens_to_ids(tokenizer.convert_ids_to_tokens(ids)) == ids
        pieces = backend.expand(ids)
        if all(isinstance(piece, int) for piece in pieces):
            assert pieces == base_ids
            for skip in (False, True):
                assert tokenizer.decode(ids, skip) == base.decode(base_ids, skip)
        else:
            assert base.unk_token_id in base_ids
            known = [backend.entry(i)[0].text for i in ids if i >= backend.side_start]
            restored = [term for term in known if base.unk_token_id in base.encode(term)]
            assert all(term in tokenizer.decode(ids) for term in restored)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "options",
    [
        {"padding": True},
        {"padding": "max_length", "max_length": 40, "truncation": True},
        {"padding": True, "pad_to_multiple_of": 8},
        {"truncation": True, "max_length": 6},
        {"truncation": True, "max_length": 8, "stride": 2, "return_overflowing_tokens": True},
        {"add_special_tokens": False},
        {"text_pair": ["We saw it.", "One day"], "truncation": True, "max_length": 12},
    ],
    ids=lambda options: "+".join(options),
)
def test_text_without_terms_is_encoded_as_by_the_base(name, side, options, monkeypatch):
    base, tokenizer = with_terms(name, TERMS)
    for compared in (base, tokenizer):
        compared.pad_token = compared.pad_token or compared.eos_token
        monkeypatch.setattr(compared, "truncation_side", side)
    texts = ["They had one day with the  other group, and it was not long.", ""]
    options = options | {"padding_side": side, "return_token_type_ids": True}
    assert tokenizer(texts, **options) == base(texts, **options)
    options |= {"return_offsets_mapping": True, "return_special_tokens_mask": True}
    ours, theirs = tokenizer(texts, **options), base(texts, **options)
    assert ours == theirs
    assert (ours.word_ids(), ours.tokens()) == (theirs.word_ids(), theirs.tokens())
    assert ours.sequence_ids() == theirs.sequence_ids()


@pytest.mark.downloads
def test_merging_comes_before_truncation():
    _, tokenizer = with_terms(BERT, TERMS)
    encoded = tokenizer(TEXT, truncation=True, max_length=6)
    assert encoded.tokens() == ["[CLS]", "take", "apixaban", "for", "atrial fibrillation", "[SEP]"]
    assert encoded.word_ids() == [None, 0, 1, 2, 3, None]
    assert encoded.char_to_token(TEXT.index("fibr")) == 4


@pytest.mark.parametrize("name", FAMILIES)
def test_word_numbers_have_no_gaps(name):
    _, tokenizer = with_terms(name, TERMS)
    words = set(tokenizer(TEXT, add_special_tokens=False).word_ids())
    assert words == set(range(len(words)))


@pytest.mark.downloads
def test_split_words_are_never_merged_with_each_other():
    _, tokenizer = with_terms(BERT, TERMS)
    encoded = tokenizer(["apixaban", "atrial", "fibrillation"], is_split_into_words=True)
    assert encoded.tokens()[1] == "apixaban"
    assert "atrial fibrillation" not in encoded.tokens()
    assert set(encoded.word_ids()) == {None, 0, 1, 2}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("text", ["Do [TRADE] now", "x[TRADE][TRADE]y", "([TRADE]).", "[TRADE]"])
def test_control_terms_always_match_and_can_be_skipped(name, text):
    base, tokenizer = with_terms(name, [Term("[TRADE]", control=True)])
    assert matches(tokenizer, text) == ["[TRADE]"] * text.count("[TRADE]")
    ids = tokenizer.encode(text)
    decoded = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False))
    if name == BERT:  # It keeps neither case nor spaces.
        assert decoded.count("[TRADE]") == text.count("[TRADE]")
    else:
        assert decoded == text
    assert "trade" not in tokenizer.decode(ids, skip_special_tokens=True).lower()
    assert max(tokenizer.encode(text, split_special_tokens=True)) < len(base)


@pytest.mark.downloads
def test_a_term_is_found_inside_an_unknown_token():
    _, tokenizer = with_terms(BERT, ["🩺"])
    assert tokenizer.tokenize("🧬🧬🩺🧬 🧬") == ["[UNK]", "🩺", "[UNK]", "[UNK]"]


@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_join_to_the_same_text_as_ids(name):
    base, tokenizer = with_terms(name, TERMS)
    joined = tokenizer.convert_tokens_to_string(tokenizer.tokenize(TEXT))
    assert joined == base.convert_tokens_to_string(base.tokenize(TEXT))


@pytest.mark.downloads
def test_pickling_keeps_terms_class_and_encodings():
    base, tokenizer = with_terms(SMOL, TERMS)
    restored = pickle.loads(pickle.dumps(tokenizer))
    assert isinstance(restored, type(base))
    assert restored.encode(TEXT) == tokenizer.encode(TEXT) != base.encode(TEXT)
    assert pickle.loads(pickle.dumps(tokenizer(TEXT))).word_ids() == tokenizer(TEXT).word_ids()


@pytest.mark.downloads
def test_chat_templates_merge_terms():
    base, tokenizer = with_terms(f"{SMOL}-Instruct", TERMS)
    chat = [{"role": "user", "content": TEXT}]
    ids, base_ids = (t.apply_chat_template(chat)["input_ids"] for t in (tokenizer, base))
    assert len(ids) < len(base_ids)
    assert tokenizer.backend_tokenizer.expand(ids) == base_ids


@pytest.mark.downloads
def test_nothing_falls_back_to_base_ids_silently(tmp_path):
    _, tokenizer = with_terms(SMOL, TERMS)
    assert tokenizer.backend_tokenizer.encode(TEXT).ids == tokenizer.encode(TEXT)
    with pytest.raises(SideVocabError, match="from_terms"):
        tokenizer.add_tokens(["rivaroxaban"])
    with pytest.raises(AttributeError, match="leave the packs out"):
        tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(UnknownIdError, match=str(len(tokenizer))):
        tokenizer.decode([5, len(tokenizer)])
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def byte_encoder():
    return BaseEncoder(real_tokenizer(SMOL))


PARTS = ["apixaban", " ", "  ", "心肌", "é", "e\u0301", "🩺", "-", "\n", "7", "<|im_end|>"]


@pytest.mark.downloads
@given(st.lists(st.lists(st.sampled_from(PARTS), max_size=12).map("".join), max_size=4))
def test_edges_worked_out_from_bytes_are_those_of_the_offsets(byte_encoder, texts):
    encodings = byte_encoder.bare.encode_batch(texts)
    ids = [encoding.ids for encoding in encodings]
    quick = TokenStream.join_bytes(texts, ids, byte_encoder._byte_counts)
    plain = TokenStream.join(texts, ids, [encoding.offsets for encoding in encodings])
    for name, values in vars(plain).items():
        assert getattr(quick, name).tolist() == values.tolist()


def test_offsets_that_are_read_late_follow_the_options_of_their_own_call(model, tokenizer):
    merging = Pack.from_terms(model, tokenizer, ["apixaban"]).tokenizer(tokenizer)
    first = merging("</s> apixaban")
    merging("</s> apixaban", split_special_tokens=True)
    assert first.encodings[0].offsets == [(0, 4), (4, 13)]


@pytest.fixture
def pack_tokenizer(model, tokenizer):
    return Pack.from_terms(model, tokenizer, ["apixaban"]).tokenizer(tokenizer)


def lock_of(tokenizer):
    return tokenizer.backend_tokenizer.base_encoder.settings_lock


def test_a_busy_tokenizer_holds_up_neither_its_copies_nor_others(pack_tokenizer, model, tokenizer):
    expected = pack_tokenizer.encode(TEXT)
    with ThreadPoolExecutor(1) as pool, lock_of(pack_tokenizer):
        others = [
            Pack.from_terms(model, tokenizer, ["apixaban"]).tokenizer(tokenizer),
            copy.deepcopy(pack_tokenizer),
            pickle.loads(pickle.dumps(pack_tokenizer)),
        ]
        for other in others:
            assert pool.submit(other.encode, TEXT).result(timeout=60) == expected


def test_views_share_their_parents_lock_even_when_copied_with_it(pack_tokenizer):
    pair = (pack_tokenizer, pack_tokenizer.with_active([]))
    for parent, view in (pair, copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))):
        assert view.backend_tokenizer.base is parent.backend_tokenizer.base
        assert lock_of(view) is lock_of(parent) is lock_of(copy.copy(parent))


def test_threads_on_a_tokenizer_and_its_view_keep_their_own_options(pack_tokenizer):
    view = pack_tokenizer.with_active(pack_tokenizer.backend_tokenizer.active)
    together = threading.Barrier(2)

    def lengths_from(tokenizer, max_length):
        together.wait()
        options = {"truncation": True, "max_length": max_length}
        return {len(tokenizer([TEXT] * 2, **options).input_ids[0]) for _ in range(100)}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lengths_from, [pack_tokenizer, view], [3, 7])) == [{3}, {7}]


def test_the_lock_is_no_part_of_the_hash_that_datasets_caches_by(pack_tokenizer):
    before = datasets.fingerprint.Hasher.hash(pack_tokenizer)
    with lock_of(pack_tokenizer):
        assert datasets.fingerprint.Hasher.hash(pack_tokenizer) == before
