"""What particular architectures do with the vocabulary, besides the embedding and the head."""

from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from sidevocab.errors import UnsupportedModelError

SENTENCE_MODULES = "modules.json"  # sentence-transformers lists its modules here.

_ID_TABLES = (
    "embed_tokens_per_layer",  # Gemma 4.
    "ple_embedding",  # Qwen 4's n-grams.
    "value_embeddings",  # NeoMME.
)
_ROUTING_TABLE = "tid2eid"  # DeepSeek V4 picks some experts by token id.
_BIASES = "final_logits_bias", "bias"


def tokenizer_of(processor: object) -> PreTrainedTokenizerBase:
    """Return the tokenizer of a processor for images or speech. Anything else stays as it is."""
    is_processor = hasattr(processor, "get_attributes")  # Importing `ProcessorMixin` is slow.
    return getattr(processor, "tokenizer", processor) if is_processor else processor


def start_token_id(tokenizer: PreTrainedTokenizerBase) -> int:
    """Return the id that a causal model reads before a text: BOS, or failing that EOS."""
    for token_id in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token_id is not None:
            return int(token_id)
    raise UnsupportedModelError(
        "The tokenizer has no token to start a text with. Set its bos_token or eos_token."
    )


def looks_both_ways(config: PreTrainedConfig) -> bool:
    """Return whether attention is bidirectional.

    In BERT's family it is, even in the causal classes, unless the config sets `is_decoder`.
    """
    is_decoder = getattr(config, "is_decoder", False)
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder


def id_readers(model: nn.Module) -> list[nn.Module]:
    """Return the modules, other than the embedding, that look token ids up in a table."""
    return [
        module
        for name, module in model.named_modules()
        if name.endswith(_ID_TABLES) or _ROUTING_TABLE in _own_tensors(module)
    ]


def decoder_embedding(model: PreTrainedModel) -> nn.Embedding | None:
    """Return the decoder's embedding in an `EncoderDecoderModel`, unless it is the encoder's."""
    if model.config.model_type != "encoder-decoder":
        return None
    table: nn.Embedding = model.decoder.get_input_embeddings()
    return None if table.weight is model.get_input_embeddings().weight else table


class OutsideBias:
    """A bias that the model adds to the output of its head, as BART and ESM do."""

    def __init__(self, owner: nn.Module, name: str) -> None:
        self._owner, self._name = owner, name

    @classmethod
    def find(cls, model: nn.Module, head: nn.Linear, size: int) -> Self | None:
        """Find a bias of `size` values in a parent module of `head`, if there is one."""
        if head.bias is not None:
            return None  # BERT keeps its head's own bias in the parent too, but adds it once.
        for owner in (module for module in model.modules() if head in module.children()):
            tensors = _own_tensors(owner)
            for name in _BIASES:
                if name in tensors and tensors[name].numel() == size:
                    return cls(owner, name)
        return None

    @property
    def values(self) -> Tensor:
        """The base's own bias, without what `extend` added: (ids,) or (1, ids)."""
        return _own_tensors(self._owner)[self._name]

    def extend(self, side: Tensor) -> None:
        """Have the model add `side` to the side logits. Its state dict keeps the bias as it is."""
        # A plain attribute is found before the registered tensor of the same name.
        vars(self._owner)[self._name] = torch.cat([self.values, side], dim=-1)

    def restore(self) -> None:
        """Undo `extend`."""
        vars(self._owner).pop(self._name, None)


class SentenceModule:
    """The module of a `SentenceTransformer` that holds its transformers model and its tokenizer.

    Attributes:
        encoder: The `SentenceTransformer`.
        model: The transformers model in it.
    """

    def __init__(self, encoder: nn.Sequential, module: nn.Module) -> None:
        self.encoder: Any = encoder  # Its library is optional.
        self.model: PreTrainedModel = module.auto_model
        self._module = module
        self._name = "processor" if "processor" in vars(module) else "tokenizer"

    @classmethod
    def find(cls, model: object) -> Self | None:
        """Return that module of `model`, or None if it isn't a `SentenceTransformer`."""
        if not isinstance(model, nn.Sequential):
            return None
        return next((cls(model, module) for module in model if hasattr(module, "auto_model")), None)

    def swap_tokenizer(self, tokenizer: object) -> object:
        """Have the module use `tokenizer`, and return the one that it had."""
        previous = getattr(self._module, self._name)
        setattr(self._module, self._name, tokenizer)
        return previous


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)))
