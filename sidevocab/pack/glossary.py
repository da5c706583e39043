"""Side ids for the meanings of terms, and initial weights with which they need no training.

At first a term has one id for each base token of its meaning, so the model reads the same as if the
meaning were pasted in. A build then tries fewer ids, each for a run of those tokens.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import regex
import torch

from sidevocab.config import Table
from sidevocab.model.adapter import LAST_MIX, PLAIN_MIX, InitialEmbeddings
from sidevocab.model.view import ModelView
from sidevocab.model.weights import SideWeights
from sidevocab.pack import history
from sidevocab.pack.account import AccountEntry, Outcome
from sidevocab.pack.initializers import untrained_bias
from sidevocab.pack.manifest import Meanings
from sidevocab.pack.weights import Part
from sidevocab.readers.term_fields import as_in_running_text
from sidevocab.terms import MAX_MEANING_TOKENS, Term, count_forms, starts_unspaced
from sidevocab.tokenization.base_encoder import BaseEncoder

if TYPE_CHECKING:
    from sidevocab.pack.pack import Pack

_BRACKET_TOKENS = 4
# Numbers and negations are frequent tokens, but a meaning is wrong without them.
_INDISPENSABLE = regex.compile(
    r"\p{N}|%|\b(?:no|not|non|nor|never|without|except|only|kein\w*|nicht|ohne|pas|sans|sin)\b"
    r"|['’]t\b|[不无無非没沒未]",
    regex.IGNORECASE,
)
_NO_CONTENT = regex.compile(r"[\p{P}\s]*")


class Word(NamedTuple):
    """A word of a meaning, its base tokens, and how informative it is."""

    text: str
    ids: tuple[int, ...]
    weight: float


def has_meaning(term: Term) -> bool:
    """Return whether a listed term has a meaning to teach. An added token never has."""
    return bool(term.gloss) and not term.is_added_token


def text_encoder(view: ModelView) -> BaseEncoder:
    """Return an encoder for a glossary's text, which treats added tokens as plain text."""
    encoder = BaseEncoder(view.tokenizer)
    return encoder.reading_as_text(encoder.added_tokens)


def spell_meanings(
    terms: Iterable[Term], view: ModelView, present: Iterable[Term] = ()
) -> tuple[list[Term], tuple[AccountEntry, ...]]:
    """Give each term one id for each token of its meaning.

    Args:
        terms: Checked terms that have a definition or a full form.
        view: The base model.
        present: The terms that the pack has already.

    Returns:
        The terms to add, and an entry for every one of `terms`.
    """
    encoder, taken = text_encoder(view), {term.text for term in present if term.meaning}
    spelled, account = [], []
    for listed in as_in_running_text(terms):
        term = _within_limit(listed, encoder)
        forms, ids = encoder.forms_of_mentions(term), encoder.known_ids(term.gloss)
        is_spelled = ids and (forms or view.is_autoregressive)
        if view.is_autoregressive:
            forms, ids = (), encoder.bare.encode(f" ({term.gloss})").ids
        runs = [(token_id,) for token_id in ids if token_id not in encoder.special_ids]
        del runs[MAX_MEANING_TOKENS:]
        has_special_token = any(token in term.text for token in view.tokenizer.all_special_tokens)
        if term.text in taken:
            account.append(AccountEntry(term.text, Outcome.IN_THE_PACK))
        elif has_special_token or not is_spelled:
            detail = "it holds a special token, or the term or its meaning is all unknown tokens"
            account.append(AccountEntry(term.text, Outcome.UNSPELLABLE, detail))
        else:
            taken.add(term.text)
            spelled.append(_with_runs(replace(term, forms=forms, similar=()), runs))
            is_cut = term.gloss != listed.gloss
            account.append(AccountEntry(term.text, Outcome.CUT if is_cut else Outcome.ADDED))
    return spelled, tuple(account)


def words_of(term: Term, encoder: BaseEncoder) -> list[Word]:
    """Split a term's meaning into words. Rarer tokens have higher ids, and so weigh more."""
    stream = encoder.spell([f" {term.gloss}"]).stream
    words = []
    for start, stop in pairwise(np.flatnonzero(stream.edges)):
        ids = tuple(stream.symbols[start:stop].tolist())
        text = encoder.bare.decode(list(ids)).strip()
        weight = 0 if _NO_CONTENT.fullmatch(text) else sum(ids)
        words.append(Word(text, ids, math.inf if _INDISPENSABLE.search(text) else weight))
    return words


def with_key_words(term: Term, share: float, encoder: BaseEncoder) -> Term:
    """Return a term with ids for the rarest words of its meaning, up to `share` of its ids.

    A causal model copies facts from single tokens, so each id keeps one, as the last of its run.
    """
    words, room = words_of(term, encoder), int(share * len(term.meaning))
    kept = set()
    for index in sorted(range(len(words)), key=lambda index: -words[index].weight):
        _, ids, weight = words[index]
        if weight == math.inf or (weight and len(ids) <= room):
            kept.add(index)
            room -= len(ids)
    runs, run = [], tuple[int, ...]()
    for index, word in enumerate(words):
        for token_id in word.ids:
            run += (token_id,)
            if index in kept:
                runs.append(run)
                run = ()
    return _with_runs(term, runs) if runs else term


def with_even_runs(term: Term, share: float) -> Term:
    """Return a term with `share` of its embeddings, for equal runs of its meaning's tokens."""
    ids = torch.tensor(term.meaning).flatten()
    runs = ids.tensor_split(math.ceil(share * len(ids)))
    return _with_runs(term, [tuple(run.tolist()) for run in runs])


@torch.no_grad()
def initial_weights(terms: Sequence[Term], view: ModelView, table: Table) -> SideWeights:
    """Return weights that embed each id as its run's last token, or on an encoder its mean."""
    sample = view.sample_embeddings()
    mix = LAST_MIX if view.is_causal else PLAIN_MIX
    initial = InitialEmbeddings(sample[:0], torch.zeros(len(terms)), mix)
    weights = SideWeights.initial(terms, initial, sample, view.embed, view.head_width, table)
    weights.bias.fill_(untrained_bias(count_forms(terms), view))
    return weights


def with_untrained(
    pack: "Pack", terms: Sequence[Term], view: ModelView, record: Meanings | None = None
) -> "Pack":
    """Add `terms` as `spell_meanings` returned them. They need no stored embeddings."""
    part = Part.of(terms, "none", initial_weights(terms, view, "none").state_dict())
    last = pack.parts[-1] if pack.parts else None
    if last and last.teaches and last.shares_networks_with(part) and not record:
        return history.with_last_part_extended(pack, part)
    return history.with_part(pack, part, meanings=record)


def _with_runs(term: Term, runs: Sequence[tuple[int, ...]]) -> Term:
    spellings = tuple(filter(None, term.forms))
    followers = ((),) * (len(runs) - bool(spellings))
    return replace(term, forms=spellings + followers, meaning=tuple(runs))


def _within_limit(term: Term, encoder: BaseEncoder) -> Term:
    """Truncate a meaning that is too long, at a space unless its script has none."""
    offsets = encoder.offsets(term.gloss)
    limit = MAX_MEANING_TOKENS - _BRACKET_TOKENS
    if len(offsets) <= limit:
        return term
    kept = term.gloss[: offsets[limit][0] + 1]
    words, _, rest = kept.rpartition(" ")
    is_spaced = words and not any(map(starts_unspaced, rest))
    return replace(term, full_form="", definition=words if is_spaced else kept[:-1])
