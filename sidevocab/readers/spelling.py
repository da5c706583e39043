"""Differences that can't be seen between a listed term and the same words in running text."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace

import regex

from sidevocab.terms import MAX_TERM_CHARACTERS, Term

UNSPACED_LETTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
"""A pattern for a character of a script that has no spaces between words."""

_PARTED_BY_ZERO_WIDTH = r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_SHAPED_BY_JOINERS = r"[[\p{L}\p{M}]--[\p{Latin}\p{Greek}\p{Cyrillic}\p{Han}\u0300-\u036f]]"
_INVISIBLE = regex.compile(
    # These are a part of the spelling: in an emoji, in Persian or Hindi, and in Khmer or Thai.
    r"(?V1)(?P<kept>\u200d(?=\p{Extended_Pictographic})(?<=[\p{So}\p{Sk}\ufe0f].)"
    rf"|(?<={_SHAPED_BY_JOINERS})[\u200c\u200d]+(?=[\p{{L}}\p{{M}}])|(?<=\p{{ccc=Virama}})[\u200c\u200d]"
    rf"|(?<={_PARTED_BY_ZERO_WIDTH})\u200b(?={_PARTED_BY_ZERO_WIDTH}))"
    r"|[\u00ad\u034f\u200b-\u200d\u2060-\u2064\ufeff\p{Bidi_Control}]"
)


def visible(text: str) -> str:
    """Return `text` without stray invisible characters, with plain spaces and composed accents."""
    if text.isascii():
        return text
    text = " ".join(_INVISIBLE.sub(lambda match: match["kept"] or "", text).split())
    # Full NFC would also replace rare Han characters, and split letters of Indic scripts.
    return "".join(
        min(letter, unicodedata.normalize("NFC", letter), key=len)
        for letter in regex.findall(r"\X", text)
    )


def as_in_running_text(terms: Iterable[Term], documents: Sequence[str] = ()) -> list[Term]:
    """Return the terms made `visible`, with their accents decomposed if the documents' mostly are.

    An added token stays as it is, and so does an invisible character that is a term by itself.
    """
    is_decomposed = (
        sum(
            unicodedata.is_normalized("NFD", document) - unicodedata.is_normalized("NFC", document)
            for document in documents
        )
        > 0
    )
    respelled = []
    for term in terms:
        text = visible(term.text)
        if is_decomposed:
            text = unicodedata.normalize("NFD", text)
        is_usable = not term.is_added_token and 0 < len(text) <= MAX_TERM_CHARACTERS
        respelled.append(replace(term, text=text) if is_usable and text != term.text else term)
    return respelled
