"""Teach a frozen Hugging Face model a domain's vocabulary.

>>> pack = sidevocab.build(model, tokenizer, documents)
>>> vocab = sidevocab.wrap(model, tokenizer)
>>> vocab.load(pack)
>>> model.generate(**vocab.tokenizer(text, return_tensors="pt"))
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sidevocab.errors import SideVocabError
from sidevocab.inputs.corpus_files import read_documents
from sidevocab.inputs.term_lists import read_terms
from sidevocab.terms import Term

if TYPE_CHECKING:
    from sidevocab.building import build
    from sidevocab.evaluation.examination import evaluate
    from sidevocab.evaluation.report import Report
    from sidevocab.exporting.folder import export
    from sidevocab.mending import mend
    from sidevocab.mining.survey import mine
    from sidevocab.opening import from_pretrained
    from sidevocab.pack import Pack
    from sidevocab.tokenization.tokenizer import PackTokenizer
    from sidevocab.wrapper import SideVocab, wrap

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
    "evaluate": "evaluation.examination",
    "export": "exporting.folder",
    "from_pretrained": "opening",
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
