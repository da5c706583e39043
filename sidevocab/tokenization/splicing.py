"""Putting side ids among base tokens, for terms that are found in the raw text."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from tokenizers import Tokenizer

from sidevocab.terms import Form
from sidevocab.tokenization.respelling import Token
from sidevocab.tokenization.stream import to_form


class SideToken(NamedTuple):
    """A side id, its token string, and the base tokens that it stands for."""

    id: int
    name: str
    form: Form


class Mention(NamedTuple):
    """A term in a text.

    Attributes:
        start: The offset of its first character.
        end: The offset after its last.
        spellings: The ids of which one takes the place of its base tokens. With none, those stay.
        followers: The meaning ids that come after it.
    """

    start: int
    end: int
    spellings: Sequence[SideToken]
    followers: Sequence[SideToken] = ()


class Splicer:
    """Gives mentions their side ids, and leaves the tokens around them alone.

    A mention may start or end inside a base token. Only what is left of that token is tokenized
    again, so the other tokens are those of the whole text.

    Args:
        tokenizer: The base's Rust tokenizer.
        special_ids: The base's special tokens. A mention that overlaps one is ignored.
        run_text: Joins the token strings of a form, as `BaseEncoder.run_text` does.
    """

    def __init__(
        self, tokenizer: Tokenizer, special_ids: Collection[int], run_text: Callable[[Form], str]
    ) -> None:
        self._tokenizer = tokenizer
        self._special_ids = special_ids
        self._run_text = run_text

    def splice(self, tokens: list[Token], mentions: Iterable[Mention]) -> list[Token]:
        """Return a text's `tokens` with the side ids of its `mentions`, which are in order."""
        done: list[Token] = []
        waiting = deque(tokens)
        for mention in mentions:
            while waiting and waiting[0].end <= mention.start:
                done.append(waiting.popleft())
            covered = []
            while waiting and waiting[0].start < mention.end:
                covered.append(waiting.popleft())
            if not covered or any(token.symbol in self._special_ids for token in covered):
                waiting.extendleft(reversed(covered))
                continue

            place = covered[-1].end, covered[-1].end, covered[-1].word
            if mention.spellings:
                widened = to_form([token.symbol for token in [*done[-1:], *covered]])
                if done and any(side.form == widened for side in mention.spellings):
                    covered.insert(0, done.pop())  # The space before it is a token of its own.
                covered, after = self._replace(covered, mention)
                waiting.extendleft(reversed(after))  # The next mention may start in these.
                place = covered[-1].start, covered[-1].end, covered[-1].word
            done += [*covered, *(Token(side.id, side.name, *place) for side in mention.followers)]
        return [*done, *waiting]

    def _replace(self, covered: list[Token], mention: Mention) -> tuple[list[Token], list[Token]]:
        """Return the tokens up to and including the mention's own, and those after it."""
        first, last = covered[0], covered[-1]
        form = to_form([token.symbol for token in covered])
        spelled = self._run_text(form)
        # With another kind of space, hyphen or apostrophe, the nearest spelling has to do.
        is_spelled = any(self._run_text(side.form) in spelled for side in mention.spellings)

        def fit(side: SideToken) -> tuple[bool, float]:
            text = self._run_text(side.form)
            if text in spelled:
                return side.form == form, 1 + len(text)
            return False, 0 if is_spelled else SequenceMatcher(None, text, spelled).ratio()

        side = max(mention.spellings, key=fit)
        before, found, after = spelled.partition(self._run_text(side.form))
        start = mention.start if before else first.start  # A form may hold the space before it.
        own = Token(side.id, side.name, start, mention.end, first.word)
        if not found:
            return [own], []
        return (
            [*self._tokenize(before, first.start, mention.start, first.word), own],
            self._tokenize(after, mention.end, last.end, last.word),
        )

    def _tokenize(self, spelled: str, start: int, end: int, word: int) -> list[Token]:
        pieces = self._tokenizer.model.tokenize(spelled) if spelled else []
        return [Token(piece.id, piece.value, start, end, word) for piece in pieces]
