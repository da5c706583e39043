"""The pack itself."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate
from pathlib import Path
from typing import Any, Unpack

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.config import BuildConfig, Table
from sidevocab.data.corpus import sample_documents
from sidevocab.data.term_lists import clean_terms
from sidevocab.errors import PackError, TermError, WrongBaseError
from sidevocab.files import write_folder
from sidevocab.host.view import ModelView
from sidevocab.initializers.mixture import Initializer, parse
from sidevocab.initializers.sources import Sources
from sidevocab.layers.pieces import Pieces
from sidevocab.layers.rows import Rows
from sidevocab.layers.weights import SideWeights
from sidevocab.pack import card, history, hub, io, untrained
from sidevocab.pack.account import AccountEntry, spell_listed, warn_of_surprises
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.manifest import CARD, MANIFEST, Manifest, Version
from sidevocab.pack.part import Part
from sidevocab.terms import Term
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.tokenizer import PackTokenizer

Source = str | os.PathLike[str]


@dataclass(frozen=True, eq=False, repr=False)
class Pack:
    """A domain's terms, and the side weights that teach them to one base model.

    A pack never changes: `add_terms`, `remove_terms` and the like return a new one.

    >>> pack = Pack.from_terms(model, tokenizer, ["apixaban"])
    >>> pack.save_pretrained("packs/drugs")
    >>> [term.text for term in Pack.from_pretrained("packs/drugs").terms]
    ['apixaban']
    """

    manifest: Manifest
    parts: tuple[Part, ...]
    account: tuple[AccountEntry, ...] = ()
    """What became of each term that was listed in the call that made this pack. It isn't saved."""

    @classmethod
    def from_terms(
        cls,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        terms: Any,
        *,
        initializer: Initializer = "auto",
        table: Table = "full",
        documents: Iterable[Any] | None = None,
        decomposition: Source | None = None,
    ) -> "Pack":
        """An untrained pack, which stays quiet. `documents` serve the "context" initialiser."""
        BuildConfig(table=table)
        mixture = parse(initializer, decomposition)
        sources = _sources(model, tokenizer, documents, decomposition)
        spelled, account = spell_listed(terms, sources.base_encoder)
        warn_of_surprises(account)
        weights, used = untrained.initial_weights(spelled, mixture, sources, table)
        manifest = Manifest(
            base=BaseFingerprint.of(sources.view),
            anchored=sources.view.writes_in_order,
            versions=(history.addition([], spelled, initializer=used, table=table),),
        )
        return cls(manifest, (untrained.untrained_part(spelled, weights, table, sources),), account)

    @classmethod
    def from_pretrained(cls, source: Source, **options: Unpack[hub.HubOptions]) -> "Pack":
        """Read and check a pack from a folder or a Hub id. No code from it is run."""
        return cls(*io.from_folder(hub.locate(source, **options)))

    @classmethod
    def merge(cls, packs: Iterable["Pack"]) -> "Pack":
        """One pack that does what `packs` do when they are stacked in this order."""
        packs = list(packs)
        if not packs or not all(isinstance(pack, Pack) for pack in packs):
            raise PackError("Pass merge a list of packs, as Pack.from_pretrained gives them.")
        return cls(*reduce(history.merged, (pack.contents for pack in packs)))

    @cached_property
    def all_terms(self) -> tuple[Term, ...]:
        """In the order of their ids, with those that were removed."""
        return tuple(self.contents.terms)

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """The terms in use. One that two merged packs shared comes once."""
        first: dict[object, Term] = {}
        for term in self.all_terms:
            if not term.removed:
                first.setdefault((term.control, term.forms), term)
        return tuple(first.values())

    @property
    def versions(self) -> tuple[Version, ...]:
        """Every change, from version 1 on."""
        return self.manifest.versions

    @property
    def trained(self) -> bool:
        """Whether all of its terms are."""
        return not card.untrained_count(self.manifest, self.all_terms)

    @cached_property
    def trained_terms(self) -> frozenset[Term]:
        return frozenset(self.all_terms[index] for index in self.manifest.trained_terms)

    @cached_property
    def digest(self) -> str:
        """Tells this pack from any other, and from its own other versions."""
        return hashlib.sha256(self.files()[MANIFEST]).hexdigest()

    @property
    def interrupted(self) -> bool:
        return self.manifest.training is not None and not self.manifest.training.completed

    def add_terms(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        terms: Any,
        *,
        initializer: Initializer = "auto",
        documents: Iterable[Any] | None = None,
        decomposition: Source | None = None,
        allow_other_weights: bool = False,
    ) -> "Pack":
        """With more terms, which the pack's adapter serves untrained. Old rows and ids stay.

        To train new terms on text, use `sidevocab.build(..., extend=pack)`.
        """
        mixture = parse(initializer, decomposition)
        sources = _sources(model, tokenizer, documents, decomposition)
        self.manifest.base.check(sources.view, allow_other_weights=allow_other_weights)
        spelled, account = spell_listed(terms, sources.base_encoder, self.terms)
        warn_of_surprises(account)
        last = self.parts[-1]
        weights, used = untrained.initial_weights(spelled, mixture, sources, last.table)
        if last.table == "clusters":
            untrained.join_clusters(spelled, weights, last, self.manifest.base, sources)
        new = untrained.untrained_part(spelled, weights, last.table, sources, self.all_terms)
        return Pack(*history.extended(self.contents, new, used), account)

    def remove_terms(self, terms: Any) -> "Pack":
        """Without these terms. Their ids are still read, but never again encoded or generated."""
        texts = {term.text for term in clean_terms(terms)}
        live = [term for term in self.all_terms if not term.removed]
        if missing := texts - {term.text for term in live}:
            raise TermError(f"The pack has no term {min(missing)!r}. Spell it as pack.terms does.")
        rest = Pack(*history.without(self.contents, [t for t in live if t.text in texts]))
        if not (texts and rest.terms):
            raise TermError("Name at least one term to remove, and leave at least one.")
        return rest

    def erase_removed(self) -> "Pack":
        """Without the text and rows that removed terms leave behind for `rollback`."""
        return Pack(self.manifest, tuple(part.with_removed_erased() for part in self.parts))

    def rollback(self, version: int) -> "Pack":
        """The pack exactly as it was at `version`, counting from 1."""
        return Pack(*history.rolled_back(self.contents, version))

    def save_pretrained(self, folder: Source, *, overwrite: bool = False) -> None:
        """Write the pack as `folder`, all at once. Only another pack is ever overwritten."""
        write_folder(Path(folder).expanduser(), self.files(), io.PACK_FOLDER, overwrite=overwrite)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool = True,
        overwrite: bool = False,
        token: str | bool | None = None,
        commit_message: str = "Upload a sidevocab pack",
    ) -> str:
        """Upload the pack's four files, with removed terms erased, and return the revision."""
        return hub.push(
            self.erase_removed().files(),
            repo_id,
            private=private is not False,
            overwrite=overwrite,
            token=token,
            commit_message=commit_message,
        )

    def files(self) -> dict[str, bytes]:
        """What `save_pretrained` writes, by file name."""
        files = io.to_files(self.manifest, self.parts)
        return files | {CARD: card.model_card(self.manifest, self.all_terms, self.terms).encode()}

    def tokenizer(self, base_tokenizer: PreTrainedTokenizerBase) -> PackTokenizer:
        """The tokenizer that the pack gives when it is loaded alone, with no model needed."""
        base_tokenizer = getattr(base_tokenizer, "base_tokenizer", base_tokenizer)
        self.manifest.base.check_tokenizer(base_tokenizer)
        tokenizer = PackTokenizer.over(base_tokenizer, self.manifest.base.vocabulary_size)
        tokenizer.backend_tokenizer.base_encoder.check_spelled(self.all_terms)
        tokenizer.backend_tokenizer.use_only(self.all_terms)
        return tokenizer

    def slots(self, term: Term) -> range:
        """The ids of one of `terms`, counted from the pack's first."""
        stop = self._stops[term]
        return range(stop - len(term.forms), stop)

    def unpack(self, view: ModelView) -> list[tuple[SideWeights, Pieces]]:
        """For each part, a copy of its weights, and its pieces as `view` embeds them."""
        base, anchored = self.manifest.base, self.manifest.anchored
        if view.head and view.head_width != (base.head_width or base.embedding_width):
            raise WrongBaseError(
                "This pack was made on the base without its output head, and doesn't fit that "
                "head. Make it again on this model."
            )
        copies = ((part.weights(base), part.terms) for part in self.parts)
        return [(each, each.pieces(terms, view.embed, anchored=anchored)) for each, terms in copies]

    def rows(self, view: ModelView) -> Rows:
        """As it is run: a row for each of its ids."""
        return Rows.join([weights.fold(pieces) for weights, pieces in self.unpack(view)])

    def with_weights(self, weights: Sequence[SideWeights]) -> "Pack":
        """This pack after the user's own training, or itself if that changed nothing."""
        parts = [
            Part.of(part.terms, part.table, each.state_dict()) if part.differs_from(each) else part
            for part, each in zip(self.parts, weights, strict=True)
        ]
        if parts == list(self.parts):
            return self
        if not all(torch.isfinite(p).all() for each in weights for p in each.parameters()):
            raise PackError("Training has made the pack's weights NaN. Lower the learning rate.")
        return replace(self, **history.tuned(self.contents, parts)._asdict())

    @property
    def contents(self) -> history.Contents:
        return history.Contents(self.manifest, self.parts)

    @cached_property
    def _stops(self) -> dict[Term, int]:
        stops = accumulate(len(term.forms) for term in self.all_terms)
        return dict(reversed(list(zip(self.all_terms, stops, strict=True))))

    def __str__(self) -> str:
        count = card.untrained_count(self.manifest, self.all_terms)
        state = "untrained" if count >= len(self.terms) else f"{count:,} of them untrained"
        label = self.manifest.base.label
        return f"Pack of {len(self.terms):,} terms for {label}, {state if count else 'trained'}"

    def __repr__(self) -> str:
        return f"<{self}>"


def _sources(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: Iterable[Any] | None,
    decomposition: Source | None,
) -> Sources:
    view = ModelView(model, tokenizer)
    sample = [] if documents is None else sample_documents(documents)
    return Sources(view, BaseEncoder(view.tokenizer), sample, decomposition)
