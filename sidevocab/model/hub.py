"""Where on the Hugging Face Hub a model came from, and why the Hub gave nothing."""

import re
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path

import torch
from huggingface_hub import constants
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RevisionNotFoundError,
)
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

HUB_ID = r"^\w[\w.-]*(/\w[\w.-]*)?$"
COMMIT_HASH = r"^[0-9a-f]{40}$"

SNAPSHOT = "sidevocab_snapshot"
"""The attribute in which a model that sidevocab loaded keeps its folder in the Hub's cache."""

_COMPARED_VALUES = 32
_CAST_TOLERANCE = 0.008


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


def _snapshots_of(
    name: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> list[Path]:
    """Return the cached commits of `name` that have weights, the likeliest first."""
    repository = f"models--{name.replace('/', '--')}"
    vocab_file = getattr(tokenizer, "vocab_file", None) or tokenizer.init_kwargs.get("vocab_file")
    hints = getattr(model, SNAPSHOT, ""), Path(vocab_file or "").parent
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
