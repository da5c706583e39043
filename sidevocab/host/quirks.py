"""Parts of some models that depend on the vocabulary, beside the embedding and the head."""

from typing import Any

import torch
from torch import Tensor, nn

_ID_TABLES = (
    "embed_tokens_per_layer",  # Gemma 4.
    "ple_embedding",  # Qwen 4's n-grams.
    "value_embeddings",  # NeoMME.
)
_ROUTING_TABLE = "tid2eid"  # DeepSeek V4 picks some experts by token id.
_BIASES = ("final_logits_bias", "bias")


def id_readers(model: nn.Module) -> list[nn.Module]:
    """Modules that look token ids up in a table of their own. A base id stands in for each term."""
    return [
        module
        for name, module in model.named_modules()
        if name.endswith(_ID_TABLES) or _ROUTING_TABLE in module._buffers
    ]


class OutsideBias:
    """A bias that the model adds to what its head gives, as BART and ESM do."""

    def __init__(self, owner: nn.Module, name: str) -> None:
        self._owner, self._name = owner, name

    @classmethod
    def find(cls, model: nn.Module, head: nn.Linear, rows: int) -> "OutsideBias | None":
        for owner in model.modules():
            for name in _BIASES if head in owner.children() else ():
                bias = (owner._parameters | owner._buffers).get(name)
                # BERT keeps its head's own bias in such a place too, and never adds it again.
                if bias is not None and head.bias is None and bias.numel() == rows:
                    return cls(owner, name)
        return None

    @property
    def values(self) -> Tensor:
        bias = (self._owner._parameters | self._owner._buffers)[self._name]
        assert bias is not None
        return bias

    def extend(self, side: Tensor) -> None:
        """Have the model add `side` to the side logits. Its state dict keeps the bias as it is."""
        vars(self._owner)[self._name] = torch.cat([self.values, side], dim=-1)

    def restore(self) -> None:
        vars(self._owner).pop(self._name, None)


class SentenceModule:
    """The part of a sentence-transformers model that holds its transformer and its tokenizer."""

    def __init__(self, module: nn.Module) -> None:
        self.model: Any = module.auto_model
        self._module = module
        self._name = "processor" if "processor" in vars(module) else "tokenizer"

    @classmethod
    def find(cls, model: object) -> "SentenceModule | None":
        modules = model if isinstance(model, nn.Sequential) else ()
        return next((cls(module) for module in modules if hasattr(module, "auto_model")), None)

    def swap_tokenizer(self, tokenizer: object) -> object:
        """Have it use `tokenizer`, and return the one that it had."""
        previous = getattr(self._module, self._name)
        setattr(self._module, self._name, tokenizer)
        return previous
