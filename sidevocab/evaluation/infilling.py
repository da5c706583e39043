"""Text that a masked model writes, outwards from a few words."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from einops import rearrange

from sidevocab.building.outputs import batch_by_length
from sidevocab.distributed import Distributed
from sidevocab.evaluation.frozen import FrozenModel
from sidevocab.progress import track
from sidevocab.terms import starts_unspaced

_TOKENS_ON_EACH_SIDE = 6
_PENDING_MASKS = 3  # With fewer the model hurries to end the text, and with more it babbles.
_TOP_K = 40
_TEMPERATURE = 0.9
_REPEAT_PENALTY = 1.0
_BATCH_TOKENS = 1024


class Seed(NamedTuple):
    """Words to write around, and words before the text that set its topic and language."""

    text: str
    topic: str


@torch.no_grad()
def write_around(
    seeds: Sequence[Seed],
    frozen: FrozenModel,
    generator_seed: int,
    distributed: Distributed,
    label: str,
    *,
    show: bool,
) -> list[str]:
    """Return a short text with each seed in its middle. Each process writes a share of them."""
    own = distributed.share(seeds)
    generator = torch.Generator().manual_seed(generator_seed + distributed.rank)
    frames = [_Frame.of(seed, frozen) for seed in own]
    with track(label, len(frames), show=show) as advance:
        for batch in batch_by_length(frames, _Frame.final_length, _BATCH_TOKENS):
            for _ in range(_TOKENS_ON_EACH_SIDE):
                _grow(batch, frozen, generator)
            advance(len(batch))
    return distributed.join([frame.text(frozen) for frame in frames])


class _Frame(NamedTuple):
    """The base ids of a text being written, in order. Masks go outside `left` and `right`."""

    seed: Seed
    opening: list[int]
    left: list[int]
    middle: list[int]
    right: list[int]
    closing: list[int]

    @classmethod
    def of(cls, seed: Seed, frozen: FrozenModel) -> "_Frame":
        tokenizer = frozen.view.tokenizer
        comma, space, stop = ("，", "", "。") if starts_unspaced(seed.text) else (",", " ", ".")
        ids = tokenizer.encode(f"{seed.topic}{comma}{tokenizer.mask_token}{stop}")
        at = ids.index(tokenizer.mask_token_id)
        middle = tokenizer.encode(space + seed.text, add_special_tokens=False)
        return cls(seed, ids[:at], [], middle, [], ids[at + 1 :])

    def final_length(self) -> int:
        added = 2 * (_TOKENS_ON_EACH_SIDE + _PENDING_MASKS)
        return len(self.opening) + len(self.middle) + len(self.closing) + added

    def text(self, frozen: FrozenModel) -> str:
        """Return the text with its seed as it was given, which decoding might not give back."""
        sides = frozen.view.tokenizer.batch_decode([self.left, self.right])
        left, right = (side.removeprefix("##").replace("\ufffd", "").strip() for side in sides)
        if starts_unspaced(self.seed.text):
            return f"{left}{self.seed.text}{right}".replace(" ", "")
        return f"{left} {self.seed.text}{' ' if right[:1].isalnum() else ''}{right}"


def _grow(frames: Sequence[_Frame], frozen: FrozenModel, generator: torch.Generator) -> None:
    """Sample one more token on each side of every text."""
    tokenizer = frozen.view.tokenizer
    masks = [tokenizer.mask_token_id] * _PENDING_MASKS
    texts = [frame.left + frame.middle + frame.right for frame in frames]
    rows = [
        torch.tensor(frame.opening + masks + text + masks + frame.closing)
        for frame, text in zip(frames, texts, strict=True)
    ]
    places, start = [], 0
    for frame, text, row in zip(frames, texts, rows, strict=True):
        first = start + len(frame.opening) + _PENDING_MASKS
        places += [first - 1, first + len(text)]
        start += len(row)

    logits = frozen.head.logits(frozen.states(rows).final[places]).cpu()[:, : len(tokenizer)]
    logits[:, [i for i in tokenizer.all_special_ids if i < logits.shape[1]]] = -torch.inf
    for sides, text in zip(logits.split(2), texts, strict=True):
        sides[:, text] -= _REPEAT_PENALTY
    top = logits.topk(min(_TOP_K, logits.shape[1]))
    drawn = (top.values / _TEMPERATURE).softmax(1).multinomial(1, generator=generator)
    pairs = rearrange(top.indices.gather(1, drawn), "(texts sides) 1 -> texts sides", sides=2)
    for frame, (before, after) in zip(frames, pairs.tolist(), strict=True):
        frame.left.insert(0, before)
        frame.right.append(after)
