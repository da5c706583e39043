"""Saving and restoring a wrapped model: its packs and what was trained, without the base."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.utils import CONFIG_NAME

from sidevocab.errors import PackError, SideVocabError
from sidevocab.files import check_destination, write_file
from sidevocab.host.adapters import adapter_keys, plain_key
from sidevocab.integrations.checkpoint_index import (
    CHECKPOINT_FOLDER,
    GUARD,
    INDEX,
    PACKS,
    CheckpointIndex,
    SavedPack,
    Task,
)
from sidevocab.integrations.weight_changes import WeightChanges
from sidevocab.pack import Pack
from sidevocab.runtime.registry import PackRegistry
from sidevocab.tokenization import saving

_LEARNERS = "sidevocab.router.learners"
_PARTIAL = "sidevocab.is_partial"


class Checkpoints:
    def __init__(self, registry: PackRegistry) -> None:
        self._registry, self._changes = registry, WeightChanges(registry.view.model)
        self.allow_other_weights = self.is_loading_partial = False

    def attach(self) -> None:
        model = self._registry.view.model
        self._hooks = [
            model.register_load_state_dict_pre_hook(_notice_partial),
            model.register_load_state_dict_post_hook(_excuse_the_base),
        ]

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: Any = None,
        push_to_hub: bool = False,
        **unused: Any,
    ) -> None:
        """Stands in for the model's own method. `sidevocab.from_pretrained` loads the folder."""
        if push_to_hub:
            self._registry.view.model.push_to_hub()
        if is_main_process:
            check_destination(Path(save_directory), CHECKPOINT_FOLDER, overwrite=True)
            self.save(Path(save_directory), state_dict=state_dict)

    def save(self, folder: Path, adapters: Sequence[str] = (), state_dict: Any = None) -> None:
        """peft has saved the `adapters`. A sharded model brings its gathered `state_dict`."""
        registry, model = self._registry, self._registry.view.model
        # Checkpoints get uploaded, and a term may have been removed because it is private.
        packs = {
            name: each.as_it_is_now().erase_removed() for name, each in registry.loaded.items()
        }
        theirs = adapter_keys(model) if adapters else set()
        weights = {key: w for key, w in self._changes.of(model).items() if key not in theirs}
        weights |= {key: state_dict[key] for key in weights.keys() & (state_dict or {}).keys()}
        index = CheckpointIndex(
            base=registry.base,
            architecture=type(model).__name__,
            task=Task.of(model),
            capacity=registry.ranges.capacity,
            packs=[SavedPack.of(n, *entry) for n, entry in enumerate(registry.loaded.items())],
            active=list(registry.active.packs),
            trainable=[key for key, weight in model.named_parameters() if weight.requires_grad],
            adapters=list(adapters),
        )
        if not adapters:
            write_file(folder / CONFIG_NAME, GUARD, overwrite=True)
        for each in index.packs:
            packs[each.name].save_pretrained(folder / PACKS / each.folder, overwrite=True)
        with suppress(PackError):
            for stale in {e.folder for e in CheckpointIndex.read(folder).packs} - {
                e.folder for e in index.packs
            }:
                shutil.rmtree(folder / PACKS / stale, ignore_errors=True)
        saving.write(
            folder, registry.tokenizer.without_packs(), registry.tokenizer.backend_tokenizer
        )
        save_file(
            weights | {_PARTIAL: torch.zeros(())}, folder / index.weights_name, {"format": "pt"}
        )
        write_file(folder / INDEX, index.model_dump_json(indent=2), overwrite=True)

    def read(self, folder: Path) -> dict[str, Tensor]:
        """The folder's trained weights, if the rest of this model is what it was saved from."""
        index = CheckpointIndex.read(folder)
        try:
            weights = load_file(folder / index.weights_name)
        except (OSError, SafetensorError) as error:
            raise PackError(f"The weights in {folder} are damaged. Save them again.") from error
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise PackError(f"The weights in {folder} aren't finite. Use an earlier checkpoint.")
        prefix = f"{self._registry.view.model.base_model_prefix}."
        supplied = {plain_key(key).removeprefix(prefix) for key in weights}
        samples = {k: s for k, s in index.base.weight_samples.items() if k not in supplied}
        frozen = {"weight_samples": {} if self.allow_other_weights else samples}
        index.base.model_copy(update=frozen).check_same_base(self._registry.base)
        return weights

    def restore(
        self, folder: Path, weights: dict[str, Tensor], *, is_trainable: bool, beside: str = ""
    ) -> None:
        """Load the folder's packs, and the `weights` that `read` gave.

        `beside` names a further adapter, whose packs then join those that are loaded, inactive.
        """
        registry, index, model = (
            self._registry,
            CheckpointIndex.read(folder),
            self._registry.view.model,
        )
        body = {key: w for key, w in weights.items() if not key.startswith("sidevocab.")}
        shapes = {key: weight.shape for key, weight in model.state_dict().items()}
        if misfits := [key for key, w in body.items() if shapes.get(key) != w.shape or beside]:
            raise SideVocabError(
                f"{folder} has trained a weight that this model lacks or shares ({misfits[0]}). "
                "Load it alone, with the same head and adapters: from_pretrained(folder, model)."
            )
        names = {
            saved.name: self._restore_pack(folder, saved, weights, is_trainable, beside)
            for saved in index.packs
        }
        if not beside:
            registry.use([names[name] for name in index.active if name in names])
            model.load_state_dict(body, strict=False)  # After the packs have read the embedding.
            registry.tokenizer.add_special_tokens(saving.read_terms(folder).special_terms)
            index.task.apply(model)

    def _restore_pack(
        self, folder: Path, saved: SavedPack, weights: dict[str, Tensor], trains: bool, beside: str
    ) -> str:
        registry, pack = self._registry, Pack.from_pretrained(folder / PACKS / saved.folder)
        pack.manifest.base.check(registry.view, registry.base, allow_other_weights=True)
        first_slot = saved.first_id - registry.ranges.start
        slots = [first_slot + version.ids[0] for version in pack.versions if version.table]
        states = [_under(f"{_LEARNERS}.{slot}.weights.", weights) for slot in slots]
        states = states if all(states) else []

        name = saved.name
        if beside or name in registry.loaded:
            name = f"{beside or folder.resolve().name}/{name}"
        for other, loaded in () if beside else registry.loaded.items():
            if loaded.ids.start == saved.first_id and loaded.pack.terms == pack.terms:
                if loaded.learners and states:  # In place, as an optimiser may hold them.
                    for learner, state in zip(loaded.learners, states, strict=True):
                        learner.weights.load_state_dict(state)
                    return other
                registry.remove(name := other)
        changes = {"is_trainable": trains and saved.options.is_trainable}
        registry.add(name, pack, saved.options.model_copy(update=changes), saved.first_id, states)
        return name


def _under(prefix: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): w for key, w in weights.items() if key.startswith(prefix)}


def _notice_partial(model: Any, state: dict[str, Tensor], prefix: str, *unused: Any) -> None:
    model.sidevocab.checkpoints.is_loading_partial = state.pop(prefix + _PARTIAL, None) is not None


def _excuse_the_base(model: Any, result: Any) -> None:
    """`Trainer` would list every frozen weight as missing when it resumes."""
    if model.sidevocab.checkpoints.is_loading_partial:
        trainable = {key for key, weight in model.named_parameters() if weight.requires_grad}
        result.missing_keys[:] = [key for key in result.missing_keys if key in trainable]
