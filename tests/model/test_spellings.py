"""The pointer at the edges of words, with real tokenizers."""

import random

import pytest
import torch
from models import COMMON, JARGON, tiny_tokenizer

from sidevocab import Term
from sidevocab.model.pointer import Pointer
from sidevocab.model.pointer_features import Context, TermTable
from sidevocab.tokenization.base_encoder import BaseEncoder, word_edges
from sidevocab.tokenization.matching import number_forms
from sidevocab.tokenization.tokenizer import PackTokenizer

TERMS = [*map(Term, [*JARGON, "one day", "VACUUM"]), Term("ATG", anywhere=True)]


class Speller:
    """A tokenizer with `TERMS`, and an untrained pointer for it."""

    def __init__(self, family):
        base = tiny_tokenizer(family)
        encoder = BaseEncoder(base)
        terms = encoder.with_forms(TERMS)
        self.tokenizer = PackTokenizer.over(base, len(base))
        self.tokenizer.backend_tokenizer.use_only(terms)
        entries = dict(number_forms(terms, len(base)))
        forms = {token_id: form for token_id, (_, form) in entries.items()}
        owners = {token_id: term for token_id, (term, _) in entries.items()}
        self.table = TermTable(forms, forms, torch.device("cpu"), owners, word_edges(encoder))

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def next_id(self, text, more):
        return self.ids(text + more)[len(self.ids(text))]

    def predict(self, text, odds):
        """Return the probabilities after `text`, where the model gives `odds` to some ids."""
        given = torch.full((1, self.table.size), 1e-9)
        given[0, list(odds)] = torch.tensor(list(odds.values()))
        ids = torch.tensor([self.ids(text)])
        position, log_probs = torch.tensor([ids.shape[1] - 1]), (given / given.sum()).log()
        return Pointer.zeros().predict(Context(self.table, ids), position, log_probs)[0].exp()


@pytest.fixture(scope="module", params=["byte_level", "byte_fallback"])
def speller(request):
    return Speller(request.param)


def test_a_term_never_starts_inside_a_word(speller):
    term, spaced = speller.next_id("we (", "VACUUM"), speller.next_id("we", " VACUUM")
    for text in "we saw VACUUM", "we saw":
        assert speller.predict(text, {term: 0.99, spaced: 0.01})[term] < 1e-5
    assert speller.predict("we saw (", {term: 0.99, spaced: 0.01})[term] > 0.9


def test_what_the_tokenizer_gives_is_never_ruled_out(speller):
    rng, parts = random.Random(0), [*COMMON[:4], *(term.text for term in TERMS), *"(-\n"]
    text = "".join(rng.choice(parts) + rng.choice(["", " "]) for _ in range(400))
    ids = torch.tensor([speller.ids(text)])
    uniform = torch.zeros(ids.shape[1] - 1, speller.table.size).log_softmax(1)
    after = Context(speller.table, ids).keep_words_whole(torch.arange(len(uniform)), uniform)
    assert (after - uniform).gather(1, ids[0, 1:, None]).min() > -1


def test_a_term_that_was_read_after_a_space_is_offered_without_one(speller):
    term = speller.next_id("we (", "apixaban")
    odds = {int(speller.table.subword(torch.tensor(term), 0)): 1.0}
    assert speller.predict("we saw apixaban and (", odds)[term] > 0.05
    assert speller.predict("we saw VACUUM and (", odds)[term] < 1e-6


def test_a_word_that_begins_a_term_of_the_context_is_finished_if_the_model_is_unsure(speller):
    context, start = "we saw VACUUM and (", "V"
    right, *others = (speller.next_id(context + start, letter) for letter in "AEIO")
    unsure, sure = dict.fromkeys(others, 1.0), {others[0]: 0.9, others[1]: 0.1}
    assert speller.predict(context + start, unsure).argmax() == right
    assert speller.predict(context + start, sure).argmax() == others[0]
    assert speller.predict("we saw apixaban and (V", unsure)[right] < 1e-6
