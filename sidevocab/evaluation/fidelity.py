"""Whether a causal model with a pack can still use, copy and recall what it has read.

Everything is measured by teacher forcing, in the distribution that `generate` draws from. The
budget and `evaluate` share these measures, and each brings its own `Predictor`. Only the budget
uses `recall_trials`, to choose terms: the recall that is reported is that of `recall.py`.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, cycle
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sidevocab.evaluation.scoring import evenly_spaced, percent
from sidevocab.evaluation.synthetic import OPENING_TOKENS, TOP_K
from sidevocab.model.pointer import Pointer
from sidevocab.model.pointer_features import Context, TermTable
from sidevocab.pack.manifest import Rate
from sidevocab.readers.corpus import cut
from sidevocab.terms import Term

SHORT_PASSAGE_BYTES = 1000
LONG_PASSAGE_BYTES = 6000

POSITIONS_AT_ONCE = 128

_QUOTE_BYTES = 250
_CUE_TOKENS = 8  # This much of a repeat goes by before anything is counted.

# In each, other words lead up to the answer than led up to the term, so n-grams can't find it.
_RECALL_PROMPTS = (
    "Item: blue paint\nThe parcel holds blue paint\n\nItem: {}\nThe parcel holds",
    "Mia chose winter. Leo chose {}. So Mia's card says winter, and Leo's card says",
    "name = river\nThe value of name is river\ntitle = {}\nThe value of title is",
    "Entry for tall trees\nIt defines tall trees\nEntry for salt\nIt defines salt\n"
    "Entry for {}\nIt defines",
    "Q: Who wants bread?\nA: I want bread\nQ: Who wants {}?\nA: I want",
    "1. copper\n2. {}\n3. garden\nThe third is garden. The first is copper. The second is",
)


class TokenScores(NamedTuple):
    """How well each token of a sequence was predicted from those before it: all (length,).

    Attributes:
        nll: The loss.
        is_correct: Whether greedy search would have written it.
        first_piece_nll: The loss on its first piece among base tokens, before any correction.
        term_mass: How likely top-k sampling was to write a term in its place.
    """

    nll: Tensor
    is_correct: Tensor
    first_piece_nll: Tensor
    term_mass: Tensor


class Predictor(Protocol):
    """A base and a pack that can score sequences of ids, each read after the start token."""

    @property
    def read_only(self) -> bool:
        """Whether the pack's terms are read but never written."""

    @property
    def max_tokens(self) -> int:
        """The most tokens that a sequence may have."""

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text` with the pack's terms merged, and no special tokens."""

    def expand(self, token_id: int) -> list[int]:
        """Return the base ids that an id stands for."""

    def score_base(self, sequences: Sequence[Sequence[int]]) -> list[TokenScores]:
        """Score sequences of base ids without the pack."""

    def score_pack(
        self, sequences: Sequence[Sequence[int]], starts: Sequence[int]
    ) -> list[TokenScores]:
        """Score sequences of base and side ids with the pack, each from its index in `starts`."""


class Comparison(NamedTuple):
    """Both sides' scores on the part of a text that follows its prompt.

    Attributes:
        lengths: (tokens,) How many base tokens each of the pack's tokens there stands for.
        base: The base's scores for those tokens. It is correct if it is on every piece.
        pack: The pack's.
        all_lengths: (tokens,) `lengths` for the whole text, as the pack would merge it.
    """

    lengths: Tensor
    base: TokenScores
    pack: TokenScores
    all_lengths: Tensor


def score_tokens(
    logits: Iterable[Tensor],
    ids: Tensor,
    start: int,
    base_size: int,
    correction: tuple[TermTable, Pointer] | None = None,
) -> TokenScores:
    """Score the ids of a sequence that follow a position.

    Args:
        logits: The model's logits from that position to the last but one, a few at a time.
        ids: (length,) The sequence, with its start token.
        start: The position.
        base_size: The first side id.
        correction: The terms and the pointer that `generate` would correct the logits with.
    """
    table, pointer = correction or (None, None)
    context = table and Context(table, ids[None])
    scores, first = torch.zeros(len(TokenScores._fields), len(ids) - 1 - start), start
    for chunk in logits:
        positions = torch.arange(start, start + len(chunk), device=ids.device)
        targets, start = ids[positions + 1, None], start + len(chunk)
        log_probs = chunk.float().log_softmax(1)
        base_mass = (1 - log_probs[:, base_size:].exp().sum(1)).clamp(min=1e-6)
        first_pieces = table.piece(targets, 0) if table else targets
        first_piece_nll = base_mass.log() - log_probs.gather(1, first_pieces)[:, 0]
        if pointer and context and len(chunk):
            log_probs = pointer.predict(context, positions, log_probs)
        target_log_probs = log_probs.gather(1, targets)[:, 0]
        top = log_probs.topk(min(TOP_K, log_probs.shape[1]))
        is_correct = target_log_probs >= top.values[:, 0]
        term_mass = (top.values.softmax(1) * (top.indices >= base_size)).sum(1)
        columns = torch.stack([-target_log_probs, is_correct, first_piece_nll, term_mass])
        scores[:, start - first - len(chunk) : start - first] = columns
    return TokenScores(scores[0], scores[1].bool(), *scores[2:])


def compare(
    predictor: Predictor, texts: Sequence[str], prompts: Sequence[str] | None = None
) -> list[Comparison]:
    """Score each text after its prompt, with and without the pack.

    A read-only pack reads the prompt in its own tokens, and the rest in base tokens.

    Args:
        predictor: The base and the pack.
        texts: The whole texts.
        prompts: The start of each text, which isn't scored. By default there is none, or for a
            read-only pack it is the first half.
    """
    spelled, splits, pack_inputs = [], [], []
    for index, text in enumerate(texts):
        ids = predictor.encode(text)
        runs = [predictor.expand(token_id) for token_id in ids]
        fitting = sum(end <= predictor.max_tokens for end in accumulate(map(len, runs)))
        ids, runs = ids[:fitting], runs[:fitting]
        if prompts is None:
            split = len(ids) // 2 if predictor.read_only else 0
        else:
            prompt_ids = predictor.encode(prompts[index])
            prompt_length = sum(len(predictor.expand(token_id)) for token_id in prompt_ids)
            split = sum(end <= prompt_length for end in accumulate(map(len, runs)))
        pack_runs = [[token_id] for token_id in ids]
        spelled.append(runs)
        splits.append(split)
        pack_inputs.append(pack_runs[:split] + (runs if predictor.read_only else pack_runs)[split:])

    base_scores = predictor.score_base([_flatten(runs) for runs in spelled])
    pack_scores = predictor.score_pack([_flatten(runs) for runs in pack_inputs], splits)
    comparisons = []
    for index, split in enumerate(splits):
        lengths = torch.tensor(list(map(len, spelled[index])))
        base = TokenScores(*(c[split:] for c in _by_run(base_scores[index], spelled[index])))
        pack = _by_run(pack_scores[index], pack_inputs[index][split:])
        comparisons.append(Comparison(lengths[split:], base, pack, lengths))
    return comparisons


def long_passages(documents: Sequence[str], size: int = LONG_PASSAGE_BYTES) -> list[str]:
    """Join neighbouring documents, and cut them into passages of about `size` bytes."""
    return list(cut(" ".join(documents), size))


def copying_trials(
    predictor: Predictor, documents: Sequence[str], count: int
) -> list[tuple[bool, bool]]:
    """Have both sides repeat `count` passages. Return whether each got each term right."""
    quotes = evenly_spaced([part for text in documents for part in cut(text, _QUOTE_BYTES)], count)
    prompts = [f"{quote}\n\n" for quote in quotes]
    texts = [prompt + quote for prompt, quote in zip(prompts, quotes, strict=True)]
    trials: list[tuple[bool, bool]] = []
    for lengths, base, pack, _ in compare(predictor, texts, prompts):
        is_asked = (lengths > 1) & (lengths.cumsum(0) - lengths >= _CUE_TOKENS)
        sides = base.is_correct[is_asked].tolist(), pack.is_correct[is_asked].tolist()
        trials += zip(*sides, strict=True)
    return trials


def recall_trials(
    predictor: Predictor, terms: Sequence[Term], first_prompt: int = 0
) -> list[tuple[bool, bool]]:
    """Name each term in a prompt, and return whether each side then gives it back.

    The prompts' wordings take turns, starting at `first_prompt`.
    """
    wordings = cycle(_RECALL_PROMPTS[first_prompt:] + _RECALL_PROMPTS[:first_prompt])
    prompts = [wording.format(term.text) for term, wording in zip(terms, wordings, strict=False)]
    texts = [f"{prompt} {term.text}" for prompt, term in zip(prompts, terms, strict=True)]
    return [
        (_is_wholly_correct(comparison.base), _is_wholly_correct(comparison.pack))
        for comparison in compare(predictor, texts, prompts)
    ]


def terms_to_recall(terms: Sequence[Term], count: int) -> list[Term]:
    """Return `count` terms that can stand as an answer, with repeats if there are few."""
    words = [term for term in terms if term.text[0].isalnum() and not term.control]
    repeats = min(len(_RECALL_PROMPTS), math.ceil(count / max(1, len(words))))
    return [term for term in evenly_spaced(words, count) for _ in range(repeats)]


def term_rate_trials(predictor: Predictor, texts: Sequence[str]) -> list[tuple[bool, float]]:
    """On text that the base wrote: whether each token is a term, and how likely the pack made one.

    The `OPENING_TOKENS` of each text are the base's prompt, and are left out.
    """
    trials: list[tuple[bool, float]] = []
    for lengths, _, pack, _ in compare(predictor, texts, [""] * len(texts)):
        is_written = lengths.cumsum(0) - lengths >= OPENING_TOKENS
        sides = (lengths > 1)[is_written].tolist(), pack.term_mass[is_written].tolist()
        trials += zip(*sides, strict=True)
    return trials


def rate_of(trials: Sequence[tuple[float, float]]) -> Rate:
    """Return both sides' mean over `trials`, in percent."""
    base, pack = (sum(trial[side] for trial in trials) for side in (0, 1))
    count = len(trials)
    return Rate(base=percent(base, count), pack=percent(pack, count), trials=count)


def _is_wholly_correct(scores: TokenScores) -> bool:
    return len(scores.is_correct) > 0 and bool(scores.is_correct.all())


def _flatten(runs: Sequence[Sequence[int]]) -> list[int]:
    return [token_id for run in runs for token_id in run]


def _by_run(scores: TokenScores, runs: Sequence[Sequence[int]]) -> TokenScores:
    """Combine the scores of each run of tokens."""
    lengths = torch.tensor(list(map(len, runs)), dtype=torch.long)
    owners, starts = torch.repeat_interleave(lengths), lengths.cumsum(0) - lengths

    def sums(values: Tensor) -> Tensor:
        return torch.zeros(len(runs)).index_add_(0, owners, values.float())

    return TokenScores(
        nll=sums(scores.nll),
        is_correct=sums(~scores.is_correct) == 0,
        first_piece_nll=scores.first_piece_nll[starts],
        term_mass=scores.term_mass[starts],
    )
