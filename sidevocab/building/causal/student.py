"""The frozen causal model with side weights, reading windows in merged tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sidevocab.building.causal.data import Example, Window
from sidevocab.building.causal.drills import Drills
from sidevocab.building.causal.predictor import BaseScores, StudentPredictor
from sidevocab.building.mining.selection import CostModel
from sidevocab.building.mining.text import Usage
from sidevocab.building.scores import Measurement, WindowScore, sum_scores, summarize
from sidevocab.building.student import Student
from sidevocab.distributed import Distributed
from sidevocab.evaluation.attribution import (
    CAUSAL_OFFSETS,
    TermUse,
    owners_of,
    uses_alike,
    uses_by_owner,
)
from sidevocab.evaluation.fidelity import Comparison, compare
from sidevocab.evaluation.frozen import HiddenStates
from sidevocab.pack.manifest import CausalMeasure
from sidevocab.tokenization.base_encoder import BaseEncoder

_HIGHEST_STARTING_BIAS = -0.1
_HIGHEST_INPUT_ONLY_BIAS = -1.0
_NATS_PER_UNSEEN_PIECE = 4.0
_STRETCH_TOKENS = 200


@dataclass(frozen=True, eq=False)
class CausalStudent(Student[str]):
    """A student that predicts the next token.

    Args:
        cost_model: Gives its starting biases.
        base_encoder: The base tokenizer.
        read_only: Whether it reads terms and writes base tokens.
        base_scores: What the base scored on held-out text. All its copies share these.
    """

    cost_model: CostModel
    base_encoder: BaseEncoder
    read_only: bool
    base_scores: BaseScores = field(default_factory=dict)

    @cached_property
    def drills(self) -> Drills:
        """Drills on the terms that this build trains."""
        side, uses = self.side, self.counts.by_form
        return Drills(self.terms, uses, self.base_encoder, side.side_start, side.inherited_count)

    def predictor(self, batch_tokens: int, *, read_only: bool | None = None) -> StudentPredictor:
        """Return what scores text with the weights as they are now, by default in its own mode."""
        mode = self.read_only if read_only is None else read_only
        return StudentPredictor(
            self, self.base_encoder, self.base_scores, batch_tokens, read_only=mode
        )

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

    def measure(
        self, windows: Sequence[str], batch_tokens: int, distributed: Distributed
    ) -> Measurement:
        predictor, uses = self.predictor(batch_tokens), []
        comparisons = compare(predictor, windows)
        for text, comparison in zip(windows, comparisons, strict=True):
            uses += self._uses(torch.tensor(predictor.encode(text)), comparison)
        own_scores = list(map(_stretch_scores, windows, comparisons))
        scores = [score for stretches in distributed.join(own_scores) for score in stretches]
        total = sum_scores(scores)
        measure = CausalMeasure(
            **summarize(scores).model_dump(),
            base_bits_per_byte=round(total.base_nll / math.log(2) / max(1, total.bytes), 4),
            pack_bits_per_byte=round(total.pack_nll / math.log(2) / max(1, total.bytes), 4),
        )
        return Measurement(measure, distributed.join(uses))

    def _uses(self, ids: Tensor, comparison: Comparison) -> list[TermUse]:
        lengths, base, pack, all_lengths = comparison
        ids, is_term = ids[: len(all_lengths)], all_lengths > 1
        if not self.read_only:
            return uses_by_owner(ids, pack.nll - base.nll, owners_of(is_term, CAUSAL_OFFSETS))
        is_term[len(ids) - len(lengths) :] = False  # After the prompt, they are spelled out.
        return uses_alike(ids[is_term].tolist(), float((pack.nll - base.nll).sum()))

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
            is_seen = len(seen) and term not in self.side.uncounted
            nll = seen.mean() if is_seen else _NATS_PER_UNSEEN_PIECE * (len(term.forms[0]) - 1)
            bias += [min(-nll, _HIGHEST_INPUT_ONLY_BIAS)] * len(term.forms)
        return np.array(bias)


def _stretch_scores(text: str, comparison: Comparison) -> list[WindowScore]:
    """Score a passage in stretches, so that a few long passages still give a standard error."""
    lengths, base, pack, all_lengths = comparison
    stretch_count = max(1, round(len(lengths) / _STRETCH_TOKENS))
    scores = [
        WindowScore(
            bytes=0,
            base_tokens=0,
            pack_tokens=0,
            term_uses=0,
            base_nll=float(base.nll[stretch].sum()),
            pack_nll=float(pack.nll[stretch].sum()),
            read_only_excess=float((pack.first_piece_nll - base.first_piece_nll)[stretch].sum()),
        )
        for stretch in torch.arange(len(lengths)).tensor_split(stretch_count)
    ]
    scores[0] = replace(
        scores[0],
        bytes=round(len(text.encode()) * int(lengths.sum()) / int(all_lengths.sum())),
        base_tokens=int(all_lengths.sum()),
        pack_tokens=len(all_lengths),
        term_uses=int((all_lengths > 1).sum()),
    )
    return scores
