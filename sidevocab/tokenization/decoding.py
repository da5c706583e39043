"""Decoding ids one at a time into pieces of text that end on whole characters."""

from collections.abc import Sequence
from typing import NamedTuple

from sidevocab.tokenization.tokenizer import PackTokenizer

_CONTEXT_IDS = 16


class TextPiece(NamedTuple):
    text: str
    is_term: bool


class TextPieces:
    """What each further id adds to the text of the ids `after` which it comes."""

    def __init__(
        self, tokenizer: PackTokenizer, after: Sequence[int], *, skip_special_tokens: bool = False
    ) -> None:
        self._backend, self._skip = tokenizer.backend_tokenizer, skip_special_tokens
        self._ids = list(after)
        self._shown = len(self._text())

    def append(self, token_id: int) -> TextPiece | None:
        # A few ids are context enough for any decoder, and keep a long text linear in time.
        if len(self._ids) > 4 * _CONTEXT_IDS and len(self._text()) == self._shown:
            self._ids = self._ids[-_CONTEXT_IDS:]
            self._shown = len(self._text())
        return self.rewrite([*self._ids, token_id])

    def rewrite(self, ids: Sequence[int]) -> TextPiece | None:
        """Go on from `ids`, whose text extends the text so far."""
        self._ids = list(ids)
        return self._take(self._text().rstrip("\ufffd"))

    def finish(self) -> TextPiece | None:
        """Any bytes that never became a whole character."""
        return self._take(self._text())

    def _text(self) -> str:
        return self._backend.decode(self._ids, self._skip)

    def _take(self, text: str) -> TextPiece | None:
        if len(text) <= self._shown:
            return None
        new, self._shown = text[self._shown :], len(text)
        return TextPiece(new, self._ids[-1] >= self._backend.side_start)


class Stretch(NamedTuple):
    """Some base tokens, and the text of the term that replaces them, if one does."""

    base_tokens: list[str]
    term: str | None


def compare_tokens(tokenizer: PackTokenizer, text: str) -> list[Stretch]:
    """`text` as terms and the stretches between them. A part of a character shows as "…"."""
    backend = tokenizer.backend_tokenizer
    stretches: list[Stretch] = []
    pieces = TextPieces(tokenizer, after=[])
    for token_id in tokenizer.encode(text, add_special_tokens=False, verbose=False):
        base_ids = backend.base_ids([token_id])
        texts = [piece.text if piece else "…" for piece in map(pieces.append, base_ids)]
        if token_id >= backend.side_start:
            stretches.append(Stretch(texts, backend.entry(token_id)[0].text))
        elif stretches and not stretches[-1].term:
            stretches[-1].base_tokens.extend(texts)
        else:
            stretches.append(Stretch(texts, None))
    return stretches
