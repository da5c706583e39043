"""Telling what peft has added to a model from the model itself, without importing peft."""

import sys

from torch import nn
from transformers import PreTrainedModel

from sidevocab.errors import UnsupportedModelError

_ORIGINALS = ".base_layer", ".original_module"


def is_peft_model(model: object) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def plain_key(key: str) -> str:
    """A weight's name as it was before peft wrapped its module."""
    for name in _ORIGINALS:
        key = key.replace(name, "")
    return key


def adapter_keys(model: nn.Module) -> set[str]:
    """The names of the weights that are peft's to save."""
    return {
        f"{path}.{key}"
        for path, module in model.named_modules()
        if _is_wrapper(module)
        for key in module.state_dict()
        if not key.startswith("base_layer.")
    }


def check_ends_are_plain(model: PreTrainedModel) -> None:
    if any(map(_is_wrapper, (model.get_input_embeddings(), model.get_output_embeddings()))):
        raise UnsupportedModelError(
            "peft has an adapter on the embedding or the output head, which a pack needs as they "
            "are. Reload the model, and leave both out of target_modules, modules_to_save and "
            "trainable_token_indices: the pack trains the new tokens."
        )


def _is_wrapper(module: object) -> bool:
    return isinstance(module, nn.Module) and any(name[1:] in module._modules for name in _ORIGINALS)
