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
from sidevocab.host.adapters import adapter_keys
from sidevocab.host.anatomy import Host
from sidevocab.pack import Pack
from sidevocab.pack.folder import replacing
from sidevocab.wrapper import SideVocab, lending, unwrapped

RECORD = "sidevocab_export.json"

_WINDOW_TOKENS = 128
_COMPARED_WINDOWS = 8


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
    folder, host = Path(folder).expanduser(), Host(model, tokenizer)
    check_destination(folder, overwrite=overwrite)
    is_offloaded = any(weight.is_meta for weight in host.model.parameters())
    if getattr(host.model, "is_quantized", False) or is_offloaded or adapter_keys(host.model):
        raise ExportError("Export needs the plain base in memory. Merge any adapter into it first.")
    pack.manifest.base.check(host, allow_other_weights=allow_other_weights)
    given = None if documents is None else texts.passages(documents)
    kinds = texts.kinds_of_text(host, pack.terms, given, show=progress)
    with lending(model, tokenizer, pack, allow_other_weights=allow_other_weights) as vocab:
        compared = [list(_windows(vocab, host, kind[:_COMPARED_WINDOWS])) for kind in kinds]
        in_turns = chain.from_iterable(zip_longest(*(kind[_COMPARED_WINDOWS:] for kind in kinds)))
        fitted = _windows(vocab, host, filter(None, in_turns))
        with replacing(folder) as staged:
            plain_model(host, vocab.router, fitted).save_pretrained(staged)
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
            check_destination(folder, overwrite=overwrite)
    return comparison


def check_destination(folder: Path, *, overwrite: bool) -> None:
    if not os.path.lexists(folder) or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        own = set(json.loads((folder / RECORD).read_bytes())["files"])
    except (OSError, ValueError, LookupError, TypeError):
        own = set()
    if not own or any(path.name not in own for path in folder.iterdir()):
        raise ExportError(f"{folder} holds something other than an export. Choose a new folder.")
    if not overwrite:
        raise ExportError(
            f"{folder} holds an export. Replace it with --overwrite (overwrite=True)."
        )


def _windows(vocab: SideVocab, host: Host, passages: Iterable[str]) -> Iterator[Tensor]:
    length = min(_WINDOW_TOKENS, host.context_length or _WINDOW_TOKENS)
    return (
        torch.tensor(vocab.tokenizer.encode(t, truncation=True, max_length=length))
        for t in passages
    )
