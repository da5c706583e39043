"""Finding the weights that a checkpoint must hold, since the base's files don't."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sidevocab.errors import SideVocabError
from sidevocab.model.peft_layers import plain_key, saved_key

_SAMPLED_VALUES = 64


class WeightChanges:
    """Samples a few values of each weight, to detect one that is trained and then frozen."""

    def __init__(self, model: nn.Module) -> None:
        self._samples = {
            plain_key(key): _sample(weight)
            for key, weight in _stored_tensors(model).items()
            if _is_plain(weight)
        }
        self._quantised_samples = _quantised_samples(model)
        # transformers marks the weights that it loaded. The others were initialised at random.
        parameters = dict(model.named_parameters())
        random_keys = [
            key for key, weight in parameters.items() if not hasattr(weight, "_is_hf_initialized")
        ]
        is_from_checkpoint = len(random_keys) < len(parameters) / 2
        self._random_keys = set(map(plain_key, random_keys)) if is_from_checkpoint else set()

    def of(self, model: nn.Module, gathered: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the weights that are trainable, changed or new, by their state-dict keys.

        Args:
            model: The model, which may be sharded.
            gathered: Whole tensors, to use in place of the model's own.

        Raises:
            SideVocabError: A quantised weight has changed, or a trainable one wasn't gathered.
        """
        for key, sample in _quantised_samples(model).items():
            if not torch.equal(sample, self._quantised_samples.get(key, sample)):
                raise SideVocabError(
                    f"The quantised weight {key} has changed, and a checkpoint can't hold it. Save "
                    "the PeftModel before you merge it, or call vocab.unwrap() and save the base."
                )
        weights = {}
        for key, own in _stored_tensors(model).items():
            weight = gathered.get(key, own) if _is_plain(own) or _is_sharded(own) else own
            if own.requires_grad and _is_sharded(weight):
                raise SideVocabError(
                    f"The state_dict lacks {key}, which is sharded. Pass the whole state dict, or "
                    "call save_pretrained without one on every process."
                )
            if _is_plain(weight) and (own.requires_grad or self._differs(plain_key(key), weight)):
                weights[key] = weight.detach().cpu().contiguous()
        return weights

    def _differs(self, key: str, weight: Tensor) -> bool:
        if key not in self._samples or key in self._random_keys:
            return True
        before, now = self._samples[key], _sample(weight)
        # A cast of the model, even to 16 bits and back, doesn't count as a change.
        casts = (before.to(dtype).to(now) for dtype in (now.dtype, torch.bfloat16, torch.float16))
        return not any(torch.equal(cast, now) for cast in casts)


def gather(
    model: nn.Module, state_dict: Mapping[str, Tensor] | None, *, keep: bool
) -> dict[str, Tensor]:
    """Return `state_dict`, or the model's, with whole tensors in place of FSDP's shards.

    Every process must call this if there are shards. One that doesn't `keep` them gets nothing.
    """
    tensors: Mapping[str, Any] = model.state_dict() if state_dict is None else state_dict
    gathered = {}
    for key, tensor in tensors.items():
        whole = tensor.full_tensor().cpu() if _is_sharded(tensor) else tensor
        if keep:
            gathered[saved_key(key)] = whole
    return gathered


def _stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return each tensor of the state dict once. Under FSDP, `state_dict` needs every process."""
    tensors: dict[str, Tensor] = dict(model.named_parameters())
    for key, buffer in model.named_buffers():
        path, _, name = key.rpartition(".")
        if name not in model.get_submodule(path)._non_persistent_buffers_set:
            tensors[key] = buffer
    return {saved_key(key): tensor for key, tensor in tensors.items()}


def _is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor has its values: it isn't quantised, sharded or offloaded."""
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")  # Importing `DTensor` is slow.


def _quantised_samples(model: nn.Module) -> dict[str, Tensor]:
    """Return a few stored values of each quantised weight."""
    samples = {}
    for key, weight in model.named_parameters():
        if not (_is_plain(weight) or _is_sharded(weight) or weight.is_meta or weight.requires_grad):
            stored = weight.data
            while hasattr(stored, "__tensor_flatten__"):
                inner_names, _ = stored.__tensor_flatten__()  # A subclass, as torchao makes.
                stored = getattr(stored, inner_names[0])
            samples[plain_key(key)] = _sample(stored).float()
    return samples


def _sample(weight: Tensor) -> Tensor:
    values = weight.detach().flatten()
    return values[:: 1 + len(values) // _SAMPLED_VALUES].to("cpu", copy=True)
