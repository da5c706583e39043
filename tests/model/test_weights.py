"""The views of a form, and the networks that turn them into rows."""

import pytest
import torch

from sidevocab import Term
from sidevocab.model.adapter import InitialEmbeddings, SubwordViews
from sidevocab.model.head import NO_ANCHOR
from sidevocab.model.weights import SideWeights

TABLE = torch.randn(10, 4, generator=torch.Generator().manual_seed(0))
TERMS = [
    Term("two forms", forms=((1, 2, 3, 4, 5), (6, 7))),
    Term("partly unknown", forms=((8, "肌"),)),
    Term("unknown", forms=(("肌",),)),
    Term("[CONTROL]", control=True, forms=((2, 9),)),
]
NO_SEEDS = InitialEmbeddings(TABLE[:0], torch.zeros(len(TERMS)))


def embed(ids):
    return TABLE[ids]


def test_a_form_is_seen_by_its_ends_and_its_mean():
    subwords = SubwordViews(TERMS, embed, NO_SEEDS, anchored=True)
    views = subwords.at(torch.arange(len(subwords)))
    assert torch.equal(views[:3, :4], TABLE[torch.tensor([[1, 2, 4, 5], [6, 7, 6, 7], [8] * 4])])
    torch.testing.assert_close(views[0, 4], TABLE[1:6].mean(0))
    assert not views[3].any()
    assert subwords.anchors.tolist() == [1, 6, NO_ANCHOR, NO_ANCHOR, NO_ANCHOR]
    assert subwords.stand_ins.tolist() == [5, 7, 8, 0, 9]


def test_views_move_towards_their_own_terms_seed():
    initial = InitialEmbeddings(TABLE[[0, 9]], torch.tensor([0.5, 0, 1, 0]))
    plain = SubwordViews(TERMS, embed, NO_SEEDS, anchored=False)
    seeded = SubwordViews(TERMS, embed, initial, anchored=False)
    before, after = plain.at(torch.arange(5)), seeded.at(torch.arange(5))
    torch.testing.assert_close(after[:2], (before[:2] + TABLE[0]) / 2)
    assert torch.equal(after[3], TABLE[9].expand(5, -1))
    assert torch.equal(after[[2, 4]], before[[2, 4]])
    assert torch.equal(seeded.by_term(), after[[0, 2, 3, 4], 4])


@pytest.mark.filterwarnings("error:Dynamo")
@pytest.mark.parametrize("table", ["full", "clusters"])
def test_input_rows_compile_as_one_graph_for_any_length(table):
    initial = InitialEmbeddings(TABLE[:1], torch.tensor([0.5, 0, 0, 0]))
    weights = SideWeights.initial(TERMS, initial, TABLE, embed, 4, table)
    subwords = weights.subword_views(TERMS, embed, anchored=True)
    compiled = torch.compile(
        weights.input_embeddings, backend="eager", fullgraph=True, dynamic=True
    )
    for forms in (torch.arange(3), torch.arange(12) % 5):
        assert torch.equal(compiled(subwords, forms), weights.input_embeddings(subwords, forms))


@pytest.mark.parametrize(
    ("table", "compact"), [("full", False), ("full", True), ("clusters", False), ("none", False)]
)
@pytest.mark.parametrize("noise", [0.01, 3.0])
@torch.no_grad()
def test_a_tied_head_has_the_input_rows_up_to_a_limit_on_their_length(table, compact, noise):
    torch.manual_seed(0)
    weights = SideWeights.initial(TERMS, NO_SEEDS, TABLE, embed, 4, table, compact=compact)
    for parameter in weights.parameters():
        parameter += noise * torch.randn_like(parameter)
    weights.set_head_units(torch.randn(20, 4) * torch.arange(1, 5))
    subwords = weights.subword_views(TERMS, embed, anchored=False)
    weights.tie_head(subwords)
    rows = weights.fold(subwords)
    expected = rows.inputs - weights.embedding_mean
    if noise > 1:
        expected *= 1.5 * weights.embedding_spread / expected.square().mean().sqrt()
    torch.testing.assert_close(rows.outputs, expected)
