"""Write a SmolLM2 checkpoint, or an export of one, for llama.cpp.

    python examples/to_gguf.py FOLDER OUT.gguf [F32|F16|Q8_0]

llama.cpp can't find terms in a text, so give it the export's token ids. It decodes them itself.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, AutoTokenizer


def write_gguf(checkpoint: str, out: Path, precision: str = "F16") -> None:
    if out.exists():
        sys.exit(f"{out} exists. Choose another file.")
    model = AutoModelForCausalLM.from_pretrained(checkpoint).float()
    tokenizer, config = AutoTokenizer.from_pretrained(checkpoint), model.config
    rope, kind = getattr(config, "rope_parameters", {}), gguf.GGMLQuantizationType[precision]
    if config.model_type != "llama" or rope["rope_type"] != "default":
        sys.exit("This example knows only the plain Llama architecture.")

    writer = gguf.GGUFWriter(out, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    add_vocabulary(writer, tokenizer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        weight, name = parameter.detach().numpy(), names.get_name(key, try_suffixes=[".weight"])
        if "q_proj" in key or "k_proj" in key:
            weight = interleaved(weight, config.head_dim)
        stored = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(weight, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer) -> None:
    """Write the vocabulary. A term is a token that no merge leads to, unless its name is taken."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds, taken = [gguf.TokenType.NORMAL] * len(tokens), set(tokens)
    as_bytes = ByteLevel(add_prefix_space=False, use_regex=False)
    for token_id, token in tokenizer.added_tokens_decoder.items():
        ((name, _),) = as_bytes.pre_tokenize_str(tokenizer.decode([token_id]))
        if token.special or name in taken:
            kinds[token_id] = gguf.TokenType["CONTROL" if token.special else "USER_DEFINED"]
        else:
            tokens[token_id] = name
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)


def interleaved(weight: np.ndarray, head_width: int) -> np.ndarray:
    """Reorder rows for llama.cpp, whose RoPE pairs neighbours where transformers' pairs halves."""
    order = np.arange(len(weight)).reshape(-1, 2, head_width // 2).transpose(0, 2, 1)
    return weight[order.flatten()]


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    write_gguf(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
