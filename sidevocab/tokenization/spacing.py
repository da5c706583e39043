"""The spaces that a base adds and drops, which must not disturb the text beside an added token."""

import re
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, pre_tokenizers

from sidevocab.terms import Term

# Noncharacters, which no text should hold. Each stands in for a neighbour of a stretch of text.
_NO_SPACE, _KEEP_SPACE = "\ufdd2", "\ufdd3"
_PLACEHOLDER = f"\ufdd4{secrets.token_hex(8)}"


@dataclass(frozen=True)
class Spacing:
    """How a base treats white space.

    Attributes:
        prefix: The token string for the space that it puts before a text, such as "▁", or "".
        collapses: Whether it reads any run of white space as one break between words.
    """

    prefix: str
    collapses: bool

    @classmethod
    def of(cls, base: Tokenizer) -> "Spacing":
        """Find out by trying the base's normaliser and pre-tokenizer."""
        collapses = _words(base, "a\n b") == _words(base, "a b")
        return cls("".join(_words(base, "a")).removesuffix("a"), collapses)

    def pre_tokenizer(self, base: Tokenizer) -> pre_tokenizers.PreTokenizer | None:
        """Return the base's pre-tokenizer, with a last step that takes margins out again."""
        no_space, keep_space = (
            "".join(_words(base, mark)).removeprefix(self.prefix)
            for mark in (_NO_SPACE, _KEEP_SPACE)
        )
        if not (self.prefix and no_space):
            return base.pre_tokenizer
        marks = Regex(f"(?:{re.escape(self.prefix)})?{no_space}|{keep_space}")
        steps = [base.pre_tokenizer] if base.pre_tokenizer else []
        return pre_tokenizers.Sequence([*steps, pre_tokenizers.Split(marks, "removed")])

    def with_margins(self, text: str, after: Term | None, before: Term | None) -> str:
        """Return a stretch with marks beside it, so that a base with a `prefix` keeps its spaces.

        Args:
            text: The text between two added tokens.
            after: The one that it follows, unless it starts the whole text.
            before: The one that it precedes, unless it ends the whole text.
        """
        if not text:
            return text
        if before and self.collapses and text[-1].isspace():
            text += _KEEP_SPACE
        if after is None:
            return text
        if self.collapses and after.text[-1].isspace():
            # The base starts a word here, so its prefix stays, and `join` takes that off again.
            return _KEEP_SPACE + text if text[0].isspace() else text
        return _NO_SPACE + text

    @staticmethod
    def left_margin(text: str) -> int:
        """Return how many characters `with_margins` has put before a stretch."""
        return int(text.startswith((_NO_SPACE, _KEEP_SPACE)))

    def join(self, tokens: Iterable[str | Term], decode: Callable[[list[str]], str]) -> str:
        """Decode token strings, with each term among them exactly as it is written."""
        tokens = list(tokens)
        decoded = decode([_PLACEHOLDER if isinstance(token, Term) else token for token in tokens])
        parts = decoded.split(_PLACEHOLDER)
        texts = [token.text for token in tokens if isinstance(token, Term)]
        for index, text in enumerate(texts if self.collapses else ()):
            # White space of its own parts a term from its neighbours, in place of the decoder's.
            if text[0].isspace() and not self.prefix:
                parts[index] = parts[index].removesuffix(" ")
            if text[-1].isspace():
                parts[index + 1] = parts[index + 1].removeprefix(" ")
        return "".join(part + text for part, text in zip(parts, [*texts, ""], strict=True))


def _words(base: Tokenizer, text: str) -> list[str]:
    """Return the strings that the base's model is given for `text`."""
    if base.normalizer:
        text = base.normalizer.normalize_str(text)
    if not base.pre_tokenizer:
        return [text]
    return [word for word, _ in base.pre_tokenizer.pre_tokenize_str(text)]
