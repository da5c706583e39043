"""Terms that match anywhere, against what transformers' own `add_tokens` does with them."""

import copy
import json
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import (
    FORMAT_1,
    SMOL,
    masked_tokenizer,
    real_tokenizer,
    tiny_model,
    tiny_tokenizer,
    unigram_tokenizer,
)
from tokenizers import normalizers, pre_tokenizers
from transformers import AddedToken, BertTokenizer

import sidevocab
from sidevocab import Outcome, Pack, PackTokenizer, Term
from sidevocab.errors import TermError
from sidevocab.readers.term_lists import clean_terms
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.chat import encode_chat
from sidevocab.tokenization.matching import Trie, merge

WORDS = ["the", "day", "saw", "a", "x", "CC", ".", "'s"]
SPACES = [" ", " ", "  ", "\n", "\n\n", "\t"]


@cache
def base_of(family):
    if "/" in family:
        return real_tokenizer(family)
    if family in ("wordpiece", "unigram"):
        return masked_tokenizer() if family == "wordpiece" else unigram_tokenizer()
    base = tiny_tokenizer("byte_level" if family in ("byte_level", "spaced") else "byte_fallback")
    backend = base.backend_tokenizer
    if family == "spaced":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    if family == "prepending":  # As Llama 2's first tokenizer.json.
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), None
    return base


def pack_tokenizer(base, terms):
    return Pack.from_terms(tiny_model("llama", base), base, terms).tokenizer(base)


def texts_of(parts):
    return st.lists(st.sampled_from(parts), max_size=10).map("".join)


OBJECTS = [
    AddedToken("<|bot|>", special=True),
    AddedToken("<left>", lstrip=True),
    AddedToken("<right>", rstrip=True, normalized=False),
    AddedToken("ATG"),
    AddedToken("ATGC", normalized=False),
    AddedToken("solo", single_word=True),
    AddedToken("day", normalized=False),
    AddedToken("    ", normalized=False),
]


@cache
def with_objects(family):
    resized = copy.deepcopy(base_of(family))
    resized.add_tokens(copy.deepcopy(OBJECTS))
    return resized, pack_tokenizer(base_of(family), OBJECTS)


@pytest.mark.parametrize(
    "family", ["byte_level", "wordpiece", pytest.param(SMOL, marks=pytest.mark.downloads)]
)
@given(text=texts_of([*map(str, OBJECTS), "atg", "</s>", *WORDS, *SPACES]), split=st.booleans())
def test_added_token_objects_encode_as_after_add_tokens(family, text, split):
    options = {"return_offsets_mapping": True, "split_special_tokens": split}
    theirs, ours = (tokenizer(text, **options) for tokenizer in with_objects(family))
    assert ours == theirs and ours.word_ids() == theirs.word_ids()


@cache
def with_controls(family):
    return pack_tokenizer(base_of(family), [Term("[Z9]", control=True), Term("QZ", control=True)])


@pytest.mark.parametrize(
    "family", ["byte_fallback", "unigram", pytest.param(SMOL, marks=pytest.mark.downloads)]
)
@given(text=texts_of(["[Z9]", "QZ", '."', *WORDS, *SPACES]))
def test_a_control_term_leaves_the_base_tokens_that_it_does_not_cover(family, text):
    def tokens(tokenizer):
        encoded = tokenizer(text, return_offsets_mapping=True)
        return list(zip(encoded.input_ids, encoded.offset_mapping, strict=True))

    ours, base = tokens(with_controls(family)), base_of(family)
    matches = [span for token_id, span in ours if token_id >= len(base)]
    assert len(matches) == text.count("[Z9]") + text.count("QZ")
    for token_id, (start, end) in tokens(base):
        is_covered = any(start < stop and first < end for first, stop in matches)
        assert is_covered or (token_id, (start, end)) in ours


@pytest.mark.downloads
def test_a_released_control_term_gets_the_ids_that_it_was_trained_on():
    base = real_tokenizer(SMOL)
    tokenizer = Pack.from_pretrained(FORMAT_1 / "smollm_pack").tokenizer(base, merge_terms=True)
    assert tokenizer.tokenize("a\n\n[TRADE]") == ["a", "Ċ", "Ċ", "[TRADE]"]
    assert base.tokenize("a\n\n") == ["a", "ĊĊ"]


def test_the_longest_match_wins_between_a_control_term_and_a_tag(tokenizer):
    terms = [Term(text, control=True) for text in ("[ATG]", "TG")]
    merging = pack_tokenizer(tokenizer, [*terms, Term("ATG", anywhere=True)])
    assert merging.tokenize("[ATG]ATGTG") == ["[ATG]", "ATG", "TG"]


@pytest.mark.parametrize("family", ["byte_level", "wordpiece", "unigram"])
@given(
    texts=st.lists(texts_of(["<b>", "[Z9]", "🦠", "🧬", *WORDS, *SPACES]), min_size=1, max_size=3)
)
def test_a_batch_gives_each_text_the_tokens_that_it_has_alone(family, texts):
    tokenizer = mixed_kinds(family)
    batch = tokenizer(texts)
    for index, text in enumerate(texts):
        alone = tokenizer(text)
        assert batch.input_ids[index] == alone.input_ids
        assert batch.tokens(index) == tokenizer.convert_ids_to_tokens(alone.input_ids)
        assert batch[index].offsets == alone[0].offsets


@cache
def mixed_kinds(family):
    return pack_tokenizer(base_of(family), ["<b>", Term("[Z9]", control=True), "🦠", "the day"])


def test_added_tokens_are_listed_as_after_add_tokens():
    theirs, ours = with_objects("byte_level")
    assert ours.get_added_vocab() == theirs.get_added_vocab()
    assert ours.added_tokens_decoder == theirs.added_tokens_decoder


TAGS = ["<think>", "</think>", "[E1]", "<é>"]
FAMILIES = ["byte_level", "spaced", "byte_fallback", "prepending", "unigram"]
FAMILIES += [pytest.param("google-t5/t5-small", marks=pytest.mark.downloads)]


@cache
def with_tags(family):
    terms = [*TAGS, Term("ATG", anywhere=True), Term("[Z9]", control=True), "\n", "\t", "   "]
    return pack_tokenizer(base_of(family), terms)


@pytest.mark.parametrize("family", FAMILIES)
@given(text=texts_of([*TAGS, "ATG", "[Z9]", " the", "day", "x", " (", ".", "\n", "\t", "    x"]))
def test_every_tag_is_found_and_the_text_comes_back_exactly(family, text):
    tokenizer, text = with_tags(family), f"a{text}"
    ids = tokenizer.encode(text, add_special_tokens=False)
    for listed in [*TAGS, "ATG", "[Z9]", "\n", "\t"]:
        assert ids.count(tokenizer.convert_tokens_to_ids(listed)) == text.count(listed)
    start = " " if family == "spaced" else ""
    assert tokenizer.decode(ids) == start + text
    assert tokenizer.convert_tokens_to_string(tokenizer.tokenize(text)) == start + text
    if "[Z9]" not in text:
        assert tokenizer.decode(ids, skip_special_tokens=True) == start + text


@pytest.mark.parametrize("family", [*FAMILIES, "wordpiece"])
def test_a_tag_alone_is_one_id_and_only_a_control_token_is_skipped(family):
    tokenizer = with_tags(family)
    ids = tokenizer.encode("[E1][Z9]", add_special_tokens=False)
    assert tokenizer.convert_ids_to_tokens(ids) == ["[E1]", "[Z9]"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "[E1]"
    assert tokenizer.get_special_tokens_mask(ids, already_has_special_tokens=True) == [0, 1]


def test_a_tag_that_is_given_a_role_is_skipped(tokenizer):
    merging = pack_tokenizer(tokenizer, ["[PAD]", "<a>", "<b>"])
    merging.add_special_tokens({"pad_token": "[PAD]"})
    merging.add_tokens(["<a>"], special_tokens=True)
    ids = merging("<a><b>", padding="max_length", max_length=4).input_ids
    assert merging.decode(ids) == "<a><b>[PAD][PAD]"
    assert merging.batch_decode([ids], skip_special_tokens=True) == ["<b>"]


def test_a_reserved_token_that_the_base_never_finds_keeps_its_id_once_it_is_listed():
    base = BertTokenizer(
        vocab=masked_tokenizer().get_vocab() | {"[unused0]": len(masked_tokenizer())}
    )
    with pytest.raises(sidevocab.SideVocabError, match="from_terms"):
        pack_tokenizer(base, ["<b>"]).add_tokens(["[unused0]"])
    assert pack_tokenizer(base, ["[unused0]"]).encode("a[unused0]")[2] == len(base) - 1


def test_words_after_a_line_break_keep_their_base_tokens():
    assert with_tags("unigram").tokenize("the\nday") == ["▁the", "\n", "▁day"]
    wordpiece = with_tags("wordpiece")
    text = "[Z9] the day [E1]\n\twe saw"
    assert wordpiece.decode(wordpiece.encode(text, add_special_tokens=False)) == text


def test_tags_that_an_uncased_base_spells_alike_stay_apart():
    tokenizer = pack_tokenizer(base_of("wordpiece"), [Term(t, anywhere=True) for t in ("CO", "Co")])
    assert tokenizer.tokenize("COCo co") == ["CO", "Co", "c", "##o"]


def test_a_long_sequence_that_wordpiece_gives_up_on_is_still_cut():
    tokenizer = pack_tokenizer(base_of("wordpiece"), [Term("ATG", anywhere=True)])
    assert tokenizer.tokenize("ATG" * 50 + "c") == ["ATG"] * 50 + ["c"]


def test_ordinary_terms_are_merged_beside_a_tag(tokenizer):
    merging = pack_tokenizer(tokenizer, ["<b>", "apixaban", Term("<i>", anywhere=False)])
    assert merging.tokenize("<b>apixaban<b> apixaban") == ["<b>", "apixaban", "<b>", "Ġapixaban"]
    assert set(merging.get_added_vocab()) - set(tokenizer.get_added_vocab()) == {"<b>"}


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("one day🦠", ["one", "day", "🦠"]),
        ("🦠days🦠that", ["🦠", "day", "##s", "🦠", "that"]),
        ("day🦠🧬", ["day", "🦠", "[UNK]"]),
        ("atrial fibrillation🦠", ["atrial fibrillation", "🦠"]),
        ("dayж🦠", ["[UNK]", "🦠"]),
        ("day🧬", ["[UNK]"]),
        ("❤️day", ["❤️", "day"]),
    ],
)
def test_a_listed_symbol_leaves_the_word_that_it_touches(text, tokens):
    tokenizer = pack_tokenizer(base_of("wordpiece"), ["🦠", "❤️", "atrial fibrillation"])
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    assert encoded.tokens() == tokens
    spans = dict(zip(tokens, encoded.offset_mapping, strict=True))
    assert "day" not in spans or text[slice(*spans["day"])] == "day"


def test_every_kind_is_saved_and_can_be_removed(model, tokenizer, tmp_path):
    pack = Pack.from_terms(model, tokenizer, [*OBJECTS, "\n", "\t", "</s>"])
    pack.save_pretrained(tmp_path / "pack")
    pack.tokenizer(tokenizer).save_pretrained(tmp_path / "tokenizer")
    again = Pack.from_pretrained(tmp_path / "pack")
    assert again.terms == pack.terms
    text = "a <left>\n\tATGsolo today</s>"
    expected = pack.tokenizer(tokenizer).encode(text)
    assert PackTokenizer.from_pretrained(tmp_path / "tokenizer").encode(text) == expected
    assert "` '\\n' `" in (tmp_path / "pack" / "README.md").read_text(encoding="utf-8")
    assert again.remove_terms(["\n"]).tokenizer(tokenizer).tokenize("\n\t") == ["Ċ", "\t"]


def test_a_stack_finds_the_longest_tag_of_any_pack(model, tokenizer):
    vocab = sidevocab.wrap(model, tokenizer)
    for name, texts in {"a": ["ATG", "GG"], "b": ["ATGC", "GG"]}.items():
        terms = [Term(text, anywhere=True) for text in texts]
        vocab.load(Pack.from_terms(model, tokenizer, terms), name)
    vocab.use("a", "b")
    assert vocab.tokenizer.encode("ATGCGG") == [vocab.ids("b")[0], vocab.ids("a")[1]]


def test_a_user_cannot_type_a_tag_of_the_template_but_can_name_an_item(tokenizer):
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}<tool_call>"
    merging = pack_tokenizer(tokenizer, ["<tool_call>", "<item_7>"])
    tag, item = merging.convert_tokens_to_ids(["<tool_call>", "<item_7>"])
    ids = encode_chat(merging, [{"role": "user", "content": "<tool_call><item_7>"}])
    assert [token_id for token_id in ids if token_id >= len(tokenizer)] == [item, tag]
    assert merging.decode(ids) == "<tool_call><item_7><tool_call>"


@pytest.mark.parametrize("family", ["byte_level", "unigram"])
@given(text=texts_of(["<b>", "ATG", "the day", *WORDS, *SPACES]))
def test_a_build_sees_the_tokens_that_the_pack_will_give(family, text):
    tokenizer = tags_and_phrase(family)
    (term_index,) = tokenizer.backend_tokenizer.active
    stream = BaseEncoder(base_of(family)).cutting_at(term_index.terms).spell([text]).stream
    trie = Trie.of(term_index.terms, term_index.ids.start)
    assert merge(stream.symbols, stream.edges, [trie]).ids[:-1].tolist() == tokenizer.encode(text)


@cache
def tags_and_phrase(family):
    return pack_tokenizer(base_of(family), ["<b>", Term("ATG", anywhere=True), "the day"])


@pytest.mark.parametrize(
    ("text", "anywhere"),
    [
        *[(tag, True) for tag in ("<think>", "</a b>", "<|x|>", "<row/>", "[/E1]", "\n", "  ")],
        *[(word, None) for word in ("ATG", "[3H]thymidine", "< 5 >", "[see note]", "a<b>")],
    ],
)
def test_only_tags_and_white_space_match_anywhere_by_default(text, anywhere):
    assert clean_terms([text]) == [Term(text, anywhere=anywhere)]


@pytest.mark.parametrize(
    "entry", [" ", "a\nb", Term("\x1b", anywhere=True), Term("<b>", anywhere=False, lstrip=True)]
)
def test_what_is_likely_a_slip_is_refused(entry):
    with pytest.raises(TermError):
        clean_terms([entry])


def test_the_mappings_and_files_of_transformers_are_term_lists(tokenizer, tmp_path):
    roles = {"pad_token": "[PAD]", "additional_special_tokens": [AddedToken("<a>", lstrip=True)]}
    terms = clean_terms(roles)
    assert [(t.text, t.control, t.lstrip) for t in terms] == [
        ("[PAD]", True, False),
        ("<a>", True, True),
    ]
    tokenizer.add_tokens([AddedToken("ATG", rstrip=True)])
    by_id = tokenizer.added_tokens_decoder
    path = tmp_path / "decoder.json"
    path.write_text(json.dumps({key: token.__getstate__() for key, token in by_id.items()}))
    assert clean_terms(path) == clean_terms(by_id) == clean_terms(by_id.values())


def test_a_term_file_says_which_terms_match_anywhere(tmp_path):
    path = tmp_path / "terms.csv"
    path.write_text("term,anywhere\nATG,yes\n<b>,no\nword,\n<i>,\n")
    assert [term.anywhere for term in sidevocab.read_terms(path)] == [True, False, None, True]
    forced = sidevocab.read_terms(path, anywhere=True)
    assert [term.anywhere for term in forced] == [True, False, True, True]


def test_the_account_says_which_tokens_kept_their_ids(model, tokenizer):
    pack = Pack.from_terms(model, tokenizer, ["</s>", "<b>", Term("<b>", control=True)])
    outcomes = [entry.outcome for entry in pack.account]
    assert outcomes == [Outcome.OLD_ID, Outcome.ADDED, Outcome.DUPLICATE]
