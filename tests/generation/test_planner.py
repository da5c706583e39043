"""The planner on simulated drafts, whose acceptance is made up."""

import random

import pytest

from sidevocab.generation.drafts import Node
from sidevocab.generation.planner import Costs, Planner

CHAIN = [Node(0, max(0, depth - 1), depth, 0.7**depth) for depth in range(8)]


def speed_up(costs, acceptance, rows=1, steps=1500):
    """Return each row's tokens for the time of a plain step."""
    rng, planner, trees = random.Random(0), Planner(costs), [CHAIN] * rows
    tokens = spent = 0
    for _ in range(steps):
        if not planner.should_draft:
            planner.rest()
            tokens, spent = tokens + 1, spent + 1
            continue
        width, accepted = planner.choose(trees, rows), 0
        while accepted < width - 1 and rng.random() < acceptance:
            accepted += 1
        planner.record(trees, rows, width, accepted)
        tokens += 1 + accepted
        spent += costs.of_pass(rows, width) + costs.of_drafting(rows, 7 * rows)
    return tokens / spent


def test_it_finds_the_best_width():
    best = sum(0.7**depth for depth in range(4)) / (1 + 3 * 0.15 + 7 * 0.01)
    assert speed_up(Costs(token=0.15, level=0.01), 0.7) > 0.95 * best


@pytest.mark.parametrize(
    ("costs", "acceptance", "rows"),
    [
        (Costs(token=0.05, level=0.02), 0.0, 1),
        (Costs(token=1.0, level=0.02), 0.7, 1),
        (Costs(token=0.05, level=0.5), 0.7, 1),
        (Costs(token=0.3, level=0.05), 0.7, 16),
    ],
    ids=["wrong drafts", "dear checks", "dear drafts", "many rows"],
)
def test_it_loses_next_to_nothing_where_drafting_cant_pay(costs, acceptance, rows):
    assert 1 / speed_up(costs, acceptance, rows) < 1.03


def test_a_batch_that_keeps_the_processor_busy_is_never_drafted_for():
    costs = Costs(token=0.033, level=0.06)
    assert [Planner(costs, rows).should_draft for rows in (1, 2, 8)] == [True, True, False]
