"""Making `model.generate` and `model.generate_batch` use the active packs and their drafters."""

import copy
import time
from functools import partial
from typing import Any

from torch import Tensor
from transformers import (
    ContinuousBatchingConfig,
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
)
from transformers.generation import GenerationMixin, GenerationMode
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from sidevocab.errors import SideVocabError
from sidevocab.generation.batching import GenerationJob, worker_for
from sidevocab.generation.logits_processors import build_processors
from sidevocab.generation.patching import remove_patches
from sidevocab.generation.runner import drop_prepacked_weights
from sidevocab.generation.speculative import SpeculativeDecoding
from sidevocab.model.patches import Attachment
from sidevocab.model.router import while_decoding
from sidevocab.pack.registry import PackRegistry
from sidevocab.pack.selection import Selection
from sidevocab.progress import track

_DRAFTED_MODES = GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE

_BATCH_SIZE = 32
_NO_LIMIT = 2**31
# transformers' `generate_batch` ignores stopping criteria, and by default these penalties too.
_WITHOUT_CRITERIA = {"stop_strings": None, "max_time": None}
_WITHOUT_HISTORY = {
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "min_length": 0,
    "min_new_tokens": 0,
}


class GenerationIntegration(Attachment):
    """Overrides `generate`, and two private methods that it calls."""

    def __init__(self, registry: PackRegistry) -> None:
        super().__init__()
        self._registry = registry
        self._model = registry.view.model
        self._drafting = SpeculativeDecoding(registry)
        self._has_own_loop = False

    def attach(self) -> None:
        """Override the methods, if the model can generate."""
        model, overrides = self._model, self._overrides
        if hasattr(model, "_get_logits_processor"):
            overrides.set(model, "_get_logits_processor", self._get_logits_processor)
        self._has_own_loop = self._registry.view.is_causal and not _has_default_generate(model)
        if self._registry.view.is_causal and not self._has_own_loop:
            overrides.set(model, "generate", self._generate)
            overrides.set(model, "_extract_generation_mode_kwargs", self._extract_mode_kwargs)

    def detach(self) -> None:
        """Give the model its own methods back."""
        super().detach()
        remove_patches()
        drop_prepacked_weights(self._model)

    def _get_logits_processor(
        self, generation_config: GenerationConfig, **kwargs: Any
    ) -> LogitsProcessorList:
        """Put the packs' processors first, so that the user's penalties and temperature follow."""
        if self._has_own_loop and self._has_drafter():
            self._drafting.warn_once("the model has a generate method of its own")
        theirs = type(self._model)._get_logits_processor(self._model, generation_config, **kwargs)
        return LogitsProcessorList([*build_processors(self._registry, generation_config), *theirs])

    def _generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Call the model's own `generate`, with speculative decoding where it applies."""
        if self._has_drafter():
            if reason := self._reason_not_to_draft(generation_config, args, kwargs):
                self._drafting.warn_once(reason)
            else:
                kwargs["custom_generate"] = self._drafting
        generate = partial(type(self._model).generate, self._model, inputs, generation_config)
        output = while_decoding(lambda: generate(*args, **kwargs))
        if isinstance(sequences := getattr(output, "sequences", output), Tensor):
            router = self._registry.router
            router.check_known(router.with_aliases(sequences))
        return output

    def _has_drafter(self) -> bool:
        return any(row.drafts for row in self._registry.rows)

    def _reason_not_to_draft(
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
        """Keep the streamer and the tokenizer, which transformers drops for a `custom_generate`."""
        custom_generate = None if custom_generate is self._drafting else custom_generate
        extract = type(self._model)._extract_generation_mode_kwargs
        return extract(self._model, custom_generate, *args)


class BatchingIntegration(Attachment):
    """Runs `generate_batch` with sidevocab's continuous batching, while any pack is loaded."""

    def __init__(self, registry: PackRegistry) -> None:
        super().__init__()
        self._registry = registry
        self._model = registry.view.model

    def attach(self) -> None:
        """Override the method, if the model has it."""
        if self._registry.view.is_causal and hasattr(self._model, "generate_batch"):
            self._overrides.set(self._model, "generate_batch", self._generate_batch)

    def _generate_batch(
        self,
        inputs: list[list[int]],
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        record_timestamps: bool = False,
        progress_bar: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, GenerationOutput]:
        stacks = [tuple(row.packs) for row in self._registry.rows]
        if not inputs or not self._registry.loaded:
            options = generation_config, continuous_batching_config, record_timestamps, progress_bar
            return type(self._model).generate_batch(self._model, inputs, *options, *args, **kwargs)
        if len(stacks) not in (1, len(inputs)):
            raise SideVocabError("Give generate_batch one input for each text of the open request.")

        config = self._settings(generation_config, continuous_batching_config)
        if kwargs.get("max_new_tokens") is not None:
            config.max_new_tokens = kwargs["max_new_tokens"]
        context = self._registry.view.context_length or _NO_LIMIT
        if getattr(continuous_batching_config, "return_logprobs", False):
            raise SideVocabError("With a pack, generate_batch returns only ids. Use generate.")
        copies, config.num_return_sequences = config.num_return_sequences or 1, 1
        batch_size = getattr(continuous_batching_config, "max_requests_per_batch", None)
        with self._registry.request(stacks * (len(inputs) // len(stacks))) as selections:
            jobs = [
                _ReportedJob(
                    f"req_{index}{suffix}", list(map(int, ids)), selection, config, context
                )
                for index, (ids, selection) in enumerate(zip(inputs, selections, strict=True))
                for suffix in [*(f"__child#{child}" for child in range(copies - 1)), ""]
            ]
            self._run(jobs, batch_size or _BATCH_SIZE, show=progress_bar)
        return {job.name: job.output(record_timestamps) for job in jobs}

    def _settings(
        self, given: GenerationConfig | None, batching: ContinuousBatchingConfig | None
    ) -> GenerationConfig:
        """Read the settings as transformers does here, where a config replaces the model's."""
        config = copy.deepcopy(given or self._model.generation_config)
        defaults = config._get_default_generation_params() | {"top_k": 0}
        config.update(**defaults, defaults_only=True)
        config.update(**_WITHOUT_CRITERIA)
        if getattr(batching, "drop_unsupported_processors", True):
            config.update(**_WITHOUT_HISTORY)
        if config.eos_token_id == -1:  # transformers writes this into a config that has none.
            config.eos_token_id = None
        return config

    def _run(self, jobs: list["_ReportedJob"], batch_size: int, *, show: bool) -> None:
        longest = max(len(job.prompt) + job.config.max_new_tokens for job in jobs)
        worker, waiting = worker_for(self._registry, longest), jobs[::-1]
        with track("Generating", len(jobs), show=show) as advance:
            while waiting or len(worker):
                while waiting and len(worker) < batch_size:
                    worker.add(waiting.pop())
                running = len(worker)
                worker.step()
                advance(running - len(worker))


class _ReportedJob(GenerationJob):
    """A job that records what transformers' `GenerationOutput` needs."""

    def __init__(
        self,
        name: str,
        prompt: list[int],
        selection: Selection,
        config: GenerationConfig,
        context: int,
    ) -> None:
        if not prompt:
            raise SideVocabError("Each input of generate_batch needs at least one id.")
        super().__init__(prompt, selection, copy.copy(config))
        if config.max_new_tokens is None:
            self.config.max_new_tokens = max(1, context - len(prompt))
        self.name, self._times = name, [time.perf_counter()]

    def append(self, token: int) -> None:
        super().append(token)
        self._times.append(time.perf_counter())

    def output(self, with_timestamps: bool) -> GenerationOutput:
        return GenerationOutput(
            request_id=self.name,
            prompt_ids=self.prompt,
            generated_tokens=self.tokens,
            error=self.error and str(self.error),
            status=RequestStatus.FAILED if self.error else RequestStatus.FINISHED,
            created_time=self._times[0],
            lifespan=(self._times[0], self._times[-1]),
            timestamps=self._times[1:] if with_timestamps else None,
        )


def _has_default_generate(model: PreTrainedModel) -> bool:
    """Return False for a model that generates in its own way, or that somebody has patched."""
    return not model.config.is_encoder_decoder and all(
        getattr(getattr(model, name, None), "__func__", None) is getattr(GenerationMixin, name)
        for name in ("generate", "_sample")
    )
