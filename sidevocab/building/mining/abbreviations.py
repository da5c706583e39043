"""Abbreviations, and the full forms that a text gives for them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import regex

from sidevocab.readers.sources import Sources, recurring

# 2 to 10 characters that start with a letter and hold two capitals.
_ABBREVIATION = r"(?=[\w-]*\p{Lu}[\w-]*\p{Lu})\p{L}[\w-]{1,9}"
_AFTER_ITS_FULL_FORM = regex.compile(rf"\(({_ABBREVIATION})[);,]")
_BEFORE_ITS_FULL_FORM = regex.compile(rf"\b({_ABBREVIATION}) \(([^().;]{{5,120}})\)")
_LAST_CLAUSE = regex.compile(r"(?r)[^.;:()]*$")
_LOOK_BACK = 120
_STEM_CHARACTERS = 4


def full_forms(documents: Iterable[str]) -> dict[str, str]:
    """Return each abbreviation's commonest full form, as in "atrial fibrillation (AF)".

    The reverse order, "AF (atrial fibrillation)", counts too.
    """
    return {short: forms.most_common(1)[0][0] for short, forms in _spelled_out(documents).items()}


def unambiguous_full_forms(documents: Iterable[str]) -> dict[str, str]:
    """Return the `full_forms` of the abbreviations that are spelled out in one sense alone."""
    found = {}
    for short, forms in _spelled_out(documents).items():
        # Word stems make one sense of "randomised trials" and "Randomized Trial".
        senses = {tuple(word[:_STEM_CHARACTERS] for word in _words(form)) for form in forms}
        if len(senses) == 1:
            found[short] = forms.most_common(1)[0][0]
    return found


def _spelled_out(documents: Iterable[str]) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for document in documents:
        pairs = _BEFORE_ITS_FULL_FORM.findall(document)
        for match in _AFTER_ITS_FULL_FORM.finditer(document):
            before = document[max(0, match.start() - _LOOK_BACK) : match.start()]
            clause = _LAST_CLAUSE.search(before)
            pairs.append((match[1], clause[0] if clause else ""))
        for abbreviation, text in pairs:
            full_form = _full_form_in(text, abbreviation)
            if full_form:
                counts[abbreviation][full_form] += 1
    return counts


def without_rare_forms(
    expansions: dict[str, str], documents: Sequence[str], divisions: Sequence[Sources]
) -> dict[str, str]:
    """Return the `expansions` whose full form occurs in as many sources as a mined term must.

    It counts wherever its words occur, with or without the abbreviation.
    """
    keys = {form: " ".join(_words(form)) for form in expansions.values()}
    wanted = set(keys.values())
    lengths = defaultdict(set)  # Of the forms, in words, by their first word.
    for key in wanted:
        lengths[key.partition(" ")[0]].add(key.count(" ") + 1)

    def places() -> Iterator[tuple[int, str]]:
        for index, words in enumerate(map(_words, documents if wanted else ())):
            for start, word in enumerate(words):
                for length in lengths.get(word, ()):
                    if (phrase := " ".join(words[start : start + length])) in wanted:
                        yield index, phrase

    widespread = recurring(places(), divisions)
    return {short: form for short, form in expansions.items() if keys[form] in widespread}


def _words(text: str) -> list[str]:
    return regex.findall(r"\w+", text.casefold())


def _full_form_in(text: str, abbreviation: str) -> str | None:
    """Return the fewest last words whose initials, or failing that whose letters, spell it.

    The rule for letters is that of Schwartz and Hearst (2003). Alone, it takes "ASIA" for
    "Association" after "American Spinal Injury Association".
    """
    max_words = min(len(abbreviation) + 5, 2 * len(abbreviation))
    words = text.split()[-max_words:]
    letters = "".join(filter(str.isalnum, abbreviation.casefold()))
    endings = [" ".join(words[-count:]) for count in range(1, len(words) + 1)]
    holding = [ending for ending in endings if _holds(ending.casefold(), letters)]
    best = min(holding, key=lambda ending: letters not in _initials(ending), default="")
    return best if len(best) > len(abbreviation) and abbreviation not in best.split() else None


def _holds(text: str, letters: str) -> bool:
    rest = iter(text)  # `in` consumes an iterator, which enforces the order.
    return next(rest) == letters[0] and all(letter in rest for letter in letters[1:])


def _initials(text: str) -> list[str]:
    """Return the initials of all words, and of those that are longer than "and" or "of"."""
    return ["".join(word[0] for word in _words(text) if len(word) > least) for least in (0, 3)]
