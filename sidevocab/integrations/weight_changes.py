"""Which of a model's weights its base checkpoint can't give back."""

import torch
from torch import Tensor, nn

from sidevocab.errors import SideVocabError
from sidevocab.host.adapters import plain_key

_SAMPLED_VALUES = 64


class WeightChanges:
    """Keeps a few values of each weight, to notice one that is trained and then frozen."""

    def __init__(self, model: nn.Module) -> None:
        weights = _plain_weights(model)
        self._samples = {plain_key(key): _sample(weight) for key, weight in weights.items()}
        self._quantised_samples = _quantised_samples(model)
        # transformers marks what it has read from a checkpoint. The rest it drew at random.
        parameters = dict(model.named_parameters())
        random_keys = [
            key for key, weight in parameters.items() if not hasattr(weight, "_is_hf_initialized")
        ]
        is_from_checkpoint = len(random_keys) < len(parameters) / 2
        self._random_keys = set(map(plain_key, random_keys)) if is_from_checkpoint else set()

    def of(self, model: nn.Module) -> dict[str, Tensor]:
        """Return the weights that are trainable, changed or new, by their state-dict keys.

        Raises:
            SideVocabError: A quantised weight has changed.
        """
        for key, sample in _quantised_samples(model).items():
            if not torch.equal(sample, self._quantised_samples.get(key, sample)):
                raise SideVocabError(
                    f"The quantised weight {key} has changed, and a checkpoint can't hold it. Save "
                    "the PeftModel before you merge it, or call vocab.unwrap() and save the base."
                )
        return {
            key: weight.detach().cpu().contiguous()
            for key, weight in _plain_weights(model).items()
            if weight.requires_grad or self._differs(plain_key(key), weight)
        }

    def _differs(self, key: str, weight: Tensor) -> bool:
        if key not in self._samples or key in self._random_keys:
            return True
        before, now = self._samples[key], _sample(weight)
        # A cast of the model, even to 16 bits and back, is no change.
        casts = (before.to(dtype).to(now) for dtype in (now.dtype, torch.bfloat16, torch.float16))
        return not any(torch.equal(cast, now) for cast in casts)


def _plain_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return each tensor of the state dict once, but none that is quantised or offloaded."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    saved = model.state_dict(keep_vars=True)
    return {
        key: tensor
        for key, tensor in tensors.items()
        if key in saved and type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta
    }


def _quantised_samples(model: nn.Module) -> dict[str, Tensor]:
    """Return a few stored values of each quantised weight."""
    samples = {}
    for key, weight in model.named_parameters():
        if type(weight) is not nn.Parameter and not weight.is_meta and not weight.requires_grad:
            stored = weight.data
            while hasattr(stored, "__tensor_flatten__"):
                inner_names, _ = stored.__tensor_flatten__()  # A subclass, as torchao makes.
                stored = getattr(stored, inner_names[0])
            samples[plain_key(key)] = _sample(stored).float()
    return samples


def _sample(weight: Tensor) -> Tensor:
    values = weight.detach().flatten()
    return values[:: 1 + len(values) // _SAMPLED_VALUES].to("cpu", copy=True)
