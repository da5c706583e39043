"""Saving a model that FSDP has sharded, as one rank of torch's fake process group."""

import pytest
import torch
import torch.distributed as dist
from models import save_base, tiny_model, tiny_tokenizer
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import sidevocab
from sidevocab import Pack, SideVocabError

TEXT = "we saw <dose> of apixaban"


@pytest.fixture
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def wrapped(folder, has_lora=False):
    tokenizer = tiny_tokenizer("byte_level")
    save_base(tiny_model("llama", tokenizer, tie_word_embeddings=True), tokenizer, folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.model.layers[0].requires_grad_(False)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, ["apixaban", "<dose>"]), is_trainable=True)
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=2)
    return vocab, get_peft_model(model, lora) if has_lora else model


def shard_and_train(vocab, model, mesh):
    layers = vocab.model.model.layers
    layers[1] = checkpoint_wrapper(layers[1])
    for part in *layers, model:
        fully_shard(part, mesh=mesh)
    ids = vocab.tokenizer(TEXT, return_tensors="pt").input_ids
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for _ in range(2):
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
    with torch.no_grad():
        return ids, model(ids, use_cache=False).logits


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("route", ["trainer", "shards", "no state dict"])
def test_a_sharded_model_is_saved_whole(mesh, tmp_path, has_lora, route):
    vocab, model = wrapped(tmp_path / "base", has_lora)
    trainer = Trainer(model, TrainingArguments(tmp_path / "run", use_cpu=True))
    ids, expected = shard_and_train(vocab, model, mesh)
    if route == "trainer":  # What its `save_model` does, where FSDP is set up for it.
        whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
        trainer._save(tmp_path / "out", get_model_state_dict(model, options=whole))
    else:
        state_dict = model.state_dict() if route == "shards" else None
        model.save_pretrained(tmp_path / "out", state_dict=state_dict)

    again = sidevocab.from_pretrained(tmp_path / "out", tmp_path / "base", is_trainable=True)
    torch.testing.assert_close(again.model.cpu()(ids).logits, expected, atol=1e-4, rtol=0)
    assert Pack.from_pretrained(tmp_path / "out" / "sidevocab_packs" / "default").trained
    saved = [key for file in (tmp_path / "out").glob("*.safetensors") for key in load_file(file)]
    frozen = [key for key in saved if "layers.0" in key or "embed_tokens" in key]
    assert all("lora_" in key for key in frozen)


def test_a_state_dict_that_lacks_a_sharded_weight_is_refused(mesh, tmp_path):
    vocab, model = wrapped(tmp_path / "base")
    shard_and_train(vocab, model, mesh)
    partial = {key: value for key, value in model.state_dict().items() if "norm" not in key}
    model.save_pretrained(tmp_path / "out", is_main_process=False, state_dict={})
    with pytest.raises(SideVocabError, match="whole state dict"):
        model.save_pretrained(tmp_path / "out", state_dict=partial)
    assert not (tmp_path / "out").exists()
