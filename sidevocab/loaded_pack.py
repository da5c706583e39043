"""A pack on a model: its ids, and the options that it was loaded with."""

from dataclasses import dataclass

from sidevocab.layers.learner import Learner
from sidevocab.pack import Pack
from sidevocab.pack.manifest import CausalMeasure
from sidevocab.tokenization.lexicon import Lexicon


@dataclass(frozen=True)
class LoadedPack:
    pack: Pack
    lexicon: Lexicon
    read_only: bool
    restrain: bool
    learner: Learner | None

    def restraints(self, *, sampling: bool) -> dict[int, float]:
        """The ids that `generate` steers, each with the nats that it takes off."""
        training = self.pack.manifest.training
        if self.read_only or not (training and isinstance(training.held_out, CausalMeasure)):
            return {}
        lead = max(0.0, training.held_out.lead) if sampling and self.restrain else 0.0
        return {i: lead * (len(form) - 1) for i, (_, form) in self.lexicon.entries.items()}

    def as_it_is_now(self) -> Pack:
        if self.learner is None:
            return self.pack
        return self.pack.with_weights(self.learner.weights)
