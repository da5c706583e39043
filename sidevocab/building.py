"""From a corpus to a checked pack."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.corpus import Corpus, sample_documents
from sidevocab.errors import SideVocabError, UnsupportedModelError
from sidevocab.host.anatomy import Host
from sidevocab.mining.ranking import with_usage
from sidevocab.pack.contents import Pack, spell_listed
from sidevocab.pack.fingerprint import Base
from sidevocab.pack.manifest import Manifest, Training
from sidevocab.terms import Term
from sidevocab.tokenization.lexicon import has_unknown
from sidevocab.tokenization.speller import Speller
from sidevocab.training.brief import Brief
from sidevocab.training.budget import Judge
from sidevocab.training.causal import recipe as causal
from sidevocab.training.frozen import FrozenModel
from sidevocab.training.masked import recipe as masked
from sidevocab.training.plan import check_settings, complete_settings
from sidevocab.training.resume import StateFile, deferred_interrupt
from sidevocab.training.team import Team
from sidevocab.training.trainer import Trainer
from sidevocab.wrapper import wrap

_OWN_LOOP = "Make a pack with Pack.from_terms, load it with is_trainable=True, and train the model."


def build(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: Iterable[str],
    *,
    terms: Iterable[str | Term] | None = None,
    ordinary: Iterable[str] | None = None,
    state_file: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> Pack:
    """Mine terms from `documents`, train their side weights, and keep what fits the budget.

    >>> sidevocab.build(model, tokenizer, documents, max_cost=5)
    <Pack of 1,800 terms for HuggingFaceTB/SmolLM2-135M, trained>

    `options` are the fields of `Settings`, such as `size`, `max_cost` and `seed`. Listed `terms`
    are never dropped, and others are mined beside them only if `size` leaves room. `ordinary` is
    text from outside the domain, which a causal base otherwise writes. Ctrl-C during training
    returns the best pack so far, and the same call with the same `state_file` goes on from there.
    """
    host, team = _language_model(model, tokenizer), Team()
    settings = complete_settings(check_settings(options), host)
    speller, base, show = Speller(host.tokenizer), Base.of(host), progress and team.is_main
    listed = [] if terms is None else _teachable(spell_listed(terms, speller), host)
    corpus = Corpus.split(documents, settings.seed)
    ordinary = None if ordinary is None else sample_documents(ordinary, settings.seed)
    job = [repr((base, settings, listed)), *corpus.train, *corpus.held_out, *(ordinary or [])]
    state = StateFile(Path(state_file) if state_file else None, job, team)
    saved = state.load()

    dtype = getattr(torch, str(settings.precision))
    frozen = FrozenModel(host, dtype, checkpointing=settings.gradient_checkpointing)
    recipe = causal if host.is_causal else masked
    brief = Brief(frozen, speller, corpus, ordinary, listed, settings, team, show)
    student, course = recipe.prepare(brief)
    trainer = Trainer(Judge(student, course, settings, team), len(listed), state, show=show)
    with deferred_interrupt() as interrupt, torch.enable_grad():
        completed = trainer.train(recipe.STAGES, saved, interrupt)
        verdict, listed_measure = trainer.fit_budget(completed=completed)

    training = Training(
        settings=settings,
        completed=completed,
        held_out=verdict.held_out,
        ordinary=verdict.ordinary_if_fair,
        ordinary_text=verdict.ordinary_text,
        listed_terms=listed_measure,
    )
    manifest = Manifest(base=base, anchored=host.writes_in_order, training=training)
    kept = with_usage(student.terms[: student.kept], student.stream)
    return Pack.from_state(manifest, kept, student.state())


def _language_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Host:
    wrap(model, tokenizer).unwrap()  # A model that can't run a pack is refused before the work.
    host, name = Host(model, tokenizer), type(model).__name__
    if host.model.config.is_encoder_decoder and not host.is_causal:
        raise UnsupportedModelError(f"build has no recipe for an encoder-decoder. {_OWN_LOOP}")
    if not (host.is_causal or host.is_masked):
        raise UnsupportedModelError(
            f"build needs a causal or a masked language model, and {name} is neither. Load the "
            "base with AutoModelForCausalLM or AutoModelForMaskedLM; its pack fits other heads too."
        )
    if host.is_masked and tokenizer.mask_token_id is None:
        raise UnsupportedModelError("The tokenizer has no mask token. Set its mask_token.")
    return host


def _teachable(terms: list[Term], host: Host) -> list[Term]:
    for term in terms:
        if term.control:
            raise SideVocabError(
                f"The base can't teach the control term {term.text!r}. {_OWN_LOOP}"
            )
        if host.is_causal and any(map(has_unknown, term.forms)):
            raise SideVocabError(
                f"The base can't teach {term.text!r}: it doesn't know its characters. {_OWN_LOOP}"
            )
    return terms
