"""Having `model.generate` run the logits processors of the packs in use."""

from typing import Any

from transformers import GenerationConfig, LogitsProcessorList

from sidevocab.host.patches import MethodOverrides
from sidevocab.runtime.registry import PackRegistry


class GenerationIntegration:
    """Overrides the private method in which `generate` collects its logits processors."""

    def __init__(self, registry: PackRegistry) -> None:
        self._registry = registry
        self._model = registry.view.model
        self._overrides = MethodOverrides()

    def attach(self) -> None:
        """Override the method, if the model can generate."""
        if hasattr(self._model, "_get_logits_processor"):
            self._overrides.set(self._model, "_get_logits_processor", self._get_logits_processor)

    def detach(self) -> None:
        """Give the model its own method back."""
        self._overrides.restore()

    def _get_logits_processor(
        self, generation_config: GenerationConfig, **kwargs: Any
    ) -> LogitsProcessorList:
        """Put ours first, so that the user's penalties and temperature have the last word."""
        theirs = type(self._model)._get_logits_processor(self._model, generation_config, **kwargs)
        return LogitsProcessorList([*self._registry.logits_processors(generation_config), *theirs])
