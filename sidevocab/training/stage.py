"""What every kind of training step shares: its shape, its optimisers and its pace."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from sidevocab.config import BuildConfig
from sidevocab.distributed import Distributed
from sidevocab.layers.weights import SideWeights
from sidevocab.training.course import Course, in_epochs
from sidevocab.training.student import Student

BATCH_TOKENS = 512

_WARM_UP_STEPS = 8

T = TypeVar("T")
S = TypeVar("S", bound=Student)
C = TypeVar("C", bound=Course[Any])


class Stage(Generic[S, C]):
    """Some steps of one objective. A step depends only on its number and on `state_dict`."""

    label: str
    steps: int
    trims_first = False
    """Whether terms that are far beyond the budget are dropped before it starts."""
    is_judged = True
    """Whether its outcome is kept only if it does better on held-out text."""

    def __init__(
        self, student: S, course: C, settings: BuildConfig, distributed: Distributed
    ) -> None:
        self.student, self.course, self.settings, self.distributed = (
            student,
            course,
            settings,
            distributed,
        )
        self.optimizers: list[torch.optim.Optimizer] = []
        self.loss = 0.0
        """What `_learn` has been given since it was last reset."""

    def step(self, index: int) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def _learn(self, loss: Tensor) -> None:
        loss.backward()
        self.loss += loss.item()

    def _update(self, optimizers: Sequence[torch.optim.Optimizer], lr_scale: float) -> None:
        """Step along the gradients of all processes, at `lr_scale` times each group's top rate."""
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        parameters = [parameter for group in groups for parameter in group["params"]]
        self.distributed.average_gradients(parameters)
        for group in groups:
            group["lr"] = group.setdefault("top_lr", group["lr"]) * lr_scale
        if nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
            for optimizer in optimizers:
                optimizer.step()
        self.student.weights.zero_grad()

    def _lr_scale(self, index: int, steps: int | None = None) -> float:
        return min((index + 1) / _WARM_UP_STEPS, 1 - index / (steps or self.steps))

    def _plan(
        self,
        epochs: Callable[[random.Random], Iterable[Sequence[list[T]]]],
        length: Callable[[T], int],
        share: float = 1,
    ) -> list[list[T]]:
        """This process's batches, for a `share` of `BuildConfig.tokens`. It sets the steps too."""
        assert self.settings.tokens is not None
        rng = random.Random(f"{self.settings.seed} {self.label}")
        plan = list(
            in_epochs(
                epochs(rng), length, share * self.settings.tokens / self.distributed.size, rng
            )
        )
        self.steps = max(self.distributed.gather(len(plan)))
        return plan + [[]] * (self.steps - len(plan))

    def _generator(self, index: int) -> torch.Generator:
        seed = hash((self.settings.seed, self.distributed.rank, index)) % 2**32
        return torch.Generator().manual_seed(seed)


def spread_of(states: Tensor) -> Tensor:
    """How much each direction of `states` varies, at unit length."""
    return _unit_length(states).std(0) + 1e-6


def distance(states: Tensor, taught: Tensor, spread: Tensor) -> Tensor:
    """The distillation loss, summed over the positions."""
    return ((_unit_length(states) - _unit_length(taught)) / spread).square().mean(-1).sum()


def _unit_length(states: Tensor) -> Tensor:
    return nn.functional.rms_norm(states.float(), states.shape[-1:])


def _adam(*groups: dict[str, Any]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0)


def input_optimizers(weights: SideWeights, rate: float) -> list[torch.optim.Optimizer]:
    network = weights.inputs
    matrices = [network.adapter_in.weight, network.adapter_out.weight]
    others = [network.adapter_in.bias, network.adapter_out.bias, *network.table_projection]
    return [
        # With only a few hundred steps, Muon takes the adapter much further than Adam does.
        torch.optim.Muon(
            matrices, lr=5e-3 * rate, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw"
        ),
        _adam(
            {"params": network.tables, "lr": 4e-2 * rate},
            {"params": [network.mix], "lr": 1e-2 * rate},
            {"params": others, "lr": 2e-3 * rate},
        ),
    ]


def head_optimizer(weights: SideWeights) -> torch.optim.Optimizer:
    network = weights.outputs
    shared = [*network.adapter_in.parameters(), *network.adapter_out.parameters()]
    return _adam(
        {"params": network.tables, "lr": 8e-3, "weight_decay": 2.0},
        {"params": [network.mix], "lr": 1e-2},
        {"params": [*shared, *network.table_projection], "lr": 1e-3},
        {"params": [weights.bias], "lr": 2e-2},
    )
