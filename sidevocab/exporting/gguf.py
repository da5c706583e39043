"""Writing a checkpoint as a GGUF file for llama.cpp, where that is known to give the same model."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from einops import rearrange
from tokenizers import pre_tokenizers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers import PreTrainedTokenizerBase as Tokenizer

from sidevocab.errors import ExportError
from sidevocab.model.view import ModelView

if TYPE_CHECKING:
    from gguf import GGUFWriter

GGUF_FILE = "model.gguf"

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has its pre-tokenizers built in, under these names.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}"),): "qwen2",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"),): "llama-bpe",
}


def check_convertible(view: ModelView) -> None:
    """Raise `ExportError` unless `write_gguf` supports this base in every respect."""
    if not find_spec("gguf"):
        raise ExportError("Writing GGUF needs another library. Run: pip install gguf")
    config, tokenizer = view.model.config, view.tokenizer
    rope = getattr(config, "rope_parameters", None) or {}
    is_known = {
        f"the architecture {config.model_type}": config.model_type in _ARCHITECTURES,
        "a model that doesn't generate text": view.is_causal and not view.sentence_module,
        "a sliding window": not getattr(config, "sliding_window", None),
        "this activation": getattr(config, "hidden_act", None) == "silu",
        "this scaling of RoPE": rope.get("rope_type") == "default"
        or (rope.get("rope_type"), config.model_type) == ("llama3", "llama"),
        "this tokenizer": _pre_tokenizer_name(tokenizer) is not None,
    }
    for what, known in is_known.items():
        if not known:
            raise ExportError(
                f"GGUF can't be written for {what}. It is for Llama, Mistral, Qwen2 and Qwen3 "
                "with byte-level BPE. Leave out --gguf."
            )


def write_gguf(checkpoint: str | Path, out: Path, base: Tokenizer) -> None:
    """Write a checkpoint with its matrices in F16. It must have passed `check_convertible`.

    Args:
        checkpoint: An export's folder, or any other model's.
        out: The file to write.
        base: The tokenizer of its base, which says how llama.cpp is to split text.
    """
    import gguf  # An optional dependency.

    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    config, architecture = model.config, _ARCHITECTURES[model.config.model_type]
    head_width = model.model.layers[0].self_attn.head_dim
    writer = gguf.GGUFWriter(out, architecture, use_temp_file=True)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_width)
    writer.add_value_length(head_width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(theta := config.rope_parameters["rope_theta"])
    writer.add_tokenizer_pre(str(_pre_tokenizer_name(base)))
    _add_vocabulary(writer, AutoTokenizer.from_pretrained(checkpoint), config.vocab_size)

    if config.rope_parameters["rope_type"] != "default":
        unscaled = theta ** -(torch.arange(0, head_width, 2) / head_width)
        writer.add_tensor("rope_freqs.weight", (unscaled / model.model.rotary_emb.inv_freq).numpy())
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers
    )
    for key, parameter in model.named_parameters():
        weight = parameter.detach().to(torch.float16 if parameter.ndim == 2 else torch.float32)
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if name is None or not weight.isfinite().all():
            raise ExportError(f"GGUF has no place in F16 for {key}. Leave out --gguf.")
        if architecture == "llama" and ("q_proj" in key or "k_proj" in key):
            weight = _interleaved(weight, head_width)
        writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _pre_tokenizer_name(tokenizer: Tokenizer) -> str | None:
    """Return llama.cpp's name for the tokenizer's pipeline, or None if it has no equivalent."""
    settings = json.loads(tokenizer.backend_tokenizer.to_str())
    whole, model = settings["pre_tokenizer"] or {"type": None}, settings["model"]
    steps: list[dict[str, Any]] = whole.get("pretokenizers", [whole])
    splits = []
    for step in steps:
        if step.get("behavior") == "Isolated" and not step["invert"]:
            splits.append(step["pattern"].get("Regex"))
        elif step.get("use_regex", True):
            splits.append(step["type"] if step.get("individual_digits", True) else None)
    name = _PRE_TOKENIZERS.get(tuple(splits))
    is_plain = (
        steps[-1]["type"] == "ByteLevel"
        and not steps[-1]["add_prefix_space"]
        and settings["normalizer"] in (None, {"type": "NFC"})
        and model.get("ignore_merges") == (name == "llama-bpe")
    )
    return name if is_plain else None


def _add_vocabulary(writer: "GGUFWriter", tokenizer: Tokenizer, size: int) -> None:
    """Write the vocabulary. A term is a token that no merge leads to, so that it only decodes."""
    from gguf import TokenType

    named = tokenizer.convert_ids_to_tokens(range(size))
    tokens = [token or f"[PAD{index}]" for index, token in enumerate(named)]
    kinds = [TokenType.NORMAL if token else TokenType.UNUSED for token in named]
    taken = set(tokens)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    for token_id, token in tokenizer.added_tokens_decoder.items():
        text = tokenizer.decode([token_id], clean_up_tokenization_spaces=False)
        ((name, _),) = as_bytes.pre_tokenize_str(text)
        if token.special or text == token.content:
            kinds[token_id] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
        elif name in taken:
            raise ExportError(f"In GGUF, {text!r} would be the name of two ids. Remove that term.")
        else:
            tokens[token_id] = name
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_add_bos_token(tokenizer.encode("")[:1] == [tokenizer.bos_token_id])
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    if tokenizer.eos_token_id is not None:
        writer.add_eos_token_id(tokenizer.eos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())


def _interleaved(weight: Tensor, head_width: int) -> Tensor:
    """Convert a query or key projection from transformers' half-split RoPE to interleaved RoPE."""
    return rearrange(weight, "(head two i) ... -> (head i two) ...", two=2, i=head_width // 2)
