"""Normaliser steps with which a plain tokenizer finds an encoder's terms that have a meaning.

They run first, while the text has its letter case. Each puts placeholders in the place of one
spelling: one for the term's own id, and one for each meaning id. Those are then found as terms are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tokenizers import Regex, decoders, normalizers

from sidevocab.errors import ExportError
from sidevocab.exporting.patterns import PLACEHOLDER, literal
from sidevocab.terms import WORD_CHARACTER, Form, Term, starts_word
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.mentions import ALIKE, SENTENCE_START, Glossary, is_capitalized
from sidevocab.tokenization.term_index import TermIndex

MAX_TERMS = 1000
"""Each spelling is a pass over every text, and over every added token when the export loads."""

_OPEN, _CLOSE = PLACEHOLDER


@dataclass
class Placeholders:
    """What a plain tokenizer needs for the terms with a meaning.

    Attributes:
        ids: The side id of each placeholder, with any space before it that the id holds.
        encoding: The steps that put them into a text.
        decoding: The steps that turn them back into the terms' text.
    """

    ids: dict[str, int] = field(default_factory=dict)
    encoding: list[normalizers.Normalizer] = field(default_factory=list)
    decoding: list[decoders.Decoder] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        active: Sequence[TermIndex],
        base_encoder: BaseEncoder,
        surface_of: Callable[[Term, Form], str | None],
    ) -> "Placeholders":
        """Return those of the active packs. `surface_of` gives a form's normalised text."""
        ids = {term: own for index in reversed(active) for term, own in index.meanings.items()}
        terms = list(dict.fromkeys(term for index in active for term in index.meanings))
        if len(terms) > MAX_TERMS:
            raise ExportError(
                f"An export holds the meanings of at most {MAX_TERMS:,} terms, since its tokenizer "
                "slows with each. Split the glossary, or serve the pack with sidevocab."
            )
        found, spellings = cls(), Glossary(dict.fromkeys(terms, ())).spellings
        for term, text in sorted(spellings, key=lambda spelling: -len(spelling[1])):
            spelled, by_form = (
                replace(term, text=text),
                dict(zip(term.forms, ids[term], strict=True)),
            )
            surfaces = {
                surface: by_form[form]
                for form in reversed(base_encoder.forms(spelled))
                if (surface := surface_of(spelled, form))
            }
            if not surfaces:
                continue
            own = _placeholder(min(surfaces.values()))
            followers = {_placeholder(i): i for i in ids[term][sum(map(bool, term.forms)) :]}
            found.ids |= {" " * s.startswith(" ") + own: i for s, i in surfaces.items()} | followers
            pattern = Regex(_pattern(term, text))
            found.encoding.append(normalizers.Replace(pattern, own + "".join(followers)))
            found.decoding.append(decoders.Replace(own, next(iter(surfaces)).strip()))
        if terms:  # WordPiece puts a space before any token that doesn't continue a word.
            any_other = Regex(f"{_OPEN}[0-9]+{_CLOSE}")
            found.decoding.append(decoders.Replace(any_other, base_encoder.continuation))
        return found


def _placeholder(token_id: int) -> str:
    return f"{_OPEN}{token_id}{_CLOSE}"


def _pattern(term: Term, text: str) -> str:
    """Return a pattern for one spelling of a term, where `Glossary.matches` would find it."""
    alike = {c: f"[{literal(c + others)}]" for c, others in ALIKE.items()}
    body = "".join(alike.get(character) or literal(character) for character in text)
    before = f"(?<!{WORD_CHARACTER})(?<!{_OPEN})" if starts_word(text) else ""
    after = f"(?!{WORD_CHARACTER})" if starts_word(text[-1]) else ""
    opening = rf"{SENTENCE_START}\K" if is_capitalized(term, text) else ""
    return opening + before + body + after
