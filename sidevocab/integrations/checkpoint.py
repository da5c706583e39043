"""A wrapped model on disk: its packs and what was trained, without the base."""

import json
import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any, Unpack

from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, zeros
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME

from sidevocab.errors import PackError, SideVocabError
from sidevocab.integrations.changes import Changes
from sidevocab.pack import Pack
from sidevocab.pack.fingerprint import Base
from sidevocab.pack.folder import FILES, MANIFEST
from sidevocab.pack.hub import HubOptions, locate
from sidevocab.pack.record import Record
from sidevocab.serving.loaded_pack import LoadedPack, Options
from sidevocab.serving.shelf import Shelf
from sidevocab.tokenization import saving

INDEX, PACKS, BESIDE_ADAPTER = "sidevocab.json", "sidevocab_packs", "sidevocab.safetensors"

_FOLDER_NAME = r"^[\w-][\w.-]{0,80}$"
_LEARNERS = "sidevocab.router.learners"
_PARTIAL = "sidevocab.is_partial"
_TASK_SETTINGS = "id2label", "label2id", "problem_type", "pad_token_id"
_OTHER_WEIGHTS = "model*.safetensors", "pytorch_model*.bin"
# `Trainer` resumes only from model.safetensors, from which `from_pretrained` would make a model
# with random weights. It stops at this config, and quotes it.
_GUARD = json.dumps(
    {"model_type": "sidevocab", "transformers_weights": "Use sidevocab.from_pretrained(folder)"}
)


class SavedPack(Record):
    name: str
    folder: str = Field(pattern=_FOLDER_NAME)
    first_id: int = Field(gt=0, lt=2**25)
    options: Options


class Index(Record):
    base: Base
    architecture: str
    task_settings: dict[str, Any]
    capacity: int | None = Field(gt=0, le=2**24)
    packs: list[SavedPack]
    active: list[str]
    has_adapter: bool

    @classmethod
    def read(cls, folder: Path) -> "Index":
        try:
            return cls.model_validate_json((folder / INDEX).read_bytes())
        except (OSError, ValueError) as error:
            raise PackError(f"{folder / INDEX} is missing or damaged. Save it again.") from error

    @property
    def config_changes(self) -> dict[str, Any]:
        changes = {
            key: self.task_settings[key] for key in _TASK_SETTINGS & self.task_settings.keys()
        }
        return changes | {"id2label": {int(k): v for k, v in changes.get("id2label", {}).items()}}


def locate_checkpoint(source: object, **options: Unpack[HubOptions]) -> Path:
    """A folder with the pack or the checkpoint. A plain model's weights are never fetched."""
    folder = locate(source, [*FILES, INDEX], **options)
    if not (folder / INDEX).exists():
        return folder
    weights = _weights_file(folder, Index.read(folder)).name
    return locate(source, [INDEX, weights, "adapter_*", "sidevocab_*/*"], **options)


class Checkpoints:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf, self._changes = shelf, Changes(shelf.host.model)
        self._is_loading_partial = False

    def attach(self) -> None:
        model = self._shelf.host.model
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
            self._shelf.host.model.push_to_hub()
        folder = Path(save_directory)
        config = folder / CONFIG_NAME
        is_ours = config.exists() and config.read_bytes() == _GUARD.encode()
        others = [path for name in (CONFIG_NAME, *_OTHER_WEIGHTS) for path in folder.glob(name)]
        if others and not is_ours:
            raise SideVocabError(
                f"{folder} holds a whole model, and a wrapped one saves only its packs and what "
                "was trained. Choose another folder, or call vocab.unwrap() to save the base."
            )
        if is_main_process:
            self.check_destination(folder)
            folder.mkdir(parents=True, exist_ok=True)
            config.write_text(_GUARD)
            self.save(folder, state_dict=state_dict)

    def check_destination(self, folder: Path) -> None:
        if folder.is_file() or (folder / MANIFEST).exists():
            raise SideVocabError(f"{folder} is a file or a pack. Choose another folder.")

    def save(
        self, folder: Path, adapter: Collection[str] | None = None, state_dict: Any = None
    ) -> None:
        """`adapter` names the weights that peft saves. A sharded model brings a `state_dict`."""
        shelf, model = self._shelf, self._shelf.host.model
        packs = {name: each.as_it_is_now() for name, each in shelf.loaded.items()}
        weights = {k: w for k, w in self._changes.of(model).items() if k not in (adapter or ())}
        weights |= {key: state_dict[key] for key in weights.keys() & (state_dict or {}).keys()}
        index = Index(
            base=shelf.base,
            architecture=type(model).__name__,
            task_settings={key: getattr(model.config, key, None) for key in _TASK_SETTINGS},
            capacity=shelf.ranges.capacity,
            packs=[_saved(n, *entry) for n, entry in enumerate(shelf.loaded.items())],
            active=list(shelf.active.packs),
            has_adapter=adapter is not None,
        )
        earlier = Index.read(folder).packs if (folder / INDEX).exists() else []
        for each in index.packs:
            packs[each.name].save_pretrained(folder / PACKS / each.folder, overwrite=True)
        for stale in {each.folder for each in earlier} - {each.folder for each in index.packs}:
            shutil.rmtree(folder / PACKS / stale, ignore_errors=True)
        saving.write(folder, shelf.tokenizer.without_packs(), shelf.tokenizer.backend_tokenizer)
        save_file(weights | {_PARTIAL: zeros(())}, _weights_file(folder, index), {"format": "pt"})
        (folder / INDEX).write_text(index.model_dump_json(indent=2), encoding="utf-8")

    def check_base(self, folder: Path) -> None:
        """The body must be what it was when the saved model was wrapped, as this one was then."""
        Index.read(folder).base.check_same_base(self._shelf.base)

    def restore(self, folder: Path, *, is_trainable: bool) -> None:
        """Load the folder's packs and trained weights onto this model."""
        shelf, index = self._shelf, Index.read(folder)
        try:
            weights = load_file(_weights_file(folder, index))
        except (OSError, SafetensorError) as error:
            raise PackError(f"The weights in {folder} are damaged. Save them again.") from error
        body = {key: w for key, w in weights.items() if not key.startswith("sidevocab.")}
        own = shelf.host.model.state_dict()
        if misfits := [
            key for key, w in body.items() if key not in own or own[key].shape != w.shape
        ]:
            raise SideVocabError(
                f"{folder} has trained a weight that this model lacks ({misfits[0]}). Pass a model "
                "with the same head and adapters, as in from_pretrained(folder, model=model)."
            )
        names = {}
        for saved in index.packs:
            pack = Pack.from_pretrained(folder / PACKS / saved.folder)
            names[saved.name] = self._restore_pack(saved, pack, weights, is_trainable)
        shelf.use([names[name] for name in index.active if name in names])
        shelf.host.model.load_state_dict(body, strict=False)  # After the packs read the embedding.

    def _restore_pack(
        self, saved: SavedPack, pack: Pack, weights: dict[str, Tensor], is_trainable: bool
    ) -> str:
        shelf, name = self._shelf, saved.name
        pack.manifest.base.check(shelf.host, shelf.base, allow_other_weights=True)
        first_slot = saved.first_id - shelf.ranges.start
        slots = [first_slot + version.ids[0] for version in pack.versions if version.table]
        states = [_under(f"{_LEARNERS}.{slot}.weights.", weights) for slot in slots]
        states = states if all(states) else []
        for other, loaded in shelf.loaded.items():
            if loaded.ids.start == saved.first_id and loaded.pack.all_terms == pack.all_terms:
                if loaded.learners and states:  # In place, as an optimiser may hold them.
                    for learner, state in zip(loaded.learners, states, strict=True):
                        learner.weights.load_state_dict(state)
                    return other
                shelf.remove(name := other)
        changes = {"is_trainable": is_trainable and saved.options.is_trainable}
        shelf.add(name, pack, saved.options.model_copy(update=changes), saved.first_id, states)
        return name


def _saved(number: int, name: str, loaded: LoadedPack) -> SavedPack:
    is_plain = re.fullmatch(r"[a-z][a-z0-9_-]{0,80}", name)  # Some file systems ignore case.
    folder = name if is_plain else str(number)
    return SavedPack(name=name, folder=folder, first_id=loaded.ids.start, options=loaded.options)


def _weights_file(folder: Path, index: Index) -> Path:
    return folder / (BESIDE_ADAPTER if index.has_adapter else SAFE_WEIGHTS_NAME)


def _under(prefix: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): w for key, w in weights.items() if key.startswith(prefix)}


def _notice_partial(model: Any, state: dict[str, Tensor], prefix: str, *unused: Any) -> None:
    model.sidevocab.checkpoints._is_loading_partial = state.pop(prefix + _PARTIAL, None) is not None


def _excuse_the_base(model: Any, result: Any) -> None:
    """`Trainer` would list every frozen weight as missing when it resumes."""
    if model.sidevocab.checkpoints._is_loading_partial:
        trainable = {key for key, weight in model.named_parameters() if weight.requires_grad}
        result.missing_keys[:] = [key for key in result.missing_keys if key in trainable]
