"""Some packs, stacked in order: which of their ids are written, and how `generate` treats them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from sidevocab.runtime.loaded_pack import LoadedPack
from sidevocab.runtime.logit_mask import LogitMask, emitting
from sidevocab.runtime.logits_processors import BadWordsProcessor, TermLogitsProcessor
from sidevocab.runtime.router import Router
from sidevocab.tokenization.backend import MergingBackend

_REQUEST: ContextVar[Sequence["Selection"]] = ContextVar("request", default=())


class Selection:
    """A term that several of `packs` have belongs to the first, for encoding and for writing."""

    def __init__(self, packs: Mapping[str, LoadedPack], router: Router) -> None:
        self.packs, self.router = packs, router
        self.term_indexes = tuple(each.term_index for each in packs.values())
        mask = torch.zeros(len(router.owned), dtype=torch.bool)
        stack = list(packs.values())
        for index, each in enumerate(stack):
            mask[router.slots(each.ids)] = each.is_written
            for earlier in stack[:index]:
                shared = [each.term_index.ids_by_key[key] for key in earlier.keys & each.keys]
                mask[torch.tensor(shared, dtype=torch.long) - router.side_start] = False
        spans = (router.slots(each.ids) for each in stack if not each.options.read_only)
        self.logit_mask = LogitMask(mask, tuple(sorted(spans, key=lambda span: span.start)))

    def processors(self, config: GenerationConfig, backend: MergingBackend) -> LogitsProcessorList:
        processors, ids, restraints = LogitsProcessorList(), [], []
        for each in self.packs.values():
            is_steered = each.is_steered & self.logit_mask.mask[self.router.slots(each.ids)]
            ids.append(each.ids.start + is_steered.nonzero()[:, 0])
            restraints.append(each.restraints[is_steered] * bool(config.do_sample))
        if sum(map(len, ids)):
            steered = torch.cat(ids), torch.cat(restraints)
            processors.append(TermLogitsProcessor(self.router, *steered, backend.expand))
        banned = [*(config.bad_words_ids or []), *([i] for i in config.suppress_tokens or [])]
        if self.packs and banned:
            forms = {i: form for each in self.term_indexes for i, (_, form) in each.in_use.items()}
            processors.append(BadWordsProcessor(banned, forms, backend.expand))
        return processors


@contextmanager
def requesting(rows: Sequence[Selection]) -> Iterator[None]:
    """For a block, and in this thread alone, give each row of a batch its own packs."""
    is_mixed = len(set(rows)) > 1
    logit_mask = (
        LogitMask.by_row([row.logit_mask for row in rows]) if is_mixed else rows[0].logit_mask
    )
    others = [row for row in _REQUEST.get() if row.router is not rows[0].router]
    token = _REQUEST.set([*others, *(rows if is_mixed else rows[:1])])
    try:
        with emitting(rows[0].router, logit_mask):
            yield
    finally:
        _REQUEST.reset(token)


def processors_now(active: Selection, *args: Any) -> LogitsProcessorList:
    """For this thread's request if it has one, or else for the `active` packs."""
    rows = [row for row in _REQUEST.get() if row.router is active.router] or [active]
    if len(rows) == 1:
        return rows[0].processors(*args)
    own = {row: row.processors(*args) for row in set(rows)}
    return LogitsProcessorList([_ByRow([own[row] for row in rows])])


class _ByRow(LogitsProcessor):
    def __init__(self, processors: Sequence[LogitsProcessorList]) -> None:
        self._processors = processors

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        count = len(self._processors)  # A row's beams follow it.
        rows = zip(self._processors, input_ids.chunk(count), scores.chunk(count), strict=True)
        return torch.cat([process(*row) for process, *row in rows])
