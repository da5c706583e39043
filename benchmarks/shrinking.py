"""Shrink any architecture of transformers until it can be made on the spot, with random weights."""

from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    PreTrainedModel,
    TokenizersBackend,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

KINDS = {
    "causal": (AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (AutoModelForMaskedLM, MODEL_FOR_MASKED_LM_MAPPING_NAMES),
}
VOCABULARY = 107  # A prime, so that no other size is mistaken for it.

_LAYERS = 4
_MAX_PARAMETERS = 30e6
_SIZE_NAMES = {
    64: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_dim embedding_size
        word_embed_proj_dim d_embed lru_width attention_hidden_size out_hidden_size""",
    48: """intermediate_size ffn_dim d_ff dff n_inner d_inner hidden_dim encoder_ffn_dim dim_ff
        decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size
        shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size feed_forward_size
        dense_intermediate_size moe_shared_expert_intermediate_size""",
    _LAYERS: """num_attention_heads num_key_value_heads n_head n_heads num_heads
        encoder_attention_heads decoder_attention_heads num_encoder_attention_heads
        num_decoder_attention_heads kv_n_heads num_experts num_local_experts n_routed_experts
        moe_num_experts zero_expert_num linear_num_key_heads linear_num_value_heads index_n_heads
        num_kv_heads num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers
        depth num_encoder_layers num_decoder_layers num_blocks""",
    16: """head_dim d_head d_kv dim_head v_head_dim kv_channels attention_head_size global_head_dim
        kv_lora_rank q_lora_rank o_lora_rank linear_key_head_dim linear_value_head_dim
        index_head_dim hidden_size_per_layer_input state_size mamba_d_state ssm_state_size
        chunk_size mamba_chunk_size qk_rope_head_dim qk_nope_head_dim mamba_d_head""",
    8: "rotary_dim mamba_n_heads",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts",
    1: """n_group num_group num_expert_group n_shared_experts index_kv_heads index_num_heads
        topk_group n_groups first_k_dense_replace""",
    VOCABULARY: """vocab_size decoder_vocab_size vocab_size_per_layer_input entity_vocab_size
        unpadded_vocab_size""",
}
_SIZES = {name: size for size, names in _SIZE_NAMES.items() for name in names.split()}
_NEVER_UNSET = """head_dim num_key_value_heads num_experts_per_tok vocab_size n_routed_experts
    n_shared_experts""".split()
_SPECIAL_IDS = {
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 2,
}

# What a config needs beyond that, for its sizes to agree with each other.
_CHANGES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": 4, "decoder_layers": 4, "num_hidden_layers": 4},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "esm": {"mask_token_id": 3},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 48},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "perceiver": {"d_latents": 64, "num_latents": 8, "num_self_attends_per_block": 1},
    "reformer": {"axial_pos_embds_dim": (32, 32), "attn_layers": ["local", "lsh"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128},
    "zamba2": {"attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}


class TooLargeError(ValueError):
    """An architecture has sizes that shrinking doesn't know of."""


def character_tokenizer() -> TokenizersBackend:
    """Return a tokenizer with one token for each printable ASCII character."""
    tokens = ["<pad>", "<s>", "</s>", "<mask>", *map(chr, range(32, 127))]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    names = dict(zip(("pad_token", "bos_token", "eos_token", "mask_token"), tokens, strict=False))
    return TokenizersBackend(tokenizer_object=backend, **names)


def shrunk_model(kind: str, model_type: str, **changes: Any) -> PreTrainedModel:
    """Make a small model. Every weight is random, so no neutral bias or norm hides a fault."""
    auto = AutoModelForImageTextToText if kind == "multimodal" else KINDS[kind][0]
    config_class = CONFIG_MAPPING[model_type]
    settings = _shrunk(defaults := config_class().to_dict())
    if kind == "causal" and "is_decoder" in defaults:
        settings["is_decoder"] = True
    config = config_class(**_merged(settings, _merged(_CHANGES.get(model_type, {}), changes)))
    with torch.device("meta"):
        if (size := auto.from_config(config).num_parameters()) > _MAX_PARAMETERS:
            raise TooLargeError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    biases = (buffer for name, buffer in model.named_buffers() if name.endswith("logits_bias"))
    for tensor in (*model.parameters(), *biases):
        if tensor.is_floating_point():
            tensor.data += 0.05 * torch.randn_like(tensor)
    return model


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that must change. A config works the others out from them."""
    depth = settings.get("num_hidden_layers")
    shrunk = {}
    for name, value in settings.items():
        if name in _SPECIAL_IDS:
            shrunk[name] = _SPECIAL_IDS[name]
        elif isinstance(value, dict) and name.endswith("config"):
            shrunk[name] = _shrunk(value) | {k: v for k, v in value.items() if k == "model_type"}
        elif name in _SIZES and ((type(value) is int and value > 0) or name in _NEVER_UNSET):
            shrunk[name] = _SIZES[name]
        elif isinstance(value, list) and len(value) == depth:
            kinds = [entry for at, entry in enumerate(value) if entry not in value[:at]]
            shrunk[name] = (kinds * _LAYERS)[:_LAYERS]
    return shrunk


def _merged(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return settings | {
        name: _merged(settings[name], value)
        if isinstance(value, dict) and isinstance(settings.get(name), dict)
        else value
        for name, value in changes.items()
    }
