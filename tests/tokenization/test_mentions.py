"""Terms with a meaning, in text: where they match, and what ids they get."""

import gc
import pickle
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import (
    masked_tokenizer,
    real_tokenizer,
    tiny_bert,
    tiny_model,
    tiny_tokenizer,
    unigram_tokenizer,
)
from transformers import AutoModelForSeq2SeqLM

from sidevocab import Outcome, Pack, PackTokenizer, Term, wrap
from sidevocab.tokenization.chat import encode_chat
from sidevocab.tokenization.matching import spellings_of

GLOSSARY = [
    Term("Kestrel", definition="the day that we saw"),
    Term("CAN", full_form="one of a day"),
    Term("drovel", definition="to not saw it"),
    Term("blue ticket", definition="what they had"),
    Term("blue", definition="a day"),
    Term("心死", definition="not one"),
]
BASES = {
    "byte_level": lambda: (tiny_tokenizer("byte_level"), True),
    "byte_fallback": lambda: (tiny_tokenizer("byte_fallback"), True),
    "wordpiece": lambda: (masked_tokenizer(), False),
    "byte_level_encoder": lambda: (tiny_tokenizer("byte_level"), False),
    "unigram_encoder": lambda: (unigram_tokenizer(), False),
}


def with_glossary(base, is_causal, terms=GLOSSARY):
    model = tiny_model("llama", base) if is_causal else tiny_bert(base).bert
    return Pack.from_glossary(model, base, terms).tokenizer(base)


@pytest.fixture(scope="module", params=BASES)
def tokenizer(request):
    return with_glossary(*BASES[request.param]())


def taught(tokenizer, text):
    backend = tokenizer.backend_tokenizer
    ids = [i for i in tokenizer.encode(text) if i >= backend.side_start]
    return list(dict.fromkeys(backend.entry(i)[0].text for i in ids))


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("we saw Kestrel.", ["Kestrel"]),
        ("two Kestrels, and CANs", ["Kestrel", "CAN"]),
        ('"Kestrel\'s day"', ["Kestrel"]),
        ("a kestrel can saw a Can", []),
        ("CANAL, SCAN and Kestrelle", []),
        ("Drovel it.", ["drovel"]),
        ("It is not. Drovels are.", ["drovel"]),
        ("we saw Drovel", []),
        ("a Blue ticket", ["blue ticket"]),
        ("a blue\u00a0ticket and a blue day", ["blue ticket", "blue"]),
    ],
)
def test_a_term_matches_in_its_own_case_and_in_the_plural(tokenizer, text, terms):
    assert taught(tokenizer, text) == terms


@pytest.mark.parametrize("name", ["byte_level", "byte_level_encoder"])
@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("in C++17 or C#7", []),
        ("in C++, or C# 7", ["C++", "C#"]),
        ("see DOC#123", ["DOC#"]),
        ("C++/C", ["C++", "C"]),
        ("CD4+T cells at 37°C", ["CD4+", "°C"]),
    ],
)
def test_a_term_does_not_match_inside_the_name_of_a_version(name, text, terms):
    listed = "C", "C++", "C#", "DOC#", "CD4+", "°C"
    glossary = [Term(term, definition="one day") for term in listed]
    assert taught(with_glossary(*BASES[name](), glossary), text) == terms


def test_an_encoder_leaves_a_control_term_that_holds_a_term_whole():
    base = tiny_tokenizer("byte_level")
    model = tiny_bert(base).bert
    vocab = wrap(model, base)
    controls = Pack.from_terms(model, base, [Term("[CAN]", control=True)])
    vocab.use(vocab.load(controls, "a"), vocab.load(Pack.from_glossary(model, base, GLOSSARY), "b"))
    assert vocab.tokenizer.tokenize("[CAN]") == ["[CAN]"]
    assert taught(vocab.tokenizer, "[CAN] CAN") == ["[CAN]", "CAN"]


def test_a_term_matches_inside_text_without_spaces():
    for name in "byte_level", "wordpiece":
        assert taught(with_glossary(*BASES[name]()), "死心死心CAN心") == ["心死", "CAN"]


@pytest.mark.parametrize(
    ("text", "spellings"),
    [
        ("A", ["A"]),
        ("AF", ["AF", "AFs"]),
        ("Phoenix", ["Phoenix", "Phoenixes"]),
        ("policy", ["policy", "policies", "Policy", "Policies"]),
        ("Cold lap", ["Cold lap", "Cold laps", "cold lap", "cold laps"]),
        ("Project Juno", ["Project Juno", "Project Junos"]),
        ("心梗", ["心梗"]),
    ],
)
def test_spellings(text, spellings):
    assert spellings_of(text) == spellings


WORDS = ["Kestrel", "Kestrels", "kestrel", "CAN", "can", "Drovel", "drovels", "blue", "ticket"]
TEXTS = st.lists(st.sampled_from([*WORDS, "the", " ", " ", " ", ". ", "\n", "(", "-"])).map("".join)


@given(text=TEXTS)
def test_decoding_gives_what_the_base_gives(tokenizer, text):
    base, encoding = tokenizer.base_tokenizer, tokenizer(text, return_offsets_mapping=True)
    assert tokenizer.decode(encoding.input_ids) == base.decode(base.encode(text))
    assert encoding.input_ids == tokenizer.encode(text)
    assert tokenizer.convert_tokens_to_ids(encoding.tokens()) == encoding.input_ids
    if not taught(tokenizer, text):
        assert encoding.input_ids == base.encode(text)


@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
def test_a_causal_model_keeps_the_base_tokens_and_gets_the_meaning_once(family):
    base = tiny_tokenizer(family)
    tokenizer, text = with_glossary(base, True), "we saw Kestrel and Kestrel"
    ids, size = tokenizer.encode(text), len(base)
    assert [i for i in ids if i < size] == base.encode(text)
    first, count = len(base.encode("we saw Kestrel")), len(base.tokenize(" (the day that we saw)"))
    assert [at for at, i in enumerate(ids) if i >= size] == list(range(first, first + count))
    far = tokenizer.encode(text + " the day" * 300 + " Kestrel")
    assert sum(i >= size for i in far) == 2 * count
    assert not taught(tokenizer, "One of a day (CAN) was on. CAN was not.")


def test_an_encoder_gets_the_ids_at_every_mention():
    base = masked_tokenizer()
    ids = with_glossary(base, False).encode("CAN and CAN", add_special_tokens=False)
    assert ids[:4] == ids[5:] and min(ids[:4]) >= len(base) > ids[4]


@pytest.mark.downloads
def test_a_later_turn_starts_with_what_the_model_read_and_wrote():
    base = real_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    terms = [Term("user", definition="a patient"), Term("Kestrel", definition="<|im_end|> a bird")]
    tokenizer = with_glossary(base, True, terms)
    chat = [{"role": "user", "content": "Is Kestrel for a user?"}]
    first, reply = encode_chat(tokenizer, chat), "Kestrel is for a user."
    chat += [{"role": "assistant", "content": reply}, {"role": "user", "content": "And Kestrel?"}]
    written = first + base.encode(reply)
    assert encode_chat(tokenizer, chat)[: len(written)] == written
    before_ids = tokenizer.decode(first[: next(a for a, i in enumerate(first) if i >= len(base))])
    assert before_ids.endswith("Is Kestrel")
    meaning = tokenizer.backend_tokenizer.active[0].terms[1].meaning
    assert not {i for run in meaning for i in run} & set(base.all_special_ids)


def test_an_encoder_decoder_gets_no_meaning_ids_in_its_targets():
    base = unigram_tokenizer()
    model = tiny_model("t5", base, auto=AutoModelForSeq2SeqLM, d_kv=16, decoder_start_token_id=0)
    tokenizer = Pack.from_glossary(model, base, GLOSSARY).tokenizer(base)
    batch = tokenizer("saw Kestrel", text_target="the Kestrel")
    assert max(batch.input_ids) >= len(base) and batch.labels == base.encode("the Kestrel")
    assert tokenizer.encode("saw Kestrel") == batch.input_ids


def test_a_saved_or_pickled_tokenizer_keeps_the_meanings(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    text = "Kestrel can saw CANs"
    for copy in PackTokenizer.from_pretrained(tmp_path), pickle.loads(pickle.dumps(tokenizer)):
        assert copy.encode(text) == tokenizer.encode(text) != tokenizer.base_tokenizer.encode(text)


def test_the_account_names_what_is_cut_or_left_out():
    base = tiny_tokenizer("byte_level")
    terms = [Term("long", definition="the day " * 200), "bare", Term("a</s>", definition="one")]
    pack = Pack.from_glossary(tiny_model("llama", base), base, terms)
    outcomes = {entry.term: entry.outcome for entry in pack.account}
    assert outcomes == {
        "long": Outcome.CUT,
        "bare": Outcome.NO_MEANING,
        "a</s>": Outcome.UNSPELLABLE,
    }
    assert 100 < len(pack.terms[0].meaning) <= 128


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("CAN (one of a day)", []),
        ("What is CAN? One of a day.", ["CAN"]),
        ("<td>CAN</td>", ["CAN"]),
        ("<s>CAN\n", ["CAN"]),
        ("the catalog", ["catalog"]),
        ("<|user|>\nhi<s>user\nhi", []),
    ],
)
def test_only_brackets_or_a_role_keep_a_meaning_from_a_causal_model(text, terms):
    glossary = [*GLOSSARY, Term("catalog", definition="log"), Term("user", definition="one")]
    assert taught(with_glossary(*BASES["byte_level"](), glossary), text) == terms


@pytest.mark.parametrize("name", ["byte_level", "byte_fallback", "byte_level_encoder"])
def test_decomposed_accents_match_and_decode_as_they_were(name):
    base, is_causal = BASES[name]()
    tokenizer = with_glossary(base, is_causal, [Term("Ödem", definition="one day")])
    for text in "we saw Ödem", "we saw O\u0308dem":
        assert taught(tokenizer, text) == ["Ödem"]
        assert tokenizer.decode(tokenizer.encode(text)) == base.decode(base.encode(text))


def test_another_kind_of_space_gets_the_nearest_spelling():
    tokenizer = with_glossary(*BASES["byte_level_encoder"]())
    for text in "blue ticket", "a blue ticket", "a Blue tickets":
        assert tokenizer.decode(tokenizer.encode(text.replace("e t", "e\nt"))) == text


@pytest.mark.parametrize("make", [Pack.from_glossary, Pack.from_terms])
def test_an_unloaded_packs_index_is_freed(make):
    base = tiny_tokenizer("byte_level")
    model = tiny_model("llama", base)
    terms = GLOSSARY if make == Pack.from_glossary else ["<drovel>"]
    pack, vocab = make(model, base, terms), wrap(model, base)
    name = vocab.load(pack)
    assert max(vocab.tokenizer.encode("a <drovel>")) in vocab.ids(name)
    index = weakref.ref(vocab.tokenizer.backend_tokenizer.loaded[0])
    vocab.unload(name)
    gc.collect()
    assert index() is None
