"""Terms that match as transformers' added tokens do: in the raw text, before the base has run."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import regex
from tokenizers import AddedToken, Tokenizer, models

from sidevocab.terms import Term
from sidevocab.tokenization.respelling import Token, bare_copy
from sidevocab.tokenization.spacing import Spacing
from sidevocab.tokenization.splicing import Mention, SideToken
from sidevocab.tokenization.stream import END, TokenStream


class Cut(NamedTuple):
    """A term at which texts are cut, and the symbols that stand for it in a stream."""

    term: Term
    symbols: tuple[int, ...]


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


@dataclass(frozen=True)
class Stretches:
    """Some texts, cut at the matches of added tokens. A text has one more stretch than matches.

    Attributes:
        texts: Each stretch, with any margins from `Spacing`, for the base to encode.
        spans: Where each stretch starts and ends in its text. Matches fill the gaps between them.
        cuts: What follows each stretch, or None at the end of a text.
        first: The index of each text's first stretch, and then the number of stretches.
    """

    texts: list[str]
    spans: list[tuple[int, int]]
    cuts: list[Cut | None]
    first: list[int]

    def join(self, stream: TokenStream) -> TokenStream:
        """Return the stream of the whole texts, given that of the stretches."""
        return stream.with_ends([cut.symbols if cut else (END,) for cut in self.cuts])

    def tokens(self, tokens_of: Callable[[int], list[Token]], text_index: int) -> list[Token]:
        """Return the tokens of a whole text, given a function for those of a stretch."""
        tokens: list[Token] = []
        for index in range(self.first[text_index], self.first[text_index + 1]):
            start, end = self.spans[index]
            if start < end:
                tokens += self._in_place(index, tokens_of(index), _next_word(tokens))
            if cut := self.cuts[index]:
                place = end, self.spans[index + 1][0], _next_word(tokens)
                tokens += [Token(symbol, cut.term.text, *place) for symbol in cut.symbols]
        return tokens

    def _in_place(self, index: int, tokens: list[Token], first_word: int) -> list[Token]:
        """Give the tokens of a stretch the offsets and words that they have in the whole text."""
        text, (start, end) = self.texts[index], self.spans[index]
        has_margins = len(text) > end - start
        shift = start - (Spacing.left_margin(text) if has_margins else 0)
        tokens = [
            Token(symbol, string, first + shift, last + shift, word + first_word, resumes)
            for symbol, string, first, last, word, resumes in tokens
        ]
        for edge in (0, -1) if tokens and has_margins else ():  # A space may have a margin's.
            first, last = tokens[edge].start, tokens[edge].end
            inside = min(max(first, start), end - 1), min(max(last, start + 1), end)
            tokens[edge] = tokens[edge]._replace(start=inside[0], end=inside[1])
        return tokens


class AddedTokens:
    """Finds the terms that match in the raw text, and cuts texts at those that `Term.cuts`.

    The tokenizers library finds the matches, so they are those that `add_tokens` would give.

    Args:
        base: The base's Rust tokenizer.
        terms: Each term after its symbols in a stream. Of two with one text, the first is used.
        split_special: Whether special tokens and control terms are read as text.
        tags: Other terms that are then read as text.

    Attributes:
        tokenizer: A copy of `base` that encodes stretches, and takes their margins off.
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
        left_to_the_base = {*tags, *(token.content for token in own)}
        by_text: dict[str, Cut] = {}
        for symbols, term in terms:
            if term.text not in left_to_the_base:
                by_text.setdefault(term.text, Cut(term, symbols))
        self._controls = {
            text: [SideToken(symbols[0], text, term.forms[0])]
            for text, (term, symbols) in by_text.items()
            if not (term.cuts or split_special)
        }
        self._any_control = regex.compile(r"\L<texts>", texts=list(self._controls))

        # Its model has one token, which stands for all that lies between two matches.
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
        """Return the control terms that cut no text, by the index of each text that has any."""
        found: dict[int, list[Mention]] = {}
        for index, text in enumerate(texts if self._controls else ()):
            for match in self._any_control.finditer(text):
                found.setdefault(index, []).append(Mention(*match.span(), self._controls[match[0]]))
        return found

    def cut(self, texts: Sequence[str]) -> Stretches | None:
        """Return the stretches of `texts`, or None if no term cuts any of them."""
        if not self._cuts:
            return None
        stretches: list[str] = []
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
            stretches += [text[start:end] for start, end in spans[first[-1] :]]
            first.append(len(spans))
        if len(spans) == len(texts):
            return None
        if self._spacing.prefix:
            terms = [cut.term if cut else None for cut in cuts]
            stretches = list(map(self._spacing.with_margins, stretches, [None, *terms], terms))
        return Stretches(stretches, spans, cuts, first)


def _next_word(tokens: Sequence[Token]) -> int:
    return tokens[-1].word + 1 if tokens else 0
