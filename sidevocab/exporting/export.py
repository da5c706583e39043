"""Exporting a pack: write a checkpoint, load it again, compare, and only then put it in place."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.config import Precision
from sidevocab.errors import ExportError
from sidevocab.exporting.comparison import Comparison, Samples, compare_export
from sidevocab.exporting.gguf import GGUF_FILE, check_convertible, write_gguf
from sidevocab.exporting.model import plain_model
from sidevocab.exporting.tokenizer import save_plain_tokenizer
from sidevocab.files import (
    OutputKind,
    check_destination,
    check_not_input,
    names_in,
    replacing,
    user_path,
)
from sidevocab.integrations.checkpoint_index import INDEX, SENTENCE_FILES
from sidevocab.loading import base_name, from_pretrained, temporary_pack, unwrapped
from sidevocab.model.loading import load_base
from sidevocab.model.peft_layers import adapter_keys, merge_adapters
from sidevocab.model.view import ModelView
from sidevocab.pack import Pack
from sidevocab.readers.documents import Documents
from sidevocab.terms import Term
from sidevocab.tokenization.tokenizer import is_whisper
from sidevocab.wrapper import SideVocab

RECORD = "sidevocab_export.json"
"""The file that keeps an export's comparison, and lists the files that belong to it."""


def _find_conflict(folder: Path) -> str | None:
    try:
        own_files = set(json.loads((folder / RECORD).read_bytes())["files"])
    except (OSError, ValueError, LookupError, TypeError):
        own_files = set()
    other_files = names_in(folder) - own_files
    return f"something other than an export ({min(other_files)})" if other_files else None


EXPORT_FOLDER = OutputKind("an export", ExportError, find_conflict=_find_conflict)


def export(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    pack: Pack,
    folder: str | os.PathLike[str],
    documents: Documents | None = None,
    *,
    gguf: bool = False,
    merge_terms: bool | None = None,
    allow_lost_terms: bool = False,
    overwrite: bool = False,
    allow_other_weights: bool = False,
    progress: bool = True,
) -> Comparison:
    """Write a base and a pack as one ordinary checkpoint, which loads without sidevocab.

    The checkpoint is loaded again and compared with the wrapped model. Unless they are close,
    nothing is written. The model is left as it was.

    >>> sidevocab.export(model, tokenizer, pack, "plain", documents).is_exact
    True

    Args:
        model: The pack's base, which may be a `SentenceTransformer`. It must be in memory, not
            quantised, and have any peft adapter merged. If it is wrapped, the packs that it has
            loaded play no part.
        tokenizer: The base's tokenizer.
        pack: The pack to export. Its removed terms are erased from the checkpoint.
        folder: Where to write the model and its tokenizer.
        documents: Text from the domain to compare on, and to fit on if the head has no bias.
            Without it, synthetic text is used.
        gguf: Whether to put a `model.gguf` for llama.cpp in the folder too.
        merge_terms: As in `SideVocab.load`.
        allow_lost_terms: Whether to write it even if it recalls under three quarters as many
            merged terms as the base. It has no copy mechanism, so that is likely.
        overwrite: Whether to replace an earlier export. No other folder is ever replaced.
        allow_other_weights: Whether to accept a fine-tune of the pack's base.
        progress: Whether to show progress on standard error.

    Returns:
        How the checkpoint differs from the wrapped model.

    Raises:
        ExportError: If `pack` isn't a pack or is read-only, the folder can't be written, the base
            isn't plain and in memory or can't be written as GGUF, or the checkpoint isn't close to
            the wrapped model or loses its terms.
        UnsupportedModelError: If the architecture has a weight that can't be resized for the terms.
        WrongBaseError: If the pack was built for another model.
        FileError: If the base was loaded from `folder`.
        CorpusError: If `documents` is empty or can't be read.
    """
    if not isinstance(pack, Pack):
        raise ExportError("Pass export a pack. Open it with Pack.from_pretrained.")
    pack = pack.as_loaded(merge_terms)
    _check_terms(pack.terms, is_read_only=pack.read_only)
    model = unwrapped(model, tokenizer)
    view = ModelView(model, tokenizer)
    writer = _Writer(user_path(folder), gguf, allow_lost_terms, overwrite)
    writer.check(view)
    pack.manifest.base.check(view, allow_other_weights=allow_other_weights)

    pack = pack.erase_removed()  # An export is made to be shared, like a push to the Hub.
    samples = Samples.of(view, pack.terms, documents, progress=progress)
    options = {"allow_other_weights": allow_other_weights, "merge_terms": True, "drafting": False}
    with TemporaryDirectory() as modules:
        if view.sentence_module:
            view.sentence_module.encoder.save(modules, create_model_card=False)
        with temporary_pack(model, tokenizer, pack, **options) as vocab:
            return writer.write(vocab, view, samples, Path(modules))


def export_saved(
    source: Path,
    folder: Path,
    documents: Documents | None,
    *,
    model: str | None,
    dtype: Precision | None,
    merge_terms: bool | None,
    allow_other_weights: bool,
    **writing: bool,
) -> tuple[Comparison, list[Pack]]:
    """Load a saved pack or checkpoint with its base, and export it.

    Args:
        source: The folder of the pack or checkpoint.
        folder: Where to write the export.
        documents: As in `export`, like `merge_terms` and `allow_other_weights`.
        model: The base's folder or Hub id, if it isn't the one that `source` names.
        dtype: The dtype to load the base in, and so to export in.
        **writing: `gguf`, `allow_lost_terms` and `overwrite`, as in `export`.

    Returns:
        The comparison, and the packs that the export holds.
    """
    loading: dict[str, Any] = {"dtype": dtype} if dtype else {}
    if (source / INDEX).exists():
        if merge_terms is not None:
            raise ExportError("A checkpoint keeps its saved options. Leave out --merge-terms.")
        if not torch.accelerator.is_available():  # Merging in bf16 would round small updates away.
            loading.setdefault("dtype", "float32")
        loaded = from_pretrained(source, model, allow_other_weights=allow_other_weights, **loading)
        vocab = getattr(loaded, "sidevocab", loaded)  # A sentence encoder holds its wrapper.
        comparison = _export_checkpoint(vocab, source, _Writer(folder, **writing), documents)
        return comparison, [vocab.packs[name] for name in vocab.active]

    pack = Pack.from_pretrained(source)
    name, _ = base_name(pack.manifest.base, model)
    revision = pack.manifest.base.revision if name == pack.manifest.base.name else None
    comparison = export(
        *load_base(name, revision, **loading),
        pack,
        folder,
        documents,
        merge_terms=merge_terms,
        allow_other_weights=allow_other_weights,
        **writing,
    )
    return comparison, [pack]


def _export_checkpoint(
    vocab: SideVocab, checkpoint: Path, writer: "_Writer", documents: Documents | None
) -> Comparison:
    """Merge the adapters of `vocab`, which was loaded from `checkpoint`, and write its model."""
    if not vocab.active:
        raise ExportError("This checkpoint has no active pack. Save it with one, or unwrap it.")
    active = vocab.registry.active.packs.values()
    terms = [term for loaded in active for term in loaded.term_index.terms if not term.removed]
    is_read_only = any(loaded.options.read_only for loaded in active)
    _check_terms(terms, is_read_only=is_read_only and vocab.model.can_generate())
    if vocab.peft_model and vocab.peft_model.active_peft_config.is_prompt_learning:
        raise ExportError("A learned prompt can't be merged into a model. Serve it with sidevocab.")
    merge_adapters(vocab.model)
    view = ModelView(vocab.model, vocab.tokenizer)
    writer.check(view)

    base = ModelView(unwrapped(vocab.model, vocab.tokenizer), vocab.tokenizer)
    return writer.write(vocab, view, Samples.of(base, terms, documents, progress=True), checkpoint)


def _check_terms(terms: Sequence[Term], *, is_read_only: bool) -> None:
    """Refuse the packs that only work with sidevocab's own code."""
    if not terms:
        raise ExportError(
            "This pack is only for speculative decoding, and has no terms to export. Serve it with "
            "sidevocab, or build and export it with --merge-terms (merge_terms=True)."
        )
    if is_read_only:
        raise ExportError(
            "A read-only pack needs sidevocab's logits processor to reproduce its terms, and an "
            "export has none. Build the pack without --read-only."
        )
    if any(term.meaning and not any(term.forms) for term in terms):
        raise ExportError(
            "A generative model gets a term's meaning after its first mention, which a plain "
            "tokenizer can't do. An export would lose that, so serve the pack with sidevocab."
        )


@dataclass(frozen=True)
class _Writer:
    """Writes one export. The fields are the arguments of `export`."""

    folder: Path
    gguf: bool
    allow_lost_terms: bool
    overwrite: bool

    def check(self, view: ModelView) -> None:
        """Refuse a folder or a base that can't be used, before the long work starts."""
        model = view.model
        check_destination(self.folder, EXPORT_FOLDER, overwrite=self.overwrite)
        check_not_input(self.folder, [Path(model.name_or_path)] if model.name_or_path else [])
        is_offloaded = any(weight.is_meta for weight in model.parameters())
        if getattr(model, "is_quantized", False) or is_offloaded or adapter_keys(model):
            raise ExportError(
                "Export needs the plain base in memory. Merge any adapter into it first."
            )
        if is_whisper(type(view.tokenizer)):
            raise ExportError(
                "Without sidevocab, Whisper takes every new id for a timestamp, and cuts its "
                "transcripts there. Serve the pack with sidevocab."
            )
        if self.gguf:
            check_convertible(view)

    def write(
        self, vocab: SideVocab, view: ModelView, samples: Samples, modules: Path
    ) -> Comparison:
        """Write the wrapped model and its active packs, and keep them if the comparison passes.

        A sentence encoder's other modules, such as its pooling, are copied from `modules`.
        """
        with replacing(self.folder, EXPORT_FOLDER) as staged:
            windows = samples.windows_to_fit(vocab.tokenizer)
            plain_model(view, vocab.registry, windows).save_pretrained(staged)
            save_plain_tokenizer(vocab.tokenizer, vocab.processor, staged)
            for source in chain.from_iterable(map(modules.glob, SENTENCE_FILES)):
                copy = staged / source.relative_to(modules)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(source, copy)

            comparison = compare_export(staged, vocab, samples)
            judged = replace(comparison, recall=None) if self.allow_lost_terms else comparison
            if not judged.is_close:
                raise ExportError(f"Nothing was written: the export had {judged}. {judged.advice}")
            if self.gguf:
                write_gguf(staged, staged / GGUF_FILE, view.tokenizer)
            files = [RECORD, *(path.name for path in staged.iterdir())]
            record = asdict(comparison) | {"files": files}
            (staged / RECORD).write_text(json.dumps(record, indent=2, default=dict))
            # Another process may have written there meanwhile.
            check_destination(self.folder, EXPORT_FOLDER, overwrite=self.overwrite)
        return comparison
