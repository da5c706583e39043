"""What could be a term: recurring runs of tokens, unknown characters, and abbreviations."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, repeat

import numpy as np
import regex

from sidevocab.building.mining.text import WindowedText
from sidevocab.readers.sources import Sources, is_recurring, recurring, warn_of_few_sources
from sidevocab.terms import MAX_TERM_CHARACTERS, Term, starts_word
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.matching import Trie
from sidevocab.tokenization.tokens import Bools, Ints

_MIN_USES = 4
_TOKENS_PER_USE = 100_000  # In a large corpus, a run must also occur once in this many tokens.
_MAX_TOKENS = 32
_FUNCTION_WORD_SHARE = 0.2  # Of the documents.

# Merging digits hurts arithmetic, and a line's layout is no part of a phrase.
_NOT_IN_A_TERM = regex.compile(r"\d|\p{Cc}|[^\S ]|  ")
_LETTER = regex.compile(r"\p{L}")
# Other punctuation parts two things that a token classifier would label apart.
_PHRASE = regex.compile(r"[\p{L}\p{M}]+(?:[-'’ ][\p{L}\p{M}]+)*")

# 2 to 10 characters that start with a letter and hold two capitals.
_ABBREVIATION = r"(?=[\w-]*\p{Lu}[\w-]*\p{Lu})\p{L}[\w-]{1,9}"
_AFTER_ITS_FULL_FORM = regex.compile(rf"\(({_ABBREVIATION})[);,]")
_BEFORE_ITS_FULL_FORM = regex.compile(rf"\b({_ABBREVIATION}) \(([^().;]{{5,120}})\)")
_LAST_CLAUSE = regex.compile(r"(?r)[^.;:()]*$")
_LOOK_BACK = 120
_STEM_CHARACTERS = 4


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """A run of base tokens that could become a term.

    Attributes:
        length: Its number of tokens.
        starts: (uses,) where it occurs in the stream, in order.
    """

    length: int
    starts: Ints


def find_candidates(text: WindowedText, base_encoder: BaseEncoder) -> Iterator[Candidate]:
    """Yield every frequent run of two or more tokens that starts and ends at a word boundary.

    Runs grow a token at a time, and only those that are still frequent are followed. The shortest
    candidates come first.
    """
    symbols, edges = text.stream.symbols, text.stream.edges
    warn_of_few_sources(text.divisions)
    is_usable, is_blank = _classify_tokens(symbols, base_encoder)
    min_uses = max(_MIN_USES, len(symbols) // _TOKENS_PER_USE)
    symbol_count = symbols.max() + 1

    def is_frequent(run_ids: Ints, starts: Ints) -> Bools:
        keep = (np.bincount(run_ids) >= min_uses)[run_ids]
        keep[keep] = is_recurring(run_ids[keep], text.document_at[starts[keep]], text.divisions)
        return keep

    # One entry for each occurrence. Occurrences of the same tokens have the same run id.
    starts = np.flatnonzero(edges & is_usable)
    run_ids = symbols[starts]
    for length in range(2, _MAX_TOKENS + 1):
        can_grow = is_usable[starts + length - 1]
        starts = starts[can_grow]
        # Number each distinct pair of a run and its next token, and group the occurrences by it.
        pairs = run_ids[can_grow] * symbol_count + symbols[starts + length - 1]
        order = np.argsort(pairs, kind="stable")
        starts, run_ids = starts[order], _starts_group(pairs[order]).cumsum() - 1
        keep = is_frequent(run_ids, starts)
        starts, run_ids = starts[keep], run_ids[keep]

        # A run that ends inside a word or on a space may grow on, but is no candidate itself.
        whole = np.flatnonzero(edges[starts + length] & ~is_blank[starts + length - 1])
        whole = whole[is_frequent(run_ids[whole], starts[whole])]
        groups = np.split(starts[whole], np.flatnonzero(_starts_group(run_ids[whole])))[1:]
        yield from (Candidate(length, occurrences) for occurrences in groups)


def _classify_tokens(symbols: Ints, base_encoder: BaseEncoder) -> tuple[Bools, Bools]:
    """Return for each symbol whether a term may hold it, and whether it is only white space."""
    # By token id. The extra last entry answers for `END`.
    is_usable, is_blank = np.zeros((2, symbols.max() + 2), dtype=np.bool_)
    for token_id in np.unique(symbols[symbols >= 0]).tolist():
        token = base_encoder.bare.decode([token_id], skip_special_tokens=False)
        is_special = token_id in base_encoder.special_ids
        is_usable[token_id] = not is_special and not _NOT_IN_A_TERM.search(token)
        is_blank[token_id] = not token.strip()
    return is_usable[symbols], is_blank[symbols]


def _starts_group(values: Ints) -> Bools:
    """Return whether each value is the first, or differs from the one before it."""
    return np.diff(values, prepend=-1) != 0


def texts_of(
    candidates: Iterable[Candidate], text: WindowedText, base_encoder: BaseEncoder
) -> dict[Candidate, str]:
    """Return the source text of each candidate that `is_readable`, in the candidates' order."""
    texts = dict.fromkeys(candidates, "")

    def window_of(run: Candidate) -> int:
        return int(text.stream.text_starts.searchsorted(run.starts[0], side="right")) - 1

    for window, runs in groupby(sorted(texts, key=window_of), window_of):
        offsets = base_encoder.offsets(text.windows[window])
        for run in runs:
            first = run.starts[0] - text.span(window).start
            (begin, _), (_, end) = offsets[first], offsets[first + run.length - 1]
            texts[run] = text.windows[window][begin:end].strip()
    return {run: excerpt for run, excerpt in texts.items() if is_readable(excerpt)}


def is_readable(text: str) -> bool:
    """Return whether a mined text may be a term: it has a letter, and no digits or layout."""
    has_letter = _LETTER.search(text) is not None
    return has_letter and len(text) <= MAX_TERM_CHARACTERS and not _NOT_IN_A_TERM.search(text)


def unit_terms(text: WindowedText, base_encoder: BaseEncoder, min_uses: float) -> list[Term]:
    """Return the words and phrases that one mask could stand for, with no "the" at either end."""
    symbols, edges = text.stream.symbols, text.stream.edges
    is_function_word = _function_words(text, base_encoder)

    def is_unit(run: Candidate) -> bool:
        first, last = run.starts[0], run.starts[0] + run.length - 1
        # Without a word boundary beside it, the token is only a part of a longer word.
        starts_loosely = is_function_word[symbols[first]] and edges[first + 1]
        ends_loosely = is_function_word[symbols[last]] and edges[last]
        return len(run.starts) >= min_uses and not (starts_loosely or ends_loosely)

    texts = texts_of(filter(is_unit, find_candidates(text, base_encoder)), text, base_encoder)
    return [Term(phrase) for phrase in dict.fromkeys(texts.values()) if _PHRASE.fullmatch(phrase)]


def _function_words(text: WindowedText, base_encoder: BaseEncoder) -> Bools:
    """Return for each base id whether it is in many documents, and in a script with spaces."""
    symbols, symbol_count = text.stream.symbols, text.stream.symbols.max() + 1
    # Each distinct pair of a document and a token, as one number.
    pairs = np.unique((text.document_at * symbol_count + symbols)[symbols >= 0])
    document_frequency = np.bincount(pairs % symbol_count)
    is_function_word = document_frequency > _FUNCTION_WORD_SHARE * (text.documents[-1] + 1)
    for token_id in np.flatnonzero(is_function_word).tolist():
        is_function_word[token_id] = starts_word(base_encoder.bare.decode([token_id]).strip())
    return is_function_word


def unknown_terms(text: WindowedText, base_encoder: BaseEncoder) -> list[Term]:
    """Return the recurring characters and words that are unknown to the base, commonest first."""
    unknown_id, places = base_encoder.unknown_id, []
    positions = np.flatnonzero(text.stream.symbols == unknown_id)
    for window in np.unique(text.stream.text_starts.searchsorted(positions, side="right") - 1):
        encoding = base_encoder.bare.encode(text.windows[window], add_special_tokens=False)
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id == unknown_id:
                span = text.windows[window][start:end].strip()
                # Unigram makes one token of a run of unknown characters. Each recurs far more.
                parts = [span] if starts_word(span) else list(span)
                places += [(int(text.documents[window]), part) for part in parts]
    shared = recurring(places, text.divisions)
    return [
        Term(span)
        for span, _ in Counter(span for _, span in places).most_common()
        if span in shared and span.isprintable() and len(span) <= MAX_TERM_CHARACTERS
    ]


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
    """Count the full forms that the documents give for each abbreviation."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for document in documents:
        pairs = _BEFORE_ITS_FULL_FORM.findall(document)
        for match in _AFTER_ITS_FULL_FORM.finditer(document):
            before = document[max(0, match.start() - _LOOK_BACK) : match.start()]
            clause = _LAST_CLAUSE.search(before)
            pairs.append((match[1], clause[0] if clause else ""))
        for abbreviation, text in pairs:
            if full_form := _full_form_in(text, abbreviation):
                counts[abbreviation][full_form] += 1
    return counts


def without_rare_forms(
    expansions: dict[str, str], documents: Sequence[str], divisions: Sequence[Sources]
) -> dict[str, str]:
    """Return the `expansions` whose full form occurs in as many sources as a mined term must.

    It counts wherever its words occur, with or without the abbreviation.
    """
    phrases = {form: tuple(_words(form)) for form in expansions.values()}
    if not phrases:
        return {}
    # Matching works on numbers, so here each word is one, and 0 is any other word or an end.
    distinct = list(dict.fromkeys(phrases.values()))
    ids = {word: number for number, word in enumerate(set(chain(*distinct)), 1)}
    trie = Trie(enumerate(tuple(ids[word] for word in phrase) for phrase in distinct))
    rows = [[*map(ids.get, _words(document), repeat(0)), 0] for document in documents]
    symbols, document_at = np.concatenate(rows), np.arange(len(rows)).repeat(list(map(len, rows)))
    shared = {
        distinct[index]
        for starts, _, found in trie.matches(symbols, np.ones(len(symbols), dtype=np.bool_))
        for index in np.unique(found[is_recurring(found, document_at[starts], divisions)])
    }
    return {short: form for short, form in expansions.items() if phrases[form] in shared}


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
    """Return whether `text` starts with the first of the letters, and has the rest in order."""
    rest = iter(text)  # `in` consumes an iterator, which enforces the order.
    return next(rest) == letters[0] and all(letter in rest for letter in letters[1:])


def _initials(text: str) -> list[str]:
    """Return the initials of all words, and of those that are longer than "and" or "of"."""
    return ["".join(word[0] for word in _words(text) if len(word) > least) for least in (0, 3)]
