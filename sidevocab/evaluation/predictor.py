"""`Predictor`, the interface through which every measure runs a base with and without a pack.

`evaluate` uses a `WrappedPredictor`, and a build uses a `StudentPredictor`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import GenerationConfig

from sidevocab.errors import SideVocabError
from sidevocab.evaluation.inference import special_tokens_around
from sidevocab.evaluation.readouts import Readout, readout_of
from sidevocab.generation.logits_processors import TermLogitsProcessor
from sidevocab.model.pointer import Pointer
from sidevocab.model.pointer_features import TermTable
from sidevocab.model.view import ModelView, evaluating
from sidevocab.terms import has_unknown
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.wrapper import SideVocab

_ASSUMED_CONTEXT = 8192


class MaskRates(NamedTuple):
    """How likely a token is to be masked: a term, a neighbour of an unmasked term, or any other."""

    term: float = 0
    neighbour: float = 0
    other: float = 0


NO_MASKS = MaskRates()

MEASURING_RATES = MaskRates(neighbour=0.5, other=0.15)
"""Most of the rise in loss is beside terms, so tokens there are oversampled and weighted less."""


def draw_masks(
    is_term: Tensor, is_special: Tensor, rates: MaskRates, generator: torch.Generator | None
) -> Tensor:
    """Return each masked token's importance weight, and 0 for the others: (length,)."""
    draws = torch.rand(len(is_term), generator=generator or torch.Generator())
    is_neighbour = at_or_beside(is_term & (draws >= rates.term))
    chances = torch.where(
        is_term, rates.term, torch.where(is_neighbour, rates.neighbour, rates.other)
    )
    return torch.where((draws < chances) & ~is_special, 1 / chances, 0)


def at_or_beside(flags: Tensor) -> Tensor:
    """Return whether each position or one of its two neighbours is flagged: (length,)."""
    return functional.pad(flags, (1, 1)).unfold(0, 3, 1).any(1)


@dataclass(frozen=True, eq=False)
class Example:
    """An encoder's input, with special tokens and any masks. Its length is that of `base_ids`.

    Attributes:
        labels: (tokens,), the pack's ids before masking.
        mask_weights: (tokens,), as `draw_masks` gives them.
        ids: (tokens,), the pack's ids after masking.
        base_ids: The same with each term in base tokens. A masked term is one mask here too.
        base_places: (tokens,), the position in `base_ids` at which each token ends.
        has_unknown: Whether it holds a term with characters that the base doesn't know.
    """

    labels: Tensor
    mask_weights: Tensor
    ids: Tensor
    base_ids: Tensor
    base_places: Tensor
    has_unknown: bool

    def __len__(self) -> int:
        return len(self.base_ids)

    @cached_property
    def is_masked(self) -> Tensor:
        return self.mask_weights > 0


class TextEncoder:
    """Encodes text with a pack's terms merged, and expands the result to base tokens.

    Args:
        tokenizer: The pack's tokenizer.
        max_tokens: The most tokens of text that fit in the model's context.
    """

    def __init__(self, tokenizer: PackTokenizer, max_tokens: int) -> None:
        self.tokenizer, self.max_tokens = tokenizer, max_tokens
        self._backend = tokenizer.backend_tokenizer
        self._special_ids = torch.tensor(tokenizer.all_special_ids, dtype=torch.long)
        self._opening, self._closing = special_tokens_around(tokenizer.base_tokenizer)

    def encode(self, text: str) -> list[int]:
        """Return the pack's ids of `text`, without special tokens."""
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode_base(self, text: str) -> list[int]:
        """Return the base's ids of `text`, without special tokens."""
        base = self.tokenizer.base_tokenizer
        return list(base.encode(text, add_special_tokens=False, verbose=False))

    def encode_to_fit(self, text: str) -> list[int]:
        """Like `encode`, but truncate a short text whose unknown tokens split into many terms."""
        base_length = len(self.encode_base(text))
        return self.encode(text)[: max(self.max_tokens - base_length, base_length)]

    def expand(self, ids: Iterable[int]) -> list[list[int]]:
        """Return the base ids that each of `ids` stands for."""
        return [self._backend.base_ids([token_id]) for token_id in ids]

    def count_terms(self, ids: Sequence[int]) -> int:
        """Return how many of `ids` are the pack's terms."""
        packs = self._backend.active
        return sum(i in terms.in_use or i in terms.added_tokens for terms in packs for i in ids)

    def example(
        self,
        text_ids: Sequence[int],
        rates: MaskRates = NO_MASKS,
        generator: torch.Generator | None = None,
    ) -> Example:
        """Put special tokens around `text_ids`, and mask some at random."""
        labels = torch.tensor([*self._opening, *text_ids, *self._closing])
        start, is_special = self._backend.side_start, torch.isin(labels, self._special_ids)
        weights = draw_masks(labels >= start, is_special, rates, generator)
        ids = labels.masked_fill(weights > 0, self.tokenizer.mask_token_id or 0)
        runs = self.expand(ids.tolist())
        base_ids = torch.tensor([base_id for run in runs for base_id in run])
        base_places = torch.tensor(list(map(len, runs))).cumsum(0) - 1
        forms = (self._backend.entry(side_id)[1] for side_id in ids[ids >= start].tolist())
        return Example(labels, weights, ids, base_ids, base_places, any(map(has_unknown, forms)))


class TokenScores(NamedTuple):
    """How well a causal model predicted each token of a sequence. All are (length,).

    Attributes:
        nll: The loss.
        is_correct: Whether greedy search would have generated the token.
        first_subword_nll: The loss on its first subword among base tokens alone, without the copy
            mechanism.
        term_mass: The probability that top-k sampling generates a term in its place.
    """

    nll: Tensor
    is_correct: Tensor
    first_subword_nll: Tensor
    term_mass: Tensor


class Predictor(ABC):
    """A base model that can be run with one pack, and without it.

    Attributes:
        view: The base.
        encoder: Encodes text with the pack's terms.
        read_only: Whether the pack's terms are read but never generated.
        copying: The copy mechanism that `generate` applies to the logits, if there is one.
        untrained_ids: The side ids of untrained terms, whose logits are low by design.
        batch_tokens: The most tokens in one pass.
        base_scores: A cache of a causal base's scores, by sequence.
    """

    view: ModelView
    encoder: TextEncoder
    base_scores: dict[tuple[int, ...], TokenScores]
    read_only: bool
    copying: tuple[TermTable, Pointer] | None = None
    untrained_ids: Sequence[int] = ()
    batch_tokens: int = 1

    @abstractmethod
    def run(self, sequences: Sequence[Tensor], *, with_pack: bool) -> Iterable[Tensor]:
        """Run the model on each sequence of ids, and give its outputs in order: (length, ...).

        For a causal or masked model, pass them to `logits`. Otherwise they are hidden states.
        """

    @abstractmethod
    def logits(self, outputs: Tensor, *, with_pack: bool) -> Tensor:
        """Return fp32 logits for a few positions of what `run` gave: (n, ...) -> (n, ids)."""

    @cached_property
    def readout(self) -> Readout:
        """The loss on the output of a model that is neither causal nor masked."""
        return readout_of(self.view)

    def readout_losses(self, base: Sequence[Tensor], own: Sequence[Tensor]) -> Tensor:
        """Return the base's and the pack's loss on each text, from their states: (texts, 2)."""
        return torch.stack(self.readout.losses(base, own), dim=1).cpu()


class WrappedPredictor(Predictor):
    """A wrapped model with one pack, which is active. It runs one sequence at a time.

    Attributes:
        seconds: The total time of its forward passes, by whether they were with the pack.
    """

    def __init__(self, vocab: SideVocab) -> None:
        self.vocab, self.view = vocab, ModelView(vocab.encoder or vocab.model, vocab.tokenizer)
        context = self.view.context_length or _ASSUMED_CONTEXT
        self.encoder = TextEncoder(vocab.tokenizer, context - 1)
        self.base_scores, self.seconds = {}, {False: 0.0, True: 0.0}
        (pack,) = vocab.packs.values()
        self.read_only, trained = pack.read_only, pack.trained_terms
        in_use = vocab.tokenizer.backend_tokenizer.active[0].in_use
        self.untrained_ids = [i for i, (term, _) in in_use.items() if term not in trained]
        for processor in vocab.logits_processors(GenerationConfig()):
            if isinstance(processor, TermLogitsProcessor):
                self.copying = processor.table, processor.pointer

    def run(self, sequences: Sequence[Tensor], *, with_pack: bool) -> Iterator[Tensor]:
        for ids in sequences:
            with self.vocab.using(*(self.vocab.active if with_pack else ())):
                started = time.perf_counter()
                outputs = self._forward(ids[None].to(self.view.device))[0].to(self.view.device)
                outputs[0, 0].item()  # Waits for an accelerator.
                self.seconds[with_pack] += time.perf_counter() - started
            yield outputs

    def logits(self, outputs: Tensor, *, with_pack: bool) -> Tensor:
        _check_finite(outputs.amax(-1))
        return outputs.float()

    def readout_losses(self, base: Sequence[Tensor], own: Sequence[Tensor]) -> Tensor:
        with self.vocab.using():  # A decoder must generate only base tokens.
            losses = super().readout_losses(base, own)
        _check_finite(losses)
        return losses

    @torch.no_grad()
    def _forward(self, ids: Tensor) -> Tensor:
        if self.view.is_causal or self.view.is_masked:
            return self.view.run(ids).logits
        with evaluating(self.view.model):
            return self.view.encoder(input_ids=ids, attention_mask=torch.ones_like(ids))[0]


def _check_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise SideVocabError(
            "The model's loss isn't finite, as happens in float16. Load it in another dtype."
        )
