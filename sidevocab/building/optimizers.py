"""The optimizers and the schedule that all training shares."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from sidevocab.distributed import Distributed

_WARM_UP_STEPS = 8


def muon(matrices: Sequence[nn.Parameter], lr: float, weight_decay: float = 0) -> Optimizer:
    """Return Muon. In only a few hundred steps, it takes a matrix much further than Adam does."""
    return torch.optim.Muon(
        matrices, lr=lr, weight_decay=weight_decay, momentum=0.9, adjust_lr_fn="match_rms_adamw"
    )


def adamw(*groups: dict[str, object]) -> Optimizer:
    """Return AdamW over parameter groups, with no weight decay unless a group asks for it."""
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0)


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
