"""The base's output head, worked a slice of the vocabulary at a time to spare memory."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.host.view import ModelView
from sidevocab.layers.rows import NO_ANCHOR

_COLUMNS_AT_ONCE = 2048
_ROW_MULTIPLE = 32


class BaseHead:
    """Logits here may differ from the model's by a constant at each position, as softmax allows."""

    def __init__(self, view: ModelView) -> None:
        if view.head is None or view.head.weight.is_meta:
            raise view.refusal("training needs its output head in memory")
        if not _is_linear(view.head):
            raise view.refusal("training needs a head that is a plain matrix product")
        self.module = view.head
        self.scale = view.measure_logit_scale()
        weight = view.head.weight.detach().to(view.device)
        bias = view.head_bias
        # What all rows share can be huge (GPT-2's logits are near -100), too coarse for bf16.
        self._weight = weight if self.scale.cap else weight - weight.mean(0)
        self._bias = (weight.new_zeros(len(weight)) if bias is None else bias.detach()).to(weight)
        self._mean_row = self._weight.mean(0, dtype=torch.float32)
        self._mean_bias = self._bias.mean(dtype=torch.float32)

    def rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The rows and biases of `ids`, before the model's scale. `NO_ANCHOR` gives their mean."""
        is_mean = ids == NO_ANCHOR
        rows = torch.where(is_mean[:, None], self._mean_row, self._weight[ids].float())
        return rows, torch.where(is_mean, self._mean_bias, self._bias[ids].float())

    def logits_of(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """(n, width), (n,) -> (n,): one logit at each position."""
        rows, bias = self.rows(ids)
        return self.scale((hidden.float() * rows).sum(-1) + bias)

    def nll(self, hidden: Tensor, ids: Tensor, log_normalizer: Tensor | None = None) -> Tensor:
        """(n, width), (n,) -> (n,): the loss among base tokens alone."""
        total = self.log_normalizer(hidden) if log_normalizer is None else log_normalizer
        return total - self.logits_of(hidden, ids.to(hidden.device))

    def log_normalizer(self, hidden: Tensor) -> Tensor:
        """(n, width) -> (n,): the log-sum-exp of all base logits. Gradients reach `hidden`."""
        states = functional.pad(hidden.detach(), (0, 0, 0, -len(hidden) % _ROW_MULTIPLE))
        total = states.new_full((len(states), 1), -torch.inf, dtype=torch.float32)
        slope = torch.zeros_like(states, dtype=torch.float32)
        for weight, bias in zip(
            self._weight.split(_COLUMNS_AT_ONCE), self._bias.split(_COLUMNS_AT_ONCE), strict=True
        ):
            logits = self.scale(functional.linear(states, weight, bias).float())
            cap_slope = 1 - (logits / self.scale.cap) ** 2 if self.scale.cap else None
            peak = logits.amax(-1, keepdim=True)
            masses = logits.sub_(peak).exp_()
            previous, total = total, total.logaddexp(peak + masses.sum(-1, keepdim=True).log())
            if hidden.requires_grad:
                masses = masses if cap_slope is None else masses * cap_slope
                pull = (masses.to(weight) @ weight) * (peak - total).exp()
                slope = slope * (previous - total).exp() + pull
        # Worth zero, but it carries the gradient that the loop worked out without a graph.
        carrier = ((hidden - hidden.detach()).float() * slope[: len(hidden)]).sum(-1)
        return total[: len(hidden), 0] + self.scale.factor * carrier

    def logits(self, hidden: Tensor) -> Tensor:
        """(n, width) -> (n, base ids), for a few positions."""
        return self.scale(functional.linear(hidden, self._weight, self._bias).float())

    def expected_counts(self, hidden: Tensor, log_normalizer: Tensor, ids: Tensor) -> Tensor:
        """The probability of each of `ids`, summed over the positions."""
        counts = []
        for part in ids.split(_COLUMNS_AT_ONCE):
            logits = functional.linear(hidden, self._weight[part], self._bias[part]).float()
            counts.append((self.scale(logits) - log_normalizer[:, None]).exp().sum(0))
        return torch.cat(counts)


@torch.no_grad()
def _is_linear(head: nn.Linear) -> bool:
    """A subclass may do more: Dory's scales each token's logit."""
    if type(head) is nn.Linear:
        return True
    probe = head.weight[:2].contiguous()
    plain = functional.linear(probe, head.weight, head.bias).float()
    return bool((head.forward(probe) - plain).norm() <= 0.02 * plain.norm())
