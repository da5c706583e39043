"""Having transformers' auto classes, and so `pipeline`, load the folders that sidevocab saves.

Each auto class gets one entry, for the model type "sidevocab", once something else has imported it.
That may be in the middle of importing transformers or a module of ours, so all is imported on use.
"""

import os
from functools import wraps
from types import ModuleType
from typing import Any

from sidevocab import guards
from sidevocab.imports import import_hooks

# What the auto classes pass on that is of no use here.
_PLUMBING = {"config", "adapter_kwargs", "name_or_path", "trust_remote_code", "proxies", "use_fast"}


def register_on_import() -> None:
    """Register with each kind of auto class when it is imported. This imports none of them."""
    package = "transformers.models.auto"
    import_hooks.when_imported(f"{package}.configuration_auto", _register_config)
    import_hooks.when_imported(f"{package}.tokenization_auto", _register_tokenizer)
    import_hooks.when_imported(f"{package}.modeling_auto", _register_models)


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
    def from_pretrained(cls, source: str | os.PathLike[str], config: Any, **options: Any) -> Any:
        """Return the wrapped model, or the `PeftModel` around it."""
        from sidevocab.loading import load_for_auto_model

        changes = _without_plumbing(config.changes())
        return load_for_auto_model(source, cls.auto_class, changes, **_without_plumbing(options))


def _without_plumbing(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in options.items()
        if name not in _PLUMBING and not name.startswith("_") and value is not None
    }


def _config_class() -> type:
    from sidevocab.integrations.checkpoint_config import CheckpointConfig

    return CheckpointConfig


def _register_config(module: ModuleType) -> None:
    from transformers import configuration_utils

    module.AutoConfig.register(guards.MODEL_TYPE, _config_class(), exist_ok=True)

    # The guard in config.json stops transformers before it looks at what is registered.
    choose_file = configuration_utils.get_configuration_file

    @wraps(choose_file)
    def pass_guard(files: list[str]) -> str:
        return str(choose_file([] if files == guards.CONFIGURATION_FILES else files))

    configuration_utils.get_configuration_file = pass_guard


def _register_tokenizer(module: ModuleType) -> None:
    module.AutoTokenizer.register(_config_class(), AutoPackTokenizer, exist_ok=True)


def _register_models(module: ModuleType) -> None:
    for name in module.__all__:
        if name.startswith("AutoModel"):
            auto_class = getattr(module, name)
            loader = type(name, (AutoPackModel,), {"auto_class": auto_class})
            auto_class.register(_config_class(), loader, exist_ok=True)
