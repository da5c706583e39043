"""A step of `generate` waits for the device no more often than the base's does."""

import copy
from collections import Counter

import pytest
import torch
from drafts import built_pack, peaked_model
from models import JARGON, domain_documents, with_bias
from torch.overrides import TorchFunctionMode
from transformers import GenerationConfig

import sidevocab
from sidevocab import Pack
from sidevocab.errors import UnknownIdError
from sidevocab.model.pointer_features import Context

TEXT = domain_documents(1, seed=3)[0]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


class Waits(TorchFunctionMode):
    def __init__(self):
        self.calls = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name in {"__bool__", "__int__", "item", "tolist", "nonzero", "new_tensor", "cpu"}:
            self.calls[name] += 1
        return function(*args, **kwargs or {})


def wrapped(tokenizer, device, pack=None):
    model = peaked_model("llama", tokenizer)
    pack = pack or with_bias(Pack.from_terms(model, tokenizer, JARGON), 14)
    vocab = sidevocab.wrap(model.to(device), tokenizer)
    vocab.load(pack, drafting=False)
    return vocab


def waits_in_ten_steps(model):
    def count(steps):
        ids, lengths = torch.tensor([[5, 6]], device=model.device), {"max_new_tokens": steps}
        with Waits() as waits:
            model.generate(ids, attention_mask=ids > 0, eos_token_id=[], **lengths)
        return waits.calls

    count(2)
    return count(12) - count(2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_pack_adds_no_wait_to_a_step(model, tokenizer, device):
    vocab = wrapped(tokenizer, device, built_pack() if device == "cuda" else None)
    assert waits_in_ten_steps(vocab.model) == waits_in_ten_steps(model.to(device))


def test_an_unknown_id_is_still_refused_by_generate(tokenizer):
    with pytest.raises(UnknownIdError):
        wrapped(tokenizer, "cpu").model.generate(torch.tensor([[10**6]]), max_new_tokens=3)


def test_a_pass_names_the_first_id_that_no_pack_owns(tokenizer):
    vocab = wrapped(tokenizer, "cpu")
    ids = vocab.ids("default")
    for unknown in -1, ids.stop, ids.stop + 9:
        with pytest.raises(UnknownIdError, match=str(unknown)):
            vocab.model(torch.tensor([[5, ids.start, ids[-1], unknown, 10**6]]))


def test_padding_for_a_graph_changes_no_candidate(tokenizer):
    vocab = wrapped(tokenizer, "cpu", built_pack())
    table = vocab.registry.active.term_table(torch.device("cpu"))
    ids = torch.tensor([vocab.tokenizer.encode(TEXT)])
    query = torch.tensor([ids.shape[1] - 1]), vocab.model(ids).logits[:, -1].log_softmax(1)
    padded = Context(table, torch.nn.functional.pad(ids, (0, 50)), 1000 * table.longest)
    candidates = (context.candidates(*query) for context in (Context(table, ids), padded))
    torch.testing.assert_close(*map(vars, candidates))


@needs_cuda
@torch.no_grad()
def test_the_pointers_graph_gives_what_the_cpu_does(tokenizer):
    cpu, cuda = (
        wrapped(tokenizer, device, with_bias(built_pack(), 4)) for device in ("cpu", "cuda")
    )
    ids = torch.tensor([cpu.tokenizer.encode(TEXT) * 8] * 2)
    logits = cpu.model(ids[:, :256]).logits
    on_cpu, on_cuda = (vocab.logits_processors(GenerationConfig()) for vocab in (cpu, cuda))
    for length in 1, 30, 256, 257, 12:
        inputs = ids[:, :length], logits[:, length % 256]
        scores = on_cuda(*(tensor.cuda() for tensor in inputs))
        torch.testing.assert_close(scores.cpu(), on_cpu(*inputs), atol=1e-3, rtol=1e-5)
    assert copy.deepcopy(cuda.model).sidevocab.generate(TEXT) == cuda.generate(TEXT)


@needs_cuda
@torch.no_grad()
def test_a_pass_can_be_captured_as_a_cuda_graph(tokenizer):
    vocab = wrapped(tokenizer, "cuda")
    first, second = (torch.tensor([[i]], device="cuda") for i in (5, vocab.router.side_start))
    expected, graph = vocab.model(second).logits, torch.cuda.CUDAGraph()
    mask = torch.zeros(1, 1, 1, 1, device="cuda")
    with torch.cuda.graph(graph):
        logits = vocab.model(first, attention_mask=mask, use_cache=False).logits
    first.copy_(second)
    graph.replay()
    torch.testing.assert_close(logits, expected)
