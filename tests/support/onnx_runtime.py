"""Run a masked model's export in ONNX Runtime, on its tokenizer.json and its graph alone."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import torch
from scoring import evenly, passages, read_lines, report
from tokenizers import Tokenizer
from transformers import AutoModelForMaskedLM

import sidevocab


@torch.no_grad()
def main(pack, export, test, count, model):
    """Print how the export differs from the wrapped model, with every seventh token masked."""
    with TemporaryDirectory() as folder:
        torch.onnx.export(
            AutoModelForMaskedLM.from_pretrained(export),
            (torch.ones(1, 8, dtype=torch.long),),
            path := Path(folder, "model.onnx"),
            dynamic_shapes=[{1: "length"}],
            verbose=False,
        )
        session = onnxruntime.InferenceSession(path)
    tokenizer = Tokenizer.from_file(str(export / "tokenizer.json"))
    vocab = sidevocab.from_pretrained(pack, model, name="pack")

    same_ids, actual, expected = 0, [], []
    for text in evenly(passages(read_lines(test), 450), count):
        ids = vocab.tokenizer.encode(text)
        same_ids += tokenizer.encode(text).ids == ids
        masks = range(3, len(ids) - 1, 7)
        ids = [vocab.tokenizer.mask_token_id if at in masks else i for at, i in enumerate(ids)]
        actual += torch.tensor(session.run(None, {"input_ids": np.array([ids])})[0][0, masks])
        expected += vocab.model(torch.tensor([ids], device=vocab.model.device)).logits[0, masks]
    actual, expected = torch.stack(actual), torch.stack(expected).cpu()
    report(
        same_ids=same_ids,
        masks=len(actual),
        same_guesses=int((actual.argmax(1) == expected.argmax(1)).sum()),
        terms_among_guesses=int((actual.argmax(1) >= vocab.ids("pack").start).sum()),
        largest_logit_gap=float((actual - expected).abs().max()),
    )
