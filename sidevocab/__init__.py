"""Teach a frozen Hugging Face model a domain's vocabulary.

>>> pack = sidevocab.build(model, tokenizer, documents)
>>> vocab = sidevocab.wrap(model, tokenizer)
>>> vocab.load(pack)
>>> model.generate(**vocab.tokenizer(text, return_tensors="pt"))
"""

import lazy_loader

from sidevocab import errors as errors
from sidevocab.auto import register_on_import

__version__ = "0.3.0"

register_on_import()

# Imported on first use: torch takes seconds, and running a pack needs no training code.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
