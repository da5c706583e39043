"""Real architectures and tokenizer families, small enough to make on the spot."""

import copy
import json
import random
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    BertTokenizer,
    Qwen2Tokenizer,
    TokenizersBackend,
)

SMOL = "HuggingFaceTB/SmolLM2-135M"
FORMAT_1 = Path(__file__).parents[1] / "released" / "format_1"

QUICK = {
    "merge_terms": True,
    "size": 30,
    "tokens": 3000,
    "max_ordinary_cost": 50,
    "precision": "float32",
}

COMMON = "the a of and to in was with for on we saw that it is not but they had one day".split()
JARGON = ["apixaban", "atrial fibrillation", "renal artery stenosis", "Sjögren", "心肌梗死"]


def sentences(words, count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(words, k=rng.randint(30, 50))) + "." for _ in range(count)]


def domain_documents(count=60, seed=0):
    return sentences(COMMON + JARGON, count, seed)


@cache
def real_tokenizer(name):
    return AutoTokenizer.from_pretrained(name)


def masked_tokenizer():
    """WordPiece that knows the common words, ASCII letters and two Han characters."""
    letters = [chr(code) for code in range(ord("a"), ord("z") + 1)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "心", "死", *COMMON, *letters]
    tokens = dict.fromkeys([*tokens, *(f"##{letter}" for letter in letters)])
    return BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def unigram_tokenizer():
    """As T5's, it puts "▁" before every word, and reads any white space as one break."""
    pieces = ["<unk>", "</s>", "▁", "▁the", "▁day", "▁saw", *map(chr, range(33, 127))]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.Metaspace()
    return TokenizersBackend(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>")


def qwen_tokenizer():
    trained = json.loads(_trained_tokenizer("byte_level").backend_tokenizer.to_str())["model"]
    merges, specials = list(map(tuple, trained["merges"])), ["<|im_start|>", "<|im_end|>"]
    return Qwen2Tokenizer(trained["vocab"], merges, extra_special_tokens=specials)


def tiny_tokenizer(family):
    return copy.deepcopy(_trained_tokenizer(family))


@cache
def _trained_tokenizer(family):
    specials = ["<unk>", "<s>", "</s>"]
    backend = Tokenizer(models.BPE())
    if family == "byte_level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in range(33, 127)]
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(sentences(COMMON, 50), trainer)
    if family == "byte_fallback":
        trained = json.loads(backend.to_str())["model"]
        vocabulary = trained["vocab"]
        for byte in range(256):
            vocabulary[f"<0x{byte:02X}>"] = len(vocabulary)
        merges = [tuple(merge) for merge in trained["merges"]]
        backend.model = models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A", pair="<s> $A <s>:1 $B:1", special_tokens=[("<s>", 1)]
        )
    return TokenizersBackend(
        tokenizer_object=backend,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
    )


def tiny_model(model_type, tokenizer, seed=0, auto=AutoModelForCausalLM, **changes):
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 2,
    }
    torch.manual_seed(seed)
    return auto.from_config(AutoConfig.for_model(model_type, **sizes | changes)).eval()


def tiny_bert(tokenizer, **changes):
    return tiny_model("bert", tokenizer, auto=AutoModelForMaskedLM, **changes)


def save_base(model, tokenizer, folder):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def with_bias(pack, lift=200):
    """By default, with a bias that makes its terms all but certain."""
    parts = (replace(p, stored={**p.stored, "bias": p.stored["bias"] + lift}) for p in pack.parts)
    return replace(pack, parts=tuple(parts))


def unchanging_model(tokenizer):
    """Its weights come from a formula, so no release of torch or transformers can change them."""
    model = tiny_model("llama", tokenizer, hidden_size=8, tie_word_embeddings=True)
    for weight in model.parameters():
        weight.data = torch.arange(weight.numel()).double().sin().float().view_as(weight)
    return model
