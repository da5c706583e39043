"""Loading a base model by name."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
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

from sidevocab.errors import SideVocabError, UnsupportedModelError, first_line
from sidevocab.files import user_path
from sidevocab.model.architectures import SENTENCE_MODULES, SentenceModule, looks_both_ways
from sidevocab.model.hub import SNAPSHOT, hub_trouble
from sidevocab.model.view import has_fast_bfloat16, quietly

ACCESS_OPTIONS = "token", "cache_dir", "local_files_only"
"""The options that say how to reach the Hub, and so apply to a pack and its base alike."""

_TASK_HEADS = "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"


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
    missing = sorted(loading_info["missing_keys"])  # transformers has filled them in at random.
    if missing and model_class is None:
        if any(key.startswith(f"{model.base_model_prefix}.") for key in missing):
            raise UnsupportedModelError(
                f"{name} isn't a whole model: it has no {missing[0]}. "
                "Use the checkpoint that it was made from."
            )
        model = model.base_model
        if config.architectures == [type(model).__name__]:  # It may have a pooler too.
            return load_model(name, revision, model_class=type(model), **options)
    setattr(model, SNAPSHOT, Path(config_file).parent)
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
        setattr(module.model, SNAPSHOT, Path(modules).parent)
    return encoder.eval()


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
    for class_name in config.architectures or ():
        if class_name.endswith(_TASK_HEADS) and hasattr(transformers, class_name):
            return getattr(transformers, class_name)
    model_type = config.model_type
    if config.is_encoder_decoder and model_type in MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES:
        return AutoModelForSpeechSeq2Seq
    sees_images = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if sees_images and model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return AutoModelForImageTextToText
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    return AutoModelForMaskedLM if looks_both_ways(config) else AutoModelForCausalLM
