"""An ordinary model of the base's class, with a pack's rows in its own embedding and head."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from sidevocab.host.view import ModelView
from sidevocab.layers.rows import LinearHead, fold_anchors
from sidevocab.runtime.router import MASKED, Router

_RIDGE = 1e-14
_TOKENS_PER_DIMENSION = 8
_FOLDED_SILENCE = -40.0  # Any lower, and it would magnify the errors of the fit.


@torch.no_grad()
def plain_model(view: ModelView, router: Router, sample: Iterable[Tensor]) -> PreTrainedModel:
    """`view` is wrapped. `sample` has ids of texts, for a head that has no bias of its own."""
    size = view.side_start + len(router.inputs)
    grown = {"inputs": _grown(view.embedding.weight, _unscaled(router.inputs, view), size)}
    if view.head:
        grown |= _grown_head(view, router, sample, size)

    config = copy.deepcopy(view.model.config)
    for each in (config, config.get_text_config()):
        each.vocab_size, each.tie_word_embeddings = size, False
    model = type(view.model)._from_config(config, dtype=view.model.dtype).eval()
    head = next((f"{n}.weight" for n, m in view.model.named_modules() if m is view.head), None)
    old, state = view.model.state_dict(), {}
    for key, blank in model.state_dict().items():
        if old[key].shape == blank.shape:
            state[key] = old[key].to("cpu", copy=True)
            continue
        new = grown.get("outputs" if key == head else "bias" if blank.numel() == size else "inputs")
        if new is None or new.numel() != blank.numel():
            raise view.refusal(f"export can't give {key} a row for each term")
        state[key] = new.view_as(blank).to("cpu", blank.dtype, copy=True)
    model.load_state_dict(state, assign=True)
    if view.model.can_generate():
        model.generation_config = copy.deepcopy(view.model.generation_config)
    return model


def _unscaled(rows: Tensor, view: ModelView) -> Tensor:
    """Some embeddings scale their rows as they give them out."""
    ids = torch.arange(min(64, view.embedding.num_embeddings))
    return rows * (view.embedding.weight[ids].float().norm() / view.embed(ids).norm())


def _grown_head(
    view: ModelView, router: Router, sample: Iterable[Tensor], size: int
) -> dict[str, Tensor]:
    assert view.head is not None
    weight, is_written = view.head.weight.float(), router.logit_mask.mask.to(router.bias.device)
    mean = weight.mean(0)
    own_bias = view.head_bias
    base_bias = weight.new_zeros(len(weight)) if own_bias is None else own_bias.float()
    silence = _FOLDED_SILENCE if own_bias is None else MASKED
    own = LinearHead(router.outputs, router.bias)
    side = fold_anchors(LinearHead(weight, base_bias), own, router.anchors)
    rows, side_bias = (
        side.weight.where(is_written[:, None], mean),
        side.bias.where(is_written, silence),
    )
    outputs, bias = _grown(weight, rows, size, mean), _grown(base_bias, side_bias, size, silence)
    if own_bias is not None:
        return {"outputs": outputs, "bias": bias}
    outputs[len(weight) :] += bias[len(weight) :, None] * _constant_row(view, sample)
    return {"outputs": outputs}


def _constant_row(view: ModelView, sample: Iterable[Tensor]) -> Tensor:
    """The row whose logit is nearest to 1 everywhere, so that a bias can be folded into rows.

    After a LayerNorm there is an exact one. After an RMSNorm it is a fit.
    """
    parts: list[Tensor] = []
    for ids in sample:
        parts.append(view.head_inputs(ids[None]))
        if sum(map(len, parts)) >= _TOKENS_PER_DIMENSION * view.head_width:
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
