"""What a recipe is given to work with."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from sidevocab.config import BuildConfig
from sidevocab.data.corpus import Corpus
from sidevocab.distributed import Distributed
from sidevocab.errors import BudgetError
from sidevocab.initializers.mixture import Mixture
from sidevocab.initializers.sources import Sources
from sidevocab.mining.text import WindowedText
from sidevocab.mining.usage import with_usage
from sidevocab.pack import Pack
from sidevocab.teacher.frozen import FrozenModel
from sidevocab.teacher.synthetic import text_count, write_for
from sidevocab.terms import Term, by_importance
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.stream import TokenStream

_DEFAULT_SIZE = 4000
_FEWEST_USES = 2
_WRITTEN_SHARE = 0.5  # These two are shares of `BuildConfig.tokens`.
_SHARE_FOR_RARE_TERMS = 0.15


@dataclass(frozen=True, kw_only=True)
class Brief:
    frozen: FrozenModel
    base_encoder: BaseEncoder
    given_corpus: Corpus | None
    ordinary: Sequence[str] | None
    listed: Sequence[Term]
    extended: Pack | None
    mixture: Mixture | None
    decomposition: str | os.PathLike[str] | None
    settings: BuildConfig
    distributed: Distributed
    show: bool
    passed_over: set[str] = field(default_factory=set)
    """Gathers the terms that needed written text, and whose turn never came."""

    @property
    def job(self) -> Iterator[str]:
        """All that must be the same for a build to be resumed."""
        names = {getattr(n, "__qualname__", n): share for n, share in (self.mixture or {}).items()}
        yield repr((self.settings, self.listed, names, self.decomposition))
        yield self.extended.digest if self.extended else ""
        if self.given_corpus:
            yield from self.given_corpus.train + self.given_corpus.held_out
        yield from self.ordinary or ()

    @cached_property
    def corpus(self) -> Corpus:
        if self.given_corpus:
            return self.given_corpus
        texts = self._written_for(self.listed, _WRITTEN_SHARE)
        return Corpus(texts[len(texts) // 10 :], texts[: len(texts) // 10])

    @cached_property
    def sources(self) -> Sources:
        documents = self.given_corpus.train if self.given_corpus else ()
        return Sources(self.frozen.view, self.base_encoder, documents, self.decomposition)

    @property
    def old(self) -> Sequence[Term]:
        """The terms of the pack that is being extended. The build reads them, and trains none."""
        return [term for term in self.extended.terms if not term.control] if self.extended else []

    @property
    def fixed(self) -> list[Term]:
        """The terms that come first, and are never dropped."""
        return [*self.old, *self.listed]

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
        context = (self.frozen.view.context_length or 512) - spare
        return WindowedText.of(documents, self.base_encoder, min(max_tokens, context))

    def written_for_rare_terms(self, stream: TokenStream) -> list[str]:
        """For the listed terms that `stream`, the training text, hardly holds."""
        if not (self.listed and self.given_corpus):
            return []
        rare = [term for term in with_usage(self.listed, stream) if term.uses < _FEWEST_USES]
        return self._written_for(rare, _SHARE_FOR_RARE_TERMS) if rare else []

    def spell_mined(self, found: Sequence[Term]) -> list[Term]:
        """`found` with their forms, less those that the pack has, or that were removed from it."""
        taken = [*(self.extended.all_terms if self.extended else ()), *self.listed]
        return self.base_encoder.with_forms(found, taken)

    def after_fixed(self, mined: Sequence[Term]) -> list[Term]:
        if self.listed or mined:
            return [*self.fixed, *mined]
        raise BudgetError(
            "No new word or phrase recurs in enough documents to be worth a token. "
            "Give more text from the domain, or list the terms yourself."
        )

    def _written_for(self, terms: Sequence[Term], share: float) -> list[str]:
        seed, count = self.settings.seed, text_count(terms, share * self.tokens)
        self.passed_over.update(term.text for term in by_importance(terms)[count:])
        return write_for(
            terms, self.frozen, share * self.tokens, seed, self.distributed, show=self.show
        )
