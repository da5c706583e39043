"""The side ids of all loaded packs, and the token strings that name them."""

import re
from collections import Counter
from collections.abc import Sequence

from sidevocab.errors import SideVocabError, UnknownIdError
from sidevocab.terms import key_of
from sidevocab.tokenization.term_index import SideId, TermIndex, numbered

_NUMBERED = re.compile(r"(.*)⟨(\d+)⟩", re.DOTALL)


class SideVocabulary:
    """The loaded packs, which a tokenizer shares with its views.

    A token string that several packs have names the id that encoding would give. Their other ids
    are named with the number appended, as in "apixaban⟨50312⟩".

    Attributes:
        loaded: The packs, in the order of loading. It is replaced and never edited.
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
        return name if self.token_to_id(name, active) == token_id else numbered(name, token_id)

    def ids_by_token(self, active: Sequence[TermIndex]) -> dict[str, int]:
        """Return each side id that can be written by its token string."""
        entries = [entry for term_index in self.loaded for entry in term_index.ids_by_name.items()]
        writable = {token_id for term_index in self.loaded for token_id in term_index.writable}
        counts = Counter(name for name, _ in entries)
        return {
            name if counts[name] == 1 else self.id_to_token(token_id, active): token_id
            for name, token_id in entries
            if token_id in writable
        }

    def first_gap(self, side_start: int) -> int:
        """Return the first id from `side_start` on that is in no pack's range."""
        stop = side_start
        for term_index in sorted(self.loaded, key=lambda term_index: term_index.ids.start):
            if term_index.ids.start == stop:
                stop = term_index.ids.stop
        return stop
