"""Recognising the base model that a pack was built on, in any dtype or quantisation."""

import base64
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from statistics import median_low
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import AfterValidator, Field
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from sidevocab.config import Record
from sidevocab.errors import WrongBaseError
from sidevocab.model.loading import COMMIT_HASH, HUB_ID, hub_origin
from sidevocab.model.peft_layers import adapter_keys, plain_key
from sidevocab.model.view import ModelView

_MAX_TENSORS_OF_A_KIND = 128  # Every layer, but not every expert.
_LONG_SAMPLE = 128  # For the first of each kind: enough values to reveal quantisation.
_SHORT_SAMPLE = 32
_CAST_TOLERANCE = 0.008  # Casting to bf16 moves a value by at most 0.4%.
_QUANTISED_TOLERANCE = 0.3  # Quantising to 4 bits moves a row by about 12%.
_OUTLIER_FACTOR = 8  # Quantising moves a row with an outlier further than the others.
_NEGLIGIBLE_NORM = 1e-4  # fp16 keeps few digits of anything smaller.
_PROBE_TEXT = "The Café's 2048 naïve RESULTS: 北京 (ok)."
_ADDED_TOKENS_ADVICE = (
    " If tokens, such as a pad token, were added to the tokenizer that the pack was made with, "
    "add the same ones here."
)
_OVERRIDE_ADVICE = (
    " For your own fine-tune of that base, pass allow_other_weights=True (--allow-other-weights)."
)


def _decode_sample(encoded: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(encoded, validate=True), dtype="<f4")


def _check_sample(encoded: str) -> str:
    _decode_sample(encoded)
    return encoded


class BaseFingerprint(Record):
    """What a pack records of its base model, so that loading it onto another model is refused.

    Attributes:
        name: The base's Hub id, or None for a local model.
        revision: Its commit on the Hub, if that is known.
        model_type: The `model_type` of its text config.
        vocabulary_size: Its number of token ids. A pack that is loaded alone starts at this id.
        embedding_width: The width of its input embedding.
        head_width: The input width of its head, or None if that is `embedding_width`.
        layers: Its number of layers, if its config has one.
        tokenizer_sha256: A hash of its vocabulary, and of how it tokenizes a probe text.
        weight_samples: For every kind of parameter in every layer, by name: the start of the
            middle row, as little-endian fp32 in base 64. Format 1 sampled only twelve.
    """

    name: str | None = Field(pattern=HUB_ID)
    revision: str | None = Field(pattern=COMMIT_HASH)
    model_type: str = Field(pattern=r"^[\w.-]*$")
    vocabulary_size: int = Field(gt=0, le=2**24)
    embedding_width: int = Field(gt=0, le=65_536)
    head_width: int | None = Field(default=None, gt=0, le=65_536)
    layers: int | None
    tokenizer_sha256: str
    weight_samples: dict[str, Annotated[str, AfterValidator(_check_sample)]]

    @classmethod
    def of(cls, view: ModelView) -> Self:
        """Take the fingerprint of a model."""
        weights = _plain_weights(view)
        name, revision = hub_origin(view.model, view.tokenizer, weights)
        config = view.model.config.get_text_config()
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
                key: base64.b64encode(_sample(weights[key], is_short=rank > 0).tobytes()).decode()
                for keys in _by_kind(weights)
                for rank, key in enumerate(_evenly_spaced(keys))
            },
        )

    @property
    def label(self) -> str:
        """The base's name in messages and model cards."""
        return self.name or f"a local {self.model_type} model"

    def with_samples_of(self, other: "BaseFingerprint") -> Self:
        """Return a copy with, after its own samples, those that only `other` has."""
        samples = self.weight_samples | other.weight_samples | self.weight_samples
        return self.model_copy(update={"weight_samples": samples})

    def with_first_samples(self, count: int | None) -> Self:
        """Return a copy with only the first `count` samples, or with all for None."""
        samples = dict(islice(self.weight_samples.items(), count))
        return self.model_copy(update={"weight_samples": samples})

    def check_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Raise `WrongBaseError` unless `tokenizer` is this base's, but for an added pad token."""
        is_fast = hasattr(tokenizer, "backend_tokenizer")
        if is_fast and self.tokenizer_sha256 == _tokenizer_digest(tokenizer):
            return
        pad = tokenizer.pad_token if is_fast else None
        digest = _tokenizer_digest(tokenizer, without=pad) if pad else None
        self._check_same("tokenizer", self.tokenizer_sha256, digest)
        if len(tokenizer) > self.vocabulary_size:
            raise WrongBaseError(
                f"The pad token {pad!r} was added to this tokenizer, and has taken the pack's "
                "first id. Pad with a token that the base has, as in tokenizer.pad_token = "
                "tokenizer.eos_token, or list the new one in a second pack."
            )

    def check(
        self,
        view: ModelView,
        shape: "BaseFingerprint | None" = None,
        *,
        allow_other_weights: bool | None = None,
    ) -> None:
        """Check that a model is this base.

        Args:
            view: The model.
            shape: The model's own fingerprint, if one is at hand. Its weight samples aren't used.
            allow_other_weights: If True, only the tokenizer and the architecture must match. Pass
                None where the user has no such option, so that the error doesn't suggest it.

        Raises:
            WrongBaseError: If it is another model.
        """
        shape = shape or BaseFingerprint.of(view)
        if shape.tokenizer_sha256 != self.tokenizer_sha256:
            self.check_tokenizer(view.tokenizer)
        self._check_shape(shape)
        if not allow_other_weights:
            weights = _plain_weights(view)
            samples = {key: _sample(weights[key]) for key in self.weight_samples if key in weights}
            self._check_weights(samples, can_override=allow_other_weights is not None)

    def check_same_base(self, other: "BaseFingerprint") -> None:
        """Raise `WrongBaseError` unless `other` is a fingerprint of the same base."""
        self._check_same("tokenizer", self.tokenizer_sha256, other.tokenizer_sha256)
        self._check_shape(other)
        self._check_same("head width", self.head_width, other.head_width)
        samples = {key: _decode_sample(encoded) for key, encoded in other.weight_samples.items()}
        self._check_weights(samples)

    def _check_shape(self, other: "BaseFingerprint") -> None:
        for field in ("model_type", "vocabulary_size", "embedding_width", "layers"):
            self._check_same(field.replace("_", " "), getattr(self, field), getattr(other, field))

    def _check_weights(self, samples: dict[str, np.ndarray], *, can_override: bool = True) -> None:
        """Compare the samples that both sides have. Quantised or offloaded weights have none."""
        for keys in _by_kind(key for key in self.weight_samples if key in samples):
            pairs = {key: (_decode_sample(self.weight_samples[key]), samples[key]) for key in keys}
            if key := _find_changed(pairs):
                override = _OVERRIDE_ADVICE if can_override else ""
                raise WrongBaseError(
                    f"This pack was built for {self.label}, and this model has other weights "
                    f"(in {key}). Load that base, or build a pack for this one.{override}"
                )

    def _check_same(self, what: str, expected: object, actual: object) -> None:
        if expected != actual:
            advice = _ADDED_TOKENS_ADVICE if what == "tokenizer" else ""
            raise WrongBaseError(
                f"This pack was built for {self.label}, which has another {what} than this model. "
                f"Load that base, or build a pack for this one.{advice}"
            )


def _tokenizer_digest(tokenizer: PreTrainedTokenizerBase, without: str | None = None) -> str:
    """Hash the vocabulary `without` one token, and how the probe text is tokenized."""
    backend = tokenizer.backend_tokenizer
    normalizer, pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    normalized = normalizer.normalize_str(_PROBE_TEXT) if normalizer else _PROBE_TEXT
    words = pre_tokenizer.pre_tokenize_str(normalized) if pre_tokenizer else []
    subwords = [token.id for word, _ in words for token in backend.model.tokenize(word)]
    ids = sorted(entry for entry in tokenizer.get_vocab().items() if entry[0] != without)
    return hashlib.sha256(json.dumps([ids, normalized, subwords]).encode()).hexdigest()


def _plain_weights(view: ModelView) -> dict[str, Tensor]:
    """Return the parameters of the body and of any language-modelling head.

    They are named as without peft, and the body's without its prefix. Those that are quantised or
    offloaded are left out.
    """
    model, prefix = view.model, f"{view.model.base_model_prefix}."
    parameters = dict(model.base_model.named_parameters())
    if view.head is not None and model.base_model is not model:
        everything = model.named_parameters(remove_duplicate=False)  # A tied head counts too.
        parameters |= {key: weight for key, weight in everything if not key.startswith(prefix)}
    adapters = adapter_keys(model.base_model) | adapter_keys(model)
    return {
        plain_key(key): weight
        for key, weight in parameters.items()
        if type(weight) is nn.Parameter
        and type(weight.data) is Tensor
        and weight.is_floating_point()
        and weight.element_size() > 1
        and not weight.is_meta
        and not key.startswith("sidevocab.")
        and key not in adapters
        and "pooler" not in key  # A checkpoint without one gets a new random one at each load.
    }


def _by_kind(keys: Iterable[str]) -> list[list[str]]:
    """Group the names that differ only in the number of a layer or an expert."""
    kinds = defaultdict(list)
    for key in keys:
        kinds[re.sub(r"\b\d+\b", "", key)].append(key)
    return list(kinds.values())


def _evenly_spaced(keys: list[str]) -> list[str]:
    positions = np.linspace(0, len(keys) - 1, min(len(keys), _MAX_TENSORS_OF_A_KIND))
    return [keys[round(position)] for position in positions]


def _sample(weight: Tensor, *, is_short: bool = False) -> np.ndarray:
    """Return the start of a vector, or of a matrix's middle row, in little-endian fp32."""
    size = _SHORT_SAMPLE if is_short else _LONG_SAMPLE
    row = weight.detach()[len(weight) // 2] if weight.ndim > 1 and len(weight) else weight.detach()
    return row.flatten()[:size].float().cpu().numpy().astype("<f4")


def _find_changed(pairs: dict[str, tuple[np.ndarray, np.ndarray]]) -> str | None:
    """Name a tensor that differs by more than rounding, given both samples of each of one kind."""
    errors, tolerance = {}, _CAST_TOLERANCE
    for key, (expected, actual) in pairs.items():
        expected, actual = expected[: len(actual)], actual[: len(expected)]
        with np.errstate(all="ignore"):
            error = np.linalg.norm(expected - actual) / (
                np.linalg.norm(expected) + _NEGLIGIBLE_NORM
            )
        errors[key] = float(np.nan_to_num(error, nan=np.inf))
        # Weights that were dequantised, as from GGUF, have few distinct values.
        if errors[key] > _CAST_TOLERANCE and tolerance == _CAST_TOLERANCE:
            fewer, more = sorted([_count_distinct(expected), _count_distinct(actual)])
            if 1 < fewer < 0.75 * more:
                tolerance = _QUANTISED_TOLERANCE
    typical, worst = median_low(errors.values()), max(errors, key=errors.__getitem__)
    is_same = typical <= tolerance and errors[worst] <= max(tolerance, _OUTLIER_FACTOR * typical)
    return None if is_same else worst


def _count_distinct(sample: np.ndarray) -> int:
    return len(torch.tensor(sample).bfloat16().unique())
