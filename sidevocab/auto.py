"""Having transformers' auto classes, and so `pipeline`, load the folders that sidevocab saves.

Importing this module registers them, and `import sidevocab` does so once transformers is imported.
That may be in the middle of importing any other module of ours, so those are imported on use.
"""

import os
from functools import wraps
from typing import Any

import transformers
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedConfig, configuration_utils
from transformers.models.auto import modeling_auto

from sidevocab import guards

# What the auto classes pass on that is of no use here.
_PLUMBING = {"config", "adapter_kwargs", "name_or_path", "trust_remote_code", "proxies", "use_fast"}


class CheckpointConfig(PreTrainedConfig):
    """Stands for a checkpoint until its base, which has the real config, is loaded."""

    model_type = guards.MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
        """Leave all `options` for the base's config."""
        config = cls(architectures=config_dict.get("architectures"))
        return (config, options) if options.pop("return_unused_kwargs", False) else config


class AutoPackTokenizer:
    """What `AutoTokenizer` calls. A `PackTokenizer` has no one class, as it extends its base's."""

    @staticmethod
    def from_pretrained(source: str | os.PathLike[str], **options: Any) -> Any:
        """Return the saved tokenizer."""
        from sidevocab.loading import load_for_auto_tokenizer

        return load_for_auto_tokenizer(source, **_without_plumbing(options))


class AutoPackModel:
    """What an auto class calls. A subclass for each says which head was asked for."""

    auto_class: type

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str], **options: Any) -> Any:
        """Return the wrapped model, or the `PeftModel` around it."""
        from sidevocab.loading import load_for_auto_model

        return load_for_auto_model(source, cls.auto_class, **_without_plumbing(options))


def _without_plumbing(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in options.items()
        if name not in _PLUMBING and not name.startswith("_") and value is not None
    }


def _register() -> None:
    AutoConfig.register(guards.MODEL_TYPE, CheckpointConfig, exist_ok=True)
    AutoTokenizer.register(CheckpointConfig, AutoPackTokenizer, exist_ok=True)
    for name, auto_class in vars(modeling_auto).items():
        if name.startswith(AutoModel.__name__) and hasattr(transformers, name):
            loader = type(name, (AutoPackModel,), {"auto_class": auto_class})
            auto_class.register(CheckpointConfig, loader, exist_ok=True)

    # The guard in config.json stops transformers before it looks at what is registered.
    choose_file = configuration_utils.get_configuration_file

    @wraps(choose_file)
    def pass_guard(files: list[str]) -> str:
        return str(choose_file([] if files == guards.CONFIGURATION_FILES else files))

    configuration_utils.get_configuration_file = pass_guard


_register()
