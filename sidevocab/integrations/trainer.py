"""Having transformers' `Trainer` resume with the packs that its checkpoint was trained with."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from sidevocab.integrations.checkpoint_index import INDEX
from sidevocab.integrations.library import LibraryIntegration, LibraryPatches

_patches = LibraryPatches()


class TrainerIntegration(LibraryIntegration):
    """Keeps the patch in place. A script makes its pack anew, and releases differ in how."""

    patches = _patches

    def prepare_to_resume(self, folder: Path, optimizer: Optimizer | None) -> None:
        """Give the model the checkpoint's packs, and an optimiser that was passed their weights."""
        vocab = self._model.sidevocab
        old = set(vocab.parameters())
        if not vocab.checkpoints.replace_packs(folder) or optimizer is None:
            return
        new: list[Tensor] = list(vocab.parameters())
        for group in optimizer.param_groups:
            weights = []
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
