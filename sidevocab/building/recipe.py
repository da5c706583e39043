"""The precision, amount of text and rounds that a build uses unless they are given."""

import math

import torch

from sidevocab.building.teacher import training_device
from sidevocab.config import BuildConfig, Precision
from sidevocab.model.view import ModelView, has_fast_bfloat16

# Tokens times parameters: under a quarter of an hour on two cores. A clock would spoil the seed.
_CPU_WORK = {"bfloat16": 1.35e13, "float32": 0.55e13}
_READ_ONLY_WORK = 1.5  # With no head to train, there is time for more text.
_CPU_TOKENS = 20_000, 250_000
_MOST_COPIED_PARAMETERS = 5e8
_ACCELERATOR_ROUNDS = 12
_STORED_STATE_BYTES = 4e9
_ENCODER_WORK_PER_TERM = 6e10
_ENCODER_TOKENS_PER_TERM = 900, 2500
_FEWEST_TERMS = 16


def precision_of(config: BuildConfig, view: ModelView) -> Precision:
    """Return what the frozen base is to compute in."""
    device, model = training_device(view), view.model
    # In another dtype the teacher is a second copy, which a large model has no room for.
    is_copied = device.type == "cpu" and model.dtype != torch.bfloat16
    fits = not is_copied or model.num_parameters() <= _MOST_COPIED_PARAMETERS
    return config.precision or ("bfloat16" if has_fast_bfloat16(device) and fits else "float32")


def affordable_tokens(config: BuildConfig, view: ModelView) -> float:
    """Return on how many tokens a CPU trains in under a quarter of an hour."""
    parameters = view.model.num_parameters(exclude_embeddings=not view.is_causal)
    return float(_CPU_WORK[precision_of(config, view)] / parameters)


def resolve_config(config: BuildConfig, view: ModelView, listed_count: int = 0) -> BuildConfig:
    """Return `config` with a `precision`, `tokens` and `rounds` that suit the job and device."""
    device = training_device(view)
    precision = precision_of(config, view)
    # Each token has three hidden states in memory: two of the teacher's, and one for the head.
    value_bytes = 2 if precision == "bfloat16" else 4
    storable = _STORED_STATE_BYTES / (3 * value_bytes * view.embedding.embedding_dim)
    tokens, rounds = storable, 1 if config.tokens else _ACCELERATOR_ROUNDS
    parameters = view.model.num_parameters(exclude_embeddings=not view.is_causal)
    if device.type == "cpu":
        fewest, most = _CPU_TOKENS
        share = _READ_ONLY_WORK if config.read_only else 1
        affordable = share * affordable_tokens(config, view)
        tokens, rounds = min(storable, most, max(fewest, affordable)), 1
    if listed_count and not (view.is_causal or config.size):
        fewest, most = _ENCODER_TOKENS_PER_TERM
        per_term = min(most, max(fewest, _ENCODER_WORK_PER_TERM / parameters))
        tokens = min(tokens, per_term * max(listed_count, _FEWEST_TERMS))
    tokens, rounds = config.tokens or int(round(tokens, -3)), config.rounds or rounds
    if not view.is_causal:
        return config.replace(precision=precision, tokens=tokens, rounds=1)
    parts = math.ceil(config.tokens / storable) if config.tokens else 1
    return config.replace(precision=precision, tokens=tokens // parts, rounds=rounds * parts)
