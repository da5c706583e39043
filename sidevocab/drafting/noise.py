"""The randomness of sampling, drawn ahead so that the drafter can see it too."""

import torch
from torch import Tensor


class GumbelNoise:
    """Gumbel noise for each step of one sequence, and each id.

    The id with the highest score plus noise is an exact sample from the softmax of the scores. A
    step's noise is independent of all text before it, whenever it is drawn and whoever looks at it.
    So a drafter that looks ahead guesses better, and changes nothing.

    Args:
        size: The width of the logits.
        device: Where they are.
        seed: By default it is drawn from the global generator.
    """

    def __init__(self, size: int, device: torch.device, seed: int | None = None) -> None:
        # A generator of its own, so that a seed fixes the text however far we look.
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        self._generator = torch.Generator(device).manual_seed(seed)
        self._size, self._device = size, device
        self._ahead: list[Tensor] = []

    def peek(self, steps: int) -> Tensor:
        """Return the noise (size,) of the step that follows so many others."""
        while len(self._ahead) <= steps:
            uniform = torch.rand(self._size, generator=self._generator, device=self._device)
            self._ahead.append(uniform.clamp_(min=1e-20).log_().neg_().log_().neg_())
        return self._ahead[steps]

    def pop(self) -> Tensor:
        """Return the noise of the next step, and move on."""
        self.peek(0)
        return self._ahead.pop(0)
