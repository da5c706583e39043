"""`build`, which chooses what a pack is to do: teach meanings, draft, or merge terms."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.building.drafter import train_drafter
from sidevocab.building.job import Job, deferred_interrupt
from sidevocab.building.meaning.recipe import teach_meanings, with_abbreviations
from sidevocab.building.merged.pipeline import MergingOptions, build_merged_terms
from sidevocab.building.mining.text import WindowedText
from sidevocab.building.transcripts import sample_transcripts
from sidevocab.config import BuildConfig, BuildOptions
from sidevocab.distributed import Distributed
from sidevocab.errors import BudgetError, ConfigError, SideVocabError, TermError
from sidevocab.files import user_path
from sidevocab.loading import unwrapped
from sidevocab.model.view import ModelView
from sidevocab.pack import Pack, history
from sidevocab.pack.account import AccountEntry, Outcome, check_any_added, warn_of_surprises
from sidevocab.pack.glossary import has_meaning, spell_meanings
from sidevocab.pack.initializers import Initializer, parse
from sidevocab.pack.manifest import Version
from sidevocab.readers.corpus import Corpus, sample_documents
from sidevocab.readers.documents import Documents
from sidevocab.readers.term_lists import Terms, clean_terms
from sidevocab.terms import Term
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.wrapper import wrap

logger = logging.getLogger(__name__)

_MERGE_OPTION = "--merge-terms (merge_terms=True)"
_NO_MEANINGS = (
    "No listed term has a definition or a full form to teach. Add a column of definitions. Or pass "
    f"{_MERGE_OPTION} to make each term one token, which a causal model recalls less well."
)
_MAX_NEW_PARTS = 3
_MERGING_FIELDS = set("size max_cost max_ordinary_cost keep_terms fidelity rounds table".split())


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
    """Train a pack from a glossary, a corpus, or both.

    >>> sidevocab.build(model, tokenizer, terms=sidevocab.read_terms("glossary.csv"))
    <Pack of 16 terms for HuggingFaceTB/SmolLM2-360M-Instruct, trained>

    The pack teaches the meaning of each term that has a definition or a full form. A causal model
    learns a drafter from a corpus, and with no `terms` also the abbreviations that it spells out.
    Other terms become single tokens: always on an encoder, and on a causal model only with
    `merge_terms` or `read_only`. Those two options merge every term, and teach no meaning.

    Under `torchrun` or `accelerate launch`, the processes share the work and get the same pack.

    Args:
        model: A causal or masked language model, an encoder-decoder for text, a model with a
            task's head or none, or a `SentenceTransformer`. It is left as it is.
        tokenizer: Its tokenizer.
        documents: Text from the domain. For merged terms, a tenth is held out to measure the
            loss. Without it they train on synthetic text, and only their input embeddings do.
        terms: A glossary or a list. The pack's `account` names any term that is left out, such as
            a merged one that breaks the budget. Others are mined only if a `size` leaves room.
        extend: A pack to add to. The new terms follow its own, which stay as they are. If it was
            built with `merge_terms` or `read_only`, so is this build.
        ordinary: Out-of-domain text, on which `max_ordinary_cost` is measured. By default a causal
            or masked base generates it. Other models never predict a term, and need none.
        initializer: Merged terms' initial embeddings: a name, names with weights, or a function.
        decomposition: A file of the components of Chinese characters, for the initializer.
        config: The budget, the size and the other options.
        state_file: Where the training state of merged terms is saved. The same call with the same
            file goes on from it. The file is removed once the finished pack is saved or pushed.
        progress: Whether to show progress on standard error.
        **options: Any fields of `BuildConfig`. They override those of `config`.

    Returns:
        The trained pack. After a Ctrl-C during training it is the best one so far, and its
        `interrupted` is True. Before training starts, Ctrl-C just stops the build.

    Raises:
        ConfigError: If an option is unknown or out of range, or a causal model is given `terms`
            that have no meaning without `merge_terms`.
        CorpusError: If the text can't be read, or there is too little of it.
        TermError: If `terms` can't be used, or none needs a new token.
        UnsupportedModelError: If the model is of a kind that can't be built for.
        WrongBaseError: If `extend` is for another model.
        BudgetError: If there is nothing to mine, or no term fits the budget.
        SideVocabError: If there are neither documents nor terms, the base can't teach a term, or
            `state_file` can't be written or is another build's.
    """
    job = _start_job(model, tokenizer, config, options, extend, terms is not None, progress)
    decomposition = decomposition and user_path(decomposition)
    merging = MergingOptions(ordinary, parse(initializer, decomposition), decomposition, state_file)
    listed = None if terms is None else clean_terms(terms)

    if listed and not job.config.merge_terms and any(map(has_meaning, listed)):
        return _build_from_glossary(job, listed, documents, merging)
    if job.can_merge:
        return build_merged_terms(job, documents, listed, merging)
    if listed is not None:
        raise ConfigError(_NO_MEANINGS)
    return _build_from_corpus(job, documents, merging)


def _build_from_corpus(job: Job, documents: Documents | None, merging: MergingOptions) -> Pack:
    """Train a causal model's drafter, and add the abbreviations that the corpus spells out."""
    if documents is None:
        raise ConfigError("The drafter learns from a corpus. Give one, or give a glossary.")
    if job.has_drafter:
        raise ConfigError(
            "The pack to extend has a drafter already. To add terms to it, give a glossary, or "
            f"pass {_MERGE_OPTION}."
        )
    corpus = sample_documents(documents, job.config.seed)
    _warn_of_unused(job.config, merging)
    pack = _build_drafter(job, corpus)
    if job.config.exact or history.was_interrupted(pack, job.extend):
        return pack
    return with_abbreviations(job, pack, corpus)


def _build_from_glossary(
    job: Job, terms: Sequence[Term], documents: Documents | None, merging: MergingOptions
) -> Pack:
    """Teach the terms' meanings, after an encoder's merged terms or a causal model's drafter."""
    defined = [term for term in terms if has_meaning(term)]
    others = [term for term in terms if not has_meaning(term)]
    meanings, account = spell_meanings(defined, job.view, job.extend.terms if job.extend else ())
    if not (job.can_merge and others):
        check_any_added(meanings, account)
    corpus = [] if documents is None else sample_documents(documents, job.config.seed)

    pack, reason = job.extend, f"pass {_MERGE_OPTION} to make it one token"
    merged: tuple[AccountEntry, ...] = ()
    if job.can_merge and (others or job.config.size):
        try:
            pack = build_merged_terms(job, corpus or None, others or None, merging)
            merged, others = pack.account, []
        except (BudgetError, TermError) as error:
            if not meanings:
                raise
            reason = str(error)  # The meanings are still worth having.
    else:
        _warn_of_unused(job.config, merging)
    if job.view.is_causal and corpus and not job.has_drafter:
        pack = _build_drafter(job, corpus)

    left_out = tuple(AccountEntry(term.text, Outcome.NO_MEANING, reason) for term in others)
    warn_of_surprises(account + left_out)
    if meanings:
        pack = teach_meanings(job, pack, meanings, corpus)
    assert pack
    return replace(pack, account=account + merged + left_out)


def _build_drafter(job: Job, documents: Sequence[str]) -> Pack:
    documents = Corpus.whole(documents, job.config.seed).train
    encoder = BaseEncoder(job.view.tokenizer)
    corpus = WindowedText.of(documents, encoder, job.frozen.max_window_tokens)
    texts = sample_transcripts(job, documents, job.transcript_tokens(len(corpus.stream.symbols)))
    with deferred_interrupt() as interrupt:
        drafter = train_drafter(job, texts, corpus, interrupt)
    return job.pack(Version(change="drafter"), (), drafter)


def _start_job(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    config: BuildConfig | None,
    options: BuildOptions,
    extend: Pack | None,
    has_terms: bool,
    progress: bool,
) -> Job:
    """Check the model, the options and the pack to extend, before any work is done."""
    model = unwrapped(model, tokenizer)
    wrap(model, tokenizer).unwrap()  # It refuses a model that can't run a pack.
    view, distributed = ModelView(model, tokenizer), Distributed()
    view.check_is_a_text_model()
    if not isinstance(config, BuildConfig | None):
        raise ConfigError("config must be a sidevocab.BuildConfig. Or give options as keywords.")
    if not isinstance(extend, Pack | None):
        raise SideVocabError("extend must be a pack. Open it with Pack.from_pretrained.")
    if extend:
        extend.manifest.base.check(view)
        history.check_can_follow(extend, view.is_autoregressive, _MAX_NEW_PARTS)

    config = (config or BuildConfig()).replace(**options)
    if not view.is_causal:
        if config.read_only or config.exact:
            raise ConfigError("exact and read_only are for causal models. Leave them out.")
    elif config.exact:
        if config.merge_terms or config.read_only or config.size or has_terms:
            raise ConfigError(
                "An exact pack has no terms. Leave out terms, size, merge_terms and read_only."
            )
    elif config.merge_terms or config.read_only or (extend and extend.merge_terms):
        read_only = config.read_only or bool(extend and extend.read_only)
        config = config.replace(merge_terms=True, read_only=read_only)
    return Job(view, config, extend, distributed, progress and distributed.is_main)


def _warn_of_unused(config: BuildConfig, merging: MergingOptions) -> None:
    """Name the options for merged terms that a build without any was given."""
    names = "ordinary", "initializer", "decomposition"
    given = [name for name in names if getattr(merging, name) is not None]
    if unused := [*config.model_dump(include=_MERGING_FIELDS, exclude_defaults=True), *given]:
        logger.warning(
            "This build merges no terms, so these have no effect: %s. To merge terms into single "
            "tokens, pass %s.",
            ", ".join(unused),
            _MERGE_OPTION,
        )
