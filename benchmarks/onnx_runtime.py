"""A masked export beside its base in ONNX Runtime.

    python benchmarks/onnx_runtime.py PACK EXPORT TEST_FILE

The export runs on its tokenizer.json and its graph alone. The pack says what it should give.
"""

import json
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import onnxruntime
import torch
import typer
from scoring import evenly, passages, percent, read_lines
from speed import in_turns
from tokenizers import Tokenizer
from transformers import AutoModelForMaskedLM, PreTrainedModel

import sidevocab
from sidevocab.cli.options import LocalModel, PackName, base_of, load_base

_PASSAGE_BYTES = 450


class Session:
    def __init__(self, model: PreTrainedModel, tokenizer: Tokenizer) -> None:
        options = onnxruntime.SessionOptions()
        # An idle session would otherwise keep a core busy during the other's turn.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with tempfile.TemporaryDirectory() as folder:
            torch.onnx.export(
                model.cpu().float(),
                (torch.ones(1, 8, dtype=torch.long),),
                path := Path(folder, "model.onnx"),
                dynamic_shapes=[{1: "length"}],
                verbose=False,
            )
            self._session = onnxruntime.InferenceSession(path, options)
        self.tokenizer = tokenizer

    def logits(self, ids: list[int]) -> np.ndarray:
        return self._session.run(None, {"input_ids": np.array([ids])})[0][0]

    def read(self, text: str) -> None:
        self.logits(self.tokenizer.encode(text).ids)


@torch.no_grad()
def fidelity(session: Session, vocab: sidevocab.SideVocab, texts: list[str]) -> dict[str, float]:
    """Compare the session with the wrapped model, with every seventh token masked."""
    same_ids, gaps, guesses = 0, [], []
    for text in texts:
        ids = vocab.tokenizer.encode(text)
        same_ids += session.tokenizer.encode(text).ids == ids
        masks = range(3, len(ids) - 1, 7)
        ids = [vocab.tokenizer.mask_token_id if at in masks else i for at, i in enumerate(ids)]
        expected = vocab.model(torch.tensor([ids], device=vocab.model.device)).logits[0, masks]
        actual = torch.tensor(session.logits(ids)[masks]).to(expected)
        gaps += (actual - expected).abs().amax(-1).tolist()
        guesses += zip(actual.argmax(-1).tolist(), expected.argmax(-1).tolist(), strict=True)
    return {
        "passages": len(texts),
        "same_ids": same_ids,
        "masks": len(guesses),
        "same_guesses": sum(ours == theirs for ours, theirs in guesses),
        "terms_among_guesses": sum(guess >= vocab.router.side_start for guess, _ in guesses),
        "largest_logit_gap": max(gaps),
    }


def main(
    pack: PackName,
    export: Path,
    test: Annotated[Path, typer.Argument(help="Domain text, one document a line.")],
    count: Annotated[int, typer.Option(min=1, help="How many passages to read.")] = 50,
    model: LocalModel = None,
) -> None:
    loaded = sidevocab.Pack.from_pretrained(pack)
    base, tokenizer = load_base(*base_of(loaded, model))
    plain = Session(base, tokenizer.backend_tokenizer)
    packed = Session(
        AutoModelForMaskedLM.from_pretrained(export),
        Tokenizer.from_file(str(export / "tokenizer.json")),
    )
    texts = evenly(passages(read_lines(test), _PASSAGE_BYTES), count)
    times = in_turns(plain.read, packed.read, [texts[0], *texts])[1:]
    size, vocab = len("".join(texts).encode()), sidevocab.wrap(base, tokenizer)
    vocab.load(loaded)
    tokens = [
        sum(len(session.tokenizer.encode(text)) for text in texts) for session in (plain, packed)
    ]
    figures = {
        "tokens_saved": percent(1 - tokens[1] / tokens[0]),
        "bytes_read_a_second": [round(size / sum(side)) for side in zip(*times, strict=True)],
    }
    print(json.dumps(figures | fidelity(packed, vocab, texts)))


if __name__ == "__main__":
    typer.run(main)
