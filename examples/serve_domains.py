"""Serve requests of several domains from one model, in one batch and from several threads."""

from concurrent.futures import ThreadPoolExecutor

from transformers import AutoModelForCausalLM, AutoTokenizer

import sidevocab

BASE = "HuggingFaceTB/SmolLM2-135M"
TERMS = {
    "cardiology": ["atrial fibrillation", "apixaban", "myocardial infarction"],
    "lending": ["annual percentage rate", "escrow account", "mortgage servicer"],
}
REQUESTS = [
    ("Patients with atrial fibrillation are often", "cardiology"),
    ("The annual percentage rate of a loan is", "lending"),
    ("After a myocardial infarction, her mortgage servicer", ("cardiology", "lending")),
    ("The capital of France is", None),
]

model, tokenizer = AutoModelForCausalLM.from_pretrained(BASE), AutoTokenizer.from_pretrained(BASE)
# With a capacity, packs can come and go while requests are being answered.
vocab = sidevocab.wrap(model.float(), tokenizer, capacity=10_000)
for name, terms in TERMS.items():
    # Untrained packs keep this quick. In real use, load the folders that `sidevocab build` makes.
    vocab.load(sidevocab.Pack.from_terms(model, tokenizer, terms), name, activate=False)

prompts, packs = zip(*REQUESTS, strict=True)
batched = vocab.generate(prompts, packs=packs, max_new_tokens=10)
for prompt, pack, text in zip(prompts, packs, batched, strict=True):
    print(f"{pack}: {prompt}{text!r}")

with ThreadPoolExecutor(4) as pool:
    singly = list(pool.map(lambda request: vocab.generate(*request, max_new_tokens=10), REQUESTS))
print("The same from four threads:", singly == batched)
