"""The logits processors that `generate` runs first: the copy mechanism, and bad words in terms."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from sidevocab.errors import SideVocabError
from sidevocab.model.pointer import Pointer
from sidevocab.pack.registry import PackRegistry
from sidevocab.pack.selection import Selection
from sidevocab.terms import Form

_LEAST_GRAPHED_LENGTH = 256
_MOST_GRAPHED_SUBWORDS = 2**20  # Beyond this, padding costs more than launches do.

Expand = Callable[[Sequence[int]], list[int | str]]
"""Turns ids into base ids. A term that the base can't spell gives a token string."""


def build_processors(
    registry: PackRegistry, config: GenerationConfig, rows: Sequence[Selection] = ()
) -> LogitsProcessorList:
    """Return the processors for one call of `generate`.

    Args:
        registry: The model's loaded packs.
        config: The call's settings.
        rows: The packs of each row of the batch, or a single selection for all rows. By default
            they are those of the open request, or else the active ones.
    """
    rows = rows or registry.rows
    processors = {row: _processors_of(row, registry, config) for row in set(rows)}
    if len(rows) == 1:
        return processors[rows[0]]
    return LogitsProcessorList([PerRowProcessor([processors[row] for row in rows])])


def _processors_of(
    selection: Selection, registry: PackRegistry, config: GenerationConfig
) -> LogitsProcessorList:
    processors = LogitsProcessorList()
    if not any(loaded.ids for loaded in selection.packs.values()):
        return processors

    if selection.pointer:
        processors.append(TermLogitsProcessor(selection, registry.router.device))

    banned = list(config.bad_words_ids or [])
    banned += [[token_id] for token_id in config.suppress_tokens or []]
    if banned:
        forms = {
            token_id: form
            for term_index in selection.term_indexes
            for token_id, (_, form) in term_index.in_use.items()
        }
        expand = registry.tokenizer.backend_tokenizer.expand
        processors.append(BadWordsProcessor(banned, forms, expand))
    return processors


class PerRowProcessor(LogitsProcessor):
    """Runs its own list of processors on each row of a batch, and on the beams that follow it."""

    def __init__(self, processors: Sequence[LogitsProcessorList]) -> None:
        self.rows = processors

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        count = len(self.rows)
        rows = zip(self.rows, input_ids.chunk(count), scores.chunk(count), strict=True)
        return torch.cat([process(row_ids, row_scores) for process, row_ids, row_scores in rows])


class TermLogitsProcessor(LogitsProcessor):
    """Applies the copy mechanism, which reweights merged terms and their subwords by the context.

    Args:
        selection: The packs in use. One of them has a pointer.
        device: Where it runs.

    Attributes:
        correct: `Pointer.correct_logits` for these packs' terms.
    """

    def __init__(self, selection: Selection, device: torch.device) -> None:
        assert selection.pointer
        self.table = selection.term_table(device)
        self.pointer = Pointer(*(matrix.to(device) for matrix in selection.pointer))
        self.correct = partial(self.pointer.correct_logits, self.table)
        self._graphs = selection.graphs

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.ndim != 2:
            raise SideVocabError(
                "This pack's terms need each request's earlier ids, which transformers' continuous "
                "batching withholds. Use model.generate_batch(), or sidevocab serve."
            )
        if scores.shape[1] < self.table.size or input_ids.shape[1] == 0:
            return scores  # They are an assistant model's, or the prompt was given as embeddings.
        device, (rows, length) = self.table.generated_ids.device, input_ids.shape
        ids, logits = input_ids.to(device), scores.to(device, torch.float32)
        last = ids.new_full((rows,), length - 1)
        room = max(_LEAST_GRAPHED_LENGTH, 1 << (length - 1).bit_length())
        width = room * self.table.longest
        if not logits.is_cuda or logits.requires_grad or rows * width > _MOST_GRAPHED_SUBWORDS:
            return self.correct(ids, last, logits).to(scores)
        # A CUDA graph saves many small launches, and padding keeps the number of graphs low.
        ids, correct = functional.pad(ids, (0, room - length)), partial(self.correct, width=width)
        return self._graphs.run(correct, ids, last, logits).to(scores)


class BadWordsProcessor(LogitsProcessor):
    """Bans each id that would complete a banned sequence, once everything is in base ids.

    Args:
        banned: The sequences of ids that must not be generated.
        forms: The base tokens of each side id that is in use.
        expand: Turns ids into base ids.
    """

    def __init__(
        self, banned: Iterable[Sequence[int]], forms: Mapping[int, Form], expand: Expand
    ) -> None:
        sequences = {tuple(expand(sequence)) for sequence in banned}
        self._expand = expand
        self._longest = max(map(len, sequences))
        self._banned_after: dict[Form, list[int]] = defaultdict(list)

        prefixes_by_suffix = defaultdict(list)
        for sequence in sequences:
            for cut in range(1, len(sequence)):
                prefixes_by_suffix[sequence[cut:]].append(sequence[:cut])
            if len(sequence) > 1 and isinstance(sequence[-1], int):
                self._banned_after[sequence[:-1]].append(sequence[-1])

        for token_id, form in forms.items():
            for end in range(1, len(form) + 1):
                for prefix in prefixes_by_suffix.get(form[:end], ()):  # The term ends a sequence.
                    self._banned_after[prefix].append(token_id)
                if any(form[start:end] in sequences for start in range(end)):  # It contains one.
                    self._banned_after[()].append(token_id)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores = scores.clone()
        recent_ids = input_ids[:, -self._longest :].tolist()
        for row_scores, ids in zip(scores, recent_ids, strict=True):
            history = tuple(self._expand(ids))
            for start in range(len(history) + 1):
                banned = self._banned_after.get(history[start:], ())
                in_range = [token_id for token_id in banned if token_id < len(row_scores)]
                row_scores[in_range] = -torch.inf
        return scores
