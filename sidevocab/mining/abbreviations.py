"""Abbreviations, and the full forms that a text gives for them."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import regex

_SHORT = r"(?=[\w-]*\p{Lu}[\w-]*\p{Lu})\p{L}[\w-]{1,9}"
_AFTER_ITS_FULL_FORM = regex.compile(rf"\(({_SHORT})[);,]")
_BEFORE_ITS_FULL_FORM = regex.compile(rf"\b({_SHORT}) \(([^().;]{{5,120}})\)")
_CLAUSE = regex.compile(r"(?r)[^.;:()]*$")
_LOOK_BACK = 120


def full_forms(documents: Iterable[str]) -> dict[str, str]:
    """By abbreviation: its commonest full form, from "atrial fibrillation (AF)" or the reverse."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for document in documents:
        pairs = _BEFORE_ITS_FULL_FORM.findall(document)
        for match in _AFTER_ITS_FULL_FORM.finditer(document):
            clause = _CLAUSE.search(document[max(0, match.start() - _LOOK_BACK) : match.start()])
            pairs.append((match[1], clause[0] if clause else ""))
        for short, words in pairs:
            if full := _ending_that_spells(short, words):
                found[short][full] += 1
    return {short: forms.most_common(1)[0][0] for short, forms in found.items()}


def _ending_that_spells(short: str, text: str) -> str | None:
    """The fewest last words that hold the letters in order, and start with the first of them.

    This is the rule of Schwartz and Hearst (2003).
    """
    first, *rest = filter(str.isalnum, short.casefold())
    words = text.split()[-min(len(short) + 5, 2 * len(short)) :]
    for count in range(1, len(words) + 1):
        full = " ".join(words[-count:])
        letters = iter(full.casefold())
        if next(letters) == first and all(letter in letters for letter in rest):
            return full if len(full) > len(short) and short not in words[-count:] else None
    return None
