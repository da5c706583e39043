"""The side logits of a running model, and the plain head that training and export fold."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from sidevocab.model.head import NO_ANCHOR, LinearHead, SideEmbeddings, fold_anchors, side_logits

BASE_IDS = 7


def random_head(ids, width, generator):
    weight = torch.randn(ids, width, generator=generator)
    return LinearHead(weight, torch.randn(ids, generator=generator))


def apply(head, hidden):
    return functional.linear(hidden, head.weight, head.bias)


@pytest.mark.parametrize("centered", [False, True])
@given(
    anchors=st.lists(st.just(NO_ANCHOR) | st.integers(0, BASE_IDS - 1), min_size=1, max_size=8),
    batch=st.lists(st.integers(1, 3), max_size=2),
    width=st.integers(1, 9),
    seed=st.integers(0, 2**32),
)
def test_a_folded_head_gives_the_side_logits(centered, anchors, batch, width, seed):
    generator = torch.Generator().manual_seed(seed)
    base, own = random_head(BASE_IDS, width, generator), random_head(len(anchors), width, generator)
    hidden = torch.randn(*batch, width, generator=generator)
    center = torch.randn(width, generator=generator) if centered else None
    own_input = hidden - center if centered else hidden

    folded = fold_anchors(base, own, torch.tensor(anchors), center)
    for any_free in {True, NO_ANCHOR in anchors}:
        expected = side_logits(
            own_input, apply(base, hidden), own, torch.tensor(anchors), any_free=any_free
        )
        torch.testing.assert_close(apply(folded, own_input), expected, atol=1e-4, rtol=1e-4)


def test_a_side_logit_starts_from_its_anchor_or_from_the_mean():
    own = LinearHead(torch.tensor([[1.0], [2.0]]), torch.tensor([-10.0, -20.0]))
    hidden, base_logits = torch.tensor([0.5]), torch.tensor([1.0, 2.0, 9.0])
    logits = side_logits(hidden, base_logits, own, torch.tensor([1, NO_ANCHOR]))
    assert logits.tolist() == [2 + 0.5 - 10, 4 + 1 - 20]


@pytest.mark.parametrize("field", ["inputs", "outputs", "bias"])
@pytest.mark.parametrize("value", [1e5, -1e5, torch.nan])
def test_rows_that_would_not_be_finite_in_a_dtype_dont_fit_it(field, value):
    ids = torch.zeros(2, dtype=torch.long)
    rows = SideEmbeddings(torch.ones(2, 3), torch.ones(2, 3), torch.ones(2), ids, ids)
    assert rows.fit_in(torch.float16) and rows.for_head(0, 1.0).fit_in(torch.float16)
    spoiled = getattr(rows, field).clone()
    spoiled.view(-1)[1] = value
    assert not replace(rows, **{field: spoiled}).fit_in(torch.float16)
