"""Loading and resuming a sentence-transformers model whose transformer is wrapped."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from sidevocab.errors import PackError
from sidevocab.integrations.checkpoint import Checkpoints
from sidevocab.integrations.checkpoint_index import INDEX, CheckpointIndex
from sidevocab.integrations.library import LibraryIntegration, LibraryPatches
from sidevocab.model.architectures import SENTENCE_MODULES
from sidevocab.model.view import ModelView

_LIBRARY = "sentence_transformers"

_patches = LibraryPatches()


class SentenceIntegration(LibraryIntegration):
    """Lets the library's trainers resume, and names the wrapper `encoder.sidevocab`."""

    patches = _patches

    def __init__(self, view: ModelView, checkpoints: Checkpoints, vocab: nn.Module) -> None:
        super().__init__(view.model)
        self._view = view
        self._checkpoints = checkpoints
        self._vocab = vocab

    def attach(self) -> None:
        """Give the encoder its attribute, but not as a submodule, which it would call."""
        super().attach()
        if self._view.sentence_module:
            vars(self._view.sentence_module.encoder)["sidevocab"] = self._vocab

    def detach(self) -> None:
        """Take the attribute away."""
        super().detach()
        if self._view.sentence_module:
            del vars(self._view.sentence_module.encoder)["sidevocab"]

    def resume(self, encoder: nn.Sequential, folder: Path) -> None:
        """Load a trainer's checkpoint into `encoder`, in place."""
        peft_model = self._view.peft_model
        if peft_model is not None and CheckpointIndex.read(folder).adapters:
            peft_model.load_adapter(folder, peft_model.active_adapter, is_trainable=True)
        else:
            self._checkpoints.restore(folder, self._checkpoints.read(folder), is_trainable=True)
        copy_later_modules(load_encoder(folder, self._model), encoder)


def load_encoder(folder: Path, model: PreTrainedModel) -> nn.Sequential:
    """Return the encoder that was saved in `folder`, around `model` as its transformer.

    It is of the class that was saved, such as `SentenceTransformer` or `CrossEncoder`.

    Raises:
        PackError: Its files are damaged, or name code from outside the library.
    """
    import sentence_transformers  # Slow to import, and installed only where it is used.
    from sentence_transformers.util import import_from_string

    try:
        first_type = json.loads((folder / SENTENCE_MODULES).read_bytes())[0]["type"]
        settings = json.loads((folder / f"config_{_LIBRARY}.json").read_bytes())
        encoder_class = getattr(sentence_transformers, settings["model_type"])
        if not first_type.startswith(f"{_LIBRARY}."):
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
    except (OSError, ValueError, LookupError, AttributeError, TypeError, ImportError) as error:
        raise PackError(
            f"The sentence-transformers modules in {folder} can't be loaded ({error}). Build the "
            "encoder yourself, and pass its transformer: sidevocab.from_pretrained(folder, model)."
        ) from error
    encoder[0].__class__ = module_class
    return encoder


def copy_later_modules(saved: nn.Sequential, encoder: nn.Sequential) -> None:
    """Give the modules after the transformer in `encoder`, such as a projection, saved weights."""
    for source, target in list(zip(saved, encoder, strict=True))[1:]:
        target.load_state_dict(source.state_dict())


@_patches.around(f"{_LIBRARY}.base.trainer", "BaseTrainer._load_from_checkpoint")
def _load_from_checkpoint(original: Callable[..., None], trainer: Any, checkpoint: str) -> None:
    """The trainer would load a second model, and a checkpoint doesn't say where a local base is."""
    integration = SentenceIntegration.of(trainer.model)
    if integration and Path(checkpoint, INDEX).exists():
        integration.resume(getattr(trainer.model, "_orig_mod", trainer.model), Path(checkpoint))
    else:
        original(trainer, checkpoint)
