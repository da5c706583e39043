"""The check that ends every wrap: side rows that clone base tokens must act as those tokens."""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice

import torch
from torch import Tensor

from sidevocab.host.anatomy import PROBE_TOKENS, Host, quietly, same_draws


def check_clones(host: Host, place_clones: Callable[[list[int]], range]) -> None:
    """Refuse the model unless it reads and writes cloned ids as it does their originals."""
    size, special = host.token_count, set(host.tokenizer.all_special_ids)
    originals = list(
        islice((i for i in range(size // 3, size) if i not in special), PROBE_TOKENS // 2)
    )
    base_ids = torch.tensor([originals * 2])
    with host.trial():
        expected = _first_output(host, base_ids)
        has_loss = host.head is not None and _gives_a_loss(host, base_ids)
        clones = place_clones(originals)
        mixed_ids = torch.tensor([[*originals, *clones]])
        actual = _first_output(host, mixed_ids)
        keeps_loss = not has_loss or _gives_a_loss(host, mixed_ids)

    if not _close(actual[..., : expected.shape[-1]], expected):
        raise host.refusal("it reads token ids somewhere other than in its embedding")
    if host.head and not _close(actual[..., clones.start :], actual[..., originals]):
        raise host.refusal("its logits don't come from its output head alone")
    if not keeps_loss:
        raise host.refusal("its loss can't be made to count side logits")


@same_draws()
def _first_output(host: Host, ids: Tensor) -> Tensor:
    output: Tensor = host.run(ids)[0]
    return output


@same_draws()
def _gives_a_loss(host: Host, ids: Tensor) -> bool:
    """Not every base does: GIT needs an image for it."""
    with quietly(), suppress(RuntimeError, ValueError, IndexError, TypeError):  # GPT-2 warns.
        host.run(ids, with_loss=True)
        return True
    return False


def _close(actual: Tensor, expected: Tensor) -> bool:
    # The arithmetic is the same on both sides, but some GPU kernels aren't deterministic.
    tolerance = (
        4 * torch.finfo(expected.dtype).eps * float(expected.abs().nan_to_num(posinf=0).max())
    )
    return actual.shape == expected.shape and torch.allclose(actual, expected, 0, tolerance)
