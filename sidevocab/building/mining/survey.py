"""`mine`: a list of a corpus's terms for people to edit. It needs only the tokenizer."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, get_args

import regex
from transformers import PreTrainedTokenizerBase

from sidevocab.building.mining.candidates import (
    find_candidates,
    full_forms,
    is_readable,
    texts_of,
    unknown_terms,
    without_rare_forms,
)
from sidevocab.building.mining.selection import most_saving
from sidevocab.building.mining.text import WindowedText, with_usage
from sidevocab.errors import CorpusError, SideVocabError
from sidevocab.files import OutputKind, check_destination, user_path, write_file
from sidevocab.readers.corpus import sample_documents
from sidevocab.readers.documents import Documents
from sidevocab.readers.sources import MIN_SOURCES, Sources, recurring, warn_of_few_sources
from sidevocab.readers.tables import as_csv
from sidevocab.terms import MAX_TERMS, Term, starts_unspaced, words_in
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.tokenization.tokens import TokenStream

Kind = Literal["phrases", "words", "characters", "abbreviations"]
Rank = Literal["savings", "specificity"]

_WINDOW_TOKENS = 256
_ZIPF_SHARE = 0.1  # Of a language's running words, the nth commonest makes up about this over n.
_PRIOR_WORDS = 20_000
_WORD = regex.compile(r"[\p{L}\p{M}]+(?:[-'’][\p{L}\p{M}]+)*")
_COLUMNS = "term", "count", "pieces", "tokens saved", "specificity", "full form"
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}

TERM_LIST_FILE = OutputKind("a term list", suffixes=tuple(_DELIMITERS), is_private=True)


class Finding(NamedTuple):
    """One term that `mine` found.

    Attributes:
        term: The term, with its `uses` and `tokens_saved` in the corpus, its uses again as its
            `frequency`, and any `full_form` that enough sources hold.
        pieces: The text of each base token that it replaces. "␣" stands for a space alone.
        specificity: How much more the corpus uses its words than other text does, as a natural
            logarithm. It is None for a script without spaces, unless `ordinary` text was given.
    """

    term: Term
    pieces: list[str]
    specificity: float | None


@dataclass(frozen=True)
class Survey:
    """What `mine` found, and how well the base covers the corpus without it.

    The counts are of the corpus's distinct documents, or of a sample if they exceed 16 MB.

    Attributes:
        findings: The terms and what is known of them, the best first.
        tokens: The number of base tokens.
        words: The number of words, at least 1. A character of a script without spaces is one.
        unknown_tokens: How many of the base tokens are the unknown token.
        tokens_with_terms: The number of tokens once all the terms are merged.
    """

    findings: list[Finding]
    tokens: int
    words: int
    unknown_tokens: int
    tokens_with_terms: int

    @property
    def terms(self) -> list[Term]:
        """The terms alone, the best first, as `build` and `Pack.from_terms` take them."""
        return [finding.term for finding in self.findings]

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a table of the findings, to edit in a spreadsheet and read with `read_terms`.

        Args:
            path: A .csv file, or a .tsv or .txt file for tabs.
            overwrite: Whether to replace a file that exists.

        Raises:
            FileError: If the path has another suffix, exists without `overwrite`, lies in a pack
                or an export, or can't be written.
        """
        path = user_path(path)
        check_destination(path, TERM_LIST_FILE, overwrite=overwrite)
        rows: list[Sequence[object]] = [_COLUMNS]
        for term, pieces, specificity in self.findings:
            score = "" if specificity is None else round(specificity, 1)
            spelling = " | ".join(pieces)
            rows.append((term.text, term.uses, spelling, term.tokens_saved, score, term.full_form))
        write_file(path, as_csv(rows, _DELIMITERS[path.suffix.lower()]), overwrite=overwrite)


def mine(
    tokenizer: PreTrainedTokenizerBase,
    documents: Documents,
    *,
    size: int = 1000,
    kind: Kind = "phrases",
    rank: Rank = "savings",
    ordinary: Documents | None = None,
) -> Survey:
    """List the terms that recur in a corpus and that the tokenizer splits up.

    No model is run, so this ignores how much a term would raise its loss. To limit that, let
    `build` mine.

    >>> survey = sidevocab.mine(tokenizer, documents, kind="words", rank="specificity")
    >>> sidevocab.build(model, tokenizer, documents, terms=survey.terms)

    Args:
        tokenizer: The base tokenizer. Of a `PackTokenizer`, only the base is used.
        documents: The domain's text: strings, records, a dataset, a data frame or a `Path`.
        size: The most terms to list, from 1 to 200,000.
        kind: "phrases" (with words), "words", "abbreviations" that the text spells out, or
            "characters" that the base reads as its unknown token or as bytes.
        rank: "savings" for the tokens that a term saves, or "specificity" for how much more the
            corpus uses its words than other text does.
        ordinary: Out-of-domain text, for specificity. Without it, the order of the tokenizer's
            ids stands in, except in scripts without spaces.

    Returns:
        The terms, the best first, and counts of the corpus's tokens with and without them.

    Raises:
        CorpusError: If the documents can't be read, or no term of this kind recurs in them.
        SideVocabError: If an option is out of range, `tokenizer` isn't one, or ranking by
            specificity needs `ordinary` text.
    """
    if not (kind in get_args(Kind) and rank in get_args(Rank) and size in range(1, MAX_TERMS + 1)):
        raise SideVocabError(
            f"kind is one of {get_args(Kind)}, rank one of {get_args(Rank)}, and size from 1 to "
            f"{MAX_TERMS:,}."
        )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SideVocabError("Pass mine a tokenizer from AutoTokenizer, and then the documents.")
    base = getattr(tokenizer, "base_tokenizer", tokenizer)
    base_encoder = BaseEncoder(base)
    sample = sample_documents(documents)
    text = WindowedText.of(sample, base_encoder, _WINDOW_TOKENS)
    ordinary_sample = [] if ordinary is None else sample_documents(ordinary)
    specificity = _Specificity(sample, ordinary_sample, base_encoder)
    if rank == "specificity" and not specificity.is_known:
        raise SideVocabError(
            "Ranking a script without spaces by specificity needs --ordinary text."
        )
    ranking = specificity if rank == "specificity" else None
    expansions = full_forms(sample)

    if kind == "characters":
        found = _recurring(sample, text.divisions, partial(_unknown_characters, base_encoder))
    elif kind == "abbreviations":
        found = _recurring(sample, text.divisions, partial(_abbreviations, expansions))
    else:
        found = [term.text for term in unknown_terms(text, base_encoder) if is_readable(term.text)]
        found += _recurring_runs(text, base_encoder, size, kind, ranking)

    expansions = without_rare_forms(expansions, sample, text.divisions)
    candidates = [Term(phrase, full_form=expansions.get(phrase, "")) for phrase in found]
    stream = text.with_unknown_characters(base_encoder)
    terms = _best_terms(base_encoder.with_forms(candidates), stream, size, ranking)
    if not terms:
        raise CorpusError(
            f"The base splits no {kind} that recur in {MIN_SOURCES} {text.divisions[-1].name} or "
            "more. Give more text, or look for another kind."
        )
    return Survey(
        findings=[_finding(term, base_encoder, specificity) for term in terms],
        tokens=text.stream.token_count,
        words=specificity.word_count or 1,
        unknown_tokens=int((text.stream.symbols == base_encoder.unknown_id).sum()),
        tokens_with_terms=_count_merged_tokens(text.windows, base, terms),
    )


class _Specificity:
    """Scores a term by the log ratio of its words' frequencies in the domain and elsewhere.

    A tokenizer's ids follow the frequencies in its own corpus, so they give a prior for the
    out-of-domain text, `ordinary`, which may be empty.

    Attributes:
        word_count: The number of words in the documents.
        is_known: Whether the scores mean anything. A script without spaces needs `ordinary`,
            since its characters are numbered by code point, or split into bytes.
    """

    def __init__(
        self, documents: Iterable[str], ordinary: Sequence[str], base_encoder: BaseEncoder
    ) -> None:
        self._domain = _count_words(documents)
        self.word_count = self._domain.total()
        self._ordinary = _count_words(ordinary)
        self._ordinary_total = self._ordinary.total()
        self._base_encoder = base_encoder
        self._scores: dict[str, float] = {}
        unspaced = sum(count for word, count in self._domain.items() if starts_unspaced(word))
        self.is_known = bool(ordinary) or unspaced < self.word_count / 2

    def of(self, text: str) -> float:
        """Return the mean score, in nats, of a phrase's less specific end and its best word."""
        scores = [self._of_word(word) for word in words_in(text)] or [0.0]
        return (min(scores[0], scores[-1]) + max(scores)) / 2

    def _of_word(self, word: str) -> float:
        folded = word.casefold()
        if folded not in self._scores:
            prior = _PRIOR_WORDS * _ZIPF_SHARE / min(self._rank(folded), self._rank(word))
            elsewhere = (self._ordinary[folded] + prior) / (self._ordinary_total + _PRIOR_WORDS)
            in_domain = (self._domain[folded] or 1) / self.word_count
            self._scores[folded] = math.log(in_domain / elsewhere)
        return self._scores[folded]

    def _rank(self, word: str) -> int:
        """Estimate a word's rank by frequency from its id. One with no id of its own is rare."""
        ids = self._base_encoder.known_ids(word)
        return ids[0] + 1 if len(ids) == 1 else 2 * self._base_encoder.bare.get_vocab_size()


def _count_words(documents: Iterable[str]) -> Counter[str]:
    return Counter(word for document in documents for word in words_in(document.casefold()))


def _recurring(
    documents: Sequence[str], divisions: Sequence[Sources], find: Callable[[str], Iterable[str]]
) -> list[str]:
    """Return the strings that `find` gives for enough different sources, sorted."""
    warn_of_few_sources(divisions)
    places = ((index, text) for index, document in enumerate(documents) for text in find(document))
    return sorted(recurring(places, divisions))


def _unknown_characters(base_encoder: BaseEncoder, document: str) -> Iterable[str]:
    printed = (letter for letter in set(document) if letter.isprintable() and not letter.isspace())
    return filter(base_encoder.lacks_character, printed)


def _abbreviations(expansions: dict[str, str], document: str) -> Iterable[str]:
    return expansions.keys() & regex.findall(r"[\w-]+", document)


def _recurring_runs(
    text: WindowedText, encoder: BaseEncoder, size: int, kind: Kind, ranking: _Specificity | None
) -> list[str]:
    """Return the best words or phrases: over `size`, as longer ones will take the uses of some."""
    texts = texts_of(find_candidates(text, encoder), text, encoder)
    runs = [run for run in texts if kind != "words" or _WORD.fullmatch(texts[run])]
    if ranking is None:
        runs = most_saving(runs, len(text.stream.symbols), 2 * size)
    else:
        scores = {run: _score(Term(texts[run], uses=len(run.starts)), ranking) for run in runs}
        runs.sort(key=scores.__getitem__, reverse=True)
    return list(dict.fromkeys(texts[run] for run in runs))[: 3 * size // 2 + 1]


def _best_terms(
    terms: list[Term], stream: TokenStream, size: int, ranking: _Specificity | None
) -> list[Term]:
    """Return up to `size` of the terms that `stream` uses, with their counts, the best first."""
    for _ in range(2):  # What a term saves depends on which others stay.
        used = [term for term in with_usage(terms, stream) if term.uses]
        terms = sorted(used, key=partial(_score, ranking=ranking), reverse=True)[:size]
    return terms


def _score(term: Term, ranking: _Specificity | None) -> tuple[float, int]:
    """Return a sort key: specificity if there is a `ranking`, or else savings, and then uses."""
    specificity = 0 if ranking is None else ranking.of(term.text) * math.log1p(term.uses)
    return specificity or term.tokens_saved, term.uses


def _finding(term: Term, base_encoder: BaseEncoder, specificity: _Specificity) -> Finding:
    pieces = [
        base_encoder.bare.decode([token_id], skip_special_tokens=False).strip() or "␣"
        for token_id in base_encoder.base_ids(term, term.forms[0])
    ]
    score = specificity.of(term.text) if specificity.is_known else None
    return Finding(replace(term, frequency=term.uses), pieces, score)


def _count_merged_tokens(
    texts: Sequence[str], base: PreTrainedTokenizerBase, terms: Sequence[Term]
) -> int:
    """Return the length of the texts under a pack's tokenizer that merges the terms."""
    tokenizer = PackTokenizer.over(base, len(base))
    tokenizer.backend_tokenizer.use_only(terms)
    return sum(
        len(tokenizer.encode(text, add_special_tokens=False, verbose=False)) for text in texts
    )
