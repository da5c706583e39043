"""The plugin that serves packs in vLLM. Importing this package doesn't import vLLM."""

from sidevocab.serving.vllm.settings import DRAFTING, ENGINE_OPTIONS, NAME

__all__ = ["DRAFTING", "ENGINE_OPTIONS", "register"]


def register() -> None:
    """Add the plugin to vLLM's registries. None of it is used unless an option names it."""
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers.registry import TokenizerRegistry
    from vllm.transformers_utils.config import register_config_parser
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    from sidevocab.serving.vllm.loader import ConfigParser, DraftingConfig, ModelLoader

    register_config_parser(NAME)(ConfigParser)
    register_model_loader(NAME)(ModelLoader)
    register_speculative_method(NAME, DraftingConfig)
    # Grammar engines need the plain tokenizer, so only the renderer has one that knows packs.
    TokenizerRegistry.register(NAME, "vllm.tokenizers.hf", "CachedHfTokenizer")
    RENDERER_REGISTRY.register(NAME, f"{__name__}.renderer", "Renderer")
