"""Choosing passages of text, and the scores of the base and of the pack on each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sidevocab.evaluation.attribution import TermUse
from sidevocab.evaluation.scoring import evenly_spaced
from sidevocab.model.view import ModelView
from sidevocab.readers.corpus import cut
from sidevocab.readers.sources import source_numbers
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.wrapper import SideVocab

_MAX_PASSAGE_TOKENS = 256
_MAX_SENTENCE_TOKENS = 64  # One output for a longer text would hide what a term does to it.


class Passage(NamedTuple):
    """A text that fits the model's context.

    Attributes:
        document: The number of the document that it is from.
        tokens: Its length with the pack, without special tokens.
        term_uses: How many of those tokens are terms.
    """

    text: str
    document: int
    tokens: int
    term_uses: int


@dataclass(frozen=True)
class ModelScore:
    """How the base, or the pack, did on one passage.

    Attributes:
        nll: The summed negative log-likelihood in nats, or a `Readout`'s loss.
        seconds: The time of the forward pass.
        terms_guessed: How many terms its top predictions spelled in full.
        neighbour_nll: The summed loss on the masked tokens that touch a term.
    """

    nll: float
    seconds: float
    terms_guessed: int = 0
    neighbour_nll: float = 0.0


@dataclass(frozen=True)
class PassageScore:
    """How the base and the pack both did on one passage.

    Attributes:
        size: What the loss is averaged over: bytes, tokens for a masked model, or 1 for a readout.
        terms_asked: How many terms there were to guess.
        neighbours: How many masked tokens touch a term.
        quiet_cost: The part of the rise in the loss that comes of never writing untrained terms.
    """

    passage: Passage
    base: ModelScore
    pack: ModelScore
    size: float
    terms_asked: int
    uses: list[TermUse]
    neighbours: int = 0
    quiet_cost: float = 0.0

    @property
    def unattributed_cost(self) -> float:
        """The part of the rise in the loss that no term accounts for, in nats."""
        return self.pack.nll - self.base.nll - sum(use.cost for use in self.uses)


def select_passages(vocab: SideVocab, texts: Sequence[str], count: int) -> list[Passage]:
    """Return up to `count` passages from all over `texts`, each short enough for the model."""
    view = ModelView(vocab.model, vocab.tokenizer)
    max_tokens = _MAX_PASSAGE_TOKENS if view.is_causal or view.is_masked else _MAX_SENTENCE_TOKENS
    if view.context_length:
        max_tokens = min(max_tokens, view.context_length // 2)
    numbered = list(zip(texts, source_numbers(texts), strict=True))
    passages = [
        (part, document)
        for text, document in evenly_spaced(numbered, count)
        for part in _split_to_fit(text, vocab.tokenizer, max_tokens)
    ]
    return [_counted(vocab, *passage) for passage in evenly_spaced(passages, count)]


def _counted(vocab: SideVocab, text: str, document: int) -> Passage:
    ids = vocab.tokenizer.encode(text, add_special_tokens=False, verbose=False)
    terms = vocab.tokenizer.backend_tokenizer.active[0]
    uses = sum(token_id in terms.in_use or token_id in terms.added_tokens for token_id in ids)
    return Passage(text, document, len(ids), uses)


def _split_to_fit(text: str, tokenizer: PackTokenizer, max_tokens: int) -> list[str]:
    base_length = len(tokenizer.base_tokenizer.encode(text, verbose=False))
    length = max(base_length, len(tokenizer.encode(text, verbose=False)))
    if length <= max_tokens or len(text) == 1:
        return [text]
    part_bytes = math.ceil(len(text.encode()) / math.ceil(length / max_tokens))
    return [
        piece
        for part in cut(text, part_bytes)
        for piece in _split_to_fit(part, tokenizer, max_tokens)
    ]
