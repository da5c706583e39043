"""How a pack is loaded, and which of the loaded packs are in use together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Self

import regex
import torch
from pydantic import model_validator

from sidevocab.config import Record
from sidevocab.errors import SideVocabError
from sidevocab.model.pointer import GraphCache, Pointer
from sidevocab.model.pointer_features import TermTable
from sidevocab.model.request import LogitMask, Request, open_requests
from sidevocab.model.router import Router
from sidevocab.model.weights import TrainablePack
from sidevocab.pack import Pack
from sidevocab.pack import merged_terms as merging
from sidevocab.pack.manifest import CausalMeasure
from sidevocab.terms import Term, has_unknown, starts_unspaced
from sidevocab.tokenization.base_encoder import word_edges
from sidevocab.tokenization.term_index import TermIndex

_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")


class LoadOptions(Record):
    """The options of `SideVocab.load` that a checkpoint remembers."""

    exact: bool = False
    merge_terms: bool = True  # Checkpoints from before this option merged every term.
    read_only: bool = False
    drafting: bool = True
    phrases: bool = True
    is_trainable: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_restrain(cls, fields: object) -> object:
        """Ignore an option that checkpoints of 0.1.0 and 0.2.0 have, and that no longer exists."""
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if name != "restrain"}
        return fields

    @classmethod
    def of(
        cls,
        pack: Pack,
        exact: bool | None,
        merge_terms: bool | None,
        read_only: bool | None,
        **others: bool,
    ) -> Self:
        """Return the options for `pack`. Those that are None follow how it was built.

        Raises:
            SideVocabError: The options contradict each other, or the way that the pack was built.
        """
        is_trainable = others["is_trainable"]
        needs_terms = merge_terms or read_only or is_trainable
        if pack.exact and (exact is False or needs_terms):
            raise SideVocabError(merging.NO_TERMS)
        if exact and needs_terms:
            raise SideVocabError(
                "An exact pack adds no ids to read or train. Leave out exact, or the other option."
            )
        if exact or pack.exact:
            return cls(exact=True, merge_terms=False, **others)
        optional = merging.optional_terms(pack)
        if needs_terms and merge_terms is False and optional:
            raise SideVocabError(
                "read_only and is_trainable need the pack's terms merged. Leave out "
                "merge_terms=False, or the other option."
            )
        merge_terms = bool(needs_terms) or merging.resolve(pack, merge_terms)
        if not merge_terms and len(optional) == sum(not term.removed for term in pack.all_terms):
            return cls(exact=True, merge_terms=False, **others)
        if pack.read_only and read_only is False and not is_trainable:
            raise SideVocabError(
                "This pack was built read-only, so it hasn't learned to generate its terms. Leave "
                "out read_only=False, or build it again without --read-only."
            )
        read_only = pack.read_only if read_only is None else read_only
        return cls(merge_terms=merge_terms, read_only=read_only, **others)

    def terms_of(self, pack: Pack) -> list[Term]:
        """Return all of a pack's terms, with those that don't fit this use marked as removed."""
        terms = () if self.exact else pack.all_terms
        unused = set() if self.merge_terms else merging.optional_terms(pack)
        for version in pack.versions if self.read_only and not self.is_trainable else ():
            if version.training and version.training.read_only_terms is not None:
                unused.update(range(*version.terms)[version.training.read_only_terms :])
        if not self.phrases:
            unused.update(index for index, term in enumerate(terms) if is_phrase(term))
        return [replace(t, removed=True) if i in unused else t for i, t in enumerate(terms)]


def is_phrase(term: Term) -> bool:
    """Return whether splitting a text into words, or Chinese into characters, may cut `term`."""
    is_word = _WORD.fullmatch(term.text) and not any(map(starts_unspaced, term.text))
    return len(term.text) > 1 and not (is_word or term.is_added_token)


class LoadedPack:
    """A pack on a model. Its tensors have an entry for each id, and are ready for quick switching.

    Attributes:
        ids: The token ids that it owns.
        keys: What its terms match, to find those that another pack has too.
        trainable_parts: A module for each of its parts if it is trainable, and otherwise none.
        is_generated: (ids,) Whether the model may generate the id, or the token whose alias it is.
        is_built: (ids,) Whether the id is from a causal build, and so uses the copy mechanism.
        pointer: The copy mechanism of its latest causal build, if it has one.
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
        self.is_generated = torch.tensor(in_use, dtype=torch.bool)
        self.is_generated &= not options.read_only
        self.is_generated[[token_id - self.ids.start for token_id in term_index.aliases]] = True

        self.is_built = torch.zeros(len(self.ids), dtype=torch.bool)
        self.pointer: Pointer | None = None
        parts = iter(pack.parts)
        for version in () if options.exact else pack.versions:
            part = next(parts) if version.table else None
            measure = version.training.held_out if version.training else None
            span = slice(*version.ids)
            is_used = options.merge_terms or any(in_use[span])
            if part and isinstance(measure, CausalMeasure) and is_used:
                self.pointer = part.pointer
                self.is_built[span] = True

    def snapshot(self) -> Pack:
        """Return the pack with its weights as they are now."""
        if not self.trainable_parts:
            return self.pack
        return self.pack.with_weights([part.weights for part in self.trainable_parts])


class Selection:
    """Packs that are in use together. A term that several have belongs to the first.

    Args:
        packs: The packs by name, in order of precedence.
        side_ids: All the ids that the router has room for.
        device: Where the router is.

    Attributes:
        logit_mask: The side ids that may be generated.
        graphs: The CUDA graphs of the copy mechanism.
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
            mask[slots] = loaded.is_generated
            for earlier in stack[:position]:
                shared = [loaded.term_index.ids_by_key[key] for key in earlier.keys & loaded.keys]
                mask[torch.tensor(shared, dtype=torch.long) - side_ids.start] = False
            if loaded.term_index.in_use and not loaded.options.read_only:
                spans.append(slots)
        self._mask_on_cpu = mask
        spans.sort(key=lambda span: span.start)
        self.logit_mask = LogitMask(mask.to(device), tuple(spans))

    @property
    def drafts(self) -> bool:
        """Whether any of these packs turns on speculative decoding in `generate`."""
        return any(loaded.options.drafting for loaded in self.packs.values())

    @property
    def id_stop(self) -> int:
        """One more than the highest id of these packs, or of the base."""
        return max([self._side_start, *(pack.ids.stop for pack in self.packs.values() if pack.ids)])

    @property
    def pointer(self) -> Pointer | None:
        """The copy mechanism for all these packs. As in a merged pack, it is the last one's."""
        pointers = [loaded.pointer for loaded in self.packs.values() if loaded.pointer]
        return pointers[-1] if pointers else None

    def spellings(self) -> tuple[dict[int, list[int]], list[int]]:
        """Return the subwords of each merged id, and those built ids that may be generated."""
        forms, generated = {}, []
        for loaded in self.packs.values():
            start = loaded.ids.start - self._side_start
            allowed = (loaded.is_built & self._mask_on_cpu[start:][: len(loaded.ids)]).tolist()
            for token_id, (term, form) in loaded.term_index.entries.items():
                if not (term.control or has_unknown(form)) and len(form) > 1:
                    forms[token_id] = list(map(int, form))
                    if allowed[token_id - loaded.ids.start]:
                        generated.append(token_id)
        return forms, generated

    def term_table(self, device: torch.device) -> TermTable:
        """Return the copy mechanism's table of these packs' terms. It is made on first use."""
        if device not in self._term_tables:
            indexes = self.term_indexes
            terms = {i: term for index in indexes for i, (term, _) in index.entries.items()}
            edges = word_edges(indexes[0].base_encoder)
            self._term_tables[device] = TermTable(*self.spellings(), device, terms, edges)
        return self._term_tables[device]


_Switch = Request[Selection]


class Switches:
    """The active packs: the selection that `use` made, and one for each open `using` block.

    A caller inside a block follows that block. Any other follows the latest switch that is still in
    force, so that a block also covers a thread that it starts, as a streamer needs. The caller of a
    method that changes this holds the registry's lock.

    Args:
        router: The router, whose mask is kept at that of the latest switch.
    """

    def __init__(self, router: Router) -> None:
        self._router = router
        self._outside = Request(router, [Selection({}, router.side_ids, router.device)])
        self._switches: tuple[_Switch, ...] = (self._outside,)  # The latest is last.

    def __getstate__(self) -> dict[str, object]:
        """Leave out the blocks, which would never end in a copy."""
        outside = Request(self._router, self._switches[-1].rows)
        return {"_router": self._router, "_outside": outside, "_switches": (outside,)}

    @property
    def active(self) -> Selection:
        """The packs that are active for the caller."""
        return (self._own_block() or self._switches[-1]).rows[0]

    def active_term_indexes(self) -> tuple[TermIndex, ...]:
        """Return the terms that the tokenizer is to merge for the caller."""
        return self.active.term_indexes

    def use(self, selection: Selection) -> None:
        """Switch to `selection`. Inside a `using` block, that lasts until the block ends."""
        switch = self._own_block() or self._outside
        switch.set_rows([selection])
        self._set([*self._others(switch), switch])

    def begin(self, selection: Selection) -> _Switch:
        """Switch to `selection` until `end`. The caller opens the request that is returned."""
        block = Request(self._router, [selection])
        self._set([*self._switches, block])
        return block

    def end(self, block: _Switch) -> None:
        """Undo the switch that `begin` made."""
        block.has_ended = True
        self._set(self._others(block))

    def select_again(self, select: Callable[[Sequence[str]], Selection]) -> None:
        """Rebuild each selection from its packs' names, after a load or an unload."""
        for switch in self._switches:
            switch.set_rows([select(list(switch.rows[0].packs))])
        self._set(self._switches)

    def _own_block(self) -> _Switch | None:
        requests = open_requests.of_caller(id(self._router))
        return next((request for request in requests if request in self._switches), None)

    def _others(self, switch: _Switch) -> list[_Switch]:
        return [other for other in self._switches if other is not switch]

    def _set(self, switches: Sequence[_Switch]) -> None:
        self._switches = tuple(switches)
        self._router.logit_mask = switches[-1].logit_mask
