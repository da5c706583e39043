"""One pack's terms at their token ids."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import decoders

from sidevocab.terms import Form, Key, Term, count_forms, has_unknown, key_of
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.trie import Trie, number_forms

_CACHES = "ids_by_name", "names", "side_ids"


class SideId(int):
    """A side id that remembers its key, so that it is refused once another term has its number.

    It is a plain `int` again when it is pickled, or put in a tensor.
    """

    key: Key

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


class TermIndex:
    """Gives each form of a pack's terms a side id and a token string.

    Args:
        terms: The pack's terms in order, with any that were removed.
        start: The id of the first form. The others follow without a gap.
        base_encoder: The base tokenizer.

    Attributes:
        ids: The pack's side ids.
        entries: The term and form of each id that can be decoded, which leaves out erased terms.
        in_use: The entries that spell a term in encoding: not removed, and the first of their key.
        ids_by_key: The ids in use, by what they match.
        added_tokens: The terms in use that are found in the raw text, by their token ids.
        aliases: For each base token that has side rows, the side id that holds them and its own id.
        writable: The term of each id in use that stands for text of its own, as an alias doesn't.
            Grammar engines get no other side id.
        meanings: The terms in use that have a meaning, and all the side ids of each.
        trie: The forms of the other terms in use.
        has_unknown_characters: Whether one of those forms holds a character that the base lacks.
    """

    def __init__(self, terms: Sequence[Term], start: int, base_encoder: BaseEncoder) -> None:
        self.terms = terms
        self.ids = range(start, start + count_forms(terms))
        self.entries = {
            token_id: entry for token_id, entry in number_forms(terms, start) if entry[0].text
        }

        self.ids_by_key: dict[Key, int] = {}
        for token_id, (term, form) in self.entries.items():
            if form and not term.removed:
                self.ids_by_key.setdefault(key_of(term, form), token_id)
        self.in_use = {token_id: self.entries[token_id] for token_id in self.ids_by_key.values()}
        self.added_tokens: dict[int, Term] = {}
        self.aliases: dict[int, int] = {}
        merged = {}
        for token_id, (term, form) in self.in_use.items():
            if term.base_id is not None:
                self.aliases[token_id] = term.base_id
            if term.is_added_token:
                self.added_tokens[self.aliases.get(token_id, token_id)] = term
            elif not term.meaning:
                merged[token_id] = term, form
        self.meanings: dict[Term, range] = {}
        for term in terms:
            if term.meaning and not term.removed:
                self.meanings.setdefault(term, range(start, start + len(term.forms)))
            start += len(term.forms)
        self.writable = {
            token_id: term
            for token_id, (term, _) in self.in_use.items()
            if token_id not in self.aliases
        }
        self.trie = Trie.over(merged.items())
        self.has_unknown_characters = any(has_unknown(form) for _, form in merged.values())
        self.base_encoder = base_encoder

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the caches, so that use doesn't change the hash that datasets caches by."""
        return {name: value for name, value in vars(self).items() if name not in _CACHES}

    @cached_property
    def ids_by_name(self) -> dict[str, int]:
        """The id of each entry's token string. Another pack may have the same one."""
        ids: dict[str, int] = {}
        # Entries in use come first, so that they get the plain strings.
        for token_id, (term, form) in (self.in_use | self.entries).items():
            name = f"⟨{term.text} {token_id - self.ids.start}⟩"  # A meaning id spells nothing.
            name = _token_string(term, form, self.base_encoder) if form else name
            while name in ids or self.base_encoder.bare.token_to_id(name) is not None:
                name = numbered(name, token_id)
            ids[name] = token_id
        return ids

    @cached_property
    def names(self) -> dict[int, str]:
        """The inverse of `ids_by_name`."""
        return {token_id: name for name, token_id in self.ids_by_name.items()}

    @cached_property
    def side_ids(self) -> NDArray[np.object_]:
        """A `SideId` for each entry, by its place in `ids`."""
        side_ids = np.empty(len(self.ids), dtype=object)
        for token_id, entry in self.entries.items():
            side_ids[token_id - self.ids.start] = side_id = SideId(token_id)
            side_id.key = key_of(*entry)
        return side_ids


def numbered(name: str, token_id: int) -> str:
    """Return the token string of an id whose plain string names another id."""
    return f"{name}⟨{token_id}⟩"


def literal_token(term: Term, form: Form, base_encoder: BaseEncoder) -> str:
    """Return a term's own text as a token string, with the "▁" or "##" that starts its form."""
    first = form[0]
    # An unknown character stands last in its piece, after any prefix.
    token = base_encoder.bare.id_to_token(first) if isinstance(first, int) else first[:-1]
    for prefix in ("▁", base_encoder.continuation):
        if token.startswith(prefix):
            return prefix + term.text
    return term.text


def _token_string(term: Term, form: Form, base_encoder: BaseEncoder) -> str:
    if term.is_added_token:
        return term.text
    # WordPiece writes no spaces, so its joined pieces would run a phrase's words together.
    if base_encoder.continuation or has_unknown(form):
        return literal_token(term, form, base_encoder)
    if getattr(base_encoder.bare.model, "byte_fallback", False):  # "<0xC3><0xB6>" names no text.
        return str(decoders.ByteFallback().decode(list(map(base_encoder.bare.id_to_token, form))))
    return base_encoder.run_text(form)
