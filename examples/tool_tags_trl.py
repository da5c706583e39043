"""Teach a model to put tool calls between new tags, with trl's SFTTrainer and LoRA."""

import re
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import sidevocab

BASE = "HuggingFaceTB/SmolLM2-135M"
TAGS = ["<tool_call>", "</tool_call>"]
QUESTIONS = {"weather": "Is it raining in {}?", "time": "How late is it in {}?"}
CITIES = ["Oslo", "Lima", "Cairo", "Delhi"]

model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(BASE)

# These three lines stand for add_tokens and resize_token_embeddings.
vocab = sidevocab.wrap(model, tokenizer)
vocab.load(sidevocab.Pack.from_terms(model, tokenizer, TAGS), is_trainable=True)
tokenizer = vocab.tokenizer

rows = [
    {"prompt": question.format(city) + "\n", "completion": f"<tool_call>{tool} {city}</tool_call>"}
    for tool, question in QUESTIONS.items()
    for city in CITIES
]

with tempfile.TemporaryDirectory() as folder:
    settings = SFTConfig(
        folder, max_steps=30, learning_rate=2e-3, bf16=False, save_strategy="no", disable_tqdm=True
    )
    trainer = SFTTrainer(
        model,
        settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=4),
    )
    trainer.train()
    trainer.save_model(folder)
    size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
    print(f"Saved the tags, LoRA and the tokenizer in {size / 1e6:.1f} MB.")
    fresh = sidevocab.from_pretrained(folder, BASE)

reply = fresh.generate("Is it raining in Paris?\n", max_new_tokens=20)
print("Reply:", reply)
print("Calls:", re.findall("<tool_call>(.*?)</tool_call>", reply))
