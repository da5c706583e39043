import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidevocab.evaluation.stats import PairedLoss, percent

LOSS = st.floats(min_value=1, max_value=100)
PASSAGES = st.lists(st.tuples(LOSS, LOSS), min_size=2, max_size=20)


def test_a_percentage_has_two_places_and_is_0_of_nothing():
    assert percent(1, 3) == 33.33
    assert percent(1, 0) == 0


def test_the_cost_is_that_of_the_summed_loss_and_not_a_mean_over_passages():
    assert PairedLoss(base=[10, 90], pack=[20, 90], groups=[0, 1]).cost == 10
    assert PairedLoss(base=[10, 90], pack=[10, 85], groups=[0, 1]).cost == -5


def test_with_equal_base_losses_the_standard_error_is_that_of_a_mean():
    loss = PairedLoss(base=[100] * 3, pack=[100, 103, 106], groups=[0, 1, 2])
    assert loss.standard_error == pytest.approx(3 / 3**0.5, abs=0.005)


def test_the_interval_covers_90_percent():
    rises = [-10, 10] * 200  # The mean has a standard error of 0.5.
    loss = PairedLoss([100] * 400, [100 + rise for rise in rises], groups=range(400))
    assert loss.interval == pytest.approx((-1.645 * 0.5, 1.645 * 0.5), abs=0.1)


def test_an_interval_needs_two_groups_with_a_loss():
    assert PairedLoss(base=[10, 20], pack=[11, 25], groups=[7, 7]).interval is None
    assert PairedLoss(base=[10, 0], pack=[11, 0], groups=[0, 1]).interval is None
    assert PairedLoss(base=[10, 20], pack=[11, 25], groups=[0, 1]).interval == (10, 25)


@given(PASSAGES)
def test_repeating_passages_within_their_groups_adds_no_certainty(passages):
    base, pack = zip(*passages, strict=True)
    groups = tuple(range(len(passages)))
    once, twice = PairedLoss(base, pack, groups), PairedLoss(base * 2, pack * 2, groups * 2)
    assert twice.cost == pytest.approx(once.cost, abs=0.011)
    assert twice.standard_error == pytest.approx(once.standard_error, abs=0.011)
    assert twice.interval == once.interval
