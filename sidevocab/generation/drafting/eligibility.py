"""Which calls of `generate` can be drafted for, with the same result as without."""

from typing import Any

import transformers.generation as hf
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, PreTrainedModel, cache_utils

from sidevocab.generation.drafting.user_hooks import package_of
from sidevocab.generation.drafting.verifier import can_branch
from sidevocab.pack.logits_processors import BadWordsProcessor, PerRowProcessor, TermLogitsProcessor

MAX_ROWS = 8
"""A larger batch keeps the processor busy by itself, and its rows are chosen for one by one."""

_PLAIN_INPUTS = frozenset(
    {"attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep", "tokenizer"}
)
# benchmarks/drafted_architectures.py finds these.
_ONE_TOKEN_AT_A_TIME = (
    *("cpmant", "dory", "kosmos_2_5_text_model", "openai-gpt", "prophetnet"),
    *("recurrent_gemma", "zamba", "zaya"),
)
_CROPPABLE_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.DummyLayer,  # It stores nothing, or shares another layer's keys and values.
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)

_CHECKED_PACKAGES = "torch", "transformers", "peft", "accelerate", "sidevocab"

# These keep no state between steps and ignore the other rows, so each row can go at its own pace.
# The repetition penalty alone has a setting for each row, which `generation.py` splits.
_ROW_BY_ROW = (
    *(BadWordsProcessor, PerRowProcessor, TermLogitsProcessor, hf.TemperatureLogitsWarper),
    *(hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.MinPLogitsWarper, hf.TypicalLogitsWarper),
    *(hf.RepetitionPenaltyLogitsProcessor, hf.NoRepeatNGramLogitsProcessor),
    *(hf.NoBadWordsLogitsProcessor, hf.SequenceBiasLogitsProcessor),
    *(hf.SuppressTokensLogitsProcessor, hf.SuppressTokensAtBeginLogitsProcessor),
    *(hf.MinLengthLogitsProcessor, hf.MinNewTokensLengthLogitsProcessor),
    *(hf.MaxLengthCriteria, hf.MaxTimeCriteria, hf.EosTokenCriteria, hf.StopStringCriteria),
)


def obstacle_to_drafting(
    model: PreTrainedModel,
    input_ids: Tensor,
    processors: hf.LogitsProcessorList,
    criteria: hf.StoppingCriteriaList,
    config: GenerationConfig,
    synced_gpus: bool,
    streamer: hf.BaseStreamer | None,
    model_kwargs: dict[str, Any],
) -> str | None:
    """Return why not to draft, as a clause, or None. The arguments are those of `_sample`."""
    if synced_gpus:
        return "the model is sharded over processes"
    if config.output_attentions or config.output_hidden_states:
        return "attentions or hidden states are asked for"
    reason = _obstacle_in_inputs(input_ids, model_kwargs)
    reason = reason or obstacle_in_model(model, config.max_length)
    if reason or len(input_ids) == 1:
        return reason

    if len(input_ids) > MAX_ROWS:
        return f"the batch has over {MAX_ROWS} rows"
    if not can_branch(model, model_kwargs):
        return "this model drafts for one row at a time, and the batch has more"
    if others := [step for step in (*processors, *criteria) if type(step) not in _ROW_BY_ROW]:
        return f"{type(others[0]).__name__} needs the rows of a batch in step"
    # Only with one does transformers stop each row by itself, and pad it.
    if not any(isinstance(criterion, hf.EosTokenCriteria) for criterion in criteria):
        return "the batch has no end token"
    has_own_cache = getattr(model_kwargs["cache"], "_is_user_defined", False)
    if streamer is not None or config.return_dict_in_generate or has_own_cache:
        return "a streamer, return_dict_in_generate or your own cache needs a batch's rows in step"
    return None


def _obstacle_in_inputs(input_ids: Tensor, model_kwargs: dict[str, Any]) -> str | None:
    given = {name for name, value in model_kwargs.items() if value is not None}
    if "mm_encoder_outputs" in given and not model_kwargs["mm_encoder_outputs"]:
        # A multimodal model on plain text, whose processor marks every token as text.
        marks = given & {"token_type_ids", "mm_token_type_ids"}
        given -= {"mm_encoder_outputs", *(name for name in marks if not model_kwargs[name].any())}
    if others := sorted(given - _PLAIN_INPUTS):
        return f"the call has {others[0]}, and only plain text is drafted"
    if input_ids.ndim != 2:
        return "the model reads more than one sequence of ids"
    cache: Any = model_kwargs.get("cache")
    if not model_kwargs["use_cache"] or type(cache) is not DynamicCache or cache.offloading:
        return "the call has no plain DynamicCache"
    if odd := [layer for layer in cache.layers if type(layer) not in _CROPPABLE_LAYERS]:
        return f"the cache's {type(odd[0]).__name__} can't be rolled back"
    return None


def obstacle_in_model(model: PreTrainedModel, max_length: int) -> str | None:
    """Return why a pass over several tokens may not give what a pass over each would, or None."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if any(
        kind.get("rope_type") in ("dynamic", "longrope")
        and max_length
        > kind.get("original_max_position_embeddings", config.max_position_embeddings)
        for kind in (rope, *rope.values())  # Some models have settings for each kind of layer.
        if isinstance(kind, dict)
    ):
        return "the model's RoPE would rescale at this length"
    if model.training:
        return "the model is in training mode"
    if config.model_type in _ONE_TOKEN_AT_A_TIME:
        return f"{config.model_type} models take one new token in a pass"
    # Drafted passes skip this method. Other code may rely on it, as peft's learned prompts do.
    if package_of(model.prepare_inputs_for_generation) != "transformers" or model.is_remote_code():
        return "the model prepares its inputs with code from outside transformers"
    for name, module in model.named_modules():
        if module._compiled_call_impl or hasattr(module.forward, "_torchdynamo_orig_callable"):
            return "the model is compiled"
        # Steering libraries wrap a block, and unlike a hook's, those edits can't be seen.
        is_block = module is not model and any(module.children())
        if is_block and package_of(module.forward) not in _CHECKED_PACKAGES:
            return f"{name} runs code from outside transformers"
    return None
