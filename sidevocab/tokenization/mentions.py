"""Finding the terms that have a meaning in raw text, where their letter case still shows."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import regex

from sidevocab.terms import Term
from sidevocab.tokenization.splicing import Mention, SideToken
from sidevocab.tokenization.stream import TokenStream
from sidevocab.tokenization.trie import Trie, merge

ALIKE = {" ": "\n\t\u00a0\u202f", "-": "\u2011", "'": "\u2019"}
"""The other characters that match each of these."""

SENTENCE_START = r"(?:\A|[.!?:>\n•。！？])[\s\p{P}]*"
"""A pattern for what precedes the first word of a sentence."""

_REMINDER_CHARACTERS = 2000
_SAME_CHARACTERS = {ord(other): plain for plain, others in ALIKE.items() for other in others}
_SENTENCE_START = regex.compile(rf"(?r){SENTENCE_START}\Z")
_LOOK_BACK = 20
# A chat template's header, such as "<|im_start|>user", isn't a use of a term.
_ROLE = regex.compile(
    r"(?<=>|<\|)(?:system|developer|user|assistant|model|tool|ipython|analysis|commentary|final)"
    r"(?=[\n<]|\|>)"
)
_BRACKET_BEFORE = regex.compile(r"\s*[(（]\Z")
_BRACKET_AFTER = regex.compile(r"\s*[(（]")
_PLURALS = (
    (regex.compile(r"(?<=[^aeiou\W])y$"), "ies"),
    (regex.compile(r"(?<=[a-z](?:[sxz]|[cs]h))$"), "es"),
    (regex.compile(r"(?<=..[a-z]|[A-Z].*[A-Z0-9])$"), "s"),  # "As" is no plural of "A".
)


def spellings_of(text: str) -> list[str]:
    """Return the ways to write a term: as listed, in the plural, and with the other initial.

    A term in lower case may get a capital, and a phrase such as "Blue ticket" may lose its own.
    Nothing else changes case, so that "CAN" never matches "can", nor "Phoenix" the bird.
    Accents may be composed or decomposed.
    """
    plural = next((end.sub(new, text) for end, new in _PLURALS if end.search(text)), text)
    texts = [text, plural]
    if text.islower() or (" " in text and text[1].islower() and text[1:].islower()):
        texts += [each[0].swapcase() + each[1:] for each in texts]
    return list(dict.fromkeys([*texts, *map(_decomposed, texts)]))


def is_capitalized(term: Term, spelling: str) -> bool:
    """Return whether a spelling is a word with a capital that only a sentence's start explains."""
    return _decomposed(spelling)[0] != _decomposed(term.text)[0] and " " not in spelling


class Glossary:
    """The terms with a meaning of a stack of packs.

    Args:
        tokens: Each term's side ids, in order of precedence.

    Attributes:
        spellings: Each term with each of its `spellings_of`, in order of precedence.
    """

    def __init__(self, tokens: Mapping[Term, Sequence[SideToken]]) -> None:
        self._tokens = tokens
        # A listed term wins over another's plural or capital.
        self.spellings = [(term, term.text) for term in tokens]
        self.spellings += [(term, text) for term in tokens for text in spellings_of(term.text)[1:]]
        texts = (tuple(text.translate(_SAME_CHARACTERS)) for _, text in self.spellings)
        self._trie = Trie(enumerate(texts))

    def matches(self, texts: Sequence[str]) -> Iterator[tuple[int, int, int, Term]]:
        """Yield each use of a term in order: its text's index, its start, its end, the term."""
        stream = TokenStream.of_characters([text.translate(_SAME_CHARACTERS) for text in texts])
        merged = merge(stream.symbols, stream.edges, [self._trie])
        matches = np.flatnonzero(merged.ids >= 0)
        indices = stream.text_starts.searchsorted(merged.starts[matches], "right") - 1
        bounds = merged.starts[[matches, matches + 1]] - stream.text_starts[indices]
        for index, start, end, at in np.stack([indices, *bounds, merged.ids[matches]], 1).tolist():
            term, text = self.spellings[at]
            before = texts[index][max(0, start - _LOOK_BACK) : start]
            if not is_capitalized(term, text) or _SENTENCE_START.search(before):
                yield index, start, end, term

    def find(self, texts: Sequence[str]) -> dict[int, list[Mention]]:
        """Return the mentions that get side ids, by the index of each text that has any.

        A term that keeps its base tokens is explained once, as a writer would, and again only far
        on. So a reply that repeats it is encoded in the next turn just as the model wrote it.
        """
        found: dict[int, list[Mention]] = {}
        explained_until: dict[tuple[int, str], int] = {}
        for index, start, end, term in self.matches(texts):
            text, sides = texts[index], self._tokens[term]
            spellings = [side for side in sides if side.form]
            if not spellings:
                if _ROLE.match(text, start) or start < explained_until.get((index, term.text), 0):
                    continue
                explained_until[index, term.text] = start + _REMINDER_CHARACTERS
                if _is_spelled_out(term, text, start, end):
                    continue
            mention = Mention(start, end, spellings, sides[len(spellings) :])
            found.setdefault(index, []).append(mention)
        return found


def _is_spelled_out(term: Term, text: str, start: int, end: int) -> bool:
    """Return whether the text has "meaning (term" or "term (meaning".

    A meaning further on doesn't count, or a prompt's ids would depend on the answer to it.
    """
    gloss = term.gloss.rstrip(".。").casefold()
    reach = len(gloss) + _LOOK_BACK
    before, after = (
        text[max(0, start - reach) : start].casefold(),
        text[end : end + reach].casefold(),
    )
    opening, closing = _BRACKET_BEFORE.search(before), _BRACKET_AFTER.match(after)
    return bool(
        (opening and before.endswith(gloss, 0, opening.start()))
        or (closing and after.startswith(gloss, closing.end()))
    )


def _decomposed(text: str) -> str:
    return unicodedata.normalize("NFD", text)
