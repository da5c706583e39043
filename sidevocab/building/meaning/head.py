"""Training a masked model's side head to predict a term where the text describes it."""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.building.teacher import FrozenModel, out_of_domain_states
from sidevocab.evaluation.inference import batch_by_length
from sidevocab.evaluation.synthetic import common_words
from sidevocab.model.adapter import COMPACT_TABLE_GAIN
from sidevocab.model.head import NO_ANCHOR
from sidevocab.model.view import ModelView
from sidevocab.model.weights import SideWeights
from sidevocab.terms import Term, starts_unspaced, words_in

_DESCRIPTIONS = (
    "{mask} is {meaning}.",
    "{meaning} is called {mask}.",
    "{meaning} ({mask})",
    "{mask}: {meaning}",
    "We talked about {mask}, {meaning}.",
    "{meaning}, known as {mask}, is here.",
    "The name for {meaning} is {mask}.",
    "The {mask} {meaning}.",
    "By {mask} I refer to {meaning}.",
    "Do you know {mask}? That is {meaning}.",
    "For {meaning}, they use {mask} now.",
    "There is {meaning}, and everyone calls it {mask} here.",
    "The word {mask} stands for {meaning}.",
    "She wrote {mask} and meant {meaning}.",
    "Tell him that {mask}, or {meaning}, is ready.",
    "If you need {meaning}, look for {mask}.",
)
_WORD_DROPOUT = 0.0, 0.2, 0.4
_MAX_MEANING_CHARACTERS = 200
_MASKS_IN_A_MEANING = 6
_OTHER_DESCRIPTIONS = 256
_NO_TERM = -1
_STEPS = 300
_BATCH = 512
_LEARNING_RATE = 0.03
_WEIGHT_DECAY = 0.5
_OUT_OF_DOMAIN_MARGIN = 5.0  # In nats.


class Head(NamedTuple):
    """The side head for some terms, in the units that `SideWeights.set_head_units` gives.

    Attributes:
        embeddings: By a term's text, its output embedding (head width,) and its bias.
        sample_states: (tokens, head width), the states from which those units come.
    """

    embeddings: dict[str, tuple[Tensor, Tensor]]
    sample_states: Tensor

    @torch.no_grad()
    def write_to(self, weights: SideWeights, terms: Sequence[Term]) -> None:
        """Set the logit of each term's first spelling. The others keep their negative bias."""
        assert weights.outputs.table is not None
        weights.set_head_units(self.sample_states)
        form = 0
        for index, term in enumerate(terms):
            if term.text in self.embeddings:
                embedding, weights.bias[form] = self.embeddings[term.text]
                weights.outputs.table[index] = embedding / COMPACT_TABLE_GAIN
                weights.projected[form] = 1
            form += len(term.forms)


def train_head(frozen: FrozenModel, terms: Sequence[Term], seed: int, batch_tokens: int) -> Head:
    """Fit a logit for each term, on the base's states at a mask beside the term's meaning."""
    generator = torch.Generator().manual_seed(seed)
    texts = _texts(frozen.view, terms, random.Random(seed))
    found, labels = _states_at_masks(frozen, texts, batch_tokens)
    described, others = found[labels != _NO_TERM], found[labels == _NO_TERM]
    states = torch.cat([described, others, out_of_domain_states(frozen, generator)])
    labels = labels[labels != _NO_TERM]
    no_anchors = torch.full((len(states),), NO_ANCHOR, device=frozen.device)
    with torch.no_grad():  # A side logit's initial log-odds against all base tokens.
        initial = frozen.head.logits_of(states, no_anchors) - frozen.head.log_normalizer(states)
    mean, spread = SideWeights.head_units(states.float())
    inputs = (states - mean) / spread

    weight = inputs.new_zeros(len(terms), inputs.shape[1], requires_grad=True)
    bias = inputs.new_zeros(len(terms), requires_grad=True)
    groups = [{"params": [weight], "weight_decay": _WEIGHT_DECAY}, {"params": [bias], "lr": 0.1}]
    optimizer = torch.optim.AdamW(groups, lr=_LEARNING_RATE, weight_decay=0)

    def logits_at(at: Tensor) -> Tensor:
        """The last column stands for all base tokens."""
        logits = initial[at, None] + functional.linear(inputs[at], weight, bias)
        return functional.pad(logits, (0, 1))

    for _ in range(_STEPS):
        own = torch.randint(len(described), (_BATCH,), generator=generator)
        other = torch.randint(len(described), len(states), (_BATCH,), generator=generator)
        odds = logits_at(other)[:, :-1].logsumexp(1)
        loss = functional.cross_entropy(logits_at(own), labels[own])
        (loss + functional.softplus(odds + _OUT_OF_DOMAIN_MARGIN).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    fitted = zip(weight.detach(), bias.detach(), strict=True)
    return Head(dict(zip((term.text for term in terms), fitted, strict=True)), states)


def _texts(view: ModelView, terms: Sequence[Term], rng: random.Random) -> Iterator[tuple[str, int]]:
    """Yield texts with one mask, each with the index of the term that fills it, or `_NO_TERM`.

    Without the texts that no term fills, the head would predict terms wherever a name could stand.
    """
    mask, common = view.tokenizer.mask_token, common_words(view)
    for label, term in enumerate(terms):
        words = words_in(term.gloss[:_MAX_MEANING_CHARACTERS]) or [term.text]
        gap = "" if starts_unspaced(term.gloss) else " "
        for description in _DESCRIPTIONS:
            rate = rng.choice(_WORD_DROPOUT)
            meaning = gap.join([word for word in words if rng.random() >= rate] or words)
            yield description.format(mask=mask, meaning=meaning), label
        for at in rng.sample(range(len(words)), min(len(words), _MASKS_IN_A_MEANING)):
            yield gap.join([*words[:at], mask, *words[at + 1 :]]), _NO_TERM
    for _ in range(_OTHER_DESCRIPTIONS):
        meaning = view.tokenizer.decode(rng.choices(common, k=rng.randint(1, 4)))
        yield rng.choice(_DESCRIPTIONS).format(mask=mask, meaning=meaning), _NO_TERM


@torch.no_grad()
def _states_at_masks(
    frozen: FrozenModel, texts: Iterable[tuple[str, int]], batch_tokens: int
) -> tuple[Tensor, Tensor]:
    """Return the final states at the masks of `texts` (masks, width), and their labels."""
    tokenizer, states, labels = frozen.view.tokenizer, [], []
    encoded = [
        (torch.tensor(tokenizer.encode(text, verbose=False)), label) for text, label in texts
    ]
    fitting = [text for text in encoded if len(text[0]) <= frozen.max_window_tokens]
    for batch in batch_by_length(fitting, lambda text: len(text[0]), batch_tokens):
        rows = [ids for ids, _ in batch]
        states.append(frozen.states(rows).final[torch.cat(rows) == tokenizer.mask_token_id])
        labels += [label for _, label in batch]
    return torch.cat(states), torch.tensor(labels, device=frozen.device)
