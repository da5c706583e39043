"""The frozen model with side weights, reading windows in merged tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sidevocab.distributed import Distributed
from sidevocab.mining.cost_model import CostModel
from sidevocab.mining.usage import Usage
from sidevocab.pack.manifest import CausalMeasure
from sidevocab.terms import Term
from sidevocab.tokenization.trie import merge
from sidevocab.training.brief import Brief
from sidevocab.training.causal.teacher import Lesson
from sidevocab.training.course import batches
from sidevocab.training.scores import CausalScore, summarise
from sidevocab.training.student import Student

_HIGHEST_STARTING_BIAS = -0.1
_HIGHEST_UNTAUGHT_BIAS = -1.0
_NATS_PER_UNSEEN_PIECE = 4.0


@dataclass(frozen=True, eq=False)
class Exercise:
    """A lesson in merged tokens. Before token `i` the teacher was at position `starts[i]`."""

    lesson: Lesson
    ids: Tensor
    starts: Tensor

    def __len__(self) -> int:
        return len(self.ids)


class CausalStudent(Student):
    def __init__(
        self,
        brief: Brief,
        terms: Sequence[Term],
        cost_model: CostModel,
        sample_states: Tensor,
    ) -> None:
        super().__init__(brief, terms, cost_model.text.stream)
        self.weights.set_head_units(sample_states)
        self._cost_model = cost_model
        self.keep(len(terms))

    def exercise(self, lesson: Lesson) -> Exercise:
        stream, span = lesson.text.stream, slice(lesson.span.start, lesson.span.stop + 1)
        merged = merge(stream.symbols[span], stream.edges[span], [self._trie])
        return Exercise(lesson, torch.from_numpy(merged.ids[:-1]), torch.tensor(merged.starts[:-1]))

    def reads_a_term(self, exercise: Exercise) -> bool:
        return bool((exercise.ids[:-1] >= self.side_start).any())

    def states(self, batch: Sequence[Exercise], *, final: bool = True) -> tuple[Tensor, Tensor]:
        rows = self.rows_for(torch.cat([exercise.ids[:-1] for exercise in batch]))
        return self.frozen.states_before([exercise.ids for exercise in batch], rows, final=final)

    @torch.no_grad()
    def measure(
        self, lessons: Sequence[Lesson], batch_tokens: int, distributed: Distributed
    ) -> CausalMeasure:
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
            reading = base_head.nll(hidden, first_pieces, normalizer)
            nats = self.losses(head, hidden, normalizer, each.ids.to(device)).cpu()
            is_term = each.ids >= self.side_start
            outside_terms = float(lesson.nll[each.starts[~is_term]].sum())
            score = CausalScore(
                bytes=len(lesson.text.windows[lesson.window].encode()),
                base_tokens=len(lesson.nll),
                pack_tokens=len(each),
                term_uses=int(is_term.sum()),
                base_nats=float(lesson.nll.sum()),
                pack_nats=float(nats.sum()),
                reading_nats=float(reading.sum()) - float(lesson.nll[each.starts].sum()),
                lead_nats=float(lesson.nll.sum() - nats[is_term].sum()) - outside_terms,
            )
            scores.append(score)
        return summarise(distributed.join(scores))

    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        """How often a form is used, against how often the base expects its anchor."""
        expected = self._cost_model.expected[self.pieces.anchors[: len(uses)].cpu().numpy()]
        return np.log(uses / (expected + 1)).clip(max=_HIGHEST_STARTING_BIAS)


class UntaughtWriter(CausalStudent):
    """Its head isn't trained. A term is as likely as the base, on average, finds its spelling."""

    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        starts, bias = Usage(self.terms, self.stream).starts, []
        for term in self.terms:
            rests = (self._cost_model.nll_after_first(starts[f], len(f)) for f in term.forms)
            seen = np.concatenate(list(rests))
            nats = seen.mean() if len(seen) else _NATS_PER_UNSEEN_PIECE * (len(term.forms[0]) - 1)
            bias += [min(-nats, _HIGHEST_UNTAUGHT_BIAS)] * len(term.forms)
        return np.array(bias[: len(uses)])
