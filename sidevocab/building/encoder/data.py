"""Windows of text, and examples of them as the pack reads them and as the base does."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sidevocab.building.data import TrainingData
from sidevocab.evaluation.frozen import FrozenModel
from sidevocab.evaluation.masking import MaskRates, draw_masks
from sidevocab.terms import Term, has_unknown
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.tokenizer import PackTokenizer

NO_MASKS = MaskRates(term=0, neighbour=0, other=0)


class TextWindow(NamedTuple):
    """A short stretch of text.

    Attributes:
        base_tokens: Its length.
        weight: How many windows of the text it stands for in a sample.
    """

    text: str
    base_tokens: int
    weight: float = 1.0
    is_synthetic: bool = False
    is_ordinary: bool = False


@dataclass(frozen=True, kw_only=True)
class EncoderData(TrainingData[TextWindow, TextWindow]):
    """This process's windows, and the `normalized_std` of the teacher's middle states."""

    middle_std: Tensor


@dataclass(frozen=True, eq=False)
class Example:
    """A text with its special tokens, and any masks. Its length is that of `base_ids`.

    Attributes:
        labels: (tokens,), the pack's ids before masking.
        mask_weights: (tokens,), as `draw_masks` gives them.
        ids: (tokens,), the pack's ids after masking.
        base_ids: The same with each term spelled in base ids. A masked term is one mask here too.
        base_places: (tokens,), where each token ends in `base_ids`.
        has_unknown: Whether it holds a term that the base can't spell, and so can't teach.
        is_synthetic: Whether the text was written for the terms.
    """

    labels: Tensor
    mask_weights: Tensor
    ids: Tensor
    base_ids: Tensor
    base_places: Tensor
    has_unknown: bool
    is_synthetic: bool

    def __len__(self) -> int:
        return len(self.base_ids)

    @cached_property
    def is_masked(self) -> Tensor:
        return self.mask_weights > 0


class ExampleMaker:
    """Encodes windows with `terms` merged, and masks them."""

    def __init__(
        self, frozen: FrozenModel, base_encoder: BaseEncoder, terms: Sequence[Term] = ()
    ) -> None:
        self._side_start, self._max_tokens = frozen.view.side_start, frozen.max_window_tokens
        self.tokenizer = PackTokenizer.over(frozen.view.tokenizer, self._side_start)
        if terms:
            self.tokenizer.backend_tokenizer.use_only(terms)
        self._special_ids = torch.tensor(self.tokenizer.all_special_ids, dtype=torch.long)
        forms = [(term, form) for term in terms for form in term.forms]
        self._pieces = [base_encoder.base_ids(term, form) for term, form in forms]
        unknown = [index for index, (_, form) in enumerate(forms) if has_unknown(form)]
        self._unknown_ids = self._side_start + torch.tensor(unknown, dtype=torch.long)
        probe = frozen.view.tokenizer("a", return_special_tokens_mask=True)
        first = probe.special_tokens_mask.index(0)
        stop = first + probe.special_tokens_mask.count(0)
        self._opening, self._closing = probe.input_ids[:first], probe.input_ids[stop:]

    def encode(self, window: TextWindow) -> list[int]:
        """Return the pack's ids of a window, without special tokens."""
        # One unknown token may become a long run of letters, which has to fit when spelled too.
        room = max(self._max_tokens - window.base_tokens, window.base_tokens)
        return list(self.tokenizer.encode(window.text, add_special_tokens=False)[:room])

    def example(
        self,
        text_ids: Sequence[int],
        rates: MaskRates,
        generator: torch.Generator,
        *,
        is_synthetic: bool = False,
    ) -> Example:
        """Put special tokens around `text_ids`, and mask some at random."""
        start, labels = self._side_start, torch.tensor([*self._opening, *text_ids, *self._closing])
        is_special = torch.isin(labels, self._special_ids)
        weights = draw_masks(labels >= start, is_special, rates, generator)
        ids = labels.masked_fill(weights > 0, self.tokenizer.mask_token_id or 0)
        runs = [self._pieces[id_ - start] if id_ >= start else [id_] for id_ in ids.tolist()]
        base_ids = torch.tensor([piece for run in runs for piece in run])
        base_places = torch.tensor(list(map(len, runs))).cumsum(0) - 1
        unknown = bool(torch.isin(ids, self._unknown_ids).any())
        return Example(labels, weights, ids, base_ids, base_places, unknown, is_synthetic)


def masked_labels(batch: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """Return which tokens of `batch` are masked, (tokens,), and their labels, (masks,)."""
    is_masked = torch.cat([example.is_masked for example in batch])
    return is_masked, torch.cat([example.labels for example in batch])[is_masked]


def base_places(batch: Sequence[Example]) -> Tensor:
    """Return where each token of `batch` ends among all of its base ids: (tokens,)."""
    starts = torch.tensor([0, *map(len, batch)]).cumsum(0)
    return torch.cat([example.base_places + starts[row] for row, example in enumerate(batch)])
