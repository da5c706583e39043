"""The frozen model with side weights. A recipe adds how it reads its lessons."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from sidevocab.layers.weights import SideWeights
from sidevocab.pack.manifest import AnyMeasure
from sidevocab.terms import Term
from sidevocab.tokenization.stream import Stream
from sidevocab.tokenization.trie import Trie, merge
from sidevocab.training.frozen import FrozenModel
from sidevocab.training.team import Team

_UNSEEN_USES = 0.05


@dataclass(frozen=True)
class SideHead:
    """Side logits as plain rows over centred hidden states, anchors included."""

    rows: Tensor
    bias: Tensor
    columns: Tensor
    """By form: its row here, if it has one."""


class Student:
    """Holds weights for all of `terms`, which are in order of merit, and uses the first `kept`.

    `stream` is the whole training text.
    """

    def __init__(
        self,
        frozen: FrozenModel,
        terms: Sequence[Term],
        stream: Stream,
        sample_states: Tensor,
        seed: int,
    ) -> None:
        host = frozen.host
        self.frozen, self.terms, self.stream = frozen, terms, stream
        self.side_start = host.side_start
        self.weights = SideWeights.starting(terms, host.sample_rows(), host.head_width, seed)
        self.weights.set_head_units(sample_states)
        self.pieces = self.weights.pieces(terms, host.embed, anchored=host.writes_in_order)

    def keep(self, count: int) -> None:
        """Use the first `count` terms, each with a bias that starts from how often it is used."""
        self.kept = count
        forms = [form for term in self.terms[:count] for form in term.forms]
        self._trie = Trie(enumerate(forms, self.side_start))
        ids = merge(self.stream.symbols, self.stream.edges, [self._trie]).ids
        uses = np.bincount(ids[ids >= self.side_start] - self.side_start, minlength=len(forms))
        self.odds = torch.from_numpy(uses / max(1, len(ids) - uses.sum())).float()
        """By form: its uses in the training text, for each base token that is left there."""
        bias = self._bias_for(uses + _UNSEEN_USES)
        self._starting_bias = torch.tensor(bias, dtype=torch.float32, device=self.frozen.device)
        self.used_forms = torch.from_numpy(np.flatnonzero(uses)).to(self.frozen.device)

    def state(self) -> dict[str, Tensor]:
        """The state of a pack of the kept terms."""
        state = self.weights.state_for(self.terms[: self.kept])
        return state | {"bias": state["bias"] + self._starting_bias}

    def measure(self, lessons: Sequence[Any], batch_tokens: int, team: Team) -> AnyMeasure:
        """How the kept terms do on every process's `lessons`."""
        raise NotImplementedError

    def rows_for(self, ids: Tensor) -> Tensor:
        """The input row of each side id among `ids`, in order."""
        forms = ids[ids >= self.side_start] - self.side_start
        return self.weights.input_rows(self.pieces, forms.to(self.frozen.device))

    def side_head(self, forms: Tensor | None = None, views: Tensor | None = None) -> SideHead:
        """The head for `forms` (by default all that are kept), given their `views` if at hand."""
        weights, head, device = self.weights, self.frozen.head, self.frozen.device
        if forms is None:
            forms = torch.arange(len(self._starting_bias), device=device)
        with self._fast_matmuls():
            views = self.pieces.views(forms) if views is None else views
            learned = weights.output_rows(views, self.pieces.terms[forms])
        anchor_rows, anchor_bias = head.rows(self.pieces.anchors[forms])
        factor = head.scale.factor
        rows = anchor_rows + learned * (weights.projected[forms, None] / factor)
        own_bias = (self._starting_bias[forms] + weights.bias[forms]) / factor
        columns = torch.zeros(len(self.pieces), dtype=torch.long, device=device)
        columns[forms] = torch.arange(len(forms), device=device)
        return SideHead(rows, anchor_bias + anchor_rows @ weights.hidden_mean + own_bias, columns)

    def side_logits(self, head: SideHead, hidden: Tensor) -> Tensor:
        with self._fast_matmuls():
            products = functional.linear(hidden.float() - self.weights.hidden_mean, head.rows)
        return self.frozen.head.scale(products + head.bias)

    def losses(self, head: SideHead, hidden: Tensor, log_normalizer: Tensor, ids: Tensor) -> Tensor:
        """The loss on each of `ids`, over base and side logits together."""
        side, is_side = self.side_logits(head, hidden), ids >= self.side_start
        columns = head.columns[(ids - self.side_start).clamp(min=0)]
        target = torch.where(
            is_side,
            side.gather(1, columns[:, None])[:, 0],
            self.frozen.head.logits_of(hidden, ids.masked_fill(is_side, 0)),
        )
        return torch.logaddexp(log_normalizer, side.logsumexp(-1)) - target

    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        """By form: the bias that suits so many uses in the training text."""
        raise NotImplementedError

    def _fast_matmuls(self) -> torch.autocast:
        enabled = self.frozen.dtype == torch.bfloat16
        return torch.autocast(self.frozen.device.type, torch.bfloat16, enabled, cache_enabled=False)
