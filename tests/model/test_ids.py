"""An id means one thing, whatever is loaded, switched or unloaded."""

import copy
import json
import pickle
import warnings
from functools import cache

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from models import masked_tokenizer, tiny_model, tiny_tokenizer, with_bias
from transformers import AutoModelForMaskedLM, DataCollatorForLanguageModeling

import sidevocab
from sidevocab import Pack, PackTokenizer, SideVocabError, Term
from sidevocab.errors import UnknownIdError

pytestmark = pytest.mark.filterwarnings("ignore:This pack takes ids")

TERMS = {
    "a": ["apixaban", Term("[PAD]", control=True)],
    "b": ["warfarin", Term("[END]", control=True)],
    "c": ["heparin", "apixaban", Term("[END]", control=True)],
}
TEXT = "apixaban warfarin[END] heparin apixaban[PAD]"


@cache
def packs():
    tokenizer = tiny_tokenizer("byte_level")
    model = tiny_model("llama", tokenizer)
    return {
        name: with_bias(Pack.from_terms(model, tokenizer, terms)) for name, terms in TERMS.items()
    }


@cache
def shared_vocab():
    tokenizer = tiny_tokenizer("byte_level")
    return sidevocab.wrap(tiny_model("llama", tokenizer), tokenizer)


@pytest.fixture
def vocab(model, tokenizer):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(packs()["a"], "a")
    return vocab


class Session(RuleBasedStateMachine):
    """Loads, unloads and switches packs, and keeps every tokenizer and encoding that it made."""

    def __init__(self):
        super().__init__()
        self.vocab = shared_vocab()
        self.loads = {}  # A token for each loaded pack, which a later load doesn't share.
        self.views = []
        self.encodings = []

    def teardown(self):
        for name in self.loads:
            self.vocab.unload(name)

    def some_packs(self, data):
        names = data.draw(st.permutations(sorted(self.loads)))
        return names[: data.draw(st.integers(0, len(names)))]

    def are_loaded(self, loads):
        return loads.items() <= self.loads.items()

    @rule(name=st.sampled_from(sorted(TERMS)), activate=st.booleans())
    def load_or_unload(self, name, activate):
        if self.loads.pop(name, None):
            self.vocab.unload(name)
            return
        self.vocab.load(packs()[name], name, activate=activate)
        if not self.loads:
            assert self.vocab.ids(name).start == len(self.vocab.tokenizer.base_tokenizer)
        self.loads[name] = object()

    @precondition(lambda self: self.loads)
    @rule(data=st.data())
    def use(self, data):
        self.vocab.use(*self.some_packs(data))

    @precondition(lambda self: self.loads)
    @rule(data=st.data())
    def tokenizer_for(self, data):
        names = self.some_packs(data)
        view, loads = self.vocab.tokenizer_for(*names), {name: self.loads[name] for name in names}
        self.views.append((view, loads, view.encode(TEXT)))
        self.encodings.append((view.encode(TEXT), loads))

    @rule()
    def encode(self):
        tokenizer = self.vocab.tokenizer
        ids = tokenizer.encode(TEXT)
        assert tokenizer.convert_tokens_to_ids(tokenizer.tokenize(TEXT)) == ids
        self.encodings.append((ids, {name: self.loads[name] for name in self.vocab.active}))

    @invariant()
    def ids_decode_as_they_did_or_not_at_all(self):
        readers = [(self.vocab.tokenizer, {}), *(view[:2] for view in self.views)]
        for ids, loads in self.encodings:
            for tokenizer, own_loads in readers:
                try:
                    assert tokenizer.decode(ids) == TEXT
                except SideVocabError:
                    assert not (self.are_loaded(loads) and self.are_loaded(own_loads))

    @invariant()
    def views_encode_as_they_did_or_not_at_all(self):
        for view, loads, ids in self.views:
            try:
                assert view.encode(TEXT) == ids
            except SideVocabError:
                assert not self.are_loaded(loads)
            else:
                assert self.vocab.tokenizer.decode(torch.tensor(ids)) == TEXT

    @invariant()
    def every_id_has_its_own_token(self):
        tokenizer = self.vocab.tokenizer
        ids = [token_id for name in self.loads for token_id in self.vocab.ids(name)]
        tokens = tokenizer.convert_ids_to_tokens(ids)
        assert tokenizer.convert_tokens_to_ids(tokens) == ids
        assert list(map(tokenizer.get_vocab().get, tokens)) == ids

    @invariant()
    def only_active_packs_are_written(self):
        with torch.no_grad():
            odds = self.vocab.model(torch.tensor([[5]])).logits[0, -1].softmax(-1)
        written = {name for name in self.loads if odds[self.vocab.ids(name)].any()}
        assert written == set(self.vocab.active)


TestSession = Session.TestCase
TestSession.settings = settings(max_examples=25, stateful_step_count=20)


def test_a_tokenizer_whose_pack_is_gone_is_refused_until_the_pack_is_back(vocab):
    kept, ids = vocab.tokenizer_for("a"), vocab.tokenizer.encode("apixaban")
    vocab.unload("a")
    with pytest.warns(UserWarning, match="ids that an unloaded pack had"):
        vocab.load(packs()["b"], "b")
    assert vocab.tokenizer.encode("warfarin") == ids
    for call in (kept, kept.tokenize, lambda _: kept.decode(torch.tensor(ids))):
        with pytest.raises(SideVocabError, match="has been unloaded"):
            call("apixaban")
    for read in (vocab.tokenizer.decode, vocab.expand):
        with pytest.raises(UnknownIdError):
            read(ids)

    vocab.unload("b")
    vocab.load(packs()["a"], "a")
    assert kept.encode("apixaban") == ids and vocab.tokenizer.decode(ids) == "apixaban"


def test_loading_the_same_pack_again_or_the_next_one_first_gives_no_warning(vocab):
    with warnings.catch_warnings(action="error"):
        vocab.unload("a")
        vocab.load(packs()["a"], "a")
        ids = vocab.tokenizer("apixaban", return_tensors="pt").input_ids
        vocab.load(packs()["b"], "b")
        vocab.unload("a")
    with pytest.raises(UnknownIdError):
        vocab.model(ids)


def test_ids_are_stored_as_plain_numbers(vocab):
    ids = vocab.tokenizer.encode(TEXT)
    assert b"sidevocab" not in pickle.dumps(ids)
    assert json.loads(json.dumps(ids)) == pickle.loads(pickle.dumps(ids)) == ids


def test_a_shared_token_names_the_active_packs_id(vocab):
    vocab.load(packs()["c"], "c")
    for names in (["a"], ["c"], ["c", "a"], ["a", "c"]):
        vocab.use(*names)
        for tokenizer in (vocab.tokenizer, vocab.tokenizer_for(*names)):
            assert tokenizer.tokenize(" apixaban") == ["Ġapixaban"]
            assert tokenizer.convert_tokens_to_ids("Ġapixaban") in vocab.ids(names[0])
            assert tokenizer.get_vocab()["Ġapixaban"] in vocab.ids(names[0])


@pytest.mark.parametrize("role", ["pad_token", "eos_token", "mask_token"])
def test_a_special_token_whose_pack_is_gone_is_refused(vocab, role, tmp_path):
    tokenizer = vocab.tokenizer
    tokenizer.add_special_tokens({role: "[PAD]"})
    vocab.unload("a")
    vocab.load(packs()["b"], "b")
    with pytest.raises(SideVocabError, match=f"change vocab.tokenizer.{role}"):
        getattr(tokenizer, f"{role}_id")
    tokenizer.save_pretrained(tmp_path)
    assert getattr(PackTokenizer.from_pretrained(tmp_path), role) != "[PAD]"
    vocab.load(packs()["a"], "a")
    assert getattr(tokenizer, f"{role}_id") == vocab.ids("a")[-1]


def test_nothing_is_padded_with_another_id(vocab):
    tokenizer, texts = vocab.tokenizer, ["we", "we saw that"]
    tokenizer.pad_token = "[PAD]"
    rows = tokenizer(texts)
    vocab.unload("a")
    for pad in (
        lambda: tokenizer(texts, padding=True),
        lambda: tokenizer.pad(rows),
        lambda: vocab.generate(texts),
    ):
        with pytest.raises(SideVocabError, match="pad_token"):
            pad()
    tokenizer.pad_token = "</s>"
    assert tokenizer(texts, padding=True).input_ids[0][-1] == 2


def test_unloading_takes_a_packs_ids_out_of_the_configs(vocab):
    model, side_id = vocab.model, vocab.ids("a")[-1]
    model.config.pad_token_id, model.generation_config.eos_token_id = side_id, [1, side_id]
    with pytest.warns(UserWarning, match="config.pad_token_id and generation_config.eos_token_id"):
        vocab.unload("a")
    assert (model.config.pad_token_id, model.generation_config.eos_token_id) == (2, [1])


def test_a_copy_made_in_a_block_keeps_the_blocks_packs(vocab):
    vocab.load(packs()["b"], "b")
    with vocab.using("a"):
        expected = vocab.tokenizer.encode(TEXT)
        tokenizer, model = pickle.loads(pickle.dumps(vocab.tokenizer)), copy.deepcopy(vocab.model)
    assert tokenizer.encode(TEXT) == model.sidevocab.tokenizer.encode(TEXT) == expected
    model.sidevocab.use("b")
    assert model.sidevocab.tokenizer.encode(TEXT) == vocab.tokenizer.encode(TEXT) != expected


@pytest.mark.parametrize("unloaded", ["apixaban", "warfarin"])
def test_a_masked_lm_collator_never_draws_an_id_in_a_gap(unloaded):
    tokenizer = masked_tokenizer()
    model = tiny_model("bert", tokenizer, auto=AutoModelForMaskedLM)
    vocab = sidevocab.wrap(model, tokenizer)
    for term in ("apixaban", "warfarin", "heparin"):
        vocab.load(Pack.from_terms(model, tokenizer, [term]), term)
    vocab.unload(unloaded)
    collate = DataCollatorForLanguageModeling(
        vocab.tokenizer, mlm_probability=1, mask_replace_prob=0, random_replace_prob=1, seed=0
    )
    assert model(**collate([vocab.tokenizer("we saw heparin one day")] * 200)).loss.isfinite()
