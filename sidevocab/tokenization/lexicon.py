"""One pack's terms at their token ids."""

from collections.abc import Callable, Sequence

from sidevocab.terms import Form, Term
from sidevocab.tokenization.speller import Speller
from sidevocab.tokenization.trie import Trie


class Lexicon:
    """Gives the forms of `terms` consecutive ids from `start`, and each a token string.

    `is_taken` says whether a token string already names another id.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        start: int,
        speller: Speller,
        is_taken: Callable[[str], bool] = lambda name: False,
    ) -> None:
        entries = [(term, form) for term in terms for form in term.forms]
        self.ids = range(start, start + len(entries))
        self.entries: dict[int, tuple[Term, Form]] = dict(zip(self.ids, entries, strict=True))
        self.trie = Trie((i, form) for i, (term, form) in self.entries.items() if not term.control)
        self.controls = {
            term.text: (i, form) for i, (term, form) in self.entries.items() if term.control
        }
        self.has_unknown_characters = any(has_unknown(form) for _, form in entries)

        self.ids_by_name: dict[str, int] = {}
        for token_id, (term, form) in self.entries.items():
            name = _token_string(term, form, speller)
            while name in self.ids_by_name or is_taken(name):
                name += f"⟨{token_id}⟩"
            self.ids_by_name[name] = token_id
        self.names = dict(zip(self.ids, self.ids_by_name, strict=True))


def has_unknown(form: Form) -> bool:
    return any(isinstance(piece, str) for piece in form)


def literal_token(term: Term, form: Form, speller: Speller) -> str:
    """The term's own text, behind whatever mark tells the decoder how the form is spaced."""
    first = speller.bare.id_to_token(form[0]) if isinstance(form[0], int) else ""
    marks = (mark for mark in ("▁", speller.continuation) if mark and first.startswith(mark))
    return next(marks, "") + term.text


def _token_string(term: Term, form: Form, speller: Speller) -> str:
    if term.control:
        return term.text
    # WordPiece writes no spaces, so its joined pieces would run a phrase's words together.
    if speller.continuation or has_unknown(form):
        return literal_token(term, form, speller)
    return speller.run_text(form)
