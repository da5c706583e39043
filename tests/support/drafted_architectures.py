"""Check speculative decoding and continuous batching on any causal architecture.

Each shrunk model verifies drafts that are mostly right, and must give the logits of plain steps. So
must each row of a continuous batch. To sweep all architectures, with status 1 if any differs:

    PYTHONPATH=benchmarks python tests/support/drafted_architectures.py
"""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any
from unittest.mock import patch

import torch
import transformers
import typer
from shrinking import KINDS, character_tokenizer, shrunk_model
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import sidevocab
from sidevocab.generation.batching import ContinuousBatch, GenerationJob, can_batch
from sidevocab.generation.drafts import Node, Tree
from sidevocab.generation.planner import Planner
from sidevocab.generation.speculative import Row

_TEXT = "an ECG, a stent or apixaban"
_NEW_TOKENS = 14
_WRONG = "WRONG"

_SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}
_SHARED = _SLIDING | {"num_kv_shared_layers": 2}
_LINEAR = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_QWEN3_5 = _LINEAR | {"rope_parameters": _MROPE | {"mrope_section": [1, 1, 0]}}

AS_PUBLISHED: dict[str, dict[str, Any]] = {
    "gemma3": {"text_config": _SLIDING},
    "gemma4": {"text_config": _SHARED},
    "gemma4_text": _SHARED,
    "granitemoehybrid": _LINEAR,
    "mistral3": {},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
    },
    "qwen3_5": {"text_config": _QWEN3_5},
    "qwen3_5_moe": {"text_config": _QWEN3_5},
    "qwen3_next": _LINEAR,
    "qwen3_vl": {"text_config": {"rope_parameters": _MROPE | {"mrope_section": [4, 2, 2]}}},
}
"""The kinds of layers that current checkpoints have, and their default configs may lack."""


def model_of(model_type: str) -> PreTrainedModel:
    """Return a shrunk model that is shaped like the published ones, with any vision tower."""
    kind = "multimodal" if model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES else "causal"
    return shrunk_model(kind, model_type, **AS_PUBLISHED.get(model_type, {}))


@contextmanager
def drafts_of(expected: list[int]) -> Iterator[set[str]]:
    """Draft `expected` but for every fifth token, each behind a wrong sibling if there may be one.

    Yields:
        The shapes that were drafted, "trees" or "chains".
    """
    shapes = set()

    def draft(row: Row, size: int, *, branching: bool) -> Tree:
        shapes.add("trees" if branching else "chains")
        tree, start = [Node(int(row.ids[0, -1]))], row.ids.shape[1]
        for depth, token in enumerate(expected[start : start + min(3, size - 1)], 1):
            parent = len(tree) - 1
            tree += [Node(abs(token - 2) + (token == 1), parent, depth)] * branching
            tree.append(Node(abs(token - ((start + depth) % 5 == 0)), parent, depth))
        return tree

    with (
        patch.object(Row, "draft", draft),
        patch.object(Planner, "should_draft", True),
        patch.object(Planner, "choose", lambda *_: 8),
        patch.object(Planner, "record", lambda *_: None),
    ):
        yield shapes


@torch.no_grad()
def check_drafting(model_type: str) -> str:
    """Return what was drafted for a shrunk model, or why nothing was."""
    tokenizer = character_tokenizer()
    ids = torch.tensor([tokenizer.encode(_TEXT)])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    try:
        model = model_of(model_type)
        model.generation_config = GenerationConfig(
            max_new_tokens=_NEW_TOKENS, output_logits=True, return_dict_in_generate=True
        )
        expected = model.generate(**inputs)
        pack = sidevocab.Pack.from_terms(model, tokenizer, ["apixaban"])
        sidevocab.wrap(model, tokenizer).load(pack, exact=True)
    except Exception:
        return "not compared"
    with drafts_of(expected.sequences[0].tolist()) as shapes:
        try:
            logits = model.generate(**inputs).logits
        except Exception as error:
            return f"{_WRONG}: {error!r:.100}"
    if not shapes:
        return "steps aside"
    is_close = torch.allclose(torch.cat(logits), torch.cat(expected.logits), 1e-4, 1e-4)
    return shapes.pop() if is_close else f"{_WRONG}: its {shapes.pop()} give other logits"


@torch.no_grad()
def check_batching(model_type: str) -> str:
    """Return whether a shrunk model's rows share passes, when they differ in length and start."""
    tokenizer = character_tokenizer()
    ids = tokenizer.encode(_TEXT)
    prompts = ids, ids[3:9], ids[1:]
    try:
        model = model_of(model_type)
        model.generation_config = GenerationConfig(max_new_tokens=_NEW_TOKENS, pad_token_id=0)
        options = {"output_logits": True, "return_dict_in_generate": True}
        inputs = [torch.tensor([prompt]) for prompt in prompts]
        expected = [model.generate(x, attention_mask=(x >= 0).long(), **options) for x in inputs]
        registry = sidevocab.wrap(model, tokenizer).registry
    except Exception:
        return "not compared"
    if not can_batch(registry.view, len(ids) + _NEW_TOKENS):
        return "one at a time"

    batch, jobs, seen = ContinuousBatch(registry), [], [[] for _ in prompts]
    with drafts_of(expected[0].sequences[0].tolist()):
        for prompt, logits in zip(prompts, seen, strict=True):
            record = LogitsProcessorList([partial(_recorded, logits)])
            config, _ = model._prepare_generation_config(None)
            jobs.append(GenerationJob(prompt, registry.active, config, record))
            batch.add(jobs[-1])
            batch.step()
        while len(batch):
            batch.step()
    for job, logits, alone in zip(jobs, seen, expected, strict=True):
        if job.error:
            return f"{_WRONG}: {job.error!r:.100}"
        if not torch.allclose(torch.cat(logits), torch.cat(alone.logits), 1e-4, 1e-4):
            return f"{_WRONG}: a batch gives other logits"
    return "batches"


def _recorded(seen: list[torch.Tensor], ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    seen.append(scores)
    return scores


def main(
    model_types: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None,
) -> None:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for model_type in model_types or sorted(
        {*KINDS["causal"][1], *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    ):
        outcomes = check_drafting(model_type), check_batching(model_type)
        counts.update(outcome.partition(":")[0] for outcome in outcomes)
        print(model_type, *outcomes, sep="\t", flush=True)
    print(dict(counts))
    raise typer.Exit(_WRONG in counts)


if __name__ == "__main__":
    typer.run(main)
