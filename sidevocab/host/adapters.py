"""Telling what peft has added to a model from the model itself, without importing peft."""

import sys

from torch import nn
from transformers import PreTrainedModel

from sidevocab.errors import UnsupportedModelError

# Where peft's wrappers keep the module that they wrap: for LoRA, and for `modules_to_save`.
_WRAPPED_NAMES = "base_layer", "original_module"


def is_peft_model(model: object) -> bool:
    """Return whether `model` is a `PeftModel`, which it can't be unless peft was imported."""
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def plain_key(key: str) -> str:
    """Return a weight's name as it was before peft wrapped its module."""
    for name in _WRAPPED_NAMES:
        key = key.replace(f".{name}", "")
    return key


def adapter_keys(model: nn.Module) -> set[str]:
    """Return the names of the weights that are peft's to save."""
    return {
        f"{path}.{key}"
        for path, module in model.named_modules()
        if _is_wrapper(module)
        for key in module.state_dict()
        if not key.startswith("base_layer.")
    }


def check_ends_are_plain(model: PreTrainedModel) -> None:
    """Raise `UnsupportedModelError` if peft has wrapped the embedding or the output head."""
    if _is_wrapper(model.get_input_embeddings()) or _is_wrapper(model.get_output_embeddings()):
        raise UnsupportedModelError(
            "peft has an adapter on the embedding or the output head, which a pack needs as they "
            "are. Reload the model, and leave both out of target_modules, modules_to_save and "
            "trainable_token_indices: the pack trains the new tokens."
        )


def _is_wrapper(module: object) -> bool:
    return isinstance(module, nn.Module) and any(name in module._modules for name in _WRAPPED_NAMES)
