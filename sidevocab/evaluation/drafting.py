"""Whether a pack in exact use writes the base's text, and how much sooner."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sidevocab.evaluation.report import Check, Figure
from sidevocab.evaluation.scoring import evenly_spaced, percent
from sidevocab.model.architectures import start_token_id
from sidevocab.model.drafter import TEMPERATURE
from sidevocab.model.view import ModelView, evaluating, same_draws
from sidevocab.wrapper import SideVocab

_PROMPT_TOKENS = 128
_SAMPLED_TOKENS = 64
_GREEDY_TOKENS = 32
_PASSAGES_PER_PROMPT = 8
_ROUNDING = 4  # How many of the dtype's smallest steps two logits may differ by, and be a tie.
_LEAST_ROUNDING = 1e-3


def measure_drafting(vocab: SideVocab, texts: Sequence[str], passages: int) -> tuple[Figure, Check]:
    """Have the base and the active pack continue the openings of some `texts`, taking turns.

    Returns:
        Their speeds when they sample, since greedy text loops and flatters a drafter; and whether
        their greedy texts are the same.
    """
    view = ModelView(vocab.model, vocab.tokenizer)
    room = (view.context_length or 2 * _PROMPT_TOKENS) // 2
    sampled, greedy = min(_SAMPLED_TOKENS, room), min(_GREEDY_TOKENS, room)
    chosen = evenly_spaced(texts, max(1, passages // _PASSAGES_PER_PROMPT))
    limit = {"truncation": True, "max_length": min(_PROMPT_TOKENS, room)}
    prompts = [
        ids or [start_token_id(view.tokenizer)] for ids in view.tokenizer(chosen, **limit).input_ids
    ]
    sides = (), vocab.active

    # Greedy search goes first, and so warms both up.
    pairs = [
        [_write(vocab, side, ids, greedy, do_sample=False) for side in sides] for ids in prompts
    ]
    same = sum(torch.equal(*pair) for pair in pairs)
    ties = sum(_part_at_a_tie(view, *pair) for pair in pairs if not torch.equal(*pair))
    detail = f"{same} of {len(pairs)} greedy texts" + (f", and {ties} up to a tie" if ties else "")
    check = Check(
        label="Drafted text is the base's", passed=same + ties == len(pairs), detail=detail
    )

    seconds = [0.0, 0.0]
    with same_draws():
        for ids in prompts:
            for index, side in enumerate(sides):
                began = time.perf_counter()
                _write(vocab, side, ids, sampled, do_sample=True, temperature=TEMPERATURE)
                seconds[index] += time.perf_counter() - began
    base, pack = (len(prompts) * sampled / total for total in seconds)
    label, change = "Tokens sampled a second, exact", percent(pack - base, base)
    return Figure(label=label, base=round(base, 1), pack=round(pack, 1), change=change), check


def _write(
    vocab: SideVocab, packs: Sequence[str], prompt: list[int], tokens: int, **options: Any
) -> Tensor:
    ids = torch.tensor([prompt], device=vocab.model.device)
    with vocab.using(*packs), evaluating(vocab.model):
        output: Tensor = vocab.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            num_beams=1,
            repetition_penalty=1.0,
            pad_token_id=start_token_id(vocab.tokenizer),
            **options,
        )
    return output[0].cpu()


def _part_at_a_tie(view: ModelView, first: Tensor, second: Tensor) -> bool:
    """Return whether, where two texts first differ, only rounding sets their tokens apart."""
    position = int((first != second).nonzero()[0])
    logits = view.run(first[None, :position]).logits[0, -1].float()
    gap = (logits[first[position]] - logits[second[position]]).abs()
    rounding = _ROUNDING * torch.finfo(view.model.dtype).eps * logits.abs().max()
    return bool(gap <= rounding.clamp(min=_LEAST_ROUNDING))
