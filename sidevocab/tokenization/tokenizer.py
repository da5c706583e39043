"""The transformers tokenizer that follows the active packs."""

import copy
import os
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase, TokenizersBackend

from sidevocab.errors import SideVocabError
from sidevocab.files import check_destination
from sidevocab.tokenization import saving
from sidevocab.tokenization.backend import MergingBackend
from sidevocab.tokenization.base_encoder import SETTINGS_LOCK, BaseEncoder
from sidevocab.tokenization.term_index import TermIndex


class PackTokenizer(TokenizersBackend):
    """A copy of the base tokenizer, still an instance of its class, that merges terms.

    >>> vocab.tokenizer.tokenize("She takes apixaban daily.")
    ['She', 'Ġtakes', 'Ġapixaban', 'Ġdaily', '.']
    """

    _tokenizer: MergingBackend
    base_tokenizer: PreTrainedTokenizerBase
    _base_class: type

    @staticmethod
    def over(base: PreTrainedTokenizerBase, side_start: int) -> "PackTokenizer":
        """A pack tokenizer with no packs yet. `base` is left as it is."""
        own_base = copy.deepcopy(base)
        backend = MergingBackend(own_base.backend_tokenizer, BaseEncoder(own_base), side_start)
        tokenizer = _blank(type(base))
        tokenizer.__dict__.update(vars(own_base), _tokenizer=backend, base_tokenizer=own_base)
        return tokenizer

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str]) -> "PackTokenizer":
        """What `save_pretrained` wrote, with the same ids and the same packs active."""
        saved = saving.read_terms(Path(folder))
        tokenizer = PackTokenizer.over(saving.read_base(Path(folder)), saved.side_start)
        backend = tokenizer._tokenizer
        term_indexes = [backend.add(each.terms, each.start) for each in saved.loaded]
        backend.active = tuple(term_indexes[index] for index in saved.active)
        tokenizer.add_special_tokens(saved.special_terms)
        return tokenizer

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **unused: Any
    ) -> tuple[str, ...]:
        """For `PackTokenizer.from_pretrained`. `AutoTokenizer` refuses the folder."""
        if push_to_hub:
            self.push_to_hub()
        check_destination(Path(save_directory), saving.TOKENIZER_FOLDER, overwrite=True)
        return saving.write(Path(save_directory), self.without_packs(), self._tokenizer)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> None:
        raise SideVocabError("A pack brings its tokenizer. Upload it with pack.push_to_hub().")

    def with_active(self, term_indexes: Sequence[TermIndex]) -> "PackTokenizer":
        """A cheap copy that keeps these packs active, whatever this one does."""
        view = _blank(self._base_class)
        view.__dict__.update(vars(self), _tokenizer=self._tokenizer.with_active(term_indexes))
        return view

    def without_packs(self) -> PreTrainedTokenizerBase:
        """The base tokenizer, with what was set on this one since, such as a chat template."""
        plain: Any = object.__new__(self._base_class)
        vars(plain).update(vars(self), _tokenizer=self._tokenizer.base)
        del plain.base_tokenizer
        return plain

    @property
    def all_special_tokens(self) -> list[str]:
        controls = [
            term_index.names[token_id]
            for term_index in self._tokenizer.loaded
            for token_id, _ in term_index.controls.values()
        ]
        return [*super().all_special_tokens, *controls]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        backend = self._tokenizer
        spelled = []
        for token in tokens:
            token_id = backend.token_to_id(token)
            for piece in [token] if token_id is None else backend.expand([token_id]):
                spelled.append(piece if isinstance(piece, str) else backend.id_to_token(piece))
        return super().convert_tokens_to_string(spelled)

    def add_special_tokens(self, special_tokens_dict: dict[str, Any], *args: Any, **kw: Any) -> int:
        for value in special_tokens_dict.values():  # Before transformers has assigned any.
            self._check_known(value if isinstance(value, list | tuple) else [value])
        return int(super().add_special_tokens(special_tokens_dict, *args, **kw))

    def _add_tokens(self, new_tokens: list[Any], special_tokens: bool = False) -> int:
        self._check_known(new_tokens)
        return 0

    def _check_known(self, tokens: Iterable[Any]) -> None:
        if any(self._tokenizer.token_to_id(str(token)) is None for token in tokens):
            raise SideVocabError(
                "Tokens added here would take the ids of packs. Make a pack of them with "
                "sidevocab.Pack.from_terms(model, tokenizer, [...]) and pass it to vocab.load()."
            )

    def _encode_plus(self, *args: Any, **kwargs: Any) -> Any:
        with SETTINGS_LOCK:
            return super()._encode_plus(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._base_class,), vars(self)


def _blank(base_class: type) -> PackTokenizer:
    return object.__new__(_subclass_of(base_class))


@cache
def _subclass_of(base_class: type) -> type[PackTokenizer]:
    """Model-specific tokenizer classes add methods and defaults, which must stay."""
    namespace = {"_base_class": base_class, "__module__": __name__}
    return type(f"Pack{base_class.__name__}", (PackTokenizer, base_class), namespace)
