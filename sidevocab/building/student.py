"""The frozen model with side weights, and the same cut down to its first so many terms."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from sidevocab.building.data import GivenTerms, PassageT
from sidevocab.building.mining.text import with_usage
from sidevocab.building.scores import Measurement
from sidevocab.config import Table
from sidevocab.distributed import Distributed
from sidevocab.evaluation.frozen import FrozenModel
from sidevocab.model.head import LinearHead, Rows, fold_anchors
from sidevocab.model.weights import SideWeights
from sidevocab.pack import Pack
from sidevocab.pack.weights import Part, compress, expand
from sidevocab.terms import Form, Term, count_forms
from sidevocab.tokenization.matching import Trie, merge, number_forms
from sidevocab.tokenization.tokens import Ints, TokenStream

_UNSEEN_USES = 0.05


@dataclass(frozen=True)
class SideHead(LinearHead):
    """The side logits of some forms as plain rows over centred hidden states, anchors included."""

    row_of: Tensor
    """By form: its row here, if it has one."""


class TokenCounts(NamedTuple):
    """How often a text uses each form, and how many of its tokens lie outside any term."""

    by_form: Ints
    unmerged: int


class SideModel:
    """The weights that a build trains, and how they give input rows and logits.

    Args:
        frozen: The base.
        terms: All the terms that may be kept: the fixed ones, then the mined ones, best first.
        weights: Their starting weights. Those of an extended pack's last adapter are copied in.
        given: The terms among them that weren't mined. Inherited ones keep the rows that they have.
        uncounted: Listed terms that so few sources hold that their counts may be private. They
            are stored, and their bias starts, as if the corpus lacked them.
    """

    def __init__(
        self,
        frozen: FrozenModel,
        terms: Sequence[Term],
        weights: SideWeights,
        given: GivenTerms,
        uncounted: Container[Term],
    ) -> None:
        view = frozen.view
        self.frozen, self.terms, self.weights = frozen, terms, weights
        self.uncounted = uncounted
        self.side_start = view.side_start
        self.inherited_count, self.fixed_count = len(given.inherited), len(given.fixed)
        self.pieces = weights.pieces(terms, view.embed, anchored=view.writes_in_order)
        self._inherited_rows: Rows | None = None
        if given.extended and given.inherited:
            _copy_input_adapter(given.extended, weights)
            self._inherited_rows = _finished_rows(given.extended, given.inherited, frozen)

    def input_rows(self, ids: Tensor) -> Tensor:
        """Return the input row of each side id among `ids`, in order: (side ids, width)."""
        forms = (ids[ids >= self.side_start] - self.side_start).to(self.frozen.device)
        rows = self.weights.input_rows(self.pieces, forms)
        old = self._inherited_rows
        return _unless_inherited(rows, forms, old.inputs) if old else rows

    def head(
        self, starting_bias: Tensor, forms: Tensor | None = None, views: Tensor | None = None
    ) -> SideHead:
        """Run the output network, and return the side head.

        Args:
            starting_bias: By form, for the leading forms: what the learned bias is added to.
            forms: The forms that get a row. By default all that have a starting bias.
            views: `pieces.views(forms)`, if the caller keeps it.
        """
        weights, base, device = self.weights, self.frozen.head, self.frozen.device
        if forms is None:
            forms = torch.arange(len(starting_bias), device=device)
        with self.frozen.autocast():
            views = self.pieces.views(forms) if views is None else views
            rows = weights.output_rows(views, self.pieces.terms[forms])
        rows = rows * weights.projected[forms, None]
        bias = starting_bias[forms] + weights.bias[forms]
        if old := self._inherited_rows:
            rows = _unless_inherited(rows, forms, old.outputs)
            bias = _unless_inherited(bias, forms, old.bias + old.outputs @ weights.hidden_mean)
        own = LinearHead(rows / base.scale.factor, bias / base.scale.factor)
        folded = fold_anchors(base.linear, own, self.pieces.anchors[forms], weights.hidden_mean)
        row_of = torch.zeros(len(self.pieces), dtype=torch.long, device=device)
        row_of[forms] = torch.arange(len(forms), device=device)
        return SideHead(folded.weight, folded.bias, row_of)

    def logits(self, head: SideHead, hidden: Tensor) -> Tensor:
        """Return the side logits: (n, width) -> (n, rows of `head`)."""
        with self.frozen.autocast():
            products = functional.linear(hidden.float() - self.weights.hidden_mean, head.weight)
        return self.frozen.head.scale(products + head.bias)

    def nll(self, head: SideHead, hidden: Tensor, log_normalizer: Tensor, ids: Tensor) -> Tensor:
        """Return the loss on each of `ids`, over base and side logits together.

        Args:
            head: A head with a row for every side id among `ids`.
            hidden: (n, width), the final states.
            log_normalizer: (n,), the log-sum-exp of the base logits at those states.
            ids: (n,), base or side ids.
        """
        side_logits, is_side = self.logits(head, hidden), ids >= self.side_start
        columns = head.row_of[(ids - self.side_start).clamp(min=0)]
        target_logits = torch.where(
            is_side,
            side_logits.gather(1, columns[:, None])[:, 0],
            self.frozen.head.logits_of(hidden, ids.masked_fill(is_side, 0)),
        )
        return torch.logaddexp(log_normalizer, side_logits.logsumexp(-1)) - target_logits

    def quantize(self) -> None:
        """Round the weights, in place, to the values that a pack stores."""
        self.weights.load_state_dict(expand(compress(self.weights.state_dict())))


@dataclass(frozen=True, eq=False)
class Student(ABC, Generic[PassageT]):
    """A side model that uses only its first `count` terms. A recipe adds how it reads a window.

    It is a value: `with_first` gives another, which shares the same weights.

    Args:
        side: The weights.
        stream: The whole training text.
        count: How many of the side model's terms are in use.
        dropped: The indices of any among those that are left out all the same.
    """

    side: SideModel
    stream: TokenStream
    count: int
    dropped: frozenset[int] = field(default=frozenset(), kw_only=True)

    def with_first(self, count: int) -> Self:
        """Return a student that uses the first `count` terms."""
        return replace(self, count=count)

    @property
    def terms(self) -> Sequence[Term]:
        return self.side.terms[: self.count]

    @property
    def max_harm(self) -> float:
        """The most that a use of one listed term may cost, however well the rest do."""
        return math.inf

    @property
    def new_indices(self) -> list[int]:
        """The indices of the terms that this build would add to a pack."""
        indices = range(self.side.inherited_count, self.count)
        return [index for index in indices if index not in self.dropped]

    @cached_property
    def entries(self) -> list[tuple[int, tuple[Term, Form]]]:
        """The id, term and form of every form in use."""
        dropped = {self.side.terms[index] for index in self.dropped}
        entries = number_forms(self.terms, self.side.side_start)
        return [(token_id, entry) for token_id, entry in entries if entry[0] not in dropped]

    @cached_property
    def trie(self) -> Trie:
        return Trie.over(self.entries)

    @cached_property
    def counts(self) -> TokenCounts:
        """What the training text is made of, once these terms are merged."""
        start = self.side.side_start
        ids = merge(self.stream.symbols, self.stream.edges, [self.trie]).ids
        by_form = np.bincount(ids[ids >= start] - start, minlength=count_forms(self.terms))
        return TokenCounts(by_form, unmerged=len(ids) - int(by_form.sum()))

    @cached_property
    def starting_bias(self) -> Tensor:
        """By form: the bias that suits how often it is used. Training learns an offset from it."""
        is_counted = [term not in self.side.uncounted for term in self.terms for _ in term.forms]
        bias = self._bias_for(self.counts.by_form * is_counted + _UNSEEN_USES)
        return torch.tensor(bias, dtype=torch.float32, device=self.side.frozen.device)

    def head(self) -> SideHead:
        """Return the side head for all the forms in use."""
        return self.side.head(self.starting_bias)

    def to_part(self, table: Table, *, record_usage: bool) -> Part:
        """Return the terms in use that aren't inherited, with their weights as a pack has them."""
        terms = list(self.terms)
        if record_usage:
            in_use = [index for index in range(self.count) if index not in self.dropped]
            counted = with_usage([terms[index] for index in in_use], self.stream)
            for index, term in zip(in_use, counted, strict=True):
                if terms[index] not in self.side.uncounted:
                    terms[index] = term
        state = self.side.weights.state_dict()
        state["bias"] = state["bias"][: len(self.starting_bias)] + self.starting_bias
        return Part.of(terms, table, state).only(self.new_indices)

    @abstractmethod
    def measure(
        self, windows: Sequence[PassageT], batch_tokens: int, distributed: Distributed
    ) -> Measurement:
        """Compare the student with the base on every process's `windows` together."""

    @abstractmethod
    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        """Return each form's starting bias, given its smoothed count in the training text."""


@torch.no_grad()
def _copy_input_adapter(pack: Pack, weights: SideWeights) -> None:
    if pack.trained and pack.parts and not (pack.parts[-1].is_compact or weights.inputs.is_compact):
        for name, parameter in pack.parts[-1].weights(pack.manifest.base).inputs.named_parameters():
            if "table" not in name:
                weights.inputs.get_parameter(name).copy_(parameter)


@torch.no_grad()
def _finished_rows(pack: Pack, terms: Sequence[Term], frozen: FrozenModel) -> Rows:
    slots = [slot for term in terms for slot in pack.slots(term)]
    tensors = vars(pack.rows(frozen.view)).values()
    return Rows(*(tensor[slots].to(frozen.view.device) for tensor in tensors))


def _unless_inherited(values: Tensor, forms: Tensor, inherited: Tensor) -> Tensor:
    """Return `values`, one for each of `forms`, with the leading forms' taken from `inherited`."""
    is_inherited = (forms < len(inherited)).view(-1, *[1] * (values.ndim - 1))
    return torch.where(is_inherited, inherited[forms.clamp(max=len(inherited) - 1)], values)
