"""A tiny model whose text a drafter can guess, and ways to watch it draft."""

from contextlib import contextmanager
from functools import cache

import pytest
from models import QUICK, domain_documents, tiny_model, tiny_tokenizer

import sidevocab
from sidevocab.generation.planner import Planner


def peaked_model(model_type, tokenizer, **changes):
    """A random model has next to no preferences, so this one's logits are spread out."""
    model = tiny_model(model_type, tokenizer, **changes)
    model.get_output_embeddings().weight.data *= 6
    return model


@cache
def exact_pack():
    tokenizer = tiny_tokenizer("byte_level")
    model, options = peaked_model("llama", tokenizer), {"tokens": 8000, "precision": "float32"}
    return sidevocab.build(
        model, tokenizer, domain_documents(), exact=True, progress=False, **options
    )


@cache
def built_pack():
    tokenizer = tiny_tokenizer("byte_level")
    model, options = peaked_model("llama", tokenizer), QUICK | {"max_cost": 50, "fidelity": False}
    return sidevocab.build(model, tokenizer, domain_documents(), progress=False, **options)


@contextmanager
def always_drafting(width=8):
    """A tiny model is quicker than its drafter, so the planner would rightly give up."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Planner, "should_draft", True)
        patch.setattr(Planner, "choose", lambda *args: width)
        patch.setattr(Planner, "record", lambda *args: None)
        yield


@contextmanager
def pass_widths(model):
    """Yield a list that gets the number of tokens in each forward pass."""
    widths = []
    hook = model.get_input_embeddings().register_forward_hook
    is_running = []
    with (
        model.register_forward_pre_hook(lambda *_: is_running.append(True)),
        model.register_forward_hook(lambda *_: is_running.clear()),
        hook(lambda module, args, rows: widths.append(rows.shape[1]) if is_running else None),
    ):
        yield widths
