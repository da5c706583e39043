"""Many packs on one model: python benchmarks/serving.py scale|stack ..."""

import json
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated

import psutil
import torch
import typer
from scoring import TextScores, passages, read_lines
from speed import in_turns, phrases, timed
from transformers import PreTrainedModel

import sidevocab
from sidevocab import Pack
from sidevocab.cli.options import LocalModel, PackName, base_of, load_base

_STEPS = 32

app = typer.Typer()


def step_ratio(base: PreTrainedModel, wrapped: PreTrainedModel, turns: int) -> float:
    """Compare the time of greedy `generate` steps, with their logits processors and set-up."""

    def write(model: PreTrainedModel, turn: int) -> None:
        ids = torch.tensor([[100 + turn]], device=model.device)
        lengths = {"min_new_tokens": _STEPS, "max_new_tokens": _STEPS}
        model.generate(ids, attention_mask=ids > 0, do_sample=False, pad_token_id=0, **lengths)

    times = in_turns(partial(write, base), partial(write, wrapped), range(turns))
    return round(median(own / plain for plain, own in times), 3)


@app.command()
@torch.no_grad()
def scale(
    pack: PackName,
    text: Annotated[Path, typer.Argument(help="The other packs' terms are cut from it.")],
    packs: int = 50,
    cycles: int = 1000,
    turns: int = 20,
    model: LocalModel = None,
) -> None:
    """Time switching and generating among many packs. PACK, filled to 1,000 terms, is active."""
    active = Pack.from_pretrained(pack)
    base, tokenizer = load_base(*base_of(active, model))
    terms = phrases(read_lines(text), tokenizer, 5000)
    if len(active.terms) < 1000:
        active = active.add_terms(base, tokenizer, terms[: 1000 - len(active.terms)])
    large, small = (Pack.from_terms(base, tokenizer, terms[:n]) for n in (5000, 1000))
    for capacity in (None, (packs + 5) * 2100):
        vocab = sidevocab.wrap(*load_base(*base_of(active, model)), capacity=capacity)
        with TemporaryDirectory() as folder:
            large.save_pretrained(folder)
            figures = {"load_5000_terms_s": round(timed(partial(vocab.load, folder, "large")), 3)}
        vocab.unload("large")
        vocab.load(active, "active", merge_terms=True)

        def cycle(vocab: sidevocab.SideVocab = vocab) -> tuple[int, float]:
            vocab.unload(vocab.load(small, "passing", activate=False))
            return vocab.model.config.vocab_size, round(psutil.Process().memory_info().rss / 1e6)

        if not capacity:
            states = [cycle() for _ in range(cycles)]
            figures["width_and_mb_after_10_and_all_cycles"] = states[:10][-1], states[-1]
        for number in range(packs - 1):
            vocab.load(small, str(number), activate=False)
        for label, names in {"use_ms": ["0"], "use_two_ms": ["0", "active"]}.items():
            times = [timed(partial(vocab.use, *names)) for _ in range(200)]
            figures[label] = round(1000 * median(times), 3)
        vocab.use("active")
        figures["step"] = step_ratio(base, vocab.model, turns)
        width = vocab.model.config.vocab_size
        print(json.dumps({"capacity": capacity, "width": width, **figures}), flush=True)


@app.command()
def stack(
    pack: Annotated[list[str], typer.Option(help="In the order of the stack.")],
    test: Annotated[list[Path], typer.Option(help="For each pack, text of its domain.")],
    count: int = 32,
    model: LocalModel = None,
) -> None:
    """Measure what each domain saves and costs with its own pack, and with all of them."""
    vocab = sidevocab.from_pretrained(pack[0], model, name=pack[0])
    for other in pack[1:]:
        vocab.load(other, other)
    for own, path in zip(pack, test, strict=True):
        vocab.use()
        base = TextScores.of(vocab.model, vocab.tokenizer, passages(read_lines(path)), count)
        for label, names in {"alone": [own], "stacked": pack}.items():
            vocab.use(*names)
            print(
                json.dumps({"pack": own, label: base.compare(vocab.model, vocab.tokenizer)}),
                flush=True,
            )


if __name__ == "__main__":
    app()
