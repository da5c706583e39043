"""Loading vLLM's own implementation of the base, with room for side ids.

Every vLLM process imports this, so what only packs need is imported on use.
"""

from copy import copy
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_cls
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.transformers_utils.config import HFConfigParser
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from sidevocab.errors import SideVocabError
from sidevocab.serving.vllm import ENGINE_OPTIONS, NAME, Settings

_EXTRA_TOKENS = 256  # A tokenizer may have a few more tokens than its model has embeddings.


class ConfigParser(HFConfigParser):
    """Widens the vocabulary that the engine and its sampler see. No weight is resized."""

    def parse(self, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], PreTrainedConfig]:
        content, config = super().parse(*args, **kwargs)
        text = config.get_text_config()
        room = _EXTRA_TOKENS + Settings.from_environment().capacity
        text.unpadded_vocab_size = text.vocab_size + room  # The engine prefers this to the other.
        return content, config


class DraftingConfig(SpeculatorConfig):
    """The speculative method. It has no draft model, since each pack has its own drafter."""

    speculator_class = "sidevocab.serving.vllm.speculator.Speculator"
    prefer_dense_token_history = True

    @classmethod
    def default_model(cls, spec: object) -> str:
        return NAME


class ModelLoader(DefaultModelLoader):
    """Loads safetensors into a subclass of the model that vLLM would have chosen."""

    def __init__(self, load_config: LoadConfig) -> None:
        load_config = copy(load_config)
        load_config.load_format = "safetensors"
        super().__init__(load_config)

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        from vllm.v1.worker.gpu.model_states import resolve_model_state_cls

        from sidevocab.serving.vllm.state import PackState

        check_supported(vllm_config)
        base_class = get_model_cls(model_config)
        model_class = type(base_class.__name__, (_WithPacks, base_class), {})
        model = initialize_model(
            vllm_config, prefix=prefix, model_class=model_class, model_config=model_config
        )
        _, files, *_ = self._prepare_weights(
            model_config.model, None, model_config.revision, False, None
        )
        base_state = resolve_model_state_cls(vllm_config, model)
        state_class = type("PackState", (PackState, base_state), {})
        model.get_model_state_cls = lambda: partial(state_class, files)
        return model


class _WithPacks:
    """Leaves the logits to the model's state, which knows each request's pack."""

    pack_state: Any

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits: Tensor = self.pack_state.compute_prompt_logits(hidden_states)
        return logits

    def compute_base_logits(self, hidden_states: Tensor) -> Tensor:
        logits: Tensor = super().compute_logits(hidden_states)  # type: ignore[misc]
        return logits


def check_supported(config: VllmConfig) -> None:
    """Refuse an engine that lacks a part of the plugin, or has a feature that would bypass it."""
    model, parallel = config.model_config, config.parallel_config
    drafting, parts = config.speculative_config, (model, parallel, config.load_config)
    for option, value in ENGINE_OPTIONS.items():
        if all(getattr(part, option, None) != value for part in parts):
            raise SideVocabError(f"Packs need vLLM's option {option}={value}.")
    is_on_cpu = current_platform.is_cpu()
    conflicts = {
        "a pooling model": model.runner_type != "generate",
        "images or audio. Pass --language-model-only": model.supports_multimodal_inputs,
        "--enable-lora": config.lora_config,
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "--enable-trace-replay": model.enable_trace_replay,
        "--skip-tokenizer-init": model.skip_tokenizer_init,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "--enable-batch-sharded-sampling": parallel.enable_batch_sharded_sampling,
        "several API servers. Pass --api-server-count 1": parallel._api_process_count > 1,
        f"a speculative method other than {NAME}": drafting and drafting.custom_method != NAME,
        "a CPU without Triton": is_on_cpu and current_platform.uses_standalone_cpu_model_runner(),
    }
    for feature, is_used in conflicts.items():
        if is_used:
            raise SideVocabError(f"vLLM can't serve packs with {feature}.")
