"""Rewriting a text's base tokens before matching, for unknown characters and control terms.

Most texts need neither, and never come here.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import regex
from tokenizers import Encoding, Tokenizer

from sidevocab.terms import Form
from sidevocab.tokenization.stream import to_form, to_symbol


class Token(NamedTuple):
    """One position of a `tokenizers.Encoding`.

    Attributes:
        symbol: The token id, or the negative symbol of an unknown character.
        text: The token string.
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


def tokens_of(encoding: Encoding) -> list[Token]:
    """Return an encoding's columns as one `Token` for each position."""
    rows = zip(encoding.ids, encoding.tokens, encoding.offsets, encoding.word_ids, strict=True)
    return [Token(token_id, text, start, end, word) for token_id, text, (start, end), word in rows]


def split_unknown(
    tokenizer: Tokenizer, unknown_id: int | None, text: str, encoding: Encoding
) -> list[Token]:
    """Return the tokens of `text`, with each unknown token split into its characters.

    All unknown characters share one id, so terms could not be told apart without this. An unknown
    token that the text itself spells out, such as a literal "[UNK]", is kept.
    """
    tokens = []
    for token in tokens_of(encoding):
        is_unknown = token.symbol == unknown_id
        if is_unknown and text[token.start : token.end] != tokenizer.id_to_token(token.symbol):
            tokens += _characters_of(tokenizer, text, token) or [token]
        else:
            tokens.append(token)
    return tokens


def _characters_of(tokenizer: Tokenizer, text: str, unknown: Token) -> list[Token]:
    """Return a token for each normalised character under an unknown token, less any spaces."""
    normalizer = tokenizer.normalizer
    tokens: list[Token] = []
    for offset in range(unknown.start, unknown.end):
        normalized = normalizer.normalize_str(text[offset]) if normalizer else text[offset]
        for character in normalized.strip(" ▁"):
            symbol, resumes = to_symbol(character), bool(tokens)
            tokens.append(Token(symbol, character, offset, offset + 1, unknown.word, resumes))
    return tokens


class ControlInserter:
    """Puts the ids of control terms among base tokens.

    Like an added token, a control term is matched on the raw text, even inside a base token.

    Args:
        controls: The side id and the form of each control term, by its text.
        tokenizer: The base's Rust tokenizer.
        special_ids: The base's special tokens. A match that overlaps one is ignored.
        run_text: Joins the token strings of a form, as `BaseEncoder.run_text` does.
    """

    def __init__(
        self,
        controls: Mapping[str, tuple[int, Form]],
        tokenizer: Tokenizer,
        special_ids: Collection[int],
        run_text: Callable[[Form], str],
    ) -> None:
        self._controls = controls
        self._tokenizer = tokenizer
        self._special_ids = special_ids
        self._run_text = run_text
        self._pattern = regex.compile(r"\L<texts>", texts=list(controls))

    def occurs_in(self, text: str) -> bool:
        """Return whether `text` holds any of the control terms."""
        return self._pattern.search(text) is not None

    def insert(self, text: str, tokens: list[Token]) -> list[Token]:
        """Return the `tokens` of `text` with one token in the place of each control term."""
        done: list[Token] = []
        waiting = deque(tokens)
        for match in self._pattern.finditer(text):
            start, end = match.span()
            while waiting and waiting[0].end <= start:
                done.append(waiting.popleft())
            covered = []
            while waiting and waiting[0].start < end:
                covered.append(waiting.popleft())
            if not covered or any(token.symbol in self._special_ids for token in covered):
                waiting.extendleft(reversed(covered))
                continue

            token_id, form = self._controls[match[0]]
            before, after = self._leftovers(covered, form, start, end)
            done += [*before, Token(token_id, match[0], start, end, covered[0].word)]
            waiting.extendleft(reversed(after))  # The next match may start in these.
        return [*done, *waiting]

    def _leftovers(
        self, covered: list[Token], form: Form, start: int, end: int
    ) -> tuple[list[Token], list[Token]]:
        """Tokenize again what the `covered` tokens hold before and after a match."""
        spelled = self._run_text(to_form([token.symbol for token in covered]))
        before, found, after = spelled.partition(self._run_text(form))
        if not found:
            return [], []
        first, last = covered[0], covered[-1]
        return (
            self._tokenize(before, first.start, start, first.word),
            self._tokenize(after, end, last.end, last.word),
        )

    def _tokenize(self, spelled: str, start: int, end: int, word: int) -> list[Token]:
        pieces = self._tokenizer.model.tokenize(spelled) if spelled else []
        return [Token(piece.id, piece.value, start, end, word) for piece in pieces]
