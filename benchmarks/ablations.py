"""sidevocab with one part taken out. Each block holds for building a pack and for loading it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sidevocab.building.causal import recipe
from sidevocab.building.causal.student import CausalStudent
from sidevocab.config import Table
from sidevocab.model import adapter as pieces
from sidevocab.model import weights
from sidevocab.model.adapter import RowNetwork


class _PlainRows(RowNetwork):
    """Input rows without the MLP, in which each term has a table row of the model's full width."""

    def __init__(
        self,
        terms: int,
        clusters: int,
        table: Table,
        width: int,
        _: int,
        row_width: int,
        **__: bool,
    ) -> None:
        super().__init__(terms, clusters, table, width, row_width, row_width)

    def forward(self, views: Tensor, terms: Tensor, clusters: Tensor) -> Tensor:
        return (views * self.mix.to(views)).sum(1) + self.table[terms]


class _FreeHead(CausalStudent):
    """A side logit starts from the mean base logit, with a bias that fits the term's frequency."""

    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.float64]:
        frozen = self.side.frozen
        typical_state = self.side.weights.hidden_mean[None].to(frozen.dtype)
        normalizer = float(frozen.head.log_normalizer(typical_state))
        return np.log(uses / self.stream.token_count) + normalizer


@contextmanager
def _without_anchors() -> Iterator[None]:
    create = pieces.Pieces.__init__

    def create_unanchored(*args: object, anchored: bool) -> None:
        create(*args, anchored=False)

    with (
        patch.object(recipe, "CausalStudent", _FreeHead),
        patch.object(pieces.Pieces, "__init__", create_unanchored),
    ):
        yield


VARIANTS: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "sidevocab, no adapter": lambda: patch.object(weights, "RowNetwork", _PlainRows),
    "sidevocab, no anchors": _without_anchors,
}
