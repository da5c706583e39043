"""Using a caller's model for a job, and leaving it as it was."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.model.architectures import SentenceModule, tokenizer_of
from sidevocab.model.view import ModelView
from sidevocab.pack import Pack
from sidevocab.tokenization.settings import carry_over
from sidevocab.wrapper import SideVocab, wrap


def unwrapped(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    """Return `model` itself, or if it is wrapped, an unwrapped copy that shares its weights."""
    vocab = getattr(ModelView(model, tokenizer).model, "sidevocab", None)
    if vocab is None:
        return model
    memo: dict[int, Any] = {}
    for weight in vocab.model.parameters():
        # The copy gets new parameters on the same storage, since unwrapping unfreezes some.
        is_plain = type(weight) is nn.Parameter
        memo[id(weight)] = nn.Parameter(weight.data, weight.requires_grad) if is_plain else weight
    copied = copy.deepcopy(model if SentenceModule.find(model) else vocab.model, memo)
    ModelView(copied, tokenizer).model.sidevocab.unwrap()
    return copied


@contextmanager
def temporary_pack(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, pack: Pack, **options: Any
) -> Iterator[SideVocab]:
    """Wrap `model` and load `pack` for a block. `options` go to `SideVocab.load`."""
    vocab = wrap(model, tokenizer)
    try:
        vocab.load(pack, **options)
        carry_over(tokenizer_of(tokenizer), vocab.tokenizer)  # Now also those that name its terms.
        yield vocab
    finally:
        vocab.unwrap()
