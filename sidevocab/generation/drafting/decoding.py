"""The decoding loop: draft, check in one pass, and choose each token as `generate` would.

A draft never decides a token. It only says which logits to compute ahead, so every processor,
stopping criterion and streamer sees just what it would see without drafting.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer

from sidevocab.generation.drafting.noise import GumbelNoise
from sidevocab.generation.drafting.planner import Planner
from sidevocab.generation.drafting.runner import Predictions, Runner
from sidevocab.generation.drafting.tree import DraftSource, Node, Tree, TreeBuilder


class Row:
    """One sequence of a batch, which moves on at its own pace.

    Args:
        ids: (1, length), its prompt, with any padding.
        processors: Its logits processors.
        criteria: When it stops.
        config: The call's settings.
        streamer: Is given each new token.
        context_length: The most positions that the model has, if it has a limit.

    Attributes:
        scores: The processed logits of each new token, if `config` asks for them.
        logits: The raw ones, likewise.
        path: The nodes of its last tree that it has passed.
    """

    def __init__(
        self,
        ids: Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
        streamer: BaseStreamer | None,
        context_length: int | None,
    ) -> None:
        self._last_drafted = min(config.max_length, context_length or config.max_length)
        self.ids, self.is_finished = ids, False
        self._processors, self._criteria = processors, criteria
        self._config, self._streamer = config, streamer
        is_dict = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if is_dict and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if is_dict and config.output_logits else None
        self._noise: GumbelNoise | None = None
        self._builder: TreeBuilder | None = None
        self._root = Node(0)
        self.path: list[int] = []

    def start(
        self,
        ids: Sequence[range],
        source: DraftSource | None,
        prompt: Sequence[int],
        logits: Tensor,
        hidden: Tensor,
        seed: int | None = None,
    ) -> None:
        """Choose the first token, and get ready to draft with `source` if there is one.

        Args:
            ids: Those of the base, and of each of its packs.
            source: The drafter of its packs.
            prompt: Its ids without padding.
            logits: (1, vocabulary), the model's after the prompt. Later ones are cut to its width.
            hidden: (1, head width), the input of the head there.
            seed: For sampling. By default it is drawn from the global generator.
        """
        config, self._width = self._config, logits.shape[1]
        if config.do_sample:
            self._noise = GumbelNoise(self._width, ids, self.ids.device, seed)
        if source:
            self._builder = TreeBuilder(source, prompt, self._noise, config.temperature or 1.0)
        self.follow([Node(int(self.ids[0, -1]))], logits, hidden)

    def draft(self, size: int, *, branching: bool) -> Tree:
        """Return a tree of at most `size` nodes, which stays within the length limits."""
        depth = min(size, self._last_drafted - self.ids.shape[1]) - 1
        if self.is_finished or depth < 1 or not self._builder:
            return [self._root]
        return self._builder.build(self._hidden, size, depth, branching=branching)

    def follow(self, tree: Tree, logits: Tensor, hidden: Tensor) -> None:
        """Choose tokens until one isn't in the tree."""
        children = {(node.parent, node.token): i for i, node in enumerate(tree) if node.depth}
        self.path = []
        index: int | None = 0
        while index is not None and not self.is_finished:
            self.path.append(index)
            self._hidden, self._root = hidden[index], Node(self._choose(logits[index]))
            index = children.get((index, self._root.token))
        if self._builder and not self.is_finished and self._builder.has_drafted:
            self._builder.observe(tree, logits[: len(tree), : self._width], self.path[-1])

    def _choose(self, raw: Tensor) -> int:
        logits = raw[None, : self._width].to(self.ids.device, torch.float32, copy=True)
        scores = self._processors(self.ids, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        # Softmax first, so that scores that give no distribution are refused as they always are.
        best = (scores.log_softmax(1) + self._noise.pop() if self._noise else scores).max(1)
        if self._noise and best.values.isnan():
            raise RuntimeError("The logits leave no token to sample: they are all -inf, or NaN.")
        self.ids = torch.cat([self.ids, best.indices[:, None]], dim=1)
        self.is_finished = bool(self._criteria(self.ids, self.scores))
        if self._streamer is not None:
            self._streamer.put(best.indices.cpu())
        token = int(best.indices)
        if self._builder:
            self._builder.append(token)
        return token


class TreeChecker(Protocol):
    """A model with the cache of a batch, as `Verifier` describes."""

    runner: Runner
    branching: bool

    def check(self, trees: Sequence[Tree]) -> Predictions: ...

    def keep(self, paths: Sequence[Sequence[int]]) -> None: ...


def step(rows: Sequence[Row], verifier: TreeChecker, planner: Planner) -> None:
    """Run one pass, which gives each unfinished row at least one token unless a hook spoils it.

    Args:
        rows: The batch. Each row must have chosen its first token.
        verifier: The model, which has read the prompts.
        planner: Chooses the width of the pass.
    """
    runner = verifier.runner
    size = planner.tree_size if planner.should_draft and runner.takes_drafts() else 1
    trees = runner.without_user_hooks(
        lambda: [row.draft(size, branching=verifier.branching) for row in rows]
    )
    running = [tree for tree, row in zip(trees, rows, strict=True) if not row.is_finished]
    width = planner.choose(running, len(rows))
    logits, hidden = verifier.check([tree[:width] for tree in trees])
    if runner.is_edited and logits.shape[1] > 1:  # A hook has begun to edit, at a draft's position.
        verifier.keep([[] for _ in rows])
        return

    try:
        for index, row in enumerate(rows):
            row.follow(trees[index][:width], logits[index], hidden[index])
    finally:  # A streamer may raise to cancel, and a user's cache must not keep the drafts.
        verifier.keep([row.path for row in rows])
    if size > 1:
        accepted = sum(len(row.path) for row in rows) / len(running) - 1
        planner.record(running, len(rows), width, accepted)
    else:
        planner.rest()
