"""The immutable `Pack`. Its public methods call the other modules of this package."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, reduce
from typing import Unpack

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.config import BuildConfig, Table
from sidevocab.errors import PackError, WrongBaseError
from sidevocab.files import FileStamp, user_path, write_folder
from sidevocab.model.adapter import SubwordViews
from sidevocab.model.architectures import tokenizer_of
from sidevocab.model.head import SideEmbeddings
from sidevocab.model.view import ModelView
from sidevocab.model.weights import SideWeights
from sidevocab.pack import card, history, hub, merged_terms, storage, untrained
from sidevocab.pack.account import AccountEntry
from sidevocab.pack.initializers import Initializer
from sidevocab.pack.manifest import Manifest, Version
from sidevocab.pack.weights import Part, StoredDrafter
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
        manifest: The fingerprint of its base, its versions and what was measured.
        parts: Its terms and quantised weights, in groups that share their adapters.
        drafter: The quantised weights for speculative decoding, if it has any.
        edited_card: The model card that it was read with, if somebody had edited that.
        account: Whether each term that was listed in the call that made this pack was added, and
            if not, why. It isn't saved.
        state_files: The resume files of the finished build that made it. Saving deletes them.
    """

    manifest: Manifest
    parts: tuple[Part, ...] = ()
    drafter: StoredDrafter | None = None
    edited_card: card.EditedCard | None = None
    _: KW_ONLY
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
        """Add a token for each term, as `add_tokens` does. Until trained, it is rarely predicted.

        Args:
            model: The base model, which isn't changed.
            tokenizer: Its tokenizer, which isn't changed.
            terms: The terms, as strings, `Term`s, `AddedToken`s or records, or the `Path` of a
                term list. A token that the base has keeps its id, and gets trainable embeddings.
            initializer: How to initialise their embeddings: "auto", a name such as "pieces", a
                mixture such as "definition=0.7,context=0.3", a function of a `Term` and `Sources`
                that returns an embedding or None, or a mapping from names and functions to weights.
            table: The kind of side table, as in `BuildConfig`.
            documents: Text in which the terms occur, for the "context" initialiser.
            decomposition: A file of Han characters' components, for the "components" initialiser.

        Returns:
            The pack. Its `account` says which terms were left out, and why.

        Raises:
            TermError: If the list is malformed, or no term in it needs a new token.
            UnsupportedModelError: If the model or the tokenizer isn't supported.
            SideVocabError: If an option is wrong, or the initialiser applies to no term.
        """
        BuildConfig(table=table)  # Raises if there is no such table.
        mixture, sources = untrained.prepare(
            model, tokenizer, initializer, documents, decomposition
        )
        empty = cls(untrained.empty_manifest(sources.view))
        return untrained.with_terms(empty, terms, mixture, sources, table)

    @classmethod
    def from_glossary(
        cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, terms: Terms
    ) -> "Pack":
        """Make a pack that teaches meanings at once, with no training.

        Each term gets a side id for each token of its meaning, so the model reads the same as if
        the meaning were pasted in. `sidevocab.build` does as well with about half of the ids.

        Args:
            model: The base model, which isn't changed.
            tokenizer: Its tokenizer, which isn't changed.
            terms: The terms, as for `from_terms`. Those with no definition or full form are left
                out.

        Returns:
            The pack. Its `account` says which terms were left out, and why.

        Raises:
            TermError: If the list is malformed, or no term in it has a meaning.
            UnsupportedModelError: If the model or the tokenizer isn't supported.
        """
        view = ModelView(model, tokenizer)
        return untrained.with_glossary(cls(untrained.empty_manifest(view)), terms, view)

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
        pack = cls(*storage.read_pack(folder))
        return replace(pack, edited_card=card.edits_in(folder, pack.manifest.base))

    @classmethod
    def merge(cls, packs: Iterable["Pack"]) -> "Pack":
        """Combine packs into one, which behaves as they do when they are stacked.

        Args:
            packs: Packs for one base, in the order of the stack. The first keeps its ids.

        Returns:
            A pack with the terms and the versions of them all.

        Raises:
            WrongBaseError: If they were built for different bases.
            PackError: If there are none, they were made for different kinds of head, only some
                are read-only or merge their terms by default, or the result would be over a limit.
        """
        packs = list(packs)
        if not packs or not all(isinstance(pack, Pack) for pack in packs):
            raise PackError("Pass merge a list of packs, as Pack.from_pretrained gives them.")
        mixes_read_only = len({pack.read_only for pack in packs if not pack.exact}) > 1
        any_merges = any(pack.merge_terms for pack in packs)
        mixes_merging = any_merges and any(map(merged_terms.could_merge, packs))
        if mixes_read_only or mixes_merging:
            raise PackError(
                "Only some of these packs were built with "
                f"{'--read-only' if mixes_read_only else '--merge-terms'}, and that setting "
                "applies to a whole pack. Stack them instead."
            )
        return replace(reduce(history.merged, packs), account=())

    @cached_property
    def all_terms(self) -> tuple[Term, ...]:
        """Every term in the order of its ids, including those that were removed."""
        return tuple(term for part in self.parts for term in part.terms)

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
        return not card.untrained_terms(self)

    @cached_property
    def trained_terms(self) -> frozenset[Term]:
        """Those of `all_terms` that were trained."""
        return frozenset(self.all_terms[index] for index in self.manifest.trained_terms)

    @cached_property
    def digest(self) -> str:
        """A SHA-256 in hex, which is unique to this pack and this version."""
        return storage.digest(self)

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
        """Whether any of it was built with `merge_terms` or `read_only`, and so loads that way."""
        return self.read_only or any(
            v.training and v.training.settings.merge_terms for v in self.versions
        )

    @property
    def read_only(self) -> bool:
        """Whether any of it was built to shorten prompts only, and so loads as `read_only`."""
        return any(v.training and v.training.settings.read_only for v in self.versions)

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
        """Add untrained terms. The existing ones keep their ids and embeddings.

        A term with a meaning is added as in `from_glossary` if the pack teaches meanings, or if it
        has only a drafter and you name no `initializer`. Any other term becomes one token.
        To train new terms, use `sidevocab.build(..., extend=pack)`.

        Args:
            model: The pack's base model.
            tokenizer: Its tokenizer.
            terms: The terms to add, as for `from_terms`.
            initializer: How to initialise their embeddings, as for `from_terms`.
            documents: Text in which the terms occur, for the "context" initialiser.
            decomposition: A file of Han characters' components, for the "components" initialiser.
            allow_other_weights: Accept a fine-tune of the base as `model`.

        Returns:
            A pack with one more version, or two if both new tokens and the base's were listed.
            Its `account` says which terms were left out, and why.

        Raises:
            WrongBaseError: If the pack was built for another model.
            TermError: If the list is malformed, or no term in it needs a new token.
            PackError: If the pack would have too many terms or versions.
            SideVocabError: If the initialiser is unknown, or applies to no term.
        """
        mixture, sources = untrained.prepare(
            model, tokenizer, initializer, documents, decomposition
        )
        self.manifest.base.check(sources.view, allow_other_weights=allow_other_weights)
        return untrained.with_terms(self, terms, mixture, sources)

    def remove_terms(self, terms: Terms) -> "Pack":
        """Remove terms. Their ids stay valid as input, but are never again encoded or generated.

        Args:
            terms: The terms to remove, with their text as in `pack.terms`. Invisible characters
                and the form of accents matter only in an added token.

        Returns:
            A pack with one more version. It keeps their text and weights until `erase_removed`.

        Raises:
            TermError: If a term isn't in the pack, or if none or all of its terms are named.
            PackError: If the pack would have too many versions.
        """
        return history.without_texts(self, {term.text for term in clean_terms(terms)})

    def erase_removed(self) -> "Pack":
        """Erase the text and the weights of removed terms, which are kept for `rollback`.

        A term whose similar words or full form contain that text loses them, and its embedding is
        initialised from its subwords again.

        Returns:
            A pack in which their ids stay reserved, but can no longer be decoded.
        """
        return history.erased(self)

    def rollback(self, version: int) -> "Pack":
        """Go back to an earlier version.

        Args:
            version: Its number, counting from 1.

        Returns:
            The pack exactly as it was then.

        Raises:
            PackError: If there is no such version, or its terms were fine-tuned or erased since.
        """
        return history.rolled_back(self, version)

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
        pack = self
        # The folder's card may have been edited again since the pack was read from it.
        if (not self.edited_card or self.edited_card.folder == place) and storage.read_card(folder):
            pack = replace(self, edited_card=card.inherited_edits(folder, self.manifest.base))
        states = frozenset(path.name for path, _ in self.state_files if path.parent == place)
        write_folder(folder, pack.files(), storage.pack_folder(states), overwrite=overwrite)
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
            self.erase_removed(),
            repo_id,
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
        text = card.model_card(self)
        return storage.to_files(self) | {storage.CARD: text.encode(errors="surrogateescape")}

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
            PackError: If a term has a subword id that the tokenizer lacks.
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

    def as_loaded(self, merge_terms: bool | None) -> "Pack":
        """Return the pack without the terms that stay as subwords under this option."""
        is_merged = merged_terms.resolve(self, merge_terms)
        unmerged = () if is_merged else merged_terms.optional_terms(self)
        return history.without_indices(self, unmerged) if unmerged else self

    def slots(self, term: Term) -> range:
        """Return the ids of one of `terms`, one for each form, counted from the pack's first."""
        start = self._first_slots[term]
        return range(start, start + len(term.forms))

    def unpack(self, view: ModelView) -> list[tuple[SideWeights, SubwordViews]]:
        """Return, for each part, a copy of its weights and the base embeddings of its subwords.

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
            subwords = weights.subword_views(part.terms, view.embed, anchored=anchored)
            unpacked.append((weights, subwords))
        return unpacked

    def fold(self, view: ModelView) -> SideEmbeddings:
        """Return the input embedding, output embedding and bias of every side id."""
        parts = self.unpack(view)
        return SideEmbeddings.join([weights.fold(subwords) for weights, subwords in parts])

    def with_weights(self, weights: Sequence[SideWeights]) -> "Pack":
        """Return the pack with fine-tuned weights for each part, or itself if none has changed.

        Raises:
            PackError: If a weight isn't finite.
        """
        return history.with_weights(self, weights)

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
        return card.headline(self)

    def __repr__(self) -> str:
        return f"<{self}>"
