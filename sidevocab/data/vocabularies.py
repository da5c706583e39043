"""The word lists of other tools, each read by its own rules: WordPiece, SentencePiece and jieba."""

import logging
from collections.abc import Sequence
from pathlib import Path

import regex

from sidevocab.data.spelling import UNSPACED_LETTER
from sidevocab.data.spreadsheets import listing
from sidevocab.data.term_fields import Entry
from sidevocab.errors import TermError
from sidevocab.files import kind_of

logger = logging.getLogger(__name__)

_WORDPIECE_NON_WORD = regex.compile(r"##.+|\[(?:PAD|UNK|CLS|SEP|MASK|unused\d+)\]|</?[A-Za-z]+>")
# Without the mark, a piece is the rest of a word, unless its script has no spaces.
_SENTENCEPIECE_WORD = regex.compile(rf"▁+[^▁].*|{UNSPACED_LETTER}.*")
_JIEBA_TAG = (
    r"eng|nrfg|nrt|n[grstzw]|a[dgn]|d[fg]|m[gq]|r[grz]|tg|u[dgjlvz]|v[dginq]|zg|[a-vxyz]|userword"
)
_JIEBA_LINE = regex.compile(rf"(?P<word>.+?)(?: (?P<count>\d+))?(?: (?P<tag>{_JIEBA_TAG}))?")
_ENDS_IN_HAN = regex.compile(r"\p{Han}$")
_LONGEST_LINE = 300


def vocabulary_entries(lines: Sequence[tuple[int, str]], path: Path) -> list[Entry] | None:
    """Return the words of another tool's list, or None if the file isn't one.

    Args:
        lines: The lines that aren't blank, stripped, each after its number.
        path: The file.

    Raises:
        TermError: If it is unclear whether the file is a jieba dictionary.
    """
    kind = kind_of(path)
    if kind == ".vocab":
        pieces = [(number, line.split("\t")[0]) for number, line in lines]
        is_word = [bool(_SENTENCEPIECE_WORD.fullmatch(piece)) for _, piece in pieces]
        return _whole_words(pieces, is_word, path)
    if kind not in (".csv", ".tsv", ".md") and not any("\t" in line for _, line in lines):
        has_inner_pieces = any(regex.match(r"##\w", line) for _, line in lines)
        has_unknown = {"[UNK]", "[PAD]"} <= {line for _, line in lines}
        if has_unknown or (has_inner_pieces and "vocab" in path.name.lower()):
            is_word = [not _WORDPIECE_NON_WORD.fullmatch(line) for _, line in lines]
            return _whole_words(lines, is_word, path)
        return _jieba_entries(lines, path)
    return None


def _whole_words(
    pieces: Sequence[tuple[int, str]], is_word: Sequence[bool], path: Path
) -> list[Entry]:
    words: dict[str, int] = {}
    skipped = []
    for (number, piece), keep in zip(pieces, is_word, strict=True):
        if keep and piece.isprintable():
            words.setdefault(piece.replace("▁", " ").strip(), number)
        else:
            skipped.append(piece)
    if skipped:
        logger.warning("%s: skipped special tokens and parts of words: %s.", path, listing(skipped))
    return [(f"Line {number}", word) for word, number in words.items()]


def _jieba_entries(lines: Sequence[tuple[int, str]], path: Path) -> list[Entry] | None:
    """Read lines of a word, then perhaps a frequency, then perhaps a part of speech."""
    if any(len(line) > _LONGEST_LINE for _, line in lines):
        return None
    parsed = [(at, match) for at, line in lines if (match := _JIEBA_LINE.fullmatch(line))]
    annotated = [
        match
        for _, match in parsed
        if (match["count"] or match["tag"]) and _ENDS_IN_HAN.search(match["word"])
    ]
    # A number or one letter alone may be a part of a name, as in 波音 747 and 维生素 c.
    is_tagged = any(len(match["tag"] or "") > (not match["count"]) for match in annotated)
    if not (is_tagged or 2 * len(annotated) >= len(lines) or kind_of(path) == ".dict"):
        if annotated:
            raise TermError(
                f"{annotated[0][0]!r} could be one term, or a line of a jieba dictionary. For "
                "whole lines, pass --terms-column 1 (column=1). For jieba, name the file .dict."
            )
        return None
    logger.warning(
        "%s: reading a jieba dictionary. For whole lines, pass --terms-column 1 (column=1).", path
    )
    return [
        (f"Line {number}", {"term": match["word"], "frequency": match["count"]})
        for number, match in parsed
    ]
