"""How well, and how fast, the base and the pack each read the same passages."""

import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import GenerationConfig

from sidevocab.errors import SideVocabError
from sidevocab.host.view import ModelView, start_token_id
from sidevocab.wrapper import SideVocab

_AFTERMATH = 4  # A term answers for the loss on this many tokens after it.
_MASKED_SHARE = 0.15
_MASKED_TERM_SHARE = 0.3
_DRAWS = 1000


class Passage(NamedTuple):
    text: str
    document: int


class Use(NamedTuple):
    token_id: int
    nats: float
    """How much more the pack lost than the base, at this term and beside it."""


@dataclass(frozen=True)
class Reading:
    """One passage. Each pair is the base's figure and then the pack's."""

    passage: Passage
    nats: tuple[float, float]
    scored: int
    """What the loss is spread over: bytes for a causal model, or masked tokens."""
    seconds: tuple[float, float]
    uses: list[Use]
    guesses: list[tuple[bool, bool]]
    """By term that was asked for: whether each side's best guess spelled it."""

    @property
    def nats_elsewhere(self) -> float:
        return self.nats[1] - self.nats[0] - sum(use.nats for use in self.uses)


class Reader:
    """The vocab has one pack, and is left with it active."""

    def __init__(self, vocab: SideVocab) -> None:
        self._vocab, self._view = vocab, ModelView(vocab.model, vocab.tokenizer)
        self._backend, self._stacks = vocab.tokenizer.backend_tokenizer, ((), vocab.active)
        (pack,), in_use = vocab.packs.values(), self._backend.active[0].in_use
        untrained = [i for i, (term, _) in in_use.items() if term not in pack.trained_terms]
        self._untrained = torch.tensor(untrained, dtype=torch.long)

    def read(self, passage: Passage, *, is_ordinary: bool) -> Reading:
        tokenizer = self._vocab.tokenizer
        if self._view.is_causal:
            text = tokenizer.encode(passage.text, add_special_tokens=False)
            return self._predict(passage, torch.tensor([start_token_id(tokenizer), *text]))
        return self._fill(passage, torch.tensor(tokenizer.encode(passage.text)), is_ordinary)

    def _predict(self, passage: Passage, ids: Tensor) -> Reading:
        is_term = ids >= self._view.side_start
        losses, is_right, seconds = self._both(ids, None)
        owners = self._terms_near(is_term, range(_AFTERMATH + 1))
        # An untrained term is quiet by design, which is no fault of its own or of the one before.
        owners[torch.isin(ids, self._untrained)] = -1
        return self._reading(passage, ids, losses, seconds, owners, is_right[:, is_term])

    def _fill(self, passage: Passage, ids: Tensor, is_ordinary: bool) -> Reading:
        """Ordinary text is masked all over, and the domain's beside its terms."""
        is_term = ids >= self._view.side_start
        generator = torch.Generator().manual_seed(zlib.crc32(passage.text.encode()))
        draws = torch.rand(len(ids), generator=generator)
        is_plain = ~is_term & ~torch.isin(ids, torch.tensor(self._view.tokenizer.all_special_ids))
        owners = self._terms_near(is_term, (1, -1))
        is_masked = is_plain & (
            draws < _MASKED_SHARE if is_ordinary else (owners >= 0) & (draws < 0.6)
        )
        losses, _, seconds = self._both(ids, is_masked)
        is_asked = is_term & (draws < _MASKED_TERM_SHARE) & (not is_ordinary)
        guesses = self._both(ids, is_asked)[1][:, is_asked] if is_asked.any() else torch.zeros(2, 0)
        owners = owners.where(is_masked, -1)
        return self._reading(passage, ids, losses, seconds, owners, guesses, int(is_masked.sum()))

    def _both(self, ids: Tensor, is_masked: Tensor | None) -> tuple[Tensor, Tensor, list[float]]:
        """Twice (2, tokens of the pack): each side's loss, and whether it was right throughout."""
        runs = [self._backend.base_ids([token_id]) for token_id in ids.tolist()]
        spelled = torch.tensor([piece for run in runs for piece in run])
        places = torch.arange(len(ids))
        owners = places.repeat_interleave(torch.tensor(list(map(len, runs))))
        losses, misses, seconds = torch.zeros(2, len(ids)), torch.zeros(2, len(ids)), []
        for side, (answers, of) in enumerate([(spelled, owners), (ids, places)]):
            at = (
                torch.arange(1, len(answers))
                if is_masked is None
                else is_masked[of].nonzero()[:, 0]
            )
            inputs = answers if is_masked is None else answers.index_fill(0, at, self._mask_id)
            with self._vocab.using(*self._stacks[side]):
                began = time.perf_counter()
                logits = self._view.run(inputs[None]).logits[0, at - int(is_masked is None)].cpu()
                seconds.append(time.perf_counter() - began)
            nats = functional.cross_entropy(logits.float(), answers[at], reduction="none")
            if side and is_masked is None:
                self._steer(ids, logits)
            is_miss = (logits.argmax(-1) != answers[at]) | (answers[at] == self._unknown_id)
            losses[side].index_add_(0, of[at], nats)
            misses[side].index_add_(0, of[at], is_miss.float())
        return losses, misses == 0, seconds

    def _steer(self, ids: Tensor, logits: Tensor) -> None:
        """Where a term comes, guess as greedy search does."""
        process = self._vocab.logits_processors(GenerationConfig(do_sample=False))
        for at in (ids >= self._view.side_start).nonzero()[:, 0].tolist():
            logits[at - 1] = process(ids[None, :at], logits[None, at - 1].float())[0]

    @property
    def _mask_id(self) -> int:
        return int(self._view.tokenizer.mask_token_id)

    @property
    def _unknown_id(self) -> int:
        unknown = self._view.tokenizer.unk_token_id
        return -1 if unknown is None else int(unknown)

    @staticmethod
    def _terms_near(is_term: Tensor, distances: Sequence[int]) -> Tensor:
        """By token: the place of a term that lies one of `distances` before it, or -1."""
        owners, places = torch.full((len(is_term),), -1), is_term.nonzero()[:, 0]
        for distance in reversed(distances):
            inside = places[(places + distance >= 0) & (places + distance < len(owners))]
            owners[inside + distance] = inside
        return owners

    @staticmethod
    def _reading(
        passage: Passage,
        ids: Tensor,
        losses: Tensor,
        seconds: list[float],
        owners: Tensor,
        guesses: Tensor,
        masks: int | None = None,
    ) -> Reading:
        gaps, is_owned = losses[1] - losses[0], owners >= 0
        costs = torch.zeros(len(ids)).index_add_(0, owners[is_owned], gaps[is_owned])
        if not losses.isfinite().all():
            raise SideVocabError(
                "The model's loss isn't finite, as happens in float16. Load it in another dtype."
            )
        base, pack = losses.sum(1).tolist()
        return Reading(
            passage,
            (base, pack),
            len(passage.text.encode()) if masks is None else masks,
            (seconds[0], seconds[1]),
            [Use(int(ids[at]), float(costs[at])) for at in owners[is_owned].unique()],
            [(bool(base_right), bool(pack_right)) for base_right, pack_right in guesses.T],
        )


def cost_interval(readings: Sequence[Reading]) -> tuple[float, float] | None:
    """In percent, from a bootstrap over documents. One document gives none."""
    _, documents = np.unique([each.passage.document for each in readings], return_inverse=True)
    base, pack = (
        np.bincount(documents, side) for side in zip(*(r.nats for r in readings), strict=True)
    )
    base, pack = base[base > 0], pack[base > 0]
    if len(base) < 2:
        return None
    draws = np.random.default_rng(0).integers(len(base), size=(_DRAWS, len(base)))
    low, high = 100 * (np.percentile(pack[draws].sum(1) / base[draws].sum(1), [5, 95]) - 1)
    return round(low, 2), round(high, 2)
