"""Sweep every causal and masked architecture: python benchmarks/architectures.py [MODEL_TYPE...]

Each tiny model, wrapped, must give the logits, loss and greedy ids of a resized copy that holds the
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
from tiny_models import KINDS, tiny_model, tiny_tokenizer
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

import sidevocab
from sidevocab.errors import UnsupportedModelError
from sidevocab.runtime.router import MASKED

_TERMS = ["apixaban", "stent", "lupus", "renal", "ECG"]
_TEXT = "an ECG, a stent or apixaban for renal lupus"
_SIZE_NAMES = (
    "vocab_size",
    "decoder_vocab_size",
    "vocab_size_per_layer_input",
    "unpadded_vocab_size",
)


class Verdict(StrEnum):
    right = "Right"
    refused = "Refused"
    wrong = "Wrong"
    not_compared = "Not compared"


class Outcome(NamedTuple):
    verdict: Verdict
    reason: str = ""


@torch.no_grad()
def judge(kind: str, model_type: str, **changes: Any) -> Outcome:
    tokenizer = tiny_tokenizer()
    try:
        model = tiny_model(kind, model_type, **changes)
        plain = torch.tensor([tokenizer.encode(_TEXT)[:12]] * 2)
        before = dict(_behaviour(model, plain))["logits"]
    except Exception as error:
        return Outcome(Verdict.not_compared, f"the tiny base doesn't run ({_brief(error)})")

    untouched = copy.deepcopy(model)
    try:
        pack = sidevocab.Pack.from_terms(model, tokenizer, _TERMS)
        vocab = sidevocab.wrap(model, tokenizer)
        side_ids = vocab.ids(vocab.load(pack))
    except UnsupportedModelError as error:
        return Outcome(Verdict.refused, str(error).partition(": ")[2].partition(". The model")[0])

    ids = torch.tensor([vocab.tokenizer.encode(_TEXT)])
    ids = torch.cat([ids, ids.flip(1)])
    try:
        expected = dict(_behaviour(_resized_with_shared_rows(untouched, vocab, side_ids), ids))
    except Exception as error:
        return Outcome(Verdict.not_compared, f"the resized copy doesn't run ({_brief(error)})")
    try:
        actual = dict(_behaviour(model, ids))
        for name, value in expected.items():
            assert name in actual, f"it gives no {name}"
            gap = (actual[name] - value).abs().max()
            assert torch.allclose(actual[name], value, 1e-4, 1e-4), (
                f"a gap of {gap:.2g} in its {name}"
            )
        after = dict(_behaviour(model, plain))["logits"]
        assert torch.equal(after[..., : before.shape[-1]], before), "old logits"
    except Exception as error:
        return Outcome(Verdict.wrong, _brief(error))
    missing = {"loss", *(["generation"] if kind == "causal" else [])} - set(expected)
    return Outcome(Verdict.right, (missing and f"without {' or '.join(sorted(missing))}") or "")


def _behaviour(model: PreTrainedModel, ids: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Logits, and the loss and greedy ids where the model can give them."""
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
    """`base`, made anew with a larger vocabulary. It and `vocab` get the same random new rows.

    In every other tensor that grows with the vocabulary, a term has the entry of one of its pieces.
    """
    config = copy.deepcopy(base.config)
    for part in {id(each): each for each in (config, config.get_text_config())}.values():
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
    dict(
        _behaviour(resized, torch.arange(12)[None])
    )  # RWKV rescales its weights in its first pass.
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


def _brief(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 150)


def page(outcomes: dict[tuple[str, str], Outcome]) -> str:
    """The list of supported models, as the docs have it."""
    groups = defaultdict(list)
    for (kind, model_type), outcome in outcomes.items():
        groups[outcome.verdict, kind].append((model_type, outcome.reason))
    lines = [
        "# Supported models",
        "",
        f"With transformers {transformers.__version__}. This page is written by",
        "`python benchmarks/architectures.py --out docs/models.md`; "
        "[the benchmarks](benchmarks.md#architectures) have its method.",
        "",
        f"| | {' | '.join(Verdict)} |",
        "|---" * (1 + len(Verdict)) + "|",
        *(f"| {k} | {' | '.join(str(len(groups[v, k])) for v in Verdict)} |" for k in KINDS),
    ]
    for kind in KINDS:
        names = (
            f"{name} (checked {note})" if note else name
            for name, note in groups[Verdict.right, kind]
        )
        lines += ["", f"## Right: {kind}", "", *textwrap.wrap(", ".join(names), 100)]
    for verdict in list(Verdict)[1:]:
        rows = [
            f"| {name} ({kind}) | {reason.replace('|', '/')} |"
            for kind in KINDS
            for name, reason in groups[verdict, kind]
        ]
        if rows:
            lines += ["", f"## {verdict}", "", "| Model type | Why |", "|---|---|", *rows]
    return "\n".join(lines) + "\n"


def main(
    model_types: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None,
    out: Annotated[Path | None, typer.Option(help="Where to write the list, in Markdown.")] = None,
) -> None:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    outcomes = {}
    for kind, (_, mapping) in KINDS.items():
        for model_type in sorted(set(mapping) & set(model_types or mapping)):
            outcomes[kind, model_type] = outcome = judge(kind, model_type)
            print(kind, model_type, *outcome, sep="\t", flush=True)
    if out:
        out.write_text(page(outcomes), encoding="utf-8")
    raise typer.Exit(any(outcome.verdict is Verdict.wrong for outcome in outcomes.values()))


if __name__ == "__main__":
    typer.run(main)
