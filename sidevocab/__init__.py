"""Teach a frozen Hugging Face model a domain's vocabulary.

>>> pack = sidevocab.build(model, tokenizer, documents)
>>> vocab = sidevocab.wrap(model, tokenizer)
>>> vocab.load(pack)
>>> model.generate(**vocab.tokenizer(text, return_tensors="pt"))
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sidevocab.data.corpus_files import read_documents
from sidevocab.data.term_lists import read_terms
from sidevocab.errors import SideVocabError
from sidevocab.terms import Term

if TYPE_CHECKING:
    from sidevocab.building import build
    from sidevocab.evaluation.evaluate import evaluate
    from sidevocab.evaluation.report import Report
    from sidevocab.exporting.export import export
    from sidevocab.loading import from_pretrained
    from sidevocab.mending import mend
    from sidevocab.mining.survey import mine
    from sidevocab.pack import Pack
    from sidevocab.tokenization.tokenizer import PackTokenizer
    from sidevocab.wrapper import SideVocab, wrap

__version__ = "0.2.0"

__all__ = [
    "Pack",
    "PackTokenizer",
    "Report",
    "SideVocab",
    "SideVocabError",
    "Term",
    "build",
    "evaluate",
    "export",
    "from_pretrained",
    "mend",
    "mine",
    "read_documents",
    "read_terms",
    "wrap",
]

# Imported on first use: torch takes seconds, and running a pack needs no training code.
_MODULES = {
    "Pack": "pack",
    "Report": "evaluation.report",
    "SideVocab": "wrapper",
    "PackTokenizer": "tokenization.tokenizer",
    "build": "building",
    "evaluate": "evaluation.evaluate",
    "export": "exporting.export",
    "from_pretrained": "loading",
    "mend": "mending",
    "mine": "mining.survey",
    "wrap": "wrapper",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sidevocab' has no attribute {name!r}")
    return getattr(import_module(f"sidevocab.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
