"""Grouping like terms, so that they can share a table row."""

import torch
from torch import Tensor
from torch.nn import functional

_TERMS_IN_A_CLUSTER = 16
_MOST_CLUSTERS = 256  # Bounded, so that the time grows linearly with the terms.
_ROUNDS = 6


def cluster(rows: Tensor, generator: torch.Generator) -> Tensor:
    """(terms, width) -> (terms,), by k-means on directions. They count up as they first appear."""
    rows = (rows - rows.mean(0)).cpu()
    count = min(_MOST_CLUSTERS, 1 + len(rows) // _TERMS_IN_A_CLUSTER)
    firsts = rows[torch.randperm(len(rows), generator=generator)[:count]]
    clusters = nearest_cluster(rows, firsts, torch.arange(len(firsts)))
    for _ in range(_ROUNDS):
        clusters = nearest_cluster(rows, rows, clusters)
    numbers = {old: new for new, old in enumerate(dict.fromkeys(clusters.tolist()))}
    return torch.tensor([numbers[old] for old in clusters.tolist()], dtype=torch.int32)


def nearest_cluster(rows: Tensor, members: Tensor, clusters: Tensor) -> Tensor:
    """For each of `rows`, the one of `clusters` whose `members` point most like it."""
    sums = members.new_zeros(int(clusters.max()) + 1, members.shape[1])
    centres = functional.normalize(sums.index_add_(0, clusters, members))
    return (rows @ centres.T).argmax(1).int()
