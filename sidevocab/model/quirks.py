"""Parts of some models that depend on the vocabulary, beside the embedding and the head."""

from typing import Any

import torch
from torch import Tensor, nn

SENTENCE_MODULES = "modules.json"  # sentence-transformers lists its modules here.

_ID_TABLES = (
    "embed_tokens_per_layer",  # Gemma 4.
    "ple_embedding",  # Qwen 4's n-grams.
    "value_embeddings",  # NeoMME.
)
_ROUTING_TABLE = "tid2eid"  # DeepSeek V4 picks some experts by token id.
_BIASES = ("final_logits_bias", "bias")


def tokenizer_of(processor: Any) -> Any:
    """Return the tokenizer of a processor for images or speech. Anything else stays as it is."""
    is_processor = hasattr(processor, "get_attributes")  # Importing their class is slow.
    return getattr(processor, "tokenizer", processor) if is_processor else processor


def id_readers(model: nn.Module) -> list[nn.Module]:
    """Return the modules, other than the embedding, that look token ids up in a table.

    They are given a stand-in base id in place of each side id.
    """
    return [
        module
        for name, module in model.named_modules()
        if name.endswith(_ID_TABLES) or _ROUTING_TABLE in module._buffers
    ]


def decoder_embedding(model: Any) -> nn.Embedding | None:
    """Return the decoder's own table in a model joined from two, such as BERT to BERT."""
    if model.config.model_type != "encoder-decoder":
        return None
    table: nn.Embedding = model.decoder.get_input_embeddings()
    return None if table.weight is model.get_input_embeddings().weight else table


class OutsideBias:
    """A bias that the model adds to what its head gives, as BART and ESM do."""

    def __init__(self, owner: nn.Module, name: str) -> None:
        self._owner, self._name = owner, name

    @classmethod
    def find(cls, model: nn.Module, head: nn.Linear, rows: int) -> "OutsideBias | None":
        """Find a bias of `rows` values in a module that holds `head`, if there is one."""
        if head.bias is not None:
            return None  # BERT keeps its head's own bias in such a place too, but adds it once.
        owners = (module for module in model.modules() if head in module.children())
        for owner in owners:
            for name in _BIASES:
                bias = _registered(owner, name)
                if bias is not None and bias.numel() == rows:
                    return cls(owner, name)
        return None

    @property
    def values(self) -> Tensor:
        """The base's own bias, without what `extend` added: (ids,) or (1, ids)."""
        bias = _registered(self._owner, self._name)
        assert bias is not None
        return bias

    def extend(self, side: Tensor) -> None:
        """Have the model add `side` to the side logits. Its state dict keeps the bias as it is."""
        # A plain attribute is found before the registered tensor of the same name.
        vars(self._owner)[self._name] = torch.cat([self.values, side], dim=-1)

    def restore(self) -> None:
        """Undo `extend`."""
        vars(self._owner).pop(self._name, None)


class SentenceModule:
    """The part of a sentence-transformers model that holds its transformer and its tokenizer."""

    def __init__(self, encoder: nn.Sequential, module: nn.Module) -> None:
        self.encoder: Any = encoder
        self.model: Any = module.auto_model
        self._module = module
        self._name = "processor" if "processor" in vars(module) else "tokenizer"

    @classmethod
    def find(cls, model: object) -> "SentenceModule | None":
        """Return that part of `model`, or None if it isn't a sentence-transformers model."""
        if not isinstance(model, nn.Sequential):
            return None
        holders = (module for module in model if hasattr(module, "auto_model"))
        return next((cls(model, module) for module in holders), None)

    def swap_tokenizer(self, tokenizer: object) -> object:
        """Have the module use `tokenizer`, and return the one that it had."""
        previous = getattr(self._module, self._name)
        setattr(self._module, self._name, tokenizer)
        return previous


def _registered(module: nn.Module, name: str) -> Tensor | None:
    return (module._parameters | module._buffers).get(name)
