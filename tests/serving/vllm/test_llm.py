"""`vllm.LLM` with packs gives what transformers does."""

import pytest
import torch
from models import qwen_tokenizer, tiny_tokenizer
from torch.overrides import TorchFunctionMode
from vllm import LLM, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm_cases import PROMPTS, SMALL_ENGINE, Case

from sidevocab.errors import SideVocabError, WrongBaseError
from sidevocab.generation import drafts
from sidevocab.generation.drafts import TreeBuilder
from sidevocab.model.pointer import Pointer
from sidevocab.serving.vllm import DRAFTING, ENGINE_OPTIONS, speculator
from sidevocab.serving.vllm.device import ChainDrafter
from sidevocab.serving.vllm.offline import Packs
from sidevocab.serving.vllm.state import PackState

NAMES, TOKENS = list(PROMPTS), 12
SCORED = SamplingParams(temperature=0, max_tokens=TOKENS, logprobs=3, prompt_logprobs=1)


def start(case, **options):
    llm = LLM(str(case.base), enforce_eager=True, **ENGINE_OPTIONS, **SMALL_ENGINE | options)
    packs = Packs(llm)
    for name, pack in case.packs.items():
        packs.load(pack, name, **case.options(name))
    return llm, packs


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """It scales its embeddings, caps its logits, has a sliding window, and marks spaces by "▁"."""
    changes = {"final_logit_softcapping": 25.0, "sliding_window": 16}
    case = Case(
        tmp_path_factory.mktemp("gemma"), "gemma2", tiny_tokenizer("byte_fallback"), **changes
    )
    llm, packs = start(case, distributed_executor_backend="uni", speculative_config=dict(DRAFTING))
    yield case, llm, packs
    llm.llm_engine.engine_core.shutdown()


def check_one_batch(case, packs):
    outputs = packs.generate(list(PROMPTS.values()), NAMES, SCORED)
    for name, output in zip(NAMES, outputs, strict=True):
        prompt, reply = case.encode(name, PROMPTS[name]), output.outputs[0]
        ids = case.greedy(name, prompt, TOKENS)
        assert (output.prompt_token_ids, list(reply.token_ids)) == (prompt, ids), name
        assert reply.text == case.text_after(prompt, ids)
        own = case.vocab.ids(name) if name else ()
        assert any(i in own for i in prompt) == bool(name)
        assert any(i in own for i in ids) == (name in ("merged", "listed")), name
        rows = case.log_probs(name, prompt + ids)[:-1]
        for row, logprobs in zip(rows, output.prompt_logprobs[1:] + reply.logprobs, strict=True):
            for token_id, found in logprobs.items():
                if row[token_id] > -1000:
                    assert found.logprob == pytest.approx(row[token_id].item(), abs=2e-3), name
                else:  # It is never written.
                    assert found.logprob == (0 if name == "meanings" else -torch.inf)


def test_every_kind_of_pack_in_one_batch_on_gemma(gemma):
    check_one_batch(gemma[0], gemma[2])


class NoWaiting(TorchFunctionMode):
    """Refuses the calls that would have the host wait for a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        waits = name in ("item", "tolist", "nonzero", "unique", "masked_select", "cpu")
        waits |= name in ("__bool__", "__int__", "__float__", "__index__", "repeat_interleave")
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            waits = any(getattr(index, "dtype", None) is torch.bool for index in indices)
        assert not waits, f"{name} waits for the device."
        return function(*args, **kwargs or {})


def spy_on(monkeypatch, owner, name):
    """Return a list that gets the arguments and the result of each call of a method."""
    calls, method = [], getattr(owner, name)

    def run(*args, **kwargs):
        calls.append((args, method(*args, **kwargs)))
        return calls[-1][1]

    monkeypatch.setattr(owner, name, run)
    return calls


def test_nothing_waits_for_the_device_and_a_pack_has_one_call_for_its_rows(gemma, monkeypatch):
    def within(mode, function):
        def run(*args, **kwargs):
            with mode():
                return function(*args, **kwargs)

        return run

    for owner, name, mode in [
        (PackState, "prepare_inputs", NoWaiting),
        (PackState, "compute_sample_logits", NoWaiting),
        (speculator.Speculator, "propose", NoWaiting),
        (speculator.Verifier, "_verify", NoWaiting),
        (speculator, "gumbel_sample", torch._C.DisableTorchFunction),  # The interpreter waits.
    ]:
        monkeypatch.setattr(owner, name, within(mode, getattr(owner, name)))
    pointed = spy_on(monkeypatch, Pointer, "predict")
    drafted = spy_on(monkeypatch, ChainDrafter, "draft")
    names = ["merged", "listed", "merged", None, "merged"]
    gemma[2].generate(["we saw apixaban"] * 5, names, SamplingParams(max_tokens=3, ignore_eos=True))
    assert [len(logits) for _, logits in pointed[:2]] == [3, 3 * 4]
    assert sorted(len(chains) for _, chains in drafted[:2]) == [1, 3]


def test_a_batch_gets_the_chains_that_transformers_drafts(gemma, monkeypatch):
    case, _, packs = gemma
    monkeypatch.setattr(drafts, "_LEAST_PROBABILITY", -1)  # It would end a chain early.
    monkeypatch.setattr(drafts, "_worth_expanding", lambda nodes, *_: [len(nodes) - 1])
    drafted = spy_on(monkeypatch, ChainDrafter, "draft")
    for name in "merged", "read_only", "meanings":
        drafted.clear()
        texts = [PROMPTS[name][:60], "we saw apixaban and we saw"]
        outputs = packs.generate(texts, name, SamplingParams(temperature=0, max_tokens=1))
        (drafter, states, ids, *_), chains = drafted[0]
        expected = []
        for state, row in zip(states, ids.tolist(), strict=True):
            builder = TreeBuilder(drafter._source, [i for i in row if i >= 0], None, 1.0)
            expected.append(
                [node.token for node in builder.build(state, 4, 3, branching=False)[1:]]
            )
            spelled = drafter._as_generated(ids)[len(expected) - 1]
            assert spelled[spelled >= 0].tolist() == builder._ids.tolist()
        assert chains.tolist() == expected or name == "meanings"  # Its fixed rule has many ties.
        texts = [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs]
        assert sorted(row[row >= 0].tolist() for row in ids) == sorted(texts)
        for state, row in zip(states, ids, strict=True):
            with case.vocab.using(name):
                wanted = case.vocab.registry.view.head_inputs(row[row >= 0][None, :-1])[-1]
            torch.testing.assert_close(state, wanted, atol=1e-3, rtol=0)


def test_the_drafter_sees_the_noise_and_leaves_a_seeded_text_as_it_is(gemma, monkeypatch):
    case, _, packs = gemma
    pack, sample = case.packs["merged"], speculator.gumbel_sample
    packs.load(pack, "exact", exact=True)
    steps = spy_on(monkeypatch, speculator.Verifier, "_verify")
    # With flat logits over the same ids the noise alone decides, so every draft should be right.
    monkeypatch.setattr(speculator, "gumbel_sample", lambda x, *a, **k: sample(x / 1e4, *a, **k))
    known = pack.drafter.stored["tokens"].tolist() + case.encode(None, "we saw")
    params = SamplingParams(seed=1, max_tokens=9, allowed_token_ids=known, ignore_eos=True)
    drafted, plain = packs.generate(["we saw"] * 2, ["exact", None], params)
    packs.unload("exact")
    assert drafted.outputs[0].token_ids == plain.outputs[0].token_ids
    assert [sorted(counts.tolist()) for _, (_, _, counts) in steps[:2]] == [[1, 4], [1, 4]]


def test_bad_calls_change_nothing(gemma):
    case, _, packs = gemma
    with pytest.raises(WrongBaseError, match="other weights"):
        packs.load(case.for_another_base, "other")
    packs.load(case.for_another_base, "other", allow_other_weights=True)
    with pytest.raises(SideVocabError, match="loaded already"):
        packs.load(case.packs["listed"], "other")
    packs.unload("other")
    with pytest.raises(SideVocabError, match="No pack named 'other'"):
        packs.generate(["a"], "other")
    with pytest.raises(VLLMValidationError, match="vocabulary"):
        packs.generate(["a"], "merged", SamplingParams(logit_bias={case.vocab.ids("listed")[0]: 9}))
    with pytest.raises(SideVocabError, match="no room"):
        for count in range(100):
            packs.load(case.packs["merged"], f"copy {count}")


def test_each_id_decodes_as_in_transformers(gemma):
    case, llm, _ = gemma
    decode, ours = case.vocab.tokenizer.decode, llm.get_tokenizer().decode
    for name in case.packs:
        for ids in ([70, token_id, 71] for token_id in case.vocab.ids(name)):
            assert [ours(ids), ours(ids, True)] == [
                decode(ids),
                decode(ids, skip_special_tokens=True),
            ]


def test_every_kind_of_pack_on_qwen3_in_two_processes(tmp_path):
    """It comes last, since its end takes down the process groups of any engine here."""
    tokenizer = qwen_tokenizer()
    case = Case(tmp_path, "qwen3", tokenizer, vocab_size=len(tokenizer) + 9)  # It is padded.
    llm, packs = start(case, tensor_parallel_size=2, speculative_config=dict(DRAFTING))
    try:
        check_one_batch(case, packs)
    finally:
        llm.llm_engine.engine_core.shutdown()
