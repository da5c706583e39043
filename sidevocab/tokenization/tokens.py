"""Base tokens: a batch's as one flat `TokenStream`, and one text's as a list of `Token`s.

Matching and mining work on streams. Lists are slower, and are made only for offsets, for unknown
characters, and for terms that are found in the raw text.
"""

import sys
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer, pre_tokenizers

from sidevocab.terms import WORD_CHARACTER, Form, Subword

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

END = -1
"""The symbol that follows each text, so that no match runs on into the next."""

INNER_SHIFT = sys.maxunicode + 1
"""What is subtracted from an unknown character's symbol in the middle of a word."""

_WORD, _MARK = 1, 2  # Flags for a `WORD_CHARACTER`, and for a combining mark such as an accent.
_BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def to_symbol(subword: Subword) -> int:
    """Return a subword's symbol: a base id itself, or a number below `END` for a character."""
    if isinstance(subword, int):
        return subword
    symbol = END - 1 - ord(subword[-1])
    is_inside_a_word = len(subword) > 1
    return symbol - INNER_SHIFT if is_inside_a_word else symbol


def to_form(symbols: Sequence[int]) -> Form:
    """Return the subwords that the symbols of a stream stand for."""
    return tuple(symbol if symbol >= 0 else chr(END - 1 - symbol) for symbol in symbols)


def token_string(tokenizer: Tokenizer, form: Form) -> str:
    """Join the token strings of a form, without WordPiece's continuation prefixes."""
    prefix = getattr(tokenizer.model, "continuing_subword_prefix", None) or ""
    tokens = (each if isinstance(each, str) else tokenizer.id_to_token(each) for each in form)
    return "".join(token.removeprefix(prefix) or token for token in tokens)


def byte_level_name(text: str) -> str:
    """Return `text` as byte-level BPE writes a token, with a character for each UTF-8 byte."""
    return str(_BYTE_LEVEL.pre_tokenize_str(text)[0][0])


@dataclass(frozen=True)
class TokenStream:
    """The tokens of several texts, each text followed by `END`.

    A "symbol" is a token id, or a negative number for a character. An unknown token can be split
    into its characters, so that the usual matching finds terms inside it.

    Attributes:
        symbols: (symbols,) base ids, `END`, and the numbers below it for unknown characters.
        edges: (symbols,) whether there is a word boundary before each symbol. A term must start
            and end at one.
        text_starts: (texts + 1,) where each text starts, and where the last one ends.
    """

    symbols: Ints
    edges: Bools
    text_starts: Ints

    @classmethod
    def join(
        cls,
        texts: Sequence[str],
        symbols: Sequence[Sequence[int]],
        offsets: Sequence[Sequence[tuple[int, int]]],
    ) -> "TokenStream":
        """Make a stream from each text's symbols and their character offsets in that text."""
        flat_symbols, text_starts = _flatten(symbols)
        end_offsets = [(0, 0)]
        flat_offsets = chain.from_iterable(chain(row, end_offsets) for row in offsets)
        bounds = np.fromiter(chain.from_iterable(flat_offsets), np.int64, 2 * len(flat_symbols))

        text_sizes = np.array([len(text) + 1 for text in texts], dtype=np.int64)
        characters_before = np.repeat(text_sizes.cumsum() - text_sizes, np.diff(text_starts))
        starts = bounds[::2] + characters_before
        ends = bounds[1::2] + characters_before
        return cls._from_offsets(texts, flat_symbols, text_starts, starts, ends)

    @classmethod
    def join_bytes(
        cls, texts: Sequence[str], ids: Sequence[Sequence[int]], byte_counts: Ints
    ) -> "TokenStream | None":
        """Make a stream of byte-level tokens, whose offsets follow from their lengths.

        Args:
            texts: The texts.
            ids: The base ids of each text.
            byte_counts: (vocabulary + 1,) each token's length in bytes, then 1 for `END`.

        Returns:
            The stream, or None if the tokens don't add up to each text, as after a prefix space.
        """
        symbols, text_starts = _flatten(ids)
        encoded = [text.encode() for text in texts]
        token_sizes = byte_counts[symbols]
        byte_ends = token_sizes.cumsum()
        text_sizes = np.diff(byte_ends[text_starts[1:] - 1], prepend=0)
        if text_sizes.tolist() != [len(text) + 1 for text in encoded]:
            return None

        data = np.frombuffer(b"\n".join([*encoded, b""]), dtype=np.uint8)
        starts_character = (data & 0xC0) != 0x80  # In UTF-8, the other bytes are 0b10xxxxxx.
        characters_so_far = starts_character.cumsum()
        starts = characters_so_far[byte_ends - token_sizes] - 1
        ends = characters_so_far[byte_ends - 1]
        return cls._from_offsets(texts, symbols, text_starts, starts, ends)

    @classmethod
    def of_characters(cls, texts: Sequence[str]) -> "TokenStream":
        """Make a stream with a symbol for each character, for matching in raw text."""
        symbols = END - 1 - _code_points("\n".join([*texts, ""])).astype(np.int64)
        text_starts = np.cumsum([0, *(len(text) + 1 for text in texts)])
        symbols[text_starts[1:] - 1] = END
        starts = np.arange(len(symbols))
        return cls._from_offsets(texts, symbols, text_starts, starts, starts + 1)

    @classmethod
    def _from_offsets(
        cls, texts: Sequence[str], symbols: Ints, text_starts: Ints, starts: Ints, ends: Ints
    ) -> "TokenStream":
        """Find the edges. `starts` and `ends` are offsets into the texts as lines of one string."""
        flags = _character_flags()[_code_points("\n".join(texts) + "\n")]
        first_character, previous_character = flags[starts[1:]], flags[starts[1:] - 1]
        # Two tokens that share a word, an accent or a character have no edge between them.
        continues_word = (first_character & previous_character & _WORD) != 0
        starts_with_mark = (first_character & _MARK) != 0
        shares_character = starts[1:] < ends[:-1]

        edges = np.ones(len(symbols), dtype=np.bool_)
        edges[1:] = ~(continues_word | starts_with_mark | shares_character)
        edges[text_starts[:-1]] = True
        edges[text_starts[1:] - 1] = True
        return cls(symbols, edges, text_starts)

    @classmethod
    def concatenate(cls, streams: Sequence["TokenStream"]) -> "TokenStream":
        """Make one stream of the texts of several, in order."""
        lengths = np.concatenate([np.diff(stream.text_starts) for stream in streams])
        return cls(
            np.concatenate([stream.symbols for stream in streams]),
            np.concatenate([stream.edges for stream in streams]),
            np.concatenate([[0], lengths.cumsum()]),
        )

    def with_ends(self, ends: Sequence[Sequence[int]]) -> "TokenStream":
        """Replace each text's `END` with some symbols. Unless they are `END`, they join texts."""
        is_end = self.symbols == END
        counts = np.ones_like(self.symbols)
        counts[is_end] = list(map(len, ends))
        symbols = self.symbols.repeat(counts)
        symbols[is_end.repeat(counts)] = list(chain.from_iterable(ends))
        edges = np.zeros(len(symbols), dtype=np.bool_)
        edges[counts.cumsum() - counts] = self.edges
        return TokenStream(symbols, edges, np.append(0, np.flatnonzero(symbols == END) + 1))

    @property
    def token_count(self) -> int:
        """The number of symbols, not counting the `END` of each text."""
        text_count = len(self.text_starts) - 1
        return len(self.symbols) - text_count


class Token(NamedTuple):
    """One position of a `tokenizers.Encoding`.

    Attributes:
        symbol: The token id, or the negative symbol of an unknown character.
        text: The token string, or "" for a side id whose string isn't looked up yet.
        start: The offset of its first character in the text.
        end: The offset after its last character.
        word: The index of its word, as in `Encoding.word_ids`.
        resumes_unknown: Whether this character and the one before it were one unknown token.
    """

    symbol: int
    text: str
    start: int
    end: int
    word: int
    resumes_unknown: bool = False


class Mention(NamedTuple):
    """A term that was found in the raw text.

    Attributes:
        start: The offset of its first character.
        end: The offset after its last.
        id_of_form: The side id that replaces its base tokens, by form. If empty, they stay.
        meaning_ids: The side ids that follow it.
    """

    start: int
    end: int
    id_of_form: Mapping[Form, int]
    meaning_ids: Sequence[int] = ()


def tokens_of(encoding: Encoding) -> list[Token]:
    """Return an encoding's columns as one `Token` for each position."""
    fields = zip(encoding.ids, encoding.tokens, encoding.offsets, encoding.word_ids, strict=True)
    return [Token(id_, text, start, end, word) for id_, text, (start, end), word in fields]


def split_unknown(
    tokenizer: Tokenizer, unknown_id: int | None, text: str, encoding: Encoding
) -> list[Token]:
    """Return the tokens of `text`, with each unknown token split into its characters.

    All unknown characters share one id, so terms could not be told apart without this. An unknown
    token that is in the text literally, such as "[UNK]", is kept.
    """
    tokens = []
    for token in tokens_of(encoding):
        is_unknown = token.symbol == unknown_id
        if is_unknown and text[token.start : token.end] != tokenizer.id_to_token(token.symbol):
            tokens += _characters_of(tokenizer, text, token) or [token]
        else:
            tokens.append(token)
    return tokens


def splice(
    tokenizer: Tokenizer,
    special_ids: Collection[int],
    tokens: list[Token],
    mentions: Iterable[Mention],
) -> list[Token]:
    """Return a text's `tokens` with the side ids of its `mentions`, which are in order.

    A mention may start or end inside a base token. Only the rest of that token is tokenized again,
    so the other tokens are those of the whole text. A mention is ignored if it overlaps a special
    token, or would replace a side id from an earlier call.
    """
    done: list[Token] = []
    waiting = deque(tokens)
    for mention in mentions:
        while waiting and waiting[0].end <= mention.start:
            done.append(waiting.popleft())
        covered = []
        while waiting and waiting[0].start < mention.end:
            covered.append(waiting.popleft())
        has_side_id = mention.id_of_form and not all(token.text for token in covered)
        if not covered or has_side_id or any(token.symbol in special_ids for token in covered):
            waiting.extendleft(reversed(covered))
            continue

        place = covered[-1].end, covered[-1].end, covered[-1].word
        if mention.id_of_form:
            if done and _form_of([done[-1], *covered]) in mention.id_of_form:
                covered.insert(0, done.pop())  # The space before it is a token of its own.
            covered, after = _replace(tokenizer, covered, mention)
            waiting.extendleft(reversed(after))  # The next mention may start in these.
            place = covered[-1].start, covered[-1].end, covered[-1].word
        done += [*covered, *(Token(token_id, "", *place) for token_id in mention.meaning_ids)]
    return [*done, *waiting]


def _replace(
    tokenizer: Tokenizer, covered: list[Token], mention: Mention
) -> tuple[list[Token], list[Token]]:
    """Return the tokens up to and including the mention's own, and those after it."""
    first, last, form = covered[0], covered[-1], _form_of(covered)
    if form in mention.id_of_form:
        return [Token(mention.id_of_form[form], "", first.start, mention.end, first.word)], []

    whole = token_string(tokenizer, form)
    ids: dict[str, int] = {}
    for other, token_id in mention.id_of_form.items():
        ids.setdefault(token_string(tokenizer, other), token_id)
    inner = max((text for text in ids if text in whole), key=len, default=None)
    if inner is None:  # It has another kind of space, hyphen or apostrophe.
        nearest = max(ids, key=lambda text: SequenceMatcher(None, text, whole).ratio())
        return [Token(ids[nearest], "", mention.start, mention.end, first.word)], []

    def tokenize(text: str, start: int, end: int, word: int) -> list[Token]:
        subwords = tokenizer.model.tokenize(text) if text else []
        return [Token(subword.id, subword.value, start, end, word) for subword in subwords]

    before, _, after = whole.partition(inner)
    start = mention.start if before else first.start  # A form may hold the space before it.
    own = Token(ids[inner], "", start, mention.end, first.word)
    return (
        [*tokenize(before, first.start, mention.start, first.word), own],
        tokenize(after, mention.end, last.end, last.word),
    )


def _form_of(tokens: Iterable[Token]) -> Form:
    return to_form([token.symbol for token in tokens])


def _characters_of(tokenizer: Tokenizer, text: str, unknown: Token) -> list[Token]:
    """Return a token for each normalised character of an unknown token, except spaces."""
    normalizer = tokenizer.normalizer
    tokens: list[Token] = []
    for offset in range(unknown.start, unknown.end):
        normalized = normalizer.normalize_str(text[offset]) if normalizer else text[offset]
        for character in normalized.strip(" ▁"):
            symbol, resumes = to_symbol(character), bool(tokens)
            tokens.append(Token(symbol, character, offset, offset + 1, unknown.word, resumes))
    return tokens


def _flatten(rows: Sequence[Sequence[int]]) -> tuple[Ints, Ints]:
    """Return the rows in one array, each followed by `END`, and the bounds of the rows."""
    flat: list[int] = []
    starts = [0]
    for row in rows:
        flat += row
        flat.append(END)
        starts.append(len(flat))
    return np.fromiter(flat, np.int64, len(flat)), np.array(starts)


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32)


@cache
def _character_flags() -> NDArray[np.uint8]:
    """Return the `_WORD` and `_MARK` flags of every Unicode code point."""
    codes = np.arange(sys.maxunicode + 1, dtype=np.uint32)
    every_character = codes.tobytes().decode("utf-32-le", "surrogatepass")
    flags = np.zeros(len(codes), dtype=np.uint8)
    for pattern, flag in ((WORD_CHARACTER, _WORD), (r"\p{M}", _MARK)):
        for run in regex.finditer(f"{pattern}+", every_character, regex.V1):
            flags[run.start() : run.end()] |= flag
    return flags
