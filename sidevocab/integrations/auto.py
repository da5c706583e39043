"""Registering checkpoints and tokenizers with the auto classes, on `import sidevocab`."""

import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig
from transformers.models.auto import modeling_auto

from sidevocab.integrations.patches import skip_config_guard
from sidevocab.tokenization.saving import ADVICE, AUTO_ADVICE

if TYPE_CHECKING:
    from sidevocab.tokenization.tokenizer import PackTokenizer

# What the auto classes pass on for their own use.
_INTERNAL = {"config", "adapter_kwargs", "name_or_path", "trust_remote_code", "proxies", "use_fast"}


class CheckpointConfig(PreTrainedConfig):
    """What `AutoConfig` returns for a checkpoint: its labels, and whatever a script sets on it."""

    model_type = "sidevocab"

    @classmethod
    def file_contents(cls, architecture: str, labels: Mapping[str, object]) -> str:
        """Return the config.json of a checkpoint, which stops loaders that would miss its packs.

        `Trainer` resumes only from model.safetensors, which here lacks the base's weights, so a
        model's own class would load it and initialise the rest at random. transformers has no field
        for a message, but it quotes a file name that it can't use.
        """
        guards = {
            "configuration_files": [f"config.{AUTO_ADVICE}.json"],
            "transformers_weights": ADVICE,
        }
        return json.dumps(
            {"model_type": cls.model_type, "architectures": [architecture], **labels, **guards}
        )

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
        """Set `options` as attributes, unless the caller is to pass them on to the base."""
        kept = "architectures", "id2label", "label2id"
        config = cls(**{name: config_dict.get(name) for name in kept})
        if options.pop("return_unused_kwargs", False):
            return config, options
        config.update(options)
        return config

    def changes(self) -> dict[str, Any]:
        """Return the attributes that differ from a blank config's."""
        blank = vars(type(self)(architectures=self.architectures))
        return {name: value for name, value in vars(self).items() if value != blank.get(name)}


class AutoPackTokenizer:
    """What `AutoTokenizer` calls. Saved tokenizers name this class, so it can't be renamed."""

    @staticmethod
    def from_pretrained(source: str | os.PathLike[str], **options: Any) -> "PackTokenizer":
        """Return the saved tokenizer."""
        from sidevocab.loading import load_for_auto_tokenizer

        return load_for_auto_tokenizer(source, **_users_options(options))


class AutoPackModel:
    """What an `AutoModel…` class calls. Each has a subclass, which says which head to load."""

    auto_class: type

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike[str], config: CheckpointConfig, **options: Any
    ) -> nn.Module:
        """Return the wrapped model, or the `PeftModel` around it."""
        from sidevocab.loading import load_for_auto_model

        changes = _users_options(config.changes())
        return load_for_auto_model(source, cls.auto_class, changes, **_users_options(options))


def _users_options(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in options.items()
        if name not in _INTERNAL and not name.startswith("_") and value is not None
    }


def _register() -> None:
    AutoConfig.register(CheckpointConfig.model_type, CheckpointConfig, exist_ok=True)
    AutoTokenizer.register(CheckpointConfig, AutoPackTokenizer, exist_ok=True)
    for name in modeling_auto.__all__:
        if name.startswith("AutoModel"):
            auto_class = getattr(modeling_auto, name)
            loader = type(name, (AutoPackModel,), {"auto_class": auto_class})
            auto_class.register(CheckpointConfig, loader, exist_ok=True)
    skip_config_guard()


_register()
