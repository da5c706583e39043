"""Having `model.generate` run the logits processors of the packs in use, and draft with them."""

from functools import partial
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel
from transformers.generation import GenerationMixin, GenerationMode

from sidevocab.generation.drafting.generation import DraftedDecoding
from sidevocab.generation.drafting.kernels import drop_packed_weights
from sidevocab.generation.drafting.patching import remove_patches
from sidevocab.model.patches import MethodOverrides
from sidevocab.model.router import while_decoding
from sidevocab.pack.registry import PackRegistry

_DRAFTED_MODES = GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE


class GenerationIntegration:
    """Overrides `generate`, and two private methods that it calls."""

    def __init__(self, registry: PackRegistry) -> None:
        self._registry = registry
        self._model = registry.view.model
        self._drafting = DraftedDecoding(registry)
        self._overrides = MethodOverrides()
        self._has_own_loop = False

    def attach(self) -> None:
        """Override the methods, if the model can generate."""
        model, overrides = self._model, self._overrides
        if hasattr(model, "_get_logits_processor"):
            overrides.set(model, "_get_logits_processor", self._get_logits_processor)
        self._has_own_loop = self._registry.view.is_causal and not _has_the_usual_loop(model)
        if self._registry.view.is_causal and not self._has_own_loop:
            overrides.set(model, "generate", self._generate)
            overrides.set(model, "_extract_generation_mode_kwargs", self._extract_mode_kwargs)

    def detach(self) -> None:
        """Give the model its own methods back."""
        self._overrides.restore()
        remove_patches()
        drop_packed_weights(self._model)

    def _get_logits_processor(
        self, generation_config: GenerationConfig, **kwargs: Any
    ) -> LogitsProcessorList:
        """Put ours first, so that the user's penalties and temperature have the last word."""
        if self._has_own_loop and self._drafts():
            self._drafting.step_aside("the model has a generate method of its own")
        theirs = type(self._model)._get_logits_processor(self._model, generation_config, **kwargs)
        return LogitsProcessorList([*self._registry.logits_processors(generation_config), *theirs])

    def _generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Call the model's own `generate`, with the drafting loop for greedy search or sampling."""
        if self._drafts():
            if reason := self._obstacle(generation_config, args, kwargs):
                self._drafting.step_aside(reason)
            else:
                kwargs["custom_generate"] = self._drafting
        generate = partial(type(self._model).generate, self._model, inputs, generation_config)
        output = while_decoding(lambda: generate(*args, **kwargs))
        if isinstance(sequences := getattr(output, "sequences", output), Tensor):
            router = self._registry.router
            router.check_known(router.with_aliases(sequences))
        return output

    def _drafts(self) -> bool:
        return any(row.drafts for row in self._registry.rows)

    def _obstacle(
        self, config: GenerationConfig | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str | None:
        if args:
            return "generate has positional arguments after the generation config"
        if kwargs.get("custom_generate"):
            return "the call has custom_generate"
        config, _ = self._model._prepare_generation_config(config, **kwargs)
        mode = config.get_generation_mode(kwargs.get("assistant_model"))
        return None if mode in _DRAFTED_MODES else f"the call uses {mode.value.replace('_', ' ')}"

    def _extract_mode_kwargs(self, custom_generate: object, *args: Any) -> dict[str, Any]:
        """Keep the streamer and the tokenizer for our loop. Any other custom one loses them."""
        custom_generate = None if custom_generate is self._drafting else custom_generate
        extract = type(self._model)._extract_generation_mode_kwargs
        mode_kwargs: dict[str, Any] = extract(self._model, custom_generate, *args)
        return mode_kwargs


def _has_the_usual_loop(model: PreTrainedModel) -> bool:
    """Return False for a model that generates in its own way, or that somebody has patched."""
    return not model.config.is_encoder_decoder and all(
        getattr(getattr(model, name, None), "__func__", None) is getattr(GenerationMixin, name)
        for name in ("generate", "_sample")
    )
