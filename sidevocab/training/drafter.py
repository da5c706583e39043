"""Training a drafter to guess what the base would sample, a few tokens ahead of it."""

import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from sidevocab.distributed import Distributed
from sidevocab.layers.drafter import MAX_TOKENS, TEMPERATURE, UNSEEN, Drafter, Places, match_lengths
from sidevocab.mining.text import WindowedText
from sidevocab.pack.drafter import StoredDrafter
from sidevocab.pack.manifest import Drafting
from sidevocab.progress import track
from sidevocab.teacher.frozen import FrozenModel
from sidevocab.teacher.outputs import batch_by_length
from sidevocab.training.stages import adamw, linear_schedule, muon, optimizer_step

_WINDOW_TOKENS = 384
_TARGETS = 16
_DEPTH = 2
_DEPTH_DECAY = 0.7
_EPOCHS = 3
_BATCH_TOKENS = 1024
_SAMPLE_WINDOWS = 64
_LR = 1.0
_DECAY = 0.1
_DROPOUT = 0.1


@dataclass(frozen=True, eq=False)
class _Window:
    """Some base ids, and for each what the base computed just before it.

    Attributes:
        ids: (length,)
        hidden: (length, head width), the input of the head.
        targets: (length, `_TARGETS`), the ids that the base was likeliest to sample.
        probabilities: (length, `_TARGETS`), how likely.
    """

    ids: Tensor
    hidden: Tensor
    targets: Tensor
    probabilities: Tensor

    def __len__(self) -> int:
        return len(self.ids)


class TrainedDrafter(NamedTuple):
    """A drafter's weights and its record, as a pack holds them."""

    weights: StoredDrafter
    record: Drafting


def train_drafter(
    frozen: FrozenModel,
    texts: Sequence[tuple[Tensor, Tensor]],
    corpus: WindowedText,
    seed: int,
    distributed: Distributed,
    interrupt: threading.Event,
    *,
    show: bool,
) -> TrainedDrafter:
    """Distil a drafter from the base. The text's own next token is never a target.

    Args:
        frozen: The base.
        texts: This process's windows: the base ids of each, and the final state before each id.
        corpus: The whole corpus. Its frequent tokens get embeddings, if enough sources hold them.
        seed: Seeds the weights and the order of the batches.
        distributed: The processes that share the work.
        interrupt: Once it is set on any process, training stops.
        show: Whether to show progress.
    """
    sample = distributed.join([hidden[::4].clone() for _, hidden in texts[:_SAMPLE_WINDOWS]])
    token_counts = torch.from_numpy(corpus.token_counts())
    if not token_counts.any():  # It then learns only to copy, but its head needs a row.
        token_counts = torch.ones(1, dtype=torch.long)
    generator = torch.Generator().manual_seed(seed)
    drafter = _starting_drafter(frozen, token_counts, torch.cat(sample), generator)
    pieces = [
        piece
        for ids, hidden in texts
        for piece in zip(ids.split(_WINDOW_TOKENS), hidden.split(_WINDOW_TOKENS), strict=True)
        if len(piece[0]) > _DEPTH
    ]
    token_totals = distributed.gather(sum(len(ids) for ids, _ in pieces))
    steps, completed = 1 + _EPOCHS * max(token_totals) // _BATCH_TOKENS, False
    matrices = drafter.matrices
    others = [p for p in drafter.parameters() if all(p is not matrix for matrix in matrices)]
    optimizers = [muon(matrices, 6e-3 * _LR, _DECAY), adamw({"params": others, "lr": 1e-2 * _LR})]
    embeddings = frozen.view.embed(drafter.tokens.long())
    with (
        suppress(KeyboardInterrupt),  # Not even a second Ctrl-C loses the terms that are finished.
        track("Training the drafter", steps, show=show) as advance,
        torch.enable_grad(),
    ):
        windows = [_with_targets(frozen, drafter, *piece) for piece in pieces]
        for index, batch in enumerate(islice(_batches(windows, random.Random(seed)), steps)):
            if batch:
                with frozen.autocast():
                    loss = _loss(drafter, frozen, batch, embeddings, generator)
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


@torch.no_grad()
def _starting_drafter(
    frozen: FrozenModel, token_counts: Tensor, hidden: Tensor, generator: torch.Generator
) -> Drafter:
    frequent = token_counts.sort(descending=True, stable=True).indices[:MAX_TOKENS]
    tokens = frequent[token_counts[frequent] > 0].sort().values
    embeddings = frozen.view.embed(tokens.to(frozen.device)).float().cpu()
    drafter = Drafter(len(tokens), embeddings.shape[1], hidden.shape[1])
    drafter.tokens = tokens.int()
    drafter.bias.copy_((token_counts[tokens] / token_counts.sum()).log() + 2)
    drafter.hidden_mean, drafter.hidden_spread = (
        hidden.float().mean(0),
        hidden.float().std(0) + 1e-6,
    )
    drafter.embedding_mean = embeddings.mean(0)
    drafter.embedding_spread = (embeddings - drafter.embedding_mean).std() + 1e-6
    for matrix in drafter.matrices:
        matrix.normal_(std=0.5 * matrix.shape[1] ** -0.5, generator=generator)
    drafter.head_gain.fill_(1)
    drafter.echo.fill_(0.5)
    return drafter.to(frozen.device)


@torch.no_grad()
def _with_targets(frozen: FrozenModel, drafter: Drafter, ids: Tensor, hidden: Tensor) -> _Window:
    """Sample among the tokens that the drafter could offer, which spares most of the head."""
    offered = torch.cat([drafter.tokens.long(), ids.to(frozen.device)]).unique()
    logits = frozen.head.logits(hidden.to(frozen.device), offered)
    top = (logits / TEMPERATURE).softmax(1).topk(min(_TARGETS, len(offered)))
    padding = 0, _TARGETS - top.indices.shape[1]
    targets, probabilities = (
        functional.pad(v, padding) for v in (offered[top.indices], top.values)
    )
    return _Window(ids, hidden, targets.cpu(), probabilities.cpu())


def _batches(windows: Sequence[_Window], rng: random.Random) -> Iterator[list[_Window]]:
    """Yield batches without end. They are empty on a process that has no windows."""
    while True:
        epoch = list(batch_by_length(rng.sample(windows, len(windows)), len, _BATCH_TOKENS))
        yield from rng.sample(epoch, len(epoch)) or [[]]


def _loss(
    drafter: Drafter,
    frozen: FrozenModel,
    batch: Sequence[_Window],
    embeddings: Tensor,
    generator: torch.Generator,
) -> Tensor:
    """Return the cross-entropy with the base's distribution, summed over positions and depths."""
    columns = zip(*(vars(window).values() for window in batch), strict=True)
    ids, hidden, targets, probabilities = (
        pad_sequence(list(column), batch_first=True).to(frozen.device) for column in columns
    )
    positions = torch.arange(ids.shape[1], device=ids.device)
    distances = positions[:, None] - positions
    matches = match_lengths(ids, positions).masked_fill(distances < 0, UNSEEN)
    log_distances = distances.clamp(min=0).log1p()
    inputs, rows = drafter.rows(ids, frozen.view.embed(ids))
    _, head = drafter.rows(drafter.tokens, embeddings)

    # A token's places all add to its first one. Without any, it gets the index past the last.
    first_places = (ids[:, :, None] == ids[:, None]).byte().argmax(2)
    place_of = ids.new_full((len(ids), frozen.view.side_start), len(positions))
    target_places = place_of.scatter_(1, ids, first_places).gather(1, targets.flatten(1))
    target_places = target_places.view_as(targets)
    target_tokens = drafter.index_of(targets)
    is_new = (target_tokens == len(head)) & (target_places >= positions[:, None])

    is_kept = torch.rand(hidden.shape, generator=generator).to(ids.device) > _DROPOUT
    state = drafter.first_state(hidden.where(is_kept, drafter.hidden_mean.to(hidden)))
    loss = torch.zeros((), device=ids.device)
    for depth in range(_DEPTH):
        read, asked = slice(depth, -1), slice(depth + 1, None)
        places = Places(rows, matches[:, read], log_distances[read])
        state, token_logits, place_logits = drafter(state[:, :-1], inputs[:, read], places, head)
        total = token_logits.logsumexp(2, keepdim=True).float()
        total = total.logaddexp(place_logits.logsumexp(2, keepdim=True))
        by_place, other = (place_logits - total).exp().split([len(positions), 1], dim=2)
        copied = by_place.new_zeros(*by_place.shape[:2], len(positions) + 1)
        copied = copied.scatter_add(2, first_places[:, None].expand_as(by_place), by_place)
        wanted = target_tokens[:, asked]
        own = (token_logits.gather(2, wanted.clamp(max=len(head) - 1)) - total).exp()
        mass = own * (wanted < len(head)) + other * is_new[:, asked]
        mass = mass + copied.gather(2, target_places[:, asked])
        loss = loss - _DEPTH_DECAY**depth * (probabilities[:, asked] * (mass + 1e-9).log()).sum()
    return loss
