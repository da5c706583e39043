"""Drafting a tree of likely continuations for one sequence.

A token's probability mixes three things: the drafter's softmax over its own tokens, its attention
over earlier places to copy from, and the model's top tokens in earlier passes (Token Recycling).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.generation.runner import Runner
from sidevocab.model.drafter import Places, extend_matches
from sidevocab.pack.card import most_saving
from sidevocab.pack.selection import LoadedPack, Selection
from sidevocab.pack.weights import blank_drafter
from sidevocab.terms import has_unknown

NOISE_WEIGHT = 0.65
"""The weight of the sampler's Gumbel noise at a temperature of 1, beside the drafter's logits."""

_PHRASES = 200  # How many terms a pack without a trained drafter copies from.

_SUCCESSORS = 8
_BORROWED_WEIGHT = 0.4
_TOP_K_BLOCK = 128
# What known successors take of the probability of the drafter's own tokens, and of any other.
_OWN_SHARE, _OTHER_SHARE = 0.2, 0.6

_LEAST_PROBABILITY = 0.004
_LEAST_TO_EXPAND = 0.05
_LEAST_FOR_A_LEVEL = 0.15  # Below this, a call of the drafter takes more time than it saves.


class Node(NamedTuple):
    """A token in a tree. The root, at index 0, is the last token that was generated.

    Attributes:
        token: Its id.
        parent: The index of the node that it follows, which is lower than its own.
        depth: How many nodes lie before it.
        probability: The drafter's estimate that the model will generate it and all before it.
    """

    token: int
    parent: int = 0
    depth: int = 0
    probability: float = 1.0


Tree = list[Node]


class GumbelNoise:
    """The noise of Gumbel-max sampling, for each step of one sequence and each id.

    The id with the highest score plus noise is an exact sample from the softmax of the scores. A
    step's noise is independent of the text before it, so the drafter may see it ahead of time to
    predict the sampled token, and the distribution stays the same.

    Args:
        size: The width of the logits.
        spans: The ids that can be generated. They get their noise in this order, so a seed gives
            the same text wherever a pack's ids lie, and whichever other packs are loaded.
        device: Where the logits are.
        seed: By default it is drawn from the global generator.
    """

    def __init__(
        self, size: int, spans: Sequence[range], device: torch.device, seed: int | None
    ) -> None:
        # A generator of its own, so that a seed fixes the text however far the drafter looks.
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        self._generator = torch.Generator(device).manual_seed(seed)
        self._size, self._spans, self._device = size, spans, device
        self._ahead: list[Tensor] = []

    def peek(self, steps: int) -> Tensor:
        """Return the noise (size,) of the step that follows so many others."""
        while len(self._ahead) <= steps:
            noise = torch.zeros(self._size, dtype=torch.float32, device=self._device)
            for span in self._spans:
                uniform = noise[span.start : span.stop].uniform_(generator=self._generator)
                uniform.clamp_(min=1e-20).log_().neg_().log_().neg_()
            self._ahead.append(noise)
        return self._ahead[steps]

    def pop(self) -> Tensor:
        """Return the noise of the next step, and move on."""
        self.peek(0)
        return self._ahead.pop(0)


class Successors:
    """The model's likeliest tokens after each token, from the last pass that held that token.

    This is Token Recycling (arXiv 2408.08696), in which rejected drafts count too. A table serves
    one sequence, so nothing crosses between calls or between a server's clients.
    """

    def __init__(self) -> None:
        self._table: dict[int, tuple[list[int], list[float]]] = {}

    def add(self, tokens: Sequence[int], logits: Tensor) -> None:
        """Record the logits (tokens, vocabulary) after each token. A repeat's are ignored."""
        values, ids = _top_k(logits, _SUCCESSORS)
        rows = zip(ids.tolist(), values.float().softmax(1).nan_to_num().tolist(), strict=True)
        self._table.update(reversed(list(zip(tokens, rows, strict=True))))

    def borrow(self, token: int, lender: int) -> None:
        """Give an unknown token the successors of one that could have stood in its place."""
        ids, probabilities = self._table[lender]
        self._table.setdefault(token, (ids, [_BORROWED_WEIGHT * p for p in probabilities]))

    def after(self, tokens: Sequence[int]) -> tuple[list[int], list[float]]:
        """Return as many successors for each token, end to end, and their probabilities or 0."""
        unknown = [0] * _SUCCESSORS, [0.0] * _SUCCESSORS
        rows = [self._table.get(token, unknown) for token in tokens]
        return [id_ for ids, _ in rows for id_ in ids], [p for _, shares in rows for p in shares]


class DraftSource:
    """The drafter of a selection of packs, ready to run on one model.

    Args:
        selection: The packs, of which at least one drafts.
        embed: Gives the model's input embeddings of some ids.
        device: Where the model is.

    Attributes:
        forms: The subwords of each side id that the base can spell.
        phrases: Base ids to copy from, as if they came before every text.
        tokens: (tokens,), the drafter's own ids, which `slots` gives the index of.
        head: (tokens, width), their output embeddings.
    """

    def __init__(
        self, selection: Selection, embed: Callable[[Tensor], Tensor], device: torch.device
    ) -> None:
        owner = _drafting_pack(selection)
        pack, base = owner.pack, owner.pack.manifest.base
        self.drafter = (pack.drafter.weights(base) if pack.drafter else blank_drafter(base)).to(
            device
        )
        self.phrases: list[int] = []
        if not (pack.drafter or owner.is_generated.any()):
            # The latest places count for most, so the best terms go last.
            forms = (term.forms[0] for term in reversed(most_saving(pack.terms, _PHRASES)))
            self.phrases = [int(i) for form in forms if not has_unknown(form) for i in form]
        self.forms, written = selection.spellings()
        self._embed, self._written = embed, frozenset(written)
        self.tokens = self.drafter.tokens.long()
        self.slots = {token: slot for slot, token in enumerate(self.tokens.tolist())}
        self.head = self.drafter.output_embeddings(self.tokens, embed(self.tokens))

    def as_generated(self, ids: Sequence[int]) -> list[int]:
        """Return `ids` as the model would copy them: a term that it can't generate is subwords."""
        runs = ([i] if i in self._written else self.forms.get(i, [i]) for i in ids)
        return [token for run in runs for token in run]

    def input_embeddings(self, ids: Sequence[int]) -> Tensor:
        """Return the drafter's input embeddings (ids, width). A term has its last subword's."""
        last = self.tokens.new_tensor([self.forms.get(i, [i])[-1] for i in ids])
        return self.drafter.input_embeddings(last, self._embed(last))

    def output_embeddings(self, ids: Sequence[int]) -> Tensor:
        """Return the drafter's output embeddings (ids, width). A term has its first subword's."""
        first = self.tokens.new_tensor([self.forms.get(i, [i])[0] for i in ids])
        return self.drafter.output_embeddings(first, self._embed(first))


class DraftSources:
    """Makes each `DraftSource` on first use, and keeps it while its pack is loaded."""

    def __init__(self) -> None:
        self._made: WeakKeyDictionary[LoadedPack, dict[object, DraftSource]] = WeakKeyDictionary()

    def of(self, selection: Selection, runner: Runner) -> DraftSource | None:
        """Return the source for `selection`, or None if none of its packs drafts."""
        if not selection.drafts:
            return None
        made = self._made.setdefault(_drafting_pack(selection), {})
        key = runner.device, hash(tuple(selection.packs.values()))  # It must not keep them alive.
        if key not in made:
            made[key] = runner.without_user_hooks(
                lambda: DraftSource(selection, runner.view.embed, runner.device)
            )
        return made[key]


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
        self._slot_of, self._slot_ids = dict(source.slots), source.tokens
        # For each place of the text: its id, its slot and its output embedding.
        self._ids, self._slots, self._embeddings = (
            source.tokens[:0],
            source.tokens[:0],
            source.head[:0],
        )
        self._successors = Successors()

    def append(self, token: int) -> None:
        """Add a token that the model has generated."""
        self._unread.append(token)

    def observe(self, tree: Tree, logits: Tensor, last: int) -> None:
        """Learn from a verified tree, its logits (nodes, vocabulary) and its last accepted node."""
        if not len(self._ids):  # A sequence that is never drafted for needs no successors.
            return
        self._successors.add([node.token for node in tree], logits)
        if rejected := [node.token for node in tree[1:] if node.parent == last]:
            self._successors.borrow(self._unread[-1], rejected[0])

    def build(self, hidden: Tensor, size: int, depth: int, *, branching: bool) -> Tree:
        """Return the likeliest continuations, with the nodes in order of probability.

        Args:
            hidden: (head width,), the hidden state from which the last token was chosen.
            size: The most nodes, with the root.
            depth: The most tokens in one continuation.
            branching: If False, the tree is a chain.
        """
        source, tree, frontier = self._source, [Node(self._unread[-1])], [0]
        self._read()
        places = Places.before_end(self._ids, self._embeddings)
        state = source.drafter.first_state(hidden.to(self._ids.device))[None]
        for level in range(depth):
            read = [tree[index].token for index in frontier]
            inputs = source.input_embeddings(read)
            state, by_token, by_place = source.drafter(state, inputs, places, source.head)
            odds = self._with_noise(self._probabilities(by_token, by_place, read), level)
            odds *= odds.new_tensor([[tree[index].probability] for index in frontier])
            best = odds.flatten().topk(min(size - 1 if branching else 1, odds.numel()))
            parents, slots = best.indices // odds.shape[1], best.indices % odds.shape[1]
            tokens, first_new = self._slot_ids[slots], len(tree)
            children = zip(tokens.tolist(), parents.tolist(), best.values.tolist(), strict=True)
            tree += [
                Node(token, frontier[parent], level + 1, probability)
                for token, parent, probability in children
                if probability > _LEAST_PROBABILITY
            ]

            frontier = _worth_expanding(tree, first_new, size)
            if not frontier:
                break
            parents, tokens = parents[: len(frontier)], tokens[: len(frontier)]
            matches = extend_matches(places.matches[parents], self._ids, tokens)
            state, places = state[parents], places._replace(matches=matches)
        return _likeliest(tree, size)

    def _read(self) -> None:
        """Make places of the tokens since the last draft."""
        new, self._unread = self._source.as_generated(self._unread), []
        self._ids = torch.cat([self._ids, self._ids.new_tensor(new)])
        self._slots = torch.cat([self._slots, self._slots_of(new)])
        self._embeddings = torch.cat([self._embeddings, self._source.output_embeddings(new)])

    def _slots_of(self, tokens: Sequence[int]) -> Tensor:
        if new := [token for token in dict.fromkeys(tokens) if token not in self._slot_of]:
            self._slot_of |= {token: slot for slot, token in enumerate(new, len(self._slot_ids))}
            self._slot_ids = torch.cat([self._slot_ids, self._slot_ids.new_tensor(new)])
        return self._slot_ids.new_tensor([self._slot_of[token] for token in tokens])

    def _probabilities(self, by_token: Tensor, by_place: Tensor, read: Sequence[int]) -> Tensor:
        """Mix the drafter's logits with the successors: (read, slots + 1). The last is no slot."""
        shares = torch.cat([by_token, by_place], dim=1).softmax(1)
        own, copied, other = shares.split([by_token.shape[1], len(self._ids), 1], dim=1)
        tokens, probabilities = self._successors.after(read)
        slots = self._slots_of(tokens).view(len(read), -1)
        recycled = own.new_tensor(probabilities).view_as(slots)
        weight = recycled.sum(1, keepdim=True)
        recycled *= _OWN_SHARE * own.sum(1, keepdim=True) + _OTHER_SHARE * other
        own, other = own * (1 - _OWN_SHARE * weight), other * (1 - _OTHER_SHARE * weight)
        new_slots = own.new_zeros(len(read), len(self._slot_ids) - own.shape[1])
        mixed = torch.cat([own, new_slots, other], dim=1)
        return mixed.index_add_(1, self._slots, copied).scatter_add_(1, slots, recycled)

    def _with_noise(self, probabilities: Tensor, level: int) -> Tensor:
        """Return the probability that each slot's token is chosen, given the sampler's noise."""
        scores = probabilities.log_()
        if self._noise:
            noise = self._noise.peek(level).to(scores.device)
            scores[:, :-1] += self._noise_weight * noise[self._slot_ids.clamp(max=len(noise) - 1)]
        return scores.softmax(1)[:, :-1]


def _drafting_pack(selection: Selection) -> LoadedPack:
    """Return the first pack that drafts with a trained drafter, or else the first that drafts."""
    drafting = (loaded for loaded in selection.packs.values() if loaded.options.drafting)
    return min(drafting, key=lambda loaded: loaded.pack.drafter is None)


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


def _top_k(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return what `topk` would, several times sooner, by looking only in the best blocks."""
    size, block = logits.shape[1], _TOP_K_BLOCK
    padding = max(-size % block, count * block - size)
    blocks = functional.pad(logits, (0, padding), value=-torch.inf).unflatten(1, (-1, block))
    best = blocks.amax(2).topk(count).indices
    values, at = blocks.take_along_dim(best[..., None], 1).flatten(1).topk(count)
    return values, (best.gather(1, at // block) * block + at % block).clamp(max=size - 1)
