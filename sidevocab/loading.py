"""Getting a wrapped model: from a saved pack or checkpoint, or temporarily for one job."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import AutoModel, AutoProcessor, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import PROCESSOR_NAME

from sidevocab.errors import PackError, SideVocabError, first_line
from sidevocab.integrations.checkpoint_index import INDEX, CheckpointIndex, locate_checkpoint
from sidevocab.model.architectures import SENTENCE_MODULES, SentenceModule, tokenizer_of
from sidevocab.model.loading import (
    ACCESS_OPTIONS,
    class_named,
    load_base,
    load_config,
    load_model,
    load_saved_encoder,
    load_tokenizer,
)
from sidevocab.model.view import ModelView
from sidevocab.pack import Pack
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.storage import MANIFEST
from sidevocab.tokenization import saving
from sidevocab.tokenization.saving import carry_over
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.wrapper import SideVocab, wrap

if TYPE_CHECKING:
    from transformers import ProcessorMixin
    from transformers.models.auto.auto_factory import _BaseAutoModelClass

_PACK_OPTIONS = "name", "activate", "exact", "merge_terms", "read_only", "drafting", "phrases"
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
        capacity: How many side ids to reserve, as in `wrap`. A checkpoint saves its own.
        is_trainable: Whether to train the pack, or to go on training what a checkpoint trained.
        **options: `name`, `activate`, `exact`, `merge_terms`, `read_only`, `drafting`, `phrases`
            and `allow_other_weights` go to `SideVocab.load`, and a checkpoint takes only the last.
            `token`, `cache_dir`, `local_files_only` and `force_download` apply to downloads. The
            rest, such as `dtype` and `device_map`, go to the base's `from_pretrained`.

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
    allow_other_weights = options.pop("allow_other_weights", False)
    pack_options = {key: options.pop(key) for key in _PACK_OPTIONS if key in options}
    folder = _locate(source, revision, options)

    if (folder / INDEX).exists():
        if pack_options:
            raise SideVocabError(
                f"A checkpoint is loaded with its saved options. Leave out {min(pack_options)}."
            )
        return _load_checkpoint(
            folder,
            model,
            tokenizer or saving.read_base(folder),
            options,
            model_class=model_class,
            capacity=capacity,
            is_trainable=is_trainable,
            allow_other_weights=allow_other_weights,
        )
    if (folder / saving.FOLDER).exists() and not (folder / MANIFEST).exists():
        return _load_processor(folder) or _load_pack_tokenizer(folder, options)

    pack = Pack.from_pretrained(folder)
    if _needs_loading(model):
        base = base_name(pack.manifest.base, model)
        model, tokenizer = load_base(*base, tokenizer=tokenizer, model_class=model_class, **options)
    else:
        _refuse_model_options(options)
        tokenizer = tokenizer or _tokenizer_for(model, options)
    pack_options.setdefault("name", Path(source).absolute().name)
    with _unwrapping_on_error(wrap(model, tokenizer, capacity=capacity)) as vocab:
        vocab.load(
            pack, is_trainable=is_trainable, allow_other_weights=allow_other_weights, **pack_options
        )
    return vocab


def load_for_auto_model(
    source: str | os.PathLike[str],
    auto_class: "type[_BaseAutoModelClass]",
    config_changes: dict[str, Any],
    **options: Any,
) -> nn.Module:
    """Load a checkpoint's model as an auto class does: on the CPU, and ready to train.

    Args:
        source: The checkpoint's folder or Hub id.
        auto_class: The auto class that was called, which chooses the model's head.
        config_changes: What the caller set on the checkpoint's config, to set on the base's.
        **options: For the base's `from_pretrained`.
    """
    subfolder = options.pop("subfolder", "")
    folder = _locate(source, options.pop("revision", None), options) / subfolder
    index, tokenizer = CheckpointIndex.read(folder), saving.read_base(folder)
    name, revision = base_name(index.base, None)
    config = load_config(name, revision, **options)
    changes = {
        key: value
        for key, value in config_changes.items()
        if hasattr(config, key) and value != index.task.labels.get(key)
    }
    defaults = {"device_map": None, "dtype": "auto"} | _saved_labels(index, options)
    options = defaults | changes | options
    # `AutoModel` would add a decoder to the encoder of a T5 that was saved alone.
    is_bare = auto_class is AutoModel and index.architecture.endswith("EncoderModel")
    model_class = class_named(index.architecture) if is_bare else auto_class
    model = load_model(name, revision, model_class=model_class, **options)

    vocab = wrap(model, _in_saved_processor(folder, tokenizer), capacity=index.capacity)
    vocab.checkpoints.allow_other_head = True
    _restore(vocab, folder, index, is_trainable=not index.adapters)
    for key, value in options.items():  # The caller's settings override the checkpoint's.
        if key == "problem_type" or key.endswith("_token_id"):
            setattr(model.config, key, value)
    return vocab.peft_model or model


def load_for_auto_tokenizer(source: str | os.PathLike[str], **options: Any) -> PackTokenizer:
    """Load a saved tokenizer for `AutoTokenizer`, with settings such as `padding_side`."""
    subfolder = options.pop("subfolder", "")
    folder = _locate(source, options.pop("revision", None), options) / subfolder
    return _load_pack_tokenizer(folder, options)


def base_name(
    base: BaseFingerprint, given: str | os.PathLike[str] | None
) -> tuple[str, str | None]:
    """Return the name and revision of the base to load. Only the user may name a local folder.

    Args:
        base: The base's fingerprint, from a pack or checkpoint.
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


def unwrapped(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    """Return `model` itself, or if it is wrapped, an unwrapped copy that shares its weights."""
    vocab = getattr(ModelView(model, tokenizer).model, "sidevocab", None)
    if vocab is None:
        return model
    memo: dict[int, Any] = {}
    for weight in vocab.model.parameters():
        # The copy gets new parameters on the same storage, since unwrapping unfreezes some.
        is_plain = type(weight) is nn.Parameter
        memo[id(weight)] = nn.Parameter(weight.data, weight.requires_grad) if is_plain else weight
    copied = copy.deepcopy(model if SentenceModule.find(model) else vocab.model, memo)
    ModelView(copied, tokenizer).model.sidevocab.unwrap()
    return copied


@contextmanager
def temporary_pack(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, pack: Pack, **options: Any
) -> Iterator[SideVocab]:
    """Wrap `model` and load `pack` for a block. `options` go to `SideVocab.load`."""
    vocab = wrap(model, tokenizer)
    try:
        vocab.load(pack, **options)
        # Settings that name the pack's terms, such as a pad token, can be applied only now.
        carry_over(tokenizer_of(tokenizer), vocab.tokenizer)
        yield vocab
    finally:
        vocab.unwrap()


def _locate(source: str | os.PathLike[str], revision: str | None, options: dict[str, Any]) -> Path:
    download_options = {key: options[key] for key in _DOWNLOAD_OPTIONS if key in options}
    return locate_checkpoint(source, revision=revision, **download_options)


def _load_checkpoint(
    folder: Path,
    model: PreTrainedModel | str | os.PathLike[str] | None,
    tokenizer: PreTrainedTokenizerBase,
    options: dict[str, Any],
    *,
    model_class: type | None,
    capacity: int | None,
    is_trainable: bool,
    allow_other_weights: bool,
) -> nn.Module:
    """Return the wrapper, or the sentence encoder, of a checkpoint. See `from_pretrained`."""
    index = CheckpointIndex.read(folder)
    # A caller who passes a transformers model wants no encoder around it.
    has_encoder = (folder / SENTENCE_MODULES).exists() and not isinstance(model, PreTrainedModel)
    if _needs_loading(model):
        model = load_model(
            *base_name(index.base, model),
            model_class=model_class or class_named(index.architecture),
            **_saved_labels(index, options) | options,
        )
    else:
        _refuse_model_options(options)
    encoder = load_saved_encoder(folder, model) if has_encoder else None

    processor = _in_saved_processor(folder, tokenizer)
    vocab = wrap(encoder or model, processor, capacity=capacity or index.capacity)
    vocab.checkpoints.allow_other_weights = allow_other_weights
    vocab.checkpoints.allow_other_head = model_class is not None
    with _unwrapping_on_error(vocab):
        _restore(vocab, folder, index, is_trainable=is_trainable)
    if is_trainable and type(vocab.model).__name__ == index.architecture:
        for key, weight in vocab.model.named_parameters():
            weight.requires_grad_(key in index.trainable)
    if encoder and vocab.peft_model:
        encoder[0].model = vocab.peft_model
    return encoder or vocab


def _restore(vocab: SideVocab, folder: Path, index: CheckpointIndex, *, is_trainable: bool) -> None:
    """Load a checkpoint's packs, weights and adapter into a model that was just wrapped."""
    if not index.adapters:
        vocab.checkpoints.restore(folder, vocab.checkpoints.read(folder), is_trainable=is_trainable)
    elif isinstance(vocab.model, class_named(index.architecture) or object):
        vocab.peft.load(folder, index.adapters[0], is_trainable=is_trainable)
    else:  # peft would skip the weights whose names differ.
        raise SideVocabError(
            f"The adapter in {folder} is for a {index.architecture}, not a "
            f"{type(vocab.model).__name__}. Load it with sidevocab.from_pretrained(folder). For "
            "another head, merge it there with merge_and_unload(), and load what that saves."
        )


def _saved_labels(index: CheckpointIndex, options: dict[str, Any]) -> dict[str, Any]:
    """Return the checkpoint's labels, unless `options` ask for others."""
    count = len(index.task.id2label)
    has_others = "id2label" in options or options.get("num_labels", count) != count
    return {} if has_others else index.task.labels


def _needs_loading(model: object) -> bool:
    """Return whether the base is yet to be loaded."""
    return model is None or isinstance(model, str | os.PathLike)


def _refuse_model_options(options: dict[str, Any]) -> None:
    if unused := options.keys() - set(_DOWNLOAD_OPTIONS):
        raise SideVocabError(f"{min(unused)} doesn't apply, since the model is loaded already.")


def _tokenizer_for(model: PreTrainedModel, options: dict[str, Any]) -> PreTrainedTokenizerBase:
    is_encoder = SentenceModule.find(model)
    return model.tokenizer if is_encoder else load_tokenizer(model.name_or_path, **options)


def _load_pack_tokenizer(folder: Path, options: dict[str, Any]) -> PackTokenizer:
    settings = {key: value for key, value in options.items() if key not in _DOWNLOAD_OPTIONS}
    return PackTokenizer.from_pretrained(folder, **settings)


def _load_processor(folder: Path) -> "ProcessorMixin | None":
    if not (folder / PROCESSOR_NAME).exists():
        return None
    try:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        message = f"The processor in {folder} can't be loaded: {first_line(error)}"
        raise PackError(message) from error


def _in_saved_processor(
    folder: Path, tokenizer: PreTrainedTokenizerBase
) -> "PreTrainedTokenizerBase | ProcessorMixin":
    """Return the base's `tokenizer` for `wrap`, inside the processor of `folder` if it has one."""
    processor = _load_processor(folder)
    if processor is None:
        return tokenizer
    processor.tokenizer = tokenizer
    return processor


@contextmanager
def _unwrapping_on_error(vocab: SideVocab) -> Iterator[SideVocab]:
    try:
        yield vocab
    except BaseException:
        vocab.unwrap()
        raise
