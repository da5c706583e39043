"""Loading a base model by name."""

import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from sidevocab.errors import SideVocabError, UnsupportedModelError, first_line
from sidevocab.host.view import looks_both_ways, quietly

HUB_ID = r"^\w[\w.-]*(/\w[\w.-]*)?$"
ACCESS_OPTIONS = "token", "cache_dir", "local_files_only"
"""The options that say how to reach the Hub, and so apply to a pack and its base alike."""


def load_tokenizer(
    name: str, revision: str | None = None, **options: Any
) -> PreTrainedTokenizerBase:
    """Load the tokenizer of a Hub id or a folder. Of `options`, only `ACCESS_OPTIONS` are used."""
    hub_options = _hub_options(revision, options)
    try:
        AutoConfig.from_pretrained(name, **hub_options)  # Fails unless `name` is a model's.
        return AutoTokenizer.from_pretrained(name, **hub_options)
    except (OSError, ValueError) as error:
        raise _not_loaded(name, error) from error


def load_model(
    name: str,
    revision: str | None = None,
    *,
    needs_head: bool = True,
    model_class: Any = None,
    **options: Any,
) -> PreTrainedModel:
    """Load a model onto the best device: in its checkpoint's precision on a GPU, in fp32 on a CPU.

    Args:
        name: A Hub id or a folder.
        revision: A Hub revision.
        needs_head: If False, a checkpoint without a language-modelling head gives the bare model.
        model_class: A model class or an auto class, which may add a new head. By default it is
            the language model that suits the config.
        **options: Passed to `from_pretrained`.

    Raises:
        SideVocabError: If there is no such model.
        UnsupportedModelError: If the checkpoint lacks weights that are needed.
    """
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    defaults = {"dtype": torch.float32 if device.type == "cpu" else "auto"}
    hub_options = _hub_options(revision, options)
    try:
        config = AutoConfig.from_pretrained(name, **hub_options)
        with quietly():
            model, loading_info = (model_class or _auto_class(config)).from_pretrained(
                name, output_loading_info=True, **(defaults | options | hub_options)
            )
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise _not_loaded(name, error) from error
    missing = sorted(loading_info["missing_keys"])  # transformers has filled them in at random.
    if missing and model_class is None:
        if needs_head or any(key.startswith(f"{model.base_model_prefix}.") for key in missing):
            raise UnsupportedModelError(
                f"{name} isn't a whole language model: it has no {missing[0]}. "
                "Use the checkpoint that it was made from."
            )
        model = model.base_model
    return model if "device_map" in options else model.to(device)


def hub_origin(model: PreTrainedModel) -> tuple[str | None, str | None]:
    """Return the model's Hub id and revision. A local model has neither: its path stays private."""
    name = model.config.name_or_path
    if not re.match(HUB_ID, name) or Path(name).exists():
        return None, None
    # transformers forgets which commit it loaded. The cache tells, unless it holds several.
    cached = try_to_load_from_cache(name, "config.json")
    snapshots = list(Path(cached).parents[1].iterdir()) if isinstance(cached, str) else []
    revision = snapshots[0].name if len(snapshots) == 1 else None
    return name, revision


def _hub_options(revision: str | None, options: dict[str, Any]) -> dict[str, Any]:
    access = {key: options[key] for key in ACCESS_OPTIONS if key in options}
    return access | {"revision": revision, "trust_remote_code": False}


def _not_loaded(name: str, error: Exception) -> SideVocabError:
    return SideVocabError(
        f"Can't load the model {name!r}. Give a Hub id such as HuggingFaceTB/SmolLM2-135M, or a "
        f"folder with a model's config.json. ({first_line(error)})"
    )


def _auto_class(config: PreTrainedConfig) -> Any:
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    return AutoModelForMaskedLM if looks_both_ways(config) else AutoModelForCausalLM
