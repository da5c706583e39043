"""Loaded packs, and which side ids a stack of them lets the model write.

A slot is a side id less the first side id, and so an index into the router's tables.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import regex
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sidevocab.config import Record
from sidevocab.errors import SideVocabError
from sidevocab.model.cuda_graphs import GraphCache
from sidevocab.model.pointer import Pointer
from sidevocab.model.term_table import TermTable
from sidevocab.model.trainable import TrainablePack
from sidevocab.pack import Pack, merging
from sidevocab.pack.manifest import CausalMeasure
from sidevocab.terms import Term, has_unknown, starts_unspaced
from sidevocab.tokenization.term_index import TermIndex
from sidevocab.tokenization.word_edges import word_edges

_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")


class LoadOptions(Record):
    """The options of `SideVocab.load` that a checkpoint remembers."""

    exact: bool = False
    merge_terms: bool = True  # Checkpoints from before this option merged every term.
    read_only: bool = False
    drafting: bool = True
    phrases: bool = True
    restrain: bool = True
    is_trainable: bool = False

    @classmethod
    def of(
        cls,
        pack: Pack,
        exact: bool | None,
        merge_terms: bool | None,
        read_only: bool | None,
        **others: bool,
    ) -> "LoadOptions":
        """Return the options for `pack`, which by default is used as it was built."""
        contents, is_trainable = pack.contents, others["is_trainable"]
        needs_terms = merge_terms or read_only or is_trainable
        if pack.exact and (exact is False or needs_terms):
            raise SideVocabError(merging.NO_TERMS)
        if exact and needs_terms:
            raise SideVocabError(
                "An exact pack adds no ids to read or train. Leave out exact, or the other option."
            )
        if exact or pack.exact:
            return cls(exact=True, merge_terms=False, **others)
        if needs_terms and merge_terms is False and merging.optional_terms(contents):
            raise SideVocabError(
                "read_only and is_trainable need the pack's terms merged. Leave out "
                "merge_terms=False, or the other option."
            )
        merge_terms = bool(needs_terms) or merging.resolve(contents, merge_terms)
        if not merge_terms and all(term.removed for term in merging.terms_in_use(contents, False)):
            return cls(exact=True, merge_terms=False, **others)
        if pack.read_only and read_only is False and not is_trainable:
            raise SideVocabError(
                "This pack was built read-only, so it hasn't learned to write its terms. Leave "
                "out read_only=False, or build it again without --read-only."
            )
        read_only = pack.read_only if read_only is None else read_only
        return cls(merge_terms=merge_terms, read_only=read_only, **others)

    def terms_of(self, pack: Pack) -> list[Term]:
        """Return all of a pack's terms, with those that don't fit this use marked as removed."""
        terms = [] if self.exact else merging.terms_in_use(pack.contents, self.merge_terms)
        for version in pack.versions if self.read_only and not self.is_trainable else ():
            if version.training and version.training.read_only_terms is not None:
                start, stop = version.terms
                unfit = slice(start + version.training.read_only_terms, stop)
                terms[unfit] = [replace(term, removed=True) for term in terms[unfit]]
        if not self.phrases:
            return [replace(term, removed=True) if is_phrase(term) else term for term in terms]
        return terms


def is_phrase(term: Term) -> bool:
    """Return whether splitting a text into words, or Chinese into characters, may cut `term`."""
    is_word = _WORD.fullmatch(term.text) and not any(map(starts_unspaced, term.text))
    return len(term.text) > 1 and not (is_word or term.is_added_token)


class LoadedPack:
    """A pack on a model. Its tensors have one entry per id, computed once so switching is quick.

    Attributes:
        ids: The token ids that it owns.
        keys: What its terms match, to find those that another pack has too.
        trainable_parts: A module for each of its parts if it is trainable, and otherwise none.
        is_written: Whether the model may generate the id, or the base token whose alias it is.
        is_built: Whether the id is from a causal build, so that the pointer corrects it.
        pointer: That of its latest causal build, if it has one.
        restraints: How many nats sampling takes off the id's logit.
    """

    def __init__(
        self,
        pack: Pack,
        term_index: TermIndex,
        options: LoadOptions,
        trainable_parts: Sequence[TrainablePack],
    ) -> None:
        self.pack = pack
        self.term_index = term_index
        self.options = options
        self.trainable_parts = trainable_parts
        self.ids = term_index.ids
        self.keys = frozenset(term_index.ids_by_key)
        in_use = [token_id in term_index.in_use for token_id in self.ids]
        self.is_written = torch.tensor(in_use, dtype=torch.bool)
        self.is_written &= not options.read_only
        self.is_written[[token_id - self.ids.start for token_id in term_index.aliases]] = True

        self.is_built = torch.zeros(len(self.ids), dtype=torch.bool)
        self.restraints = torch.zeros(len(self.ids))
        self.pointer: Pointer | None = None
        parts = iter(pack.parts)
        forms = [form for term in pack.all_terms for form in term.forms]
        tokens_saved = torch.tensor([len(form) - 1 for form in forms])
        for version in () if options.exact else pack.versions:
            part = next(parts) if version.table else None
            measure = version.training.held_out if version.training else None
            span = slice(*version.ids)
            is_used = options.merge_terms or any(in_use[span])
            if part and isinstance(measure, CausalMeasure) and is_used:
                self.pointer = part.pointer
                self.is_built[span] = True
                if options.restrain:
                    self.restraints[span] = tokens_saved[span] * max(0.0, measure.lead)

    def snapshot(self) -> Pack:
        """Return the pack with its weights as they are now."""
        if not self.trainable_parts:
            return self.pack
        return self.pack.with_weights([part.weights for part in self.trainable_parts])


@dataclass(eq=False)
class LogitMask:
    """Says which side ids get logits.

    Attributes:
        mask: (slots,), or (rows, slots) where the rows of a batch differ.
        spans: Slices of slots, in order, that cover all that the mask allows. A step computes only
            these, so that other packs cost it nothing.
        rows_by_start: Where the rows differ, those that need each span, by its first slot.
    """

    mask: Tensor
    spans: tuple[slice, ...]
    rows_by_start: Mapping[int, list[int]] | None = None

    @classmethod
    def by_row(cls, rows: Sequence["LogitMask"]) -> "LogitMask":
        """Stack one mask for each row of a batch. Those from before a load may be shorter."""
        spans = {span.start: span for row in rows for span in row.spans}
        masks = pad_sequence([row.mask.to(rows[0].mask.device) for row in rows], batch_first=True)
        users = {
            start: [index for index, row in enumerate(rows) if span in row.spans]
            for start, span in spans.items()
        }
        return cls(masks, tuple(spans[start] for start in sorted(spans)), users)

    def mask_for(self, logits: Tensor) -> Tensor:
        """Return the mask in a shape that broadcasts over (batch, length, slots)."""
        mask = self.mask.to(logits.device)
        if not torch.compiler.is_compiling():
            self.mask = mask  # If the model has moved, the mask is copied only once.
        if mask.ndim == 1:
            return mask
        beams = len(logits) // len(mask)  # A row's beams follow it in the batch.
        return mask.repeat_interleave(beams, dim=0)[:, None]


class Selection:
    """Packs that are in use together. A term that several have belongs to the first.

    Args:
        packs: The packs by name, in order of precedence.
        side_ids: All the ids that the router has rows for.
        device: Where the router is.

    Attributes:
        graphs: The CUDA graphs of its pointer.
    """

    def __init__(
        self, packs: Mapping[str, LoadedPack], side_ids: range, device: torch.device
    ) -> None:
        self.packs = packs
        self.graphs = GraphCache()
        self._side_start = side_ids.start
        self._term_tables: dict[torch.device, TermTable] = {}
        stack = list(packs.values())
        self.term_indexes = tuple(loaded.term_index for loaded in stack)

        mask = torch.zeros(len(side_ids), dtype=torch.bool)
        spans = []
        for position, loaded in enumerate(stack):
            slots = slice(loaded.ids.start - side_ids.start, loaded.ids.stop - side_ids.start)
            mask[slots] = loaded.is_written
            for earlier in stack[:position]:
                shared = [loaded.term_index.ids_by_key[key] for key in earlier.keys & loaded.keys]
                mask[torch.tensor(shared, dtype=torch.long) - side_ids.start] = False
            if loaded.term_index.in_use and not loaded.options.read_only:
                spans.append(slots)
        self._is_offered = mask
        spans.sort(key=lambda span: span.start)
        self.logit_mask = LogitMask(mask.to(device), tuple(spans))

    @property
    def drafts(self) -> bool:
        """Whether any of these packs drafts in `generate`."""
        return any(loaded.options.drafting for loaded in self.packs.values())

    @property
    def id_stop(self) -> int:
        """One more than the highest id of these packs, or of the base."""
        return max([self._side_start, *(pack.ids.stop for pack in self.packs.values() if pack.ids)])

    @property
    def pointer(self) -> Pointer | None:
        """The pointer that serves all these packs. As in a merged pack, it is the last one."""
        pointers = [loaded.pointer for loaded in self.packs.values() if loaded.pointer]
        return pointers[-1] if pointers else None

    def spellings(self) -> tuple[dict[int, list[int]], list[int]]:
        """Return the base ids of each id of several pieces, and the built ids that are written."""
        forms, written = {}, []
        for loaded in self.packs.values():
            start = loaded.ids.start - self._side_start
            is_offered = self._is_offered[start : start + len(loaded.ids)]
            is_written = (loaded.is_built & is_offered).tolist()
            for token_id, (term, form) in loaded.term_index.entries.items():
                if not (term.control or has_unknown(form)) and len(form) > 1:
                    forms[token_id] = list(map(int, form))
                    written += [token_id] if is_written[token_id - loaded.ids.start] else []
        return forms, written

    def term_table(self, device: torch.device) -> TermTable:
        """Return the pointer's table of these packs' terms. It is made on first use."""
        if device not in self._term_tables:
            indexes = self.term_indexes
            terms = {i: term for index in indexes for i, (term, _) in index.entries.items()}
            edges = word_edges(indexes[0].base_encoder)
            self._term_tables[device] = TermTable(*self.spellings(), device, terms, edges)
        return self._term_tables[device]

    def restraints(self) -> Tensor | None:
        """Return the nats that sampling takes off each id up to these packs' last, if any."""
        restraints = torch.zeros(self.id_stop)
        for loaded in self.packs.values():
            restraints[loaded.ids.start : loaded.ids.stop] = loaded.restraints
        return restraints if restraints.any() else None
