"""What a build takes over from the pack that it extends."""

from collections.abc import Sequence

import torch

from sidevocab.host.view import ModelView
from sidevocab.layers.rows import Rows
from sidevocab.layers.weights import SideWeights
from sidevocab.pack import Pack
from sidevocab.terms import Term


@torch.no_grad()
def inherit(pack: Pack, terms: Sequence[Term], weights: SideWeights, view: ModelView) -> Rows:
    """The finished rows of the pack's `terms`. Its last adapter gives `weights` their start."""
    if pack.trained:
        for name, parameter in pack.parts[-1].weights(pack.manifest.base).inputs.named_parameters():
            if "table" not in name:
                weights.inputs.get_parameter(name).copy_(parameter)
    slots = [slot for term in terms for slot in pack.slots(term)]
    return Rows(*(tensor[slots].to(view.device) for tensor in vars(pack.rows(view)).values()))
