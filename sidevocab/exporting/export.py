"""Exporting a pack: write a checkpoint, load it again, compare, and only then put it in place."""

import json
import os
import random
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import chain, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.borrowing import temporary_pack, unwrapped
from sidevocab.distributed import Distributed
from sidevocab.errors import ExportError
from sidevocab.evaluation.frozen import FrozenModel
from sidevocab.evaluation.synthetic import TEXT_TOKENS, write_for, write_ordinary
from sidevocab.exporting.comparison import Comparison, compare_export
from sidevocab.exporting.gguf import GGUF_FILE, check_convertible, write_gguf
from sidevocab.exporting.model import plain_model
from sidevocab.exporting.tokenizer import check_exportable, save_plain_tokenizer
from sidevocab.files import (
    OutputKind,
    check_destination,
    check_not_input,
    names_in,
    replacing,
    user_path,
)
from sidevocab.integrations.checkpoint_index import SENTENCE_FILES, CheckpointIndex
from sidevocab.model.peft_layers import adapter_keys, merge_adapters
from sidevocab.model.view import SAMPLE_TEXT, ModelView
from sidevocab.pack import Pack
from sidevocab.readers.corpus import cut, sample_documents
from sidevocab.readers.documents import Documents
from sidevocab.terms import Term, starts_unspaced
from sidevocab.wrapper import SideVocab

RECORD = "sidevocab_export.json"
"""The file that keeps an export's comparison, and lists the files that belong to it."""

_PASSAGE_COUNT = 500
_ADDED_TOKEN_PASSAGES = _CHAT_PASSAGES = 50
_PASSAGE_BYTES = 1000
_WINDOW_TOKENS = 128
_COMPARED_WINDOWS = 8

_SYNTHETIC_TOKENS_PER_DIMENSION = 3
_MIN_FITTING_TEXTS = 32
_CHAT_QUESTION_CHARACTERS = 100

_TERMS_PER_TEMPLATE_PASSAGE = 12
_SPACED_TEMPLATES = " {} ", " {} ", " {}, ", " {}. ", " ({}) ", "\n{} "
_UNSPACED_TEMPLATES = "{}", "{}，", "的{}。"
_ADDED_TOKEN_TEMPLATES = "{}", " {}", "{} ", " {} ", "\n\n{}\n"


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
            Without it, text is made for the terms.
        gguf: Whether to put a `model.gguf` for llama.cpp in the folder too.
        merge_terms: As in `SideVocab.load`.
        allow_lost_terms: Whether to write it even if it gives back under three quarters as many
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
        UnsupportedModelError: If the architecture has a weight that can't be grown for the terms.
        WrongBaseError: If the pack was built for another model.
        FileError: If the base was loaded from `folder`.
        CorpusError: If `documents` is empty or can't be read.
    """
    if not isinstance(pack, Pack):
        raise ExportError("Pass export a pack. Open it with Pack.from_pretrained.")
    pack = pack.as_loaded(merge_terms)
    if not pack.terms:
        raise ExportError(
            "This pack only drafts, and has no terms to export. Serve its base as it is, or build "
            "and export it with --merge-terms (merge_terms=True)."
        )
    _check_writes(pack.read_only)
    _check_meanings(pack.terms)
    model = unwrapped(model, tokenizer)
    view = ModelView(model, tokenizer)
    folder = user_path(folder)
    _check_model_and_folder(view, folder, gguf=gguf, overwrite=overwrite)
    pack.manifest.base.check(view, allow_other_weights=allow_other_weights)

    pack = pack.erase_removed()  # An export gets shipped, as a push does.
    texts = _Texts.of(view, pack.terms, documents, show=progress)
    options = {"allow_other_weights": allow_other_weights, "merge_terms": True, "drafting": False}
    with TemporaryDirectory() as modules:
        if view.sentence_module:
            view.sentence_module.encoder.save(modules, create_model_card=False)
        with temporary_pack(model, tokenizer, pack, **options) as vocab:
            return _write(
                vocab,
                view,
                texts,
                folder,
                Path(modules),
                gguf=gguf,
                allow_lost_terms=allow_lost_terms,
                overwrite=overwrite,
            )


def export_checkpoint(
    vocab: SideVocab,
    checkpoint: Path,
    folder: Path,
    documents: Documents | None = None,
    *,
    gguf: bool = False,
    allow_lost_terms: bool = False,
    overwrite: bool = False,
) -> Comparison:
    """Export all that a checkpoint trained, with its active packs. The rest is as in `export`.

    Args:
        vocab: What was loaded from the checkpoint. Its adapters are merged into its model.
        checkpoint: Its folder. A sentence encoder's other modules are copied from it.
    """
    if not vocab.active:
        raise ExportError("This checkpoint has no active pack. Save it with one, or unwrap it.")
    saved = CheckpointIndex.read(checkpoint).packs
    is_read_only = any(pack.options.read_only for pack in saved if pack.name in vocab.active)
    _check_writes(is_read_only and vocab.model.can_generate())
    if vocab.peft_model and vocab.peft_model.active_peft_config.is_prompt_learning:
        raise ExportError("A learned prompt can't be merged into a model. Serve it with sidevocab.")
    merge_adapters(vocab.model)
    view = ModelView(vocab.model, vocab.tokenizer)
    _check_model_and_folder(view, folder, gguf=gguf, overwrite=overwrite)

    packs = vocab.packs
    terms = [term for name in vocab.active for term in packs[name].terms]
    _check_meanings(terms)
    base = ModelView(unwrapped(vocab.model, vocab.tokenizer), vocab.tokenizer)
    texts = _Texts.of(base, terms, documents, show=True)
    return _write(
        vocab,
        view,
        texts,
        folder,
        checkpoint,
        gguf=gguf,
        allow_lost_terms=allow_lost_terms,
        overwrite=overwrite,
    )


def _check_writes(is_read_only: bool) -> None:
    if is_read_only:
        raise ExportError(
            "A read-only pack needs sidevocab's logits processor to spell its terms back, and an "
            "export has none. Build the pack without --read-only."
        )


def _check_meanings(terms: Sequence[Term]) -> None:
    if any(term.meaning and not any(term.forms) for term in terms):
        raise ExportError(
            "A model that writes gets a term's meaning after its first mention, which a plain "
            "tokenizer can't do. An export would lose that, so serve the pack with sidevocab."
        )


def _check_model_and_folder(view: ModelView, folder: Path, *, gguf: bool, overwrite: bool) -> None:
    check_destination(folder, EXPORT_FOLDER, overwrite=overwrite)
    check_not_input(folder, [Path(view.model.name_or_path)] if view.model.name_or_path else [])
    is_offloaded = any(weight.is_meta for weight in view.model.parameters())
    if getattr(view.model, "is_quantized", False) or is_offloaded or adapter_keys(view.model):
        raise ExportError("Export needs the plain base in memory. Merge any adapter into it first.")
    check_exportable(view.tokenizer)
    if gguf:
        check_convertible(view)


class _Texts(NamedTuple):
    """What an export is fitted and compared on: `by_kind` for logits, `passages` for ids."""

    by_kind: list[list[str]]
    passages: list[str]

    @classmethod
    def of(
        cls, base: ModelView, terms: Sequence[Term], documents: Documents | None, *, show: bool
    ) -> "_Texts":
        given = [] if documents is None else _sample_passages(documents)
        passages = given or _template_passages(terms)
        if added := [term for term in terms if term.is_added_token]:  # A corpus may lack them.
            passages = passages + _template_passages(added)[:_ADDED_TOKEN_PASSAGES]
        if base.tokenizer.chat_template:  # Text beside special tokens is spaced in its own way.
            chats = [[{"role": "user", "content": text}] for text in passages[:_CHAT_PASSAGES]]
            passages = passages + base.tokenizer.apply_chat_template(chats, tokenize=False)
        return cls(_text_sets(base, terms, given, show=show), passages)


def _write(
    vocab: SideVocab,
    view: ModelView,
    texts: _Texts,
    folder: Path,
    modules: Path,
    *,
    gguf: bool,
    allow_lost_terms: bool,
    overwrite: bool,
) -> Comparison:
    """Write the wrapped model and its active packs, and put them in place if they compare well.

    A sentence encoder's other modules, such as its pooling, are copied from the folder `modules`.
    """
    with replacing(folder, EXPORT_FOLDER) as staged:
        # The texts that the logits are compared on are held out from the fit.
        held_out = [list(_encode(vocab, view, kind[:_COMPARED_WINDOWS])) for kind in texts.by_kind]
        fitting_texts = _interleave(kind[_COMPARED_WINDOWS:] for kind in texts.by_kind)
        plain_model(view, vocab.router, _encode(vocab, view, fitting_texts)).save_pretrained(staged)
        save_plain_tokenizer(vocab.tokenizer, vocab.processor, staged)
        for source in chain.from_iterable(map(modules.glob, SENTENCE_FILES)):
            copy = staged / source.relative_to(modules)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(source, copy)

        comparison = compare_export(staged, vocab, texts.passages, held_out)
        judged = replace(comparison, recall=None) if allow_lost_terms else comparison
        if not judged.is_close:
            raise ExportError(f"Nothing was written: the export had {judged}. {judged.advice}")
        if gguf:
            write_gguf(staged, staged / GGUF_FILE, view.tokenizer)
        record = asdict(comparison) | {"files": [RECORD, *(path.name for path in staged.iterdir())]}
        (staged / RECORD).write_text(json.dumps(record, indent=2, default=dict))
        check_destination(folder, EXPORT_FOLDER, overwrite=overwrite)  # It may have changed since.
    return comparison


def _sample_passages(documents: Documents) -> list[str]:
    passages = [
        passage
        for document in sample_documents(documents)
        for passage in cut(document, _PASSAGE_BYTES)
    ]
    return random.Random(0).sample(passages, min(_PASSAGE_COUNT, len(passages)))


def _template_passages(terms: Sequence[Term]) -> list[str]:
    """Set random terms in prose: at the start, between spaces, beside punctuation and unspaced."""
    rng = random.Random(0)
    filler_words = SAMPLE_TEXT.split()

    def phrase() -> str:
        chosen = rng.choice(terms)
        term = chosen.text
        start = rng.randrange(len(filler_words))
        template = " {} "
        if chosen.cuts:
            template = "{}" if term.isspace() else rng.choice(_ADDED_TOKEN_TEMPLATES)
        elif not chosen.control and term[0].isalnum() and term[-1].isalnum():
            templates = _UNSPACED_TEMPLATES if starts_unspaced(term) else _SPACED_TEMPLATES
            template = rng.choice(templates)
        return template.format(term) + " ".join(filler_words[start : start + rng.randint(1, 6)])

    return [
        "".join(phrase() for _ in range(_TERMS_PER_TEMPLATE_PASSAGE)).strip()
        for _ in range(_PASSAGE_COUNT)
    ]


def _text_sets(
    view: ModelView, terms: Sequence[Term], passages: list[str], *, show: bool
) -> list[list[str]]:
    """Return a list of texts for each kind of text on which the export's logits must hold.

    Where the side biases have to be fitted into a causal head, that is every kind that the model
    will meet. Template passages would flatter such a fit, so the base writes what wasn't given.
    """
    if not view.is_causal or view.head_bias is not None:
        return [passages + _template_passages(terms)]

    frozen = FrozenModel(view, view.model.dtype)
    tokens = _SYNTHETIC_TOKENS_PER_DIMENSION * view.head_width
    domain = list(passages)
    if len(domain) < _MIN_FITTING_TEXTS:
        domain += write_for(terms, frozen, tokens, 0, Distributed(), show=show)
    count = max(_MIN_FITTING_TEXTS, tokens // TEXT_TOKENS)
    ordinary = write_ordinary(frozen, domain, count, show=show)
    if view.tokenizer.chat_template is None:
        return [domain, ordinary]

    chats = [
        [
            {"role": "user", "content": question[:_CHAT_QUESTION_CHARACTERS]},
            {"role": "assistant", "content": answer},
        ]
        for question, answer in zip(domain, reversed(ordinary), strict=False)
    ]
    return [domain, ordinary, view.tokenizer.apply_chat_template(chats, tokenize=False)]


def _interleave(text_sets: Iterable[Sequence[str]]) -> list[str]:
    return [text for texts in zip_longest(*text_sets) for text in texts if text]


def _encode(vocab: SideVocab, view: ModelView, texts: Iterable[str]) -> Iterator[Tensor]:
    """Yield the merged ids (length,) of the start of each text."""
    max_length = min(_WINDOW_TOKENS, view.context_length or _WINDOW_TOKENS)
    for text in texts:
        yield torch.tensor(vocab.tokenizer.encode(text, truncation=True, max_length=max_length))
