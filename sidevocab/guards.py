"""What a saved folder says to loaders that would otherwise open it without its packs.

No loader has a field for a message. So each guard puts one where the loader expects a version or a
name, and the loader stops and quotes it.
"""

import json
from collections.abc import Mapping
from pathlib import Path

ADVICE = "This folder has sidevocab packs. Load it with sidevocab.from_pretrained(folder)"

MODEL_TYPE = "sidevocab"
TOKENIZER_CLASS = "AutoPackTokenizer"
CONFIGURATION_FILES = [f"config.{ADVICE}, or import sidevocab first.json"]

TOKENIZER_FILES = {
    "tokenizer.json": json.dumps({"version": ADVICE}),
    "tokenizer_config.json": json.dumps(
        {
            "tokenizer_class": TOKENIZER_CLASS,
            "processor_class": "AutoTokenizer",  # Or `AutoProcessor` would swallow the message.
            "fast_tokenizer_files": [f"tokenizer.{ADVICE}.json"],
        }
    ),
}
"""The contents of each file. Finding neither, transformers would make an empty tokenizer."""

ADAPTER_TYPE_SUFFIX = f". {ADVICE}"
"""What is added to an adapter's `peft_type`."""

_FORMAT_1 = (
    '{"model_type": "sidevocab", "transformers_weights": "Use sidevocab.from_pretrained(folder)"}',
    '{"version": "sidevocab: use sidevocab.PackTokenizer.from_pretrained"}',
)


def model_config(architecture: str, labels: Mapping[str, object]) -> str:
    """Return the config.json of a checkpoint.

    `Trainer` resumes only from model.safetensors, from which a model's class would make a model
    with random weights.
    """
    return json.dumps(
        {
            "model_type": MODEL_TYPE,
            "architectures": [architecture],
            **labels,
            "configuration_files": CONFIGURATION_FILES,
            "transformers_weights": ADVICE,
        }
    )


def is_guard(path: Path) -> bool:
    """Return whether the file at `path` is one of these, and so may be replaced."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return ADVICE in text or text in _FORMAT_1
