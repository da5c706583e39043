"""Giving trainable packs their own settings in an optimiser."""

from typing import Any

from torch import nn

from sidevocab.errors import SideVocabError
from sidevocab.model.view import ModelView


def parameter_groups(view: ModelView, packs: nn.Module, side_lr: float) -> list[dict[str, Any]]:
    """Split the model's trainable parameters into a group for the rest and one for `packs`."""
    # A learned prompt, and a sentence encoder's later modules, are outside the model itself.
    model = view.sentence_module.encoder if view.sentence_module else view.peft_model or view.model
    own = set(packs.parameters())
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    side_weights = [weight for weight in trainable if weight in own]
    other_weights = [weight for weight in trainable if weight not in own]
    if not side_weights:
        raise SideVocabError("No pack is trainable. Load one with is_trainable=True.")
    side_group = {"params": side_weights, "lr": side_lr, "weight_decay": 0}
    return [{"params": other_weights}, side_group] if other_weights else [side_group]
