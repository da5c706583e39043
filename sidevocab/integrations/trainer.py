"""Having transformers' `Trainer` resume with its checkpoint's packs, and keep them in its loss."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from sidevocab.errors import SideVocabError
from sidevocab.integrations.checkpoint_index import INDEX
from sidevocab.integrations.library import LibraryIntegration, LibraryPatches

_FUSED_LOSS = "fused_linear_cross_entropy"

_patches = LibraryPatches()


class TrainerIntegration(LibraryIntegration):
    """Gives `Trainer` what it needs of one wrapped model."""

    patches = _patches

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
