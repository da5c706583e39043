"""Recognising the base model that a pack was built on, in any precision."""

import base64
import hashlib
import json
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import AfterValidator, Field
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from sidevocab.config import Record
from sidevocab.errors import WrongBaseError
from sidevocab.host.adapters import adapter_keys, plain_key
from sidevocab.host.loading import HUB_ID, hub_origin
from sidevocab.host.view import ModelView

_TENSORS_OF_EACH_KIND = 6
_SAMPLE_SIZE = 128
_CAST_TOLERANCE = 0.008  # Casting to bf16 moves a value by at most 0.4%.
_ROUNDED_TOLERANCE = 0.3  # Rounding to 4 bits moves a row by about 12%.
_OVERRIDE = (
    " For your own fine-tune of that base, pass allow_other_weights=True (--allow-other-weights)."
)


def _decode_sample(encoded: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(encoded, validate=True), dtype="<f4")


def _check_sample(encoded: str) -> str:
    _decode_sample(encoded)
    return encoded


class BaseFingerprint(Record):
    """What a pack knows of its base model."""

    name: str | None = Field(pattern=HUB_ID)
    revision: str | None = Field(pattern=r"^[0-9a-f]{40}$")
    model_type: str = Field(pattern=r"^[\w.-]*$")
    vocabulary_size: int = Field(gt=0, le=2**24)
    embedding_width: int = Field(gt=0, le=65_536)
    head_width: int | None = Field(default=None, gt=0, le=65_536)
    """Where it isn't the embedding's."""
    layers: int | None
    tokenizer_sha256: str
    weight_samples: dict[str, Annotated[str, AfterValidator(_check_sample)]]
    """By parameter name: the start of its middle row, as little-endian fp32 in base 64."""

    @classmethod
    def of(cls, view: ModelView) -> Self:
        name, revision = hub_origin(view.model)
        config = view.model.config.get_text_config()
        weights = _plain_weights(view)
        norms = [key for key, weight in weights.items() if weight.ndim == 1 and "bias" not in key]
        matrices = [key for key, weight in weights.items() if weight.ndim == 2]
        return cls(
            name=name,
            revision=revision,
            model_type=config.model_type,
            vocabulary_size=view.side_start,
            embedding_width=view.embedding.embedding_dim,
            head_width=None if view.head_width == view.embedding.embedding_dim else view.head_width,
            layers=getattr(config, "num_hidden_layers", None),
            tokenizer_sha256=_tokenizer_digest(view.tokenizer),
            weight_samples={
                key: base64.b64encode(_sample(weights[key]).tobytes()).decode()
                for key in _spread(norms) + _spread(matrices)
            },
        )

    @property
    def label(self) -> str:
        return self.name or f"a local {self.model_type} model"

    def check_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        digest = _tokenizer_digest(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else None
        self._check_same("tokenizer", self.tokenizer_sha256, digest)

    def check(
        self,
        view: ModelView,
        shape: "BaseFingerprint | None" = None,
        *,
        allow_other_weights: bool | None = None,
    ) -> None:
        """Raise unless `view` is this base. `shape` is its own fingerprint, if that is at hand.

        `allow_other_weights` is None where the user has no such choice.
        """
        self._check_shape(shape or BaseFingerprint.of(view))
        if not allow_other_weights:
            samples = {key: _sample(each) for key, each in self._sampled(view).items()}
            self._check_weights(samples, can_override=allow_other_weights is not None)

    def check_same_base(self, other: "BaseFingerprint") -> None:
        self._check_shape(other)
        self._check_same("head width", self.head_width, other.head_width)
        self._check_weights({key: _decode_sample(s) for key, s in other.weight_samples.items()})

    def _sampled(self, view: ModelView) -> dict[str, Tensor]:
        return {key: w for key, w in _plain_weights(view).items() if key in self.weight_samples}

    def _check_shape(self, other: "BaseFingerprint") -> None:
        self._check_same("tokenizer", self.tokenizer_sha256, other.tokenizer_sha256)
        for field in ("model_type", "vocabulary_size", "embedding_width", "layers"):
            self._check_same(field.replace("_", " "), getattr(self, field), getattr(other, field))

    def _check_weights(self, samples: dict[str, np.ndarray], *, can_override: bool = True) -> None:
        for key, encoded in self.weight_samples.items():
            if key in samples and not _same_weights(_decode_sample(encoded), samples[key]):
                override = _OVERRIDE if can_override else ""
                raise WrongBaseError(
                    f"This pack was built for {self.label}, and this model has other weights "
                    f"(in {key}). Load that base, or build a pack for this one.{override}"
                )

    def _check_same(self, what: str, expected: object, actual: object) -> None:
        if expected != actual:
            raise WrongBaseError(
                f"This pack was built for {self.label}, which has another {what} than this model. "
                "Load that base, or build a pack for this one."
            )


def _tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Covers every token's id, and how a text with case, accents and digits is cut."""
    base_encoder = tokenizer.backend_tokenizer
    probe = "The Café's 2048 naïve RESULTS: 北京 (ok)."
    normalized = base_encoder.normalizer.normalize_str(probe) if base_encoder.normalizer else probe
    words = (
        base_encoder.pre_tokenizer.pre_tokenize_str(normalized)
        if base_encoder.pre_tokenizer
        else []
    )
    pieces = [token.id for word, _ in words for token in base_encoder.model.tokenize(word)]
    content = sorted(tokenizer.get_vocab().items()), normalized, pieces
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _plain_weights(view: ModelView) -> dict[str, Tensor]:
    """The body's parameters that are neither quantised nor offloaded, named as without peft."""
    adapters = adapter_keys(view.model.base_model)
    return {
        plain_key(key): weight
        for key, weight in view.model.base_model.named_parameters()
        if type(weight) is nn.Parameter
        and type(weight.data) is Tensor
        and weight.is_floating_point()
        and weight.element_size() > 1
        and not weight.is_meta
        and not key.startswith("sidevocab.")
        and key not in adapters
        and "pooler" not in key  # A checkpoint without one gets a new random one at each load.
    }


def _spread(keys: list[str]) -> list[str]:
    positions = np.linspace(0, len(keys) - 1, min(len(keys), _TENSORS_OF_EACH_KIND))
    return [keys[round(position)] for position in positions]


def _sample(weight: Tensor) -> np.ndarray:
    row = weight[len(weight) // 2] if weight.ndim == 2 else weight
    return row[:_SAMPLE_SIZE].detach().float().cpu().numpy().astype("<f4")


def _same_weights(expected: np.ndarray, actual: np.ndarray) -> bool:
    if expected.shape != actual.shape:
        return False
    # Weights that were quantised and expanded again, as from GGUF, take few distinct values.
    fewer, more = sorted(len(torch.tensor(row).bfloat16().unique()) for row in (expected, actual))
    tolerance = _ROUNDED_TOLERANCE if fewer < 0.75 * more else _CAST_TOLERANCE
    return bool(np.linalg.norm(expected - actual) <= tolerance * np.linalg.norm(expected))
