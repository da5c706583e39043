import copy
import re

import pytest
import torch
from models import FORMAT_1, tiny_model
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import sidevocab
from sidevocab import Pack
from sidevocab.errors import WrongBaseError
from sidevocab.model.view import ModelView
from sidevocab.pack.fingerprint import BaseFingerprint


def with_noise(model, name):
    changed = copy.deepcopy(model)
    weight = changed.get_parameter(name).data
    weight += 0.05 * (weight.abs().mean() + 0.01) * torch.randn_like(weight).sign()
    return changed


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"num_hidden_layers": 5}),
        ("gpt2", {}),
        ("mixtral", {"num_local_experts": 2}),
        ("bert", {"auto": AutoModelForMaskedLM}),
    ],
)
def test_a_change_to_any_one_parameter_is_noticed(tokenizer, model_type, options):
    model = tiny_model(model_type, tokenizer, **options)
    base = BaseFingerprint.of(ModelView(model, tokenizer))
    for dtype in (torch.bfloat16, torch.float16):
        base.check(ModelView(copy.deepcopy(model).to(dtype), tokenizer))
    for name, _ in model.named_parameters():
        with pytest.raises(WrongBaseError, match="other weights"):
            base.check(ModelView(with_noise(model, name), tokenizer), base)


def test_a_lora_makes_another_base_once_it_is_merged(model, tokenizer):
    pack = Pack.from_terms(model, tokenizer, ["apixaban"])
    config = LoraConfig(target_modules=["k_proj"], layers_to_transform=[1], init_lora_weights=False)
    adapted = get_peft_model(model, config)
    pack.manifest.base.check(ModelView(adapted, tokenizer))
    with pytest.raises(WrongBaseError, match=re.escape("layers.1.self_attn.k_proj")):
        sidevocab.wrap(adapted.merge_and_unload(), tokenizer).load(pack)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_base_that_was_quantised_and_expanded_is_the_same(tokenizer, bits):
    model = tiny_model("llama", tokenizer, hidden_size=128, num_hidden_layers=8)
    pack = Pack.from_terms(model, tokenizer, ["apixaban"])
    for weight in (parameter.data for parameter in model.parameters() if parameter.ndim == 2):
        blocks = weight.view(-1, 32)
        step = blocks.abs().amax(1, keepdim=True).clamp(min=1e-9) / (2 ** (bits - 1) - 1)
        blocks.copy_((blocks / step).round() * step)
    assert sidevocab.wrap(model, tokenizer).load(pack) == "default"


def test_format_1_is_checked_on_its_samples_and_a_merge_on_those_of_both(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(FORMAT_1 / "causal_base")
    tokenizer = AutoTokenizer.from_pretrained(FORMAT_1 / "causal_base")
    old = Pack.from_pretrained(FORMAT_1 / "causal_pack")
    new = Pack.from_terms(model, tokenizer, ["heparin"])
    sampled = with_noise(model, "model.layers.0.self_attn.v_proj.weight")
    with pytest.raises(WrongBaseError):
        old.manifest.base.check(ModelView(sampled, tokenizer))
    with pytest.raises(WrongBaseError):
        Pack.merge([old, Pack.from_terms(sampled, tokenizer, ["heparin"])])

    unsampled = with_noise(model, "model.layers.0.mlp.gate_proj.weight")
    for first, second in [(old, new), (new, old)]:
        Pack.merge([first, second]).save_pretrained(tmp_path, overwrite=True)
        merged = Pack.from_pretrained(tmp_path)
        merged.manifest.base.check(ModelView(model, tokenizer))
        with pytest.raises(WrongBaseError):
            merged.manifest.base.check(ModelView(unsampled, tokenizer))
        assert merged.rollback(len(first.versions)).files() == first.files()
