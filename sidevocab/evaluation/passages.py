"""Choosing passages of text, and scoring each with the base and with the pack."""

import math
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.data.corpus import cut, source_numbers
from sidevocab.evaluation.fidelity import TokenScores, compare
from sidevocab.evaluation.predictor import WrappedPredictor, check_finite
from sidevocab.evaluation.scoring import evenly_spaced
from sidevocab.host.view import ModelView
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.wrapper import SideVocab

_MAX_PASSAGE_TOKENS = 256

# The tokens whose loss is attributed to a term, as offsets from it, in order of precedence.
_CAUSAL_OFFSETS = (0, 1, 2, 3, 4)
_MASKED_OFFSETS = (1, -1)
_NO_TERM = -1

_ORDINARY_MASK_RATE = 0.15
_NEIGHBOUR_MASK_RATE = 0.6
_TERM_MASK_RATE = 0.3


class Passage(NamedTuple):
    """A text that fits the model's context, and the number of the document that it is from."""

    text: str
    document: int


class TermUse(NamedTuple):
    """One use of a term, and how many nats more the pack lost than the base at and near it."""

    token_id: int
    cost: float


@dataclass(frozen=True)
class ModelScore:
    """How the base, or the pack, did on one passage.

    Attributes:
        nll: The summed negative log-likelihood, in nats.
        seconds: The time of the forward pass.
        terms_guessed: How many terms its top predictions spelled in full.
    """

    nll: float
    seconds: float
    terms_guessed: int


@dataclass(frozen=True)
class PassageScore:
    """How the base and the pack both did on one passage.

    Attributes:
        size: What the loss is averaged over: bytes for a causal model, or else masked tokens.
        terms_asked: How many terms there were to guess.
    """

    passage: Passage
    base: ModelScore
    pack: ModelScore
    size: int
    terms_asked: int
    uses: list[TermUse]

    @property
    def unattributed_cost(self) -> float:
        """The part of the rise in the loss that no term accounts for, in nats."""
        return self.pack.nll - self.base.nll - sum(use.cost for use in self.uses)


class _TokenScores(NamedTuple):
    """The result of one forward pass, with a value for each merged token: (length,)."""

    nll: Tensor
    is_correct: Tensor
    seconds: float


def select_passages(vocab: SideVocab, texts: Sequence[str], count: int) -> list[Passage]:
    """Return up to `count` passages from all over `texts`, each short enough for the model."""
    context_length = ModelView(vocab.model, vocab.tokenizer).context_length
    max_tokens = _MAX_PASSAGE_TOKENS
    if context_length:
        max_tokens = min(max_tokens, context_length // 2)
    numbered = list(zip(texts, source_numbers(texts), strict=True))
    passages = [
        Passage(part, document)
        for text, document in evenly_spaced(numbered, count)
        for part in _split_to_fit(text, vocab.tokenizer, max_tokens)
    ]
    return evenly_spaced(passages, count)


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


class PassageScorer:
    """Scores passages twice: in base tokens with the pack inactive, and in merged tokens.

    Args:
        vocab: A wrapped causal or masked model with one pack, which is active.
    """

    def __init__(self, vocab: SideVocab) -> None:
        self._vocab = vocab
        self._view = ModelView(vocab.model, vocab.tokenizer)
        self._backend = vocab.tokenizer.backend_tokenizer
        self._predictor = WrappedPredictor(vocab) if self._view.is_causal else None
        (pack,) = vocab.packs.values()
        untrained_ids = [
            token_id
            for token_id, (term, _) in self._backend.active[0].in_use.items()
            if term not in pack.trained_terms
        ]
        self._untrained_ids = torch.tensor(untrained_ids, dtype=torch.long)

    def score(self, passage: Passage, *, is_ordinary: bool) -> PassageScore:
        """Score one passage. `is_ordinary` says that it is from outside the domain."""
        if self._predictor:
            return self._score_causal(passage, self._predictor)
        return self._score_masked(passage, is_ordinary=is_ordinary)

    def _score_causal(self, passage: Passage, predictor: WrappedPredictor) -> PassageScore:
        """Score all of a passage, or for a read-only pack its second half."""
        ((lengths, base, pack, all_lengths),) = compare(predictor, [passage.text])
        ids = torch.tensor(predictor.encode(passage.text))[-len(lengths) :]
        is_term = ids >= self._view.side_start

        # A read-only pack's terms lie in the prompt, so no loss falls near them.
        owners = _attribute_to_terms(is_term & (not predictor.read_only), _CAUSAL_OFFSETS)
        # An untrained term is quiet by design, which is no fault of its own or of the one before.
        owners[torch.isin(ids, self._untrained_ids)] = _NO_TERM

        def total(scores: TokenScores, *, with_pack: bool) -> ModelScore:
            guessed = int(scores.is_correct[is_term].sum())
            return ModelScore(float(scores.nll.sum()), predictor.seconds[with_pack], guessed)

        return PassageScore(
            passage,
            base=total(base, with_pack=False),
            pack=total(pack, with_pack=True),
            size=round(len(passage.text.encode()) * int(lengths.sum()) / int(all_lengths.sum())),
            terms_asked=int(is_term.sum()),
            uses=_term_uses(ids, pack.nll - base.nll, owners),
        )

    def _score_masked(self, passage: Passage, *, is_ordinary: bool) -> PassageScore:
        """Mask ordinary text all over, and the domain's text next to its terms."""
        ids = torch.tensor(self._vocab.tokenizer.encode(passage.text))
        is_term = ids >= self._view.side_start
        is_special = torch.isin(ids, torch.tensor(self._view.tokenizer.all_special_ids))
        owners = _attribute_to_terms(is_term, _MASKED_OFFSETS)

        generator = torch.Generator().manual_seed(zlib.crc32(passage.text.encode()))
        draws = torch.rand(len(ids), generator=generator)
        if is_ordinary:
            is_drawn = draws < _ORDINARY_MASK_RATE
            is_asked = torch.zeros_like(is_term)
        else:
            is_drawn = (owners != _NO_TERM) & (draws < _NEIGHBOUR_MASK_RATE)
            is_asked = is_term & (draws < _TERM_MASK_RATE)
        is_masked = is_drawn & ~is_term & ~is_special

        base, pack = self._run_both(ids, is_masked)
        # Terms are masked in passes of their own, so that the loss is measured with them in view.
        base_cloze, pack_cloze = self._run_both(ids, is_asked) if is_asked.any() else (base, pack)
        return PassageScore(
            passage,
            base=_total(base, base_cloze.is_correct[is_asked]),
            pack=_total(pack, pack_cloze.is_correct[is_asked]),
            size=int(is_masked.sum()),
            terms_asked=int(is_asked.sum()),
            uses=_term_uses(ids, pack.nll - base.nll, owners.where(is_masked, _NO_TERM)),
        )

    def _run_both(self, ids: Tensor, is_masked: Tensor) -> tuple[_TokenScores, _TokenScores]:
        return (
            self._run(ids, is_masked, with_pack=False),
            self._run(ids, is_masked, with_pack=True),
        )

    def _run(self, ids: Tensor, is_masked: Tensor, *, with_pack: bool) -> _TokenScores:
        """Score merged tokens. The base's loss on a term is the sum of those on its pieces.

        Args:
            ids: The merged ids: (length,).
            is_masked: Which of them to mask and predict: (length,).
            with_pack: Whether the pack reads `ids`, or the base reads their pieces.
        """
        tokens, merged_index = (ids, torch.arange(len(ids))) if with_pack else self._expand(ids)
        scored = is_masked[merged_index].nonzero().flatten()
        inputs = tokens.index_fill(0, scored, self._view.tokenizer.mask_token_id)

        packs = self._vocab.active if with_pack else ()
        with self._vocab.using(*packs):
            started = time.perf_counter()
            logits = self._view.run(inputs[None]).logits[0, scored].cpu()
            seconds = time.perf_counter() - started

        targets = tokens[scored]
        nll = functional.cross_entropy(logits.float(), targets, reduction="none")
        is_wrong = logits.argmax(-1) != targets
        if self._view.tokenizer.unk_token_id is not None:
            is_wrong |= targets == self._view.tokenizer.unk_token_id  # That spells no term.

        def sum_by_merged_token(values: Tensor) -> Tensor:
            return torch.zeros(len(ids)).index_add_(0, merged_index[scored], values.float())

        return _TokenScores(sum_by_merged_token(nll), sum_by_merged_token(is_wrong) == 0, seconds)

    def _expand(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the base ids for `ids`, and for each the index of the id that it came from."""
        pieces = [self._backend.base_ids([token_id]) for token_id in ids.tolist()]
        base_ids = torch.tensor([base_id for run in pieces for base_id in run])
        return base_ids, torch.repeat_interleave(torch.tensor([len(run) for run in pieces]))


def _attribute_to_terms(is_term: Tensor, offsets: Sequence[int]) -> Tensor:
    """Return, for each token, the position of the term that owns its loss, or `_NO_TERM`."""
    owners = torch.full((len(is_term),), _NO_TERM)
    term_positions = is_term.nonzero().flatten()
    for offset in reversed(offsets):
        owned = term_positions + offset
        is_inside = (owned >= 0) & (owned < len(owners))
        owners[owned[is_inside]] = term_positions[is_inside]
    return owners


def _term_uses(ids: Tensor, extra_nll: Tensor, owners: Tensor) -> list[TermUse]:
    """Sum the pack's extra loss over the tokens that each term owns. All are (length,)."""
    is_owned = owners != _NO_TERM
    costs = torch.zeros(len(ids)).index_add_(0, owners[is_owned], extra_nll[is_owned])
    return [
        TermUse(int(ids[position]), float(costs[position]))
        for position in owners[is_owned].unique()
    ]


def _total(scores: _TokenScores, is_guessed: Tensor) -> ModelScore:
    check_finite(scores.nll)
    return ModelScore(float(scores.nll.sum()), scores.seconds, int(is_guessed.sum()))
