"""From a corpus to a checked pack."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.config import BuildConfig
from sidevocab.data.corpus import Corpus, sample_documents
from sidevocab.distributed import Distributed
from sidevocab.errors import SideVocabError, UnsupportedModelError
from sidevocab.host.view import ModelView
from sidevocab.initializers.mixture import Initializer, parse
from sidevocab.mining.usage import with_corpus, with_usage
from sidevocab.pack import Pack, history
from sidevocab.pack.account import (
    AccountEntry,
    Outcome,
    spell_listed,
    warn_of_surprises,
    with_outcome,
)
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.manifest import Manifest, Training
from sidevocab.teacher.frozen import FrozenModel
from sidevocab.terms import Term, has_unknown
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.training.brief import Brief
from sidevocab.training.budget import Judge
from sidevocab.training.causal import recipe as causal
from sidevocab.training.encoder import recipe as masked
from sidevocab.training.plan import resolve_config
from sidevocab.training.resume import StateFile, deferred_interrupt
from sidevocab.training.student import Student
from sidevocab.training.trainer import Trainer
from sidevocab.wrapper import unwrapped, wrap

_OWN_LOOP = "Make a pack with Pack.from_terms, load it with is_trainable=True, and train the model."


def build(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: Iterable[Any] | None = None,
    *,
    terms: Any = None,
    extend: Pack | None = None,
    ordinary: Iterable[Any] | None = None,
    initializer: Initializer = "auto",
    decomposition: str | os.PathLike[str] | None = None,
    state_file: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> Pack:
    """Mine terms from `documents`, train their side weights, and keep what fits the budget.

    >>> sidevocab.build(model, tokenizer, documents, max_cost=5)
    <Pack of 1,800 terms for HuggingFaceTB/SmolLM2-135M, trained>

    `options` are `size`, `max_cost`, `max_ordinary_cost`, `tokens`, `table`, `seed`, `precision`,
    `micro_batch_tokens` and `gradient_checkpointing`. Listed `terms` are never dropped, and others
    are mined beside them only if a `size` leaves room. With `terms` alone, text is written for
    them. The new terms follow those of `extend`, which stay as they are.

    `ordinary` is text from outside the domain, which a causal base otherwise writes. Ctrl-C during
    training returns the best pack so far, and the same call with the same `state_file` goes on.
    """
    view, distributed = _language_model(unwrapped(model, tokenizer), tokenizer), Distributed()
    mixture, base_encoder = parse(initializer, decomposition), BaseEncoder(view.tokenizer)
    settings = resolve_config(BuildConfig(**options), view)
    listed, account = _listed(terms, extend, view, base_encoder)
    if documents is None and (not listed or settings.size):
        raise SideVocabError("There is no corpus to mine. Give one, or list terms and no size.")
    corpus = None if documents is None else Corpus.split(documents, settings.seed)
    ordinary = None if ordinary is None else sample_documents(ordinary, settings.seed)
    if corpus and listed:
        account = with_corpus(account, listed, corpus.train + corpus.held_out, base_encoder)

    dtype = getattr(torch, str(settings.precision))
    brief = Brief(
        frozen=FrozenModel(view, dtype, checkpointing=settings.gradient_checkpointing),
        base_encoder=base_encoder,
        given_corpus=corpus,
        ordinary=ordinary,
        listed=listed,
        extended=extend,
        mixture=mixture,
        decomposition=decomposition,
        settings=settings,
        distributed=distributed,
        show=progress and distributed.is_main,
    )
    base = BaseFingerprint.of(view)
    state = StateFile(
        Path(state_file) if state_file else None, [repr(base), *brief.job], distributed
    )
    new, account = _trained(brief, base, account, state)
    return Pack(*(history.merged(extend.contents, new) if extend else new), account)


def _trained(
    brief: Brief, base: BaseFingerprint, account: tuple[AccountEntry, ...], state: StateFile
) -> tuple[history.Contents, tuple[AccountEntry, ...]]:
    saved, had_corpus = state.load(), brief.given_corpus is not None
    student, course, stages = (causal if brief.frozen.view.is_causal else masked).prepare(brief)
    account = with_outcome(account, brief.passed_over, Outcome.NO_TEXT)
    warn_of_surprises(account)
    judge = Judge(student, course, brief.settings, brief.distributed)
    trainer = Trainer(judge, len(brief.fixed), state, show=brief.show)
    with deferred_interrupt() as interrupt, torch.enable_grad():
        completed = trainer.train(stages, saved, interrupt)
        verdict, listed_measure = trainer.fit_budget(completed=completed)

    training = Training(
        settings=brief.settings,
        completed=completed,
        curves=trainer.curves,
        had_corpus=had_corpus,
        held_out=verdict.held_out,
        ordinary=verdict.ordinary_if_fair,
        ordinary_text=verdict.ordinary_text,
        listed_terms=listed_measure if brief.listed and had_corpus else None,
    )
    return _contents(student, base, training), account


def _contents(student: Student, base: BaseFingerprint, training: Training) -> history.Contents:
    terms, table = student.terms[: student.kept], training.settings.table
    part = student.part(with_usage(terms, student.stream) if training.had_corpus else terms, table)
    notes = {"initializer": student.initializer, "table": table, "training": training}
    versions = (history.addition([], part.terms, **notes),)
    anchored = student.frozen.view.writes_in_order
    return history.Contents(Manifest(base=base, anchored=anchored, versions=versions), (part,))


def _language_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> ModelView:
    wrap(model, tokenizer).unwrap()  # A model that can't run a pack is refused before the work.
    view, name = ModelView(model, tokenizer), type(model).__name__
    if view.model.config.is_encoder_decoder and not view.is_causal:
        raise UnsupportedModelError(f"build has no recipe for an encoder-decoder. {_OWN_LOOP}")
    if not (view.is_causal or view.is_masked):
        raise UnsupportedModelError(
            f"build needs a causal or a masked language model, and {name} is neither. Load the "
            "base with AutoModelForCausalLM or AutoModelForMaskedLM; its pack fits other heads too."
        )
    if view.is_masked and tokenizer.mask_token_id is None:
        raise UnsupportedModelError("The tokenizer has no mask token. Set its mask_token.")
    return view


def _listed(
    terms: Any, extend: Pack | None, view: ModelView, base_encoder: BaseEncoder
) -> tuple[list[Term], tuple[AccountEntry, ...]]:
    if extend is not None:
        if not isinstance(extend, Pack):
            raise SideVocabError("extend must be a pack. Open it with Pack.from_pretrained.")
        extend.manifest.base.check(view)
        history.check_can_follow(extend.contents, view.writes_in_order, 1)
    if terms is None:
        return [], ()
    listed, account = spell_listed(terms, base_encoder, extend.terms if extend else ())
    for term in listed:
        if term.control:
            raise SideVocabError(
                f"The base can't teach the control term {term.text!r}. {_OWN_LOOP}"
            )
        if view.is_causal and any(map(has_unknown, term.forms)):
            raise SideVocabError(
                f"The base can't teach {term.text!r}: it doesn't know its characters. {_OWN_LOOP}"
            )
    return listed, account
