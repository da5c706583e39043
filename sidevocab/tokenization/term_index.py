"""One pack's terms at their token ids."""

from collections.abc import Callable, Sequence

from sidevocab.terms import Form, Term, count_forms, has_unknown
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.trie import Trie, number_forms


class TermIndex:
    """Gives each form of a pack's terms a side id and a token string.

    Args:
        terms: The pack's terms in order, with any that were removed.
        start: The id of the first form. The others follow without a gap.
        base_encoder: The base tokenizer.
        is_taken: Returns whether a token string already names an id of the base or another pack.

    Attributes:
        ids: The pack's side ids.
        entries: The term and form of each id that can be decoded, which leaves out erased terms.
        in_use: The entries that encoding can give: not removed, and the first of their key.
        ids_by_key: The ids in use, by form, or for a control term by its text.
        controls: The id and form of each control term in use, by its text.
        trie: The forms of the other terms in use.
        has_unknown_characters: Whether a form in use holds a character that the base lacks.
        names: The token string of each entry.
        ids_by_name: The inverse of `names`.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        start: int,
        base_encoder: BaseEncoder,
        is_taken: Callable[[str], bool],
    ) -> None:
        self.terms = terms
        self.ids = range(start, start + count_forms(terms))
        self.entries = {
            token_id: (term, form) for token_id, (term, form) in number_forms(terms, start) if form
        }

        self.ids_by_key: dict[Form | str, int] = {}
        for token_id, (term, form) in self.entries.items():
            if not term.removed:
                self.ids_by_key.setdefault(term.text if term.control else form, token_id)
        self.in_use = {token_id: self.entries[token_id] for token_id in self.ids_by_key.values()}
        self.trie = Trie.over(self.in_use.items())
        self.controls = {
            term.text: (token_id, form)
            for token_id, (term, form) in self.in_use.items()
            if term.control
        }
        self.has_unknown_characters = any(has_unknown(form) for _, form in self.in_use.values())

        self.ids_by_name: dict[str, int] = {}
        # Entries in use come first, so that they get the plain strings.
        for token_id, (term, form) in (self.in_use | self.entries).items():
            name = _token_string(term, form, base_encoder)
            while name in self.ids_by_name or is_taken(name):
                name += f"⟨{token_id}⟩"
            self.ids_by_name[name] = token_id
        self.names = {token_id: name for name, token_id in self.ids_by_name.items()}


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
    if term.control:
        return term.text
    # WordPiece writes no spaces, so its joined pieces would run a phrase's words together.
    if base_encoder.continuation or has_unknown(form):
        return literal_token(term, form, base_encoder)
    return base_encoder.run_text(form)
