"""Loading a base model by name, and telling where on the Hub a loaded one came from."""

import json
import re
from collections.abc import Mapping
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import constants
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RevisionNotFoundError,
)
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
)
from transformers.utils import CONFIG_NAME, cached_file

from sidevocab.errors import PackError, SideVocabError, UnsupportedModelError, first_line
from sidevocab.files import user_path
from sidevocab.model.architectures import SENTENCE_MODULES, SentenceModule, looks_both_ways
from sidevocab.model.view import has_fast_bfloat16, quietly

HUB_ID = r"^\w[\w.-]*(/\w[\w.-]*)?$"
COMMIT_HASH = r"^[0-9a-f]{40}$"

ACCESS_OPTIONS = "token", "cache_dir", "local_files_only"
"""The options that say how to reach the Hub, and so apply to a pack and its base alike."""

_TASK_HEADS = "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"
_SNAPSHOT = "sidevocab_snapshot"  # The attribute with a loaded model's folder in the Hub's cache.
_COMPARED_VALUES = 32
_CAST_TOLERANCE = 0.008


def load_base(
    name: str,
    revision: str | None = None,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    model_class: type | None = None,
    **options: Any,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load what a pack goes onto: a sentence encoder if `name` is one, or else a model.

    The arguments are those of `load_model`. The tokenizer is loaded too, unless it is given.
    """
    if model_class is None and (encoder := load_sentence_encoder(name, revision, **options)):
        return encoder, tokenizer or encoder.tokenizer
    tokenizer = tokenizer or load_tokenizer(name, revision, **options)
    return load_model(name, revision, model_class=model_class, **options), tokenizer


def load_config(name: str, revision: str | None = None, **options: Any) -> PreTrainedConfig:
    """Load the config of a Hub id or a folder. Of `options`, only `ACCESS_OPTIONS` are used."""
    name = _expanded(name)
    try:
        return AutoConfig.from_pretrained(name, **_hub_options(revision, options))
    except (OSError, ValueError) as error:
        raise _not_loaded(name, error) from error


def load_tokenizer(
    name: str, revision: str | None = None, **options: Any
) -> PreTrainedTokenizerBase:
    """Load the tokenizer of a Hub id or a folder. Of `options`, only `ACCESS_OPTIONS` are used."""
    name, hub_options = _expanded(name), _hub_options(revision, options)
    load_config(name, revision, **options)  # Fails unless `name` is a model's.
    try:
        return AutoTokenizer.from_pretrained(name, **hub_options)
    except (OSError, ValueError) as error:
        raise _not_loaded(name, error) from error


def load_model(
    name: str,
    revision: str | None = None,
    *,
    model_class: Any = None,
    **options: Any,
) -> PreTrainedModel:
    """Load a model onto the best device: in its checkpoint's dtype if that is fast, or in fp32.

    Args:
        name: A Hub id or a folder.
        revision: A Hub revision.
        model_class: A model class or an auto class, which may add a new head. By default it is
            the language model that suits the config, or else the checkpoint's own class.
        **options: Passed to `from_pretrained`.

    Raises:
        SideVocabError: If there is no such model.
        UnsupportedModelError: If the checkpoint lacks weights that are needed.
    """
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    name, hub_options = _expanded(name), _hub_options(revision, options)
    config = load_config(name, revision, **options)
    is_fast = device.type != "cpu" or (config.dtype == torch.bfloat16 and has_fast_bfloat16(device))
    defaults = {"dtype": "auto" if is_fast else torch.float32}
    try:
        with quietly():
            model, loading_info = (model_class or _default_class(config)).from_pretrained(
                name, output_loading_info=True, **(defaults | options | hub_options)
            )
        config_file = cached_file(name, CONFIG_NAME, **hub_options | {"local_files_only": True})
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise _not_loaded(name, error) from error
    missing = sorted(loading_info["missing_keys"])  # transformers has initialised them at random.
    if missing and model_class is None:
        if any(key.startswith(f"{model.base_model_prefix}.") for key in missing):
            raise UnsupportedModelError(
                f"{name} isn't a whole model: it has no {missing[0]}. "
                "Use the checkpoint that it was made from."
            )
        model = model.base_model
        if config.architectures == [type(model).__name__]:  # It may have a pooler too.
            return load_model(name, revision, model_class=type(model), **options)
    setattr(model, _SNAPSHOT, Path(config_file).parent)
    return model if "device_map" in options else model.to(device)


def load_sentence_encoder(name: str, revision: str | None = None, **options: Any) -> Any:
    """Load a `SentenceTransformer` as `load_model` would, or return None if `name` isn't one.

    Raises:
        SideVocabError: If it can't be loaded, or that library isn't installed.
    """
    name, hub_options = _expanded(name), _hub_options(revision, options)
    load_config(name, revision, **options)  # Fails unless `name` is a model's.
    try:
        modules = cached_file(name, SENTENCE_MODULES, **hub_options)
        # Cross-encoders and sparse encoders have modules too, but no plain pooling.
        if b'.Pooling"' not in Path(modules).read_bytes():
            return None
    except OSError:
        return None
    if find_spec("sentence_transformers") is None:
        raise SideVocabError(
            f"{name} is a sentence encoder. Run: pip install sentence-transformers"
        )
    from sentence_transformers import SentenceTransformer

    model_options = {key: value for key, value in options.items() if key not in ACCESS_OPTIONS}
    hub_options["cache_folder"] = hub_options.pop("cache_dir", None)
    try:
        with quietly():
            encoder = SentenceTransformer(name, model_kwargs=model_options, **hub_options)
    except (OSError, ValueError, TypeError, ImportError, SafetensorError) as error:
        raise _not_loaded(name, error) from error
    if module := SentenceModule.find(encoder):
        setattr(module.model, _SNAPSHOT, Path(modules).parent)
    return encoder.eval()


def load_saved_encoder(folder: Path, model: PreTrainedModel) -> nn.Sequential:
    """Load the sentence-transformers modules that were saved beside a checkpoint.

    Args:
        folder: The checkpoint.
        model: An encoder, whose modules after the transformer get the saved weights. Or else a
            transformers model, around which an encoder of the saved class is built.

    Raises:
        PackError: The files are damaged, or name code from outside the library.
    """
    given = SentenceModule.find(model)
    try:
        saved = _encoder_around(given.model if given else model, folder)
    except (OSError, ValueError, LookupError, AttributeError, TypeError, ImportError) as error:
        raise PackError(
            f"The sentence-transformers modules in {folder} can't be loaded ({error}). Build the "
            "encoder yourself, and pass its transformer: sidevocab.from_pretrained(folder, model)."
        ) from error
    if given is None:
        return saved
    for source, target in list(zip(saved, given.encoder, strict=True))[1:]:
        target.load_state_dict(source.state_dict())
    return given.encoder


def class_named(architecture: str) -> type[PreTrainedModel] | None:
    """Return the model class that transformers has by this name, if any."""
    found = getattr(transformers, architecture, None)
    return found if isinstance(found, type) and issubclass(found, PreTrainedModel) else None


def hub_origin(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, weights: Mapping[str, Tensor]
) -> tuple[str | None, str | None]:
    """Return the model's Hub id and revision. A local model has neither: its path stays private.

    A model records neither whether its name was a folder's, nor which commit it is. So the name
    counts only if the tokenizer or a Hub cache shows it to be an id, or the user set it by hand.

    Args:
        model: The model.
        tokenizer: Its tokenizer, whose files may show which cache and commit were used.
        weights: Its plain parameters, named without the body's prefix.
    """
    name = model.config.name_or_path
    is_local = tokenizer.init_kwargs.get("is_local") if tokenizer.name_or_path == name else None
    if is_local or not re.match(HUB_ID, name) or Path(name).exists():
        return None, None
    snapshots = _snapshots_of(name, model, tokenizer)
    if is_local is None and not snapshots and name == model.name_or_path:
        return None, None
    prefix = f"{model.base_model_prefix}."
    matching = (folder.name for folder in snapshots if _holds(folder, weights, prefix))
    return name, next(matching, None)


def hub_trouble(error: BaseException) -> str | None:
    """Say why a call to the Hub failed and what to do, unless it may be a wrong id or token."""
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    for cause in reversed(causes):
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else 0
        if isinstance(cause, GatedRepoError):
            return "it is gated. Ask for access on its page, and log in with `hf auth login`."
        if isinstance(cause, RevisionNotFoundError):
            return "it has no such revision. Check the branch, tag or commit."
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            return "the Hub's rate limit was reached. Wait and try again, or log in."
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return f"the Hub is unavailable (HTTP {status}). Try again later."
        if status:
            return None
        if isinstance(cause, OfflineModeIsEnabled):
            return "offline mode is on. Unset HF_HUB_OFFLINE."
        # By name, since the HTTP library differs between versions of huggingface_hub.
        if any(kind.__name__ == "TransportError" for kind in type(cause).__mro__):
            return "there is no connection to the Hub. Check the network and any proxy."
        if isinstance(cause, LocalEntryNotFoundError):
            return "the cache gave none. To go online, unset HF_HUB_OFFLINE and local_files_only."
    return None


def _expanded(name: str) -> str:
    return str(user_path(name)) if name.startswith("~") else name


def _hub_options(revision: str | None, options: dict[str, Any]) -> dict[str, Any]:
    access = {key: options[key] for key in ACCESS_OPTIONS if key in options}
    return access | {"revision": revision, "trust_remote_code": False}


def _not_loaded(name: str, error: Exception) -> SideVocabError:
    trouble = hub_trouble(error)
    if trouble:
        return SideVocabError(f"Can't load the model {name!r}, which is no folder here: {trouble}")
    return SideVocabError(
        f"Can't load the model {name!r}. Give a Hub id such as HuggingFaceTB/SmolLM2-135M, or a "
        f"folder with a model's config.json. ({first_line(error)})"
    )


def _default_class(config: PreTrainedConfig) -> Any:
    """Return the checkpoint's own class if it has a task head, or else a language model's."""
    for architecture in config.architectures or ():
        if architecture.endswith(_TASK_HEADS) and (own_class := class_named(architecture)):
            return own_class
    model_type = config.model_type
    if config.is_encoder_decoder and model_type in MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES:
        return AutoModelForSpeechSeq2Seq
    sees_images = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if sees_images and model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return AutoModelForImageTextToText
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    return AutoModelForMaskedLM if looks_both_ways(config) else AutoModelForCausalLM


def _encoder_around(model: PreTrainedModel, folder: Path) -> nn.Sequential:
    """Have sentence-transformers load `folder`, with `model` in place of its transformer."""
    import sentence_transformers
    from sentence_transformers.util import import_from_string

    first_type = json.loads((folder / SENTENCE_MODULES).read_bytes())[0]["type"]
    settings = json.loads((folder / "config_sentence_transformers.json").read_bytes())
    encoder_class = getattr(sentence_transformers, settings["model_type"])
    if not first_type.startswith("sentence_transformers."):
        raise ValueError(f"{first_type} is code from elsewhere")
    module_class = import_from_string(first_type)
    loaders = {
        "_load_config": lambda *args, **kwargs: (model.config, False),
        "_load_model": lambda *args, **kwargs: model,
    }
    encoder: nn.Sequential = encoder_class._load_with_module_classes(
        str(folder),
        {first_type: type(module_class.__name__, (module_class,), loaders)},
        device=str(model.device),
        local_files_only=True,
    )
    encoder[0].__class__ = module_class
    return encoder


def _snapshots_of(
    name: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> list[Path]:
    """Return the cached commits of `name` that have weights, the likeliest first."""
    repository = f"models--{name.replace('/', '--')}"
    vocab_file = getattr(tokenizer, "vocab_file", None) or tokenizer.init_kwargs.get("vocab_file")
    hints = getattr(model, _SNAPSHOT, ""), Path(vocab_file or "").parent
    snapshots = [Path(hint) for hint in hints if Path(hint).parent.parent.name == repository]
    for cache in [
        *(hint.parents[1] for hint in snapshots),
        Path(constants.HF_HUB_CACHE, repository),
    ]:
        main = [cache / "snapshots" / ref.read_text().strip() for ref in cache.glob("refs/main")]
        snapshots += [*main, *sorted(cache.glob("snapshots/*"))]
    return [
        folder
        for folder in dict.fromkeys(snapshots)
        if re.match(COMMIT_HASH, folder.name)
        and any(file.suffix in (".safetensors", ".bin", ".gguf") for file in folder.rglob("*"))
    ]


def _holds(snapshot: Path, weights: Mapping[str, Tensor], prefix: str) -> bool:
    """Return whether the matrices that a snapshot has by these names start with these values."""
    try:
        for file in snapshot.glob("model*.safetensors"):
            with safe_open(file, "pt") as saved:
                for key in saved.keys():  # noqa: SIM118 (it isn't a mapping)
                    weight, stored = weights.get(key.removeprefix(prefix)), saved.get_slice(key)
                    if weight is None or weight.ndim != 2 or stored.get_shape() != [*weight.shape]:
                        continue
                    corner = slice(1), slice(_COMPARED_VALUES)
                    expected, actual = stored[corner].float(), weight.detach()[corner].cpu().float()
                    if not torch.allclose(actual, expected, _CAST_TOLERANCE, atol=1e-6):
                        return False
    except (OSError, SafetensorError):
        return False
    return True
