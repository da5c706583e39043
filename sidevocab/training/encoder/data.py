"""Windows of text, and masked examples of them as the pack reads them and as the base does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.teacher.frozen import FrozenModel
from sidevocab.terms import Term
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.training.data import TrainingData


class TextWindow(NamedTuple):
    """A short stretch of text, with its length in base tokens and its origin."""

    text: str
    base_tokens: int
    is_ordinary: bool = False
    is_synthetic: bool = False


@dataclass(frozen=True, kw_only=True)
class MaskedData(TrainingData[TextWindow, TextWindow]):
    """This process's windows, and the `normalized_std` of the teacher's middle states."""

    middle_std: Tensor


class MaskRates(NamedTuple):
    """How likely a token is to be masked: a term, a neighbour of an unmasked term, or any other."""

    term: float
    neighbour: float
    other: float


UNIFORM_RATES = MaskRates(term=0.15, neighbour=0.15, other=0.15)

# A term's neighbours in a template say nothing of the term.
_SYNTHETIC_RATES = MaskRates(term=0, neighbour=0, other=0.15)


@dataclass(frozen=True, eq=False)
class MaskedExample:
    """A window with masks in it. Its length is that of `base_ids`.

    Attributes:
        labels: (tokens,), the pack's ids before masking.
        is_masked: (tokens,)
        ids: (tokens,), the pack's ids after masking.
        base_ids: The same with each term spelled in base ids. A masked term is one mask here too.
        piece_counts: (tokens,), how many of `base_ids` each token stands for.
    """

    labels: Tensor
    is_masked: Tensor
    ids: Tensor
    base_ids: Tensor
    piece_counts: Tensor

    def __len__(self) -> int:
        return len(self.base_ids)

    def pool(self, base_states: Tensor) -> Tensor:
        """Give each term the mean of its pieces' states: (base ids, width) -> (tokens, width)."""
        owners = torch.arange(len(self.piece_counts)).repeat_interleave(self.piece_counts)
        shares = functional.one_hot(owners).T / self.piece_counts[:, None]
        return shares.to(base_states) @ base_states


class Masker:
    """Encodes windows with `terms` merged, and masks them."""

    def __init__(
        self, frozen: FrozenModel, base_encoder: BaseEncoder, terms: Sequence[Term] = ()
    ) -> None:
        self._side_start, self._max_tokens = frozen.view.side_start, frozen.max_window_tokens
        self.tokenizer = PackTokenizer.over(frozen.view.tokenizer, self._side_start)
        if terms:
            self.tokenizer.backend_tokenizer.use_only(terms)
        self._special_ids = torch.tensor(self.tokenizer.all_special_ids)
        self._pieces = [base_encoder.base_ids(term, form) for term in terms for form in term.forms]

    def mask(
        self, window: TextWindow, rates: MaskRates, generator: torch.Generator
    ) -> MaskedExample:
        """Return `window` with random masks. Synthetic text has rates of its own."""
        rates, start = _SYNTHETIC_RATES if window.is_synthetic else rates, self._side_start
        labels = self._encode(window)
        draws, is_term = torch.rand(len(labels), generator=generator), labels >= start
        is_neighbour = near(is_term & (draws >= rates.term), 1)
        chances = torch.where(
            is_term, rates.term, torch.where(is_neighbour, rates.neighbour, rates.other)
        )
        is_masked = (draws < chances) & ~torch.isin(labels, self._special_ids)
        ids = labels.masked_fill(is_masked, self.tokenizer.mask_token_id)
        runs = [self._pieces[id_ - start] if id_ >= start else [id_] for id_ in ids.tolist()]
        base_ids = torch.tensor([piece for run in runs for piece in run])
        return MaskedExample(labels, is_masked, ids, base_ids, torch.tensor(list(map(len, runs))))

    def _encode(self, window: TextWindow) -> Tensor:
        # One unknown token may become a long run of letters, which has to fit when spelled too.
        room = max(self._max_tokens - window.base_tokens, window.base_tokens + 2)
        return torch.tensor(self.tokenizer.encode(window.text, truncation=True, max_length=room))


def masked_labels(batch: Sequence[MaskedExample]) -> tuple[Tensor, Tensor]:
    """Return which tokens of `batch` are masked, (tokens,), and their labels, (masks,)."""
    is_masked = torch.cat([example.is_masked for example in batch])
    return is_masked, torch.cat([example.labels for example in batch])[is_masked]


def near(flags: Tensor, reach: int) -> Tensor:
    """Return whether each position is at most `reach` from one that is flagged."""
    return functional.pad(flags, (reach, reach)).unfold(0, 2 * reach + 1, 1).any(1)
