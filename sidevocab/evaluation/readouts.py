"""The loss of an encoder with no masked-LM head: on its pooled embedding, or its decoder's output.

A readout compares the output from a pack's hidden states with that from the base's. Training and
evaluation both use it.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig
from transformers.modeling_outputs import BaseModelOutput

from sidevocab.generation.prompts import end_token_ids
from sidevocab.model.view import ModelView, evaluating

_OUTPUT_TOKENS_PER_TOKEN = 1.1


class Readout(ABC):
    """Scores a pack's hidden states for some texts against the base's.

    Attributes:
        prompts: The prefixes that a text may have, such as T5's task names.
        kind: What the model outputs.
    """

    prompts: Sequence[str] = ("",)
    kind: ClassVar[Literal["embedding", "text"]]

    @abstractmethod
    def losses(self, base: Sequence[Tensor], own: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the base's loss and the pack's on each text, given its states (tokens, width)."""


class Pooling(Readout):
    """Embeds texts as a sentence encoder's own modules do, or else by the mean of the states.

    The loss is 2 less the cosine to the base's embedding, so a rise of 1% is a cosine of 0.99.
    """

    kind = "embedding"

    def __init__(self, view: ModelView) -> None:
        later = list(view.sentence_module.encoder)[1:] if view.sentence_module else []
        pools = any(type(module).__name__ == "Pooling" for module in later)
        self._modules = nn.Sequential(*copy.deepcopy(later)) if pools else None
        self.is_the_models_own = pools

    def embed(self, states: Sequence[Tensor]) -> Tensor:
        """Return an embedding of unit length for each text: (texts, embedding width)."""
        padded, mask = _padded(states)
        if self._modules is None:
            return functional.normalize(padded.float().sum(1))
        modules = self._modules.eval().requires_grad_(False).to(padded.device, torch.float32)
        features = modules({"token_embeddings": padded.float(), "attention_mask": mask})
        return functional.normalize(features["sentence_embedding"])

    def losses(self, base: Sequence[Tensor], own: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        cosines = (self.embed(base) * self.embed(own)).sum(1)
        return torch.ones_like(cosines), 2 - cosines


class Decoding(Readout):
    """Generates from the base's encoder states, and teacher-forces that text on both sets of them.

    The loss is the cross-entropy with the base's distribution, in nats.
    """

    kind = "text"

    def __init__(self, view: ModelView) -> None:
        self._model, self._size = view.model, view.token_count
        tasks = getattr(view.model.config, "task_specific_params", None) or {}
        self.prompts = sorted({task.get("prefix") or "" for task in tasks.values()}) or [""]

    def losses(self, base: Sequence[Tensor], own: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        with evaluating(self._model):
            with torch.no_grad():
                generated, is_real = self._generate(base)
                expected = self._log_probs(base, generated)
            weights = expected.exp() * is_real[..., None]
            actual = self._log_probs(own, generated)
        return -(weights * expected).sum((1, 2)), -(weights * actual).sum((1, 2))

    def _generate(self, states: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the decoder's inputs under greedy search, and which of them precede its end."""
        padded, mask = _padded(states)
        names = "decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id"
        config = GenerationConfig(
            **{name: getattr(self._model.generation_config, name) for name in names},
            max_new_tokens=int(_OUTPUT_TOKENS_PER_TOKEN * mask.shape[1]),
            do_sample=False,
            num_beams=1,
            min_length=0,
        )
        ids = self._model.generate(
            encoder_outputs=BaseModelOutput(last_hidden_state=padded),
            attention_mask=mask,
            generation_config=config,
        )
        is_end = torch.isin(ids[:, 1:], ids.new_tensor(end_token_ids(config)))
        return ids[:, :-1], is_end.cumsum(1) - is_end.long() == 0

    def _log_probs(self, states: Sequence[Tensor], generated: Tensor) -> Tensor:
        padded, mask = _padded(states)
        logits: Tensor = self._model(
            encoder_outputs=BaseModelOutput(last_hidden_state=padded),
            attention_mask=mask,
            decoder_input_ids=generated,
            use_cache=False,
        ).logits
        return logits[..., : self._size].float().log_softmax(-1)


def readout_of(view: ModelView) -> Readout:
    """Return the readout of an encoder-decoder, or of a model with no language-modelling head."""
    return Decoding(view) if view.head else Pooling(view)


def _padded(states: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the states of some texts as one batch, and its attention mask."""
    ones = [text.new_ones(len(text), dtype=torch.long) for text in states]
    return pad_sequence(list(states), batch_first=True), pad_sequence(ones, batch_first=True)
