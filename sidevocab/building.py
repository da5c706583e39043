"""From a corpus to a checked pack."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.corpus import Corpus, sample_documents
from sidevocab.errors import BudgetError, SideVocabError, UnsupportedModelError
from sidevocab.host.anatomy import Host
from sidevocab.mining.prices import Prices
from sidevocab.mining.ranking import rank_terms, with_usage
from sidevocab.mining.selection import select_terms
from sidevocab.pack.contents import Pack, spell_listed
from sidevocab.pack.fingerprint import Base
from sidevocab.pack.manifest import Manifest, Settings, Training
from sidevocab.progress import announce
from sidevocab.terms import Term
from sidevocab.tokenization.lexicon import has_unknown
from sidevocab.tokenization.speller import Speller
from sidevocab.training.budget import Judge
from sidevocab.training.course import prepare_course
from sidevocab.training.frozen import FrozenModel
from sidevocab.training.plan import check_settings, complete_settings
from sidevocab.training.resume import StateFile, deferred_interrupt
from sidevocab.training.student import Student
from sidevocab.training.team import Team
from sidevocab.training.trainer import Trainer
from sidevocab.wrapper import wrap

_DEFAULT_SIZE = 4000
_FEWEST_ORDINARY_USES = 20
_ROOM_FOR_LUCK = 1.8  # In points. Prices are estimates, and terms can be dropped but not added.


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
    text from outside the domain, which the base otherwise writes. Ctrl-C during training returns
    the best pack so far, and the same call with the same `state_file` goes on from there.
    """
    host, team = _causal_host(model, tokenizer), Team()
    settings = complete_settings(check_settings(options), host)
    speller, base, show = Speller(host.tokenizer), Base.of(host), progress and team.is_main
    listed = [] if terms is None else _trainable(spell_listed(terms, speller))
    corpus = Corpus.split(documents, settings.seed)
    ordinary = None if ordinary is None else sample_documents(ordinary, settings.seed)
    job = [repr((base, settings, listed)), *corpus.train, *corpus.held_out, *(ordinary or [])]
    state = StateFile(Path(state_file) if state_file else None, job, team)
    saved = state.load()

    dtype = getattr(torch, str(settings.precision))
    frozen = FrozenModel(host, dtype, checkpointing=settings.gradient_checkpointing)
    course = prepare_course(frozen, speller, corpus, ordinary, listed, settings, team, show=show)
    announce("Choosing terms", show=show)
    ranked = _choose_terms(listed, course.prices, speller, settings)

    student = Student(frozen, ranked, course.prices, course.sample_states, settings.seed)
    trainer = Trainer(Judge(student, course, settings, team), len(listed), state, show=show)
    with deferred_interrupt() as interrupt, torch.enable_grad():
        completed = trainer.train(saved, interrupt)
        verdict, listed_measure = trainer.fit_budget(completed=completed)

    training = Training(
        settings=settings,
        completed=completed,
        held_out=verdict.held_out,
        ordinary=verdict.ordinary if verdict.ordinary.term_uses >= _FEWEST_ORDINARY_USES else None,
        ordinary_text="written by the base" if course.ordinary_is_written else "given",
        listed_terms=listed_measure,
    )
    kept = with_usage(ranked[: student.kept], course.prices.text.stream)
    return Pack.from_state(
        Manifest(base=base, anchored=True, training=training), kept, student.state()
    )


def _causal_host(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Host:
    wrap(model, tokenizer).unwrap()  # A model that can't run a pack is refused before the work.
    host = Host(model, tokenizer)
    if not host.is_causal:
        raise UnsupportedModelError(
            f"build trains packs for causal language models, and {type(model).__name__} isn't one. "
            "Load a decoder with AutoModelForCausalLM. For an encoder, Pack.from_terms makes an "
            "untrained pack."
        )
    return host


def _trainable(terms: list[Term]) -> list[Term]:
    for term in terms:
        if term.control or any(map(has_unknown, term.forms)):
            raise SideVocabError(
                f"The base can't teach {term.text!r}, a control term or one with characters that "
                "it doesn't know. Put it in a pack of its own with Pack.from_terms."
            )
    return terms


def _choose_terms(
    listed: Sequence[Term], prices: Prices, speller: Speller, settings: Settings
) -> list[Term]:
    """The listed terms, then mined ones in order of merit: more than are likely to fit."""
    room = (settings.size or (0 if listed else _DEFAULT_SIZE)) - len(listed)
    if room <= 0:
        return list(listed)
    cost = 1.1 * settings.max_cost + _ROOM_FOR_LUCK
    found = select_terms(prices, speller, room, cost, settings.max_ordinary_cost)
    mined = speller.with_forms([*listed, *found.terms])[len(listed) :]
    if ranked := [*listed, *rank_terms(listed, mined, prices, found.ordinary_weight)]:
        return ranked
    raise BudgetError(
        "No word or phrase recurs in enough documents to be worth a token. "
        "Give more text from the domain, or list the terms yourself."
    )
