"""Exporting: write, load again, compare, and only then put the folder in place."""

import json
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.errors import ExportError
from sidevocab.exporting.comparison import Comparison
from sidevocab.exporting.model import plain_model
from sidevocab.exporting.tokenizer import plain_tokenizer
from sidevocab.host.adapters import adapter_keys
from sidevocab.host.anatomy import SAMPLE_TEXT, Host
from sidevocab.inputs.corpus import cut, sample_documents
from sidevocab.pack import Pack
from sidevocab.pack.folder import replacing
from sidevocab.wrapper import SideVocab, lending, unwrapped

RECORD = "sidevocab_export.json"

_DOCUMENTS = 500
_DOCUMENT_BYTES = 1000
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
) -> Comparison:
    """Write the base and the pack as one ordinary checkpoint, if it then does what they do.

    `documents` are text of the domain to compare on. Without them, the terms are set in prose.
    """
    if not isinstance(pack, Pack):
        raise ExportError("Pass export a pack. Open it with Pack.from_pretrained.")
    model = unwrapped(model, tokenizer)
    folder, host = Path(folder).expanduser(), Host(model, tokenizer)
    check_destination(folder, overwrite=overwrite)
    is_quantised = getattr(host.model, "is_quantized", False)
    if is_quantised or host.embedding.weight.is_meta or adapter_keys(host.model):
        raise ExportError("Export needs the plain base in memory. Merge any adapter into it first.")
    texts = _made_up(pack) if documents is None else _passages(documents)
    with lending(model, tokenizer, pack, allow_other_weights=allow_other_weights) as vocab:
        compared = list(_windows(vocab, host, texts[:_COMPARED_WINDOWS]))
        # Never the compared text, and made-up text where there is too little of the rest.
        fitted = _windows(vocab, host, [*texts[_COMPARED_WINDOWS:], *_made_up(pack, seed=1)])
        with replacing(folder) as staged:
            plain_model(host, vocab.router, fitted).save_pretrained(staged)
            plain_tokenizer(vocab.tokenizer).save_pretrained(staged)
            comparison = Comparison.of(staged, vocab, texts, compared)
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


def _windows(vocab: SideVocab, host: Host, texts: Sequence[str]) -> Iterator[Tensor]:
    length = min(_WINDOW_TOKENS, host.context_length or _WINDOW_TOKENS)
    return (
        torch.tensor(vocab.tokenizer.encode(t, truncation=True, max_length=length)) for t in texts
    )


def _passages(documents: Iterable[Any]) -> list[str]:
    passages = [part for each in sample_documents(documents) for part in cut(each, _DOCUMENT_BYTES)]
    return random.Random(0).sample(passages, min(_DOCUMENTS, len(passages)))


def _made_up(pack: Pack, seed: int = 0) -> list[str]:
    rng, words = random.Random(seed), SAMPLE_TEXT.split()
    terms: Sequence[str] = [term.text for term in pack.terms]

    def phrase() -> str:
        start = rng.randrange(len(words))
        return " ".join([*words[start : start + rng.randint(1, 6)], rng.choice(terms)])

    return [" ".join(phrase() for _ in range(12)) for _ in range(_DOCUMENTS)]
