"""The randomness of sampling, drawn ahead so that the drafter can see it too."""

from collections.abc import Sequence

import torch
from torch import Tensor


class GumbelNoise:
    """Gumbel noise for each step of one sequence, and each id.

    The id with the highest score plus noise is an exact sample from the softmax of the scores. A
    step's noise is independent of all text before it, whenever it is drawn and whoever looks at it.
    So a drafter that looks ahead guesses better, and changes nothing.

    Args:
        size: The width of the logits.
        spans: The ids that can be written. They get their noise in this order, so a seed gives
            the same text wherever a pack's ids lie, and whichever other packs are loaded.
        device: Where they are.
        seed: By default it is drawn from the global generator.
    """

    def __init__(
        self, size: int, spans: Sequence[range], device: torch.device, seed: int | None = None
    ) -> None:
        # A generator of its own, so that a seed fixes the text however far we look.
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        self._generator = torch.Generator(device).manual_seed(seed)
        self._size, self._spans, self._device = size, spans, device
        self._ahead: list[Tensor] = []

    def peek(self, steps: int) -> Tensor:
        """Return the noise (size,) of the step that follows so many others."""
        while len(self._ahead) <= steps:
            noise = torch.zeros(self._size, dtype=torch.float32, device=self._device)
            for span in self._spans:
                uniform = noise[span.start : span.stop].uniform_(generator=self._generator)
                uniform.clamp_(min=1e-20).log_().neg_().log_().neg_()
            self._ahead.append(noise)
        return self._ahead[steps]

    def pop(self) -> Tensor:
        """Return the noise of the next step, and move on."""
        self.peek(0)
        return self._ahead.pop(0)
