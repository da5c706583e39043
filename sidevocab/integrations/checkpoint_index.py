"""The layout of a checkpoint's folder, and its index, sidevocab.json.

The records' field names are the keys in that file, so they can't change.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Unpack

from pydantic import Field, JsonValue, model_validator
from pydantic_core import to_jsonable_python
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME

from sidevocab.config import Record
from sidevocab.errors import PackError, SideVocabError, first_line
from sidevocab.files import OutputKind
from sidevocab.model.architectures import SENTENCE_MODULES
from sidevocab.model.peft_layers import adapter_keys
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.hub import HubOptions, locate
from sidevocab.pack.selection import LoadedPack, LoadOptions
from sidevocab.pack.storage import FILES, MANIFEST, MAX_VALUES
from sidevocab.tokenization import saving

INDEX = "sidevocab.json"
PACKS = "sidevocab_packs"
WEIGHTS_NAMES = SAFE_WEIGHTS_NAME, "sidevocab.safetensors"  # Without adapters, and with.

_PROCESSOR_FILES = "*processor_config.json", "*chat_template*"
SENTENCE_FILES = (
    SENTENCE_MODULES,
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "[0-9]_[A-Z]*/*",
)
"""What a sentence encoder saves beside a checkpoint."""

_OTHER_MODEL_FILES = CONFIG_NAME, "model*.safetensors", "pytorch_model*.bin"
_PLAIN_NAME = r"[a-z][a-z0-9_-]{0,80}"  # Some file systems ignore case.
_TOKEN_ID_NAME = r"^[a-z]\w*_token_(id|index)$"

TokenIds = int | list[int] | None


class SavedPack(Record):
    """A pack in a checkpoint: its folder under `PACKS`, and how it was loaded."""

    name: str
    folder: str = Field(pattern=rf"^(\d+|{_PLAIN_NAME})$")
    first_id: int
    options: LoadOptions

    @classmethod
    def of(cls, number: int, name: str, loaded: LoadedPack) -> "SavedPack":
        """Describe a loaded pack. Its folder is `number` if its name isn't a safe file name."""
        folder = name if re.fullmatch(_PLAIN_NAME, name) else str(number)
        return cls(name=name, folder=folder, first_id=loaded.ids.start, options=loaded.options)


class Task(Record):
    """What a script may have set in the model's config and its generation config."""

    id2label: dict[int, str] = Field(default={}, max_length=1_000_000)
    problem_type: str | None = None
    pad_token_id: int | None = None
    eos_token_id: TokenIds = None
    token_ids: dict[Annotated[str, Field(pattern=_TOKEN_ID_NAME)], TokenIds] = Field(default={})
    generation: dict[str, JsonValue] = Field(default={})

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Task":
        """Read the settings from `model`."""
        generation = getattr(model, "generation_config", None)
        return cls(
            id2label=model.config.id2label or {},
            problem_type=getattr(model.config, "problem_type", None),
            pad_token_id=getattr(model.config, "pad_token_id", None),
            eos_token_id=getattr(generation, "eos_token_id", None),
            token_ids={
                name: value
                for name, value in vars(model.config).items()
                if re.match(_TOKEN_ID_NAME, name) and isinstance(value, int | list)
            },
            generation=json.loads(generation.to_json_string(ignore_metadata=True))
            if generation
            else {},
        )

    @property
    def labels(self) -> dict[str, Any]:
        """The labels as `from_pretrained` takes them, since they set the size of the head."""
        if not self.id2label:
            return {}
        label2id = {label: label_id for label_id, label in self.id2label.items()}
        return {"id2label": self.id2label, "label2id": label2id}

    def apply(self, model: PreTrainedModel, moved_ids: Mapping[int, int]) -> None:
        """Give `model` the settings that were saved, other than the labels.

        Args:
            model: The model that the checkpoint is loaded into.
            moved_ids: The current id of each saved side id. It differs if another pack has that.
        """
        own = {"problem_type": self.problem_type, "pad_token_id": self.pad_token_id}
        names = {"eos_token_id": self.eos_token_id} | self.generation
        parsed = GenerationConfig(**names)  # Some settings are objects.
        generation = {name: getattr(parsed, name, None) for name in names}
        for holder, settings in [
            (model.config, own | self.token_ids),
            (getattr(model, "generation_config", None), generation),
        ]:
            for name, value in settings.items():
                if holder is not None and value is not None:
                    is_id = re.match(_TOKEN_ID_NAME, name)
                    setattr(holder, name, _moved(value, moved_ids) if is_id else value)


def _moved(ids: Any, moved_ids: Mapping[int, int]) -> Any:
    if isinstance(ids, list):
        return [moved_ids.get(token_id, token_id) for token_id in ids]
    return moved_ids.get(ids, ids)


class InjectedAdapter(Record):
    """An adapter in a model with no `PeftModel` to save it, as `model.add_adapter` makes.

    Its weights are among the checkpoint's, and `config` is as peft would save it.
    """

    name: str
    config: dict[str, JsonValue]
    is_active: bool

    @classmethod
    def all_in(cls, model: PreTrainedModel) -> list["InjectedAdapter"]:
        """Describe the adapters in `model`."""
        if not adapter_keys(model):
            return []
        from peft.tuners.tuners_utils import BaseTunerLayer

        layers = (module for module in model.modules() if isinstance(module, BaseTunerLayer))
        active = {name for layer in layers for name in layer.active_adapters}
        return [
            cls(name=name, config=to_jsonable_python(config.to_dict()), is_active=name in active)
            for name, config in getattr(model, "peft_config", {}).items()
        ]


class CheckpointIndex(Record):
    """The contents of `INDEX`.

    Attributes:
        architecture: The name of the model's class.
        active: The names of the active packs.
        trainable: The keys of the parameters that required gradients.
        adapters: The names of peft's adapters, the active one first. peft keeps all but "default"
            in folders of their names.
    """

    base: BaseFingerprint
    architecture: str
    task: Task
    capacity: int | None = Field(gt=0)
    packs: list[SavedPack]
    active: list[str]
    trainable: list[str]
    adapters: list[str]
    injected_adapters: list[InjectedAdapter] = Field(default=[])

    @classmethod
    def read(cls, folder: Path) -> "CheckpointIndex":
        """Read the index in `folder`, or raise a `PackError`."""
        try:
            return cls.model_validate_json((folder / INDEX).read_bytes())
        except (OSError, ValueError) as error:
            raise PackError(f"{folder / INDEX} is missing or damaged. Save it again.") from error

    @property
    def weights_name(self) -> str:
        """The name of the file that has the trained weights."""
        return WEIGHTS_NAMES[bool(self.adapters)]

    def inject_adapters(self, model: PreTrainedModel) -> None:
        """Add to `model` the injected adapters that it lacks, ready for their weights."""
        present = getattr(model, "peft_config", {})
        missing = [saved for saved in self.injected_adapters if saved.name not in present]
        if not missing:
            return
        from peft import PeftConfig

        try:
            for saved in missing:
                model.add_adapter(PeftConfig.from_peft_type(**saved.config), saved.name)
        except (KeyError, TypeError, ValueError) as error:
            message = f"A saved adapter doesn't fit this model: {first_line(error)}"
            raise PackError(message) from error
        model.set_adapter([saved.name for saved in self.injected_adapters if saved.is_active])

    @model_validator(mode="after")
    def _check_limits(self) -> "CheckpointIndex":
        slots = [saved.first_id - self.base.vocabulary_size for saved in self.packs]
        if max([self.capacity or 0, *slots]) * self.base.embedding_width > 2 * MAX_VALUES:
            raise ValueError("its side ids would take too much memory")
        if any(Path(name).name != name or name == ".." for name in self.adapters):
            raise ValueError("an adapter lies outside the folder")
        return self


def locate_checkpoint(source: str | os.PathLike[str], **options: Unpack[HubOptions]) -> Path:
    """Return the folder of a pack, checkpoint or tokenizer, downloading it if need be.

    The weights of an ordinary model are never downloaded.
    """
    patterns = [*FILES, INDEX, f"{saving.FOLDER}/*", "tokenizer_config.json", *_PROCESSOR_FILES]
    folder = locate(source, patterns, **options)
    if not (folder / INDEX).exists():
        return folder
    patterns += [CheckpointIndex.read(folder).weights_name, "*adapter_*", f"{PACKS}/*"]
    return locate(source, [*patterns, *SENTENCE_FILES], **options)


def _find_conflict(folder: Path) -> str | None:
    """Name what `folder` holds that a checkpoint must not be written over, if anything."""
    if (folder / MANIFEST).exists():
        return "a pack"
    is_ours = saving.is_guard(folder / CONFIG_NAME)
    has_model = any(any(folder.glob(name)) for name in _OTHER_MODEL_FILES)
    return "a whole model" if has_model and not is_ours else None


CHECKPOINT_FOLDER = OutputKind(
    "a checkpoint",
    SideVocabError,
    find_conflict=_find_conflict,
    advice="A wrapped model saves only its packs and what was trained. Choose another folder, or "
    "call vocab.unwrap() to save the base.",
    replaces_folder=False,
)
