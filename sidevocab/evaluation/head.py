"""The base's output head, worked a slice of the vocabulary at a time to spare memory."""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.model.head import LinearHead
from sidevocab.model.view import ModelView

_COLUMNS_AT_ONCE = 2048
_ROW_MULTIPLE = 32


class BaseHead:
    """Computes logits and losses over the base vocabulary from final hidden states.

    Its logits may differ from the model's by a constant at each position, as softmax allows.

    Attributes:
        module: The model's own head.
        scale: What the model does to its logits after the head.
    """

    def __init__(self, view: ModelView) -> None:
        if view.head is None or view.head.weight.is_meta:
            raise view.refusal("training needs its output head in memory")
        if not _is_linear(view.head):
            raise view.refusal("training needs a head that is a plain matrix product")
        self.module = view.head
        self.scale = view.measure_logit_scale()
        self._view = view

    @cached_property
    def linear(self) -> LinearHead:
        """A copy of its rows and biases, before `scale`."""
        weight, bias = self.module.weight.detach().to(self._view.device), self._view.head_bias
        # What all rows share can be huge (GPT-2's logits are near -100), too coarse for bf16.
        return LinearHead(
            weight if self.scale.cap else weight - weight.mean(0),
            weight.new_zeros(len(weight)) if bias is None else bias.detach().to(weight),
        )

    def logits(self, hidden: Tensor, ids: Tensor | slice = slice(None)) -> Tensor:
        """Return the logits of `ids`, or all, at a few positions: (n, width) -> (n, ids)."""
        return self._logits(hidden, self.linear.weight[ids], self.linear.bias[ids])

    def logits_of(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """Return the logit of one id at each position: (n, width), (n,) -> (n,)."""
        chosen = self.linear.at(ids)
        return self.scale((hidden.float() * chosen.weight).sum(-1) + chosen.bias)

    def nll(self, hidden: Tensor, ids: Tensor, log_normalizer: Tensor | None = None) -> Tensor:
        """Return the loss on `ids` among base tokens alone: (n, width), (n,) -> (n,)."""
        total = self.log_normalizer(hidden) if log_normalizer is None else log_normalizer
        return total - self.logits_of(hidden, ids.to(hidden.device))

    def log_normalizer(self, hidden: Tensor) -> Tensor:
        """Return the log-sum-exp of all base logits: (n, width) -> (n,).

        Gradients reach `hidden`. They are summed slice by slice, so no logits are kept for the
        backward pass.
        """
        states = functional.pad(hidden.detach(), (0, 0, 0, -len(hidden) % _ROW_MULTIPLE))
        total = states.new_full((len(states), 1), -torch.inf, dtype=torch.float32)
        gradient = torch.zeros_like(states, dtype=torch.float32)
        weights = self.linear.weight.split(_COLUMNS_AT_ONCE)
        for weight, bias in zip(weights, self.linear.bias.split(_COLUMNS_AT_ONCE), strict=True):
            logits = self._logits(states, weight, bias)
            cap_slope = 1 - (logits / self.scale.cap) ** 2 if self.scale.cap else None
            peak = logits.amax(-1, keepdim=True)
            masses = logits.sub_(peak).exp_()
            previous, total = total, total.logaddexp(peak + masses.sum(-1, keepdim=True).log())
            if hidden.requires_grad:
                masses = masses if cap_slope is None else masses * cap_slope
                slice_gradient = (masses.to(weight) @ weight) * (peak - total).exp()
                gradient = gradient * (previous - total).exp() + slice_gradient
        # Worth zero, but it carries the gradient that the loop worked out without a graph.
        carrier = ((hidden - hidden.detach()).float() * gradient[: len(hidden)]).sum(-1)
        return total[: len(hidden), 0] + self.scale.factor * carrier

    def expected_counts(self, hidden: Tensor, log_normalizer: Tensor, ids: Tensor) -> Tensor:
        """Return the probability of each of `ids`, summed over the positions."""
        counts = []
        for part in ids.split(_COLUMNS_AT_ONCE):
            logits = self.logits(hidden, part)
            counts.append((logits - log_normalizer[:, None]).exp().sum(0))
        return torch.cat(counts)

    def _logits(self, hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self.scale(functional.linear(hidden, weight, bias).float())


@torch.no_grad()
def _is_linear(head: nn.Linear) -> bool:
    """Check that a subclass does nothing more, as Dory's does by scaling each token's logit."""
    if type(head) is nn.Linear:
        return True
    probe = head.weight[:2].contiguous()
    plain = functional.linear(probe, head.weight, head.bias).float()
    return bool((head.forward(probe) - plain).norm() <= 0.02 * plain.norm())
