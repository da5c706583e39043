"""Which calls of `generate` can be drafted for, with the same result as without."""

from typing import Any

import transformers.generation as hf
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from sidevocab.drafting.verifier import can_branch
from sidevocab.runtime.logits_processors import (
    BadWordsProcessor,
    PerRowProcessor,
    TermLogitsProcessor,
)

MAX_ROWS = 8
"""A larger batch keeps the processor busy by itself, and its rows are chosen for one by one."""

_FEWEST_NEW_TOKENS = 4
_PLAIN_INPUTS = frozenset(
    {"attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep", "tokenizer"}
)
# benchmarks/drafted_architectures.py finds these.
_ONE_TOKEN_AT_A_TIME = "cpmant", "dory", "openai-gpt", "prophetnet"
_CROPPABLE_LAYERS = DynamicLayer, DynamicSlidingWindowLayer

# These keep no state and ignore the other rows, so each row of a batch can go at its own pace.
_ROW_BY_ROW = (
    *(BadWordsProcessor, PerRowProcessor, TermLogitsProcessor, hf.TemperatureLogitsWarper),
    *(hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.MinPLogitsWarper, hf.TypicalLogitsWarper),
    *(hf.RepetitionPenaltyLogitsProcessor, hf.NoRepeatNGramLogitsProcessor),
    *(hf.NoBadWordsLogitsProcessor, hf.SequenceBiasLogitsProcessor),
    *(hf.SuppressTokensLogitsProcessor, hf.SuppressTokensAtBeginLogitsProcessor),
    *(hf.MinLengthLogitsProcessor, hf.MinNewTokensLengthLogitsProcessor),
    *(hf.MaxLengthCriteria, hf.MaxTimeCriteria, hf.EosTokenCriteria, hf.StopStringCriteria),
)


def can_draft(
    model: PreTrainedModel,
    input_ids: Tensor,
    processors: hf.LogitsProcessorList,
    criteria: hf.StoppingCriteriaList,
    config: GenerationConfig,
    streamer: hf.BaseStreamer | None,
    model_kwargs: dict[str, Any],
) -> bool:
    """Return whether to draft. The arguments are those of transformers' `_sample`."""
    rows, length = input_ids.shape[0], input_ids.shape[-1]
    if config.max_length - length < _FEWEST_NEW_TOKENS or config.is_assistant:
        return False
    if config.output_attentions or config.output_hidden_states:
        return False
    if not (_has_plain_inputs(input_ids, model_kwargs) and runs_plainly(model, config.max_length)):
        return False
    return rows == 1 or (
        rows <= MAX_ROWS
        and can_branch(model, model_kwargs)
        and all(type(step) in _ROW_BY_ROW for step in (*processors, *criteria))
        # Only then does transformers stop each row by itself, and pad it.
        and any(isinstance(criterion, hf.EosTokenCriteria) for criterion in criteria)
        # These get the rows in step, or a cache without gaps.
        and streamer is None
        and not config.return_dict_in_generate
        and not getattr(model_kwargs["cache"], "_is_user_defined", False)
    )


def _has_plain_inputs(input_ids: Tensor, model_kwargs: dict[str, Any]) -> bool:
    """Return whether there is only text, and a cache that can be cropped."""
    given = {name for name, value in model_kwargs.items() if value is not None}
    cache: Any = model_kwargs.get("cache")
    positions = model_kwargs.get("position_ids")
    return (
        given <= _PLAIN_INPUTS
        and input_ids.ndim == 2
        and (positions is None or positions.ndim == 2)
        and model_kwargs["use_cache"]
        and type(cache) is DynamicCache
        and not cache.offloading
        and all(type(layer) in _CROPPABLE_LAYERS for layer in cache.layers)
    )


def runs_plainly(model: PreTrainedModel, max_length: int) -> bool:
    """Return whether a pass over several tokens gives what a pass over each would, as quickly."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    is_rescaled = any(
        kind.get("rope_type") in ("dynamic", "longrope")
        and max_length
        > kind.get("original_max_position_embeddings", config.max_position_embeddings)
        for kind in (rope, *rope.values())  # Some models have settings for each kind of layer.
        if isinstance(kind, dict)
    )
    is_compiled = any(
        module._compiled_call_impl or hasattr(module.forward, "_torchdynamo_orig_callable")
        for module in model.modules()
    )
    # Drafted passes skip this method. Other code may rely on it, as peft's learned prompts do.
    preparer = getattr(model.prepare_inputs_for_generation, "__module__", "")
    is_stock = preparer.startswith("transformers.") and not model.is_remote_code()
    is_known = is_stock and config.model_type not in _ONE_TOKEN_AT_A_TIME
    return is_known and not (is_rescaled or is_compiled or model.training)
