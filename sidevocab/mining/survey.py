"""A list of a corpus's terms for people to read and edit. It needs the tokenizer alone."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import regex
from transformers import PreTrainedTokenizerBase

from sidevocab.data.corpus import sample_documents, source_numbers
from sidevocab.data.spreadsheets import as_csv
from sidevocab.errors import CorpusError, SideVocabError
from sidevocab.files import OutputKind, check_destination, write_file
from sidevocab.mining.abbreviations import full_forms
from sidevocab.mining.candidates import MIN_DOCUMENTS, Candidate, find_candidates, is_readable
from sidevocab.mining.selection import most_saving
from sidevocab.mining.specificity import Specificity
from sidevocab.mining.text import WindowedText
from sidevocab.mining.units import unknown_terms
from sidevocab.mining.usage import with_usage
from sidevocab.terms import MAX_TERMS, Term
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.scripts import words_in
from sidevocab.tokenization.tokenizer import PackTokenizer

Kind = Literal["phrases", "words", "characters", "abbreviations"]
Rank = Literal["savings", "specificity"]

_WINDOW_TOKENS = 256
_WORD = regex.compile(r"[\p{L}\p{M}]+(?:[-'’][\p{L}\p{M}]+)*")
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}

TERM_LIST_FILE = OutputKind("a term list", suffixes=tuple(_DELIMITERS))


class Finding(NamedTuple):
    term: Term
    pieces: list[str]
    specificity: float | None


@dataclass(frozen=True)
class Survey:
    """What `mine` found, and how well the base covers the corpus without it."""

    findings: list[Finding]
    tokens: int
    words: int
    """A character of a script without spaces counts as one."""
    unknown_tokens: int
    tokens_with_terms: int

    @property
    def terms(self) -> list[Term]:
        return [finding.term for finding in self.findings]

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """As a table that `read_terms` reads back unchanged."""
        check_destination(Path(path), TERM_LIST_FILE, overwrite=overwrite)
        header = "term", "count", "pieces", "tokens saved", "specificity", "full form"
        rows = [
            (
                t.text,
                t.uses,
                " | ".join(pieces),
                t.tokens_saved,
                "" if score is None else round(score, 1),
                t.full_form,
            )
            for t, pieces, score in self.findings
        ]
        table = as_csv([header, *rows], _DELIMITERS[Path(path).suffix.lower()])
        write_file(Path(path), table, overwrite=overwrite)


def mine(
    tokenizer: PreTrainedTokenizerBase,
    documents: Iterable[Any],
    *,
    size: int = 1000,
    kind: Kind = "phrases",
    rank: Rank = "savings",
    ordinary: Iterable[Any] | None = None,
) -> Survey:
    """The `size` best terms of a `kind`. `ordinary` text sharpens what counts as specific.

    >>> survey = sidevocab.mine(tokenizer, documents, kind="words", rank="specificity")
    >>> sidevocab.build(model, tokenizer, documents, terms=survey.terms)
    """
    if not (kind in get_args(Kind) and rank in get_args(Rank) and size in range(1, MAX_TERMS + 1)):
        raise SideVocabError(
            f"kind is one of {get_args(Kind)}, rank one of {get_args(Rank)}, and size from 1 to "
            f"{MAX_TERMS:,}."
        )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SideVocabError("Pass mine a tokenizer from AutoTokenizer, and then the documents.")
    base = getattr(tokenizer, "base_tokenizer", tokenizer)
    base_encoder, sample = BaseEncoder(base), sample_documents(documents)
    text = WindowedText.of(sample, base_encoder, _WINDOW_TOKENS)
    specificity = Specificity(
        sample, [] if ordinary is None else sample_documents(ordinary), base_encoder
    )
    if rank == "specificity" and not specificity.is_known:
        raise SideVocabError(
            "Ranking a script without spaces by specificity needs --ordinary text."
        )
    expansions = full_forms(sample)

    def merit(term: Term) -> tuple[float, int]:
        by_specificity = (
            specificity.of(term.text) * math.log1p(term.uses) if rank != "savings" else 0
        )
        return by_specificity or term.tokens_saved, term.uses

    if kind == "characters":
        found = _recurring(sample, lambda document: _strange_characters(document, base_encoder))
    elif kind == "abbreviations":
        found = _recurring(sample, lambda d: expansions.keys() & regex.findall(r"[\w-]+", d))
    else:
        found = [t.text for t in unknown_terms(text, base_encoder) if is_readable(t.text)]
        found += _runs(text, base_encoder, size, kind, merit if rank == "specificity" else None)

    stream = text.with_unknown_characters(base_encoder)
    terms = base_encoder.with_forms(
        Term(each, full_form=expansions.get(each, "")) for each in found
    )
    for _ in range(2):  # What a term saves depends on which others stay.
        used = [term for term in with_usage(terms, stream) if term.uses] if terms else []
        terms = sorted(used, key=merit, reverse=True)[:size]
    if not terms:
        raise CorpusError(
            f"The base splits no {kind} that recur in {MIN_DOCUMENTS} documents or more. "
            "Give more text, or look for another kind."
        )
    findings = [
        Finding(
            replace(t, frequency=t.uses),
            _pieces(t, base_encoder),
            specificity.of(t.text) if specificity.is_known else None,
        )
        for t in terms
    ]
    words = sum(len(words_in(document)) for document in sample)
    unknown = int((text.stream.symbols == base_encoder.unknown_id).sum())
    after = PackTokenizer.over(base, len(base))
    after.backend_tokenizer.use_only(terms)
    merged = sum(
        len(after.encode(w, add_special_tokens=False, verbose=False)) for w in text.windows
    )
    return Survey(findings, text.stream.token_count, words or 1, unknown, merged)


def _runs(
    text: WindowedText,
    base_encoder: BaseEncoder,
    size: int,
    kind: Kind,
    merit: Callable[[Term], Any] | None,
) -> list[str]:
    """More than `size`, since longer ones will take the uses of some."""
    texts: dict[int, str] = {}
    runs: list[Candidate] = []
    for run in find_candidates(text, base_encoder):
        excerpt = text.excerpt(run.starts[0], run.length, base_encoder)
        if is_readable(excerpt) and (kind != "words" or _WORD.fullmatch(excerpt)):
            texts[id(run)] = excerpt
            runs.append(run)
    if merit:
        runs.sort(key=lambda run: merit(Term(texts[id(run)], uses=len(run.starts))), reverse=True)
    else:
        runs = most_saving(runs, len(text.stream.symbols), 2 * size)
    return list(dict.fromkeys(texts[id(run)] for run in runs))[: 3 * size // 2 + 1]


def _recurring(documents: Sequence[str], find: Callable[[str], Iterable[str]]) -> list[str]:
    sources = defaultdict(set)
    for source, document in zip(source_numbers(documents), documents, strict=True):
        for each in find(document):
            sources[each].add(source)
    return sorted(each for each in sources if len(sources[each]) >= MIN_DOCUMENTS)


def _strange_characters(document: str, base_encoder: BaseEncoder) -> Iterator[str]:
    visible = (c for c in set(document) if c.isprintable() and not c.isspace())
    return filter(base_encoder.lacks_character, visible)


def _pieces(term: Term, base_encoder: BaseEncoder) -> list[str]:
    ids = base_encoder.base_ids(term, term.forms[0])
    return [base_encoder.bare.decode([i], skip_special_tokens=False).strip() or "␣" for i in ids]
