"""The frozen causal model with side weights, reading windows in merged tokens."""

import math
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
from sidevocab.teacher.frozen import HiddenStates
from sidevocab.teacher.outputs import batch_by_length
from sidevocab.training.causal.data import Example, Window
from sidevocab.training.scores import WindowScore, sum_scores, summarize
from sidevocab.training.student import SideHead, Student

_HIGHEST_STARTING_BIAS = -0.1
_HIGHEST_INPUT_ONLY_BIAS = -1.0
_NATS_PER_UNSEEN_PIECE = 4.0


@dataclass(frozen=True)
class _CausalScore(WindowScore):
    lead_nats: float
    """How much lower the pack's loss on the terms is than the base's on their pieces."""


@dataclass(frozen=True, eq=False)
class CausalStudent(Student[Window]):
    """A student that predicts the next token. Its starting biases come from `cost_model`."""

    cost_model: CostModel

    def examples(self, windows: Sequence[Window]) -> list[Example]:
        """Return `windows` with this student's terms merged."""
        return [Example.of(window, self.trie) for window in windows]

    def reads_a_term(self, example: Example) -> bool:
        """Return whether any input is a side id. If none is, the states are the teacher's."""
        return bool((example.ids[:-1] >= self.side.side_start).any())

    def states(self, batch: Sequence[Example], *, final: bool = True) -> HiddenStates:
        """Return the states from which the student predicts each token of `batch`."""
        rows = self.side.input_rows(torch.cat([example.ids[:-1] for example in batch]))
        return self.side.frozen.states_before([example.ids for example in batch], rows, final=final)

    @torch.no_grad()
    def measure(
        self, windows: Sequence[Window], batch_tokens: int, distributed: Distributed
    ) -> CausalMeasure:
        head, examples = self.head(), self.examples(windows)
        states = {
            example: (example.teacher_final, example.teacher_log_normalizer) for example in examples
        }
        for batch in batch_by_length(list(filter(self.reads_a_term, examples)), len, batch_tokens):
            final, lengths = self.states(batch).final, [len(example) for example in batch]
            log_normalizers = self.side.frozen.head.log_normalizer(final).split(lengths)
            own_states = zip(final.split(lengths), log_normalizers, strict=True)
            states.update(zip(batch, own_states, strict=True))

        own_scores = [self._score(head, example, *states[example]) for example in examples]
        scores = distributed.join(own_scores)
        total = sum_scores(scores)
        return CausalMeasure(
            **summarize(scores).model_dump(),
            base_bits_per_byte=round(total.base_nll / math.log(2) / total.bytes, 4),
            pack_bits_per_byte=round(total.pack_nll / math.log(2) / total.bytes, 4),
            lead=round(total.lead_nats / max(1, total.base_tokens - total.pack_tokens), 3),
        )

    def _score(
        self, head: SideHead, example: Example, hidden: Tensor, log_normalizer: Tensor
    ) -> _CausalScore:
        frozen, window, base_nll = self.side.frozen, example.window, example.window.teacher.nll
        hidden, log_normalizer = hidden.to(frozen.device), log_normalizer.to(frozen.device)
        first_pieces = window.base_ids[example.starts]
        read_only_nll = frozen.head.nll(hidden, first_pieces, log_normalizer)
        pack_nll = self.side.nll(head, hidden, log_normalizer, example.ids.to(frozen.device)).cpu()
        is_term = example.ids >= self.side.side_start
        outside_terms = float(base_nll[example.starts[~is_term]].sum())
        return _CausalScore(
            bytes=len(window.text.windows[window.index].encode()),
            base_tokens=len(base_nll),
            pack_tokens=len(example),
            term_uses=int(is_term.sum()),
            base_nll=float(base_nll.sum()),
            pack_nll=float(pack_nll.sum()),
            read_only_excess=float(read_only_nll.sum()) - float(base_nll[example.starts].sum()),
            lead_nats=float(base_nll.sum() - pack_nll[is_term].sum()) - outside_terms,
        )

    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        """Compare how often a form is used with how often the base expects its anchor."""
        expected = self.cost_model.expected[self.side.pieces.anchors[: len(uses)].cpu().numpy()]
        return np.log(uses / (expected + 1)).clip(max=_HIGHEST_STARTING_BIAS)


class InputOnlyStudent(CausalStudent):
    """A causal student whose head isn't trained."""

    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        """Make a term as likely as the base, on average, finds its spelling."""
        starts, bias = Usage(self.side.terms, self.stream).starts, []
        for term in self.terms:
            seen = np.concatenate(
                [self.cost_model.nll_after_first(starts[form], len(form)) for form in term.forms]
            )
            nll = seen.mean() if len(seen) else _NATS_PER_UNSEEN_PIECE * (len(term.forms[0]) - 1)
            bias += [min(-nll, _HIGHEST_INPUT_ONLY_BIAS)] * len(term.forms)
        return np.array(bias)
