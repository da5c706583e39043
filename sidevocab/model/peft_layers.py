"""Finding, merging and refusing the layers that peft adds to a model, without importing peft."""

import sys
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import PreTrainedModel

from sidevocab.errors import UnsupportedModelError
from sidevocab.model.architectures import decoder_embedding

if TYPE_CHECKING:
    from peft import PeftConfig

# Where peft's wrappers keep the module that they wrap: for LoRA, and for `modules_to_save`.
_WRAPPED_NAMES = "base_layer", "original_module"
_TORCH_WRAPPERS = "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"
_ENDS_ADVICE = (
    "Leave both out of target_modules, modules_to_save and trainable_token_indices, and list the "
    "tokens to train in sidevocab.Pack.from_terms."
)


def is_peft_model(model: object) -> bool:
    """Return whether `model` is a `PeftModel`, which it can't be unless peft was imported."""
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def saved_key(key: str) -> str:
    """Return a weight's name without what FSDP, checkpointing and `torch.compile` add to it."""
    return ".".join(name for name in key.split(".") if name not in _TORCH_WRAPPERS)


def plain_key(key: str) -> str:
    """Return a weight's name as it was before peft wrapped its module."""
    for name in _WRAPPED_NAMES:
        key = key.replace(f".{name}", "")
    return key


def adapter_keys(model: nn.Module) -> set[str]:
    """Return the state-dict keys of the weights that peft saves."""
    return {
        saved_key(f"{path}.{key}")
        for path, module in model.named_modules()
        if _is_wrapper(module)
        for key, _ in [*module.named_parameters(), *module.named_buffers()]
        if not saved_key(key).startswith("base_layer.")
    }


def merge_adapters(model: nn.Module) -> None:
    """Merge the active adapters into `model` and take them out, with or without a `PeftModel`."""
    for name, child in model.named_children():
        layer: Any = child
        if not _is_wrapper(layer):
            merge_adapters(layer)
        elif hasattr(layer, "unload_and_optionally_merge_module"):
            merged = layer.unload_and_optionally_merge_module(True, False, None)
            setattr(model, name, merged)
        else:
            layer.merge()
            setattr(model, name, layer.get_base_layer())


def check_ends_are_plain(model: PreTrainedModel) -> None:
    """Raise `UnsupportedModelError` if peft has wrapped the embedding or the output head."""
    if any(map(_is_wrapper, _embeddings_and_head(model))):
        raise UnsupportedModelError(
            "peft has an adapter on the embedding or the output head, which a pack needs as they "
            f"are. Reload the model. {_ENDS_ADVICE}"
        )


def check_config_spares_ends(model: PreTrainedModel, config: "PeftConfig") -> None:
    """Raise `UnsupportedModelError` if a peft config names the embedding or the output head."""
    from peft.tuners.tuners_utils import check_target_module_exists  # Imported by now.

    ends = _embeddings_and_head(model)
    paths = [path for path, module in model.named_modules(remove_duplicate=False) if module in ends]
    indices = getattr(config, "trainable_token_indices", None)
    names = list(getattr(config, "modules_to_save", None) or ())
    if indices is not None or config.peft_type == "TRAINABLE_TOKENS":
        names += indices if isinstance(indices, dict) else paths
    is_targeted = getattr(config, "target_modules", None) and any(
        check_target_module_exists(config, path) for path in paths
    )
    if is_targeted or any(path.endswith(tuple(names)) for path in paths):
        raise UnsupportedModelError(
            "This would put an adapter on the embedding or the output head, which a pack needs as "
            f"they are. The model is unchanged. {_ENDS_ADVICE}"
        )


def _embeddings_and_head(model: PreTrainedModel) -> list[nn.Module | None]:
    return [model.get_input_embeddings(), decoder_embedding(model), model.get_output_embeddings()]


def _is_wrapper(module: object) -> bool:
    children = module.named_children() if isinstance(module, nn.Module) else ()
    return any(name in (*_WRAPPED_NAMES, "token_adapter") for name, _ in children)
