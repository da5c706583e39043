"""States from outside the domain, for which a masked model needs no text.

A head that has seen only the domain is loudest where the states are least like it.
"""

import torch
from torch import Tensor

from sidevocab.teacher.frozen import FrozenModel
from sidevocab.training.encoder.student import SPARE_POSITIONS

_WINDOWS = 16
_WINDOW_TOKENS = 30
_MASKED_SHARE = 0.35
_ROUNDS = 5
_ROUNDS_OF_NOISE = 2  # Until then the model makes nothing of the text, and no head is loud there.
_SHORTLIST = 100


@torch.no_grad()
def stray_states(frozen: FrozenModel, generator: torch.Generator) -> Tensor:
    """(masks, width), as the model refills random tokens into something like text."""
    view, tokenizer = frozen.view, frozen.view.tokenizer
    plain = torch.tensor(sorted(set(range(view.token_count)) - set(tokenizer.all_special_ids)))
    frame = torch.tensor(tokenizer.encode(tokenizer.mask_token))
    length = min(_WINDOW_TOKENS, (view.context_length or 512) - SPARE_POSITIONS)
    blank = frame.repeat_interleave(torch.where(frame == tokenizer.mask_token_id, length, 1))
    is_free = (blank == tokenizer.mask_token_id).expand(_WINDOWS, -1)
    ids = plain[torch.randint(len(plain), is_free.shape, generator=generator)].where(is_free, blank)

    states = []
    for _ in range(_ROUNDS):
        is_masked = is_free & (torch.rand(ids.shape, generator=generator) < _MASKED_SHARE)
        _, final = frozen.states(list(ids.masked_fill(is_masked, tokenizer.mask_token_id)))
        states.append(final[is_masked.flatten()])
        best = frozen.head.logits(states[-1]).cpu()[:, plain].topk(min(_SHORTLIST, len(plain)))
        drawn = best.values.softmax(-1).multinomial(1, generator=generator)
        ids[is_masked] = plain[best.indices.gather(1, drawn)[:, 0]]
    return torch.cat(states[_ROUNDS_OF_NOISE:])
