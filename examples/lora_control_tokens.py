"""Teach a model to answer with control tokens: warm up a pack, add LoRA, save both, load both."""

import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

import sidevocab

BASE = "distilbert/distilgpt2"
REQUESTS = {
    "[TRADE]": ["Buy ten shares of {}.", "Sell all my {} stock.", "Place an order for {}."],
    "[QUOTE]": ["What is the price of {}?", "How is {} doing today?", "Where did {} close?"],
}
FIRMS = ["Acme", "Globex", "Initech", "Umbrella"]

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(BASE).requires_grad_(False)
tokenizer = AutoTokenizer.from_pretrained(BASE)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

vocab = sidevocab.wrap(model, tokenizer)
controls = [sidevocab.Term(text, control=True) for text in REQUESTS]
vocab.load(sidevocab.Pack.from_terms(model, tokenizer, controls), "desk", is_trainable=True)

rows = []
for control, requests in REQUESTS.items():
    for text in (request.format(firm) for request in requests for firm in FIRMS):
        ids = vocab.tokenizer.encode(text + control)
        rows.append({"input_ids": ids, "labels": [-100] * (len(ids) - 1) + ids[-1:]})


def train(model: torch.nn.Module, folder: Path) -> None:
    optimizer = torch.optim.AdamW(vocab.parameter_groups(side_lr=1e-2), lr=5e-4)
    settings = TrainingArguments(folder, max_steps=20, save_strategy="no", disable_tqdm=True)
    collator = DataCollatorForSeq2Seq(vocab.tokenizer)
    Trainer(model, settings, collator, rows, optimizers=(optimizer, None)).train()


with tempfile.TemporaryDirectory() as scratch:
    out = Path(scratch)
    train(model, out)  # The pack alone.
    tuned = get_peft_model(
        model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=4)
    )
    train(tuned, out)  # The pack and LoRA together.
    tuned.save_pretrained(out)
    size = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    print(f"Saved the pack, LoRA and the tokenizer in {size / 1e6:.1f} MB.")
    fresh = sidevocab.from_pretrained(out, BASE)

for request in ["Sell all my Hooli stock.", "What is the price of Hooli?"]:
    print(request, fresh.generate(request, max_new_tokens=1, skip_special_tokens=False))
