"""A wrapped model in the scripts that people already have."""

import copy
import pickle

import datasets
import pytest
import torch
import transformers
from models import masked_tokenizer, tiny_model, with_bias
from torchao.quantization import Int8WeightOnlyConfig
from transformers import AutoModelForCausalLM, pipeline

import sidevocab
from sidevocab import Pack, PackTokenizer, SideVocabError, Term

TEXT = "we saw apixaban for atrial fibrillation"
TERMS = ["apixaban", "atrial fibrillation", Term("[TRADE]", control=True)]
GREEDY = {"max_new_tokens": 8, "do_sample": False}


@pytest.fixture
def pack(model, tokenizer):
    return with_bias(Pack.from_terms(model, tokenizer, TERMS), 15)


@pytest.fixture
def vocab(model, tokenizer, pack):
    vocab = sidevocab.wrap(copy.deepcopy(model), tokenizer)
    vocab.load(pack)
    return vocab


def encoder(head, **changes):
    tokenizer = masked_tokenizer()
    model = tiny_model(
        "bert", tokenizer, auto=getattr(transformers, f"AutoModelFor{head}"), **changes
    )
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, [*TERMS, "肌"]), phrases=True)
    return vocab


def encoded(vocab, text=TEXT):
    return vocab.tokenizer(text, return_tensors="pt").to(vocab.model.device)


def test_the_classification_and_fill_mask_pipelines():
    vocab = encoder("SequenceClassification")
    (result,) = pipeline("text-classification", vocab.model, tokenizer=vocab.tokenizer)(TEXT)
    assert result["score"] == pytest.approx(
        vocab.model(**encoded(vocab))[0].softmax(-1).max().item()
    )
    vocab = encoder("MaskedLM")
    fill = pipeline("fill-mask", vocab.model, tokenizer=vocab.tokenizer)
    (guess,) = fill("we saw [MASK] one day", targets=["atrial fibrillation"])
    assert guess["sequence"] == "we saw atrial fibrillation one day"


@pytest.mark.parametrize("strategy", ["none", "simple", "first"])
def test_the_ner_pipeline_has_the_right_offsets(strategy):
    vocab, text = (
        encoder("TokenClassification", id2label={0: "B-X"}),
        "We saw  Atrial Fibrillation, 肌",
    )
    tag = pipeline("ner", vocab.model, tokenizer=vocab.tokenizer, aggregation_strategy=strategy)
    found = [text[entity["start"] : entity["end"]] for entity in tag(text)]
    assert found == ["We", "saw", "Atrial Fibrillation", ",", "肌"]


@pytest.mark.parametrize(
    "options",
    [{"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}, {"use_cache": False}],
)
def test_faster_searches_write_the_greedy_text(vocab, options):
    inputs = encoded(vocab, f"{TEXT} {TEXT} we saw")
    expected = vocab.model.generate(**inputs, **GREEDY)
    assert expected[0, -8:].max() in torch.tensor(vocab.ids("default"))
    assert torch.equal(vocab.model.generate(**inputs, **GREEDY, **options), expected)


@pytest.mark.parametrize("options", [{"do_sample": True, "top_k": 0}, {"num_beams": 3}])
def test_transition_scores_are_the_models_own(vocab, options):
    model, inputs = vocab.model, encoded(vocab)
    torch.manual_seed(0)
    output = model.generate(
        **inputs, **options, max_new_tokens=30, output_scores=True, return_dict_in_generate=True
    )
    beams = getattr(output, "beam_indices", None)
    scores = model.compute_transition_scores(output.sequences, output.scores, beams, True)
    new = output.sequences[:, -scores.shape[1] :]
    odds = model(output.sequences).logits.log_softmax(-1)[:, -new.shape[1] - 1 : -1]
    torch.testing.assert_close(scores, odds.gather(2, new[..., None])[..., 0], atol=1e-4, rtol=0)
    assert new.max() >= vocab.ids("default").start


def test_a_streamer_shows_terms(vocab):
    streamer = transformers.TextIteratorStreamer(vocab.tokenizer)
    ids = vocab.model.generate(**encoded(vocab), **GREEDY, streamer=streamer)
    assert "".join(streamer) == vocab.tokenizer.decode(ids[0])


def test_the_usual_collators():
    vocab = encoder("MaskedLM")
    tokenizer, texts = vocab.tokenizer, [TEXT, "apixaban"]
    padded = tokenizer(texts, padding=True, return_tensors="pt").input_ids
    rows = [dict(tokenizer(text)) for text in texts]
    labelled = [row | {"labels": row["input_ids"]} for row in rows]
    for collator, features in [
        (transformers.DataCollatorWithPadding(tokenizer), rows),
        (transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False), rows),
        (transformers.DataCollatorForTokenClassification(tokenizer), labelled),
        (transformers.DataCollatorForSeq2Seq(tokenizer), labelled),
    ]:
        assert torch.equal(collator(features)["input_ids"], padded)

    # Random replacements may be any id below len(tokenizer), even that of an erased term.
    pack = vocab.packs["default"].remove_terms(["apixaban"]).erase_removed()
    vocab.unload("default")
    vocab.load(pack)
    collate = transformers.DataCollatorForLanguageModeling(
        tokenizer, mlm_probability=1, mask_replace_prob=0, random_replace_prob=1
    )
    assert vocab.model(**collate([tokenizer(TEXT)] * 200)).loss.isfinite()


def test_datasets_map_in_several_processes(vocab):
    tokenizer = vocab.tokenizer
    data = datasets.Dataset.from_dict({"text": [TEXT, "one day"] * 4})
    mapped = data.map(lambda batch: tokenizer(batch["text"]), batched=True, num_proc=2)
    assert list(mapped["input_ids"]) == tokenizer(list(data["text"])).input_ids


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
        {"quantization_config": transformers.TorchAoConfig(Int8WeightOnlyConfig())},
        {"device_map": {"model": "cpu", "lm_head": "disk"}},
        {"device_map": {"model": "disk", "lm_head": "disk"}},
    ],
    ids=["bf16", "fp16", "int8", "head on disk", "all on disk"],
)
def test_the_base_in_any_precision_or_place(model, tokenizer, vocab, pack, tmp_path, options):
    model.save_pretrained(tmp_path)
    base = AutoModelForCausalLM.from_pretrained(
        tmp_path, offload_folder=tmp_path / "off", **options
    )
    other = sidevocab.wrap(base, tokenizer)
    other.load(pack, is_trainable=True)
    inputs = encoded(vocab)
    output = base(**inputs, labels=inputs.input_ids)
    torch.testing.assert_close(
        output.logits.float(), vocab.model(**inputs).logits, atol=0.1, rtol=0
    )
    output.loss.backward()
    assert all(
        p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in other.parameters()
    )
    assert other.generate(TEXT, **GREEDY)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_gives_the_same_gradients(model, tokenizer, pack, reentrant):
    vocab = sidevocab.wrap(model.requires_grad_(False).train(), tokenizer)
    vocab.load(pack, is_trainable=True)
    ids, gradients = encoded(vocab).input_ids, []
    for _ in range(2):
        model(ids, labels=ids, use_cache=False).loss.backward()
        gradients.append([weight.grad for weight in vocab.parameters()])
        model.zero_grad()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(*gradients)
    assert gradients[0][1].any()


def test_a_model_that_was_compiled_before_it_was_wrapped(model, tokenizer, vocab, pack):
    torch.compiler.reset()
    compiled, ids = torch.compile(model, backend="eager", fullgraph=True), encoded(vocab).input_ids
    compiled(ids % 100, use_cache=False)
    late = sidevocab.wrap(compiled, tokenizer)
    late.load(pack, is_trainable=True)
    torch.testing.assert_close(compiled(ids, use_cache=False).logits, vocab.model(ids).logits)
    late.unwrap()
    assert compiled(ids % 100, use_cache=False).logits.shape[-1] == len(tokenizer)


def test_a_saved_tokenizer_comes_back_with_its_packs_or_not_at_all(
    vocab, pack, tokenizer, tmp_path
):
    vocab.load(pack, "later")
    vocab.tokenizer.chat_template = "{{ messages[0].content }}"
    for _ in range(2):
        vocab.tokenizer.save_pretrained(tmp_path / "saved")
    for twin in (
        PackTokenizer.from_pretrained(tmp_path / "saved"),
        pickle.loads(pickle.dumps(vocab.tokenizer)),
    ):
        assert twin.encode(f"{TEXT}[TRADE]") == vocab.tokenizer.encode(f"{TEXT}[TRADE]")
        assert twin.chat_template == vocab.tokenizer.chat_template
    for loader in (transformers.BertTokenizer, transformers.GPT2Tokenizer):
        with pytest.raises(Exception, match=r"sidevocab\.from_pretrained"):
            loader.from_pretrained(tmp_path / "saved")

    tokenizer.save_pretrained(tmp_path / "base")
    with pytest.raises(SideVocabError, match="another folder"):
        vocab.tokenizer.save_pretrained(tmp_path / "base")


def test_adding_tokens_is_refused_and_changes_nothing(vocab):
    tokenizer = vocab.tokenizer
    for add in (
        lambda: tokenizer.add_tokens(["new"]),
        lambda: tokenizer.add_special_tokens({"pad_token": "[PAD]"}),
    ):
        with pytest.raises(SideVocabError, match="from_terms"):
            add()
    assert tokenizer.pad_token == "</s>" and tokenizer.add_tokens(["[TRADE]"]) == 0
