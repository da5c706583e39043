"""One model for each quirk, against a resized copy. benchmarks/architectures.py sweeps them all."""

import pickle

import pytest
import torch
from architectures import Result, Status, check_architecture, render_page
from shrinking import character_tokenizer, shrunk_model

import sidevocab
from sidevocab.building.teacher import FrozenModel
from sidevocab.errors import UnsupportedModelError
from sidevocab.model import architectures
from sidevocab.model.router import Router
from sidevocab.model.view import ModelView


@pytest.mark.parametrize(
    ("kind", "model_type", "changes"),
    [
        ("causal", "llama", {}),  # The loss reshapes by the config's size,
        ("masked", "distilbert", {}),  # or by the logits' own,
        ("masked", "xlm", {}),  # or by n_words.
        ("causal", "gemma", {}),  # The embedding scales,
        ("causal", "biogpt", {}),
        ("causal", "inkling_text", {}),  # or normalises.
        ("causal", "cohere", {}),  # Logits are scaled,
        ("causal", "dory", {}),
        ("causal", "granite", {"logits_scaling": 8.0}),
        ("causal", "gemma2", {"final_logit_softcapping": 3.0}),  # or capped.
        ("masked", "bart", {"scale_embedding": True}),  # An outside bias, and shared tables.
        ("masked", "esm", {}),
        ("causal", "gemma4_text", {}),  # A second table.
        ("causal", "deepseek_v4", {}),
        ("causal", "mllama", {}),  # The embedding has more rows than the head,
        ("causal", "moshi", {}),
        ("masked", "rembert", {}),  # or another width.
        ("masked", "reformer", {}),
        ("masked", "deberta-v2", {"legacy": True}),
    ],
)
def test_a_wrapped_model_equals_a_resized_one(kind, model_type, changes):
    assert check_architecture(kind, model_type, **changes) == Result(Status.right)


@pytest.mark.parametrize(
    ("kind", "model_type", "changes"),
    [
        ("masked", "mobilebert", {}),  # The head is never called.
        ("masked", "deberta-v2", {"legacy": False}),  # An accessor returns something else.
        ("masked", "perceiver", {}),
        ("masked", "ibert", {}),
        ("causal", "gemma3n_text", {}),  # It drops ids beyond its second table before any hook.
        ("masked", "bart", {"tie_word_embeddings": False}),  # Three tables that differ.
        ("causal", "inkling_text", {"unpadded_vocab_size": 100}),  # Logits are cut after the head.
    ],
)
def test_a_model_that_cannot_be_served_is_refused(kind, model_type, changes):
    assert check_architecture(kind, model_type, **changes).status is Status.refused


def test_a_refusal_carries_its_reason_even_to_another_process():
    with pytest.raises(UnsupportedModelError) as caught:
        ModelView(shrunk_model("masked", "ibert"), character_tokenizer())
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.reason == "its token embedding is a QuantEmbedding"
    assert str(error) == str(caught.value) and error.reason in str(error)


def test_a_second_table_that_is_not_known_is_refused(monkeypatch):
    monkeypatch.setattr(architectures, "_ID_TABLES", ())
    assert check_architecture("causal", "gemma4_text").status is Status.refused


def test_the_sweep_sees_a_fault_that_the_self_check_misses(monkeypatch):
    after_head = Router.after_head
    monkeypatch.setattr(
        Router, "after_head", lambda self, head, args, out: after_head(self, head, (-args[0],), out)
    )
    result = check_architecture("causal", "llama")
    assert result.status is Status.wrong
    assert (
        "| llama (causal) |" in render_page({("causal", "llama"): result}).partition("## Wrong")[2]
    )


def test_a_head_that_does_more_than_multiply_is_not_trained_as_if_it_did_not():
    FrozenModel(ModelView(shrunk_model("causal", "ergo"), character_tokenizer()), torch.float32)
    with pytest.raises(UnsupportedModelError, match="plain matrix product"):
        FrozenModel(ModelView(shrunk_model("causal", "dory"), character_tokenizer()), torch.float32)


def test_an_outside_bias_keeps_its_shape_and_is_given_back():
    model, tokenizer = shrunk_model("masked", "bart"), character_tokenizer()
    bias = model.final_logits_bias
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(sidevocab.Pack.from_terms(model, tokenizer, ["apixaban"]))
    assert model(torch.tensor([[5, 6, 7]])).logits.shape[-1] == len(vocab.tokenizer)
    assert model.state_dict()["final_logits_bias"].shape == bias.shape
    assert vocab.unwrap().final_logits_bias is bias


def test_an_outside_bias_is_padded_in_a_compiled_model_too():
    model, tokenizer = shrunk_model("masked", "esm").eval(), character_tokenizer()
    sidevocab.wrap(model, tokenizer).load(sidevocab.Pack.from_terms(model, tokenizer, ["apixaban"]))
    torch.compiler.reset()
    ids, compiled = torch.tensor([[5, 6, 7]]), torch.compile(model, backend="eager")
    torch.testing.assert_close(compiled(ids).logits, model(ids).logits)
