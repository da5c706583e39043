"""Choosing how much of a draft to check, from its confidence and the cost of checking it.

A pass's width changes its rounding. So that a call is repeatable, the choice depends only on the
text so far, and never on a clock or on an earlier call.
"""

from collections.abc import Sequence

from sidevocab.generation.drafting.costs import Costs
from sidevocab.generation.drafting.tree import Tree

_WIDTHS = 1, 2, 4, 8, 12, 16, 24, 32
_MEMORY = 0.9
_PRIOR_TOKENS = 2.0
_SMALL_DRAFT_TOKENS = 1.8
_REST_STEPS = 12, 200


class Planner:
    """Plans the passes of one call of `generate`, and stops drafting while that doesn't pay.

    Args:
        costs: Those of the model.
        rows: About how many rows a pass has.

    Attributes:
        tree_size: How many nodes the next draft may have.
    """

    def __init__(self, costs: Costs, rows: int = 1) -> None:
        self._costs = costs
        # In a batch that keeps the processor busy, even to try drafts would cost too much.
        small_draft = costs.of_pass(rows, 4) + costs.of_drafting(rows, 2 * rows)
        self._can_pay = rows == 1 or small_draft < _SMALL_DRAFT_TOKENS
        self._rest = 0
        self._next_rest = _REST_STEPS[0]
        self._expected = self._accepted = 0.0
        self._gain = _PRIOR_TOKENS  # In steps: a fading sum of what drafting has saved.
        self.tree_size = _WIDTHS[-1]

    @property
    def should_draft(self) -> bool:
        """Whether the next pass gets a draft."""
        return self._can_pay and not self._rest

    def choose(self, trees: Sequence[Tree], rows: int) -> int:
        """Return the width that promises the most tokens for its time.

        Args:
            trees: The draft of each unfinished row.
            rows: How many rows the pass has, with the finished ones.
        """
        trust = (self._accepted + _PRIOR_TOKENS) / (self._expected + _PRIOR_TOKENS)
        largest = max(map(len, trees))

        def speed(width: int) -> float:
            return (1 + trust * _expected_drafts(trees, width)) / self._costs.of_pass(rows, width)

        return max(sorted({min(width, largest) for width in _WIDTHS}), key=speed)

    def record(self, trees: Sequence[Tree], rows: int, width: int, accepted: float) -> None:
        """Learn from a drafted step, in which a row accepted so many drafts on average."""
        self._expected = _MEMORY * self._expected + _expected_drafts(trees, width)
        self._accepted = _MEMORY * self._accepted + accepted
        levels = sum(max(1, *(node.depth for node in tree)) for tree in trees)
        spent = self._costs.of_pass(rows, width) + self._costs.of_drafting(rows, levels)
        self._gain = _MEMORY * self._gain + 1 + accepted - spent
        self.tree_size = min(max(4 * width, _WIDTHS[-2]), _WIDTHS[-1])
        if self._gain < -_PRIOR_TOKENS / 4:
            # The longer it has failed, the longer it waits before it tries again.
            self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, _REST_STEPS[1])
        elif self._gain > _PRIOR_TOKENS:
            self._next_rest = _REST_STEPS[0]

    def rest(self) -> None:
        """Count a step that had no draft."""
        self._rest = max(0, self._rest - 1)


def _expected_drafts(trees: Sequence[Tree], width: int) -> float:
    return sum(node.probability for tree in trees for node in tree[1:width]) / len(trees)
