"""The check that ends every wrap: side rows that clone base tokens must act as those tokens."""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice

import torch
from torch import Tensor

from sidevocab.host.view import PROBE_TOKENS, ModelView, quietly, same_draws


def check_clones(view: ModelView, place_clones: Callable[[list[int]], range]) -> None:
    """Refuse the model unless it reads and writes cloned ids as it does their originals."""
    size, special = view.token_count, set(view.tokenizer.all_special_ids)
    originals = list(
        islice((i for i in range(size // 3, size) if i not in special), PROBE_TOKENS // 2)
    )
    base_ids = torch.tensor([originals * 2])
    with view.trial():
        expected = _first_output(view, base_ids)
        has_loss = view.head is not None and _gives_a_loss(view, base_ids)
        clones = place_clones(originals)
        mixed_ids = torch.tensor([[*originals, *clones]])
        actual = _first_output(view, mixed_ids)
        keeps_loss = not has_loss or _gives_a_loss(view, mixed_ids)

    if not _close(actual[..., : expected.shape[-1]], expected):
        raise view.refusal("it reads token ids somewhere other than in its embedding")
    if view.head and not _close(actual[..., clones.start :], actual[..., originals]):
        raise view.refusal("its logits don't come from its output head alone")
    if not keeps_loss:
        raise view.refusal("its loss can't be made to count side logits")


@same_draws()
def _first_output(view: ModelView, ids: Tensor) -> Tensor:
    output: Tensor = view.run(ids)[0]
    return output


@same_draws()
def _gives_a_loss(view: ModelView, ids: Tensor) -> bool:
    """Not every base does: GIT needs an image for it."""
    with quietly(), suppress(RuntimeError, ValueError, IndexError, TypeError):  # GPT-2 warns.
        view.run(ids, with_loss=True)
        return True
    return False


def _close(actual: Tensor, expected: Tensor) -> bool:
    # The arithmetic is the same on both sides, but some GPU kernels aren't deterministic.
    tolerance = (
        4 * torch.finfo(expected.dtype).eps * float(expected.abs().nan_to_num(posinf=0).max())
    )
    return actual.shape == expected.shape and torch.allclose(actual, expected, 0, tolerance)
