"""Building merged terms: data, teacher, mine, train, budget, pack."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from transformers import GenerationConfig

from sidevocab.borrowing import temporary_pack
from sidevocab.building.budget import Validator
from sidevocab.building.causal.recipe import CausalRecipe
from sidevocab.building.data import GivenTerms
from sidevocab.building.encoder.recipe import EncoderRecipe
from sidevocab.building.job import Job
from sidevocab.building.mining.text import in_few_sources, with_corpus, with_usage
from sidevocab.building.recipe import Recipe, resolve_config
from sidevocab.building.resume import StateFile, deferred_interrupt
from sidevocab.building.student import SideModel
from sidevocab.building.trainer import Trainer
from sidevocab.config import BuildConfig
from sidevocab.errors import BudgetError, SideVocabError
from sidevocab.evaluation.frozen import FrozenModel
from sidevocab.evaluation.recall import measure_recall
from sidevocab.model.view import ModelView
from sidevocab.pack import Pack, history
from sidevocab.pack.account import (
    AccountEntry,
    Outcome,
    spell_listed,
    warn_of_surprises,
    with_outcome,
)
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.initializers import Sources
from sidevocab.pack.manifest import Rate, Training
from sidevocab.pack.mixture import Mixture, initial_weights
from sidevocab.pack.weights import Part
from sidevocab.progress import announce
from sidevocab.readers.corpus import Corpus, sample_documents
from sidevocab.readers.documents import Documents
from sidevocab.readers.term_lists import Terms
from sidevocab.terms import has_unknown
from sidevocab.tokenization.base_encoder import BaseEncoder

# Up to here, whole rows of their own learn faster than an adapter, and weigh less.
_FEW_TERMS = 256
_OWN_LOOP = "Make a pack with Pack.from_terms, load it with is_trainable=True, and train the model."
_NOTHING_TO_MINE = (
    "No new word or phrase recurs in enough documents to be worth a token. "
    "Give more text from the domain, or list the terms yourself."
)
_STOPPED_TOO_SOON = (
    "Training stopped before any term fitted the budget, so there is no pack yet. To go on from "
    "what was learned, repeat the build with --resume (in Python, with the same state_file)."
)


def build_merged_terms(
    job: Job,
    documents: Documents | None,
    terms: Terms | None,
    ordinary: Documents | None,
    mixture: Mixture | None,
    decomposition: str | os.PathLike[str] | None,
    state_file: str | os.PathLike[str] | None,
) -> Pack:
    """Train terms as single tokens, and keep those that fit the budget. See `sidevocab.build`."""
    view, extend, distributed, show = job.view, job.extend, job.distributed, job.show
    base_encoder = BaseEncoder(view.tokenizer)
    corpus = None if documents is None else Corpus.split(documents, job.config.seed)
    given, account = _given_terms(terms, extend, corpus, view, base_encoder)
    config = resolve_config(job.config, view, len(given.listed))
    base_encoder = base_encoder.cutting_at(given.fixed)
    if documents is None and (not given.listed or config.size):
        raise SideVocabError("There is no corpus to mine. Give one, or list terms and no size.")
    ordinary = None if ordinary is None else sample_documents(ordinary, config.seed)

    identity = _identity(job.base, config, given, corpus, ordinary, mixture, decomposition)
    state = StateFile(state_file, identity, distributed)
    checkpoint = state.load()
    frozen = job.frozen
    recipe_class: type[Recipe] = CausalRecipe if view.is_causal else EncoderRecipe
    recipe = recipe_class(frozen, base_encoder, config, distributed, show)

    # 1. Data: cut the text into windows, and have the base write what is missing.
    text = recipe.prepare_text(corpus, ordinary, given.listed)
    if corpus and given.listed:
        account = with_corpus(account, given.listed, corpus.train + corpus.held_out, base_encoder)
    without_text = {term.text for term in text.terms_without_text}
    account = with_outcome(account, without_text, Outcome.NO_TEXT)
    warn_of_surprises(account)

    # 2. Teacher: run the base over it.
    teacher_pass = recipe.run_teacher(text, given.listed)

    # 3. Mine: fill the room that the listed terms leave.
    announce("Choosing terms", show=show)
    room = (config.size or (0 if given.listed else recipe.default_size)) - len(given.listed)
    mined = recipe.mine(text, teacher_pass, given, room) if room > 0 else []
    if not (given.listed or mined):
        raise BudgetError(_NOTHING_TO_MINE)
    candidates = [*given.fixed, *mined]

    # 4. Train: start the side weights, and run the recipe's stages.
    sources = Sources(frozen.view, base_encoder, corpus.train if corpus else (), decomposition)
    counted = with_usage(candidates, text.stream) if corpus else candidates
    weights, initializers_used = initial_weights(
        counted,
        mixture,
        sources,
        config.table,
        config.seed,
        len(given.inherited),
        copying=view.is_causal,
        compact=not view.is_causal and config.table == "full" and len(candidates) <= _FEW_TERMS,
    )
    uncounted = in_few_sources(given.listed, text.train, text.stream) if corpus else set()
    side = SideModel(frozen, candidates, weights, given, uncounted)
    plan = recipe.plan_training(text, teacher_pass, side)
    validator = Validator(plan.data, config, distributed)
    with deferred_interrupt() as interrupt, torch.enable_grad():
        trained = Trainer(plan, validator, state, interrupt, show=show).train(checkpoint)

        # 5. Budget: keep as many terms as fit, measured with the weights as they will be saved.
        announce("Checking on held-out text", show=show)
        side.quantize()
        fit = recipe.fit_budget(trained.student, validator, teacher_pass)
        needs_drafter = trained.completed and not fit.failure and not (extend and extend.drafter)
        drafter = recipe.train_drafter(text, teacher_pass, interrupt) if needs_drafter else None
    if fit.failure:
        if trained.completed:
            state.delete()
        raise BudgetError(fit.failure if trained.completed else _STOPPED_TOO_SOON)

    # 6. Pack: put the kept terms, their weights and their figures after any that were there.
    harmful = {side.terms[index].text for index in fit.student.dropped if index < side.fixed_count}
    account = with_outcome(account, harmful, Outcome.HARMFUL)
    warn_of_surprises(entry for entry in account if entry.outcome is Outcome.HARMFUL)
    has_listed_alone = given.listed and not given.inherited and text.has_corpus
    training = Training(
        settings=config,
        completed=trained.completed,
        curves=trained.curves,
        had_corpus=text.has_corpus,
        held_out=fit.result.held_out,
        ordinary=fit.result.ordinary,
        ordinary_text=plan.data.ordinary_source,
        listed_terms=fit.fixed_only if has_listed_alone else None,
        long=fit.result.long,
        fidelity=fit.fidelity,
        read_only_terms=fit.read_only_terms,
    )
    part = fit.student.to_part(config.table, record_usage=text.has_corpus)
    if len(part.terms) < (tried := len(candidates) - len(given.inherited)):
        initializers_used += f", of {tried:,} candidates"

    def packed(training: Training) -> Pack:
        version = history.addition(
            [], part.terms, initializer=initializers_used, table=config.table, training=training
        )
        return job.pack(version, (part,), drafter)

    pack = packed(training)
    if view.is_causal and not pack.interrupted:
        announce("Asking for the terms back", show=show)
        with deferred_interrupt():
            recall = distributed.gather(_recall(frozen, pack, part))[0]
        pack = packed(training.model_copy(update={"recall": recall}))
    return replace(pack, account=account, state_files=() if pack.interrupted else state.stamps())


def _recall(frozen: FrozenModel, pack: Pack, part: Part) -> Rate:
    """Measure the new `part`'s terms in free generation, with the pack loaded as a user would."""
    frozen.model.generation_config = GenerationConfig()  # Writing synthetic text set a length.
    options = {"allow_other_weights": True, "drafting": False}  # The copy may be rounded.
    with temporary_pack(frozen.model, frozen.view.tokenizer, pack, **options) as vocab:
        return measure_recall(vocab, part.terms)


def _given_terms(
    terms: Terms | None,
    extend: Pack | None,
    corpus: Corpus | None,
    view: ModelView,
    base_encoder: BaseEncoder,
) -> tuple[GivenTerms, tuple[AccountEntry, ...]]:
    """Return the terms that a build starts with, and what became of each listed term."""
    if terms is None:
        return GivenTerms([], extend), ()
    documents = corpus.train if corpus else ()
    listed, account = spell_listed(terms, base_encoder, extend.terms if extend else (), documents)
    for term in listed:
        if term.control:
            raise SideVocabError(
                f"The base can't teach the control term {term.text!r}. {_OWN_LOOP}"
            )
        is_dropped = not base_encoder.base_ids(term, term.forms[0])
        if is_dropped or (not view.is_masked and any(map(has_unknown, term.forms))):
            raise SideVocabError(
                f"The base can't teach {term.text!r}: it doesn't know its characters. {_OWN_LOOP}"
            )
    return GivenTerms(listed, extend), account


def _identity(
    base: BaseFingerprint,
    config: BuildConfig,
    given: GivenTerms,
    corpus: Corpus | None,
    ordinary: Sequence[str] | None,
    mixture: Mixture | None,
    decomposition: str | os.PathLike[str] | None,
) -> Iterator[str]:
    """Yield all that must be the same for a build to be resumed."""
    shares = {getattr(name, "__qualname__", name): share for name, share in (mixture or {}).items()}
    yield repr((base, config, given.listed, shares, decomposition))
    yield given.extended.digest if given.extended else ""
    if corpus:
        yield from corpus.train + corpus.held_out
    yield from ordinary or ()
