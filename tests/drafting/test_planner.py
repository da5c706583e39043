"""The planner on simulated machines, whose times are made up."""

import random

import pytest

from sidevocab.drafting.planner import Costs, Planner
from sidevocab.drafting.tree import Node

CHAIN = [Node(0, max(0, depth - 1), depth, 0.7**depth) for depth in range(16)]


def fast_kernel(): ...
def slow_kernel(): ...


def speed_up(cost_of, acceptance, draft_cost, steps=1500):
    """Return tokens for each unit of time, on a machine that is at times twice as slow."""
    rng, planner = random.Random(0), Planner(Costs([slow_kernel, fast_kernel]))
    tokens = spent = 0
    for step in range(steps):
        load = (1 + step // 100 % 2) * rng.uniform(0.95, 1.05)
        drafts = planner.should_draft
        plan = planner.choose([CHAIN if drafts else CHAIN[:1]])
        accepted = 0
        while accepted < plan.width - 1 and rng.random() < acceptance:
            accepted += 1
        planner.record(plan, [CHAIN], accepted, load * draft_cost * drafts, load * cost_of(plan))
        tokens, spent = tokens + 1 + accepted, spent + draft_cost * drafts + cost_of(plan)
    return tokens / spent


def flat_to_four(plan):
    if plan.width == 1:
        return 1
    return (1.05 if plan.width <= 4 else 2.2) * (1.8 if plan.kernel is slow_kernel else 1)


def test_it_finds_the_best_width_and_kernel():
    best = sum(0.7**depth for depth in range(4)) / (1.05 + 0.1)
    assert speed_up(flat_to_four, 0.7, 0.1) > 0.9 * best


@pytest.mark.parametrize(
    ("cost_of", "acceptance", "draft_cost"),
    [
        (flat_to_four, 0.0, 0.1),
        (lambda plan: plan.width.bit_length(), 0.7, 0.1),
        (flat_to_four, 0.7, 3),
    ],
    ids=["wrong drafts", "dear checks", "dear drafts"],
)
def test_it_loses_next_to_nothing_where_drafting_cant_pay(cost_of, acceptance, draft_cost):
    assert 1 / speed_up(cost_of, acceptance, draft_cost) < 1.03


def test_a_plan_that_is_never_used_keeps_a_cost():
    costs = Costs([fast_kernel])
    costs.passes = 10**7
    assert min(costs.hoped().values()) > 0
