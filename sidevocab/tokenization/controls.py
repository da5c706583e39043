"""Control terms that take the place of base tokens, and leave the tokens around them alone."""

from collections import deque
from collections.abc import Callable, Collection, Mapping

import regex
from tokenizers import Tokenizer

from sidevocab.terms import Form
from sidevocab.tokenization.respelling import Token
from sidevocab.tokenization.stream import to_form


class ControlInserter:
    """Puts the ids of control terms among base tokens.

    A control term is matched on the raw text, even inside a base token. Only what is left of that
    token is spelled again, so the other tokens are those of the whole text.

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
