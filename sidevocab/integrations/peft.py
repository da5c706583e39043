"""Having peft keep a pack trainable, and save and load it with an adapter, in either order.

peft has no place to register this, so a few methods are overridden on its objects as they are made.
"""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from sidevocab.errors import SideVocabError
from sidevocab.files import user_path
from sidevocab.host.adapters import check_ends_are_plain
from sidevocab.host.loading import ACCESS_OPTIONS
from sidevocab.host.patches import MethodOverrides
from sidevocab.host.view import ModelView
from sidevocab.integrations.checkpoint import Checkpoints
from sidevocab.integrations.checkpoint_index import (
    INDEX,
    CheckpointIndex,
    locate_checkpoint,
)
from sidevocab.integrations.peft_watcher import peft_watcher
from sidevocab.runtime.router import Router

if TYPE_CHECKING:
    from peft import PeftModel


class PeftIntegration:
    """Adopts the `PeftModel` around one wrapped model, whether it was made before or after.

    Attributes:
        peft_model: The latest `PeftModel` around the model, if it has one.
    """

    def __init__(self, view: ModelView, router: Router, checkpoints: Checkpoints) -> None:
        self.peft_model: PeftModel | None = view.peft_model
        self._model = view.model
        self._router = router
        self._checkpoints = checkpoints
        self._overrides = MethodOverrides()
        self._is_attached = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Have a copy of a wrapped model notice peft too."""
        vars(self).update(state)
        if self._is_attached:
            peft_watcher.add(self)

    def attach(self) -> None:
        """Adopt the present `PeftModel`, if any, and watch for later ones."""
        if self.peft_model is not None:
            self._adopt_peft_model(self.peft_model)
            self._adopt_tuner(self.peft_model.base_model)
        self._is_attached = True
        peft_watcher.add(self)

    def detach(self) -> None:
        """Stop watching, and give peft's objects their own methods back."""
        self._is_attached = False
        peft_watcher.remove(self)
        self._overrides.restore()

    def on_new_tuner(self, tuner: nn.Module, model: nn.Module) -> None:
        """Adopt a tuner that is about to add adapters, if `model` is ours."""
        if _innermost(model) is self._model:
            self._adopt_tuner(tuner)

    def on_new_peft_model(self, peft_model: "PeftModel", model: nn.Module) -> None:
        """Adopt a new `PeftModel`, if `model` is ours."""
        if _innermost(model) is self._model:
            self._adopt_peft_model(peft_model)

    def _adopt_peft_model(self, peft_model: "PeftModel") -> None:
        self.peft_model = peft_model
        override = partial(self._overrides.set, peft_model)
        override("save_pretrained", partial(self._save_pretrained, peft_model))
        override("load_adapter", partial(self._load_adapter, peft_model))
        override("push_to_hub", partial(_push_to_hub, peft_model))

    def _adopt_tuner(self, tuner: nn.Module) -> None:
        name = "_mark_only_adapters_as_trainable"
        if hasattr(type(tuner), name):
            self._overrides.set(tuner, name, partial(self._freeze_all_but_packs, tuner))

    def _freeze_all_but_packs(self, tuner: Any, model: nn.Module) -> None:
        check_ends_are_plain(self._model)
        trainable = [weight for weight in self._router.parameters() if weight.requires_grad]
        type(tuner)._mark_only_adapters_as_trainable(tuner, model)
        for weight in trainable:
            weight.requires_grad_(True)

    def _save_pretrained(
        self, peft_model: "PeftModel", save_directory: str, *args: Any, **options: Any
    ) -> None:
        """Save the adapters as peft does, and a checkpoint of the packs beside them."""
        # Seeing a larger vocabulary in the config, peft would save the whole embedding and head.
        options["save_embedding_layers"] = False

        def save_adapters(destination: str) -> None:
            type(peft_model).save_pretrained(peft_model, destination, *args, **options)

        folder = user_path(save_directory)
        if not options.get("is_main_process", True):  # It only helps to gather the weights.
            save_adapters(os.fspath(folder))
            return
        adapters = options.get("selected_adapters") or list(peft_model.peft_config)
        active_first = sorted(adapters, key=lambda name: name not in peft_model.active_adapters)
        self._checkpoints.save(folder, active_first, save_adapters=save_adapters)

    def _load_adapter(
        self,
        peft_model: "PeftModel",
        model_id: str,
        adapter_name: str,
        is_trainable: bool = False,
        **options: Any,
    ) -> object:
        """Load an adapter as peft does, and the packs that were saved with it."""
        load_adapter = partial(
            type(peft_model).load_adapter, peft_model, model_id, adapter_name, is_trainable
        )
        access = {key: options[key] for key in (*ACCESS_OPTIONS, "revision") if key in options}
        adapter_folder = locate_checkpoint(model_id, **access) / (options.get("subfolder") or "")
        folder = _checkpoint_of(adapter_folder)
        if folder is None:
            return load_adapter(**options)
        # An adapter that peft knows already is being loaded first, or again as training resumes.
        extra_adapter = None if adapter_name in peft_model.peft_config else adapter_name
        weights = self._checkpoints.read(folder)  # First, so that a wrong base changes nothing.
        result = load_adapter(**options)
        self._checkpoints.restore(
            folder, weights, is_trainable=is_trainable, extra_adapter=extra_adapter
        )
        return result


def _innermost(module: nn.Module) -> nn.Module:
    """Return the model inside whatever peft and `torch.compile` have put around it."""
    is_from_peft = type(module).__module__.startswith("peft.")
    names = ("base_model", "model") if is_from_peft else ("_orig_mod",)
    for name, child in module.named_children():
        if name in names:
            return _innermost(child)
    return module


def _push_to_hub(peft_model: "PeftModel", *args: Any, **options: Any) -> object:
    if options.get("private") is None:
        raise SideVocabError(
            "This would upload every loaded pack and its terms with the adapter. Say who may read "
            "them, with private=True or private=False."
        )
    return type(peft_model).push_to_hub(peft_model, *args, **options)


def _checkpoint_of(adapter_folder: Path) -> Path | None:
    """Return the checkpoint that an adapter is part of: its own folder, its parent, or none."""
    if (adapter_folder / INDEX).exists():
        return adapter_folder
    parent = adapter_folder.absolute().parent
    if (parent / INDEX).exists() and adapter_folder.name in CheckpointIndex.read(parent).adapters:
        return parent
    return None
