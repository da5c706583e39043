"""Choosing how much of a draft to check, from its confidence and the measured cost of checking."""

from collections import deque
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from torch.nn import functional

from sidevocab.drafting.kernels import Kernel
from sidevocab.drafting.tree import Tree

_WIDTHS = 2, 4, 8, 16
_SAMPLES = 5
_COST_PER_TOKEN = 0.03  # These three are guesses that stand until a plan has been timed.
_COST_OF_NEW_KERNEL = 0.95
_COST_PER_KERNEL = 0.2
_AGING = 0.999  # A plan that isn't used looks a little cheaper with each pass, until it is retried.
_MOST_AGE = 5000
_CALIBRATION_PASSES = 3

_MEMORY = 0.9
_PRIOR_TOKENS = 2.0
_REST_STEPS = 12, 200


class Plan(NamedTuple):
    """How to run one pass: on how many tokens of each row, and with which kernel."""

    width: int
    kernel: Kernel


PLAIN = Plan(1, functional.linear)


class Costs:
    """How long each plan takes on one model and batch size, with a plain step as the unit.

    They are ratios, so they hold as the context grows and as the machine gets busy.
    """

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        undrafted = {Plan(1, kernel): _COST_OF_NEW_KERNEL for kernel in kernels} | {PLAIN: 1.0}
        guesses = undrafted | {
            Plan(width, kernel): 1 + _COST_PER_TOKEN * width + _COST_PER_KERNEL * rank
            for width in _WIDTHS
            for rank, kernel in enumerate(kernels)
        }
        self._samples = {plan: deque([guess], _SAMPLES) for plan, guess in guesses.items()}
        self._timed_at = dict.fromkeys(guesses, 0)
        self.passes = 0

    def of(self, plan: Plan) -> float:
        """Return the measured cost of `plan`."""
        return median_low(self._samples[plan])

    def is_known(self, plan: Plan) -> bool:
        """Return whether measurements outweigh the guess. A plan's first pass is often slow."""
        return plan == PLAIN or len(self._samples[plan]) > 2

    def undrafted(self) -> float:
        """Return the cost of the quickest known pass without a draft."""
        plans = (plan for plan in self._samples if plan.width == 1 and self.is_known(plan))
        return min(map(self.of, plans))

    def hoped(self) -> dict[Plan, float]:
        """Return each plan's cost, with the benefit of the doubt for old measurements."""
        return {
            plan: self.of(plan) * _AGING ** min(self.passes - timed_at, _MOST_AGE)
            for plan, timed_at in self._timed_at.items()
        }

    def record(self, plan: Plan, cost: float) -> None:
        """Add a measurement."""
        self.passes += 1
        self._samples[plan].append(cost)
        self._timed_at[plan] = self.passes


class Planner:
    """Plans the passes of one call of `generate`, and stops drafting while that doesn't pay.

    Args:
        costs: What earlier calls have measured. This one adds to it.
    """

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._step_seconds: deque[float] = deque(maxlen=3)
        self._calibration = 0 if costs.passes else _CALIBRATION_PASSES
        self._rest = 0
        self._next_rest = _REST_STEPS[0]
        self._expected = self._accepted = 0.0
        self._gain = _PRIOR_TOKENS  # In steps: a fading sum of what drafting has saved.
        self.tree_size = _WIDTHS[-1]

    @property
    def should_draft(self) -> bool:
        """Whether the next pass gets a draft."""
        return not (self._calibration or self._rest)

    def choose(self, trees: Sequence[Tree]) -> Plan:
        """Return the plan that promises the most tokens for its time. Each row has a tree."""
        if self._calibration:
            return PLAIN
        trust = (self._accepted + _PRIOR_TOKENS) / (self._expected + _PRIOR_TOKENS)
        largest = max(map(len, trees))
        tokens = {
            width: 1 + trust * _expected_drafts(trees, width)
            for width in (1, *_WIDTHS)
            if width // 2 < largest
        }
        costs = {
            plan: cost
            for plan, cost in self._costs.hoped().items()
            # A call's first pass sets the scale of the rest.
            if plan.width in tokens and (self._step_seconds or self._costs.is_known(plan))
        }
        return max(costs, key=lambda plan: tokens[plan.width] / costs[plan])

    def record(
        self,
        plan: Plan,
        trees: Sequence[Tree],
        accepted: float,
        draft_seconds: float,
        pass_seconds: float,
    ) -> None:
        """Learn from a pass, in which a row accepted so many drafts on average."""
        if self._step_seconds and not self._calibration:
            self._costs.record(plan, pass_seconds / median_low(self._step_seconds))
        if self._costs.is_known(plan):
            self._step_seconds.append(pass_seconds / self._costs.of(plan))
        if not self.should_draft:
            self._calibration, self._rest = max(0, self._calibration - 1), max(0, self._rest - 1)
            return
        self._expected = _MEMORY * self._expected + _expected_drafts(trees, plan.width)
        self._accepted = _MEMORY * self._accepted + accepted
        spent = self._costs.of(plan) + draft_seconds / median_low(self._step_seconds)
        self._gain = _MEMORY * self._gain + 1 + accepted - spent / self._costs.undrafted()
        self.tree_size = min(max(4 * plan.width, _WIDTHS[-2]), _WIDTHS[-1])
        if self._gain < -_PRIOR_TOKENS / 4:
            # The longer it has failed, the longer it waits before it tries again.
            self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, _REST_STEPS[1])
        elif self._gain > _PRIOR_TOKENS:
            self._next_rest = _REST_STEPS[0]


def _expected_drafts(trees: Sequence[Tree], width: int) -> float:
    return sum(node.probability for tree in trees for node in tree[1:width]) / len(trees)
