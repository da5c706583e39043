"""The transformers tokenizer that follows the active packs."""

import copy
from functools import cache
from typing import Any, NoReturn

from transformers import PreTrainedTokenizerBase, TokenizersBackend

from sidevocab.errors import SideVocabError
from sidevocab.tokenization.backend import MergingBackend
from sidevocab.tokenization.speller import Speller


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
        backend = MergingBackend(own_base.backend_tokenizer, Speller(own_base), side_start)
        tokenizer = _blank(type(base))
        tokenizer.__dict__.update(vars(own_base), _tokenizer=backend, base_tokenizer=own_base)
        return tokenizer

    @property
    def all_special_tokens(self) -> list[str]:
        controls = [
            lexicon.names[token_id]
            for lexicon in self._tokenizer.loaded
            for token_id, _ in lexicon.controls.values()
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

    def _add_tokens(self, new_tokens: list[Any], special_tokens: bool = False) -> int:
        if all(self._tokenizer.base.token_to_id(str(token)) is not None for token in new_tokens):
            return 0
        raise SideVocabError(
            "Tokens added here would take the ids of packs. Make a pack of them with "
            "sidevocab.Pack.from_terms(model, tokenizer, [...]) and pass it to vocab.load()."
        )

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SideVocabError(
            "A saved pack tokenizer would load without its terms. Save the pack with "
            "pack.save_pretrained(), and get this tokenizer back from sidevocab.wrap()."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._base_class,), vars(self)


def _blank(base_class: type) -> PackTokenizer:
    return object.__new__(_subclass_of(base_class))


@cache
def _subclass_of(base_class: type) -> type[PackTokenizer]:
    """Model-specific tokenizer classes add methods and defaults, which must stay."""
    namespace = {"_base_class": base_class, "__module__": __name__}
    return type(f"Pack{base_class.__name__}", (PackTokenizer, base_class), namespace)
