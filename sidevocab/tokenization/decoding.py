"""Streaming decoding: ids one at a time, into pieces of text that end on whole characters."""

from collections.abc import Sequence
from typing import NamedTuple

from sidevocab.tokenization.tokenizer import PackTokenizer

_CONTEXT_IDS = 16
_CHARACTER_BYTES = 4


class TextPiece(NamedTuple):
    """Newly decoded text, and whether a side id completed it."""

    text: str
    is_term: bool


class TextPieces:
    """Decodes a stream of ids, like `tokenizers.decoders.DecodeStream`, but with side ids too.

    Each method returns the text that is new since the last call, or None if there is none yet.

    Args:
        tokenizer: The tokenizer to decode with.
        after: The ids that come before the stream, such as a prompt. Their text is never returned.
        skip_special_tokens: Whether to leave out special tokens and control terms.
    """

    def __init__(
        self, tokenizer: PackTokenizer, after: Sequence[int], *, skip_special_tokens: bool = False
    ) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._ids = list(after)
        self._returned_length, self._is_all_returned = len(self._decode()), True

    def append(self, token_id: int) -> TextPiece | None:
        """Add one id. The bytes of an incomplete character are held back."""
        # A few ids are enough context for any decoder, and keep the time linear in the length.
        if len(self._ids) > 4 * _CONTEXT_IDS and self._is_all_returned:
            self._truncate_context()
        return self.rewrite([*self._ids, token_id])

    def rewrite(self, ids: Sequence[int]) -> TextPiece | None:
        """Replace all the ids so far with `ids`, whose text must start with the text so far."""
        self._ids = list(ids)
        text = self._decode()
        self._is_all_returned = not text.endswith("\ufffd")
        return self._take_new(text.rstrip("\ufffd"))

    def finish(self) -> TextPiece | None:
        """Flush any bytes that never became a whole character."""
        return self._take_new(self._decode())

    def _truncate_context(self) -> None:
        """Keep the last ids, from a character boundary: a stray byte corrupts a run of bytes."""
        ids = self._ids
        for count in range(_CONTEXT_IDS, _CONTEXT_IDS + _CHARACTER_BYTES):
            self._ids = ids[-count:]
            if not self._decode().startswith("\ufffd"):
                break
        self._returned_length = len(self._decode())

    def _decode(self) -> str:
        return self._backend.decode(self._ids, self._skip_special_tokens)

    def _take_new(self, text: str) -> TextPiece | None:
        new_text = text[self._returned_length :]
        if not new_text:
            return None
        self._returned_length = len(text)
        return TextPiece(new_text, is_term=self._ids[-1] >= self._backend.side_start)


class Span(NamedTuple):
    """Some base tokens, and the text of the term that replaces them, if one does."""

    base_tokens: list[str]
    term: str | None


def compare_tokens(tokenizer: PackTokenizer, text: str) -> list[Span]:
    """Split `text` into terms and the spans between them. A partial character shows as "…"."""
    backend = tokenizer.backend_tokenizer
    spans: list[Span] = []
    decoder = TextPieces(tokenizer, after=[])
    for token_id in tokenizer.encode(text, add_special_tokens=False, verbose=False):
        pieces = [decoder.append(base_id) for base_id in backend.base_ids([token_id])]
        base_tokens = [piece.text if piece else "…" for piece in pieces]
        if token_id >= backend.side_start:
            term, form = backend.entry(token_id)
            spans.append(Span(base_tokens, term.text if form else f"meaning of {term.text}"))
        elif spans and not spans[-1].term:
            spans[-1].base_tokens.extend(base_tokens)
        else:
            spans.append(Span(base_tokens, None))
    return spans
