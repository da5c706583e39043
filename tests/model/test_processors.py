"""Models that read images, against a copy that was resized for the same tokens."""

import copy

import numpy as np
import pytest
import torch
from models import tiny_model
from transformers import (
    AutoProcessor,
    CLIPImageProcessorPil,
    CLIPVisionConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
    TrOCRConfig,
    TrOCRProcessor,
    VisionEncoderDecoderConfig,
    VisionEncoderDecoderModel,
    ViTConfig,
)

import sidevocab
from sidevocab import Pack

TAGS = ["<box>", "</box>", "<loc_7>"]
TEXT = "we saw<box><loc_7></box>"
IMAGE = np.arange(8 * 8 * 3, dtype=np.uint8).reshape(8, 8, 3)
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}


def llava(tokenizer, images):
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    text = tiny_model("llama", tokenizer).config
    config = LlavaConfig(
        vision_config=CLIPVisionConfig(**VISION),
        text_config=text,
        image_token_id=len(tokenizer) - 1,
    )
    processor = LlavaProcessor(images, tokenizer, patch_size=4)
    return LlavaForConditionalGeneration(config), processor


def donut(tokenizer, images):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
    text = TrOCRConfig(vocab_size=len(tokenizer), d_model=32, **sizes)
    config = VisionEncoderDecoderConfig.from_encoder_decoder_configs(ViTConfig(**VISION), text)
    config.pad_token_id, config.decoder_start_token_id = 2, 1
    return VisionEncoderDecoderModel(config), TrOCRProcessor(images, tokenizer)


def inputs_from(processor):
    if isinstance(processor, TrOCRProcessor):
        return processor(images=IMAGE, text=TEXT, return_tensors="pt")
    inputs = processor(images=IMAGE, text=f"<image>{TEXT}", return_tensors="pt")
    return {**inputs, "labels": inputs.input_ids}


@pytest.mark.parametrize("make", [llava, donut])
def test_a_processor_encodes_tags_and_the_model_learns_them(make, tokenizer, tmp_path):
    torch.manual_seed(0)
    model, processor = make(tokenizer, CLIPImageProcessorPil(size=8, crop_size=8))
    base, with_tokens = copy.deepcopy(model.eval()), copy.deepcopy(processor)
    with_tokens.tokenizer.add_tokens(TAGS)

    vocab = sidevocab.wrap(model.requires_grad_(False), processor)
    vocab.load(Pack.from_terms(model, processor, TAGS), is_trainable=True)
    inputs = inputs_from(vocab.processor)
    assert torch.equal(inputs["labels"], inputs_from(with_tokens)["labels"])
    assert vocab.processor.decode(inputs["labels"][0], skip_special_tokens=True) == TEXT
    assert processor.tokenizer is tokenizer

    optimizer, losses = torch.optim.AdamW(vocab.parameters(), lr=1e-2), []
    for _ in range(10):
        losses.append(model(**inputs).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 1

    model.save_pretrained(tmp_path)
    reloaded = sidevocab.from_pretrained(tmp_path, base).model
    torch.testing.assert_close(reloaded(**inputs).logits, model(**inputs).logits)


def test_an_export_brings_the_processor(tokenizer, tmp_path):
    model, processor = llava(tokenizer, CLIPImageProcessorPil(size=8, crop_size=8))
    model.get_input_embeddings().weight.data[:, 0] += 10  # So that a bias can be fitted.
    vocab = sidevocab.wrap(model.eval(), processor)
    vocab.load(Pack.from_terms(model, processor, TAGS))
    vocab.tokenizer.eos_token, vocab.tokenizer.padding_side = "</box>", "left"
    sidevocab.export(model, vocab.processor, vocab.packs["default"], tmp_path / "out")

    plain = AutoProcessor.from_pretrained(tmp_path / "out")
    assert (plain.tokenizer.eos_token, plain.tokenizer.padding_side) == ("</box>", "left")
    exported = LlavaForConditionalGeneration.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(  # The side biases are a fit, so the base's columns are compared.
        exported(**inputs_from(plain)).logits[..., : len(tokenizer)],
        model(**inputs_from(vocab.processor)).logits[..., : len(tokenizer)],
    )
