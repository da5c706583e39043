"""What the trainers of transformers, sentence-transformers and trl need of a wrapped model.

`patches.py` calls these methods from inside the trainers.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from sidevocab.errors import SideVocabError
from sidevocab.integrations.checkpoint import Checkpoints
from sidevocab.integrations.checkpoint_index import INDEX, CheckpointIndex
from sidevocab.model.architectures import tokenizer_of
from sidevocab.model.loading import load_saved_encoder
from sidevocab.pack.registry import PackRegistry
from sidevocab.tokenization.tokenizer import PackTokenizer


class TrainerIntegration:
    """Resumes a run with its packs, and gives trl a tokenizer and a reference that have them."""

    def __init__(self, registry: PackRegistry, checkpoints: Checkpoints) -> None:
        self._registry = registry
        self._model = registry.view.model
        self._checkpoints = checkpoints
        self._initial_packs: nn.ModuleDict | None = None

    @property
    def model_name(self) -> str:
        """The Hub id or folder that the model was loaded from."""
        return str(self._model.config.name_or_path)

    def prepare_to_resume(self, folder: Path, optimizer: Optimizer | None) -> None:
        """Swap in the checkpoint's packs where they differ, in the user's optimiser too.

        A script creates its pack again before resuming, and another release may give other shapes.
        """
        router = self._registry.router
        old = set(router.parameters())
        is_swapped = (folder / INDEX).exists() and self._checkpoints.replace_packs(folder)
        if not is_swapped or optimizer is None:
            return
        new: list[Tensor] = list(router.parameters())
        for group in optimizer.param_groups:
            weights: list[Tensor] = []
            for weight in group["params"]:
                if weight in old:  # The optimiser's saved state is matched by position.
                    weights, new = weights + new, []
                else:
                    weights.append(weight)
            group["params"] = weights

    def resume_encoder(self, encoder: nn.Module, folder: Path) -> bool:
        """Load a checkpoint into a sentence encoder. Return False if it isn't one of ours."""
        if not (folder / INDEX).exists():
            return False
        peft_model = self._registry.view.peft_model
        if peft_model is not None and CheckpointIndex.read(folder).adapters:
            peft_model.load_adapter(folder, peft_model.active_adapter, is_trainable=True)
        else:
            self._checkpoints.restore(folder, self._checkpoints.read(folder), is_trainable=True)
        load_saved_encoder(folder, getattr(encoder, "_orig_mod", encoder))
        return True

    @contextmanager
    def constructing_trl_trainer(self, arguments: dict[str, Any]) -> Iterator[None]:
        """Check and complete the `arguments` of a trl trainer, which the block then constructs.

        Raises:
            SideVocabError: With these arguments, the trainer would leave the packs out.
        """
        registry = self._registry
        if arguments.get("processing_class") is None:
            sees_images = "image" in self._model.input_modalities
            own = self._model.sidevocab.processor if sees_images else registry.tokenizer
            arguments["processing_class"] = own
        if registry.active.packs:
            self._check_trl_arguments(arguments)
        self._initial_packs = copy.deepcopy(registry.router.learners).requires_grad_(False)

        # On a quantised base, trl casts every trainable weight to 16 bits.
        in_fp32 = [(weight, weight.data) for weight in registry.router.parameters()]
        yield
        for weight, values in in_fp32:
            weight.data = values.to(weight.device)

    def frozen_copy(self) -> PreTrainedModel:
        """Return a copy of the model and its packs, as trl's reference model."""
        reference = copy.deepcopy(self._model).requires_grad_(False).eval()
        if not hasattr(reference, "_hf_hook"):
            # An earlier trainer's `forward` would call the model, and not its copy.
            vars(reference).pop("forward", None)
            vars(reference).pop("_original_forward", None)
        return reference

    @contextmanager
    def with_initial_packs(self) -> Iterator[None]:
        """Run the model with its packs as they were when the trl trainer was constructed."""
        router = self._registry.router
        learners = router.learners
        if self._initial_packs is not None:
            router.learners = self._initial_packs.to(router.inputs.device)
        try:
            yield
        finally:
            router.learners = learners

    def _check_trl_arguments(self, arguments: dict[str, Any]) -> None:
        if not isinstance(tokenizer_of(arguments["processing_class"]), PackTokenizer):
            raise SideVocabError(
                "The trainer's tokenizer has no packs, so their tokens would never be trained. "
                "Pass processing_class=vocab.tokenizer, or vocab.processor."
            )
        reference = arguments.get("ref_model")
        if reference is not None and _vocab_size(reference) != _vocab_size(self._model):
            raise SideVocabError(
                "ref_model lacks the model's packs. Leave it out to get a frozen copy of the "
                "model, or call sidevocab.wrap() on it and load the same packs."
            )
        if getattr(arguments.get("args"), "use_vllm", False):
            raise SideVocabError("vLLM would sample without sidevocab's packs. Set use_vllm=False.")


def _vocab_size(model: PreTrainedModel) -> int:
    return int(model.config.get_text_config().vocab_size)
