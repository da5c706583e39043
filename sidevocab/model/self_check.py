"""The check that ends every wrap: side rows that clone base tokens must act as those tokens."""

from contextlib import suppress
from itertools import islice

import torch
from torch import Tensor

from sidevocab.model.view import PROBE_TOKENS, ModelView, quietly, same_draws


class CloneCheck:
    """Records how a model treats a few base tokens, to compare with side ids that clone them.

    Make it while the model has no side ids, clone `originals`, and then call `verify`.

    Raises:
        UnsupportedModelError: The model can't be run.
    """

    def __init__(self, view: ModelView) -> None:
        self._view = view
        special_ids = set(view.tokenizer.all_special_ids)
        candidates = range(view.token_count // 3, view.token_count)
        plain_ids = (token_id for token_id in candidates if token_id not in special_ids)
        self.originals = list(islice(plain_ids, PROBE_TOKENS // 2))

        base_ids = torch.tensor([self.originals * 2])
        with view.trial():
            self._expected = _first_output(view, base_ids)
            self._has_loss = view.head is not None and _gives_a_loss(view, base_ids)

    def verify(self, clones: range) -> None:
        """Refuse the model unless it reads and writes `clones` as it does `originals`."""
        view, expected = self._view, self._expected
        mixed_ids = torch.tensor([[*self.originals, *clones]])
        with view.trial():
            actual = _first_output(view, mixed_ids)
            keeps_loss = not self._has_loss or _gives_a_loss(view, mixed_ids)

        if not _is_close(actual[..., : expected.shape[-1]], expected):
            raise view.refusal("it reads token ids somewhere other than in its embedding")
        if view.head and not _is_close(actual[..., clones.start :], actual[..., self.originals]):
            raise view.refusal("its logits don't come from its output head alone")
        if not keeps_loss:
            raise view.refusal("its loss can't be made to count side logits")


@same_draws()
def _first_output(view: ModelView, ids: Tensor) -> Tensor:
    """Return the logits, or the last hidden states of a model that has no head."""
    output: Tensor = view.run(ids)[0]
    return output


@same_draws()
def _gives_a_loss(view: ModelView, ids: Tensor) -> bool:
    """Tell whether the model computes a loss from text alone. GIT, for one, needs an image."""
    with quietly(), suppress(RuntimeError, ValueError, IndexError, TypeError):  # GPT-2 warns.
        view.run(ids, with_loss=True)
        return True
    return False


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    # The arithmetic is the same on both sides, but some GPU kernels aren't deterministic.
    largest = float(expected.abs().nan_to_num(posinf=0).max())
    tolerance = 4 * torch.finfo(expected.dtype).eps * largest
    if actual.shape != expected.shape:
        return False
    return torch.allclose(actual, expected, rtol=0, atol=tolerance)
