"""Growing a tree of likely continuations with a drafter."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.generation.drafting.noise import GumbelNoise
from sidevocab.generation.drafting.successors import Successors
from sidevocab.model.drafter import LONGEST_MATCH, Drafter, Places, match_lengths

NOISE_WEIGHT = 0.65
"""What the sampler's noise counts for at a temperature of 1, beside the drafter's rough logits."""

# What known successors take of the probability of the drafter's own tokens, and of any other.
_OWN_SHARE, _OTHER_SHARE = 0.2, 0.6
_LEAST_PROBABILITY = 0.004
_LEAST_TO_EXPAND = 0.05
_LEAST_FOR_A_LEVEL = 0.15  # Below this, a call of the drafter takes more time than it saves.


class Node(NamedTuple):
    """A token in a tree. The root, at index 0, is the last one that was chosen.

    Attributes:
        token: Its id.
        parent: The index of the node that it follows, which is lower than its own.
        depth: How many nodes lie before it.
        probability: The drafter's estimate that the model will write it and all before it.
    """

    token: int
    parent: int = 0
    depth: int = 0
    probability: float = 1.0


Tree = list[Node]


class DraftSource:
    """A drafter that is ready to run on one model, with one selection of packs.

    Args:
        drafter: The weights, on the model's device.
        embed: Gives the input rows of base ids.
        forms: The base ids of each side id that the base can spell.
        written: Those side ids that the model may write.
        phrases: Base ids to copy from, as if they came before every text.
    """

    def __init__(
        self,
        drafter: Drafter,
        embed: Callable[[Tensor], Tensor],
        forms: Mapping[int, Sequence[int]],
        written: Collection[int],
        phrases: Sequence[int],
    ) -> None:
        self.drafter, self.phrases = drafter, phrases
        self._embed, self._forms, self._written = embed, forms, frozenset(written)
        self.tokens = drafter.tokens.long()
        self.slots = {token: slot for slot, token in enumerate(self.tokens.tolist())}
        _, self.head = drafter.rows(self.tokens, embed(self.tokens))

    def as_written(self, ids: Sequence[int]) -> list[int]:
        """Return `ids` with the terms that are only read spelled out, as a copy would be."""
        runs = ([i] if i in self._written else self._forms.get(i, [i]) for i in ids)
        return [token for run in runs for token in run]

    def rows(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return `Drafter.rows`. A term is read as its last piece, and scored as its first."""
        forms = [self._forms.get(token, [token]) for token in ids]
        ends = self.tokens.new_tensor([form[end] for end in (-1, 0) for form in forms])
        inputs, head = self.drafter.rows(ends, self._embed(ends))
        return inputs[: len(ids)], head[len(ids) :]


class TreeBuilder:
    """Follows one sequence, and drafts what may come next.

    A slot is an index into the probabilities of the next token. The drafter's own tokens come
    first, and any other gets a slot when it first appears in the text or among the successors.

    Args:
        source: The drafter.
        prompt: The ids so far, without padding.
        noise: The noise that sampling will use, or None under greedy search.
        temperature: That of sampling.
    """

    def __init__(
        self,
        source: DraftSource,
        prompt: Sequence[int],
        noise: GumbelNoise | None,
        temperature: float,
    ) -> None:
        self._source, self._noise = source, noise
        self._noise_weight = NOISE_WEIGHT * temperature
        self._unread = [*source.phrases, *prompt]
        self._slot_of = dict(source.slots)
        self._slot_ids = source.tokens
        self._ids = self._slots = source.tokens[:0]
        self._rows = source.head[:0]
        self._successors = Successors()

    def observe(self, tree: Tree, logits: Tensor, last: int) -> None:
        """Learn from a checked tree, its logits (nodes, vocabulary) and its last accepted node."""
        self._successors.add([node.token for node in tree], logits)
        if rejected := [node.token for node in tree[1:] if node.parent == last]:
            self._successors.borrow(self._unread[-1], rejected[0])

    @property
    def has_drafted(self) -> bool:
        """Whether `build` has been called."""
        return len(self._ids) > 0

    def append(self, token: int) -> None:
        """Add a token that the model has chosen."""
        self._unread.append(token)

    def build(self, hidden: Tensor, size: int, depth: int, *, branching: bool) -> Tree:
        """Return the likeliest continuations, with the nodes in order of probability.

        Args:
            hidden: (head width,), the state from which the last token was chosen.
            size: The most nodes, with the root.
            depth: The most tokens in one continuation.
            branching: If False, the tree is a chain.
        """
        drafter, tree = self._source.drafter, [Node(self._unread[-1])]
        inputs = self._read()
        ids = self._ids
        log_distances = torch.arange(len(ids), 0, -1, device=ids.device).log()[None]

        frontier, state = [0], drafter.first_state(hidden.to(ids.device))[None]
        matches = match_lengths(ids, ids.new_tensor([len(ids) - 1]))
        for level in range(depth):
            places = Places(self._rows, matches, log_distances)
            state, by_token, by_place = drafter(state, inputs, places, self._source.head)
            masses = self._masses(by_token, by_place, [tree[index].token for index in frontier])
            odds = self._odds(masses, level)
            odds *= odds.new_tensor([[tree[index].probability] for index in frontier])
            best = odds.flatten().topk(min(size - 1 if branching else 1, odds.numel()))
            rows, slots = best.indices // odds.shape[1], best.indices % odds.shape[1]
            tokens, first_new = self._slot_ids[slots], len(tree)
            for token, row, p in zip(
                tokens.tolist(), rows.tolist(), best.values.tolist(), strict=True
            ):
                if p > _LEAST_PROBABILITY:
                    tree.append(Node(token, frontier[row], level + 1, p))

            frontier = _worth_expanding(tree, first_new, size)
            if not frontier:
                break
            rows, tokens = rows[: len(frontier)], tokens[: len(frontier)]
            state, (inputs, _) = state[rows], self._source.rows([tree[i].token for i in frontier])
            longer = (matches[rows] + 1).clamp(max=LONGEST_MATCH) * (ids == tokens[:, None])
            matches = functional.pad(longer, (1, -1))
        return _likeliest(tree, size)

    def _read(self) -> Tensor:
        """Make places of the tokens since the last draft, and return the last one's input row."""
        new, self._unread = self._source.as_written(self._unread), []
        inputs, rows = self._source.rows(new)
        self._ids = torch.cat([self._ids, self._ids.new_tensor(new)])
        self._slots = torch.cat([self._slots, self._slots_of(new)])
        self._rows = torch.cat([self._rows, rows])
        return inputs[-1:]

    def _slots_of(self, tokens: Sequence[int]) -> Tensor:
        if new := [token for token in dict.fromkeys(tokens) if token not in self._slot_of]:
            self._slot_of |= {token: slot for slot, token in enumerate(new, len(self._slot_ids))}
            self._slot_ids = torch.cat([self._slot_ids, self._slot_ids.new_tensor(new)])
        return self._slot_ids.new_tensor([self._slot_of[token] for token in tokens])

    def _masses(self, token_logits: Tensor, place_logits: Tensor, read: Sequence[int]) -> Tensor:
        """Return the probability of each slot after each `read` token, and last that of no slot."""
        shares = torch.cat([token_logits, place_logits], dim=1).softmax(1)
        own, copied, other = shares.split([token_logits.shape[1], len(self._ids), 1], dim=1)
        tokens, probabilities = self._successors.after(read)
        slots = self._slots_of(tokens).view(len(read), -1)
        recycled = own.new_tensor(probabilities).view_as(slots)
        trust = recycled.sum(1, keepdim=True)
        recycled *= _OWN_SHARE * own.sum(1, keepdim=True) + _OTHER_SHARE * other
        own, other = own * (1 - _OWN_SHARE * trust), other * (1 - _OTHER_SHARE * trust)
        new_slots = own.new_zeros(len(read), len(self._slot_ids) - own.shape[1])
        masses = torch.cat([own, new_slots, other], dim=1)
        return masses.index_add_(1, self._slots, copied).scatter_add_(1, slots, recycled)

    def _odds(self, masses: Tensor, level: int) -> Tensor:
        """Return the probability that each slot's token is the one that gets chosen."""
        scores = masses.log_()
        if self._noise:
            noise = self._noise.peek(level).to(scores.device)
            scores[:, :-1] += self._noise_weight * noise[self._slot_ids.clamp(max=len(noise) - 1)]
        return scores.softmax(1)[:, :-1]


def _worth_expanding(tree: Tree, first_new: int, size: int) -> list[int]:
    """Return the leading nodes of the last level, whose children could be among the best."""
    probabilities = sorted((node.probability for node in tree), reverse=True)
    least = max([_LEAST_TO_EXPAND, *probabilities[size - 1 : size]])
    indices = [index for index in range(first_new, len(tree)) if tree[index].probability > least]
    return indices if sum(tree[i].probability for i in indices) > _LEAST_FOR_A_LEVEL else []


def _likeliest(tree: Tree, size: int) -> Tree:
    """Keep the best nodes. None is likelier than its parent, so any leading part is a tree too."""
    kept = sorted(range(len(tree)), key=lambda index: -tree[index].probability)[:size]
    new_index = {old: new for new, old in enumerate(kept)}
    return [tree[index]._replace(parent=new_index[tree[index].parent]) for index in kept]
