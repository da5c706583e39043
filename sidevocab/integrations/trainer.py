"""Having transformers' `Trainer` resume with its checkpoint's packs, and keep them in its loss."""

from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedModel

from sidevocab.errors import SideVocabError
from sidevocab.integrations.checkpoint_index import INDEX
from sidevocab.integrations.library import LibraryIntegration, LibraryPatches
from sidevocab.pack.labels import LabelCheck

_FUSED_LOSS = "fused_linear_cross_entropy"

_patches = LibraryPatches()


class TrainerIntegration(LibraryIntegration):
    """Gives `Trainer` what it needs of one wrapped model."""

    patches = _patches

    def __init__(self, model: PreTrainedModel, label_check: LabelCheck) -> None:
        super().__init__(model)
        self.label_check = label_check

    def prepare_to_resume(self, folder: Path, optimizer: Optimizer | None) -> None:
        """Give the model the checkpoint's packs, and an optimiser that was passed their weights."""
        vocab = self._model.sidevocab  # A script makes its pack anew, and releases differ in how.
        old = set(vocab.parameters())
        if not vocab.checkpoints.replace_packs(folder) or optimizer is None:
            return
        new: list[Tensor] = list(vocab.parameters())
        for group in optimizer.param_groups:
            weights: list[Tensor] = []
            for weight in group["params"]:
                if weight in old:
                    weights, new = weights + new, []
                else:
                    weights.append(weight)
            group["params"] = weights


@_patches.around("transformers.trainer", "Trainer._load_from_checkpoint")
def _load_from_checkpoint(
    original: Callable[..., None], trainer: Any, resume_from_checkpoint: str, *args: Any, **kw: Any
) -> None:
    integration = TrainerIntegration.of(trainer.model)
    if integration and Path(resume_from_checkpoint, INDEX).exists():
        integration.prepare_to_resume(Path(resume_from_checkpoint), trainer.optimizer)
    original(trainer, resume_from_checkpoint, *args, **kw)


@_patches.around("transformers.trainer", "Trainer._get_num_items_in_batch")
def _get_num_items_in_batch(
    original: Callable[..., Any], trainer: Any, batch_samples: list[Any], *args: Any, **kw: Any
) -> Any:
    """The loss is a mean over this count."""
    for batch in batch_samples:
        _ignore_unwritten(trainer, batch)
    return original(trainer, batch_samples, *args, **kw)


@_patches.around("transformers.trainer", "Trainer._prepare_inputs")
def _prepare_inputs(original: Callable[..., Any], trainer: Any, inputs: Any) -> Any:
    """With label smoothing or a `compute_loss_func`, the model never sees the labels."""
    inputs = original(trainer, inputs)
    _ignore_unwritten(trainer, inputs)
    return inputs


def _ignore_unwritten(trainer: Any, batch: object) -> None:
    integration = TrainerIntegration.of(trainer.model)
    if integration and isinstance(batch, MutableMapping):
        integration.label_check.ignore_unwritten(batch)


@_patches.around("transformers.trainer", "apply_liger_kernel")
def _apply_liger_kernel(
    original: Callable[..., None], model: Any, kernel_config: dict[str, bool] | None
) -> None:
    """Liger's fused loss, which is on by default, reads the head's weight and so skips packs."""
    if TrainerIntegration.of(model):
        kernel_config = {_FUSED_LOSS: False} | (kernel_config or {})
        if kernel_config[_FUSED_LOSS]:
            raise SideVocabError(
                f"Liger's fused loss would leave sidevocab's packs out. Take {_FUSED_LOSS} out of "
                "liger_kernel_config."
            )
    original(model, kernel_config)
