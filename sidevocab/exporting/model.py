"""An ordinary model of the base's class, with its embedding and head resized for a pack."""

import copy
from collections.abc import Iterable

import torch
from einops import rearrange
from torch import Tensor
from transformers import PreTrainedModel

from sidevocab.model.head import LinearHead, fold_anchors
from sidevocab.model.router import MASKED, Router
from sidevocab.model.view import ModelView
from sidevocab.pack.registry import PackRegistry

_RIDGE = 1e-14
_FITTING_TOKENS_PER_DIMENSION = 8
_SCALE_PROBE_IDS = 64
_FOLDED_MASK_BIAS = -40.0  # Any lower, and it would magnify the errors of the fit.


@torch.no_grad()
def plain_model(
    view: ModelView, registry: PackRegistry, windows: Iterable[Tensor]
) -> PreTrainedModel:
    """Return a copy of the base on the CPU, with its head untied and resized for the side ids.

    Args:
        view: The wrapped model.
        registry: Its packs. Those that aren't active leave only unused ids.
        windows: Ids of texts, each (length,). If the head has no bias, the side biases are fitted
            into its weights on as many of these as that needs.

    Raises:
        UnsupportedModelError: If some other weight depends on the size of the vocabulary.
    """
    if view.decoder_embedding:
        raise view.refusal("export can't resize the two embeddings of an EncoderDecoderModel")
    router = registry.router
    size, inputs = view.side_start + len(router.inputs), torch.zeros_like(router.inputs)
    for loaded in registry.active.packs.values():
        inputs[router.slots(loaded.ids)] = router.inputs[router.slots(loaded.ids)]
    embedding = _resize(view.embedding.weight, _undo_embedding_scale(inputs, view), size)
    alias_ids, base_ids = _aliases(router)
    embedding[base_ids] = embedding[alias_ids]
    head_weight, head_bias = _resize_head(view, router, windows, size)

    config = copy.deepcopy(view.model.config)
    for section in (config, config.get_text_config()):
        section.vocab_size = size
        section.tie_word_embeddings = False
    model = type(view.model)._from_config(config, dtype=view.model.dtype).eval()
    if getattr(view.model, "pooler", True) is None:  # No config records that it was left out.
        model.pooler = None

    head_keys = {
        f"{name}.weight" for name, module in view.model.named_modules() if module is view.head
    }
    base_state = view.model.state_dict()
    state = {}
    for key, blank in model.state_dict().items():
        if base_state[key].shape == blank.shape:
            state[key] = base_state[key].to("cpu", copy=True)
            continue
        if key in head_keys:
            resized = head_weight
        elif blank.numel() == size:
            resized = head_bias
        else:
            resized = embedding
        if resized is None or resized.numel() != blank.numel():
            raise view.refusal(f"export can't resize {key} for the terms")
        state[key] = resized.view_as(blank).to("cpu", blank.dtype, copy=True)
    model.load_state_dict(state, assign=True)
    if view.model.can_generate():
        model.generation_config = copy.deepcopy(view.model.generation_config)
    return model


def _aliases(router: Router) -> tuple[Tensor, Tensor]:
    """Return the side ids that hold trained embeddings of base tokens, and those tokens' ids."""
    slots, base_ids = router.aliases.in_use(router.logit_mask.mask)
    return router.side_start + slots, base_ids


def _undo_embedding_scale(embeddings: Tensor, view: ModelView) -> Tensor:
    """Divide out the factor by which some embedding modules scale what they look up."""
    ids = torch.arange(min(_SCALE_PROBE_IDS, view.embedding.num_embeddings))
    return embeddings * (view.embedding.weight[ids].float().norm() / view.embed(ids).norm())


def _resize_head(
    view: ModelView, router: Router, windows: Iterable[Tensor], size: int
) -> tuple[Tensor | None, Tensor | None]:
    """Return the head's new weight (size, width) and bias (size,), each None if it has none."""
    if view.head is None:
        return None, None
    base_weight, own_bias = view.head.weight.float(), view.head_bias
    base_bias = base_weight.new_zeros(len(base_weight)) if own_bias is None else own_bias.float()
    side = fold_anchors(
        LinearHead(base_weight, base_bias), LinearHead(router.outputs, router.bias), router.anchors
    )

    # An id that must never be generated gets the mean output embedding and a very low bias.
    mean = base_weight.mean(0)
    mask_bias = _FOLDED_MASK_BIAS if own_bias is None else MASKED
    is_allowed = router.logit_mask.mask.to(router.bias.device)
    side_weight = side.weight.where(rearrange(is_allowed, "ids -> ids 1"), mean)
    weight = _resize(base_weight, side_weight, size, padding=mean)
    bias = _resize(base_bias, side.bias.where(is_allowed, mask_bias), size, padding=mask_bias)
    alias_ids, base_ids = _aliases(router)
    weight[base_ids], bias[base_ids] = weight[alias_ids], bias[alias_ids]
    weight[alias_ids], bias[alias_ids] = mean, mask_bias
    if own_bias is not None:
        return weight, bias

    new_ids = bias != 0
    weight[new_ids] += rearrange(bias[new_ids], "ids -> ids 1") * _bias_direction(view, windows)
    return weight, None


def _bias_direction(view: ModelView, windows: Iterable[Tensor]) -> Tensor:
    """Return the vector (width,) whose logit is nearest to 1 on all inputs, by least squares.

    Adding a multiple of it to an output embedding acts as a bias. After a LayerNorm that is exact,
    and after an RMSNorm it is an approximation.
    """
    batches: list[Tensor] = []
    for ids in windows:
        batches.append(view.head_inputs(ids[None]))
        if sum(map(len, batches)) >= _FITTING_TOKENS_PER_DIMENSION * view.head_width:
            break
    states = torch.cat(batches).cpu().double()  # MPS has no float64.
    gram = states.T @ states
    ridge = _RIDGE * gram.trace() * torch.eye(len(gram), dtype=gram.dtype)
    direction: Tensor = torch.linalg.solve(gram + ridge, states.sum(0))
    return direction.float().to(batches[0].device)


def _resize(base: Tensor, side: Tensor, size: int, padding: Tensor | float = 0) -> Tensor:
    """Return (size, ...) in fp32: `base`, then `padding` for any unused ids, then `side`."""
    unused = side.new_zeros(size - len(side) - len(base), *base.shape[1:]) + padding
    return torch.cat([base.float(), unused.float(), side.float()])
