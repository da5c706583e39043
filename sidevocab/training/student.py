"""The frozen model with side weights, reading windows in merged tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from sidevocab.evaluation.cost import Score
from sidevocab.layers.weights import SideWeights
from sidevocab.mining.prices import Prices
from sidevocab.terms import Term
from sidevocab.tokenization.trie import Trie, merge
from sidevocab.training.frozen import FrozenModel
from sidevocab.training.teacher import Lesson, batches

_UNSEEN_USES = 0.05
_HIGHEST_STARTING_BIAS = -0.1


@dataclass(frozen=True, eq=False)
class Exercise:
    """A lesson in merged tokens. Before token `i` the teacher was at position `starts[i]`."""

    lesson: Lesson
    ids: Tensor
    starts: Tensor

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class SideHead:
    """Side logits as plain rows over centred hidden states, anchors included."""

    rows: Tensor
    bias: Tensor
    columns: Tensor
    """By form: its row here, if it has one."""


class Student:
    """Holds weights for all of `terms`, which are in order of merit, and uses the first `kept`."""

    def __init__(
        self,
        frozen: FrozenModel,
        terms: Sequence[Term],
        prices: Prices,
        sample_states: Tensor,
        seed: int,
    ) -> None:
        self.frozen, self.terms, self._prices = frozen, terms, prices
        self.side_start = frozen.host.side_start
        self.weights = weights = SideWeights.starting(terms, frozen.host.sample_rows(), seed)
        states = sample_states.to(frozen.device, torch.float32)
        weights.hidden_mean = states.mean(0)
        # A head row of ones then moves a logit by about 4.
        weights.hidden_spread = (states.std(0) + 1e-6) * states.shape[1] ** 0.5 / 4
        self.pieces = weights.pieces(terms, frozen.host.embed, anchored=True)
        self.keep(len(terms))

    def keep(self, count: int) -> None:
        """Use the first `count` terms, each starting from its share of its first piece's odds."""
        self.kept = count
        forms = [form for term in self.terms[:count] for form in term.forms]
        self._trie = Trie(enumerate(forms, self.side_start))
        stream = self._prices.text.stream
        ids = merge(stream.symbols, stream.edges, [self._trie]).ids
        uses = np.bincount(ids[ids >= self.side_start] - self.side_start, minlength=len(forms))
        shares = self._log_shares(uses + _UNSEEN_USES)
        self._starting_bias = torch.tensor(shares, dtype=torch.float32, device=self.frozen.device)
        self.used_forms = torch.from_numpy(np.flatnonzero(uses)).to(self.frozen.device)

    def state(self) -> dict[str, Tensor]:
        """The state of a pack of the kept terms."""
        state = self.weights.state_for(self.terms[: self.kept])
        return state | {"bias": state["bias"] + self._starting_bias}

    def exercise(self, lesson: Lesson) -> Exercise:
        stream, span = lesson.text.stream, slice(lesson.span.start, lesson.span.stop + 1)
        merged = merge(stream.symbols[span], stream.edges[span], [self._trie])
        return Exercise(lesson, torch.from_numpy(merged.ids[:-1]), torch.tensor(merged.starts[:-1]))

    def reads_a_term(self, exercise: Exercise) -> bool:
        return bool((exercise.ids[:-1] >= self.side_start).any())

    def states(self, batch: Sequence[Exercise], *, final: bool = True) -> tuple[Tensor, Tensor]:
        read = torch.cat([exercise.ids[:-1] for exercise in batch]).to(self.frozen.device)
        forms = read[read >= self.side_start] - self.side_start
        rows = self.weights.input_rows(self.pieces.views(forms), self.pieces.terms[forms])
        return self.frozen.states([exercise.ids for exercise in batch], rows, final=final)

    def side_head(self, forms: Tensor | None = None, views: Tensor | None = None) -> SideHead:
        """The head for `forms` (by default all that are kept), given their `views` if at hand."""
        weights, head, device = self.weights, self.frozen.head, self.frozen.device
        if forms is None:
            forms = torch.arange(len(self._starting_bias), device=device)
        with self._fast_matmuls():
            views = self.pieces.views(forms) if views is None else views
            learned = weights.output_rows(views, self.pieces.terms[forms])
        anchor_rows, anchor_bias = self._anchor_rows(forms)
        factor = head.scale.factor
        rows = anchor_rows + learned * (weights.projected[forms, None] / factor)
        own_bias = (self._starting_bias[forms] + weights.bias[forms]) / factor
        columns = torch.zeros(len(self.pieces), dtype=torch.long, device=device)
        columns[forms] = torch.arange(len(forms), device=device)
        return SideHead(rows, anchor_bias + anchor_rows @ weights.hidden_mean + own_bias, columns)

    def losses(self, head: SideHead, hidden: Tensor, log_normalizer: Tensor, ids: Tensor) -> Tensor:
        """The next-token loss at each position, over base and side logits together."""
        with self._fast_matmuls():
            products = functional.linear(hidden.float() - self.weights.hidden_mean, head.rows)
        side = self.frozen.head.scale(products + head.bias)
        is_side = ids >= self.side_start
        columns = head.columns[(ids - self.side_start).clamp(min=0)]
        target = torch.where(
            is_side,
            side.gather(1, columns[:, None])[:, 0],
            self.frozen.head.logits_of(hidden, ids.masked_fill(is_side, 0)),
        )
        return torch.logaddexp(log_normalizer, side.logsumexp(-1)) - target

    @torch.no_grad()
    def score(self, lessons: Sequence[Lesson], batch_tokens: int) -> list[Score]:
        """How the kept terms do on each lesson, in order."""
        head, base_head, device = self.side_head(), self.frozen.head, self.frozen.device
        exercises = [self.exercise(lesson) for lesson in lessons]
        states = {
            each: (each.lesson.final[each.starts], each.lesson.log_normalizer[each.starts])
            for each in exercises
        }
        for batch in batches(list(filter(self.reads_a_term, exercises)), len, batch_tokens):
            _, final = self.states(batch)
            lengths = [len(each) for each in batch]
            parts = final.split(lengths), base_head.log_normalizer(final).split(lengths)
            states |= zip(batch, zip(*parts, strict=True), strict=True)

        scores = []
        for each in exercises:
            lesson = each.lesson
            hidden, normalizer = (tensor.to(device) for tensor in states[each])
            first_pieces = lesson.ids[each.starts]
            reading = normalizer - base_head.logits_of(hidden, first_pieces.to(device))
            score = Score(
                bytes=len(lesson.text.windows[lesson.window].encode()),
                base_tokens=len(lesson.surprise),
                pack_tokens=len(each),
                term_uses=int((each.ids >= self.side_start).sum()),
                base_nats=float(lesson.surprise.sum()),
                pack_nats=float(self.losses(head, hidden, normalizer, each.ids.to(device)).sum()),
                reading_nats=float(reading.sum()) - float(lesson.surprise[each.starts].sum()),
            )
            scores.append(score)
        return scores

    def _anchor_rows(self, forms: Tensor) -> tuple[Tensor, Tensor]:
        return self.frozen.head.rows(self.pieces.anchors[forms])

    def _log_shares(self, uses: NDArray[np.floating]) -> NDArray[np.float64]:
        """By form: how often it is used, against how often the base expects its anchor."""
        expected = self._prices.expected[self.pieces.anchors[: len(uses)].cpu().numpy()]
        return np.log(uses / (expected + 1)).clip(max=_HIGHEST_STARTING_BIAS)

    def _fast_matmuls(self) -> torch.autocast:
        enabled = self.frozen.dtype == torch.bfloat16
        return torch.autocast(self.frozen.device.type, torch.bfloat16, enabled, cache_enabled=False)
