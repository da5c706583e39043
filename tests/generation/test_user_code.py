"""Drafting beside a user's hooks, and under Ctrl-C."""

import copy
import sys
from contextlib import nullcontext

import pytest
import torch
from drafts import always_drafting, exact_pack, pass_widths, peaked_model
from models import domain_documents
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

import sidevocab
from sidevocab.generation import patching

LONG = {"max_new_tokens": 30, "min_new_tokens": 30}
PUSH = torch.randn(32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def plain(tokenizer):
    return peaked_model("llama", tokenizer)


@pytest.fixture
def model(plain, tokenizer):
    model = copy.deepcopy(plain)
    sidevocab.wrap(model, tokenizer).load(exact_pack())
    with always_drafting():
        yield model


@pytest.fixture
def inputs(tokenizer):
    return tokenizer(domain_documents(1, seed=3)[0][:40], return_tensors="pt")


def steer(states):
    states[:, -1, :] += PUSH


def steered(states):
    steer(states := states.clone())
    return states


def steer_from_position_30(module, args, kwargs, output):
    output += PUSH * (kwargs["position_ids"][..., None] >= 30) / output.shape[1]


def halve_the_cache(module, args, kwargs, output):
    kwargs["cache"].layers[0].values = kwargs["cache"].layers[0].values / 2


def layer(model):
    return model.model.layers[0]


EDITS = {
    "in place": lambda m: layer(m).register_forward_hook(lambda _, args, out: steer(out)),
    "through .data": lambda m: layer(m).register_forward_hook(lambda _, a, out: steer(out.data)),
    "returned": lambda m: layer(m).register_forward_hook(lambda _, args, out: steered(out)),
    "new tokens only": lambda m: layer(m).register_forward_hook(
        lambda _, args, out: steer(out) if out.shape[1] == 1 else None
    ),
    "late": lambda m: layer(m).register_forward_hook(steer_from_position_30, with_kwargs=True),
    "cache": lambda m: layer(m).register_forward_hook(halve_the_cache, with_kwargs=True),
    "pre-hook": lambda m: layer(m).register_forward_pre_hook(lambda _, args: steered(args[0])),
    "pre-hook in place": lambda m: layer(m).register_forward_pre_hook(lambda _, a: steer(a[0])),
    "keyword": lambda m: layer(m).self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: kwargs.update(hidden_states=steered(kwargs["hidden_states"] * 50)),
        with_kwargs=True,
    ),
    "embedding": lambda m: m.model.embed_tokens.register_forward_hook(lambda _, a, out: steer(out)),
    "logits": lambda m: m.register_forward_hook(lambda _, a, out: setattr(out, "logits", -out[0])),
    "global": lambda m: register_module_forward_hook(
        lambda module, args, out: steer(out) if module is layer(m) else None
    ),
    "global pre-hook": lambda m: register_module_forward_pre_hook(
        lambda module, args: steer(args[0]) if module is layer(m) else None
    ),
}


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("edit", EDITS)
def test_a_hook_that_edits_gives_the_bases_text(model, plain, inputs, edit, mode, caplog):
    unsteered = plain.generate(**inputs, **LONG)
    with EDITS[edit](plain), mode():
        expected = plain.generate(**inputs, **LONG)
    with EDITS[edit](model), mode():
        assert torch.equal(model.generate(**inputs, **LONG), expected)
    assert not torch.equal(expected, unsteered)
    assert "a forward hook edits" in caplog.text


@pytest.mark.parametrize(
    "watch",
    [
        lambda m: layer(m).register_forward_hook(lambda _, args, out: out),
        lambda m: layer(m).register_forward_hook(lambda _, args, out: out.clone()),
        lambda m: layer(m).register_forward_pre_hook(lambda _, *given: given, with_kwargs=True),
        lambda m: m.model.embed_tokens.register_forward_hook(lambda _, a, out: out[:, :, :]),
        lambda m: register_module_forward_hook(lambda *_: None),
    ],
)
def test_a_hook_that_watches_leaves_drafting_on(model, plain, inputs, watch):
    with watch(model), pass_widths(model) as widths:
        output = model.generate(**inputs, **LONG)
    assert max(widths[1:]) > 1
    assert torch.equal(output, plain.generate(**inputs, **LONG))


def test_a_hook_may_remove_itself(model, inputs):
    handle = layer(model).register_forward_hook(lambda *_: handle.remove())
    model.generate(**inputs, **LONG)
    assert not layer(model)._forward_hooks


def test_a_block_that_is_wrapped_to_steer_gives_the_bases_text(model, plain, inputs):
    class Steered(nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, *args, **kwargs):
            return steered(self.block(*args, **kwargs))

    for each in model, plain:
        each.model.layers[0] = Steered(layer(each))
    assert torch.equal(model.generate(**inputs, **LONG), plain.generate(**inputs, **LONG))


def patches_on(model):
    return [
        (vars(module).get("forward"), dict(module._forward_hooks), dict(module._forward_pre_hooks))
        for module in model.modules()
    ]


def test_ctrl_c_at_any_point_of_patching_leaves_the_model_as_it_was(model, inputs):
    layer(model).register_forward_hook(lambda *_: None)
    before, events, stop = patches_on(model), 0, None

    def interrupt(frame, event, arg):  # Python handles a signal as a call begins or ends.
        nonlocal events
        if event in ("call", "c_return") and frame.f_code.co_filename == patching.__file__:
            events += 1
            if events == stop:
                raise KeyboardInterrupt

    def run():
        sys.setprofile(interrupt)
        try:
            model.generate(**inputs, max_new_tokens=4, min_new_tokens=4)
        finally:
            sys.setprofile(None)

    model.generate(**inputs, **LONG)
    run()
    for stop in range(1, events, 7):  # noqa: B007
        events = 0
        with pytest.raises(KeyboardInterrupt):
            run()
        assert patches_on(model) == before


def test_unwrap_removes_what_repeated_interrupts_left(model, plain, inputs, monkeypatch):
    def interrupted():
        if any("forward" in vars(module) for module in model.modules()):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(patching, "remove_patches", interrupted)
        model.generate(**inputs, **LONG)
    assert torch.equal(model(**inputs).logits, plain(**inputs).logits)
    assert patches_on(model.sidevocab.unwrap()) == patches_on(plain)
