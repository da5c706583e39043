"""The transformers tokenizer that follows the active packs."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any, NoReturn

import numpy as np
from transformers import AddedToken, PreTrainedTokenizerBase, TokenizersBackend
from transformers.utils import to_py_obj

from sidevocab.errors import SideVocabError
from sidevocab.files import check_destination, updating, user_path
from sidevocab.terms import Term
from sidevocab.tokenization import saving
from sidevocab.tokenization.backend import IS_TARGET, MergingBackend
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.saving import LANGUAGES
from sidevocab.tokenization.term_index import TermIndex


class PackTokenizer(TokenizersBackend):
    """A copy of the base tokenizer that merges the terms of the active packs into single tokens.

    Get one from `vocab.tokenizer`, `pack.tokenizer(base)` or `PackTokenizer.from_pretrained`. It is
    still an instance of the base's class, and takes the same calls. Text outside a term keeps its
    base tokens. It can be pickled, and called from several threads.

    >>> vocab.tokenizer.tokenize("She takes apixaban daily.")
    ['She', 'Ġtakes', 'Ġapixaban', 'Ġdaily', '.']

    Attributes:
        base_tokenizer: A copy of the base tokenizer, without packs.
    """

    _tokenizer: MergingBackend
    base_tokenizer: PreTrainedTokenizerBase
    _base_class: type
    _base_special_tokens: list[str]
    _extra_special_tokens: list[str | AddedToken]

    @staticmethod
    def over(base: PreTrainedTokenizerBase, side_start: int) -> "PackTokenizer":
        """Make a pack tokenizer that has no packs yet.

        Args:
            base: The base tokenizer. It is copied, and left as it is.
            side_start: The first id that can belong to a pack: the model's vocabulary size.

        Returns:
            A tokenizer that encodes as `base` does until its backend is given terms.
        """
        own_base = copy.deepcopy(base)
        backend = MergingBackend(own_base.backend_tokenizer, BaseEncoder(own_base), side_start)
        tokenizer = _blank(type(base))
        tokenizer.__dict__.update(vars(own_base), _tokenizer=backend, base_tokenizer=own_base)
        # What is set on this tokenizer may name a term, which the base doesn't have.
        tokenizer._special_tokens_map = dict(own_base._special_tokens_map)
        tokenizer._extra_special_tokens = list(own_base._extra_special_tokens)
        tokenizer._base_special_tokens = own_base.all_special_tokens
        return tokenizer

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str], **settings: Any) -> "PackTokenizer":
        """Load a tokenizer that `save_pretrained` wrote. It needs neither the model nor the packs.

        Args:
            folder: A local folder.
            **settings: Settings to override, such as `padding_side` or `pad_token`.

        Returns:
            A tokenizer with the same ids, and the same packs active, as the one that was saved.

        Raises:
            SideVocabError: If the folder has no pack tokenizer, or a damaged one.
        """
        path = user_path(folder)
        saved = saving.read_terms(path)
        roles = {key: settings[key] for key in settings.keys() & cls.SPECIAL_TOKENS_ATTRIBUTES}
        others = {key: value for key, value in settings.items() if key not in roles}
        tokenizer = PackTokenizer.over(saving.read_base(path, **others), saved.side_start)
        backend = tokenizer._tokenizer
        term_indexes = [backend.add(pack.terms, pack.start) for pack in saved.loaded]
        backend.active = tuple(term_indexes[index] for index in saved.active)
        saved.apply_settings(tokenizer, except_for=others)
        tokenizer.add_special_tokens(roles)
        return tokenizer

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **unused: object
    ) -> tuple[str, ...]:
        """Save the base tokenizer and the loaded packs' terms, for `PackTokenizer.from_pretrained`.

        `AutoTokenizer` loads it too if sidevocab is imported, and otherwise raises an error.

        Args:
            save_directory: The folder to write in. A pack tokenizer that is there is replaced.
            push_to_hub: Must be false. Upload the pack instead.
            **unused: Other options of transformers, which are ignored.

        Returns:
            The paths of the tokenizer's files.

        Raises:
            SideVocabError: If the folder holds an ordinary tokenizer, or `push_to_hub` is true.
        """
        if push_to_hub:
            self.push_to_hub()
        folder = user_path(save_directory)
        check_destination(folder, saving.TOKENIZER_FOLDER, overwrite=True)
        with updating(folder, whole_folders=[saving.FOLDER]) as staged:
            saving.write(staged, folder, self)
        return tuple(map(str, sorted((folder / saving.FOLDER).rglob("*.*"))))

    def push_to_hub(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuse to upload, since this tokenizer is rebuilt from its packs.

        Raises:
            SideVocabError: Always. Use `Pack.push_to_hub`.
        """
        raise SideVocabError("This tokenizer is rebuilt from its packs. Use pack.push_to_hub().")

    def with_active(self, term_indexes: Sequence[TermIndex]) -> "PackTokenizer":
        """Make a cheap view that keeps some packs active, whatever is switched later.

        Once one of them is unloaded, the view raises an error where it would use side ids.

        Args:
            term_indexes: The packs to activate, from `backend_tokenizer.loaded`.

        Returns:
            A tokenizer that shares this one's Rust tokenizer, and so its lock.
        """
        view = _blank(self._base_class)
        view.__dict__.update(vars(self), _tokenizer=self._tokenizer.with_active(term_indexes))
        return view

    def without_packs(self) -> PreTrainedTokenizerBase:
        """Make a view of this tokenizer without any packs.

        Returns:
            An instance of the base's class. Unlike `base_tokenizer`, it has what was set on this
            tokenizer since it was made, such as a chat template.
        """
        plain: Any = object.__new__(self._base_class)
        vars(plain).update(vars(self), _tokenizer=self._tokenizer.base)
        del plain.base_tokenizer
        return plain

    @property
    def all_special_tokens(self) -> list[str]:
        """The base's special tokens, followed by the control terms of the loaded packs."""
        control_ids = [
            token_id
            for term_index in self._tokenizer.loaded
            for token_id, term in term_index.added_tokens.items()
            if term.control
        ]
        tokens = [*super().all_special_tokens, *self.convert_ids_to_tokens(control_ids)]
        return list(dict.fromkeys(tokens))

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        """Join token strings into text, as the base would join the tokens that terms replace.

        Args:
            tokens: Token strings, such as those from `tokenize`.

        Returns:
            The text.
        """
        backend = self._tokenizer
        base_tokens: list[str | Term] = []
        for token in tokens:
            token_id = backend.token_to_id(token)
            base_tokens += [token] if token_id is None else backend.base_tokens([token_id])
        return backend.base_encoder.spacing.join(base_tokens, super().convert_tokens_to_string)

    def add_special_tokens(
        self,
        special_tokens_dict: Mapping[str, str | AddedToken | Sequence[str | AddedToken]],
        *args: bool,
        **kwargs: bool,
    ) -> int:
        """Give a role, such as "eos_token", to tokens that the base or a loaded pack already has.

        Args:
            special_tokens_dict: A token or a list of tokens for each role, as in transformers.
            *args: Passed on to transformers.
            **kwargs: Passed on to transformers, such as `replace_extra_special_tokens`.

        Returns:
            The number of new tokens, which is always 0.

        Raises:
            SideVocabError: If a token is new, in which case no role changes. `add_tokens` raises
                the same. Make new tokens with `Pack.from_terms`.
        """
        for value in special_tokens_dict.values():  # Before transformers has assigned any.
            is_list = isinstance(value, list | tuple)
            self._check_known(value if is_list else [value], must_match=is_list)
        return int(super().add_special_tokens(special_tokens_dict, *args, **kwargs))

    def _add_tokens(self, new_tokens: list[str | AddedToken], special_tokens: bool = False) -> int:
        specials = set(self.all_special_tokens)
        others = [token for token in dict.fromkeys(map(str, new_tokens)) if token not in specials]
        self._check_known(others, must_match=True)
        if special_tokens:
            self._extra_special_tokens = [*self._extra_special_tokens, *others]
        return 0

    def _check_known(self, tokens: Iterable[str | AddedToken], *, must_match: bool) -> None:
        """Refuse a new token, or one like BERT's "[unused0]" that the base never finds in text."""
        backend = self._tokenizer
        added = backend.get_added_tokens_decoder()

        def is_known(text: str) -> bool:
            token_id = backend.token_to_id(text)
            if token_id is None or not must_match or token_id >= backend.side_start:
                return token_id is not None
            return token_id in added or backend.base_encoder.bare.encode(text).ids == [token_id]

        if not all(is_known(str(token)) for token in tokens):
            raise SideVocabError(
                "Tokens added here would take the ids of packs. Make a pack of them with "
                "sidevocab.Pack.from_terms(model, tokenizer, [...]) and pass it to vocab.load()."
            )

    def _convert_token_to_id_with_added_voc(self, token: str) -> int:
        """Refuse a special token whose pack is unloaded, where transformers would give `unk`."""
        is_missing = self._tokenizer.token_to_id(token) is None
        if is_missing and token not in self._base_special_tokens:
            languages = {name: getattr(self, name, None) for name in LANGUAGES}
            roles = (self.special_tokens_map | languages).items()
            role = next((role for role, value in roles if value == token), "extra_special_tokens")
            if token in [*super().all_special_tokens, *languages.values()]:
                raise SideVocabError(
                    f"The tokenizer's {role} is set to {token!r}, which neither the base nor a "
                    f"loaded pack has. Load its pack, or change vocab.tokenizer.{role}."
                )
        return super()._convert_token_to_id_with_added_voc(token)

    def _decode(self, token_ids: Any, skip_special_tokens: bool = False, **options: Any) -> str:
        if skip_special_tokens and isinstance(token_ids, list):  # A term may be the pad token, say.
            backend = self._tokenizer
            skipped = {
                backend.token_to_id(token)
                for token in set(super().all_special_tokens).difference(self._base_special_tokens)
                if any(token in term_index.ids_by_key for term_index in backend.loaded)
            }
            token_ids = [token_id for token_id in token_ids if token_id not in skipped]
        return str(super()._decode(token_ids, skip_special_tokens=skip_special_tokens, **options))

    def _encode_plus(self, *args: Any, **kwargs: Any) -> Any:
        # transformers sets padding and truncation on the Rust tokenizer, and then encodes.
        try:
            with self._tokenizer.base_encoder.settings_lock:
                return super()._encode_plus(*args, **kwargs)
        finally:
            IS_TARGET.set(False)

    def _switch_to_target_mode(self) -> None:
        """Mark the next call of `_encode_plus`, which transformers makes for `text_target`."""
        if hasattr(super(), "_switch_to_target_mode"):
            super()._switch_to_target_mode()
        IS_TARGET.set(True)

    def __reduce__(self) -> tuple[Any, ...]:
        # The class is made at run time, so pickle can't find it by name.
        return _blank, (self._base_class,), vars(self)


class _WhisperMethods:
    """Overrides the methods of Whisper's tokenizer that would take a side id for a timestamp.

    Each converts terms to base ids, and calls the base's method.
    """

    _tokenizer: MergingBackend
    base_tokenizer: PreTrainedTokenizerBase
    language: str | None

    def get_prompt_ids(self, text: str, return_tensors: str = "np") -> Any:
        """Return the ids of a prompt for `generate`, in base tokens."""
        with self._tokenizer.base_encoder.settings_lock:
            return self.base_tokenizer.get_prompt_ids(text, return_tensors)

    def _decode_with_timestamps(
        self, token_ids: Iterable[int], skip_special_tokens: bool = False, **options: float
    ) -> str:
        ids = self._tokenizer.without_controls(token_ids) if skip_special_tokens else token_ids
        base_ids = self._tokenizer.base_ids(ids)
        return self.base_tokenizer._decode_with_timestamps(base_ids, skip_special_tokens, **options)

    def _compute_offsets(self, token_ids: Any, **options: float) -> list[dict[str, Any]]:
        rows = np.atleast_2d(to_py_obj(token_ids)).tolist()
        if len(rows) > 1:
            raise ValueError("Can only process a single input at a time")
        return self.base_tokenizer._compute_offsets(self._tokenizer.base_ids(rows[0]), **options)

    def _decode_asr(self, model_outputs: Sequence[Mapping[str, Any]], **options: Any) -> Any:
        """Decode for the speech recognition pipeline, which leaves out special tokens."""
        base = copy.copy(self.base_tokenizer)
        base.language = self.language
        return base._decode_asr(list(map(self._in_base_ids, model_outputs)), **options)

    def _in_base_ids(self, output: Mapping[str, Any]) -> dict[str, Any]:
        """Convert a chunk's `tokens` (1, length). Each subword gets its term's timestamp."""
        backend = self._tokenizer
        ids = output["tokens"][0].tolist()
        base_ids = [backend.base_ids(backend.without_controls([token_id])) for token_id in ids]
        changed = {"tokens": np.array([[*chain(*base_ids)]])}
        if "token_timestamps" in output:
            times = np.array(output["token_timestamps"][0].tolist()[: len(ids)])
            changed["token_timestamps"] = times.repeat(list(map(len, base_ids[: len(times)])))[None]
        return {**output, **changed}


def is_whisper(tokenizer_class: type) -> bool:
    """Return whether a class is Whisper's tokenizer, without importing that."""
    return hasattr(tokenizer_class, "_decode_asr")


def _blank(base_class: type) -> PackTokenizer:
    return object.__new__(_subclass_of(base_class))


@cache
def _subclass_of(base_class: type) -> type[PackTokenizer]:
    """Mix `PackTokenizer` into a model's tokenizer class, whose methods and defaults must stay."""
    namespace = {"_base_class": base_class, "__module__": __name__}
    mixins = (_WhisperMethods,) if is_whisper(base_class) else ()
    return type(f"Pack{base_class.__name__}", (*mixins, PackTokenizer, base_class), namespace)
