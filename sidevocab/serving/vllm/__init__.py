"""The plugin that serves packs in vLLM, and its settings. Importing this doesn't import vLLM.

In the front end, `api` and `offline` take requests, and `renderer` encodes and decodes them. In a
worker, `loader` makes the model, `device` holds the packs, and `state` and `speculator` run a step.
"""

import os
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError

from sidevocab.config import Record
from sidevocab.errors import SideVocabError

NAME = "sidevocab"
"""The plugin's name in each of vLLM's registries, and its key in a request's `extra_args`."""

VARIABLE = "SIDEVOCAB_VLLM"

ENGINE_OPTIONS = {
    "config_format": NAME,
    "load_format": NAME,
    "tokenizer_mode": NAME,
    "worker_extension_cls": "sidevocab.serving.vllm.state.WorkerExtension",
}
"""The arguments of `vllm.LLM`, and the flags of `vllm serve`, that packs need."""

DRAFTING = {"method": NAME, "num_speculative_tokens": 3}
"""The `speculative_config` that uses the packs' drafters."""

SPARE_IDS = 16_384

_LoadOption = Literal["allow_other_weights", "drafting", "exact", "merge_terms", "read_only"]


class Settings(Record):
    """The JSON object in the environment variable `SIDEVOCAB_VLLM`.

    Attributes:
        packs: The folders or Hub ids of the packs that a server starts with.
        pack_dir: A folder whose packs may be loaded by name while it runs.
        load_options: How it uses every pack, as in `SideVocab.load`.
        capacity: How many side ids all the loaded packs may have together.
        max_body: If given, the embedded server's `Gate` checks every request, with this limit.
    """

    packs: tuple[str, ...] = ()
    pack_dir: Path | None = None
    load_options: dict[_LoadOption, bool] = Field(default_factory=dict)
    capacity: int = Field(default=SPARE_IDS, gt=0)
    max_body: int | None = None

    @classmethod
    def from_environment(cls) -> Self:
        """Read the variable, which may be unset."""
        try:
            return cls.model_validate_json(os.environ.get(VARIABLE, "{}"))
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, (VARIABLE, *problem["loc"])))
            raise SideVocabError(f"Invalid {where}: {problem['msg']}.") from None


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
    # Grammar engines need the plain tokenizer, so only the renderer's has the packs.
    TokenizerRegistry.register(NAME, "vllm.tokenizers.hf", "CachedHfTokenizer")
    RENDERER_REGISTRY.register(NAME, f"{__name__}.renderer", "Renderer")
