"""Sweep every causal and masked architecture: python benchmarks/architectures.py [MODEL_TYPE...]

Each shrunk model, wrapped, must give the logits, loss and greedy ids of a resized copy with the
same rows. The exit status is 1 if any is accepted and gives something else.
"""

import copy
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import transformers
import typer
from shrinking import KINDS, TooLargeError, character_tokenizer, shrunk_model
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

import sidevocab
from sidevocab.errors import UnsupportedModelError
from sidevocab.model.router import MASKED

_TERMS = ["apixaban", "stent", "lupus", "renal", "ECG"]
_TEXT = "an ECG, a stent or apixaban for renal lupus"
_SIZE_NAMES = (
    "vocab_size",
    "decoder_vocab_size",
    "vocab_size_per_layer_input",
    "unpadded_vocab_size",
)
_WHY_NOT_RUN = {
    TooLargeError: "it is still too large when shrunk",
    ImportError: "it needs a library that isn't installed",
}


class Status(StrEnum):
    right = "Right"
    refused = "Refused"
    wrong = "Wrong"
    not_compared = "Not compared"


class Result(NamedTuple):
    status: Status
    reason: str = ""
    """In plain words, for the page."""
    error: str = ""
    """The exception behind it, for the terminal."""


@torch.no_grad()
def check_architecture(kind: str, model_type: str, **changes: Any) -> Result:
    """Compare a shrunk model that has a pack with a resized copy. `changes` go to its config."""
    tokenizer = character_tokenizer()
    try:
        model = shrunk_model(kind, model_type, **changes)
        plain = torch.tensor([tokenizer.encode(_TEXT)[:12]] * 2)
        before = dict(_behaviour(model, plain))["logits"]
    except Exception as error:
        reason = _WHY_NOT_RUN.get(type(error), "the shrunk base doesn't run, even without a pack")
        return Result(Status.not_compared, reason, _one_line(error))

    untouched = copy.deepcopy(model)
    try:
        pack = sidevocab.Pack.from_terms(model, tokenizer, _TERMS)
        vocab = sidevocab.wrap(model, tokenizer)
        side_ids = vocab.ids(vocab.load(pack))
    except UnsupportedModelError as error:
        return Result(Status.refused, error.reason)

    ids = torch.tensor([vocab.tokenizer.encode(_TEXT)])
    ids = torch.cat([ids, ids.flip(1)])
    try:
        expected = dict(_behaviour(_resized_with_shared_rows(untouched, vocab, side_ids), ids))
    except Exception as error:
        return Result(Status.not_compared, "the resized copy doesn't run", _one_line(error))
    try:
        actual = dict(_behaviour(model, ids))
        for name, value in expected.items():
            assert name in actual, f"it gives no {name}"
            gap = (actual[name] - value).abs().max()
            assert torch.allclose(actual[name], value, 1e-4, 1e-4), (
                f"a gap of {gap:.2g} in its {name}"
            )
        after = dict(_behaviour(model, plain))["logits"]
        assert torch.equal(after[..., : before.shape[-1]], before), "its base logits change"
    except AssertionError as error:
        return Result(Status.wrong, str(error))
    except Exception as error:
        return Result(Status.wrong, "it fails with a pack loaded", _one_line(error))
    missing = {"loss", *(["generation"] if kind == "causal" else [])} - set(expected)
    return Result(Status.right, (missing and f"without {' or '.join(sorted(missing))}") or "")


def _behaviour(model: PreTrainedModel, ids: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield the logits, and the loss and greedy ids where the model can give them."""
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    model.generation_config = GenerationConfig(
        max_new_tokens=6, pad_token_id=0, decoder_start_token_id=2
    )
    calls = {
        "logits": lambda: model(**inputs, **decoder, use_cache=False).logits,
        "loss": lambda: model(**inputs, **decoder, use_cache=False, labels=ids).loss + 0,
        "generation": lambda: model.generate(**inputs),
    }
    for name, call in calls.items():
        torch.manual_seed(0)  # Some kinds of attention are random even in evaluation.
        try:
            yield name, call()
        except Exception:
            if name == "logits":
                raise


def _resized_with_shared_rows(
    base: PreTrainedModel, vocab: sidevocab.SideVocab, side_ids: range
) -> PreTrainedModel:
    """Remake `base` with a larger vocabulary, and give it and `vocab` the same random new rows.

    In every other tensor that grows with the vocabulary, a term has the entry of one of its pieces.
    """
    config = copy.deepcopy(base.config)
    for part in {id(held): held for held in (config, config.get_text_config())}.values():
        for name in _SIZE_NAMES:
            if isinstance(vars(part).get(name), int):
                setattr(part, name, side_ids.stop)
    resized = type(base)(config).eval()
    if config.model_type == "cpmant":  # Its prompt's rows follow the old vocabulary.
        resized.cpmant.vocab_size = base.cpmant.vocab_size
    forms = [vocab.tokenizer.backend_tokenizer.expand([i]) for i in side_ids]
    first_pieces, last_pieces = ([form[at] for form in forms] for at in (0, -1))
    is_anchored = vocab.packs["default"].manifest.anchored

    def grown(old: Tensor, new: Tensor, rows: Tensor) -> Tensor:
        new = new.clone()
        new[: len(old)], new[side_ids.start : side_ids.stop] = old, rows
        return new

    def grown_for_writing(old: Tensor, new: Tensor) -> Tensor:
        return grown(old, new, old[first_pieces] if is_anchored else old.mean(0))

    old_state = base.state_dict()
    # RWKV rescales its weights in its first pass.
    dict(_behaviour(resized, torch.arange(12)[None]))
    for name, new in resized.state_dict().items():
        if (old := old_state[name]).shape == new.shape:
            new.copy_(old)
        elif name.endswith(("bias", "logit_scale")):
            new.copy_(grown_for_writing(old.flatten(), new.flatten()).view_as(new))
        else:
            new.copy_(grown(old, new, old[last_pieces]))

    router, slots = vocab.router, slice(side_ids.start, side_ids.stop)
    embedding, head = resized.get_input_embeddings(), resized.get_output_embeddings()
    old_head = base.get_output_embeddings()
    head.weight = nn.Parameter(grown_for_writing(old_head.weight, head.weight))
    bias = torch.zeros(len(head.weight))  # Most heads have none of their own.
    head.register_forward_hook(lambda module, args, logits: logits + bias)
    embedding.weight[slots] = embedding.weight.std() * torch.randn_like(embedding.weight[slots])
    router.inputs[:] = embedding(torch.tensor([side_ids]))[0]
    added = router.outputs.normal_(std=2 * float(old_head.weight.std()))
    if config.model_type == "dory":  # Its head scales each token's logit by itself.
        added = added / (head.logit_scale[slots, None] * head.logit_scale_factor)
    head.weight[slots] += added
    unused = slice(len(old_head.weight), side_ids.start)  # Where the embedding has more rows.
    head.weight[unused], bias[unused] = 0, MASKED
    bias[slots] = router.bias.normal_(0.5)
    return resized


def _one_line(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 150)


def render_page(results: dict[tuple[str, str], Result]) -> str:
    """Return the text of docs/models.md."""
    groups = defaultdict(list)
    for (kind, model_type), result in results.items():
        groups[result.status, kind].append((model_type, result.reason))
    lines = [
        "# Supported models",
        "",
        f"With transformers {transformers.__version__}. This page is written by",
        "`python benchmarks/architectures.py --out docs/models.md`; "
        "[the benchmarks](benchmarks.md#architectures) have its method.",
        "",
        f"| | {' | '.join(Status)} |",
        "|---" * (1 + len(Status)) + "|",
        *(f"| {k} | {' | '.join(str(len(groups[v, k])) for v in Status)} |" for k in KINDS),
    ]
    for kind in KINDS:
        names = (
            f"{name} (checked {note})" if note else name
            for name, note in groups[Status.right, kind]
        )
        lines += [
            "",
            f"## Right: {kind}",
            "",
            *textwrap.wrap(", ".join(names), 100, break_on_hyphens=False),
        ]
    for status in list(Status)[1:]:
        rows = [
            f"| {name} ({kind}) | {reason.replace('|', '/')} |"
            for kind in KINDS
            for name, reason in groups[status, kind]
        ]
        if rows:
            lines += ["", f"## {status}", "", "| Model type | Why |", "|---|---|", *rows]
    return "\n".join(lines) + "\n"


def main(
    model_types: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None,
    out: Annotated[Path | None, typer.Option(help="Where to write the list, in Markdown.")] = None,
) -> None:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    results = {}
    for kind, (_, mapping) in KINDS.items():
        for model_type in sorted(set(mapping) & set(model_types or mapping)):
            results[kind, model_type] = result = check_architecture(kind, model_type)
            print(kind, model_type, *result, sep="\t", flush=True)
    if out:
        out.write_text(render_page(results), encoding="utf-8")
    raise typer.Exit(any(result.status is Status.wrong for result in results.values()))


if __name__ == "__main__":
    typer.run(main)
