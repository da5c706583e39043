"""The settings that are chosen for the user: precision, and how much text to train on."""

from sidevocab.config import BuildConfig
from sidevocab.host.view import ModelView
from sidevocab.teacher.frozen import has_fast_bfloat16, training_device

# Tokens times parameters: about ten minutes of two cores. A clock would spoil the seed.
_CPU_WORK = {"bfloat16": 1.5e13, "float32": 0.7e13}
_CPU_TOKENS = 20_000, 250_000
_STORED_STATE_BYTES = 4e9


def resolve_config(settings: BuildConfig, view: ModelView) -> BuildConfig:
    device = training_device(view)
    precision = settings.precision or ("bfloat16" if has_fast_bfloat16(device) else "float32")
    # Each token has three hidden states in memory: two of the teacher's, and one for the head.
    value_bytes = 2 if precision == "bfloat16" else 4
    tokens = _STORED_STATE_BYTES / (3 * value_bytes * view.embedding.embedding_dim)
    if device.type == "cpu":
        fewest, most = _CPU_TOKENS
        tokens = min(tokens, most, max(fewest, _CPU_WORK[precision] / view.model.num_parameters()))
    chosen = {"precision": precision, "tokens": settings.tokens or int(round(tokens, -3))}
    return settings.model_copy(update=chosen)
