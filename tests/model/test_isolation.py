"""Wrapping a model leaves the rest of the process alone."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from models import FORMAT_1

import sidevocab
from sidevocab import Pack

RUN_A_PACK = """
import sys
import sidevocab
import transformers

pack, base = f"{sys.argv[1]}/causal_pack", f"{sys.argv[1]}/causal_base"
vocab = sidevocab.from_pretrained(pack, base, merge_terms=True)
assert max(vocab.tokenizer.encode("we saw apixaban")) in vocab.ids("causal_pack")
assert vocab.generate("we saw apixaban", min_new_tokens=3, max_new_tokens=3, do_sample=False)
print(*sys.modules)
"""

IMPORT_PEFT_AFTER_WRAPPING = """
import gc
import sys
from torch.nn.modules.module import _global_module_registration_hooks as hooks
import sidevocab

def load(**options):
    folder = sys.argv[1]
    return sidevocab.from_pretrained(f"{folder}/causal_pack", f"{folder}/causal_base", **options)

def our_finders():
    return [finder for finder in sys.meta_path if "sidevocab" in type(finder).__module__]

def is_peft_patched():
    methods = peft.PeftModel.__init__, peft.tuners.tuners_utils.BaseTuner.inject_adapter
    return any(hasattr(method, "__wrapped__") for method in methods)

load().unwrap()
assert not hooks and not our_finders()

vocab = load(is_trainable=True)
bare = load()
bare.unload("causal_pack")
assert not hooks and "peft" not in sys.modules

import peft

tuned = peft.get_peft_model(vocab.model, peft.LoraConfig(target_modules="all-linear"))
assert vocab.peft_model is tuned
assert {weight.requires_grad for weight in vocab.parameters()} == {True}
peft.PeftModel.from_pretrained(bare.model, f"{sys.argv[1]}/lora")
assert bare.active == ("desk",)

vocab.unwrap()
assert is_peft_patched() and not hooks
del bare
gc.collect()
assert not is_peft_patched() and not our_finders()
"""


def run_in_a_new_process(program):
    command = [sys.executable, "-c", program, str(FORMAT_1)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_running_a_pack_imports_no_training_code():
    modules = run_in_a_new_process(RUN_A_PACK).split()
    parts = {name.split(".")[1] for name in modules if name.startswith("sidevocab.")}
    assert "model" in parts
    assert parts.isdisjoint({"evaluation", "building"})
    assert "peft" not in modules


def test_peft_may_be_imported_late_and_is_patched_only_while_a_model_is_wrapped():
    run_in_a_new_process(IMPORT_PEFT_AFTER_WRAPPING)


def test_only_the_wrapped_model_is_recompiled(model, tokenizer):
    torch.compiler.reset()
    graphs, ids = [], torch.tensor([[5, 6, 7]])
    pack = Pack.from_terms(model, tokenizer, ["apixaban"])
    other = copy.deepcopy(model.requires_grad_(False))  # So that freezing changes no guard.

    def compiled(function):
        return torch.compile(function, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)

    double = compiled(lambda tensor: 2 * tensor)
    run = compiled(lambda model: model(ids, use_cache=False).logits)

    def count_graphs_after_running_the_others():
        double(ids)
        assert run(other).shape[-1] == len(tokenizer)
        return len(graphs)

    assert count_graphs_after_running_the_others() == 2
    run(model)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack)
    assert count_graphs_after_running_the_others() == 2
    assert run(model).shape[-1] == vocab.ids("default").stop
    assert count_graphs_after_running_the_others() == 3
    vocab.unwrap()
    assert run(model).shape[-1] == len(tokenizer)
    assert count_graphs_after_running_the_others() == 3


def test_a_change_to_one_model_never_waits_for_another(model, tokenizer):
    vocab = sidevocab.wrap(model, tokenizer)
    twin = copy.deepcopy(model).sidevocab
    with ThreadPoolExecutor(1) as pool, vocab.registry._lock:
        assert pool.submit(twin.registry._lock.acquire, blocking=False).result()
