"""What a build takes over from the pack that it extends."""

from collections.abc import Sequence

import torch

from sidevocab.host.anatomy import Host
from sidevocab.layers.rows import Rows
from sidevocab.layers.weights import SideWeights
from sidevocab.pack import Pack
from sidevocab.terms import Term


@torch.no_grad()
def inherit(pack: Pack, terms: Sequence[Term], weights: SideWeights, host: Host) -> Rows:
    """The finished rows of the pack's `terms`. Its last adapter gives `weights` their start."""
    parts = pack.unpack(host)
    if pack.trained:
        for name, parameter in parts[-1][0].inputs.named_parameters():
            if "table" not in name:
                weights.inputs.get_parameter(name).copy_(parameter)
    slots = [slot for term in terms for slot in pack.slots(term)]
    rows = Rows.join([each.fold(pieces) for each, pieces in parts])
    return Rows(*(tensor[slots].to(host.device) for tensor in vars(rows).values()))
