"""Distilling a drafter for speculative decoding from the base's logits and hidden states."""

import copy
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from sidevocab.building.job import Job, TrainedDrafter
from sidevocab.building.mining.text import WindowedText
from sidevocab.building.optimizers import adamw, linear_schedule, muon, optimizer_step
from sidevocab.building.teacher import FrozenModel
from sidevocab.building.transcripts import Transcript
from sidevocab.distributed import Distributed
from sidevocab.evaluation.inference import batch_by_length
from sidevocab.model.drafter import MAX_TOKENS, UNSEEN, Drafter, Places, match_lengths
from sidevocab.model.view import same_draws
from sidevocab.pack.manifest import Drafting
from sidevocab.pack.weights import StoredDrafter
from sidevocab.progress import track
from sidevocab.tokenization.base_encoder import BaseEncoder

_WINDOW_TOKENS = 448
_LENGTH_MULTIPLE = 32
_TARGETS = 16
_DEPTH = 2
_DEPTH_DECAY = 0.7
_EPOCHS = 3
_BATCH_TOKENS = 1024
_SAMPLE_STATES = 6000
_PROMPT_WEIGHT = 0.5
_STATE_WEIGHT = 4.0
_WEIGHT_DECAY = 0.1
_DROPOUT = 0.1
_INITIAL_SCALE = 0.8
_RIDGE = 0.01


class _Window(NamedTuple):
    """Some base ids, and for each what the base computed just before it.

    Attributes:
        ids: (length,)
        hidden: (length, head width), the input of the head.
        targets: (length, `_TARGETS`), the ids that the base found likeliest.
        probabilities: (length, `_TARGETS`), how likely.
        weights: (length,), how much each position counts in the loss.
    """

    ids: Tensor
    hidden: Tensor
    targets: Tensor
    probabilities: Tensor
    weights: Tensor


def train_drafter(
    job: Job, transcripts: Sequence[Transcript], corpus: WindowedText, interrupt: threading.Event
) -> TrainedDrafter:
    """Distil a drafter from the base. The text's own next token is never a target.

    Args:
        job: The build.
        transcripts: This process's share of the text to train on.
        corpus: The whole corpus.
        interrupt: Once it is set on any process, training stops.
    """
    frozen, seed, distributed = job.frozen, job.config.seed, job.distributed
    token_totals = distributed.gather(sum(len(text.ids) for text in transcripts))
    stride = 1 + sum(token_totals) // _SAMPLE_STATES
    sample = torch.cat(
        distributed.join([text.hidden.flip(0)[::stride].clone() for text in transcripts])
    )
    frequencies = _token_frequencies(frozen, transcripts, corpus, distributed)
    generator = torch.Generator().manual_seed(seed)
    drafter = _initial_drafter(frozen, frequencies, sample.float(), generator)
    loss_of = _Loss(drafter, frozen, generator)

    steps, completed = 1 + _EPOCHS * max(token_totals) // _BATCH_TOKENS, False
    matrices = drafter.matrices
    others = [p for p in drafter.parameters() if all(p is not matrix for matrix in matrices)]
    optimizers = [
        muon(matrices, 6e-3, _WEIGHT_DECAY),
        adamw({"params": [*others, loss_of.state_gain], "lr": 1e-2}),
    ]
    with (
        suppress(KeyboardInterrupt),  # A second Ctrl-C must not lose the finished terms.
        track("Training the drafter", steps, show=job.show) as advance,
        torch.enable_grad(),
    ):
        windows = [window for text in transcripts for window in _windows(frozen, drafter, text)]
        for index, batch in enumerate(islice(_batches(windows, random.Random(seed)), steps)):
            if batch:
                with frozen.autocast():
                    loss = loss_of(batch)
                (loss / _BATCH_TOKENS).backward()
            optimizer_step(optimizers, linear_schedule(index, steps), distributed)
            advance(1)
            completed = index + 1 == steps
            if any(distributed.gather(interrupt.is_set())):
                break
    record = Drafting(
        tokens=len(drafter.tokens), text_tokens=sum(token_totals), completed=completed
    )
    return TrainedDrafter(StoredDrafter.of(drafter), record)


def _token_frequencies(
    frozen: FrozenModel,
    transcripts: Sequence[Transcript],
    corpus: WindowedText,
    distributed: Distributed,
) -> Tensor:
    """Return each base id's share of the corpus plus its share of the base's replies.

    A reply may quote its document, so it counts as from that source. An id that too few sources
    hold gets 0.
    """
    tokenizer, replies = frozen.view.tokenizer, [""] * len(corpus.divisions[0].numbers)
    own = [(t.document, t.ids[t.reply_start :].tolist()) for t in transcripts]
    for document, ids in distributed.join(own):
        if document is not None:
            replies[document] += tokenizer.decode(ids, skip_special_tokens=True) + "\n"
    texts = [corpus]
    if "".join(replies).strip():
        generated = WindowedText.of(replies, BaseEncoder(tokenizer), _WINDOW_TOKENS)
        texts.append(replace(generated, divisions=corpus.divisions))
    shares = np.zeros(frozen.view.side_start)
    for counts in (text.token_counts() for text in texts):
        shares[: len(counts)] += counts / max(1, counts.sum())
    shares[0] += not shares.any()  # It then learns only to copy, but its head needs a token.
    return torch.from_numpy(shares / shares.sum()).float()


@torch.no_grad()
def _initial_drafter(
    frozen: FrozenModel, frequencies: Tensor, hidden: Tensor, generator: torch.Generator
) -> Drafter:
    """Return a drafter for the commonest tokens, given a sample of states (n, head width)."""
    frequent = frequencies.sort(descending=True, stable=True).indices[:MAX_TOKENS]
    tokens = frequent[frequencies[frequent] > 0].sort().values
    embeddings = frozen.view.embed(tokens.to(frozen.device)).cpu()
    drafter = Drafter(len(tokens), embeddings.shape[1], hidden.shape[1])
    drafter.tokens = tokens.int()
    drafter.bias.copy_(frequencies[tokens].log() + 2)
    drafter.hidden_mean, drafter.hidden_spread = hidden.mean(0), hidden.std(0) + 1e-6
    drafter.embedding_mean = embeddings.mean(0)
    drafter.embedding_spread = (embeddings - drafter.embedding_mean).std() + 1e-6
    for matrix in drafter.matrices:
        matrix.normal_(std=0.5 * matrix.shape[1] ** -0.5, generator=generator)
    drafter.head_gain.fill_(1)
    drafter.echo.fill_(0.5)
    if min(len(tokens), len(hidden)) > len(drafter.echo):
        head = frozen.head.linear.weight[tokens].float().cpu()
        _factorize_head(drafter, head, embeddings, hidden, frequencies[tokens])
    return drafter.to(frozen.device)


def _factorize_head(
    drafter: Drafter, head: Tensor, embeddings: Tensor, hidden: Tensor, frequencies: Tensor
) -> None:
    """Initialise `state_in` and `token_out` as a low-rank factorisation of the base's head.

    Args:
        drafter: Its means and spreads must be set.
        head: (tokens, head width), the base's output embeddings of the drafter's tokens.
        embeddings: (tokens, embedding width), their input embeddings.
        hidden: (n, head width), states on which the factorisation is to be closest.
        frequencies: (tokens,)
    """
    states = (hidden - drafter.hidden_mean) / drafter.hidden_spread
    head = (head - head.mean(0)) * drafter.hidden_spread
    weighted = head * frequencies[:, None] ** 0.25
    with same_draws():
        _, _, directions = torch.svd_lowrank(states @ weighted.T, len(drafter.echo))
    reader = weighted.T @ directions
    reader /= (states @ reader).std(0) + 1e-9
    scores = head @ _ridge(states @ reader, states).T  # (tokens, width)
    balance = (scores.std(0) / scores.std(0).mean()).sqrt().clamp(min=1e-3)
    scores /= balance
    drafter.state_in.weight.copy_(_INITIAL_SCALE * (reader * balance).T)
    # The drafter reads input embeddings, which needn't be tied to the head.
    inputs = (embeddings - drafter.embedding_mean) / drafter.embedding_spread
    scorer = _ridge(inputs, _INITIAL_SCALE * scores / scores.std())
    drafter.token_out.weight[:, : len(scorer)] = scorer.T


def _ridge(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Return the matrix that best maps `inputs` (n, a) to `outputs` (n, b): (a, b)."""
    gram = inputs.T @ inputs
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    return torch.linalg.solve(gram, inputs.T @ outputs)


@torch.no_grad()
def _windows(frozen: FrozenModel, drafter: Drafter, text: Transcript) -> Iterator[_Window]:
    """Yield a transcript's windows. Only tokens that could be drafted get logits, for speed."""
    weights = torch.where(torch.arange(len(text.ids)) < text.reply_start, _PROMPT_WEIGHT, 1.0)
    for start in range(0, len(text.ids) - _DEPTH, _WINDOW_TOKENS):
        span = slice(start, start + _WINDOW_TOKENS)
        ids, hidden = text.ids[span], text.hidden[span]
        is_unoffered = torch.ones(frozen.view.head_size, dtype=torch.uint8, device=frozen.device)
        is_unoffered[drafter.tokens] = is_unoffered[ids] = 0
        # Other tokens fill the list up to one length, as `_pad` does the positions.
        offered = is_unoffered.argsort(stable=True)[: len(drafter.tokens) + _WINDOW_TOKENS]
        logits = frozen.head.logits(_pad([hidden])[0].to(frozen.device), offered)[: len(ids)]
        top = logits.topk(min(_TARGETS, len(offered)))
        targets, probabilities = offered[top.indices].cpu(), top.values.softmax(1).cpu()
        yield _Window(ids, hidden, targets, probabilities, weights[span])


def _pad(sequences: Sequence[Tensor]) -> Tensor:
    """Stack `sequences` at one of a few lengths. oneDNN keeps a kernel for each shape."""
    stacked = pad_sequence(list(sequences), batch_first=True)
    extra = -stacked.shape[1] % _LENGTH_MULTIPLE
    return functional.pad(stacked, (0, 0) * (stacked.ndim - 2) + (0, extra))


def _batches(windows: Sequence[_Window], rng: random.Random) -> Iterator[list[_Window]]:
    """Yield batches without end. They are empty on a process that has no windows."""
    while True:
        shuffled = rng.sample(windows, len(windows))
        epoch = list(batch_by_length(shuffled, lambda window: len(window.ids), _BATCH_TOKENS))
        yield from rng.sample(epoch, len(epoch)) or [[]]


class _Loss:
    """Cross-entropy with the base's distribution, and the error in predicting its next state.

    Attributes:
        state_gain: (width,), scales the drafter's state to the base's. Only training uses it.
    """

    def __init__(self, drafter: Drafter, frozen: FrozenModel, generator: torch.Generator) -> None:
        self._drafter, self._frozen, self._generator = drafter, frozen, generator
        self._embeddings = frozen.view.embed(drafter.tokens.long())
        self._initial = copy.deepcopy(drafter).requires_grad_(False)
        self.state_gain = nn.Parameter(torch.full_like(drafter.echo, 0.5))

    def __call__(self, batch: Sequence[_Window]) -> Tensor:
        """Return the loss, summed over positions and depths."""
        drafter, view = self._drafter, self._frozen.view
        ids, hidden, targets, probabilities, weights = (
            _pad(column).to(self._frozen.device) for column in zip(*batch, strict=True)
        )
        positions = torch.arange(ids.shape[1], device=ids.device)
        distances = positions[:, None] - positions
        matches, log_distances = match_lengths(ids, positions), distances.clamp(min=0).log1p()
        base = view.embed(ids)
        inputs, outputs = drafter.input_embeddings(ids, base), drafter.output_embeddings(ids, base)
        head = drafter.output_embeddings(drafter.tokens, self._embeddings)

        # A token's copy probabilities are summed at its first position, or past the end if absent.
        first_places = (ids[:, :, None] == ids[:, None]).byte().argmax(2)
        place_of = ids.new_full((len(ids), view.side_start), len(positions))
        target_places = place_of.scatter_(1, ids, first_places).gather(1, targets.flatten(1))
        target_places, target_tokens = target_places.view_as(targets), drafter.index_of(targets)
        target_states = self._initial.first_state(hidden).float() / _INITIAL_SCALE

        is_kept = torch.rand(hidden.shape, generator=self._generator).to(ids.device) > _DROPOUT
        state = drafter.first_state(hidden.where(is_kept, drafter.hidden_mean.to(hidden)))
        loss = torch.zeros((), device=ids.device)
        for depth in range(_DEPTH):
            read, asked = slice(depth, -1), slice(depth + 1, None)
            seen = matches[:, read].masked_fill(distances[read] < depth, UNSEEN)  # Not the drafts.
            places = Places(outputs, seen, log_distances[read])
            state, token_logits, place_logits = drafter(
                state[:, :-1], inputs[:, read], places, head
            )
            total = token_logits.logsumexp(2, keepdim=True).float()
            total = total.logaddexp(place_logits.logsumexp(2, keepdim=True))
            by_place, other = (place_logits - total).exp().split([len(positions), 1], dim=2)
            copied = by_place.new_zeros(*by_place.shape[:2], len(positions) + 1)
            copied = copied.scatter_add(2, first_places[:, None].expand_as(by_place), by_place)

            token, place = target_tokens[:, asked], target_places[:, asked]
            own = (token_logits.gather(2, token.clamp(max=len(head) - 1)) - total).exp()
            is_new = (token == len(head)) & (place > positions[: -depth - 1, None])
            mass = own * (token < len(head)) + other * is_new + copied.gather(2, place)
            cross_entropy = -(probabilities[:, asked] * (mass + 1e-9).log()).sum(2)
            predicted = self.state_gain * functional.layer_norm(state, state.shape[-1:])
            error = (predicted - target_states[:, asked]).square().mean(2)
            losses = weights[:, asked] * (cross_entropy + _STATE_WEIGHT * error)
            loss = loss + _DEPTH_DECAY**depth * losses.sum()
        return loss
