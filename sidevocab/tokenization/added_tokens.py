"""Terms that match as transformers' added tokens do: in the raw text, before the base has run.

A text is split at them, and the base tokenizer encodes each segment separately.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import regex
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers

from sidevocab.terms import Term
from sidevocab.tokenization.tokens import END, Mention, Token, TokenStream

# Sentinels, put at a segment's ends in place of its neighbours. They are Unicode noncharacters.
_NO_SPACE, _KEEP_SPACE = "\ufdd2", "\ufdd3"
_PLACEHOLDER = f"\ufdd4{secrets.token_hex(8)}"


def as_added_token(term: Term) -> AddedToken:
    """Return what `add_tokens` would be given for a control term, or one that matches anywhere."""
    return AddedToken(
        term.text,
        single_word=term.single_word,
        lstrip=term.lstrip,
        rstrip=term.rstrip,
        normalized=term.normalized,
        special=term.control,
    )


def bare_copy(base: Tokenizer, added_tokens: Iterable[AddedToken]) -> Tokenizer:
    """Return a tokenizer with the pipeline of `base`, these added tokens, and no post-processor."""
    bare = Tokenizer(base.model)
    bare.normalizer = base.normalizer
    bare.pre_tokenizer = base.pre_tokenizer
    bare.decoder = base.decoder
    bare.add_tokens(list(added_tokens))
    return bare


class Cut(NamedTuple):
    """A term at which texts are split, and its symbols in a `TokenStream`."""

    term: Term
    symbols: tuple[int, ...]


class AddedTokens:
    """Finds the terms that match in the raw text, and splits texts at those with `Term.cuts`.

    The tokenizers library finds the matches, so they are those that `add_tokens` would give.

    Args:
        base: The base's Rust tokenizer.
        terms: `(symbols in a stream, term)` pairs. Of two with one text, the first is used.
        split_special: Whether special tokens and control terms are read as text.
        tags: Other terms that are then read as text.

    Attributes:
        tokenizer: A copy of `base` that encodes segments, and removes their sentinels.
    """

    def __init__(
        self,
        base: Tokenizer,
        terms: Iterable[tuple[tuple[int, ...], Term]],
        *,
        split_special: bool = False,
        tags: Collection[str] = (),
    ) -> None:
        own = [token for _, token in sorted(base.get_added_tokens_decoder().items())]
        skipped = {*tags, *(token.content for token in own)}
        by_text: dict[str, Cut] = {}
        for symbols, term in terms:
            if term.text not in skipped:
                by_text.setdefault(term.text, Cut(term, symbols))
        self._controls = {
            text: {term.forms[0]: symbols[0]}
            for text, (term, symbols) in by_text.items()
            if not (term.cuts or split_special)
        }
        # `_finder` could find these too, but it adds 15% to the time of every text.
        self._any_control = regex.compile(r"\L<texts>", texts=list(self._controls))

        # Its model has one token, which stands for any text between two matches.
        self._finder = Tokenizer(models.WordLevel({"": 0}, unk_token=""))
        if any(term.normalized for term, _ in by_text.values()):
            self._finder.normalizer = base.normalizer
        self._finder.add_tokens([*own, *(as_added_token(term) for term, _ in by_text.values())])
        self._finder.encode_special_tokens = split_special
        self._cuts = {
            self._finder.token_to_id(text): cut for text, cut in by_text.items() if cut.term.cuts
        }

        self._spacing = Spacing.of(base)
        self.tokenizer = bare_copy(base, own)
        self.tokenizer.pre_tokenizer = self._spacing.pre_tokenizer(base)
        self.tokenizer.encode_special_tokens = split_special

    def find(self, texts: Sequence[str]) -> dict[int, list[Mention]]:
        """Return the control terms without `Term.cuts`, by the index of each text that has any."""
        found: dict[int, list[Mention]] = {}
        for index, text in enumerate(texts if self._controls else ()):
            for match in self._any_control.finditer(text):
                found.setdefault(index, []).append(Mention(*match.span(), self._controls[match[0]]))
        return found

    def cut(self, texts: Sequence[str]) -> "Segments | None":
        """Return the segments of `texts`, or None if no term splits any of them."""
        if not self._cuts:
            return None
        segments: list[str] = []
        spans: list[tuple[int, int]] = []
        cuts: list[Cut | None] = []
        first = [0]
        for text, encoding in zip(texts, self._finder.encode_batch(texts), strict=True):
            start = 0
            for key, (end, next_start) in zip(encoding.ids, encoding.offsets, strict=True):
                if key in self._cuts:
                    spans.append((start, end))
                    cuts.append(self._cuts[key])
                    start = next_start
            spans.append((start, len(text)))
            cuts.append(None)
            segments += [text[start:end] for start, end in spans[first[-1] :]]
            first.append(len(spans))
        if len(spans) == len(texts):
            return None
        if self._spacing.prefix:
            terms = [cut.term if cut else None for cut in cuts]
            segments = list(map(self._spacing.with_sentinels, segments, [None, *terms], terms))
        return Segments(segments, spans, cuts, first)


@dataclass(frozen=True)
class Segments:
    """Some texts, split at added tokens. A text with n matches has n + 1 segments.

    Attributes:
        texts: Each segment, with any sentinels from `Spacing`, for the base to encode.
        spans: Where each segment starts and ends in its text. Matches fill the gaps between them.
        cuts: What follows each segment, or None at the end of a text.
        first: The index of each text's first segment, and then the number of segments.
    """

    texts: list[str]
    spans: list[tuple[int, int]]
    cuts: list[Cut | None]
    first: list[int]

    def join(self, stream: TokenStream) -> TokenStream:
        """Return the stream of the whole texts, given that of the segments."""
        return stream.with_ends([cut.symbols if cut else (END,) for cut in self.cuts])

    def tokens(self, tokens_of: Callable[[int], list[Token]], text_index: int) -> list[Token]:
        """Return the tokens of a whole text, given a function for those of a segment."""
        tokens: list[Token] = []
        for index in range(self.first[text_index], self.first[text_index + 1]):
            start, end = self.spans[index]
            if start < end:
                tokens += self._shifted(index, tokens_of(index), _next_word(tokens))
            if cut := self.cuts[index]:
                place = end, self.spans[index + 1][0], _next_word(tokens)
                tokens += [Token(symbol, cut.term.text, *place) for symbol in cut.symbols]
        return tokens

    def _shifted(self, index: int, tokens: list[Token], first_word: int) -> list[Token]:
        """Shift the offsets and word ids of a segment's tokens to those of the whole text."""
        text, (start, end) = self.texts[index], self.spans[index]
        has_sentinels = len(text) > end - start
        shift = start - int(has_sentinels and text.startswith((_NO_SPACE, _KEEP_SPACE)))
        tokens = [
            Token(symbol, string, first + shift, last + shift, word + first_word, resumes)
            for symbol, string, first, last, word, resumes in tokens
        ]
        for edge in (0, -1) if tokens and has_sentinels else ():  # Clip offsets to the segment.
            first, last = tokens[edge].start, tokens[edge].end
            inside = min(max(first, start), end - 1), min(max(last, start + 1), end)
            tokens[edge] = tokens[edge]._replace(start=inside[0], end=inside[1])
        return tokens


@dataclass(frozen=True)
class Spacing:
    """How a base tokenizer adds and drops spaces, so that text beside an added token keeps its own.

    Attributes:
        prefix: The token string for the space that it puts before a text, such as "▁", or "".
        collapses: Whether it reads any run of white space as one break between words.
    """

    prefix: str
    collapses: bool

    @classmethod
    def of(cls, base: Tokenizer) -> "Spacing":
        """Detect it by running the base's normaliser and pre-tokenizer on short texts."""
        collapses = _words(base, "a\n b") == _words(base, "a b")
        return cls("".join(_words(base, "a")).removesuffix("a"), collapses)

    def pre_tokenizer(self, base: Tokenizer) -> pre_tokenizers.PreTokenizer | None:
        """Return the base's pre-tokenizer, with a last step that takes sentinels out again."""
        no_space, keep_space = (
            "".join(_words(base, mark)).removeprefix(self.prefix)
            for mark in (_NO_SPACE, _KEEP_SPACE)
        )
        if not (self.prefix and no_space):
            return base.pre_tokenizer
        marks = Regex(f"(?:{re.escape(self.prefix)})?{no_space}|{keep_space}")
        steps = [base.pre_tokenizer] if base.pre_tokenizer else []
        return pre_tokenizers.Sequence([*steps, pre_tokenizers.Split(marks, "removed")])

    def with_sentinels(self, text: str, after: Term | None, before: Term | None) -> str:
        """Return a segment with sentinels added, so that a base with a `prefix` keeps its spaces.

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

    def join(self, tokens: Iterable[str | Term], decode: Callable[[list[str]], str]) -> str:
        """Decode token strings, with each term among them exactly as it is written."""
        tokens = list(tokens)
        decoded = decode([_PLACEHOLDER if isinstance(token, Term) else token for token in tokens])
        parts = decoded.split(_PLACEHOLDER)
        texts = [token.text for token in tokens if isinstance(token, Term)]
        for index, text in enumerate(texts if self.collapses else ()):
            # A term's own white space replaces the space that the decoder puts beside it.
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


def _next_word(tokens: Sequence[Token]) -> int:
    return tokens[-1].word + 1 if tokens else 0
