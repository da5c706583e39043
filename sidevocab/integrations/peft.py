"""Having peft keep a pack trainable, and save and load it with an adapter, in either order.

peft has no place to register this. So its objects are given a few methods as they are made.
"""

import os
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from sidevocab.errors import SideVocabError
from sidevocab.files import check_destination
from sidevocab.host.adapters import check_ends_are_plain, is_peft_model
from sidevocab.host.loading import ACCESS_OPTIONS
from sidevocab.integrations.checkpoint_index import (
    CHECKPOINT_FOLDER,
    INDEX,
    CheckpointIndex,
    locate_checkpoint,
)


def watch(peft_model: Any) -> None:
    """Adopt the `PeftModel` that was wrapped, if any, and all that are made on a wrapped model."""
    _register_hook()
    if peft_model is not None:
        _adopt(peft_model, peft_model.sidevocab)
        _adopt_tuner(peft_model.base_model)


@cache
def _register_hook() -> None:
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: Any) -> None:
    if "peft" not in sys.modules or not type(parent).__module__.startswith("peft."):
        return
    if name == "model" and hasattr(child, "sidevocab"):
        _adopt_tuner(parent)
    elif name == "base_model" and is_peft_model(parent) and hasattr(child, "sidevocab"):
        _adopt(parent, child.sidevocab)


def _adopt(peft_model: Any, vocab: Any) -> None:
    vars(vocab)["peft_model"] = peft_model  # As a submodule, it would hold itself.
    peft_model.save_pretrained = partial(_save_pretrained, peft_model)
    peft_model.load_adapter = partial(_load_adapter, peft_model)
    peft_model.push_to_hub = partial(_push_to_hub, peft_model)


def _adopt_tuner(tuner: Any) -> None:
    if hasattr(type(tuner), "_mark_only_adapters_as_trainable"):
        tuner._mark_only_adapters_as_trainable = partial(_freeze_all_but_packs, tuner)


def _freeze_all_but_packs(tuner: Any, model: Any) -> None:
    trainable = []
    if hasattr(model, "sidevocab"):
        check_ends_are_plain(model)
        trainable = [each for each in model.sidevocab.parameters() if each.requires_grad]
    type(tuner)._mark_only_adapters_as_trainable(tuner, model)
    for parameter in trainable:
        parameter.requires_grad_(True)


def _save_pretrained(peft_model: Any, save_directory: str, *args: Any, **options: Any) -> None:
    save = partial(type(peft_model).save_pretrained, peft_model, os.fspath(save_directory), *args)
    if not (vocab := getattr(peft_model, "sidevocab", None)):
        save(**options)
        return
    check_destination(Path(save_directory), CHECKPOINT_FOLDER, overwrite=True)
    # Seeing a larger vocabulary in the config, peft would save the whole embedding and head.
    save(**options | {"save_embedding_layers": False})
    if options.get("is_main_process", True):
        adapters = options.get("selected_adapters") or list(peft_model.peft_config)
        active_first = sorted(adapters, key=lambda name: name not in peft_model.active_adapters)
        vocab.checkpoints.save(Path(save_directory), active_first)


def _push_to_hub(peft_model: Any, *args: Any, **options: Any) -> Any:
    if hasattr(peft_model, "sidevocab") and options.get("private") is None:
        raise SideVocabError(
            "This would upload every loaded pack and its terms with the adapter. Say who may read "
            "them, with private=True or private=False."
        )
    return type(peft_model).push_to_hub(peft_model, *args, **options)


def _load_adapter(
    peft_model: Any, model_id: str, adapter_name: str, is_trainable: bool = False, **options: Any
) -> Any:
    load = partial(type(peft_model).load_adapter, peft_model, model_id, adapter_name, is_trainable)
    if not (vocab := getattr(peft_model, "sidevocab", None)):
        return load(**options)
    access = {key: options[key] for key in (*ACCESS_OPTIONS, "revision") if key in options}
    place = locate_checkpoint(model_id, **access) / (options.get("subfolder") or "")
    if not (folder := _checkpoint_of(place)):
        return load(**options)
    # One that peft knows already is being loaded first, or again as training resumes.
    beside = "" if adapter_name in peft_model.peft_config else adapter_name
    weights = vocab.checkpoints.read(folder)
    result = load(**options)
    vocab.checkpoints.restore(folder, weights, is_trainable=is_trainable, beside=beside)
    return result


def _checkpoint_of(adapter: Path) -> Path | None:
    if (adapter / INDEX).exists():
        return adapter
    parent = adapter.absolute().parent
    is_listed = (parent / INDEX).exists() and adapter.name in CheckpointIndex.read(parent).adapters
    return parent if is_listed else None
