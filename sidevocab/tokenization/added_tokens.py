"""Terms that match as transformers' added tokens do: in the raw text, before the base has run."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer, models

from sidevocab.terms import Term
from sidevocab.tokenization.respelling import Token, bare_copy, split_unknown, tokens_of
from sidevocab.tokenization.spacing import Spacing
from sidevocab.tokenization.stream import to_symbol


class Match(NamedTuple):
    """A place where a term stands. `start` and `end` take in any white space that it strips."""

    token_id: int
    term: Term
    start: int
    end: int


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


class AddedTokens:
    """Cuts texts at some terms, and has the base encode each stretch between them.

    The tokenizers library finds the matches, so they are those that `add_tokens` would give.

    Args:
        base: The base's Rust tokenizer.
        unknown_id: The id of its unknown token, if it has one.
        terms: Each term after its id. Of two with the same text, the first is used.
        split_special: Whether special tokens and control terms are read as text.
        tags: Other terms that are then read as text.
    """

    def __init__(
        self,
        base: Tokenizer,
        unknown_id: int | None,
        terms: Iterable[tuple[int, Term]],
        *,
        split_special: bool = False,
        tags: Collection[str] = (),
    ) -> None:
        own = dict(sorted(base.get_added_tokens_decoder().items()))
        by_text: dict[str, tuple[int, Term]] = {}
        for token_id, term in terms:
            if token_id not in own and term.text not in tags:  # The base finds its own.
                by_text.setdefault(term.text, (token_id, term))

        # Its model has one token, which stands for all that lies between two matches.
        self._finder = Tokenizer(models.WordLevel({"": 0}, unk_token=""))
        if any(term.normalized for _, term in by_text.values()):
            self._finder.normalizer = base.normalizer
        rivals = [token for token in own.values() if token.content not in by_text]
        self._finder.add_tokens([*rivals, *(as_added_token(term) for _, term in by_text.values())])
        self._finder.encode_special_tokens = split_special
        self._entries = {self._finder.token_to_id(text): entry for text, entry in by_text.items()}

        self._unknown_id = unknown_id
        self._spacing = Spacing.of(base)
        self._base = bare_copy(base, own.values())
        self._base.pre_tokenizer = self._spacing.pre_tokenizer(base)
        self._base.encode_special_tokens = split_special

    def find(self, texts: Sequence[str]) -> dict[int, list[Match]]:
        """Return the matches in each text that has any, by the index of the text."""
        found: dict[int, list[Match]] = {}
        for index, encoding in enumerate(self._finder.encode_batch(texts) if self._entries else ()):
            for key, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
                if key in self._entries:
                    found.setdefault(index, []).append(Match(*self._entries[key], start, end))
        return found

    def encode(
        self, text: str, matches: Sequence[Match], *, unknown_characters: bool
    ) -> list[Token]:
        """Return the tokens of `text`, with unknown ones split into characters if that is asked."""
        tokens: list[Token] = []
        for after, before in zip([None, *matches], [*matches, None], strict=True):
            tokens += self._stretch(text, after, before, _next_word(tokens), unknown_characters)
            if before:
                token_id, term, start, end = before
                tokens.append(Token(token_id, term.text, start, end, _next_word(tokens)))
        return tokens

    def _stretch(
        self, text: str, after: Match | None, before: Match | None, first_word: int, split: bool
    ) -> list[Token]:
        """Return the tokens between two matches. None stands for an end of the text."""
        start, end = after.end if after else 0, before.start if before else len(text)
        if start >= end:
            return []
        neighbours = (match.term if match else None for match in (after, before))
        left, right = self._spacing.margins(text[start:end], *neighbours)
        padded, shift = left + text[start:end] + right, start - len(left)
        encoding = self._base.encode(padded)
        if split and self._unknown_id in encoding.ids:
            tokens = split_unknown(self._base, self._unknown_id, padded, encoding)
        else:
            tokens = tokens_of(encoding)
        tokens = [
            Token(symbol, string, first + shift, last + shift, word + first_word, resumes)
            for symbol, string, first, last, word, resumes in tokens
        ]
        if tokens and (left or right):  # A token for a space may have a margin's offsets.
            for index in (0, -1):
                first, last = tokens[index].start, tokens[index].end
                inside = min(max(first, start), end - 1), min(max(last, start + 1), end)
                tokens[index] = tokens[index]._replace(start=inside[0], end=inside[1])
        return tokens


def spell_out(tokens: Sequence[Token], matches: Sequence[Match]) -> tuple[list[Token], list[int]]:
    """Return `tokens` with the form of each match in its place, and where those start and stop."""
    forms = {match.token_id: match.term.forms[0] for match in matches}
    spelled: list[Token] = []
    bounds = []
    for token in tokens:
        if form := forms.get(token.symbol):
            bounds += [len(spelled), len(spelled) + len(form)]
            spelled += [token._replace(symbol=to_symbol(piece)) for piece in form]
        else:
            spelled.append(token)
    return spelled, bounds


def _next_word(tokens: Sequence[Token]) -> int:
    return tokens[-1].word + 1 if tokens else 0
