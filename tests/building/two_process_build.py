"""Run by test_causal.py on two processes. Each saves what it built, for comparison."""

import os
import sys

from models import QUICK, domain_documents, masked_tokenizer, tiny_model, tiny_tokenizer
from transformers import AutoModelForMaskedLM

import sidevocab
from sidevocab.building.merged import trainer
from sidevocab.readers.corpus import Corpus

tokenizer = tiny_tokenizer("byte_level")
model = tiny_model("llama", tokenizer)
documents = domain_documents(40)
folder, rank = sys.argv[1], os.environ["RANK"]
sidevocab.build(model, tokenizer, documents, **QUICK).save_pretrained(f"{folder}/mined{rank}")

letters = masked_tokenizer()
encoder = tiny_model("bert", letters, auto=AutoModelForMaskedLM, pad_token_id=0)
pack = sidevocab.build(encoder, letters, domain_documents(120), **QUICK, max_cost=50)
pack.save_pretrained(f"{folder}/masked{rank}")

# The term is in one window alone, so one process never has a batch with a side token.
documents[documents.index(Corpus.split(documents).train[0])] = "we saw rivaroxaban in the day"
trainer.Trainer._keep_best = lambda *args: None  # Held-out text can't tell that it was learned.
pack = sidevocab.build(model, tokenizer, documents, terms=["rivaroxaban"], **QUICK | {"size": 1})
pack.save_pretrained(f"{folder}/one_window{rank}")
