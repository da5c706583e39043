"""Plain torch for the CPU kernels that vLLM's wheel on PyPI, which is built for CUDA, lacks.

With these, and with Triton's interpreter, it runs its GPU model runner and samplers on a CPU.
This folder is a vLLM plugin once it is on the path.
"""

import torch
from einops import rearrange


def write_cache(keys, values, key_cache, value_cache, slots, *unused):
    """A cache is (blocks, heads, block size, head size). Padding has a negative slot."""
    is_real, block_size = slots >= 0, key_cache.shape[2]
    blocks, places = slots[is_real] // block_size, slots[is_real] % block_size
    for cache, new in (key_cache, keys), (value_cache, values):
        cache[blocks, :, places] = new[: len(slots)][is_real]


def attend(
    queries, key_cache, value_cache, output, starts, lengths, scale, is_causal, alibi, window,
    block_table, cap, *unused,
):  # fmt: skip
    assert is_causal and alibi is None
    group = queries.shape[1] // key_cache.shape[1]
    for row, length in enumerate(lengths.tolist()):
        own = slice(*starts[row : row + 2].tolist())
        keys, values = (
            rearrange(cache[block_table[row].long()], "b h t d -> h (b t) d")[:, :length]
            .repeat_interleave(group, 0)
            .nan_to_num()  # Blocks that have left a sliding window may hold anything.
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,hkd->hqk", queries[own], keys) * scale
        scores = cap * (scores / cap).tanh() if cap else scores
        ages = torch.arange(length - scores.shape[1], length)[:, None] - torch.arange(length)
        is_seen = (ages >= 0) & (ages < (window if window > 0 else length))
        weights = scores.masked_fill(~is_seen, -torch.inf).softmax(2)
        output[own] = torch.einsum("hqk,hkd->qhd", weights, values)


def keep_the_likeliest(logits, top_k, top_p):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits, top_k, top_p))


def register():
    from vllm import ModelRegistry
    from vllm.model_executor.models.gemma2 import Gemma2ForCausalLM
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
    from vllm.model_executor.models.transformers import TransformersForCausalLM

    kernels = {
        "cpu_attn_reshape_and_cache": write_cache,
        "cpu_attention_with_kv_cache": attend,
        "cpu_topk_topp_exact": keep_the_likeliest,
        "get_scheduler_metadata": lambda *unused: None,
        "init_cpu_memory_env": lambda *unused: None,
    }
    for name, kernel in kernels.items():
        setattr(torch.ops._C, name, kernel)
    # Given as a class, an architecture isn't inspected in a new process, which takes 10 seconds.
    for model in Gemma2ForCausalLM, LlamaForCausalLM, Qwen3ForCausalLM, TransformersForCausalLM:
        ModelRegistry.register_model(model.__name__, model)
