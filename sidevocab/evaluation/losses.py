"""The base's and the pack's loss on passages of text, for each kind of model.

A build's budget and `evaluate` both call `score_passages`.
"""

import math
import random
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.evaluation.fidelity import compare, trials_at
from sidevocab.evaluation.inference import batch_by_length
from sidevocab.evaluation.predictor import MEASURING_RATES, Example, Predictor, at_or_beside
from sidevocab.evaluation.stats import PairedLoss, Trial, percent
from sidevocab.pack.manifest import (
    AnyMeasure,
    CausalMeasure,
    MaskedMeasure,
    Measure,
    Neighbours,
    ReadoutMeasure,
)

SHORT_PASSAGE_BYTES = 1000
LONG_PASSAGE_BYTES = 6000

# The tokens whose loss is attributed to a term, as offsets from it, in order of precedence.
_CAUSAL_OFFSETS = (0, 1, 2, 3, 4)
_MASKED_OFFSETS = (1, -1)
_NO_TERM = -1

_TERM_MASK_RATE = 0.3
_STRETCH_TOKENS = 200
_ERROR_GROUPS = 16


class Passage(NamedTuple):
    """A text that fits the model's context.

    Attributes:
        document: The number of the document that it is from.
        weight: How many passages it stands for in a stratified sample.
    """

    text: str
    document: int = 0
    weight: float = 1.0


class TermUse(NamedTuple):
    """One use of a term, and how much the loss rose at and near it."""

    token_id: int
    cost: float


@dataclass(frozen=True, kw_only=True)
class PassageScore:
    """How the base and the pack did on one passage.

    Attributes:
        losses: (n, 2), the base's and the pack's loss on each scored token in nats, times any
            importance weight. A readout has one loss for the whole passage.
        size: What their sum is averaged over: bytes, tokens for a masked model, or 1 for a readout.
        ids: The pack's ids of the passage.
        read_only_cost: The rise in the loss among base tokens alone, without the side logits.
        uses: The rise that is attributed to each use of a term.
        harms: The same for choosing terms. On a masked model it is the KL divergence.
        untrained_cost: The part of the rise that is due to the low logits of untrained terms.
        guesses: Whether a causal model's likeliest token was right at each term.
        neighbour_losses: (n, 2), the losses on masked tokens beside terms, among base tokens alone.
    """

    passage: Passage
    losses: Tensor
    size: float
    ids: list[int]
    read_only_cost: float
    uses: list[TermUse]
    harms: list[TermUse]
    untrained_cost: float = 0.0
    guesses: Sequence[Trial] = ()
    neighbour_losses: Tensor = field(default_factory=lambda: torch.zeros(0, 2))

    @property
    def base_loss(self) -> float:
        return float(self.losses[:, 0].sum())

    @property
    def pack_loss(self) -> float:
        return float(self.losses[:, 1].sum())


@torch.no_grad()
def score_passages(predictor: Predictor, passages: Sequence[Passage]) -> list[PassageScore]:
    """Score each passage in base tokens without the pack, and in merged tokens with it."""
    if predictor.view.is_causal:
        return list(_score_causal(predictor, passages))
    score = _score_masked if predictor.view.is_masked else _score_readouts
    return list(score(predictor, passages))


def summarize(
    predictor: Predictor, scores: Sequence[PassageScore], *, in_domain: bool
) -> AnyMeasure:
    """Return the figures that a pack records for `scores`, which are in the corpus's order."""
    view, encoder = predictor.view, predictor.encoder
    base_ids = [encoder.encode_base(score.passage.text) for score in scores]
    weights = np.array([score.passage.weight for score in scores])
    base_tokens = weights @ list(map(len, base_ids))
    counted = scores
    if in_domain and not view.head:  # Text with no term has the base's own embedding.
        counted = [score for score in scores if score.uses] or scores
    loss, size = _loss_by_stretch(counted), max(1, weights @ [score.size for score in scores])
    base_loss, pack_loss = sum(loss.base) / size, sum(loss.pack) / size
    scored_bytes = (s.size if view.is_causal else len(s.passage.text.encode()) for s in counted)
    common = Measure(
        bytes=round(sum(scored_bytes)),
        term_uses=sum(encoder.count_terms(score.ids) for score in scores),
        tokens_saved=percent(base_tokens - weights @ [len(s.ids) for s in scores], base_tokens),
        cost=loss.cost,
        cost_error=loss.standard_error,
        read_only_cost=percent(weights @ [s.read_only_cost for s in scores], sum(loss.base)),
    ).model_dump()
    if view.is_causal:
        return CausalMeasure(
            **common,
            base_bits_per_byte=round(base_loss / math.log(2), 4),
            pack_bits_per_byte=round(pack_loss / math.log(2), 4),
        )
    if not view.is_masked:
        return ReadoutMeasure(**common, output=predictor.readout.kind)
    unknown_id = view.tokenizer.unk_token_id
    return MaskedMeasure(
        **common,
        masked_tokens=sum(len(score.losses) for score in scores),
        base_loss=round(base_loss, 4),
        pack_loss=round(pack_loss, 4),
        neighbours=neighbour_loss(scores),
        masked_terms=0,  # Masking terms takes a pass of its own: see `cloze_trials`.
        term_accuracy=0,
        base_unknowns=sum(ids.count(unknown_id) for ids in base_ids),
        pack_unknowns=sum(score.ids.count(unknown_id) for score in scores),
    )


def neighbour_loss(scores: Sequence[PassageScore]) -> Neighbours:
    """Return the mean loss on the masked tokens beside terms."""
    losses = torch.cat([score.neighbour_losses for score in scores])
    base, pack = (round(total / max(1, len(losses)), 4) for total in losses.sum(0).tolist())
    return Neighbours(masked_tokens=len(losses), base_loss=base, pack_loss=pack)


@torch.no_grad()
def cloze_trials(predictor: Predictor, passages: Sequence[Passage]) -> list[Trial]:
    """Mask some terms, and return whether a masked model predicts each.

    The base gets a mask for each subword, and must get all of them right.
    """
    encoder, tokenizer = predictor.encoder, predictor.view.tokenizer
    cases, base_inputs, pack_inputs = [], [], []
    for passage in passages:
        example = encoder.example(encoder.encode_to_fit(passage.text))
        draws = torch.rand(len(example.ids), generator=_generator_for(passage))
        is_asked = (example.ids >= predictor.view.side_start) & (draws < _TERM_MASK_RATE)
        if is_asked.any():
            lengths = example.base_places.diff(prepend=torch.tensor([-1]))
            is_subword = is_asked.repeat_interleave(lengths)
            cases.append((example, is_asked, is_subword, lengths[is_asked].tolist()))
            base_inputs.append(example.base_ids.masked_fill(is_subword, tokenizer.mask_token_id))
            pack_inputs.append(example.ids.masked_fill(is_asked, tokenizer.mask_token_id))

    trials: list[Trial] = []
    base_outputs = predictor.run(base_inputs, with_pack=False)
    outputs = zip(cases, base_outputs, predictor.run(pack_inputs, with_pack=True), strict=True)
    for (example, is_asked, is_subword, term_lengths), base, own in outputs:
        subwords = example.base_ids[is_subword]
        base_guesses = predictor.logits(base[is_subword], with_pack=False).argmax(1).cpu()
        is_right = (base_guesses == subwords) & (subwords != tokenizer.unk_token_id)
        base_right = [bool(term.all()) for term in is_right.split(term_lengths)]
        guesses = predictor.logits(own[is_asked], with_pack=True).argmax(1).cpu()
        trials += zip(base_right, (guesses == example.ids[is_asked]).tolist(), strict=True)
    return trials


def run_examples(
    predictor: Predictor, examples: Sequence[Example]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield an encoder's outputs for each example: in base tokens, and with the pack."""
    base = predictor.run([example.base_ids for example in examples], with_pack=False)
    own = predictor.run([example.ids for example in examples], with_pack=True)
    return zip(base, own, strict=True)


def divergence(expected: Tensor, actual: Tensor) -> Tensor:
    """Return the KL divergence of two sets of log-probabilities: (n, ids) -> (n,)."""
    return functional.kl_div(actual, expected, reduction="none", log_target=True).sum(-1)


def _score_causal(predictor: Predictor, passages: Sequence[Passage]) -> Iterator[PassageScore]:
    """Score every token, or for a read-only pack those of each passage's second half."""
    encoder, side_start = predictor.encoder, predictor.view.side_start
    untrained_ids = torch.tensor(predictor.untrained_ids, dtype=torch.long)
    comparisons = compare(predictor, [passage.text for passage in passages])
    for passage, (prompt_ids, ids, lengths, base, pack) in zip(passages, comparisons, strict=True):
        is_term, is_untrained = ids >= side_start, torch.isin(ids, untrained_ids)
        rise = pack.nll - base.nll
        if predictor.read_only:  # Its terms lie in the prompt, so no loss falls near them.
            uses = []
            harms = _shared_equally([i for i in prompt_ids if i >= side_start], float(rise.sum()))
        else:
            owners = _owners(is_term, _CAUSAL_OFFSETS).masked_fill(is_untrained, _NO_TERM)
            uses = harms = _summed_by_owner(ids, rise, owners)
        # Neither the prompt nor what lies beyond the model's context is scored.
        base_length = sum(map(len, encoder.expand(encoder.encode(passage.text))))
        yield PassageScore(
            passage=passage,
            losses=torch.stack([base.nll, pack.nll], dim=1),
            size=round(len(passage.text.encode()) * int(lengths.sum()) / max(1, base_length)),
            ids=prompt_ids + ids.tolist(),
            read_only_cost=float((pack.first_subword_nll - base.first_subword_nll).sum()),
            uses=uses,
            harms=harms,
            untrained_cost=float(rise[is_untrained].sum()),
            guesses=trials_at(is_term, base.is_correct, pack.is_correct),
        )


def _score_masked(predictor: Predictor, passages: Sequence[Passage]) -> Iterator[PassageScore]:
    """Mask base tokens all over each passage, the same ones with and without the pack."""
    encoder, base_size = predictor.encoder, predictor.view.head_size
    encoded = [encoder.encode_to_fit(passage.text) for passage in passages]
    examples = [
        encoder.example(ids, MEASURING_RATES, _generator_for(passage))
        for ids, passage in zip(encoded, passages, strict=True)
    ]
    outputs = run_examples(predictor, examples)
    for passage, ids, example, (base, own) in zip(
        passages, encoded, examples, outputs, strict=True
    ):
        is_masked, is_term = example.is_masked, example.ids >= predictor.view.side_start
        base_logits = predictor.logits(base[example.base_places[is_masked]], with_pack=False)
        logits = predictor.logits(own[is_masked], with_pack=True)
        expected, actual = (side[:, :base_size].log_softmax(1) for side in (base_logits, logits))
        labels, weights = example.labels[is_masked].to(own.device), example.mask_weights[is_masked]
        base_nll, read_only_nll, pack_nll = (
            functional.nll_loss(log_probs, labels, reduction="none").cpu()
            for log_probs in (expected, actual, logits.log_softmax(1))
        )
        # For one term, the divergence is far less noisy than the loss on a few labels.
        rise, harm = torch.zeros(2, len(is_masked))
        rise[is_masked] = pack_nll - base_nll
        harm[is_masked] = weights * divergence(expected, actual).cpu()
        owners, is_neighbour = _owners(is_term, _MASKED_OFFSETS), at_or_beside(is_term)[is_masked]
        yield PassageScore(
            passage=passage,
            losses=weights[:, None] * torch.stack([base_nll, pack_nll], dim=1),
            size=float(weights.sum()),
            ids=ids,
            read_only_cost=float(weights @ (read_only_nll - base_nll)),
            uses=_summed_by_owner(example.ids, rise, owners.where(is_masked, _NO_TERM)),
            harms=_summed_by_owner(example.ids, harm, owners),
            neighbour_losses=torch.stack([base_nll, read_only_nll], dim=1)[is_neighbour],
        )


def _score_readouts(predictor: Predictor, passages: Sequence[Passage]) -> Iterator[PassageScore]:
    """Compare the embedding of each passage, or a decoder's output for it, with the base's."""
    encoder, prompts = predictor.encoder, predictor.readout.prompts
    texts = [random.Random(passage.text).choice(prompts) + passage.text for passage in passages]
    examples = [encoder.example(encoder.encode_to_fit(text)) for text in texts]
    states = dict(zip(examples, run_examples(predictor, examples), strict=True))
    losses: dict[Example, Tensor] = {}
    for batch in batch_by_length(examples, len, predictor.batch_tokens):
        base, own = zip(*(states[example] for example in batch), strict=True)
        losses.update(zip(batch, predictor.readout_losses(base, own), strict=True))
    for passage, example in zip(passages, examples, strict=True):
        rise = float(losses[example].diff())
        uses = _shared_equally(example.ids[example.ids >= predictor.view.side_start].tolist(), rise)
        yield PassageScore(
            passage=passage,
            losses=losses[example][None],
            size=1,
            ids=encoder.encode(passage.text),
            read_only_cost=rise,
            uses=uses,
            harms=uses,
        )


def _loss_by_stretch(scores: Sequence[PassageScore]) -> PairedLoss:
    """Group the losses into long stretches of text, since neighbouring passages are alike.

    A long passage is split first, so that a few of them still give a standard error.
    """
    parts = [
        (score.passage.weight * part.sum(0)).tolist()
        for score in scores
        for part in score.losses.tensor_split(max(1, round(len(score.losses) / _STRETCH_TOKENS)))
    ]
    stretches = np.array_split(np.arange(len(parts)), min(_ERROR_GROUPS, len(parts)))
    base, pack = zip(*parts, strict=True)
    return PairedLoss(base, pack, [group for group, own in enumerate(stretches) for _ in own])


def _generator_for(passage: Passage) -> torch.Generator:
    """Return a generator that gives a text the same masks each time."""
    return torch.Generator().manual_seed(zlib.crc32(passage.text.encode()))


def _owners(is_term: Tensor, offsets: Sequence[int]) -> Tensor:
    """Return, for each token, the position of the term that its loss counts for, or `_NO_TERM`."""
    owners = torch.full((len(is_term),), _NO_TERM)
    term_positions = is_term.nonzero().flatten()
    for offset in reversed(offsets):
        owned = term_positions + offset
        is_inside = (owned >= 0) & (owned < len(owners))
        owners[owned[is_inside]] = term_positions[is_inside]
    return owners


def _summed_by_owner(ids: Tensor, rise: Tensor, owners: Tensor) -> list[TermUse]:
    """Sum the rise in loss over the tokens that count for each term. All are (length,)."""
    is_owned = owners != _NO_TERM
    costs = torch.zeros(len(ids)).index_add_(0, owners[is_owned], rise[is_owned])
    return [TermUse(int(ids[at]), float(costs[at])) for at in owners[is_owned].unique()]


def _shared_equally(side_ids: Sequence[int], rise: float) -> list[TermUse]:
    return [TermUse(token_id, rise / len(side_ids)) for token_id in side_ids]
