"""The pack itself."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Unpack

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.config import BuildConfig, Table
from sidevocab.errors import PackError, TermError, WrongBaseError
from sidevocab.files import FileStamp, user_path, write_folder
from sidevocab.model.adapter import Pieces
from sidevocab.model.architectures import tokenizer_of
from sidevocab.model.head import Rows
from sidevocab.model.view import ModelView
from sidevocab.model.weights import SideWeights
from sidevocab.pack import card, card_edits, erasing, glossary, history, hub, io, merging, untrained
from sidevocab.pack.account import (
    AccountEntry,
    Outcome,
    check_any_added,
    spell_listed,
    warn_of_surprises,
)
from sidevocab.pack.card_edits import EditedCard
from sidevocab.pack.drafter import StoredDrafter
from sidevocab.pack.initializers.mixture import Initializer, parse
from sidevocab.pack.manifest import CARD, Manifest, Version
from sidevocab.pack.part import Part
from sidevocab.readers.documents import Documents
from sidevocab.readers.term_lists import Terms, clean_terms
from sidevocab.terms import Term, keys_of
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

    Attributes:
        manifest: Its base's fingerprint, its versions and what was measured.
        parts: Its terms and stored weights, in runs that share their networks.
        drafter: The stored weights that draft text for `generate`, if it has any.
        edited_card: The model card that it was read with, if somebody had edited that.
        account: What became of each term that was listed in the call that made this pack. It
            isn't saved.
        state_files: The training state of the finished build that made it. Saving deletes them.
    """

    manifest: Manifest
    parts: tuple[Part, ...]
    drafter: StoredDrafter | None = None
    edited_card: EditedCard | None = None
    account: tuple[AccountEntry, ...] = ()
    state_files: tuple[FileStamp, ...] = ()

    @classmethod
    def from_terms(
        cls,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        terms: Terms,
        *,
        initializer: Initializer = "auto",
        table: Table = "full",
        documents: Documents | None = None,
        decomposition: Source | None = None,
    ) -> "Pack":
        """Make an untrained pack. The model reads its terms, but hardly ever predicts them.

        Args:
            model: The base model, which isn't changed.
            tokenizer: Its tokenizer, which isn't changed.
            terms: The terms, as strings, `Term`s, `AddedToken`s or records, or the `Path` of a
                term list. A token that the base has keeps its id, and gets rows that can train.
            initializer: Where their embeddings start: "auto", a name such as "pieces", a mixture
                such as "definition=0.7,context=0.3", a function of a `Term` and `Sources` that
                returns a row or None, or a mapping from names and functions to weights.
            table: What each term has for itself, as in `BuildConfig`.
            documents: Text in which the terms occur, for the "context" initialiser.
            decomposition: A file of Han characters' parts, for the "components" initialiser.

        Returns:
            The pack. Its `account` says which terms were left out, and why.

        Raises:
            TermError: If the list is malformed, or no term in it needs a new token.
            UnsupportedModelError: If the model or the tokenizer can't be served.
            SideVocabError: If an option is wrong, or the initialiser gives no term a row.
        """
        BuildConfig(table=table)  # Raises if there is no such table.
        decomposition = decomposition and user_path(decomposition)
        mixture = parse(initializer, decomposition)
        sources = untrained.gather_sources(model, tokenizer, documents, decomposition)
        spelled, account = untrained.spell(terms, sources)
        return cls(*untrained.new_contents(spelled, mixture, sources, table), account)

    @classmethod
    def from_glossary(
        cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, terms: Terms
    ) -> "Pack":
        """Make a pack that teaches meanings at once, with no training.

        Each term gets a side id for each token of its meaning, so the model reads what it would if
        that were pasted in. `sidevocab.build` does as well with about half of the ids.

        Args:
            model: The base model, which isn't changed.
            tokenizer: Its tokenizer, which isn't changed.
            terms: The terms, as for `from_terms`. Those with no definition or full form are left
                out.

        Returns:
            The pack. Its `account` says which terms were left out, and why.

        Raises:
            TermError: If the list is malformed, or no term in it has a meaning.
            UnsupportedModelError: If the model or the tokenizer can't be served.
        """
        view, listed = ModelView(model, tokenizer), clean_terms(terms)
        spelled, account = glossary.spell_meanings(filter(glossary.has_meaning, listed), view)
        if not account:
            raise TermError("No term has a definition or a full form. Use Pack.from_terms.")
        check_any_added(spelled, account)
        left_out = (term.text for term in listed if not glossary.has_meaning(term))
        account += tuple(AccountEntry(text, Outcome.NO_MEANING) for text in left_out)
        warn_of_surprises(account)
        return cls(*glossary.with_untrained(None, spelled, view), account)

    @classmethod
    def from_pretrained(cls, source: Source, **options: Unpack[hub.HubOptions]) -> "Pack":
        """Read and check a saved pack. No code from it is run, and no model is loaded.

        Args:
            source: Its folder, or its Hub id as owner/name.
            **options: For a Hub id: `revision`, `token`, `cache_dir`, `local_files_only` and
                `force_download`, as in huggingface_hub.

        Returns:
            The pack.

        Raises:
            PackError: If it is missing, damaged, over a limit or in a newer format.
        """
        folder = hub.locate(source, **options)
        return cls(*io.from_folder(folder))._with_card_from(folder)

    @classmethod
    def merge(cls, packs: Iterable["Pack"]) -> "Pack":
        """Join packs into one, which does what they do when they are stacked.

        Args:
            packs: Packs for one base, in the order of the stack. The first keeps its ids.

        Returns:
            A pack with the terms and the versions of them all.

        Raises:
            WrongBaseError: If they were built for different bases.
            PackError: If there are none, they were made under different kinds of head, only some
                are read-only or merge their terms by default, or the result would be over a limit.
        """
        packs = list(packs)
        if not packs or not all(isinstance(pack, Pack) for pack in packs):
            raise PackError("Pass merge a list of packs, as Pack.from_pretrained gives them.")
        if len({pack.read_only for pack in packs if not pack.exact}) > 1:
            raise PackError(
                "Only some of these packs are read-only, and one pack is used in one way. "
                "Stack them instead."
            )
        if any(p.merge_terms for p in packs) and any(
            merging.could_merge(p.contents) for p in packs
        ):
            raise PackError(
                "Only some of these packs were built with --merge-terms, and one pack is used in "
                "one way. Stack them instead."
            )
        contents = reduce(history.merged, (pack.contents for pack in packs))
        return cls(*contents, state_files=sum((pack.state_files for pack in packs), ()))

    @cached_property
    def all_terms(self) -> tuple[Term, ...]:
        """Every term in the order of its ids, with those that were removed."""
        return tuple(self.contents.terms)

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """The terms in use. One that two merged packs shared comes once."""
        first: dict[object, Term] = {}
        for term in self.all_terms:
            if not term.removed:
                first.setdefault(term.text if term.meaning else keys_of(term), term)
        return tuple(first.values())

    @property
    def versions(self) -> tuple[Version, ...]:
        """Every change, in order. Version 1 is `versions[0]`."""
        return self.manifest.versions

    @property
    def trained(self) -> bool:
        """Whether every term in use was trained, by `sidevocab.build` or by your own code."""
        return not card.untrained_count(self.manifest, self.all_terms)

    @cached_property
    def trained_terms(self) -> frozenset[Term]:
        """Those of `all_terms` that were trained."""
        return frozenset(self.all_terms[index] for index in self.manifest.trained_terms)

    @cached_property
    def digest(self) -> str:
        """A SHA-256 in hex, which tells this pack from any other and from its other versions."""
        return io.digest(self.contents)

    @property
    def interrupted(self) -> bool:
        """Whether its latest build was stopped before training ended."""
        records = self.manifest.training, self.manifest.meanings, self.manifest.drafting
        return any(record and not record.completed for record in records)

    @property
    def exact(self) -> bool:
        """Whether it has a drafter and no terms, so that it loads with `exact=True`."""
        return not self.parts

    @property
    def merge_terms(self) -> bool:
        """Whether any of it was built with `merge_terms` or `read_only`, so that it loads so."""
        return merging.was_built_to_merge(self.manifest)

    @property
    def read_only(self) -> bool:
        """Whether any of it was built for read-only use, so that it loads that way."""
        return any(v.training.settings.read_only for v in self.versions if v.training)

    def add_terms(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        terms: Terms,
        *,
        initializer: Initializer = "auto",
        documents: Documents | None = None,
        decomposition: Source | None = None,
        allow_other_weights: bool = False,
    ) -> "Pack":
        """Add untrained terms, which the pack's adapter serves. Old rows and ids stay the same.

        If the pack teaches meanings, a term that has one is added as in `from_glossary`.
        To train new terms, use `sidevocab.build(..., extend=pack)`.

        Args:
            model: The pack's base model.
            tokenizer: Its tokenizer.
            terms: The terms to add, as for `from_terms`.
            initializer: Where their embeddings start, as for `from_terms`.
            documents: Text in which the terms occur, for the "context" initialiser.
            decomposition: A file of Han characters' parts, for the "components" initialiser.
            allow_other_weights: Accept a fine-tune of the base as `model`.

        Returns:
            A pack with one more version, or two if both new tokens and the base's were listed.
            Its `account` says which terms were left out, and why.

        Raises:
            WrongBaseError: If the pack was built for another model.
            TermError: If the list is malformed, or no term in it needs a new token.
            PackError: If the pack would have too many terms or versions.
            SideVocabError: If the initialiser is unknown, or gives no term a row.
        """
        decomposition = decomposition and user_path(decomposition)
        mixture = parse(initializer, decomposition)
        sources = untrained.gather_sources(model, tokenizer, documents, decomposition)
        self.manifest.base.check(sources.view, allow_other_weights=allow_other_weights)
        listed, teaches = clean_terms(terms), any(part.teaches for part in self.parts)
        defined = [term for term in listed if teaches and glossary.has_meaning(term)]
        others = [term for term in listed if not (teaches and glossary.has_meaning(term))]
        meanings, account = glossary.spell_meanings(defined, sources.view, self.terms)
        arguments = sources.base_encoder, self.terms, sources.documents, sources.view.token_count
        spelled, entries = spell_listed(others, *arguments, may_add_none=True)
        account += entries
        check_any_added(meanings + spelled, account)
        warn_of_surprises(account)
        contents = self.contents
        if meanings:
            contents = glossary.with_untrained(contents, meanings, sources.view)
        if spelled:
            contents = untrained.extended_contents(contents, spelled, mixture, sources)
        return self._with(contents, account)

    def remove_terms(self, terms: Terms) -> "Pack":
        """Remove terms. Their ids are still read, but never again encoded or generated.

        Args:
            terms: The terms to remove, with their text as in `pack.terms`. Invisible characters
                and the form of accents matter only in an added token.

        Returns:
            A pack with one more version. It holds their text and rows until `erase_removed`.

        Raises:
            TermError: If a term isn't in the pack, or if none or all of its terms are named.
            PackError: If the pack would have too many versions.
        """
        texts = {term.text for term in clean_terms(terms)}
        return self._with(history.without_texts(self.contents, texts))

    def erase_removed(self) -> "Pack":
        """Erase the text and the rows that removed terms leave behind for `rollback`.

        A term whose similar words or full form hold that text loses them, and its seed row.

        Returns:
            A pack in which their ids stay reserved, but can no longer be decoded.
        """
        return self._with(erasing.erased(self.contents))

    def rollback(self, version: int) -> "Pack":
        """Go back to an earlier version.

        Args:
            version: Its number, counting from 1.

        Returns:
            The pack exactly as it was then.

        Raises:
            PackError: If there is no such version, or its terms were tuned or erased since.
        """
        return Pack(*history.rolled_back(self.contents, version))

    def save_pretrained(self, folder: Source, *, overwrite: bool = False) -> None:
        """Save the pack atomically, so that a failure leaves `folder` as it was.

        Edits to the model card are kept: those that the pack was read with, or else the folder's.

        Args:
            folder: A new or empty folder.
            overwrite: Replace a pack that is there. Anything else is never replaced.

        Raises:
            PackError: If the folder is taken or can't be written, or a file would be too large.
        """
        folder = user_path(folder)
        place = folder.resolve()
        brings_card = self.edited_card and self.edited_card.folder != place
        files = (self if brings_card else self._with_card_from(folder)).files()
        states = frozenset(path.name for path, _ in self.state_files if path.parent == place)
        write_folder(folder, files, io.pack_folder(states), overwrite=overwrite)
        self._delete_state_files()

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool = True,
        overwrite: bool = False,
        token: str | bool | None = None,
        commit_message: str = "Upload a sidevocab pack",
    ) -> str:
        """Upload the pack to the Hugging Face Hub in one commit, with removed terms erased.

        Edits to the model card are kept: those that the pack was read with, or else the Hub's.

        Args:
            repo_id: The repository, as owner/name. It is created if it doesn't exist.
            private: Only False creates a public repository, or writes to one.
            overwrite: Replace a pack that is there, or add to a lone README. Nothing else is
                replaced.
            token: An access token that may write there. By default it is the saved one.
            commit_message: The message of the commit.

        Returns:
            The hash of the commit, which `from_pretrained` takes as its `revision`.

        Raises:
            PackError: If the repository is public or taken against these options, or the upload
                fails.
        """
        revision = hub.push(
            self.erase_removed().files(),
            repo_id,
            brings_card=self.edited_card is not None,
            has_removed=any(term.removed for term in self.all_terms),
            private=private is not False,
            overwrite=overwrite,
            token=token,
            commit_message=commit_message,
        )
        self._delete_state_files()
        return revision

    def files(self) -> dict[str, bytes]:
        """Serialise the pack in memory.

        Returns:
            The bytes that `save_pretrained` writes, by file name.

        Raises:
            PackError: If a file would be too large to open again.
        """
        text = card.model_card(self.manifest, self.all_terms, self.terms)
        if self.edited_card:
            text = card_edits.refreshed(self.edited_card.text, text)
        files = io.to_files(self.contents)
        return files | {CARD: text.encode(errors="surrogateescape")}

    def tokenizer(
        self, base_tokenizer: PreTrainedTokenizerBase, *, merge_terms: bool | None = None
    ) -> PackTokenizer:
        """Make the pack's tokenizer, without a model.

        Args:
            base_tokenizer: The tokenizer of the pack's base, which isn't changed.
            merge_terms: As in `SideVocab.load`.

        Returns:
            A tokenizer that gives the ids that the pack gets when it is loaded alone.

        Raises:
            WrongBaseError: If the pack was built for another tokenizer.
            PackError: If a term is spelled with an id that isn't one of its tokens.
            SideVocabError: If it has no terms to merge.
        """
        base_tokenizer = tokenizer_of(base_tokenizer)
        base_tokenizer = getattr(base_tokenizer, "base_tokenizer", base_tokenizer)
        self.manifest.base.check_tokenizer(base_tokenizer)
        tokenizer = PackTokenizer.over(base_tokenizer, self.manifest.base.vocabulary_size)
        tokenizer.backend_tokenizer.base_encoder.check_spelled(self.all_terms)
        used = self.as_loaded(merge_terms)
        tokenizer.backend_tokenizer.use_only(used.all_terms if used.terms else ())
        return tokenizer

    # What follows is for sidevocab's own modules.

    @property
    def contents(self) -> history.Contents:
        """What the pack saves, as the functions of `history` take them."""
        return history.Contents(self.manifest, self.parts, self.drafter, self.edited_card)

    def as_loaded(self, merge_terms: bool | None) -> "Pack":
        """Return the pack without the terms that stay in base tokens when it is loaded so."""
        contents = self.contents
        unmerged = (
            () if merging.resolve(contents, merge_terms) else merging.optional_terms(contents)
        )
        return self._with(history.without_indices(contents, unmerged)) if unmerged else self

    def slots(self, term: Term) -> range:
        """Return the ids of one of `terms`, one for each form, counted from the pack's first."""
        start = self._first_slots[term]
        return range(start, start + len(term.forms))

    def unpack(self, view: ModelView) -> list[tuple[SideWeights, Pieces]]:
        """Return, for each part, a copy of its weights and its pieces as `view` embeds them.

        Raises:
            WrongBaseError: If the model's head has another width than the pack's.
        """
        base, anchored = self.manifest.base, self.manifest.anchored
        if view.head and view.head_width != (base.head_width or base.embedding_width):
            raise WrongBaseError(
                "This pack was made on the base without its output head, and doesn't fit that "
                "head. Make it again on this model."
            )
        unpacked = []
        for part in self.parts:
            weights = part.weights(base)
            unpacked.append((weights, weights.pieces(part.terms, view.embed, anchored=anchored)))
        return unpacked

    def rows(self, view: ModelView) -> Rows:
        """Return the input row, output row and bias of every side id, ready for inference."""
        return Rows.join([weights.fold(pieces) for weights, pieces in self.unpack(view)])

    def with_weights(self, weights: Sequence[SideWeights]) -> "Pack":
        """Return the pack with tuned weights for each part, or itself if they haven't changed.

        Raises:
            PackError: If a weight isn't finite.
        """
        tuned = history.with_weights(self.contents, weights)
        return self if tuned is None else self._with(tuned, self.account)

    def _with(self, contents: history.Contents, account: tuple[AccountEntry, ...] = ()) -> "Pack":
        """Return a later version, which still holds the build that `state_files` are for."""
        return Pack(*contents, account, self.state_files)

    def _with_card_from(self, folder: Path) -> "Pack":
        text = io.read_card(folder)
        if not text:
            return self
        generated = card.model_card(self.manifest, self.all_terms, self.terms)
        is_edited = card_edits.is_edited(text, generated)
        return replace(self, edited_card=EditedCard(text, folder.resolve()) if is_edited else None)

    def _delete_state_files(self) -> None:
        for state_file in self.state_files:
            state_file.delete()

    @cached_property
    def _first_slots(self) -> dict[Term, int]:
        first_slots: dict[Term, int] = {}
        slot = 0
        for term in self.all_terms:
            first_slots.setdefault(term, slot)  # Of two equal terms, the first is in use.
            slot += len(term.forms)
        return first_slots

    def __str__(self) -> str:
        return card.headline(self.manifest, self.all_terms, self.terms)

    def __repr__(self) -> str:
        return f"<{self}>"
