"""What a recipe for a kind of model provides, and what all its stages of training share."""

import random
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer

from sidevocab.building.job import TrainedDrafter
from sidevocab.building.merged.budget import BudgetFit
from sidevocab.building.merged.student import SideModel, Student
from sidevocab.building.optimizers import adamw, muon, optimizer_step
from sidevocab.model.adapter import COMPACT_TABLE_GAIN
from sidevocab.model.weights import SideWeights
from sidevocab.terms import Term

BATCH_TOKENS = 512

T = TypeVar("T")
StudentT = TypeVar("StudentT", bound=Student)


class Recipe(ABC, Generic[StudentT]):
    """The steps that differ between causal models and encoders, in the order in which they run."""

    default_size: ClassVar[int]

    @abstractmethod
    def mine(self, size: int) -> list[Term]:
        """Return at most `size` new terms with their forms, the best first."""

    @abstractmethod
    def plan(self, side: SideModel) -> tuple[StudentT, list[type["Stage"]]]:
        """Return the student that uses all the terms of `side`, and the stages that train it."""

    @abstractmethod
    def fit_budget(self, student: StudentT) -> BudgetFit:
        """Find the terms of the trained `student` that fit the budget."""

    def train_drafter(self, interrupt: threading.Event) -> TrainedDrafter | None:
        """Return a drafter, if this kind of model has a use for one."""
        return None


class Stage(ABC, Generic[StudentT]):
    """Some steps of training on one objective.

    A step depends only on its index, the weights and `state_dict`, so a resumed build ends as an
    unbroken one does.

    Attributes:
        label: What the stage does. It seeds random generators, so rewording it changes the weights.
        name: Names this round of it to the user and in a pack's curves.
        trims_first: Whether terms that are far over the budget are dropped before it starts.
        is_validated: Whether its outcome is kept only if it does better on held-out text.
        saved: The private attributes that resuming needs, by their names without the underscore.
        steps: How many steps it has. It is the same on every process.
        loss: The sum of the losses since the trainer last reset it.
    """

    label: ClassVar[str]
    trims_first: ClassVar[bool] = False
    is_validated: ClassVar[bool] = True
    saved: ClassVar[Sequence[str]] = ()

    def __init__(self, student: StudentT, round_number: int = 1) -> None:
        self.student, self.side, self.round_number = student, student.side, round_number
        self.name = self.label if round_number == 1 else f"{self.label}, round {round_number}"
        self.config, self.distributed = self.side.job.config, self.side.job.distributed
        self.optimizers: list[Optimizer] = []
        self.loss = 0.0
        self.steps = self.prepare()

    @abstractmethod
    def prepare(self) -> int:
        """Set up the data and the optimizers, and return the number of steps."""

    @abstractmethod
    def step(self, index: int) -> None:
        """Run the step with this index, which counts from 0."""

    def state_dict(self) -> dict[str, Any]:
        """Return all that resuming needs, other than the side weights."""
        own = {name: getattr(self, f"_{name}") for name in self.saved}
        return own | {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        for name in self.saved:
            setattr(self, f"_{name}", state[name])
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
        """Return this process's batch for every step. Empty ones even out the processes.

        Args:
            make_epochs: Gives the batches of each epoch.
            length: Gives the number of tokens in an item.
            share: How much to train on, as a share of `BuildConfig.tokens`.
        """
        rng = random.Random(f"{self.config.seed} {self.name}")
        tokens_left, batches = share * self.side.text.tokens / self.distributed.size, []
        for batch in (b for epoch in make_epochs(rng) for b in rng.sample(epoch, len(epoch))):
            if tokens_left <= 0:
                break
            batches.append(batch)
            tokens_left -= sum(map(length, batch))
        steps = max(self.distributed.gather(len(batches)))
        return batches + [[]] * (steps - len(batches))

    def _generator(self, index: int) -> torch.Generator:
        seed = hash((self.config.seed, self.distributed.rank, index)) % 2**32
        return torch.Generator().manual_seed(seed)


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
    """Return the optimizers of the network that makes input embeddings."""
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
    """Return the optimizer of the network that makes output embeddings, and of the bias."""
    network = weights.outputs
    adapter = [*network.adapter_in.parameters(), *network.adapter_out.parameters()]
    lr, decay = (3e-2 / COMPACT_TABLE_GAIN, 0.0) if network.is_compact else (8e-3, 2.0)
    return adamw(
        {"params": network.tables, "lr": lr, "weight_decay": decay},
        {"params": [network.mix], "lr": 1e-2},
        {"params": [*adapter, *network.table_projection], "lr": 1e-3},
        {"params": [weights.bias], "lr": 2e-2},
    )


def _rms_norm(states: Tensor) -> Tensor:
    return functional.rms_norm(states.float(), states.shape[-1:])
