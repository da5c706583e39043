"""Having peft keep a pack trainable, and save and load it with an adapter, in either order."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from sidevocab import guards
from sidevocab.errors import SideVocabError
from sidevocab.files import user_path
from sidevocab.integrations.checkpoint import Checkpoints
from sidevocab.integrations.checkpoint_index import (
    INDEX,
    CheckpointIndex,
    locate_checkpoint,
)
from sidevocab.integrations.library import LibraryIntegration, LibraryPatches, holding
from sidevocab.integrations.weight_changes import gather
from sidevocab.model.loading import ACCESS_OPTIONS
from sidevocab.model.patches import MethodOverrides
from sidevocab.model.peft_layers import check_config_spares_ends, check_ends_are_plain, saved_key
from sidevocab.model.router import Router
from sidevocab.model.view import ModelView
from sidevocab.pack.labels import LabelCheck

if TYPE_CHECKING:
    from peft import PeftModel

_patches = LibraryPatches()
_is_for_wrapped_model = ContextVar("is_for_wrapped_model", default=False)


class PeftIntegration(LibraryIntegration):
    """Adopts the `PeftModel` around one wrapped model, whether it was made before or after."""

    patches = _patches

    def __init__(
        self, view: ModelView, router: Router, checkpoints: Checkpoints, label_check: LabelCheck
    ) -> None:
        super().__init__(view.model)
        self.view = view
        self._router = router
        self._checkpoints = checkpoints
        self._label_check = label_check
        self._overrides = MethodOverrides()

    def attach(self) -> None:
        """Adopt the present `PeftModel`, if any, and watch for later ones."""
        if self.view.peft_model is not None:
            self.adopt(self.view.peft_model)
        super().attach()

    def detach(self) -> None:
        """Stop watching, and give peft's objects their own methods back."""
        super().detach()
        self._overrides.restore()

    def adopt(self, peft_model: "PeftModel") -> None:
        """Have `peft_model` save and load the packs with its adapters."""
        self.view.peft_model = peft_model
        self._label_check.watch(peft_model)
        override = partial(self._overrides.set, peft_model)
        override("save_pretrained", partial(self._save_pretrained, peft_model))
        override("load_adapter", partial(self._load_adapter, peft_model))
        override("push_to_hub", partial(_push_to_hub, peft_model))

    @contextmanager
    def adding_adapter(self, config: Any) -> Iterator[None]:
        """Refuse an adapter that a pack can't be used with, and don't let peft freeze the packs."""
        try:
            check_config_spares_ends(self._model, config)
        except SideVocabError:
            if not hasattr(self._model, "peft_config"):  # transformers' `add_adapter` has set this.
                self._model._hf_peft_config_loaded = False
            raise
        # `prepare_model_for_kbit_training` freezes the whole model, and means only the base.
        is_prepared = not any(weight.requires_grad for weight in self._model.parameters())
        thaw = is_prepared and not self._router.is_frozen
        trainable = [weight for weight in self._router.parameters() if thaw or weight.requires_grad]
        yield
        for weight in trainable:
            weight.requires_grad_(True)
        check_ends_are_plain(self._model)  # Some methods choose their targets themselves.

    def _save_pretrained(
        self, peft_model: "PeftModel", save_directory: str, *args: Any, **options: Any
    ) -> None:
        """Save the adapters as peft does, and a checkpoint of the packs beside them."""
        # Seeing a larger vocabulary in the config, peft would save the whole embedding and head.
        options["save_embedding_layers"] = False
        is_main_process = options.get("is_main_process", True)

        def save_adapters(destination: str) -> None:
            type(peft_model).save_pretrained(peft_model, destination, *args, **options)
            for path in Path(destination).rglob("adapter_config.json") if is_main_process else ():
                config = json.loads(path.read_bytes())
                config["peft_type"] += guards.ADAPTER_TYPE_SUFFIX
                path.write_text(json.dumps(config, indent=2))

        folder = user_path(save_directory)
        gathered = gather(peft_model, options.get("state_dict"), keep=is_main_process)
        if not is_main_process:  # It only helps to gather the weights.
            save_adapters(os.fspath(folder))
            return
        adapters = options.get("selected_adapters") or list(peft_model.peft_config)
        active_first = sorted(adapters, key=lambda name: name not in peft_model.active_adapters)
        path = next(path for path, module in peft_model.named_modules() if module is self._model)
        own = {key.removeprefix(f"{saved_key(path)}."): value for key, value in gathered.items()}
        self._checkpoints.save(folder, own, active_first, save_adapters)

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
        with _past_the_guard():
            result = load_adapter(**options)
        self._checkpoints.restore(
            folder, weights, is_trainable=is_trainable, extra_adapter=extra_adapter
        )
        return result


@_patches.around("peft.peft_model", "PeftModel.__init__")
def _init_peft_model(
    original: Callable[..., None],
    peft_model: "PeftModel",
    model: nn.Module,
    peft_config: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    integration = PeftIntegration.of(model)
    with integration.adding_adapter(peft_config) if integration else nullcontext():
        original(peft_model, model, peft_config, *args, **kwargs)
    if integration:
        integration.adopt(peft_model)


@_patches.around("peft.peft_model", "BaseTuner.inject_adapter")
def _inject_adapter(
    original: Callable[..., None],
    tuner: Any,
    model: nn.Module,
    adapter_name: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Further adapters come this way, as do those of transformers' own `add_adapter`."""
    integration = PeftIntegration.of(model)
    config = tuner.peft_config[adapter_name]
    with integration.adding_adapter(config) if integration else nullcontext():
        original(tuner, model, adapter_name, *args, **kwargs)


@_patches.around("peft.peft_model", "PeftModel._setup_prompt_encoder")
def _setup_prompt_encoder(original: Callable[..., None], peft_model: Any, name: str) -> None:
    """peft takes for the embedding the weight with `vocab_size` rows, and that counts packs."""
    integration = PeftIntegration.of(peft_model)
    if integration is None:
        original(peft_model, name)
        return
    config = integration.view.model.config.get_text_config()
    width, config.vocab_size = config.vocab_size, integration.view.embedding.num_embeddings
    try:
        with integration.adding_adapter(peft_model.peft_config[name]):
            original(peft_model, name)
    finally:
        config.vocab_size = width


@_patches.around("peft.peft_model", "PeftModel.from_pretrained")
def _from_pretrained(
    original: Callable[..., Any], cls: type, model: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    with _past_the_guard() if PeftIntegration.of(model) else nullcontext():
        return original(cls, model, *args, **kwargs)


@_patches.around("peft.config", "PeftConfigMixin.from_json_file")
def _read_config(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
    config = original(*args, **kwargs)
    if _is_for_wrapped_model.get() and "peft_type" in config:
        config["peft_type"] = config["peft_type"].removesuffix(guards.ADAPTER_TYPE_SUFFIX)
    return config


def _past_the_guard() -> AbstractContextManager[None]:
    """Let peft read an adapter's config for a block, since the packs will be loaded too."""
    return holding(_is_for_wrapped_model, True)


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
