"""Exporting: write, load again, compare, and only then put the folder in place."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.errors import ExportError
from sidevocab.exporting import texts
from sidevocab.exporting.comparison import Comparison
from sidevocab.exporting.model import plain_model
from sidevocab.exporting.tokenizer import plain_tokenizer
from sidevocab.files import OutputKind, check_destination, replacing
from sidevocab.host.adapters import adapter_keys
from sidevocab.host.view import ModelView
from sidevocab.pack import Pack
from sidevocab.wrapper import SideVocab, temporary_pack, unwrapped

RECORD = "sidevocab_export.json"

_WINDOW_TOKENS = 128
_COMPARED_WINDOWS = 8


def _find_conflict(folder: Path) -> str | None:
    try:
        own = set(json.loads((folder / RECORD).read_bytes())["files"])
    except (OSError, ValueError, LookupError, TypeError):
        own = set()
    foreign = {path.name for path in folder.iterdir()} - own
    return f"something other than an export ({min(foreign)})" if foreign else None


EXPORT_FOLDER = OutputKind("an export", ExportError, find_conflict=_find_conflict)


def export(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    pack: Pack,
    folder: str | os.PathLike[str],
    documents: Iterable[Any] | None = None,
    *,
    overwrite: bool = False,
    allow_other_weights: bool = False,
    progress: bool = True,
) -> Comparison:
    """Write the base and the pack as one ordinary checkpoint, if it then does what they do.

    `documents` are text of the domain to compare on. Without them, some is made for the terms.
    """
    if not isinstance(pack, Pack):
        raise ExportError("Pass export a pack. Open it with Pack.from_pretrained.")
    model = unwrapped(model, tokenizer)
    folder, view = Path(folder).expanduser(), ModelView(model, tokenizer)
    check_destination(folder, EXPORT_FOLDER, overwrite=overwrite)
    is_offloaded = any(weight.is_meta for weight in view.model.parameters())
    if getattr(view.model, "is_quantized", False) or is_offloaded or adapter_keys(view.model):
        raise ExportError("Export needs the plain base in memory. Merge any adapter into it first.")
    pack.manifest.base.check(view, allow_other_weights=allow_other_weights)
    given = None if documents is None else texts.passages(documents)
    kinds = texts.kinds_of_text(view, pack.terms, given, show=progress)
    with temporary_pack(model, tokenizer, pack, allow_other_weights=allow_other_weights) as vocab:
        compared = [list(_windows(vocab, view, kind[:_COMPARED_WINDOWS])) for kind in kinds]
        in_turns = chain.from_iterable(zip_longest(*(kind[_COMPARED_WINDOWS:] for kind in kinds)))
        fitted = _windows(vocab, view, filter(None, in_turns))
        with replacing(folder, EXPORT_FOLDER) as staged:
            plain_model(view, vocab.router, fitted).save_pretrained(staged)
            plain_tokenizer(vocab.tokenizer).save_pretrained(staged)
            comparison = Comparison.of(staged, vocab, given or texts.made_up(pack.terms), compared)
            if not comparison.is_close:
                raise ExportError(
                    f"Nothing was written: the export had {comparison}. {comparison.advice}"
                )
            files = [RECORD, *(path.name for path in staged.iterdir())]
            (staged / RECORD).write_text(
                json.dumps(asdict(comparison) | {"files": files}, indent=2)
            )
            check_destination(folder, EXPORT_FOLDER, overwrite=overwrite)
    return comparison


def _windows(vocab: SideVocab, view: ModelView, passages: Iterable[str]) -> Iterator[Tensor]:
    length = min(_WINDOW_TOKENS, view.context_length or _WINDOW_TOKENS)
    return (
        torch.tensor(vocab.tokenizer.encode(t, truncation=True, max_length=length))
        for t in passages
    )
