"""Building merged terms, in six steps: text, teacher, mining, training, budget and pack."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from sidevocab.building.job import Job, TrainedDrafter, deferred_interrupt
from sidevocab.building.merged.budget import BudgetFit
from sidevocab.building.merged.causal import CausalRecipe
from sidevocab.building.merged.encoder import EncoderRecipe
from sidevocab.building.merged.stage import Recipe
from sidevocab.building.merged.student import SideModel
from sidevocab.building.merged.text import GivenTerms, TrainingText
from sidevocab.building.merged.trainer import StateFile, Trainer
from sidevocab.building.mining.text import with_corpus, with_usage
from sidevocab.errors import BudgetError, SideVocabError
from sidevocab.evaluation.fidelity import measure_recall
from sidevocab.loading import temporary_pack
from sidevocab.pack import Pack, history
from sidevocab.pack.account import (
    AccountEntry,
    Outcome,
    spell_listed,
    warn_of_surprises,
    with_outcome,
)
from sidevocab.pack.history import was_interrupted
from sidevocab.pack.initializers import Mixture, Sources
from sidevocab.pack.manifest import Training
from sidevocab.pack.untrained import initial_weights
from sidevocab.progress import announce
from sidevocab.readers.corpus import Corpus, sample_documents
from sidevocab.readers.documents import Documents
from sidevocab.terms import Term, has_unknown
from sidevocab.tokenization.base_encoder import BaseEncoder

# Up to here, an encoder's terms learn faster, and weigh less, with full embeddings of their own.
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


class MergingOptions(NamedTuple):
    """The arguments of `sidevocab.build` that only merged terms use."""

    ordinary: Documents | None
    initializer: Mixture | None
    decomposition: str | os.PathLike[str] | None
    state_file: str | os.PathLike[str] | None


def build_merged_terms(
    job: Job, documents: Documents | None, terms: Sequence[Term] | None, options: MergingOptions
) -> Pack:
    """Train terms as single tokens, and keep those that fit the budget. See `sidevocab.build`."""
    base_encoder = BaseEncoder(job.view.tokenizer)
    corpus = None if documents is None else Corpus.split(documents, job.config.seed)
    given, account = _given_terms(job, terms, corpus, base_encoder)
    config = job.merging_config(len(given.listed))
    job, base_encoder = replace(job, config=config), base_encoder.cutting_at(given.fixed)
    if corpus is None and (not given.listed or config.size):
        raise SideVocabError("There is no corpus to mine. Give one, or list terms and no size.")
    ordinary = None if options.ordinary is None else sample_documents(options.ordinary, config.seed)
    identity = _identity(job, given, corpus, ordinary, options)
    state = StateFile(options.state_file, identity, job.distributed)
    checkpoint = state.load()

    # 1. Text: cut it into windows, and generate what is missing.
    text = TrainingText(job, base_encoder, given, corpus, ordinary)
    if corpus and given.listed:
        account = with_corpus(account, given.listed, corpus.train + corpus.held_out, base_encoder)
    account = with_outcome(
        account, {term.text for term in text.terms_without_text}, Outcome.NO_TEXT
    )
    warn_of_surprises(account)

    # 2. Teacher: run the base over the text, as far as that can be done before mining.
    recipe: Recipe = CausalRecipe(text) if job.view.is_causal else EncoderRecipe(text)

    # 3. Mining: fill the room that the listed terms leave.
    announce("Choosing terms", show=job.show)
    room = (config.size or (0 if given.listed else recipe.default_size)) - len(given.listed)
    mined = recipe.mine(room) if room > 0 else []
    if not (given.listed or mined):
        raise BudgetError(_NOTHING_TO_MINE)

    # 4. Training: initialise the side weights, and run the recipe's stages.
    side, initializers = _initialize(text, [*given.fixed, *mined], corpus, options)
    student, stages = recipe.plan(side)
    with deferred_interrupt() as interrupt, torch.enable_grad():
        trainer = Trainer(student, stages, state, interrupt)
        completed = trainer.train(checkpoint)

        # 5. Budget: keep as many terms as fit, measured with the weights as they will be saved.
        announce("Checking on held-out text", show=job.show)
        side.quantize()
        fit = recipe.fit_budget(trainer.student)
        if fit.failure:
            if completed:
                state.delete()
            raise BudgetError(fit.failure if completed else _STOPPED_TOO_SOON)
        training = _record(fit, completed, trainer.curves())
        drafter = recipe.train_drafter(interrupt) if completed and not job.has_drafter else None

    # 6. Pack: put the kept terms, their weights and their figures after any that were there.
    harmful = {side.terms[i].text for i in fit.result.student.dropped if i < side.fixed_count}
    account = with_outcome(account, harmful, Outcome.HARMFUL)
    warn_of_surprises(entry for entry in account if entry.outcome is Outcome.HARMFUL)
    pack = _pack(fit, training, initializers, drafter)
    state_files = () if was_interrupted(pack, job.extend) else state.stamps()
    return replace(pack, account=account, state_files=state_files)


def _given_terms(
    job: Job, terms: Sequence[Term] | None, corpus: Corpus | None, base_encoder: BaseEncoder
) -> tuple[GivenTerms, tuple[AccountEntry, ...]]:
    """Return the terms that a build starts with, and what became of each listed term."""
    extend = job.extend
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
        if is_dropped or (not job.view.is_masked and any(map(has_unknown, term.forms))):
            raise SideVocabError(
                f"The base can't teach {term.text!r}: it doesn't know its characters. {_OWN_LOOP}"
            )
    return GivenTerms(listed, extend), account


def _identity(
    job: Job,
    given: GivenTerms,
    corpus: Corpus | None,
    ordinary: Sequence[str] | None,
    options: MergingOptions,
) -> Iterator[str]:
    """Yield all that must be the same for a build to be resumed."""
    mixture = options.initializer or {}
    shares = {getattr(name, "__qualname__", name): share for name, share in mixture.items()}
    yield repr((job.base, job.config, given.listed, shares, options.decomposition))
    yield given.extended.digest if given.extended else ""
    if corpus:
        yield from corpus.train + corpus.held_out
    yield from ordinary or ()


def _initialize(
    text: TrainingText, terms: Sequence[Term], corpus: Corpus | None, options: MergingOptions
) -> tuple[SideModel, str]:
    """Return the untrained side weights of `terms`, and the names of their initialisers."""
    config, view = text.job.config, text.job.frozen.view
    weights, initializers = initial_weights(
        with_usage(terms, text.stream) if corpus else terms,
        options.initializer,
        Sources(view, text.base_encoder, corpus.train if corpus else (), options.decomposition),
        config.table,
        config.seed,
        len(text.given.inherited),
        copying=view.is_causal,
        compact=not view.is_causal and config.table == "full" and len(terms) <= _FEW_TERMS,
    )
    return SideModel(text, terms, weights), initializers


def _record(fit: BudgetFit, completed: bool, curves: dict[str, list[float]]) -> Training:
    text = fit.result.student.side.text
    has_listed_alone = text.given.listed and not text.given.inherited and text.has_corpus
    return Training(
        settings=text.job.config,
        completed=completed,
        curves=curves,
        had_corpus=text.has_corpus,
        held_out=fit.result.held_out_with_cloze(),
        ordinary=fit.result.figures("ordinary"),
        ordinary_text=text.ordinary_source,
        listed_terms=fit.fixed_only if has_listed_alone else None,
        long=fit.result.figures("long"),
        fidelity=fit.fidelity,
        read_only_terms=fit.read_only_terms,
    )


def _pack(
    fit: BudgetFit, training: Training, initializers: str, drafter: TrainedDrafter | None
) -> Pack:
    """Return the pack. A causal one is also loaded as a user would, to measure its recall."""
    side, part = fit.result.student.side, fit.result.student.to_part()
    job, frozen = side.job, side.frozen
    if len(part.terms) < (tried := len(side.terms) - side.inherited_count):
        initializers += f", of {tried:,} candidates"

    def pack_with(training: Training) -> Pack:
        version = history.addition(
            [], part.terms, initializer=initializers, table=job.config.table, training=training
        )
        return job.pack(version, (part,), drafter)

    pack = pack_with(training)
    if was_interrupted(pack, job.extend) or not job.view.is_causal:
        return pack
    announce("Measuring recall", show=job.show)
    options = {"allow_other_weights": True, "drafting": False}  # The copy may be rounded.
    with (
        deferred_interrupt(),
        temporary_pack(frozen.model, frozen.view.tokenizer, pack, **options) as vocab,
    ):
        recall = job.distributed.gather(measure_recall(vocab, part.terms))[0]
    return pack_with(training.model_copy(update={"recall": recall}))
