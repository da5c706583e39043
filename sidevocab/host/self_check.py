"""The check that ends every wrap: side rows that clone base tokens must act as those tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers.utils import logging

from sidevocab.host.anatomy import Host


def check_clones(host: Host, place_clones: Callable[[list[int]], range]) -> None:
    """Refuse the model unless it reads and writes cloned ids as it does their originals."""
    size = min(len(host.tokenizer), host.embedding.num_embeddings, host.head_rows or 1 << 30)
    special = set(host.tokenizer.all_special_ids)
    originals = [i for i in range(size // 3, size // 3 + 4 + len(special)) if i not in special][:4]
    base_ids = torch.tensor([originals * 2])
    try:
        expected = host.run(base_ids)[0]
        clones = place_clones(originals)
        mixed_ids = torch.tensor([[*originals, *clones]])
        actual = host.run(mixed_ids)[0]
        if host.head:
            with _quietly():  # GPT-2 warns about its loss, which the user didn't ask for.
                host.run(mixed_ids, with_loss=True)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise host.refusal(f"a trial with side ids failed ({cause})") from error

    if not _close(actual[..., : expected.shape[-1]], expected):
        raise host.refusal("it reads token ids somewhere other than in its embedding")
    if host.head and not _close(actual[..., clones.start :], actual[..., originals]):
        raise host.refusal("its logits don't come from its output head alone")


@contextmanager
def _quietly() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _close(actual: Tensor, expected: Tensor) -> bool:
    # The arithmetic is the same on both sides, but some GPU kernels aren't deterministic.
    tolerance = (
        4 * torch.finfo(expected.dtype).eps * float(expected.abs().nan_to_num(posinf=0).max())
    )
    return actual.shape == expected.shape and torch.allclose(actual, expected, 0, tolerance)
