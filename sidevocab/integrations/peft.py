"""Making peft keep a pack trainable, and save and load it with an adapter."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedModel

from sidevocab.errors import PackError, SideVocabError
from sidevocab.files import user_path
from sidevocab.integrations.checkpoint import Checkpoints
from sidevocab.integrations.checkpoint_index import INDEX, CheckpointIndex, locate_checkpoint
from sidevocab.integrations.losses import HeadAccess, LabelCheck
from sidevocab.integrations.weight_changes import gather
from sidevocab.model.loading import ACCESS_OPTIONS
from sidevocab.model.patches import Attachment
from sidevocab.model.peft_layers import (
    check_config_spares_ends,
    check_ends_are_plain,
    is_peft_model,
    saved_key,
)
from sidevocab.pack.registry import PackRegistry
from sidevocab.tokenization.saving import ADVICE

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel

_CONFIG = "adapter_config.json"
# Added to a saved `peft_type`, so that peft raises an error instead of loading without the packs.
_GUARD = f". {ADVICE}"


class PeftIntegration(Attachment):
    """Overrides methods of the `PeftModel` around a wrapped model, made before or after `wrap`."""

    def __init__(
        self,
        registry: PackRegistry,
        checkpoints: Checkpoints,
        label_check: LabelCheck,
        head_access: HeadAccess,
    ) -> None:
        super().__init__()
        self._view = registry.view
        self._router = registry.router
        self._checkpoints = checkpoints
        self._label_check = label_check
        self._head_access = head_access

    def attach(self) -> None:
        """Adopt the current `PeftModel`, if any. `patches.py` reports later ones."""
        if self._view.peft_model is not None:
            self.adopt(self._view.peft_model)

    def adopt(self, peft_model: "PeftModel") -> None:
        """Make `peft_model` save and load the packs with its adapters."""
        self._view.peft_model = peft_model
        # It calls the model's `forward` directly, which skips the model's hooks.
        self._label_check.watch(peft_model)
        self._head_access.watch(peft_model)
        override = partial(self._overrides.set, peft_model)
        override("add_adapter", partial(self._add_adapter, peft_model))
        override("load_adapter", partial(self._load_adapter, peft_model))
        override("save_pretrained", partial(self._save_pretrained, peft_model))
        override("push_to_hub", partial(self._push_to_hub, peft_model))

    def adopt_if_new(self, model: "PreTrainedModel | PeftModel") -> None:
        """Adopt `model` if it is a `PeftModel` whose inner model alone was passed to `wrap`."""
        if is_peft_model(model) and model is not self._view.peft_model:
            self.adopt(model)

    @contextmanager
    def adding_adapter(self, config: "PeftConfig") -> Iterator[None]:
        """Refuse an adapter on the embedding or the head, and don't let peft freeze the packs."""
        model = self._view.model
        try:
            check_config_spares_ends(model, config)
        except SideVocabError:
            if not hasattr(model, "peft_config"):  # transformers' `add_adapter` has set this.
                model._hf_peft_config_loaded = False
            raise
        # `prepare_model_for_kbit_training` freezes the whole model, but is meant for the base.
        is_prepared = not any(weight.requires_grad for weight in model.parameters())
        unfreeze = is_prepared and not self._router.is_frozen
        trainable = [
            weight for weight in self._router.parameters() if unfreeze or weight.requires_grad
        ]
        with self._base_vocab_size() if config.is_prompt_learning else nullcontext():
            yield
        for weight in trainable:
            weight.requires_grad_(True)
        check_ends_are_plain(model)  # Some methods choose their target modules themselves.

    def saved_config(self, model_id: str, options: Mapping[str, Any]) -> "PeftConfig | None":
        """Return the config of an adapter that was saved with packs, or None for any other."""
        adapter_folder, checkpoint = _locate(model_id, options)
        return _read_config(adapter_folder) if checkpoint else None

    def load(self, checkpoint: Path, name: str, *, is_trainable: bool) -> None:
        """Put a `PeftModel` around the model, with the adapter `name` and packs of a checkpoint."""
        from peft import PeftModel

        folder = checkpoint if name == "default" else checkpoint / name
        trains_prompt = is_trainable and _read_config(folder).is_prompt_learning
        peft_model = PeftModel.from_pretrained(
            self._view.model, folder, name, is_trainable and not trains_prompt
        )
        if trains_prompt:  # `from_pretrained` loads a prompt only for inference.
            peft_model.active_peft_config.inference_mode = False
            peft_model.load_adapter(os.fspath(folder), name, is_trainable=True)
            peft_model.prompt_encoder.requires_grad_(True)

    @contextmanager
    def _base_vocab_size(self) -> Iterator[None]:
        """Leave side ids out of `vocab_size`, by which prompt learning finds the embedding."""
        config = self._view.model.config.get_text_config()
        with_side_ids, config.vocab_size = config.vocab_size, self._view.embedding.num_embeddings
        try:
            yield
        finally:
            config.vocab_size = with_side_ids

    def _add_adapter(
        self,
        peft_model: "PeftModel",
        adapter_name: str,
        peft_config: "PeftConfig",
        *args: Any,
        **options: Any,
    ) -> None:
        with self.adding_adapter(peft_config):
            type(peft_model).add_adapter(peft_model, adapter_name, peft_config, *args, **options)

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
        adapter_folder, checkpoint = _locate(model_id, options)
        if checkpoint is None:
            return load_adapter(**options)
        weights = self._checkpoints.read(checkpoint)  # First, so that a wrong base changes nothing.

        # An adapter that exists is the one that `from_pretrained` made, or that a trainer resumes.
        extra_adapter = None if adapter_name in peft_model.peft_config else adapter_name
        if extra_adapter:  # peft would add it from the file, and stop at the guard.
            config = _read_config(adapter_folder)
            peft_model._check_new_adapter_config(config, is_trainable)
            config.inference_mode = not is_trainable
            shared = options.keys() & {"low_cpu_mem_usage", "autocast_adapter_dtype"}
            peft_model.add_adapter(adapter_name, config, **{key: options[key] for key in shared})
            if is_trainable:
                peft_model.set_requires_grad(adapter_name)
        result = load_adapter(**options)
        self._checkpoints.restore(
            checkpoint, weights, is_trainable=is_trainable, extra_adapter=extra_adapter
        )
        return result

    def _save_pretrained(
        self, peft_model: "PeftModel", save_directory: str, *args: Any, **options: Any
    ) -> None:
        """Save the adapters as peft does, and a checkpoint of the packs beside them."""
        # With the larger `vocab_size` in the config, peft would save the whole embedding and head.
        options["save_embedding_layers"] = False
        is_main_process = options.get("is_main_process", True)

        def save_adapters(destination: Path) -> None:
            type(peft_model).save_pretrained(peft_model, os.fspath(destination), *args, **options)
            for path in destination.rglob(_CONFIG) if is_main_process else ():
                config = json.loads(path.read_bytes())
                config["peft_type"] += _GUARD
                path.write_text(json.dumps(config, indent=2))

        folder = user_path(save_directory)
        gathered = gather(peft_model, options.get("state_dict"), keep=is_main_process)
        if not is_main_process:  # It only takes part in gathering sharded weights.
            save_adapters(folder)
            return
        adapters = options.get("selected_adapters") or list(peft_model.peft_config)
        active_first = sorted(adapters, key=lambda name: name not in peft_model.active_adapters)
        model = self._view.model
        path = next(path for path, module in peft_model.named_modules() if module is model)
        own = {key.removeprefix(f"{saved_key(path)}."): value for key, value in gathered.items()}
        self._checkpoints.save(folder, own, active_first, save_adapters)

    def _push_to_hub(self, peft_model: "PeftModel", *args: Any, **options: Any) -> object:
        if options.get("private") is None:
            raise SideVocabError(
                "This would upload every loaded pack and its terms with the adapter. Say who may "
                "read them, with private=True or private=False."
            )
        return type(peft_model).push_to_hub(peft_model, *args, **options)


def _locate(model_id: str, options: Mapping[str, Any]) -> tuple[Path, Path | None]:
    """Return an adapter's folder, and its checkpoint: the same folder, its parent, or None."""
    hub_options = {key: options[key] for key in (*ACCESS_OPTIONS, "revision") if key in options}
    folder = locate_checkpoint(model_id, **hub_options) / (options.get("subfolder") or "")
    if (folder / INDEX).exists():
        return folder, folder
    parent = folder.absolute().parent
    is_listed = (parent / INDEX).exists() and folder.name in CheckpointIndex.read(parent).adapters
    return folder, parent if is_listed else None


def _read_config(folder: Path) -> "PeftConfig":
    from peft import PeftConfig

    try:
        fields = PeftConfig.from_json_file(os.fspath(folder / _CONFIG))
        fields["peft_type"] = fields["peft_type"].removesuffix(_GUARD)
        return PeftConfig.from_peft_type(**fields)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise PackError(
            f"{folder / _CONFIG} is missing or damaged. Give the adapter's own folder, or save it "
            "again."
        ) from error
