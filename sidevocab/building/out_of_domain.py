"""A masked model's hidden states from outside the domain, for which it needs no text.

A side head that has seen only the domain gives its highest logits where the states are least like
it. These states let training hold those logits down.
"""

import torch
from torch import Tensor

from sidevocab.evaluation.frozen import FrozenModel

_WINDOWS = 16
_WINDOW_TOKENS = 30
_MASK_RATE = 0.35
_ROUNDS = 5
_BURN_IN_ROUNDS = 2  # Until then the model makes nothing of the text, and side logits stay low.
_TOP_K = 100


@torch.no_grad()
def out_of_domain_states(frozen: FrozenModel, generator: torch.Generator) -> Tensor:
    """Return final states at masks, (masks, width), as the model resamples random tokens."""
    tokenizer, mask_id = frozen.view.tokenizer, frozen.view.tokenizer.mask_token_id
    plain_ids = torch.tensor(
        sorted(set(range(frozen.view.token_count)) - set(tokenizer.all_special_ids))
    )
    # One mask between the special tokens is stretched to a window, and filled with random tokens.
    one_mask = torch.tensor(tokenizer.encode(tokenizer.mask_token))
    length = min(_WINDOW_TOKENS, frozen.max_window_tokens)
    template = one_mask.repeat_interleave(torch.where(one_mask == mask_id, length, 1))
    is_text = (template == mask_id).expand(_WINDOWS, -1)
    random_ids = plain_ids[torch.randint(len(plain_ids), is_text.shape, generator=generator)]
    ids = random_ids.where(is_text, template)

    states = []
    for _ in range(_ROUNDS):
        is_masked = is_text & (torch.rand(ids.shape, generator=generator) < _MASK_RATE)
        hidden = frozen.states(list(ids.masked_fill(is_masked, mask_id))).final[is_masked.flatten()]
        states.append(hidden)
        top = frozen.head.logits(hidden).cpu()[:, plain_ids].topk(min(_TOP_K, len(plain_ids)))
        drawn = top.values.softmax(-1).multinomial(1, generator=generator)
        ids[is_masked] = plain_ids[top.indices.gather(1, drawn)[:, 0]]
    return torch.cat(states[_BURN_IN_ROUNDS:])
