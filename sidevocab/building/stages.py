"""What all stages of training share: batching, optimizers, the schedule and distillation."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sidevocab.building.data import TrainingData, training_tokens
from sidevocab.building.student import Student
from sidevocab.config import BuildConfig
from sidevocab.distributed import Distributed
from sidevocab.model.adapter import COMPACT_TABLE_GAIN
from sidevocab.model.weights import SideWeights

BATCH_TOKENS = 512

_WARM_UP_STEPS = 8

T = TypeVar("T")
StudentT = TypeVar("StudentT", bound=Student)
DataT = TypeVar("DataT", bound=TrainingData)


class Stage(ABC, Generic[StudentT, DataT]):
    """Some steps of training on one objective.

    A step depends only on its index, the weights and `state_dict`, so a resumed build ends as an
    unbroken one does.

    Attributes:
        label: What the stage does.
        name: Names this run of it to the user and in a pack's curves. It seeds the batch order.
        trims_first: Whether terms that are far beyond the budget are dropped before it starts.
        is_validated: Whether its outcome is kept only if it does better on held-out text.
        steps: How many steps it has. It is the same on every process.
        loss: The sum of the losses since the trainer last reset it.
    """

    label: ClassVar[str]
    trims_first: ClassVar[bool] = False
    is_validated: ClassVar[bool] = True

    def __init__(
        self,
        student: StudentT,
        data: DataT,
        config: BuildConfig,
        distributed: Distributed,
        round_number: int = 1,
    ) -> None:
        self.round_number = round_number
        self.name = self.label if round_number == 1 else f"{self.label}, round {round_number}"
        self.student, self.side, self.data = student, student.side, data
        self.config, self.distributed = config, distributed
        self.optimizers: list[Optimizer] = []
        self.steps = 0
        self.loss = 0.0

    @abstractmethod
    def step(self, index: int) -> None:
        """Run the step with this index, which counts from 0."""

    def state_dict(self) -> dict[str, Any]:
        """Return all that resuming needs, other than the side weights."""
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def _backward(self, loss: Tensor) -> None:
        loss.backward()
        self.loss += loss.item()

    def _optimizer_step(self, lr_scale: float) -> None:
        optimizer_step(self.optimizers, lr_scale, self.distributed)
        self.side.weights.zero_grad()

    def _draw_batches(
        self,
        make_epochs: Callable[[random.Random], Iterable[Sequence[list[T]]]],
        length: Callable[[T], int],
        share: float = 1,
    ) -> list[list[T]]:
        """Return this process's batch for every step. Empty ones make up the longest's number.

        Args:
            make_epochs: Gives the batches of each epoch.
            length: Gives the number of tokens in an item.
            share: How much to train on, as a share of `BuildConfig.tokens`.
        """
        rng = random.Random(f"{self.config.seed} {self.name}")
        tokens = share * training_tokens(self.config) / self.distributed.size
        batches = list(_shuffled(make_epochs(rng), length, tokens, rng))
        steps = max(self.distributed.gather(len(batches)))
        return batches + [[]] * (steps - len(batches))

    def _generator(self, index: int) -> torch.Generator:
        seed = hash((self.config.seed, self.distributed.rank, index)) % 2**32
        return torch.Generator().manual_seed(seed)


def optimizer_step(
    optimizers: Sequence[Optimizer], lr_scale: float, distributed: Distributed
) -> None:
    """Step along the gradients of all processes, at `lr_scale` times each group's peak rate."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    parameters = [parameter for group in groups for parameter in group["params"]]
    distributed.average_gradients(parameters)
    for group in groups:
        group["lr"] = group.setdefault("peak_lr", group["lr"]) * lr_scale
    if nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
        for optimizer in optimizers:
            optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad()


def linear_schedule(index: int, steps: int) -> float:
    """Return the share of the peak learning rate at a step: a short warm-up, then linear decay."""
    return min((index + 1) / _WARM_UP_STEPS, 1 - index / steps)


def normalized_std(states: Tensor) -> Tensor:
    """Return each dimension's deviation once `states` are normalised: (n, width) -> (width,)."""
    return _rms_norm(states).std(0) + 1e-6


def distillation_loss(student_states: Tensor, teacher_states: Tensor, std: Tensor) -> Tensor:
    """Return the mean squared error of normalised states, summed over the positions.

    Args:
        student_states: (n, width)
        teacher_states: (n, width)
        std: (width,), from `normalized_std`. It gives every dimension the same weight.
    """
    return ((_rms_norm(student_states) - _rms_norm(teacher_states)) / std).square().mean(-1).sum()


def input_optimizers(weights: SideWeights, lr_scale: float = 1.0) -> list[Optimizer]:
    """Return the optimizers of the network that makes input rows."""
    network = weights.inputs
    if network.is_compact:
        lr = 0.2 * lr_scale / COMPACT_TABLE_GAIN
        return [adamw({"params": network.tables, "lr": lr, "betas": (0.8, 0.99), "eps": 1e-12})]
    matrices = [network.adapter_in.weight, network.adapter_out.weight]
    matrices += network.contrast.parameters() if network.contrast else ()
    others = [network.adapter_in.bias, network.adapter_out.bias, *network.table_projection]
    adam = adamw(
        {"params": network.tables, "lr": 4e-2 * lr_scale},
        {"params": [network.mix], "lr": 1e-2 * lr_scale},
        {"params": others, "lr": 2e-3 * lr_scale},
    )
    return [muon(matrices, 5e-3 * lr_scale), adam]


def head_optimizer(weights: SideWeights) -> Optimizer:
    """Return the optimizer of the network that makes output rows, and of the bias."""
    network = weights.outputs
    adapter = [*network.adapter_in.parameters(), *network.adapter_out.parameters()]
    lr, decay = (3e-2 / COMPACT_TABLE_GAIN, 0.0) if network.is_compact else (8e-3, 2.0)
    return adamw(
        {"params": network.tables, "lr": lr, "weight_decay": decay},
        {"params": [network.mix], "lr": 1e-2},
        {"params": [*adapter, *network.table_projection], "lr": 1e-3},
        {"params": [weights.bias], "lr": 2e-2},
    )


def muon(matrices: Sequence[nn.Parameter], lr: float, weight_decay: float = 0) -> Optimizer:
    """Return Muon. In only a few hundred steps, it takes a matrix much further than Adam does."""
    return torch.optim.Muon(
        matrices, lr=lr, weight_decay=weight_decay, momentum=0.9, adjust_lr_fn="match_rms_adamw"
    )


def adamw(*groups: dict[str, Any]) -> Optimizer:
    """Return AdamW over parameter groups, with no weight decay unless a group asks for it."""
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0)


def _rms_norm(states: Tensor) -> Tensor:
    return nn.functional.rms_norm(states.float(), states.shape[-1:])


def _shuffled(
    epochs: Iterable[Sequence[list[T]]],
    length: Callable[[T], int],
    tokens: float,
    rng: random.Random,
) -> Iterator[list[T]]:
    """Yield each epoch's batches in a new order, until they have made up `tokens`."""
    for epoch in epochs:
        for batch in rng.sample(epoch, len(epoch)):
            if tokens <= 0:
                return
            yield batch
            tokens -= sum(map(length, batch))
