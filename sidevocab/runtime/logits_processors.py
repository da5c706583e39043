"""Corrections for `generate` that the forward pass can't make, as it must keep base logits."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from sidevocab.layers.rows import NO_ANCHOR
from sidevocab.runtime.router import Router
from sidevocab.runtime.selection import Selection
from sidevocab.terms import Form
from sidevocab.tokenization.backend import MergingBackend

Expand = Callable[[Sequence[int]], list[int | str]]
"""Turns ids into base ids. A term that the base can't spell gives a token string."""

_MIN_SHARE = 0.05  # A base token always keeps this much, so that no text becomes impossible.


def build_processors(
    rows: Sequence[Selection], router: Router, backend: MergingBackend, config: GenerationConfig
) -> LogitsProcessorList:
    """Return the processors for one call of `generate`.

    Args:
        rows: The packs of each row of the batch, or a single selection for all rows.
        router: The model's router.
        backend: The tokenizer's backend, which expands side ids.
        config: The call's settings.
    """
    processors = {row: _processors_of(row, router, backend, config) for row in set(rows)}
    if len(rows) == 1:
        return processors[rows[0]]
    return LogitsProcessorList([PerRowProcessor([processors[row] for row in rows])])


def _processors_of(
    selection: Selection, router: Router, backend: MergingBackend, config: GenerationConfig
) -> LogitsProcessorList:
    processors = LogitsProcessorList()
    if not selection.packs:
        return processors

    ids_by_pack, restraints_by_pack = [], []
    for loaded in selection.packs.values():
        is_steered = loaded.is_steered & selection.logit_mask.mask[router.slots(loaded.ids)]
        ids_by_pack.append(loaded.ids.start + is_steered.nonzero()[:, 0])
        restraints_by_pack.append(loaded.restraints[is_steered])
    steered_ids = torch.cat(ids_by_pack)
    if len(steered_ids):
        restraints = torch.cat(restraints_by_pack)
        if not config.do_sample:
            restraints = torch.zeros_like(restraints)
        processors.append(TermLogitsProcessor(router, steered_ids, restraints, backend.expand))

    banned = list(config.bad_words_ids or [])
    banned += [[token_id] for token_id in config.suppress_tokens or []]
    if banned:
        forms = {
            token_id: form
            for term_index in selection.term_indexes
            for token_id, (_, form) in term_index.in_use.items()
        }
        processors.append(BadWordsProcessor(banned, forms, backend.expand))
    return processors


class PerRowProcessor(LogitsProcessor):
    """Runs its own list of processors on each row of a batch, and on the beams that follow it."""

    def __init__(self, processors: Sequence[LogitsProcessorList]) -> None:
        self._processors = processors

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        count = len(self._processors)
        rows = zip(self._processors, input_ids.chunk(count), scores.chunk(count), strict=True)
        return torch.cat([process(row_ids, row_scores) for process, row_ids, row_scores in rows])


class TermLogitsProcessor(LogitsProcessor):
    """Shares probability between terms and the base tokens that would spell them.

    Args:
        router: The model's router, which knows each term's first piece.
        ids: (terms,) The side ids to correct.
        restraints: (terms,) The nats by which to make each of them less likely.
        expand: Turns ids into base ids.
    """

    def __init__(self, router: Router, ids: Tensor, restraints: Tensor, expand: Expand) -> None:
        slots = ids.to(router.anchors.device) - router.side_start
        is_anchored = router.anchors[slots] != NO_ANCHOR
        slots = slots[is_anchored]
        self._term_ids = router.side_start + slots
        self._restraints = restraints.to(slots.device)[is_anchored]
        # Terms with the same first piece form a group. `_groups` indexes `_first_pieces`.
        self._first_pieces, self._groups = router.anchors[slots].unique(return_inverse=True)
        self._side_start = router.side_start
        self._expand = expand
        self._min_width = int(ids.max()) + 1

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if scores.shape[1] < self._min_width:  # These are an assistant model's scores.
            return scores
        return self._copy_whole_terms(input_ids, self._share_first_pieces(scores))

    def _share_first_pieces(self, scores: Tensor) -> Tensor:
        """Take each term's probability out of its first piece's.

        The base still expects to spell the term out. Left alone, it would be counted twice.
        """
        term_ids = self._term_ids.to(scores.device)
        pieces = self._first_pieces.to(scores.device)
        groups = self._groups.to(scores.device)
        base_total = scores[:, : self._side_start].logsumexp(-1, keepdim=True)
        total = base_total.logaddexp(scores[:, self._side_start :].logsumexp(-1, keepdim=True))

        # Terms keep their probability among all ids, and base tokens get theirs among base ids.
        term_scores = scores.index_select(1, term_ids) + (base_total - total)
        term_scores -= self._restraints.to(scores)
        piece_scores = scores.index_select(1, pieces)
        shares = (term_scores - piece_scores.index_select(1, groups)).exp().nan_to_num(0)
        share_taken = torch.zeros_like(piece_scores).index_add_(1, groups, shares)
        share_left = (1 - share_taken).clamp(min=_MIN_SHARE)

        scores = scores.index_copy(1, term_ids, term_scores)
        scores.index_copy_(1, pieces, piece_scores + share_left.log())
        return scores.add_(total - scores.logsumexp(-1, keepdim=True))  # Beams compare totals.

    def _copy_whole_terms(self, ids: Tensor, scores: Tensor) -> Tensor:
        """Where the last two ids have led to a term before, give it the probability of its pieces.

        A term's row reads much like its last piece, so the model would copy that piece alone.
        """
        is_same_pair = (ids[:, :-2] == ids[:, -2:-1]) & (ids[:, 1:-1] == ids[:, -1:])
        next_ids = ids[:, 2:]
        rows, positions = (is_same_pair & (next_ids >= self._side_start)).nonzero(as_tuple=True)
        latest_by_row = dict(zip(rows.tolist(), next_ids[rows, positions].tolist(), strict=True))
        for row, term_id in latest_by_row.items():
            if term_id in self._term_ids:
                pieces = [piece for piece in set(self._expand([term_id])) if isinstance(piece, int)]
                scores[row, term_id] = scores[row, [term_id, *pieces]].logsumexp(0)
                scores[row, pieces] += math.log(_MIN_SHARE)
        return scores


class BadWordsProcessor(LogitsProcessor):
    """Bans each id that would complete a banned sequence, once everything is in base ids.

    Args:
        banned: The sequences of ids that must not be written.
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
