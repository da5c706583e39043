"""A pack on a model: its ids, and the options that it was loaded with."""

from collections.abc import Sequence

import torch

from sidevocab.config import Record
from sidevocab.layers.trainable import TrainablePack
from sidevocab.pack import Pack
from sidevocab.pack.manifest import CausalMeasure
from sidevocab.tokenization.term_index import TermIndex


class LoadOptions(Record):
    read_only: bool = False
    restrain: bool = True
    is_trainable: bool = False


class LoadedPack:
    """Its tensors have an entry for each of its ids, worked out once so that switching is quick."""

    def __init__(
        self,
        pack: Pack,
        term_index: TermIndex,
        options: LoadOptions,
        learners: Sequence[TrainablePack],
    ) -> None:
        self.pack, self.term_index, self.options, self.learners = (
            pack,
            term_index,
            options,
            learners,
        )
        self.ids, self.keys = term_index.ids, frozenset(term_index.ids_by_key)
        self.is_written = torch.tensor([i in term_index.in_use for i in self.ids])
        self.is_written &= not options.read_only

        self.is_steered = torch.zeros(len(self.ids), dtype=torch.bool)
        self.restraints = torch.zeros(len(self.ids))
        """The nats that sampling takes off."""
        saved = torch.tensor([len(form) - 1 for term in pack.all_terms for form in term.forms])
        for version in pack.versions:
            if version.training and isinstance(measure := version.training.held_out, CausalMeasure):
                span = slice(*version.ids)
                self.is_steered[span] = True
                self.restraints[span] = saved[span] * max(0.0, measure.lead) * options.restrain

    def as_it_is_now(self) -> Pack:
        if not self.learners:
            return self.pack
        return self.pack.with_weights([learner.weights for learner in self.learners])
