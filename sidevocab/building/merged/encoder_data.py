"""An encoder build's data and students, which read merged text as the base reads its subwords.

The masks depend on the terms, so the teacher runs within each step, and nothing of it is stored.
"""

import random
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from sidevocab.building.merged.stage import normalized_std
from sidevocab.building.merged.student import SideModel, Student
from sidevocab.building.merged.text import (
    HeldOut,
    choose_windows,
    take_tokens,
    window_lengths,
    windows_holding,
)
from sidevocab.building.mining.text import WindowedText
from sidevocab.evaluation.inference import batch_by_length
from sidevocab.evaluation.losses import Passage, divergence
from sidevocab.evaluation.predictor import (
    MEASURING_RATES,
    NO_MASKS,
    Example,
    MaskRates,
)
from sidevocab.evaluation.readouts import Readout, readout_of
from sidevocab.evaluation.synthetic import common_words
from sidevocab.pack.initializers import untrained_bias
from sidevocab.terms import Term

TOKENS_SEARCHED_PER_TOKEN_READ = 3  # Windows are chosen for their terms.

_HELD_OUT_WINDOW_TOKENS = 64
_HELD_OUT_SHARE = 0.3  # These two are shares of `BuildConfig.tokens`, and come on top of it.
_ORDINARY_SHARE = 0.2
_HELD_OUT_TOKENS = 4000, 40_000
_TERM_FREE_SHARE = 0.2  # Of the held-out sample, at most. Such windows say little about a pack.
_SYNTHETIC_FOR_ONE_CHECKED = 5
_SAMPLE_WINDOWS = 50
_FEWEST_SAMPLE_MASKS = 16

_TRAINING_RATES = MaskRates(neighbour=0.5, other=0.12)
_LABEL_SHARE = 0.2  # Of the target at a mask in real text. The rest is the teacher's distribution.
_INPUT_ONLY_PROBABILITY = 0.01

_LOSS_WEIGHTS = {"embedding": 300.0, "text": 3.0}
_BARE_SHARE = 0.2  # A query is often a term alone.
_SWAP_RATE = 0.3  # Templates are few, so some of their words are replaced with random ones.


class TextWindow(NamedTuple):
    """A short stretch of text to train on, with its length in base tokens."""

    text: str
    base_tokens: int
    is_synthetic: bool = False


class EncoderData:
    """Divides the text among its uses, given all the terms that may be kept.

    Attributes:
        train: This process's windows of the domain's text and of out-of-domain text.
        synthetic: Its windows of the synthetic text for rare listed terms.
        held_out: The passages on which the loss is measured.
        sample_final: (n, width), some of the teacher's final states, at masks if it has them.
        middle_std: (width,), the `normalized_std` of the teacher's middle states.
    """

    def __init__(self, side: SideModel) -> None:
        text, terms, rng = side.text, side.terms, random.Random(side.job.config.seed)
        self._side, self._text = side, text
        stream, tokens = text.stream, TOKENS_SEARCHED_PER_TOKEN_READ * text.tokens
        holding = windows_holding(terms[side.inherited_count :], stream)
        chosen = take_tokens(holding, stream, tokens) or choose_windows(stream, tokens, rng)
        domain = _windows(text.train, chosen, is_synthetic=not text.has_corpus)

        ordinary = []
        if text.ordinary:
            cut = text.cut(text.ordinary, _HELD_OUT_WINDOW_TOKENS)
            chosen = choose_windows(cut.stream, _ORDINARY_SHARE * text.tokens, rng)
            ordinary = _windows(cut, sorted(chosen))
        checked = (len(ordinary) + 1) // 2 if text.ordinary_source == "given" else len(ordinary)
        spare = max(0, len(text.synthetic) - len(text.given.listed))
        held = min(len(text.synthetic) // _SYNTHETIC_FOR_ONE_CHECKED, spare)

        share = text.job.distributed.share
        self.train = share(domain) + share(ordinary[checked:])
        self.synthetic = share(self._synthetic_windows(text.synthetic[held:]))
        self.held_out: HeldOut = {
            "held-out": self._held_out_passages(terms, rng),
            "ordinary": [Passage(window.text) for window in ordinary[:checked]],
            "synthetic": [Passage(w.text) for w in self._synthetic_windows(text.synthetic[:held])],
        }
        middle, self.sample_final = self._sample_states(domain[-_SAMPLE_WINDOWS:])
        self.middle_std = normalized_std(middle)

    def _held_out_passages(self, terms: Sequence[Term], rng: random.Random) -> list[Passage]:
        """Return a weighted sample of windows, stratified by whether they contain a term."""
        text = self._text.cut(self._text.held_out, _HELD_OUT_WINDOW_TOKENS)
        fewest, most = _HELD_OUT_TOKENS
        tokens = min(most, max(fewest, _HELD_OUT_SHARE * self._text.tokens))
        holding = sorted(
            windows_holding(terms, text.with_unknown_characters(self._text.base_encoder))
        )
        free = sorted(set(range(len(text.windows))) - set(holding))
        if holding and not self._text.job.view.head:
            free = []  # They have the base's own embeddings, and would only dilute the figure.
        weights: dict[int, float] = {}
        for stratum, share in (holding, 1 - _TERM_FREE_SHARE), (free, _TERM_FREE_SHARE):
            chosen = take_tokens(rng.sample(stratum, len(stratum)), text.stream, share * tokens)
            weights |= {index: len(stratum) / len(chosen) for index in chosen}
        return [Passage(text.windows[index], weight=weights[index]) for index in sorted(weights)]

    def _synthetic_windows(self, documents: Sequence[str]) -> list[TextWindow]:
        if not documents:
            return []
        text = self._text.cut(documents)
        return _windows(text, range(len(text.windows)), is_synthetic=True)

    @torch.no_grad()
    def _sample_states(self, windows: Sequence[TextWindow]) -> tuple[Tensor, Tensor]:
        """Return the base's middle states at all tokens, and its final states at masks."""
        frozen, config = self._side.frozen, self._side.job.config
        encoder = self._side.encoder_for(0)
        rates = MEASURING_RATES if frozen.view.is_masked else NO_MASKS
        generator = torch.Generator().manual_seed(config.seed)
        examples = [
            encoder.example(encoder.encode_to_fit(w.text), rates, generator) for w in windows
        ]
        batches = list(batch_by_length(examples, len, config.micro_batch_tokens))
        states = [frozen.states([example.ids for example in batch]) for batch in batches]
        middle, final = map(torch.cat, zip(*states, strict=True))
        at_masks = final[torch.cat([example.is_masked for batch in batches for example in batch])]
        return middle, at_masks if len(at_masks) >= _FEWEST_SAMPLE_MASKS else final


class Use(NamedTuple):
    """One use of a term: the term's index, the ids of a window, and the position among them."""

    term: int
    ids: list[int]
    at: int
    is_synthetic: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class EncoderStudent(Student):
    """A student that sees a whole text at once. A subclass adds the loss on the model's output.

    Attributes:
        reach: About how many tokens a training example has on each side of its term.
        converged_loss: The `output_loss` below which a term has little left to learn.
        state_weight: The weight of the loss on hidden states, against the `output_loss`.
    """

    reach: ClassVar[int]
    converged_loss: ClassVar[float]
    state_weight: ClassVar[float] = 5.0

    data: EncoderData

    def tie_head(self) -> None:
        """Initialise any side head from the input embeddings as they are now."""

    @abstractmethod
    def training_example(self, use: Use, rng: random.Random) -> Example:
        """Return an example of one use of a term."""

    @abstractmethod
    def output_loss(self, batch: dict[Example, Use], teacher: Tensor, own: Tensor) -> Tensor:
        """Return each example's loss, given the final states of them all: (examples,)."""

    def _crop(self, use: Use, rng: random.Random) -> list[int]:
        """Return the tokens around a term. Distant ones cost time and add little signal."""
        before = rng.randint(self.reach // 2, 3 * self.reach // 2)
        return use.ids[max(0, use.at - before) : use.at + 1 + 2 * self.reach - before]


class MaskedStudent(EncoderStudent):
    """A student that fills masks."""

    reach = 6
    converged_loss = 0.05

    @torch.no_grad()
    def tie_head(self) -> None:
        """Tie the output embeddings to the inputs, with mean odds of 1 against base tokens."""
        side, states = self.side, self.data.sample_final
        side.weights.tie_head(side.subwords)
        head = side.head(initial_bias=torch.zeros_like(side.weights.bias))
        log_odds = side.logits(head, states) - side.frozen.head.log_normalizer(states)[:, None]
        side.weights.bias.copy_(np.log(len(states)) - log_odds.logsumexp(0))

    def training_example(self, use: Use, rng: random.Random) -> Example:
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        return self.encoder.example(self._crop(use, rng), _TRAINING_RATES, generator)

    def output_loss(self, batch: dict[Example, Use], teacher: Tensor, own: Tensor) -> Tensor:
        """Return the divergence from the teacher's distribution, mixed with the loss on labels."""
        is_masked, labels = masked_labels(list(batch))
        at_masks = teacher[base_places(list(batch))[is_masked]], own[is_masked]
        expected, actual = (self.side.frozen.head.logits(s).log_softmax(-1) for s in at_masks)
        owners = torch.repeat_interleave(torch.stack([e.is_masked.sum() for e in batch]))
        shares = actual.new_tensor([_target_shares(*item) for item in batch.items()])[owners]
        nll = functional.nll_loss(actual, labels.to(actual.device), reduction="none")
        losses = (shares * torch.stack([divergence(expected, actual), nll], dim=1)).sum(1)
        return losses.new_zeros(len(batch)).index_add(0, owners.to(losses.device), losses)

    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        if self.side.text.has_corpus:  # A form is as likely at a typical mask as it is frequent.
            return np.log(uses / self.stream.token_count)
        # The terms share a small probability, by the frequencies that they were given.
        terms = self.side.terms
        given = [term.frequency for term in terms if term.frequency]
        usual = float(np.median(given)) if given else 1.0
        shares = np.array([term.frequency or usual for term in terms for _ in term.forms])
        return np.log(_INPUT_ONLY_PROBABILITY * shares / shares.sum())[: len(uses)]


class ReadoutStudent(EncoderStudent):
    """A student that is trained to match the base's `readout`. Its side logits stay low."""

    reach = 8
    converged_loss = 0.3

    @cached_property
    def readout(self) -> Readout:
        return readout_of(self.side.frozen.view)

    def training_example(self, use: Use, rng: random.Random) -> Example:
        ids = [use.ids[use.at]] if rng.random() < _BARE_SHARE else self._crop(use, rng)
        if use.is_synthetic:
            is_swapped = (i < self.side.side_start and rng.random() < _SWAP_RATE for i in ids)
            ids = [rng.choice(self._words) if next(is_swapped) else i for i in ids]
        prompt = self.encoder.encode_base(rng.choice(self.readout.prompts).strip())
        return self.encoder.example(prompt + ids)

    def output_loss(self, batch: dict[Example, Use], teacher: Tensor, own: Tensor) -> Tensor:
        base_loss, own_loss = self.readout.losses(
            teacher.split(list(map(len, batch))), own.split([len(e.ids) for e in batch])
        )
        return _LOSS_WEIGHTS[self.readout.kind] * (own_loss - base_loss)

    @cached_property
    def _words(self) -> list[int]:
        return common_words(self.side.frozen.view)

    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        return np.full(len(uses), untrained_bias(len(uses), self.side.frozen.view))


class DecodingStudent(ReadoutStudent):
    """A decoder must generate a whole term from one embedding. That takes many, short examples."""

    reach = 3
    state_weight = 0.5


def masked_labels(batch: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """Return which tokens of `batch` are masked, (tokens,), and their labels, (masks,)."""
    is_masked = torch.cat([example.is_masked for example in batch])
    return is_masked, torch.cat([example.labels for example in batch])[is_masked]


def base_places(batch: Sequence[Example]) -> Tensor:
    """Return where each token of `batch` ends among all of its base ids: (tokens,)."""
    starts = torch.tensor([0, *map(len, batch)]).cumsum(0)
    return torch.cat([example.base_places + starts[at] for at, example in enumerate(batch)])


def _target_shares(example: Example, use: Use) -> tuple[float, float]:
    """Return the weights of the teacher's distribution and of the text's own token."""
    if example.has_unknown:  # The base reads [UNK] there, so its distribution is no target.
        return 0, 1
    return (1, 0) if use.is_synthetic else (1 - _LABEL_SHARE, _LABEL_SHARE)


def _windows(
    text: WindowedText, indices: Sequence[int], *, is_synthetic: bool = False
) -> list[TextWindow]:
    lengths = window_lengths(text.stream).tolist()
    return [TextWindow(text.windows[index], lengths[index], is_synthetic) for index in indices]
