"""One pack's terms at their token ids."""

from collections.abc import Callable, Sequence

from sidevocab.terms import Form, Term, count_forms, has_unknown
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.trie import Trie


class TermIndex:
    """Gives the forms of `terms` consecutive ids from `start`, and each a token string.

    `is_taken` says whether a token string already names another id.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        start: int,
        base_encoder: BaseEncoder,
        is_taken: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self.terms, self.ids = terms, range(start, start + count_forms(terms))
        numbered = enumerate(((term, form) for term in terms for form in term.forms), start)
        self.entries = {i: (term, form) for i, (term, form) in numbered if form}
        """All that can be decoded, which leaves out erased terms."""

        self.ids_by_key: dict[Form | str, int] = {}
        """The ids in use: by form, or for a control term by its text."""
        for token_id, (term, form) in self.entries.items():
            if not term.removed:
                self.ids_by_key.setdefault(term.text if term.control else form, token_id)
        self.in_use = {i: self.entries[i] for i in self.ids_by_key.values()}
        self.trie = Trie.over(self.in_use.items())
        self.controls = {t.text: (i, form) for i, (t, form) in self.in_use.items() if t.control}
        self.has_unknown_characters = any(has_unknown(form) for _, form in self.in_use.values())

        self.ids_by_name: dict[str, int] = {}
        for token_id, (term, form) in (self.in_use | self.entries).items():
            name = _token_string(term, form, base_encoder)
            while name in self.ids_by_name or is_taken(name):
                name += f"⟨{token_id}⟩"
            self.ids_by_name[name] = token_id
        self.names = {token_id: name for name, token_id in self.ids_by_name.items()}


def literal_token(term: Term, form: Form, base_encoder: BaseEncoder) -> str:
    """The term's own text, behind whatever mark tells the decoder how the form is spaced."""
    first = base_encoder.bare.id_to_token(form[0]) if isinstance(form[0], int) else form[0][:-1]
    marks = (mark for mark in ("▁", base_encoder.continuation) if mark and first.startswith(mark))
    return next(marks, "") + term.text


def _token_string(term: Term, form: Form, base_encoder: BaseEncoder) -> str:
    if term.control:
        return term.text
    # WordPiece writes no spaces, so its joined pieces would run a phrase's words together.
    if base_encoder.continuation or has_unknown(form):
        return literal_token(term, form, base_encoder)
    return base_encoder.run_text(form)
