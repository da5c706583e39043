"""Whisper takes every id past its special tokens for a timestamp, and a side id must not be one."""

import copy

import numpy as np
import pytest
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperProcessor,
    WhisperTokenizer,
    pipeline,
)

import sidevocab
from sidevocab import Pack, Term

SPECIAL = "startoftranscript en translate transcribe startofprev nospeech notimestamps".split()
TERMS = ["apixaban", "warfarin", Term("<|cough|>", control=True)]
TEXT = "<|0.00|> apixaban warfarin<|0.50|><|0.50|> a<|cough|> warfarin<|1.00|>"
AUDIO = np.sin(np.arange(16_000, dtype=np.float32))


@pytest.fixture(scope="module")
def processor():
    vocabulary = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = WhisperTokenizer(
        vocab={token: index for index, token in enumerate(vocabulary)},
        pad_token="<|endoftext|>",
        extra_special_tokens=[f"<|{name}|>" for name in SPECIAL],
    )
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(51)])
    return WhisperProcessor(WhisperFeatureExtractor(feature_size=8, chunk_length=1), tokenizer)


@pytest.fixture(scope="module")
def base(processor):
    end, start, *_, previous, _, no_timestamps = processor.tokenizer.all_special_ids
    ids = {"eos_token_id": end, "pad_token_id": end, "bos_token_id": end}
    ids["decoder_start_token_id"] = start
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    torch.manual_seed(0)
    config = WhisperConfig(
        vocab_size=len(processor.tokenizer),
        num_mel_bins=8,
        d_model=32,
        max_source_positions=50,
        begin_suppress_tokens=None,
        init_std=0.2,
        **{f"{side}_{name}": sizes[name] for side in ("encoder", "decoder") for name in sizes},
        **ids,
    )
    model = WhisperForConditionalGeneration(config).eval()
    model.generation_config = GenerationConfig(
        no_timestamps_token_id=no_timestamps,
        prev_sot_token_id=previous,
        alignment_heads=[[0, 0]],
        max_length=40,
        **ids,
    )
    return model


@pytest.fixture(scope="module")
def tuned(base, processor):
    """It has learned to answer the audio with `TEXT`."""
    model = copy.deepcopy(base)
    vocab = sidevocab.wrap(model, processor)
    terms = [*TERMS, "<|endoftext|>"]  # As the pad token, it has a row of zeros.
    vocab.load(Pack.from_terms(model, processor, terms), is_trainable=True)
    inputs = vocab.processor(AUDIO, sampling_rate=16_000, return_tensors="pt")
    labels = vocab.tokenizer(f"{TEXT}<|endoftext|>", add_special_tokens=False, return_tensors="pt")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(80):
        model(**inputs, labels=labels.input_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return vocab


def test_terms_are_written_between_timestamps_and_cut_no_segment(tuned):
    inputs = tuned.processor(AUDIO, sampling_rate=16_000, return_tensors="pt")
    output = tuned.model.generate(**inputs, return_timestamps=True, return_segments=True)
    ids = output["sequences"][0].tolist()
    assert ids == tuned.tokenizer.encode(TEXT, add_special_tokens=False)
    times = [(float(part["start"]), float(part["end"])) for part in output["segments"][0]]
    assert times == [(0, 0.5), (0.5, 1)]


@pytest.mark.parametrize("kind", [True, "word"])
def test_the_pipeline_times_segments_and_words(tuned, kind):
    parts = {"feature_extractor": tuned.processor.feature_extractor, "tokenizer": tuned.tokenizer}
    transcribe = pipeline("automatic-speech-recognition", tuned.model, device="cpu", **parts)
    output = transcribe(AUDIO, return_timestamps=kind, generate_kwargs={"num_beams": 1})
    assert output["text"] == " apixaban warfarin a warfarin"
    texts = [chunk["text"] for chunk in output["chunks"]]
    if kind == "word":
        assert texts == [" apixaban", " warfarin", " a", " warfarin"]
    else:
        assert [chunk["timestamp"] for chunk in output["chunks"]] == [(0, 0.5), (0.5, 1)]


def test_an_untrained_pack_changes_no_long_transcript(base, processor):
    model, audio = copy.deepcopy(base), np.tile(AUDIO, 3)
    inputs = processor(audio, sampling_rate=16_000, truncation=False, return_tensors="pt")
    options = {"return_timestamps": True, "condition_on_prev_tokens": True, "max_new_tokens": 8}
    expected = model.generate(**inputs, **options)
    sidevocab.wrap(model, processor).load(Pack.from_terms(model, processor, TERMS))
    assert torch.equal(model.generate(**inputs, **options), expected)


def test_an_earlier_window_is_a_prompt_with_each_of_its_timestamps(tuned):
    prompts = []

    def record(module, args, kwargs):
        if kwargs["input_ids"].shape[1] > 1:
            prompts.append(kwargs["input_ids"][0].tolist())

    audio = np.tile(AUDIO, 2)
    inputs = tuned.processor(audio, sampling_rate=16_000, truncation=False, return_tensors="pt")
    with tuned.model.get_decoder().register_forward_pre_hook(record, with_kwargs=True):
        tuned.model.generate(**inputs, return_timestamps=True, condition_on_prev_tokens=True)
    assert prompts[0][1:-1] == tuned.tokenizer.encode(TEXT, add_special_tokens=False)


@pytest.mark.parametrize("option", ["decode_with_timestamps", "output_offsets"])
def test_decoding_gives_what_the_base_gives(tuned, processor, option):
    ours, theirs = (
        tokenizer.decode(tokenizer.encode(TEXT), **{option: True})
        for tokenizer in (tuned.tokenizer, processor.tokenizer)
    )
    assert ours == theirs


def test_a_control_token_is_skipped_beside_timestamps_and_a_prompt_may_hold_a_term(tuned):
    ids = tuned.tokenizer.encode(TEXT)
    text = tuned.tokenizer.decode(ids, skip_special_tokens=True, decode_with_timestamps=True)
    assert text == TEXT.replace("<|cough|>", "")
    prompt = tuned.processor.get_prompt_ids("apixaban")
    assert tuned.tokenizer.decode(prompt) == "<|startofprev|> apixaban"


def test_an_export_is_refused(tuned, processor, tmp_path):
    with pytest.raises(sidevocab.SideVocabError, match="timestamp"):
        sidevocab.export(tuned.model, processor, tuned.packs["default"], tmp_path / "out")
