"""Weights for terms that haven't been trained."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from sidevocab.config import Table
from sidevocab.initializers.mixture import Mixture, start_for
from sidevocab.initializers.sources import Sources
from sidevocab.layers.network import nearest_cluster
from sidevocab.layers.weights import SideWeights
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.part import Part
from sidevocab.terms import Term, count_forms

_UNTRAINED_SHARE = 1e-5


def initial_weights(
    terms: Sequence[Term],
    mixture: Mixture | None,
    sources: Sources,
    table: Table,
    seed: int = 0,
    skipped: int = 0,
) -> tuple[SideWeights, str]:
    """With an account of the initialisers that were used, on all but the first `skipped` terms."""
    start, used = start_for(terms[skipped:], mixture, sources)
    start = replace(start, shares=torch.nn.functional.pad(start.shares, (skipped, 0)))
    view = sources.view
    weights = SideWeights.starting(
        terms, start, sources.table, view.embed, view.head_width, table, seed
    )
    return weights, used


def untrained_part(
    terms: Sequence[Term],
    weights: SideWeights,
    table: Table,
    sources: Sources,
    beside: Sequence[Term] = (),
) -> Part:
    # No side logit exceeds a base one by more than the bias, so their sum is bounded.
    quiet = math.log(_UNTRAINED_SHARE / count_forms([*beside, *terms]))
    # A cap squeezes the logits together, which a lower bias makes up for.
    torch.nn.init.constant_(
        weights.bias, quiet * (3 if sources.view.measure_logit_scale().cap else 1)
    )
    return Part.of(terms, table, weights.state_dict())


def join_clusters(
    terms: Sequence[Term], weights: SideWeights, part: Part, base: BaseFingerprint, sources: Sources
) -> None:
    """Put each of `terms` in the nearest cluster of `part`, in place of a cluster of their own."""
    old, embed = part.weights(base), sources.view.embed
    members = old.pieces(part.terms, embed, anchored=False).by_term()
    rows = weights.pieces(terms, embed, anchored=False).by_term().cpu()
    centre = members.mean(0)
    weights.clusters = nearest_cluster(rows - centre, members - centre, old.clusters)
