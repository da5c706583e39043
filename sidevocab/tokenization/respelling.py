"""A text's base tokens one by one, so that unknown characters can be told apart before matching.

Most texts have none, and never come here.
"""

from collections.abc import Iterable
from typing import NamedTuple

from tokenizers import AddedToken, Encoding, Tokenizer

from sidevocab.tokenization.stream import to_symbol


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


def bare_copy(base: Tokenizer, added_tokens: Iterable[AddedToken]) -> Tokenizer:
    """Return a tokenizer with the pipeline of `base`, less its post-processor and added tokens."""
    bare = Tokenizer(base.model)
    bare.normalizer = base.normalizer
    bare.pre_tokenizer = base.pre_tokenizer
    bare.decoder = base.decoder
    bare.add_tokens(list(added_tokens))
    return bare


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
