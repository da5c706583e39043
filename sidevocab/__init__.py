"""Teach a frozen Hugging Face model a domain's vocabulary.

>>> pack = sidevocab.build(model, tokenizer, documents)
>>> vocab = sidevocab.wrap(model, tokenizer)
>>> vocab.load(pack)
>>> model.generate(**vocab.tokenizer(text, return_tensors="pt"))
"""

import sys
from pathlib import Path

import lazy_loader

from sidevocab import errors as errors

__version__ = "0.3.0"

# Public names are imported on first use, since inference needs no training code.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Registering with the auto classes imports torch, which the command's --help must not wait for.
_script = sys.argv[0] if sys.argv else ""
_program = sys.orig_argv[-len(sys.argv)] if _script == "-m" else Path(_script).stem
if _program != "sidevocab":
    from sidevocab.integrations import auto as auto
