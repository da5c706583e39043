"""Teach a frozen Hugging Face model a domain's vocabulary.

>>> pack = sidevocab.build(model, tokenizer, documents)
>>> vocab = sidevocab.wrap(model, tokenizer)
>>> vocab.load(pack)
>>> model.generate(**vocab.tokenizer(text, return_tensors="pt"))
"""

import importlib
import sys

import lazy_loader

from sidevocab import errors as errors

__version__ = "0.3.0"

# Public names are imported on first use: torch takes seconds, and inference needs no training code.
_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    value = _import_name(name)
    _register_with_auto_classes()
    return value


def _register_with_auto_classes() -> None:
    # The auto classes import torch, so this waits until something else needs transformers.
    if "transformers" in sys.modules:
        importlib.import_module("sidevocab.integrations.auto")


_register_with_auto_classes()
