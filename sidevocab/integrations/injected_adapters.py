"""Adapters that are inside a model with no `PeftModel` to save them, as `add_adapter` makes."""

from typing import Any

from pydantic import JsonValue
from pydantic_core import to_jsonable_python
from transformers import PreTrainedModel

from sidevocab.config import Record
from sidevocab.errors import PackError, first_line
from sidevocab.model.peft_layers import adapter_keys


class InjectedAdapter(Record):
    """An adapter whose weights are among a checkpoint's. `config` is as peft would save it."""

    name: str
    config: dict[str, JsonValue]
    is_active: bool


def injected_adapters(model: PreTrainedModel) -> list[InjectedAdapter]:
    """Describe the adapters in `model`."""
    if not adapter_keys(model):
        return []
    from peft.tuners.tuners_utils import BaseTunerLayer  # Imported by now.

    layers = (module for module in model.modules() if isinstance(module, BaseTunerLayer))
    active = {name for layer in layers for name in layer.active_adapters}
    configs: dict[str, Any] = getattr(model, "peft_config", {})
    return [
        InjectedAdapter(
            name=name, config=to_jsonable_python(config.to_dict()), is_active=name in active
        )
        for name, config in configs.items()
    ]


def inject(model: PreTrainedModel, adapters: list[InjectedAdapter]) -> None:
    """Give `model` those of `adapters` that it lacks, ready for their weights."""
    missing = [saved for saved in adapters if saved.name not in getattr(model, "peft_config", {})]
    if not missing:
        return
    from peft import PeftConfig  # Slow to import, and needed only here.

    try:
        for saved in missing:
            model.add_adapter(PeftConfig.from_peft_type(**saved.config), saved.name)
    except (KeyError, TypeError, ValueError) as error:
        raise PackError(f"A saved adapter doesn't fit this model: {first_line(error)}") from error
    model.set_adapter([saved.name for saved in adapters if saved.is_active])
