"""The frozen model with side weights. A recipe adds how it reads its lessons."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from sidevocab.config import Table
from sidevocab.distributed import Distributed
from sidevocab.mining.usage import with_usage
from sidevocab.pack.manifest import AnyMeasure
from sidevocab.pack.part import Part
from sidevocab.pack.untrained import initial_weights
from sidevocab.terms import Term, count_forms
from sidevocab.tokenization.stream import TokenStream
from sidevocab.tokenization.trie import Trie, merge
from sidevocab.training.brief import Brief
from sidevocab.training.inheritance import inherit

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

    `stream` is the whole training text. The first `inherited` terms keep the rows that they have.
    """

    def __init__(self, brief: Brief, terms: Sequence[Term], stream: TokenStream) -> None:
        self.frozen, self.terms, self.stream = brief.frozen, terms, stream
        view, settings, self.inherited = brief.frozen.view, brief.settings, len(brief.old)
        self.side_start = view.side_start
        counted = with_usage(terms, stream) if brief.given_corpus else terms
        self.weights, self.initializer = initial_weights(
            counted, brief.mixture, brief.sources, settings.table, settings.seed, self.inherited
        )
        self.pieces = self.weights.pieces(terms, view.embed, anchored=view.writes_in_order)
        self._old = None
        if brief.extended and brief.old:
            self._old = inherit(brief.extended, brief.old, self.weights, view)

    def keep(self, count: int) -> None:
        """Use the first `count` terms, each with a bias that starts from how often it is used."""
        self.kept, start = count, self.side_start
        self._trie = Trie.of(self.terms[:count], start)
        ids = merge(self.stream.symbols, self.stream.edges, [self._trie]).ids
        self.uses = np.bincount(
            ids[ids >= start] - start, minlength=count_forms(self.terms[:count])
        )
        """By form, in the training text."""
        self.base_tokens_left = len(ids) - int(self.uses.sum())
        bias = self._bias_for(self.uses + _UNSEEN_USES)
        self._starting_bias = torch.tensor(bias, dtype=torch.float32, device=self.frozen.device)
        self.used_forms = torch.from_numpy(np.flatnonzero(self.uses)).to(self.frozen.device)

    def part(self, kept: Sequence[Term], table: Table) -> Part:
        """The new terms among `kept`, with their weights."""
        state = self.weights.state_dict()
        state["bias"] = state["bias"][: len(self._starting_bias)] + self._starting_bias
        return Part.of(kept, table, state).only(range(self.inherited, len(kept)))

    def measure(
        self, lessons: Sequence[Any], batch_tokens: int, distributed: Distributed
    ) -> AnyMeasure:
        """How the kept terms do on every process's `lessons`."""
        raise NotImplementedError

    def rows_for(self, ids: Tensor) -> Tensor:
        """The input row of each side id among `ids`, in order."""
        forms = (ids[ids >= self.side_start] - self.side_start).to(self.frozen.device)
        rows = self.weights.input_rows(self.pieces, forms)
        return _unless_old(rows, forms, self._old.inputs) if self._old else rows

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
        learned = learned * weights.projected[forms, None]
        own_bias = self._starting_bias[forms] + weights.bias[forms]
        if old := self._old:
            learned = _unless_old(learned, forms, old.outputs)
            own_bias = _unless_old(own_bias, forms, old.bias + old.outputs @ weights.hidden_mean)
        rows, own_bias = anchor_rows + learned / factor, own_bias / factor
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


def _unless_old(values: Tensor, forms: Tensor, old: Tensor) -> Tensor:
    """`values` by form, with those of the leading forms taken from `old`."""
    is_old = (forms < len(old)).view(-1, *[1] * (values.ndim - 1))
    return torch.where(is_old, old[forms.clamp(max=len(old) - 1)], values)
