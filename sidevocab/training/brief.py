"""What a recipe is given to work with."""

from collections.abc import Sequence
from dataclasses import dataclass

from sidevocab.corpus import Corpus
from sidevocab.errors import BudgetError
from sidevocab.mining.text import WindowedText
from sidevocab.pack.manifest import Settings
from sidevocab.terms import Term
from sidevocab.tokenization.speller import Speller
from sidevocab.training.frozen import FrozenModel
from sidevocab.training.team import Team

_DEFAULT_SIZE = 4000


@dataclass(frozen=True)
class Brief:
    frozen: FrozenModel
    speller: Speller
    corpus: Corpus
    ordinary: Sequence[str] | None
    listed: Sequence[Term]
    settings: Settings
    team: Team
    show: bool

    @property
    def tokens(self) -> int:
        assert self.settings.tokens is not None
        return self.settings.tokens

    @property
    def room(self) -> int:
        """How many terms may be mined."""
        size = self.settings.size or (0 if self.listed else _DEFAULT_SIZE)
        return max(0, size - len(self.listed))

    def windowed(self, documents: Sequence[str], max_tokens: int, spare: int = 0) -> WindowedText:
        """Windows that leave `spare` positions of the model's context free."""
        context = (self.frozen.host.context_length or 512) - spare
        return WindowedText.of(documents, self.speller, min(max_tokens, context))

    def spell_mined(self, found: Sequence[Term]) -> list[Term]:
        """`found` with their forms, less those that a listed term has."""
        return self.speller.with_forms([*self.listed, *found])[len(self.listed) :]

    def after_listed(self, mined: Sequence[Term]) -> list[Term]:
        if terms := [*self.listed, *mined]:
            return terms
        raise BudgetError(
            "No word or phrase recurs in enough documents to be worth a token. "
            "Give more text from the domain, or list the terms yourself."
        )
