"""Saving and restoring a wrapped model: its packs and what was trained, without the base."""

import logging
import os
import shutil
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from sidevocab.errors import PackError, SideVocabError
from sidevocab.files import check_destination, updating, user_path
from sidevocab.integrations.auto import CheckpointConfig
from sidevocab.integrations.checkpoint_index import (
    CHECKPOINT_FOLDER,
    INDEX,
    PACKS,
    WEIGHTS_NAMES,
    CheckpointIndex,
    InjectedAdapter,
    SavedPack,
    Task,
)
from sidevocab.integrations.weight_changes import WeightChanges, gather
from sidevocab.model.patches import Attachment
from sidevocab.model.peft_layers import adapter_keys, plain_key, saved_key
from sidevocab.pack import Pack
from sidevocab.pack.registry import PackRegistry
from sidevocab.pack.storage import CARD
from sidevocab.pack.weights import erased_state
from sidevocab.terms import Key, keys_of
from sidevocab.tokenization import saving

logger = logging.getLogger(__name__)

# These are keys in saved files, so they can't change.
_SIDE_PREFIX = "sidevocab."
_TRAINABLE_PACKS_KEY = "sidevocab.router.learners"
_IS_PARTIAL_KEY = "sidevocab.is_partial"

# These buffers aren't trained, and may be erased in a checkpoint, so loading never overwrites them.
_INITIAL_EMBEDDING_KEYS = "seeds", "seed_shares"


class Checkpoints(Attachment):
    """Replaces the model's `save_pretrained`, and reads back what that writes.

    Create it before training, since it samples the weights to tell later which have changed.

    Attributes:
        allow_other_weights: Whether `read` accepts a checkpoint from a fine-tune of this base.
        allow_other_head: Whether `restore` accepts a checkpoint from a class with another head.
    """

    def __init__(self, registry: PackRegistry) -> None:
        super().__init__()
        self.allow_other_weights = False
        self.allow_other_head = False
        self._registry = registry
        self._model = registry.view.model
        self._changes = WeightChanges(self._model)
        self._is_loading_partial = False

    def attach(self) -> None:
        """Override `save_pretrained`, and have `load_state_dict` accept a checkpoint's weights."""
        self._overrides.set(self._model, "save_pretrained", self.save_pretrained)
        self._hooks = [
            self._model.register_load_state_dict_pre_hook(self._before_load_state_dict),
            self._model.register_load_state_dict_post_hook(self._after_load_state_dict),
        ]

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: Mapping[str, Tensor] | None = None,
        push_to_hub: bool = False,
        **unused: object,
    ) -> None:
        """Replace the model's own method. `sidevocab.from_pretrained` loads the folder."""
        if push_to_hub:
            self._model.push_to_hub()  # A wrapped model refuses, and says what to do.
        is_saving = self._model.should_save_on_this_rank(is_main_process)
        gathered = gather(self._model, state_dict, keep=is_saving)
        if is_saving:
            self.save(Path(save_directory), gathered)

    def save(
        self,
        folder: Path,
        gathered: Mapping[str, Tensor],
        adapters: Sequence[str] = (),
        save_adapters: Callable[[Path], None] | None = None,
    ) -> None:
        """Write a checkpoint. If that fails, an earlier one in the folder stays intact.

        Args:
            folder: Where to write.
            gathered: The model's state dict, from `gather`.
            adapters: The adapters that `save_adapters` writes, the active one first.
            save_adapters: Has peft write its files in the folder that it is given.
        """
        folder = user_path(folder)
        check_destination(folder, CHECKPOINT_FOLDER, overwrite=True)
        saved_by_peft = adapter_keys(self._model) if adapters else set()
        changed = self._changes.of(self._model, gathered)
        weights = {key: weight for key, weight in changed.items() if key not in saved_by_peft}
        weights[_IS_PARTIAL_KEY] = torch.zeros(())
        index = self._make_index(adapters)
        packs = {}
        for saved in index.packs:
            loaded = self._registry.get(saved.name).pack
            packs[saved.folder], erased = _for_saving(loaded, self._first_slot(saved), weights)
            weights |= erased

        # `Trainer` would resume from weights that an earlier save of the other kind left behind.
        replaced = [PACKS, saving.FOLDER, *WEIGHTS_NAMES]
        with updating(folder, whole_folders=replaced, index=INDEX) as staged:
            _keep_edits(folder, staged, packs)
            if save_adapters:
                save_adapters(staged)
            config = CheckpointConfig.file_contents(index.architecture, index.task.labels)
            (staged / CONFIG_NAME).write_text(config)
            for name, pack in packs.items():
                pack.save_pretrained(staged / PACKS / name, overwrite=True)
            saving.write(staged, folder, self._registry.tokenizer)
            save_file(weights, staged / index.weights_name, {"format": "pt"})
            (staged / INDEX).write_bytes(index.model_dump_json(indent=2).encode())

    def read(self, folder: Path) -> dict[str, Tensor]:
        """Return a checkpoint's trained weights, without changing the model.

        Raises:
            PackError: The checkpoint is damaged.
            WrongBaseError: The rest of this model isn't what the checkpoint was saved from.
        """
        index = CheckpointIndex.read(folder)
        try:
            weights = load_file(folder / index.weights_name)
        except (OSError, SafetensorError) as error:
            raise PackError(f"The weights in {folder} are damaged. Save them again.") from error
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise PackError(f"The weights in {folder} aren't finite. Use an earlier checkpoint.")

        prefix = f"{self._model.base_model_prefix}."
        supplied = {plain_key(key).removeprefix(prefix) for key in weights}
        samples = {} if self.allow_other_weights else index.base.weight_samples
        must_match = {key: sample for key, sample in samples.items() if key not in supplied}
        saved_base = index.base.model_copy(update={"weight_samples": must_match})
        saved_base.check_same_base(self._registry.base)
        return weights

    def restore(
        self,
        folder: Path,
        weights: Mapping[str, Tensor],
        *,
        is_trainable: bool,
        extra_adapter: str | None = None,
    ) -> None:
        """Load a checkpoint's packs and weights into the model.

        Args:
            folder: The checkpoint.
            weights: What `read` returned for it.
            is_trainable: Whether packs that were saved as trainable stay so.
            extra_adapter: The name of a further adapter that the checkpoint belongs to. Its packs
                then join the loaded ones, inactive, and nothing else changes.
        """
        registry, index = self._registry, CheckpointIndex.read(folder)
        own = {key: weight for key, weight in weights.items() if not key.startswith(_SIDE_PREFIX)}
        index.inject_adapters(self._model)
        shapes = {key: weight.shape for key, weight in self._model.state_dict().items()}
        if self.allow_other_head and index.architecture != type(self._model).__name__:
            own = _for_other_head(own, index.architecture, self._model)
        for key, weight in own.items():
            if extra_adapter or shapes.get(key) != weight.shape:
                raise SideVocabError(
                    f"{folder} has trained a weight that this model lacks or shares ({key}). Load "
                    "it alone, with the same head and adapters: from_pretrained(folder, model)."
                )

        loaded_names = {
            saved.name: self._restore_pack(folder, saved, weights, is_trainable, extra_adapter)
            for saved in index.packs
        }
        if extra_adapter:
            return
        registry.use([loaded_names[name] for name in index.active if name in loaded_names])
        self._model.load_state_dict(own, strict=False)  # After the packs have read the embedding.
        saving.read_terms(folder).apply_settings(registry.tokenizer)
        moved_ids = {
            saved.first_id + offset: token_id
            for saved in index.packs
            for offset, token_id in enumerate(registry.get(loaded_names[saved.name]).ids)
        }
        index.task.apply(self._model, moved_ids)

    def replace_packs(self, folder: Path) -> bool:
        """Swap the trainable packs for a checkpoint's, unless its weights fit them as they are.

        Returns:
            Whether they were swapped.

        Raises:
            SideVocabError: An id stands for another term in the checkpoint. Nothing is changed.
        """
        registry = self._registry
        names = {
            own.ids.start: name for name, own in registry.loaded.items() if own.trainable_parts
        }
        replaced, all_fit = [], True
        for saved in CheckpointIndex.read(folder).packs:
            if saved.options.is_trainable and (name := names.get(saved.first_id)) is not None:
                own = registry.get(name).pack
                pack = Pack.from_pretrained(folder / PACKS / saved.folder)
                if _keys(pack) not in (_keys(own), _keys(own.erase_removed())):
                    raise SideVocabError(
                        f"The pack {name!r} has other terms or ids than the one in {folder}. To "
                        "resume, get the model and its tokenizer from "
                        "sidevocab.from_pretrained(checkpoint, is_trainable=True), and tokenize "
                        "the data with that."
                    )
                replaced.append(name)
                all_fit &= self._name_if_loaded(pack, saved.first_id) == name
                all_fit &= _shapes(pack) == _shapes(own)
        if all_fit:
            return False
        weights = self.read(folder)
        for name in replaced:
            registry.remove(name)
        self.restore(folder, weights, is_trainable=True)
        return True

    def _first_slot(self, saved: SavedPack) -> int:
        return saved.first_id - self._registry.ranges.start

    def _make_index(self, adapters: Sequence[str]) -> CheckpointIndex:
        registry = self._registry
        return CheckpointIndex(
            base=registry.base,
            architecture=type(self._model).__name__,
            task=Task.of(self._model),
            capacity=registry.ranges.capacity,
            packs=[
                SavedPack.of(number, name, loaded)
                for number, (name, loaded) in enumerate(registry.loaded.items())
            ],
            active=list(registry.active.packs),
            trainable=_trainable_keys(self._model),
            adapters=list(adapters),
            injected_adapters=[] if adapters else InjectedAdapter.all_in(self._model),
        )

    def _restore_pack(
        self,
        folder: Path,
        saved: SavedPack,
        weights: Mapping[str, Tensor],
        is_trainable: bool,
        extra_adapter: str | None,
    ) -> str:
        """Load one pack of a checkpoint, or update it if it is loaded, and return its name."""
        registry = self._registry
        pack = Pack.from_pretrained(folder / PACKS / saved.folder)
        pack.manifest.base.check(registry.view, registry.base, allow_other_weights=True)
        states = list(_full_precision_states(pack, self._first_slot(saved), weights).values())

        name = None if extra_adapter else self._name_if_loaded(pack, saved.first_id)
        if name is not None:
            parts = registry.get(name).trainable_parts
            if parts and states:  # In place, as an optimiser may hold the weights.
                for part, state in zip(parts, states, strict=True):
                    initial = {key: part.weights.get_buffer(key) for key in _INITIAL_EMBEDDING_KEYS}
                    part.weights.load_state_dict(state | initial)
                return name
            registry.remove(name)
        elif extra_adapter or saved.name in registry.loaded:
            name = f"{extra_adapter or folder.resolve().name}/{saved.name}"
        else:
            name = saved.name

        stays_trainable = is_trainable and saved.options.is_trainable
        options = saved.options.model_copy(update={"is_trainable": stays_trainable})
        registry.add(name, pack, options, saved.first_id, states)
        return name

    def _name_if_loaded(self, pack: Pack, first_id: int) -> str | None:
        for name, loaded in self._registry.loaded.items():
            if loaded.ids.start == first_id and (
                loaded.pack.terms == pack.terms or loaded.pack.erase_removed().terms == pack.terms
            ):
                return name
        return None

    def _before_load_state_dict(
        self, model: nn.Module, state: dict[str, Tensor], prefix: str, *unused: object
    ) -> None:
        """Recognise a checkpoint's weights, which `Trainer` loads by itself when it resumes."""
        self._is_loading_partial = state.pop(prefix + _IS_PARTIAL_KEY, None) is not None
        for key, buffer in model.named_buffers() if self._is_loading_partial else ():
            if key.startswith(_TRAINABLE_PACKS_KEY) and key.endswith(_INITIAL_EMBEDDING_KEYS):
                state[prefix + key] = buffer

    def _after_load_state_dict(self, model: nn.Module, result: Any) -> None:
        """Don't report the frozen weights as missing, as `Trainer` would when it resumes."""
        if self._is_loading_partial:
            trainable = set(_trainable_keys(model))
            result.missing_keys[:] = [key for key in result.missing_keys if key in trainable]


def _for_other_head(
    weights: Mapping[str, Tensor], architecture: str, model: PreTrainedModel
) -> dict[str, Tensor]:
    """Rename the weights of class `architecture` for `model`, and drop a head that it lacks."""
    prefix, keys = f"{model.base_model_prefix}.", model.state_dict().keys()
    had_head = "For" in architecture or "Head" in architecture
    renamed = {}
    for key, weight in weights.items():
        spellings = key.removeprefix(prefix), prefix + key
        name = next((name for name in spellings if name in keys), key)
        is_head = "pooler" in key or (had_head and not key.startswith(prefix))
        if name in keys or not is_head:
            renamed[name] = weight
    if len(renamed) < len(weights):
        logger.warning(
            "The trained head of %s is left out of %s.", architecture, type(model).__name__
        )
    return renamed


def _trainable_keys(model: nn.Module) -> list[str]:
    return [saved_key(key) for key, weight in model.named_parameters() if weight.requires_grad]


def _keys(pack: Pack) -> list[Key]:
    return [key for term in pack.all_terms for key in keys_of(term)]


def _shapes(pack: Pack) -> list[dict[str, torch.Size]]:
    blanks = (part.blank(pack.manifest.base) for part in pack.parts)
    return [{name: weight.shape for name, weight in blank.named_parameters()} for blank in blanks]


def _full_precision_states(
    pack: Pack, first_slot: int, weights: Mapping[str, Tensor]
) -> dict[str, dict[str, Tensor]]:
    """Return the state dict of each part of a trainable `pack`, by its prefix in `weights`.

    The result is empty if the pack wasn't trainable.
    """
    starts = (first_slot + version.ids[0] for version in pack.versions if version.table)
    prefixes = (f"{_TRAINABLE_PACKS_KEY}.{start}.weights." for start in starts)
    states = {prefix: _under(prefix, weights) for prefix in prefixes}
    return states if all(states.values()) else {}


def _under(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}


def _for_saving(
    pack: Pack, first_slot: int, weights: Mapping[str, Tensor]
) -> tuple[Pack, dict[str, Tensor]]:
    """Return `pack` as it was trained, and its entries of `weights`, with removed terms erased.

    Checkpoints get uploaded, and a term may have been removed because it is private. The trained
    values are taken from `weights`, since the model's own may be sharded.
    """
    states = _full_precision_states(pack, first_slot, weights)
    if not states:
        return pack.erase_removed(), {}
    trained = [part.weights(pack.manifest.base) for part in pack.parts]
    for module, state in zip(trained, states.values(), strict=True):
        module.load_state_dict(state)
    pack = pack.with_weights(trained).erase_removed()
    return pack, {
        prefix + name: tensor
        for part, (prefix, state) in zip(pack.parts, states.items(), strict=True)
        for name, tensor in erased_state(part, state).items()
    }


def _keep_edits(folder: Path, staged: Path, pack_folders: Container[str]) -> None:
    """Copy peft's model card and the earlier packs to `staged`, to keep the user's edits to cards.

    Packs that the earlier checkpoint lists are dropped unless they are in `pack_folders`.
    """
    if (folder / CARD).is_file():
        shutil.copy(folder / CARD, staged)
    if (folder / PACKS).is_dir():
        shutil.copytree(folder / PACKS, staged / PACKS, symlinks=True)
        with suppress(PackError):
            for saved in CheckpointIndex.read(folder).packs:
                if saved.folder not in pack_folders:
                    shutil.rmtree(staged / PACKS / saved.folder, ignore_errors=True)
