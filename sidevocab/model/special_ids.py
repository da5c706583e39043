"""The special token ids in a model's configs, which a script may have pointed at a pack."""

import warnings

from transformers import PreTrainedModel

_CONFIGS = "config", "generation_config"


class SpecialIds:
    """Notes settings such as `eos_token_id` as the base has them, to go back to after an unload."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._originals = self._settings()

    def release(self, ids: range) -> None:
        """Take freed `ids` out of the configs, where they would come to mean other terms."""
        changed = []
        for (config, name), value in self._settings().items():
            kept = _without(value, ids)
            original = self._originals.get((config, name))
            if value not in (kept, original):
                setattr(getattr(self._model, config), name, kept or original)
                changed.append(f"{config}.{name}")
        if changed:
            warnings.warn(
                f"The unloaded pack's ids were taken out of the model's {' and '.join(changed)}. "
                "If you load it again, set that again.",
                stacklevel=3,
            )

    def _settings(self) -> dict[tuple[str, str], object]:
        return {
            (config, name): list(value) if isinstance(value, list | tuple) else value
            for config in _CONFIGS
            if getattr(self._model, config, None) is not None
            for name, value in vars(getattr(self._model, config)).items()
            if name.endswith("_token_id")
        }


def _without(value: object, ids: range) -> object:
    if isinstance(value, list):
        return [token_id for token_id in value if token_id not in ids]
    return None if isinstance(value, int) and int(value) in ids else value
