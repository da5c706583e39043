"""From a corpus to a checked pack: data, teacher, mine, train, budget, pack."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Unpack

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.borrowing import temporary_pack, unwrapped
from sidevocab.config import BuildConfig, BuildOptions
from sidevocab.data.corpus import Corpus, Documents, sample_documents
from sidevocab.data.term_lists import Terms
from sidevocab.distributed import Distributed
from sidevocab.errors import BudgetError, ConfigError, SideVocabError
from sidevocab.evaluation.recall import measure_recall
from sidevocab.files import user_path
from sidevocab.host.view import ModelView
from sidevocab.initializers.mixture import Initializer, Mixture, parse
from sidevocab.initializers.sources import Sources
from sidevocab.mining.usage import in_few_sources, with_corpus, with_usage
from sidevocab.pack import Pack, history
from sidevocab.pack.account import (
    AccountEntry,
    Outcome,
    spell_listed,
    warn_of_surprises,
    with_outcome,
)
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.manifest import Manifest, Rate, Training, Version
from sidevocab.pack.part import Part
from sidevocab.pack.untrained import initial_weights
from sidevocab.progress import announce
from sidevocab.teacher.frozen import FrozenModel
from sidevocab.terms import has_unknown
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.training.budget import Validator
from sidevocab.training.causal.recipe import CausalRecipe
from sidevocab.training.data import GivenTerms
from sidevocab.training.drafter import TrainedDrafter
from sidevocab.training.encoder.recipe import EncoderRecipe
from sidevocab.training.recipe import Recipe, resolve_config
from sidevocab.training.resume import StateFile, deferred_interrupt
from sidevocab.training.student import SideModel
from sidevocab.training.trainer import Trainer
from sidevocab.wrapper import wrap

logger = logging.getLogger(__name__)

_MERGE_OPTION = "--merge-terms (merge_terms=True)"
_MERGING_FIELDS = {
    "size",
    "max_cost",
    "max_ordinary_cost",
    "keep_terms",
    "fidelity",
    "rounds",
    "table",
}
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


def build(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: Documents | None = None,
    *,
    terms: Terms | None = None,
    extend: Pack | None = None,
    ordinary: Documents | None = None,
    initializer: Initializer = "auto",
    decomposition: str | os.PathLike[str] | None = None,
    config: BuildConfig | None = None,
    state_file: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Unpack[BuildOptions],
) -> Pack:
    """Train a pack on `documents`: a drafter, merged terms that fit the budget, or both.

    >>> sidevocab.build(model, tokenizer, documents, merge_terms=True, max_cost=5)
    <Pack of 1,800 terms for HuggingFaceTB/SmolLM2-135M, trained>

    A causal pack with a corpus gets a drafter, and terms only with `merge_terms` or `read_only`.
    Under `torchrun` or `accelerate launch`, the processes share the work and get the same pack.

    Args:
        model: A causal or masked language model, an encoder-decoder for text, a model with a
            task's head or none, or a `SentenceTransformer`. It is left as it is.
        tokenizer: Its tokenizer.
        documents: Text from the domain, of which a tenth is held out to measure the cost of
            terms. Without it, text is written for `terms`, and the pack learns only to read them.
        terms: Terms to train. Those that break the budget are left out, and the pack's `account`
            names them. Others are mined beside them only if a `size` leaves room.
        extend: A pack to add to. The new terms follow its own, which stay as they are. If it was
            built with `merge_terms` or `read_only`, so is this build.
        ordinary: Text from outside the domain, on which `max_ordinary_cost` is measured. By
            default a causal or masked base writes it. Others never write a term, and need none.
        initializer: Where the input rows start: a name, names with weights, or a function.
        decomposition: A file of the components of Chinese characters, for the initializer.
        config: The budget, the size and the other options.
        state_file: Where the training state is saved. The same call with the same file goes on
            from it. The file is removed once the finished pack is saved or pushed.
        progress: Whether to show progress on standard error.
        **options: Any fields of `BuildConfig`. They override those of `config`.

    Returns:
        The trained pack. After a Ctrl-C during training it is the best one so far, and its
        `interrupted` is True.

    Raises:
        ConfigError: If an option is unknown or out of range, or a causal model is given `terms`
            without `merge_terms`.
        CorpusError: If the text can't be read, or there is too little of it.
        TermError: If `terms` can't be used, or none needs a new token.
        UnsupportedModelError: If the model is of a kind that can't be built for.
        WrongBaseError: If `extend` is for another model.
        BudgetError: If there is nothing to mine, or no term fits the budget.
        SideVocabError: If there are neither documents nor terms, the base can't teach a term, or
            `state_file` can't be written or is another build's.
    """
    view, distributed = _language_model(unwrapped(model, tokenizer), tokenizer), Distributed()
    decomposition = decomposition and user_path(decomposition)
    mixture, base_encoder = parse(initializer, decomposition), BaseEncoder(view.tokenizer)
    config = _with_options(config, options)
    if not isinstance(extend, Pack | None):
        raise SideVocabError("extend must be a pack. Open it with Pack.from_pretrained.")
    if view.is_causal:
        config = _causal_config(config, documents, terms, extend)
    elif config.read_only or config.exact:
        raise ConfigError("exact and read_only are for causal models. Leave them out for this one.")
    if config.exact:
        _warn_of_unused(
            config,
            ordinary=ordinary is not None,
            initializer=initializer != "auto",
            decomposition=bool(decomposition),
        )
    read_corpus = Corpus.whole if config.exact else Corpus.split
    corpus = None if documents is None else read_corpus(documents, config.seed)
    given, account = _given_terms(terms, extend, corpus, view, base_encoder)
    config = resolve_config(config, view, len(given.listed))
    base_encoder = base_encoder.cutting_at(given.fixed)
    if documents is None and (not given.listed or config.size):
        raise SideVocabError("There is no corpus to mine. Give one, or list terms and no size.")
    ordinary = None if ordinary is None else sample_documents(ordinary, config.seed)

    base, show = BaseFingerprint.of(view), progress and distributed.is_main
    job = _job(base, config, given, corpus, ordinary, mixture, decomposition)
    state = StateFile(state_file, job, distributed)
    checkpoint = state.load()
    dtype = getattr(torch, str(config.precision))
    frozen = FrozenModel(view, dtype, checkpointing=config.gradient_checkpointing)
    recipe_class: type[Recipe] = CausalRecipe if view.is_causal else EncoderRecipe
    recipe = recipe_class(frozen, base_encoder, config, distributed, show)

    if config.exact:
        assert corpus and isinstance(recipe, CausalRecipe)
        alone = recipe.train_drafter_alone(corpus.train)
        return _pack(extend, base, view, Version(change="drafter"), (), alone)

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
        return _pack(extend, base, view, version, (part,), drafter)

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


def _language_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> ModelView:
    """Return a view of the model, or refuse one that no recipe can build for."""
    wrap(model, tokenizer).unwrap()  # A model that can't run a pack is refused before the work.
    view = ModelView(model, tokenizer)
    view.check_is_a_text_model()
    return view


def _with_options(config: BuildConfig | None, options: BuildOptions) -> BuildConfig:
    if not isinstance(config, BuildConfig | None):
        raise ConfigError("config must be a sidevocab.BuildConfig. Or give options as keywords.")
    return (config or BuildConfig()).replace(**options)


def _causal_config(
    config: BuildConfig, documents: Documents | None, terms: Terms | None, extend: Pack | None
) -> BuildConfig:
    """Return `config` with either `merge_terms` or `exact` set, or refuse what fits neither."""
    if config.exact:
        if config.merge_terms or config.read_only or config.size or terms is not None:
            raise ConfigError(
                "An exact pack has no terms. Leave out terms, size, merge_terms and read_only."
            )
    elif config.merge_terms or config.read_only or (extend and extend.merge_terms):
        read_only = config.read_only or bool(extend and extend.read_only)
        return config.replace(merge_terms=True, read_only=read_only)
    if terms is not None:
        raise ConfigError(
            "A causal model merges terms into single tokens only on request, since it then gives "
            f"them back less well. To merge the listed terms, pass {_MERGE_OPTION}."
        )
    if documents is None:
        raise ConfigError("The drafter learns from a corpus. Give one.")
    if extend and extend.drafter:
        raise ConfigError(
            f"The pack to extend has a drafter already. To add terms to it, pass {_MERGE_OPTION}."
        )
    return config.replace(exact=True)


def _warn_of_unused(config: BuildConfig, **is_given: bool) -> None:
    """Name the options for merged terms that a build without any was given."""
    changed = config.model_dump(include=_MERGING_FIELDS, exclude_defaults=True)
    if unused := [*changed, *(name for name in is_given if is_given[name])]:
        logger.warning(
            "This build only trains a drafter, so these have no effect: %s. To merge terms into "
            "single tokens, pass %s.",
            ", ".join(unused),
            _MERGE_OPTION,
        )


def _given_terms(
    terms: Terms | None,
    extend: Pack | None,
    corpus: Corpus | None,
    view: ModelView,
    base_encoder: BaseEncoder,
) -> tuple[GivenTerms, tuple[AccountEntry, ...]]:
    """Check `terms` and `extend`, and return them with what became of each listed term."""
    if extend is not None:
        extend.manifest.base.check(view)
        history.check_can_follow(extend.contents, view.writes_in_order, 1)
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


def _job(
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


def _pack(
    extend: Pack | None,
    base: BaseFingerprint,
    view: ModelView,
    version: Version,
    parts: tuple[Part, ...],
    drafter: TrainedDrafter | None,
) -> Pack:
    """Return what a build has made as one version, after those of any pack that it extends."""
    weights, record = drafter or (None, None)
    versions = (version.model_copy(update={"drafting": record}),)
    manifest = Manifest(base=base, anchored=view.writes_in_order, versions=versions)
    new = history.Contents(manifest, parts, weights)
    return Pack(*(history.merged(extend.contents, new) if extend else new))
