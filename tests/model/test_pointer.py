import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sidevocab import Term
from sidevocab.model.pointer import Pointer
from sidevocab.model.pointer_features import Context, TermTable, suffix_match_lengths

FORMS = {12: (1, 2), 13: (1, 2, 3), 14: (4, 5, 6), 15: (7, 1)}
WIDTH = 16
TERMS = {token_id: Term(str(token_id)) for token_id in FORMS}
NO_WORDS = list(range(12)), [False] * 12, [False] * 12

sequences = st.lists(st.integers(0, WIDTH - 1), min_size=1, max_size=50)


def table_of(written=FORMS):
    return TermTable(FORMS, list(written), torch.device("cpu"), TERMS, NO_WORDS)


def random_pointer(seed):
    generator = torch.Generator().manual_seed(seed)
    return Pointer(*(torch.randn(m.shape, generator=generator) / 8 for m in Pointer.zeros()))


def random_log_probs(count, seed):
    logits = 3 * torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))
    return logits.log_softmax(1)


def corrected(ids, log_probs, pointer=None, table=None):
    """The distribution after the last of `ids`."""
    table = table or table_of()
    context = Context(table, torch.tensor([ids]))
    found = context.candidates(torch.tensor([len(ids) - 1]), log_probs[None])
    return (pointer or Pointer.zeros()).correct(found, log_probs[None], table)[0].exp()


def from_odds(odds):
    known = torch.full((WIDTH,), 1e-9).index_put(
        (torch.tensor(list(odds)),), torch.tensor(list(odds.values()))
    )
    return (known / known.sum()).log()


@given(sequences, st.integers(0, 99))
def test_scoring_a_whole_text_agrees_with_generating_it_step_by_step(ids, seed):
    pointer, log_probs = random_pointer(seed), random_log_probs(len(ids), seed)
    found = Context(table_of(), torch.tensor([ids])).candidates(torch.arange(len(ids)), log_probs)
    whole = pointer.correct(found, log_probs, table_of())
    steps = [corrected(ids[: end + 1], log_probs[end], pointer) for end in range(len(ids))]
    torch.testing.assert_close(whole.exp(), torch.stack(steps), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(whole.exp().sum(1), torch.ones(len(ids)), atol=1e-3, rtol=0)

    targets = torch.tensor([*ids[1:], 0])
    rows = torch.arange(len(ids))
    nll = pointer.nll(found, targets, log_probs[rows, targets], table_of().is_generated(targets))
    torch.testing.assert_close(nll, -whole[rows, targets], atol=1e-4, rtol=1e-4)


@given(st.lists(st.integers(0, WIDTH - 1), min_size=24, max_size=24), st.integers(0, 99))
def test_the_rows_of_a_batch_are_independent(ids, seed):
    pointer, log_probs = random_pointer(seed), random_log_probs(3, seed)
    batch = torch.tensor(ids).view(3, 8)
    found = Context(table_of(), batch).candidates(torch.full((3,), 7), log_probs)
    alone = [corrected(row.tolist(), log_probs[i], pointer) for i, row in enumerate(batch)]
    together = pointer.correct(found, log_probs, table_of()).exp()
    torch.testing.assert_close(together, torch.stack(alone), atol=1e-4, rtol=1e-3)


@given(sequences, st.integers(0, 99), st.sets(st.sampled_from(list(FORMS))))
def test_a_term_that_may_not_be_written_never_is(ids, seed, written):
    silent = [token_id for token_id in FORMS if token_id not in written]
    log_probs = random_log_probs(1, seed)[0].index_fill(0, torch.tensor(silent).long(), -torch.inf)
    after = corrected(ids, log_probs.log_softmax(0), random_pointer(seed), table_of(written))
    assert not after[silent].any() and after.sum() == pytest.approx(1, abs=1e-3)


def test_a_term_in_the_context_takes_the_place_of_its_first_piece():
    odds = from_odds({4: 0.8, 9: 0.2})
    assert corrected([0, 14, 8], odds)[14] > 0.05
    assert corrected([0, 15, 8], odds)[14] < 1e-6


def test_a_read_only_term_is_spelled_out_to_its_end():
    odds, reader = from_odds({9: 0.6, 10: 0.4}), table_of(written=())
    assert corrected([0, 8, 14, 11, 8, 4, 5], odds, table=reader)[6] > 0.02
    assert corrected([0, 8, 15, 11, 8, 4, 5], odds, table=reader)[6] < 1e-6


def test_text_that_no_term_bears_on_is_left_alone():
    odds = from_odds({9: 0.6, 10: 0.4})
    torch.testing.assert_close(corrected([0, 8, 9, 8], odds, random_pointer(0)), odds.exp())


@given(sequences, st.integers(0, 99))
def test_padding_on_the_left_changes_nothing(ids, seed):
    ids, pointer = [max(1, token_id) for token_id in ids], random_pointer(seed)
    log_probs = random_log_probs(1, seed)[0].index_fill(0, torch.tensor(0), -50).log_softmax(0)
    padded = corrected([0] * 40 + ids, log_probs, pointer)
    torch.testing.assert_close(padded, corrected(ids, log_probs, pointer), atol=1e-4, rtol=1e-3)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=20), st.integers(1, 6))
def test_a_suffix_match_stops_at_a_difference_the_limit_or_the_start(ids, limit):
    def length(position, end):
        lengths = range(min(limit, position, end) + 1)
        return max(n for n in lengths if ids[position - n : position] == ids[end - n : end])

    ends = range(1, len(ids) + 1)
    found = suffix_match_lengths(torch.tensor([ids]), torch.tensor(ends), limit)
    assert found.tolist() == [[length(at, end) for at in range(len(ids))] for end in ends]
