"""Side ids and their token strings: one pack's in a `TermIndex`, and all loaded packs' together."""

import json
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders

from sidevocab.errors import SideVocabError, UnknownIdError
from sidevocab.terms import Form, Key, Term, count_forms, has_unknown, key_of
from sidevocab.tokenization.added_tokens import AddedTokens
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.matching import Glossary, Trie, number_forms
from sidevocab.tokenization.tokens import byte_level_name, token_string

_CACHES = "ids_by_name", "names", "side_ids", "cached_call"
_CACHED_STACKS = 32
_NUMBERED = re.compile(r"(.*)⟨(\d+)⟩", re.DOTALL)
_MATCHED_AS_WRITTEN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
_NEVER_CHOSEN = -1e9


class SideId(int):
    """A side id that stores its key, so that decoding refuses it once another term has that id.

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
        in_use: The entries with a form that encoding uses: not removed, and the first of their key.
        ids_by_key: The ids in use, by what they match.
        added_tokens: The terms in use that are found in the raw text, by their token ids.
        aliases: For a base token with side embeddings, its id by the side id that holds them.
        generatable: The term of each id in use that isn't an alias, for grammar engines.
        meanings: The terms in use that have a meaning, and all the side ids of each.
        merged: The other entries in use, which are matched among base tokens.
        trie: Their forms.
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
        self.merged: dict[int, tuple[Term, Form]] = {}
        for token_id, (term, form) in self.in_use.items():
            if term.base_id is not None:
                self.aliases[token_id] = term.base_id
            if term.is_added_token:
                self.added_tokens[self.aliases.get(token_id, token_id)] = term
            elif not term.meaning:
                self.merged[token_id] = term, form
        self.meanings: dict[Term, range] = {}
        for term in terms:
            if term.meaning and not term.removed:
                self.meanings.setdefault(term, range(start, start + len(term.forms)))
            start += len(term.forms)
        self.generatable = {
            token_id: term
            for token_id, (term, _) in self.in_use.items()
            if token_id not in self.aliases
        }
        self.trie = Trie.over(self.merged.items())
        self.has_unknown_characters = any(has_unknown(form) for _, form in self.merged.values())
        self.base_encoder = base_encoder

    def __getstate__(self) -> dict[str, object]:
        """Leave out the caches, so that use doesn't change the hash that datasets caches by."""
        return {name: value for name, value in vars(self).items() if name not in _CACHES}

    @cached_property
    def ids_by_name(self) -> dict[str, int]:
        """The id of each entry's token string. Another pack may have the same one."""
        ids: dict[str, int] = {}
        # Entries in use come first, so that they get the plain strings.
        for token_id, (term, form) in (self.in_use | self.entries).items():
            name = f"⟨{term.text} {token_id - self.ids.start}⟩"  # A meaning id has no text.
            name = _name_of(term, form, self.base_encoder) if form else name
            while name in ids or self.base_encoder.bare.token_to_id(name) is not None:
                name = _numbered(name, token_id)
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

    @cached_property
    def cached_call(self) -> Callable[..., Any]:
        """A memoised `operator.call` for the stacks that start with this pack, freed with it."""
        return lru_cache(_CACHED_STACKS)(operator.call)


class SideVocabulary:
    """The loaded packs, which a tokenizer shares with its views.

    A token string that several packs have names the id that encoding would give. Their other ids
    are named with the number appended, as in "apixaban⟨50312⟩".

    Attributes:
        loaded: The packs, in the order of loading. It is replaced, never mutated.
    """

    def __init__(self) -> None:
        self.loaded: tuple[TermIndex, ...] = ()

    def owner(self, token_id: int) -> TermIndex:
        """Return the pack that has a side id, or raise `UnknownIdError`."""
        for term_index in self.loaded:
            if token_id in term_index.entries:
                key = key_of(*term_index.entries[token_id])
                if not isinstance(token_id, SideId) or token_id.key == key:
                    return term_index
        raise UnknownIdError(int(token_id))

    def still_loaded(self, term_index: TermIndex) -> TermIndex:
        """Return a pack, or its equal if it was loaded again at the same ids.

        Raises:
            SideVocabError: The pack was unloaded, so its ids may be another's.
        """
        for other in self.loaded:
            if other.ids == term_index.ids and (
                other is term_index or other.terms == term_index.terms
            ):
                return other
        raise SideVocabError(
            "A pack that this tokenizer was made for has been unloaded. Load it again, and get a "
            "new tokenizer from vocab.tokenizer_for()."
        )

    def token_to_id(self, token: str, active: Sequence[TermIndex]) -> int | None:
        """Return the side id that a token string names while these packs are active, if any."""
        ranks = {}
        for position, term_index in enumerate((*active, *self.loaded)):
            token_id = term_index.ids_by_name.get(token)
            if token_id is not None and token_id not in ranks:
                term, _ = term_index.entries[token_id]
                is_unused, is_inactive = token_id not in term_index.in_use, position >= len(active)
                ranks[token_id] = (is_unused, is_inactive, not term.is_added_token, position)
        if ranks:
            return min(ranks, key=ranks.__getitem__)
        if match := _NUMBERED.fullmatch(token):
            name, number = match[1], int(match[2])
            if any(term_index.names.get(number) == name for term_index in self.loaded):
                return number
        return None

    def id_to_token(self, token_id: int, active: Sequence[TermIndex]) -> str:
        """Return the string that `token_to_id` turns back into this side id."""
        name = self.owner(token_id).names[token_id]
        return name if self.token_to_id(name, active) == token_id else _numbered(name, token_id)

    def ids_by_token(self, active: Sequence[TermIndex]) -> dict[str, int]:
        """Return the side ids that can be generated, by their token strings."""
        entries = [entry for term_index in self.loaded for entry in term_index.ids_by_name.items()]
        generatable = {
            token_id for term_index in self.loaded for token_id in term_index.generatable
        }
        counts = Counter(name for name, _ in entries)
        return {
            name if counts[name] == 1 else self.id_to_token(token_id, active): token_id
            for name, token_id in entries
            if token_id in generatable
        }

    def first_gap(self, side_start: int) -> int:
        """Return the first id from `side_start` on that is in no pack's range."""
        stop = side_start
        for term_index in sorted(self.loaded, key=lambda term_index: term_index.ids.start):
            if term_index.ids.start == stop:
                stop = term_index.ids.stop
        return stop


def glossary_of(active: tuple[TermIndex, ...]) -> Glossary | None:
    """Return the cached index of the active packs' terms with a meaning, if they have any."""
    return active[0].cached_call(_index_meanings, active) if active else None


def added_tokens_of(active: tuple[TermIndex, ...], base_encoder: BaseEncoder) -> AddedTokens | None:
    """Return the cached index of the active packs' added tokens, if they have any."""
    if not any(term_index.added_tokens for term_index in active):
        return None
    split_special = base_encoder.bare.encode_special_tokens
    return active[0].cached_call(_index_added_tokens, active, base_encoder, split_special)


def _index_meanings(active: tuple[TermIndex, ...]) -> Glossary | None:
    ids: dict[Term, range] = {}
    for term_index in active:
        for term, own in term_index.meanings.items():
            ids.setdefault(term, own)
    return Glossary(ids) if ids else None


def _index_added_tokens(
    active: tuple[TermIndex, ...], base_encoder: BaseEncoder, split_special: bool
) -> AddedTokens:
    terms = (
        ((token_id,), term)
        for term_index in active
        for token_id, term in term_index.added_tokens.items()
    )
    tags = base_encoder.tags_as_text
    return AddedTokens(base_encoder.bare, terms, split_special=split_special, tags=tags)


def token_table(base: Tokenizer, active: Sequence[TermIndex], size: int) -> str:
    """Return the tokenizer.json from which grammar engines read the bytes of each id below `size`.

    An id that the active packs can't generate is a special token, which no pattern matches. An
    engine encodes forced text with this table too, and so gets base tokens for merged terms.
    """
    table = json.loads(base.to_str())
    ids: dict[str, int] = base.get_vocab(with_added_tokens=True)
    is_byte_level = isinstance(base.decoder, decoders.ByteLevel)

    def add(name: str, token_id: int, *, special: bool) -> None:
        token = {"id": token_id, "content": name, "special": special}
        table["added_tokens"].append(token | _MATCHED_AS_WRITTEN)

    for term_index in active:
        for token_id, term in term_index.generatable.items():
            name = term_index.names[token_id]
            # llguidance takes any added "<tag>" for a special token.
            is_added = term.control or (term.is_added_token and name[0] + name[-1] != "<>")
            if is_added and is_byte_level and not (term.control or name.isascii()):
                # An engine would read "é" in an added token as one byte.
                name, is_added = byte_level_name(name), False
            is_plain = not name.endswith(f"⟨{token_id}⟩")
            if is_plain and ids.setdefault(name, token_id) == token_id and is_added:
                add(name, token_id, special=term.control)
    for token_id in sorted(set(range(size)).difference(ids.values())):
        ids[name := f"<|unusable_{token_id}|>"] = token_id
        add(name, token_id, special=True)

    # An added token keeps its id on loading only if the model has it too.
    model = table["model"]
    if model["type"] == "Unigram":
        names = sorted(ids, key=ids.__getitem__)[len(model["vocab"]) :]
        model["vocab"] += [(name, _NEVER_CHOSEN) for name in names]
    else:
        model["vocab"] = ids
    if model.get("ignore_merges") and any(term_index.generatable for term_index in active):
        model["ignore_merges"] = False  # Else a read-only pack's term could be forced.
    return json.dumps(table, ensure_ascii=False)


def literal_token(term: Term, form: Form, base_encoder: BaseEncoder) -> str:
    """Return a term's own text as a token string, with the "▁" or "##" that starts its form."""
    first = form[0]
    # An unknown character stands last in its subword, after any prefix.
    token = base_encoder.bare.id_to_token(first) if isinstance(first, int) else first[:-1]
    for prefix in ("▁", base_encoder.continuation):
        if token.startswith(prefix):
            return prefix + term.text
    return term.text


def _name_of(term: Term, form: Form, base_encoder: BaseEncoder) -> str:
    if term.is_added_token:
        return term.text
    # WordPiece writes no spaces, so its joined subwords would run a phrase's words together.
    if base_encoder.continuation or has_unknown(form):
        return literal_token(term, form, base_encoder)
    if getattr(base_encoder.bare.model, "byte_fallback", False):  # "<0xC3><0xB6>" names no text.
        return str(decoders.ByteFallback().decode(list(map(base_encoder.bare.id_to_token, form))))
    return token_string(base_encoder.bare, form)


def _numbered(name: str, token_id: int) -> str:
    """Return the token string of an id whose plain string names another id."""
    return f"{name}⟨{token_id}⟩"
