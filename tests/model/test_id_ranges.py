from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from sidevocab.pack.registry import IdRanges


def test_freed_ranges_are_reused_last():
    ranges = IdRanges(100, capacity=30)
    ranges.claim("a", 10), ranges.claim("b", 10)
    ranges.release("a")
    assert ranges.claim("c", 10) == range(120, 130)
    assert ranges.claim("d", 10) == range(100, 110)


def test_a_pack_loaded_alone_always_gets_the_same_ids():
    ranges = IdRanges(100)
    ranges.claim("a", 10), ranges.claim("b", 10)
    ranges.release("a"), ranges.release("b")
    assert ranges.claim("b", 10) == range(100, 110)


def test_loading_and_unloading_keeps_the_width_bounded():
    ranges = IdRanges(100)
    ranges.claim("kept", 1000)
    for _ in range(1000):
        assert ranges.claim("passing", 1000).stop < 20_000
        ranges.release("passing")
        assert ranges.stop == 1100


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.integers(1, 9000)), max_size=40))
def test_ranges_never_overlap_or_move(steps):
    ranges, expected = IdRanges(100), {}
    for name, count in steps:
        if expected.pop(name, None):
            ranges.release(name)
        else:
            expected[name] = ranges.claim(name, count)
            assert len(expected[name]) == count and expected[name].start >= 100
        assert ranges.owned == expected
        for first, second in combinations(expected.values(), 2):
            assert first.stop <= second.start or second.stop <= first.start
