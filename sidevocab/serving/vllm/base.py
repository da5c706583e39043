"""The base as packs need it in a worker, where vLLM's own weights are fused and sharded."""

from collections.abc import Iterable

import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from vllm.config import ModelConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.tokenizers import cached_tokenizer_from_config

from sidevocab.errors import UnsupportedModelError
from sidevocab.model.architectures import id_readers
from sidevocab.model.head import LinearHead
from sidevocab.model.loading import load_config
from sidevocab.model.view import LogitScale, ModelView
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.tokenization.tokenizer import PackTokenizer

_PROBED_IDS = 64
_TOLERANCE = 0.05  # Quantising a head to 8 bits moves its logits by less.


class Base:
    """vLLM's model, beside transformers' model of the same files, which is never run.

    Args:
        model: vLLM's model, with its weights loaded.
        config: Its settings.
        files: The safetensors files that it was loaded from.
        device: Where it is.

    Attributes:
        view: transformers' model. Its weights are mapped from the files, so they take no memory.
        head: Its output head.
        scale: What vLLM's model does to the logits after its head.

    Raises:
        UnsupportedModelError: Side ids wouldn't act in vLLM's model as they do in transformers'.
    """

    def __init__(
        self, model: nn.Module, config: ModelConfig, files: Iterable[str], device: torch.device
    ) -> None:
        self.model, self.device, self.dtype = model, device, config.dtype
        self.width: int = config.get_vocab_size()
        mapped = _mapped(load_config(config.model, config.revision, token=config.hf_token), files)
        self.view = view = ModelView(mapped, cached_tokenizer_from_config(config))
        if not (view.is_causal and view.head):
            raise view.refusal("vLLM serves packs only on causal language models")
        if id_readers(mapped):
            raise view.refusal("in vLLM, its second table of token ids would get no side ids")
        if view.embedding.weight.is_meta or view.head.weight.is_meta:
            raise view.refusal("its files hold no plain embedding and head")
        view.embedding.to(self.dtype)  # One that scales its rows rounds in its own precision.
        bias = view.head.bias if view.head.bias is not None else torch.zeros(view.head_rows)
        self.head = LinearHead(view.head.weight, bias)
        steps = (module for module in model.modules() if isinstance(module, LogitsProcessor))
        self.scale = next((LogitScale(step.scale, step.soft_cap) for step in steps), LogitScale())
        self.fingerprint = BaseFingerprint.of(view)
        self.tokenizer = PackTokenizer.over(view.tokenizer, view.side_start)
        self._check_same_ends()

    def embed(self, ids: Tensor) -> Tensor:
        """Return the base's input embeddings: (ids,) -> (ids, width). Others are read as id 0."""
        if not len(ids):  # An empty all-reduce can fail under tensor parallelism.
            return ids.new_zeros(0, self.view.embedding.embedding_dim, dtype=self.dtype)
        is_known = (ids >= 0) & (ids < self.view.embedding.num_embeddings)
        rows: Tensor = self.model.embed_input_ids(ids * is_known)  # type: ignore[operator]
        return rows

    def logits(self, states: Tensor) -> Tensor:
        """Return fp32 logits in which no side id is possible: (rows, width) -> (rows, all ids)."""
        own = self.model.compute_base_logits(states)  # type: ignore[operator]
        logits = own.new_empty(len(own), self.width, dtype=torch.float32)
        logits[:, : own.shape[1]], logits[:, own.shape[1] :] = own, -torch.inf
        return logits

    @torch.inference_mode()
    def _check_same_ends(self) -> None:
        """Check that both models embed and score some ids alike, as packs rely on that."""
        ids = torch.linspace(0, self.view.token_count - 1, _PROBED_IDS).long()
        head = self.head.at(ids)
        states = torch.randn(8, self.view.head_width, generator=torch.Generator().manual_seed(0))
        logits = self.logits(states.to(self.device, self.dtype))[:, ids]
        for name, expected, actual in [
            ("embedding", self.view.embed(ids), self.embed(ids.to(self.device))),
            ("head", self.scale(states @ head.weight.T + head.bias), logits),
        ]:
            is_alike = actual.shape == expected.shape
            if not (is_alike and (actual.cpu() - expected).norm() <= _TOLERANCE * expected.norm()):
                raise self.view.refusal(f"its {name} works otherwise in vLLM than in transformers")


def _mapped(config: PreTrainedConfig, files: Iterable[str]) -> PreTrainedModel:
    """Return a model with the weights that the files hold unchanged. The rest stay on `meta`."""
    model_class = getattr(transformers, (config.architectures or ["?"])[0], None)
    if model_class is None:
        raise UnsupportedModelError(f"transformers has no class for {config.architectures}.")
    with init_empty_weights(include_buffers=False):
        model = model_class(config)
    wrappers = "model", "language_model", model.base_model_prefix

    def plain(key: str) -> tuple[str, ...]:
        return tuple(part for part in key.split(".") if part not in wrappers)

    saved = {plain(key): weight for file in files for key, weight in load_file(file).items()}
    found = {
        key: weight
        for key, empty in model.named_parameters()
        if (weight := saved.get(plain(key))) is not None
        and weight.shape == empty.shape
        and weight.is_floating_point()
        and weight.element_size() > 1
    }
    model.load_state_dict(found, strict=False, assign=True)
    model.tie_weights()
    return model.eval().requires_grad_(False)
