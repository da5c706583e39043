"""Loading a pack or a checkpoint together with its base model and tokenizer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.errors import SideVocabError
from sidevocab.host.loading import ACCESS_OPTIONS, load_model, load_tokenizer
from sidevocab.integrations.checkpoint_index import INDEX, CheckpointIndex, locate_checkpoint
from sidevocab.pack import Pack
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.tokenization import saving
from sidevocab.wrapper import SideVocab, wrap

_LOAD_OPTIONS = "name", "activate", "read_only", "restrain", "allow_other_weights"


def from_pretrained(
    source: str | os.PathLike[str],
    model: PreTrainedModel | str | os.PathLike[str] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    model_class: Any = None,
    revision: str | None = None,
    capacity: int | None = None,
    is_trainable: bool = False,
    **options: Any,
) -> SideVocab:
    """A wrapped model, from a pack or from what a wrapped model's `save_pretrained` wrote.

    >>> vocab = sidevocab.from_pretrained("packs/biomed")
    >>> vocab.generate("A total of 120 patients")

    `model` is needed only for a local base: its folder, or the model itself. `model_class` chooses
    another head. `options` are those of `vocab.load`, and any others go to the base's loading.
    """
    load_options = {key: options.pop(key) for key in _LOAD_OPTIONS if key in options}
    access = {key: options[key] for key in (*ACCESS_OPTIONS, "force_download") if key in options}
    folder = locate_checkpoint(source, revision=revision, **access)
    if not (folder / INDEX).exists():
        pack = Pack.from_pretrained(folder)
        base = _load_base(pack.manifest.base, model, tokenizer, model_class, options)
        vocab = wrap(*base, capacity=capacity)
        load_options.setdefault("name", Path(source).absolute().name)
        with _unwrapped_on_failure(vocab):
            vocab.load(pack, is_trainable=is_trainable, **load_options)
        return vocab

    allow_other_weights = load_options.pop("allow_other_weights", False)
    if load_options:
        raise SideVocabError(f"A checkpoint brings its own options. Leave out {min(load_options)}.")
    index = CheckpointIndex.read(folder)
    tokenizer = tokenizer or saving.read_base(folder)
    base = _load_base(
        index.base, model, tokenizer, model_class or _saved_class(index), options, index.task.labels
    )
    vocab = wrap(*base, capacity=capacity or index.capacity)
    with _unwrapped_on_failure(vocab):
        vocab.checkpoints.allow_other_weights = allow_other_weights
        _restore(vocab, folder, index, is_trainable)
    return vocab


def _restore(vocab: SideVocab, folder: Path, index: CheckpointIndex, is_trainable: bool) -> None:
    if index.adapters:
        if not find_spec("peft"):
            raise SideVocabError(f"{folder} has a peft adapter. Run: pip install peft")
        from peft import PeftModel

        name = index.adapters[0]
        PeftModel.from_pretrained(
            vocab.model, folder / ("" if name == "default" else name), name, is_trainable
        )
    else:
        vocab.checkpoints.restore(folder, vocab.checkpoints.read(folder), is_trainable=is_trainable)
    for key, weight in vocab.model.named_parameters() if is_trainable else ():
        weight.requires_grad_(key in index.trainable)


def base_name(
    base: BaseFingerprint, given: str | os.PathLike[str] | None
) -> tuple[str, str | None]:
    """The name and revision of the base to load. A pack never gets to choose a local folder."""
    if given is not None:
        return os.fspath(given), None
    if base.name is None:
        raise SideVocabError(f"This pack was built on {base.label}. Give its folder with --model.")
    if os.path.lexists(base.name):
        raise SideVocabError(
            f"This pack's base is {base.name} on the Hub, but a folder here has that name. "
            "To load that folder, give it with --model (model=...)."
        )
    return base.name, base.revision


def _load_base(
    base: BaseFingerprint,
    model: Any,
    tokenizer: Any,
    model_class: Any,
    options: dict[str, Any],
    labels: dict[str, Any] | None = None,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    if model is None or isinstance(model, str | os.PathLike):
        where = base_name(base, model)
        tokenizer = tokenizer or load_tokenizer(*where, **options)
        return load_model(*where, model_class=model_class, **(labels or {}) | options), tokenizer
    if unused := options.keys() - {*ACCESS_OPTIONS, "force_download"}:
        raise SideVocabError(f"{min(unused)} is no option here, since the model is loaded already.")
    return model, tokenizer or load_tokenizer(model.name_or_path, **options)


def _saved_class(index: CheckpointIndex) -> type[PreTrainedModel] | None:
    found = getattr(transformers, index.architecture, None)
    return found if isinstance(found, type) and issubclass(found, PreTrainedModel) else None


@contextmanager
def _unwrapped_on_failure(vocab: SideVocab) -> Iterator[None]:
    try:
        yield
    except BaseException:
        vocab.unwrap()
        raise
