"""A list of a corpus's terms for people to read and edit. It needs the tokenizer alone."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, get_args

import regex
from transformers import PreTrainedTokenizerBase

from sidevocab.building.mining.abbreviations import full_forms, without_rare_forms
from sidevocab.building.mining.candidates import Candidate, find_candidates, is_readable
from sidevocab.building.mining.selection import most_saving
from sidevocab.building.mining.specificity import Specificity
from sidevocab.building.mining.text import WindowedText
from sidevocab.building.mining.units import unknown_terms
from sidevocab.building.mining.usage import with_usage
from sidevocab.errors import CorpusError, SideVocabError
from sidevocab.files import OutputKind, check_destination, user_path, write_file
from sidevocab.readers.corpus import Documents, sample_documents
from sidevocab.readers.sources import MIN_SOURCES, Sources, recurring, warn_of_few_sources
from sidevocab.readers.spreadsheets import as_csv
from sidevocab.terms import MAX_TERMS, Term, words_in
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.stream import TokenStream
from sidevocab.tokenization.tokenizer import PackTokenizer

Kind = Literal["phrases", "words", "characters", "abbreviations"]
Rank = Literal["savings", "specificity"]

_WINDOW_TOKENS = 256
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

    No model is run, so this doesn't weigh what a term would cost one. For a pack within a budget,
    let `build` mine.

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
        ordinary: Text from outside the domain, for specificity. Without it, the order of the
            tokenizer's ids stands in, except in scripts without spaces.

    Returns:
        The terms, the best first, and counts of the corpus's tokens with and without them.

    Raises:
        CorpusError: If the documents can't be read, or no term of this kind recurs in them.
        SideVocabError: If an option is out of range, `tokenizer` isn't one, or ranking by
            specificity needs `ordinary` text.
    """
    _check_arguments(tokenizer, size, kind, rank)
    base = getattr(tokenizer, "base_tokenizer", tokenizer)
    base_encoder = BaseEncoder(base)
    sample = sample_documents(documents)
    text = WindowedText.of(sample, base_encoder, _WINDOW_TOKENS)
    ordinary_sample = [] if ordinary is None else sample_documents(ordinary)
    specificity = Specificity(sample, ordinary_sample, base_encoder)
    if rank == "specificity" and not specificity.is_known:
        raise SideVocabError(
            "Ranking a script without spaces by specificity needs --ordinary text."
        )
    ranking = specificity if rank == "specificity" else None
    expansions = full_forms(sample)

    if kind == "characters":
        found = _recurring(sample, text.divisions, partial(_lacking_characters, base_encoder))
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
        words=sum(len(words_in(document)) for document in sample) or 1,
        unknown_tokens=int((text.stream.symbols == base_encoder.unknown_id).sum()),
        tokens_with_terms=_count_merged_tokens(text.windows, base, terms),
    )


def _check_arguments(tokenizer: PreTrainedTokenizerBase, size: int, kind: Kind, rank: Rank) -> None:
    if not (kind in get_args(Kind) and rank in get_args(Rank) and size in range(1, MAX_TERMS + 1)):
        raise SideVocabError(
            f"kind is one of {get_args(Kind)}, rank one of {get_args(Rank)}, and size from 1 to "
            f"{MAX_TERMS:,}."
        )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SideVocabError("Pass mine a tokenizer from AutoTokenizer, and then the documents.")


def _recurring(
    documents: Sequence[str], divisions: Sequence[Sources], find: Callable[[str], Iterable[str]]
) -> list[str]:
    """Return the strings that `find` gives for enough different sources, sorted."""
    warn_of_few_sources(divisions)
    places = ((index, text) for index, document in enumerate(documents) for text in find(document))
    return sorted(recurring(places, divisions))


def _lacking_characters(base_encoder: BaseEncoder, document: str) -> list[str]:
    return [
        character
        for character in set(document)
        if character.isprintable()
        and not character.isspace()
        and base_encoder.lacks_character(character)
    ]


def _abbreviations(expansions: dict[str, str], document: str) -> list[str]:
    return [word for word in regex.findall(r"[\w-]+", document) if word in expansions]


def _recurring_runs(
    text: WindowedText,
    base_encoder: BaseEncoder,
    size: int,
    kind: Kind,
    ranking: Specificity | None,
) -> list[str]:
    """Return the best words or phrases: over `size`, as longer ones will take the uses of some."""
    excerpts: dict[Candidate, str] = {}
    for run in find_candidates(text, base_encoder):
        excerpt = text.excerpt(run.starts[0], run.length, base_encoder)
        if is_readable(excerpt) and (kind != "words" or _WORD.fullmatch(excerpt)):
            excerpts[run] = excerpt

    def score(run: Candidate) -> tuple[float, int]:
        return _score(Term(excerpts[run], uses=len(run.starts)), ranking)

    if ranking is None:
        best = most_saving(list(excerpts), len(text.stream.symbols), 2 * size)
    else:
        best = sorted(excerpts, key=score, reverse=True)
    distinct = list(dict.fromkeys(excerpts[run] for run in best))
    return distinct[: 3 * size // 2 + 1]


def _best_terms(
    terms: list[Term], stream: TokenStream, size: int, ranking: Specificity | None
) -> list[Term]:
    """Return up to `size` of the terms that `stream` uses, with their counts, the best first."""
    for _ in range(2):  # What a term saves depends on which others stay.
        used = [term for term in with_usage(terms, stream) if term.uses]
        terms = sorted(used, key=partial(_score, ranking=ranking), reverse=True)[:size]
    return terms


def _score(term: Term, ranking: Specificity | None) -> tuple[float, int]:
    """Return a sort key: specificity if there is a `ranking`, or else savings, and then uses."""
    specificity = 0 if ranking is None else ranking.of(term.text) * math.log1p(term.uses)
    return specificity or term.tokens_saved, term.uses


def _finding(term: Term, base_encoder: BaseEncoder, specificity: Specificity) -> Finding:
    pieces = [
        base_encoder.bare.decode([token_id], skip_special_tokens=False).strip() or "␣"
        for token_id in base_encoder.base_ids(term, term.forms[0])
    ]
    score = specificity.of(term.text) if specificity.is_known else None
    return Finding(replace(term, frequency=term.uses), pieces, score)


def _count_merged_tokens(
    texts: Sequence[str], base: PreTrainedTokenizerBase, terms: Sequence[Term]
) -> int:
    tokenizer = PackTokenizer.over(base, len(base))
    tokenizer.backend_tokenizer.use_only(terms)
    return sum(
        len(tokenizer.encode(text, add_special_tokens=False, verbose=False)) for text in texts
    )
