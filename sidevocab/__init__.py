"""Teach a frozen Hugging Face model a domain's vocabulary.

>>> pack = sidevocab.build(model, tokenizer, documents)
>>> vocab = sidevocab.wrap(model, tokenizer)
>>> vocab.load(pack)
>>> model.generate(**vocab.tokenizer(text, return_tensors="pt"))
"""

from importlib import import_module
from typing import TYPE_CHECKING

from sidevocab.auto import register_on_import
from sidevocab.errors import SideVocabError as SideVocabError

__version__ = "0.3.0"

register_on_import()

# Imported on first use: torch takes seconds, and running a pack needs no training code.
_EXPORTS = {
    "building": ["build"],
    "config": ["BuildConfig"],
    "data.corpus_files": ["read_documents"],
    "data.term_lists": ["read_terms"],
    "evaluation.evaluate": ["evaluate"],
    "evaluation.report": ["Report", "Figure", "Check", "TermReport"],
    "exporting.comparison": ["Comparison"],
    "exporting.export": ["export"],
    "initializers.sources": ["Sources"],
    "loading": ["from_pretrained"],
    "mending": ["mend"],
    "mining.survey": ["mine", "Survey", "Finding"],
    "pack": ["Pack"],
    "pack.account": ["AccountEntry", "Outcome"],
    "pack.fingerprint": ["BaseFingerprint"],
    "pack.manifest": [
        "Manifest",
        "Version",
        "Training",
        "CausalMeasure",
        "MaskedMeasure",
        "Neighbours",
        "ReadoutMeasure",
        "Drafting",
        "Meanings",
        "Fidelity",
        "Rate",
    ],
    "runtime.nearest": ["Neighbour"],
    "terms": ["Term"],
    "tokenization.tokenizer": ["PackTokenizer"],
    "wrapper": ["wrap", "SideVocab"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

if TYPE_CHECKING:  # The same names for type checkers, to which `as` marks an export.
    from sidevocab.building import build as build
    from sidevocab.config import BuildConfig as BuildConfig
    from sidevocab.data.corpus_files import read_documents as read_documents
    from sidevocab.data.term_lists import read_terms as read_terms
    from sidevocab.evaluation.evaluate import evaluate as evaluate
    from sidevocab.evaluation.report import Check as Check
    from sidevocab.evaluation.report import Figure as Figure
    from sidevocab.evaluation.report import Report as Report
    from sidevocab.evaluation.report import TermReport as TermReport
    from sidevocab.exporting.comparison import Comparison as Comparison
    from sidevocab.exporting.export import export as export
    from sidevocab.initializers.sources import Sources as Sources
    from sidevocab.loading import from_pretrained as from_pretrained
    from sidevocab.mending import mend as mend
    from sidevocab.mining.survey import Finding as Finding
    from sidevocab.mining.survey import Survey as Survey
    from sidevocab.mining.survey import mine as mine
    from sidevocab.pack import Pack as Pack
    from sidevocab.pack.account import AccountEntry as AccountEntry
    from sidevocab.pack.account import Outcome as Outcome
    from sidevocab.pack.fingerprint import BaseFingerprint as BaseFingerprint
    from sidevocab.pack.manifest import CausalMeasure as CausalMeasure
    from sidevocab.pack.manifest import Drafting as Drafting
    from sidevocab.pack.manifest import Fidelity as Fidelity
    from sidevocab.pack.manifest import Manifest as Manifest
    from sidevocab.pack.manifest import MaskedMeasure as MaskedMeasure
    from sidevocab.pack.manifest import Meanings as Meanings
    from sidevocab.pack.manifest import Neighbours as Neighbours
    from sidevocab.pack.manifest import Rate as Rate
    from sidevocab.pack.manifest import ReadoutMeasure as ReadoutMeasure
    from sidevocab.pack.manifest import Training as Training
    from sidevocab.pack.manifest import Version as Version
    from sidevocab.runtime.nearest import Neighbour as Neighbour
    from sidevocab.terms import Term as Term
    from sidevocab.tokenization.tokenizer import PackTokenizer as PackTokenizer
    from sidevocab.wrapper import SideVocab as SideVocab
    from sidevocab.wrapper import wrap as wrap
else:
    __all__ = sorted(["SideVocabError", *_MODULE_OF])

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'sidevocab' has no attribute {name!r}")
        return getattr(import_module(f"sidevocab.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
