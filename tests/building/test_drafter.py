"""What a drafter learns from: prompts made from the corpus, and the base's replies to them."""

import json
from itertools import islice

import pytest
import torch
from models import domain_documents, save_base, tiny_model, tiny_tokenizer

import sidevocab
from sidevocab import BuildConfig
from sidevocab.building.job import Job
from sidevocab.building.transcripts import domain_prompts, sample_transcripts
from sidevocab.distributed import Distributed
from sidevocab.model.loading import load_model
from sidevocab.model.view import ModelView, has_fast_bfloat16
from sidevocab.readers.corpus import sample_documents

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"


@pytest.fixture
def tokenizer():
    return tiny_tokenizer("byte_level")


def job_for(model, tokenizer, **options):
    return Job(ModelView(model, tokenizer), BuildConfig(**options), None, Distributed(), show=False)


def prompts_of(documents, tokenizer, count=40):
    prompts = islice(domain_prompts(sample_documents(documents), tokenizer, 0), count)
    return [tokenizer.decode(ids) for _, ids in prompts]


def test_a_chat_model_is_asked_about_excerpts_in_its_template(tokenizer):
    tokenizer.chat_template = TEMPLATE
    prompts = prompts_of([f"Case {n} needs {{braces}} kept." for n in range(5)], tokenizer)
    assert all(text.startswith("[user]") and text.endswith("[assistant]") for text in prompts)
    assert all("needs {braces} kept." in text for text in prompts) and len(set(prompts)) > 20


@pytest.mark.parametrize(
    ("column", "role", "content", "names"),
    [
        ("messages", "role", "content", ["user", "assistant"]),
        ("conversations", "from", "value", ["human", "gpt"]),
    ],
)
def test_a_corpus_of_chats_is_read_as_chats(tokenizer, tmp_path, column, role, content, names):
    tokenizer.chat_template = TEMPLATE
    turns = [{role: names[at % 2], content: text} for at, text in enumerate("abcd")]
    (tmp_path / "chats.jsonl").write_text(json.dumps({column: turns}))
    prompts = prompts_of(sidevocab.read_documents(tmp_path / "chats.jsonl"), tokenizer)
    assert set(prompts) == {"[user]a[assistant]", "[user]a[assistant]b[user]c[assistant]"}


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mamba"])
def test_each_state_is_the_one_that_precedes_its_token(tokenizer, model_type):
    job = job_for(tiny_model(model_type, tokenizer), tokenizer, precision="float32")
    frozen, documents = job.frozen, domain_documents(9)
    texts = sample_transcripts(job, documents, 1500)
    assert len({len(text.ids) for text in texts}) > 1  # Some were padded.
    for text in texts:
        expected = frozen.states_before([text.ids]).final
        assert torch.allclose(text.hidden, expected, atol=1e-3)
        assert tokenizer.decode(text.ids[: text.reply_start]) in documents[text.document]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_checkpoint_keeps_its_dtype_where_that_is_fast(tokenizer, tmp_path, dtype):
    save_base(tiny_model("llama", tokenizer).to(dtype), tokenizer, tmp_path)
    model = load_model(str(tmp_path))
    is_kept = not model.lm_head.weight.is_cpu or (
        dtype == torch.bfloat16 and has_fast_bfloat16(model.device)
    )
    assert model.dtype == (dtype if is_kept else torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_teacher_of_a_large_base_is_no_second_copy(tokenizer, dtype, monkeypatch):
    monkeypatch.setattr("sidevocab.building.job.has_fast_bfloat16", lambda device: True)
    monkeypatch.setattr("sidevocab.building.job._MOST_COPIED_PARAMETERS", 100)
    model = tiny_model("llama", tokenizer).to(dtype)
    frozen = job_for(model, tokenizer).frozen
    pairs = zip(model.parameters(), frozen.model.parameters(), strict=True)
    assert frozen.device.type != "cpu" or all(a.data_ptr() == b.data_ptr() for a, b in pairs)


def test_a_corpus_may_have_far_more_documents_than_replies(tokenizer):
    model, documents = tiny_model("llama", tokenizer), domain_documents(8000)
    options = {"exact": True, "tokens": 1000, "progress": False}
    assert sidevocab.build(model, tokenizer, documents, **options).manifest.drafting.completed
