"""A student as the measures of fidelity see it: in the distribution that `generate` has."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.building.outputs import batch_by_length
from sidevocab.building.student import Student
from sidevocab.evaluation.fidelity import POSITIONS_AT_ONCE, TokenScores, score_tokens
from sidevocab.model.architectures import start_token_id
from sidevocab.model.pointer_features import TermTable
from sidevocab.model.router import MASKED
from sidevocab.tokenization.base_encoder import BaseEncoder, word_edges
from sidevocab.tokenization.matching import merge

BaseScores = dict[tuple[int, ...], TokenScores]
"""The base's scores by sequence. A build validates on the same text many times."""


class StudentPredictor:
    """A `Predictor` for a student's weights as they are now.

    Args:
        student: The student.
        base_encoder: The base tokenizer.
        base_scores: The scores that the base has given so far. New ones are added.
        batch_tokens: The most tokens in one pass.
        read_only: Whether terms are read but never written.
    """

    def __init__(
        self,
        student: Student,
        base_encoder: BaseEncoder,
        base_scores: BaseScores,
        batch_tokens: int,
        *,
        read_only: bool,
    ) -> None:
        self._student, self._side, self._frozen = student, student.side, student.side.frozen
        self._base_encoder, self._base_scores = base_encoder, base_scores
        self._batch_tokens = batch_tokens
        self.read_only = read_only
        self.max_tokens = self._frozen.max_window_tokens
        self._forms = {token_id: list(map(int, form)) for token_id, (_, form) in student.entries}
        terms = {token_id: term for token_id, (term, _) in student.entries}
        written, edges = () if read_only else self._forms, word_edges(base_encoder)
        self.table = TermTable(self._forms, written, self._frozen.device, terms, edges)
        with torch.no_grad():
            self._head = student.head()
        side_ids = self._side.side_start + torch.arange(len(self._head.bias))
        self._is_written = self.table.is_written(side_ids.to(self._frozen.device))

    def encode(self, text: str) -> list[int]:
        stream = self._base_encoder.spell([text]).stream
        return list(merge(stream.symbols, stream.edges, [self._student.trie]).ids[:-1].tolist())

    def expand(self, token_id: int) -> list[int]:
        return self._forms.get(token_id, [token_id])

    def score_base(self, sequences: Sequence[Sequence[int]]) -> list[TokenScores]:
        keys = list(map(tuple, sequences))
        new = [key for key in dict.fromkeys(keys) if key not in self._base_scores]
        for index, ids, states in self.read(new):
            logits = map(self._frozen.head.logits, states.split(POSITIONS_AT_ONCE))
            self._base_scores[new[index]] = score_tokens(logits, ids, 0, self._side.side_start)
        return [self._base_scores[key] for key in keys]

    def score_pack(
        self, sequences: Sequence[Sequence[int]], starts: Sequence[int]
    ) -> list[TokenScores]:
        correction = self.table, self._side.weights.pointer
        scores = {}
        for index, ids, states in self.read(sequences):
            start = starts[index]
            logits = map(self.logits, states[start:].split(POSITIONS_AT_ONCE))
            scores[index] = score_tokens(logits, ids, start, self._side.side_start, correction)
        return [scores[index] for index in range(len(sequences))]

    @torch.no_grad()
    def read(self, sequences: Sequence[Sequence[int]]) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each sequence's index, its ids with the start token, and all states but one."""
        start, frozen = start_token_id(self._frozen.view.tokenizer), self._frozen
        indices = range(len(sequences))
        for batch in batch_by_length(indices, lambda i: len(sequences[i]), self._batch_tokens):
            windows = [torch.tensor(sequences[index]) for index in batch]
            rows = self._side.input_rows(torch.cat([window[:-1] for window in windows]))
            final = frozen.states_before(windows, rows).final.split(list(map(len, windows)))
            for index, window, states in zip(batch, windows, final, strict=True):
                yield index, functional.pad(window, (1, 0), value=start).to(frozen.device), states

    @torch.no_grad()
    def logits(self, states: Tensor) -> Tensor:
        """Return the logits of the forward pass: (n, width) -> (n, base ids and side ids)."""
        base = self._frozen.head.logits(states)
        if self.read_only:
            return base
        gap = base.new_full((len(base), self._side.side_start - base.shape[1]), MASKED)
        side = self._side.logits(self._head, states).where(self._is_written, MASKED)
        return torch.cat([base, gap, side], dim=1)
