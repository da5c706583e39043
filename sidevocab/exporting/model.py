"""An ordinary model of the base's class, with a pack's rows in its own embedding and head."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from sidevocab.host.anatomy import Host
from sidevocab.layers.router import MASKED, Router
from sidevocab.layers.rows import at_anchors

_RIDGE = 1e-14
_TOKENS_PER_DIMENSION = 8
_FOLDED_SILENCE = -40.0  # Any lower, and it would magnify the errors of the fit.


@torch.no_grad()
def plain_model(host: Host, router: Router, sample: Iterable[Tensor]) -> PreTrainedModel:
    """`host` is wrapped. `sample` has ids of texts, for a head that has no bias of its own."""
    size = host.side_start + len(router.inputs)
    grown = {"inputs": _grown(host.embedding.weight, _unscaled(router.inputs, host), size)}
    if host.head:
        grown |= _grown_head(host, router, sample, size)

    config = copy.deepcopy(host.model.config)
    for each in (config, config.get_text_config()):
        each.vocab_size, each.tie_word_embeddings = size, False
    model = type(host.model)._from_config(config, dtype=host.model.dtype).eval()
    head = next((f"{n}.weight" for n, m in host.model.named_modules() if m is host.head), None)
    old, state = host.model.state_dict(), {}
    for key, blank in model.state_dict().items():
        if old[key].shape == blank.shape:
            state[key] = old[key].to("cpu", copy=True)
            continue
        new = grown.get("outputs" if key == head else "bias" if blank.numel() == size else "inputs")
        if new is None or new.numel() != blank.numel():
            raise host.refusal(f"export can't give {key} a row for each term")
        state[key] = new.view_as(blank).to("cpu", blank.dtype, copy=True)
    model.load_state_dict(state, assign=True)
    if host.model.can_generate():
        model.generation_config = copy.deepcopy(host.model.generation_config)
    return model


def _unscaled(rows: Tensor, host: Host) -> Tensor:
    """Some embeddings scale their rows as they give them out."""
    ids = torch.arange(min(64, host.embedding.num_embeddings))
    return rows * (host.embedding.weight[ids].float().norm() / host.embed(ids).norm())


def _grown_head(
    host: Host, router: Router, sample: Iterable[Tensor], size: int
) -> dict[str, Tensor]:
    assert host.head is not None
    weight, is_written = host.head.weight.float(), router.emission.mask.to(router.bias.device)
    mean = weight.mean(0)
    rows = (at_anchors(weight.T, router.anchors).T + router.outputs).where(
        is_written[:, None], mean
    )
    own_bias = host.head_bias
    base_bias = weight.new_zeros(len(weight)) if own_bias is None else own_bias.float()
    silence = _FOLDED_SILENCE if own_bias is None else MASKED
    side_bias = (at_anchors(base_bias, router.anchors) + router.bias).where(is_written, silence)
    outputs, bias = _grown(weight, rows, size, mean), _grown(base_bias, side_bias, size, silence)
    if own_bias is not None:
        return {"outputs": outputs, "bias": bias}
    outputs[len(weight) :] += bias[len(weight) :, None] * _constant_row(host, sample)
    return {"outputs": outputs}


def _constant_row(host: Host, sample: Iterable[Tensor]) -> Tensor:
    """The row whose logit is nearest to 1 everywhere, so that a bias can be folded into rows.

    After a LayerNorm there is an exact one. After an RMSNorm it is a fit.
    """
    parts: list[Tensor] = []
    for ids in sample:
        parts.append(host.head_inputs(ids[None]))
        if sum(map(len, parts)) >= _TOKENS_PER_DIMENSION * host.head_width:
            break
    states = torch.cat(parts).double()
    gram = states.T @ states
    ridge = _RIDGE * gram.trace() * torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    row: Tensor = torch.linalg.solve(gram + ridge, states.sum(0))
    return row


def _grown(base: Tensor, side: Tensor, size: int, gap: Tensor | float = 0) -> Tensor:
    """`gap` fills any ids between the two."""
    between = side.new_zeros(size - len(side) - len(base), *base.shape[1:]) + gap
    return torch.cat([base.float(), between.float(), side.float()])
