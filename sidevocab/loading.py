"""Loading a pack or a checkpoint together with its base model and tokenizer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import PROCESSOR_NAME

from sidevocab.errors import PackError, SideVocabError, first_line
from sidevocab.integrations.checkpoint_index import (
    INDEX,
    CheckpointIndex,
    locate_checkpoint,
)
from sidevocab.integrations.sentence_transformers import copy_later_modules, load_encoder
from sidevocab.model.architectures import SENTENCE_MODULES, SentenceModule
from sidevocab.model.loading import (
    ACCESS_OPTIONS,
    load_config,
    load_model,
    load_sentence_encoder,
    load_tokenizer,
)
from sidevocab.pack import Pack
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.storage import MANIFEST
from sidevocab.tokenization import saving
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.wrapper import SideVocab, wrap

if TYPE_CHECKING:
    from transformers import ProcessorMixin
    from transformers.models.auto.auto_factory import _BaseAutoModelClass

_LOAD_OPTIONS = (
    "name",
    "activate",
    "exact",
    "merge_terms",
    "read_only",
    "drafting",
    "phrases",
    "restrain",
    "allow_other_weights",
)
_DOWNLOAD_OPTIONS = (*ACCESS_OPTIONS, "force_download")


def from_pretrained(
    source: str | os.PathLike[str],
    model: PreTrainedModel | str | os.PathLike[str] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    model_class: "type[PreTrainedModel | _BaseAutoModelClass] | None" = None,
    revision: str | None = None,
    capacity: int | None = None,
    is_trainable: bool = False,
    **options: Any,
) -> SideVocab | Any:
    """Load whatever sidevocab saved: a pack or a checkpoint with its base model, or a tokenizer.

    >>> vocab = sidevocab.from_pretrained("packs/biomed")
    >>> vocab.generate("A total of 120 patients")

    Args:
        source: The folder or Hub id of a pack, or of what `save_pretrained` wrote for a wrapped
            model, its `PeftModel` or `SentenceTransformer`, or its tokenizer or processor.
        model: The base, or its folder or Hub id. It is needed only if the base isn't on the Hub.
            A model that is given is wrapped in place.
        tokenizer: The base's tokenizer. By default it is the checkpoint's, or else the base's own.
        model_class: The class to load the base with, such as
            `AutoModelForSequenceClassification`. By default it is the class that a checkpoint was
            saved from, or else the base's language model. With another, a checkpoint's trained
            head is left out.
        revision: The branch, tag or commit of `source` on the Hub.
        capacity: How many side ids to reserve, as in `wrap`. A checkpoint remembers its own.
        is_trainable: Whether to train the pack, or to go on training what a checkpoint trained.
        **options: `name`, `activate`, `exact`, `merge_terms`, `read_only`, `drafting`, `phrases`,
            `restrain` and `allow_other_weights` go to `SideVocab.load`, and a checkpoint takes only
            the last. `token`, `cache_dir`, `local_files_only` and `force_download` apply to
            downloads. The rest, such as `dtype` and `device_map`, go to the base's
            `from_pretrained`.

    Returns:
        For a pack or a model, the wrapper, which has them as `model`, `peft_model`, `encoder`,
        `tokenizer` and `processor`. For a checkpoint of a sentence-transformers model, one of the
        class that was saved, with the wrapper as its `sidevocab`. For a tokenizer or a processor
        alone, that.

    Raises:
        PackError: `source` is missing or damaged.
        WrongBaseError: It was made for another base.
        UnsupportedModelError: The base can't be wrapped.
        SideVocabError: The base can't be found, or an option doesn't apply.
    """
    load_options = {key: options.pop(key) for key in _LOAD_OPTIONS if key in options}
    download_options = {key: options[key] for key in _DOWNLOAD_OPTIONS if key in options}
    folder = locate_checkpoint(source, revision=revision, **download_options)

    if not (folder / INDEX).exists():
        if (folder / saving.FOLDER).exists() and not (folder / MANIFEST).exists():
            return (
                _load_processor(folder)
                if _has_processor(folder)
                else _load_tokenizer(folder, options)
            )
        pack = Pack.from_pretrained(folder)
        if model_class is None and not isinstance(model, nn.Module):
            encoder = load_sentence_encoder(*base_name(pack.manifest.base, model), **options)
            if encoder:
                model, tokenizer, options = encoder, tokenizer or encoder.tokenizer, {}
        model, tokenizer = _load_base(pack.manifest.base, model, tokenizer, model_class, options)
        load_options.setdefault("name", Path(source).absolute().name)
        with _wrapped_unless_it_fails(model, tokenizer, capacity) as vocab:
            vocab.load(pack, is_trainable=is_trainable, **load_options)
        return vocab

    allow_other_weights = load_options.pop("allow_other_weights", False)
    if load_options:
        raise SideVocabError(f"A checkpoint brings its own options. Leave out {min(load_options)}.")
    index = CheckpointIndex.read(folder)
    # Whoever passes a transformers model asks for that alone.
    has_encoder = (folder / SENTENCE_MODULES).exists() and not isinstance(model, PreTrainedModel)
    tokenizer = tokenizer or saving.read_base(folder)
    labels = _saved_labels(index, options)
    model, tokenizer = _load_base(
        index.base, model, tokenizer, model_class or _saved_class(index), options, labels
    )
    encoder = _in_saved_encoder(folder, model) if has_encoder else None
    processor = _in_saved_processor(folder, tokenizer)
    with _wrapped_unless_it_fails(encoder or model, processor, capacity or index.capacity) as vocab:
        vocab.checkpoints.allow_other_weights = allow_other_weights
        vocab.checkpoints.allow_other_head = model_class is not None
        _restore_checkpoint(vocab, folder, index, is_trainable)
    if is_trainable and type(vocab.model).__name__ == index.architecture:
        for key, weight in vocab.model.named_parameters():
            weight.requires_grad_(key in index.trainable)
    if encoder and vocab.peft_model:
        encoder[0].model = vocab.peft_model
    return encoder or vocab


def load_for_auto_model(
    source: str | os.PathLike[str],
    auto_class: "type[_BaseAutoModelClass]",
    config_changes: dict[str, Any],
    **options: Any,
) -> nn.Module:
    """Load a checkpoint's model as an auto class does: on the CPU, and ready to train.

    Args:
        source: The checkpoint's folder or Hub id.
        auto_class: Says which head the model is to have.
        config_changes: What the script has set on the checkpoint's config, for the base's.
        **options: For the base's `from_pretrained`.
    """
    folder = _locate_for_auto_class(source, options)
    index, tokenizer = CheckpointIndex.read(folder), saving.read_base(folder)
    name, revision = base_name(index.base, None)
    config = load_config(name, revision, **options)
    saved = _saved_labels(index, options)
    changes = {
        key: value
        for key, value in config_changes.items()
        if hasattr(config, key) and value != index.task.labels.get(key)
    }
    options = {"device_map": None, "dtype": "auto"} | saved | changes | options
    # `AutoModel` would add a decoder to the encoder of a T5 that was saved alone.
    is_bare = auto_class is transformers.AutoModel and index.architecture.endswith("EncoderModel")
    model_class = _saved_class(index) if is_bare else auto_class
    model = load_model(name, revision, model_class=model_class, **options)
    processor = _in_saved_processor(folder, tokenizer)
    with _wrapped_unless_it_fails(model, processor, index.capacity) as vocab:
        vocab.checkpoints.allow_other_head = True
        _restore_checkpoint(vocab, folder, index, is_trainable=not index.adapters)
    for key, value in options.items():  # The caller's settings outrank the checkpoint's.
        if key == "problem_type" or key.endswith("_token_id"):
            setattr(model.config, key, value)
    return vocab.peft_model or vocab.model


def load_for_auto_tokenizer(source: str | os.PathLike[str], **options: Any) -> PackTokenizer:
    """Load a saved tokenizer for `AutoTokenizer`, with settings such as `padding_side`."""
    folder = _locate_for_auto_class(source, options)
    return _load_tokenizer(folder, options)


def base_name(
    base: BaseFingerprint, given: str | os.PathLike[str] | None
) -> tuple[str, str | None]:
    """Return the name and revision of the base to load. A pack never chooses a local folder.

    Args:
        base: What a pack or checkpoint says of its base.
        given: The folder or Hub id that the user gave, if any.

    Raises:
        SideVocabError: The user has to give the base's folder.
    """
    if given is not None:
        return os.fspath(given), None
    if base.name is None:
        raise SideVocabError(
            f"This pack was built on {base.label}. Give its folder with --model, or as in "
            "sidevocab.from_pretrained(folder, base_folder)."
        )
    if os.path.lexists(base.name):
        raise SideVocabError(
            f"This pack's base is {base.name} on the Hub, but a folder here has that name. "
            "To load that folder, give it with --model, or to sidevocab.from_pretrained."
        )
    return base.name, base.revision


def _load_base(
    base: BaseFingerprint,
    model: PreTrainedModel | str | os.PathLike[str] | None,
    tokenizer: PreTrainedTokenizerBase | None,
    model_class: type | None,
    options: dict[str, Any],
    labels: dict[str, Any] | None = None,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load whichever of the model and its tokenizer the caller hasn't loaded already."""
    if model is None or isinstance(model, str | os.PathLike):
        name, revision = base_name(base, model)
        tokenizer = tokenizer or load_tokenizer(name, revision, **options)
        model_options = (labels or {}) | options
        return load_model(name, revision, model_class=model_class, **model_options), tokenizer
    unused = options.keys() - set(_DOWNLOAD_OPTIONS)
    if unused:
        raise SideVocabError(f"{min(unused)} is no option here, since the model is loaded already.")
    if SentenceModule.find(model):
        return model, tokenizer or model.tokenizer
    return model, tokenizer or load_tokenizer(model.name_or_path, **options)


def _locate_for_auto_class(source: str | os.PathLike[str], options: dict[str, Any]) -> Path:
    """Return the folder that an auto class was asked for. `options` loses those that name it."""
    revision, subfolder = options.pop("revision", None), options.pop("subfolder", "")
    download_options = {key: options[key] for key in _DOWNLOAD_OPTIONS if key in options}
    return locate_checkpoint(source, revision=revision, **download_options) / subfolder


def _has_processor(folder: Path) -> bool:
    return (folder / PROCESSOR_NAME).exists()


def _load_processor(folder: Path) -> "ProcessorMixin":
    try:
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise PackError(
            f"The processor in {folder} can't be loaded: {first_line(error)}"
        ) from error


def _in_saved_processor(folder: Path, tokenizer: PreTrainedTokenizerBase) -> Any:
    """Return the base's `tokenizer` for `wrap`, inside the processor of `folder` if it has one."""
    if not _has_processor(folder):
        return tokenizer
    processor = _load_processor(folder)
    processor.tokenizer = tokenizer
    return processor


def _load_tokenizer(folder: Path, options: dict[str, Any]) -> PackTokenizer:
    settings = {key: value for key, value in options.items() if key not in _DOWNLOAD_OPTIONS}
    return PackTokenizer.from_pretrained(folder, **settings)


def _in_saved_encoder(folder: Path, model: PreTrainedModel) -> nn.Sequential:
    """Return the sentence encoder of `folder`: `model` if it is one, or else one around it."""
    given = SentenceModule.find(model)
    saved = load_encoder(folder, given.model if given else model)
    if given:
        copy_later_modules(saved, given.encoder)
    return given.encoder if given else saved


def _saved_labels(index: CheckpointIndex, options: dict[str, Any]) -> dict[str, Any]:
    """Return the checkpoint's labels, unless `options` ask for others."""
    count = len(index.task.id2label)
    has_others = "id2label" in options or options.get("num_labels", count) != count
    return {} if has_others else index.task.labels


def _saved_class(index: CheckpointIndex) -> type[PreTrainedModel] | None:
    """Return the class that the checkpoint names, provided it is one of transformers' models."""
    found = getattr(transformers, index.architecture, None)
    return found if isinstance(found, type) and issubclass(found, PreTrainedModel) else None


def _restore_checkpoint(
    vocab: SideVocab, folder: Path, index: CheckpointIndex, is_trainable: bool
) -> None:
    if not index.adapters:
        vocab.checkpoints.restore(folder, vocab.checkpoints.read(folder), is_trainable=is_trainable)
    elif isinstance(vocab.model, _saved_class(index) or object):
        _load_adapter(vocab, folder, index.adapters[0], is_trainable)
    else:  # peft would skip the weights whose names differ.
        raise SideVocabError(
            f"The adapter in {folder} is for a {index.architecture}, not a "
            f"{type(vocab.model).__name__}. Load it with sidevocab.from_pretrained(folder). For "
            "another head, merge it there with merge_and_unload(), and load what that saves."
        )


def _load_adapter(vocab: SideVocab, folder: Path, name: str, is_trainable: bool) -> None:
    """Load an adapter, and the packs through the `load_adapter` that `PeftIntegration` gives it."""
    from peft import PeftModel  # Slow to import, and needed only here.

    folder = folder if name == "default" else folder / name
    config = folder / "adapter_config.json"
    is_prompt = config.is_file() and b'"num_virtual_tokens"' in config.read_bytes()
    model = PeftModel.from_pretrained(vocab.model, folder, name, is_trainable and not is_prompt)
    if is_trainable and is_prompt:  # peft loads one only for inference, but resumes it.
        model.active_peft_config.inference_mode = False
        model.load_adapter(os.fspath(folder), name, is_trainable=True)
        model.prompt_encoder.requires_grad_(True)


@contextmanager
def _wrapped_unless_it_fails(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, capacity: int | None
) -> Iterator[SideVocab]:
    vocab = wrap(model, tokenizer, capacity=capacity)
    try:
        yield vocab
    except BaseException:
        vocab.unwrap()
        raise
