"""Fine-tune a classifier together with a pack, so that each drug's name is one learned token."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import sidevocab

BASE = "distilbert/distilbert-base-uncased"
DRUGS = {
    "anticoagulant": ["apixaban", "warfarin", "dabigatran", "enoxaparin"],
    "antibiotic": ["amoxicillin", "doxycycline", "ciprofloxacin", "vancomycin"],
}
SENTENCES = ["She was started on {}.", "We stopped {} on day three.", "{} was well tolerated."]

drugs = [(name, label) for label, names in enumerate(DRUGS.values()) for name in names]
texts = [sentence.format(name) for sentence in SENTENCES for name, _ in drugs]
labels = torch.tensor([label for _ in SENTENCES for _, label in drugs])

torch.manual_seed(0)
model = AutoModelForSequenceClassification.from_pretrained(BASE, num_labels=len(DRUGS))
tokenizer = AutoTokenizer.from_pretrained(BASE)
model.base_model.requires_grad_(False)  # Only the pack and the new head will train.

# A pack that sidevocab.build made on the same base would load here just as well.
vocab = sidevocab.wrap(model, tokenizer)
vocab.load(sidevocab.Pack.from_terms(model, tokenizer, [n for n, _ in drugs]), is_trainable=True)

batch = vocab.tokenizer(texts, padding=True, return_tensors="pt")
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
for _ in range(20):
    model(**batch, labels=labels).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

for text in ["He takes dabigatran twice a day.", "He takes doxycycline twice a day."]:
    inputs = vocab.tokenizer(text, return_tensors="pt")
    kind = list(DRUGS)[model(**inputs).logits.argmax()]
    print(f"{kind}: {text} ({len(inputs.input_ids[0])} tokens, from {len(tokenizer.encode(text))})")
