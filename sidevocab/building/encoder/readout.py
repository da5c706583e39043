"""The student of a model with no masked-LM head: a sentence encoder, or an encoder-decoder."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sidevocab.building.encoder.data import NO_MASKS, Example, TextWindow
from sidevocab.building.encoder.student import EncoderStudent
from sidevocab.building.scores import Measurement, WindowScore, summarize
from sidevocab.distributed import Distributed
from sidevocab.evaluation.attribution import uses_alike
from sidevocab.evaluation.readouts import Readout
from sidevocab.evaluation.synthetic import common_words
from sidevocab.pack.initializers import quiet_bias
from sidevocab.pack.manifest import ReadoutMeasure

_LOSS_WEIGHTS = {"embedding": 300.0, "text": 3.0}
_BARE_SHARE = 0.2  # A query is often a term alone.
_SWAP_RATE = 0.3  # Templates are few, so some of their words give way to random ones.


@dataclass(frozen=True, eq=False)
class ReadoutStudent(EncoderStudent):
    """A student whose `readout` is to give what the base's does. Its head stays quiet."""

    reach = 8
    settled_loss = 0.3

    readout: Readout

    @property
    def max_harm(self) -> float:
        return self.readout.max_harm

    def training_example(
        self, ids: list[int], at: int, is_synthetic: bool, rng: random.Random
    ) -> Example:
        ids = [ids[at]] if rng.random() < _BARE_SHARE else self._crop(ids, at, rng)
        if is_synthetic:
            is_swapped = (i < self.side.side_start and rng.random() < _SWAP_RATE for i in ids)
            ids = [rng.choice(self._words) if next(is_swapped) else i for i in ids]
        return self.maker.example(rng.choice(self._prompts) + ids, NO_MASKS, torch.Generator())

    def output_loss(self, batch: Sequence[Example], teacher: Tensor, own: Tensor) -> Tensor:
        base_loss, own_loss = self.readout.losses(
            teacher.split(list(map(len, batch))), own.split([len(e.ids) for e in batch])
        )
        return _LOSS_WEIGHTS[self.readout.kind] * (own_loss - base_loss)

    @torch.no_grad()
    def measure(
        self, windows: Sequence[TextWindow], batch_tokens: int, distributed: Distributed
    ) -> Measurement:
        examples = []
        for window in windows:
            prompt = random.Random(window.text).choice(self._prompts)
            ids = prompt + self.maker.encode(window)
            examples.append(self.maker.example(ids, NO_MASKS, torch.Generator()))
        losses: dict[Example, list[float]] = {}
        for batch, base, own in self._final_states(examples, batch_tokens):
            pairs = torch.stack(self.readout.losses(base, own), dim=1).tolist()
            losses.update(zip(batch, pairs, strict=True))

        scores, uses = [], []
        for window, example in zip(windows, examples, strict=True):
            base_loss, pack_loss = losses[example]
            side_ids = example.ids[example.ids >= self.side.side_start].tolist()
            uses += uses_alike(side_ids, pack_loss - base_loss)
            # As in `evaluate`. Text whose terms were left out would dilute the cost of the rest.
            counts = bool(side_ids) or window.is_ordinary or self.readout.kind == "text"
            scores.append(
                WindowScore(
                    bytes=counts * len(window.text.encode()),
                    base_tokens=window.weight * window.base_tokens,
                    pack_tokens=window.weight
                    * (window.base_tokens - len(example) + len(example.ids)),
                    term_uses=len(side_ids),
                    base_nll=counts * window.weight * base_loss,
                    pack_nll=counts * window.weight * pack_loss,
                    read_only_excess=window.weight * (pack_loss - base_loss),
                )
            )
        figures = summarize(distributed.join(scores)).model_dump()
        measure = ReadoutMeasure(**figures, output=self.readout.kind)
        return Measurement(measure, distributed.join(uses))

    @cached_property
    def _prompts(self) -> list[list[int]]:
        tokenizer = self.side.frozen.view.tokenizer
        return [tokenizer.encode(p.strip(), add_special_tokens=False) for p in self.readout.prompts]

    @cached_property
    def _words(self) -> list[int]:
        return common_words(self.side.frozen.view)

    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        return np.full(len(uses), quiet_bias(len(uses), self.side.frozen.view))


class DecodingStudent(ReadoutStudent):
    """A decoder must spell a whole term out of one row. That takes many steps, on short texts."""

    reach = 3
    state_weight = 0.5
