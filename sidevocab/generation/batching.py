"""Continuous batching: sequences join and leave between passes, each with its own packs.

The server and `model.generate_batch` run on this. transformers' own continuous batching gives
logits processors no history, which the copy mechanism needs, and has no speculative decoding.
"""

import inspect
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from sidevocab.generation.drafts import DraftSources, Tree
from sidevocab.generation.healing import (
    ForcedToken,
    TokenHealing,
    UnfinishedTerm,
    last_logits,
    without_term,
)
from sidevocab.generation.planner import Costs, Planner
from sidevocab.generation.prompts import TokenStreamer
from sidevocab.generation.runner import Predictions, Runner, keeping_logits, using_packs
from sidevocab.generation.speculative import Row, obstacle_in_model, step
from sidevocab.generation.verifier import FULL, SLIDING, PagedVerifier, layer_types, takes_any_mask
from sidevocab.model.router import while_decoding
from sidevocab.model.view import ModelView
from sidevocab.pack.registry import PackRegistry
from sidevocab.pack.selection import Selection

JobT = TypeVar("JobT", bound="Job", contravariant=True)

# Prefill is chunked, so that a long prompt doesn't hold up the other rows.
_CPU_PROMPT_TOKENS, _ACCELERATOR_PROMPT_TOKENS = 512, 4096
_SCORED_TOKENS = 1024


class Job:
    """Work that is queued for a model.

    Attributes:
        is_stopped: Any thread may set it. The job then ends before the next pass.
        error: Why it failed, if it did.
        has_finished: Whether `finish` has been called.
        rank: How many jobs of its request were running when it began. Lower ones go first.
    """

    def __init__(self) -> None:
        self.is_stopped = self.has_finished = False
        self.rank = 0
        self.error: Exception | None = None

    def finish(self) -> None:
        """Called once, when the job has ended in any way."""
        self.has_finished = True

    def fail(self, error: Exception) -> None:
        """Stop the job, and record why."""
        self.error, self.is_stopped = error, True

    @contextmanager
    def keeping_errors(self) -> Iterator[None]:
        """Have an error in a block fail this job, and no other."""
        try:
            yield
        except Exception as error:
            self.fail(error)


class GenerationJob(Job):
    """A prompt to continue.

    Args:
        prompt: Its ids, of which there is at least one.
        selection: The packs to use. They must stay loaded until the job ends.
        config: Complete settings for greedy search or sampling, with `max_new_tokens`. It is the
            job's own, and is changed.
        processors: Logits processors besides those that `config` asks for.
        seed: For sampling.

    Attributes:
        tokens: The new ids so far.
        healing: Set it to have the prompt healed. `healed` is then the term that was chosen.
        score_prompt: If it is set, it is given the logits (positions, vocabulary) of each chunk of
            the prompt, in order.
    """

    def __init__(
        self,
        prompt: list[int],
        selection: Selection,
        config: GenerationConfig,
        processors: LogitsProcessorList | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.prompt, self.selection, self.config = prompt, selection, config
        self.processors, self.seed = processors or LogitsProcessorList(), seed
        self.tokens: list[int] = []
        self.healing: TokenHealing | None = None
        self.healed: UnfinishedTerm | None = None
        self.score_prompt: Callable[[Tensor], object] | None = None

    def append(self, token: int) -> None:
        """Take the next id."""
        self.tokens.append(token)

    def streamer(self) -> TokenStreamer:
        """Return a streamer that calls `append` until the job is stopped."""
        return TokenStreamer(lambda token: None if self.is_stopped else self.append(token))

    def heal(self, logits: Tensor | None = None) -> list[int]:
        """Return the ids to generate from. `logits` are as `TokenHealing.choose` takes them."""
        self.healed = self.healing.choose(self.seed, logits) if self.healing else None
        if self.healed:
            self.processors.append(ForcedToken(*self.healed))
        return without_term(self.prompt, self.healed)


class Worker(Protocol[JobT]):
    """Runs jobs a step at a time, on one thread. A job's errors go to the job."""

    def __len__(self) -> int:
        """Return how many jobs it has."""

    def add(self, job: JobT) -> None:
        """Take a job. Its `finish` is called in a later `step`."""

    def step(self) -> None:
        """Do some of the work."""


def worker_for(registry: PackRegistry, max_length: int) -> Worker[GenerationJob]:
    """Return the best way to run sequences of up to `max_length` tokens on a model."""
    is_batched = can_batch(registry.view, max_length)
    return ContinuousBatch(registry) if is_batched else OneAtATime(registry)


def can_batch(view: ModelView, max_length: int) -> bool:
    """Return whether rows of different lengths can share the model's passes."""
    model = view.model
    if not (view.is_causal and view.generator is model):
        return False
    if not (takes_any_mask(model) and layer_types(model) <= {FULL, SLIDING}):
        return False
    layers = DynamicCache(config=model.config).layers
    while layers and type(layers[-1]) is DummyLayer:  # These share earlier layers' keys and values.
        layers.pop()
    return (
        "position_ids" in inspect.signature(model.forward).parameters
        and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
        and not obstacle_in_model(model, max_length)
    )


class _JobRow(Row):
    """A row whose errors fail its job alone."""

    job: GenerationJob

    def follow(self, tree: Tree, logits: Tensor, hidden: Tensor) -> None:
        with self.job.keeping_errors():
            super().follow(tree, logits, hidden)


class ContinuousBatch:
    """Runs jobs together, on a model that `can_batch`."""

    def __init__(self, registry: PackRegistry) -> None:
        self._registry, self._view = registry, registry.view
        self._runner = Runner(registry)
        self._verifier = PagedVerifier(self._runner)
        self._prefilling: deque[tuple[GenerationJob, DynamicCache]] = deque()
        self._rows: list[_JobRow] = []
        self._sources = DraftSources()
        self._costs = Costs.of(self._view.model)
        self._planners: dict[int, Planner] = {}

    def __len__(self) -> int:
        return len(self._prefilling) + len(self._rows)

    def add(self, job: GenerationJob) -> None:
        """Take a job. It joins the batch once its prompt is prefilled."""
        insort(self._prefilling, (job, DynamicCache()), key=lambda entry: entry[0].rank)

    @torch.inference_mode()
    def step(self) -> None:
        """Prefill a chunk of the waiting prompts, and run one pass of the batch."""
        self._prefill()
        self._drop_finished()
        if self._rows:
            self._decode()
        self._drop_finished()
        if not self._rows:
            self._planners.clear()  # A job that runs alone doesn't depend on those before it.

    def _prefill(self) -> None:
        is_cpu = self._view.device.type == "cpu"
        budget = _CPU_PROMPT_TOKENS if is_cpu else _ACCELERATOR_PROMPT_TOKENS
        while self._prefilling and budget > 0:
            (job, cache), has_joined = self._prefilling[0], False
            if not job.is_stopped:
                start, needed = cache.get_seq_length(), job.healing.steps if job.healing else 1
                # The last chunk must hold all positions whose logits are needed.
                is_last = start + budget > len(job.prompt) - needed
                chunk = job.prompt[start : None if is_last else start + budget]
                budget -= len(chunk)
                with job.keeping_errors(), using_packs(self._registry, [job.selection]):
                    logits, hidden = self._read(job, chunk, cache, needed)
                    if not is_last:
                        return
                    self._join(job, cache, logits[0, -needed:], hidden[0, -needed:])
                    has_joined = True
            self._prefilling.popleft()
            if not has_joined:
                job.finish()

    def _read(
        self, job: GenerationJob, ids: list[int], cache: DynamicCache, needed: int
    ) -> Predictions:
        last_only = {} if job.score_prompt else keeping_logits(self._view, needed)
        inputs = torch.tensor([ids], device=self._view.device)
        # As in `generate`. Left to itself, RoBERTa would start from another position.
        positions = cache.get_seq_length() + torch.arange(len(ids), device=inputs.device)[None]
        predictions = self._runner.predict(cache, inputs, position_ids=positions, **last_only)
        if job.score_prompt:
            job.score_prompt(predictions.logits[0])
        return predictions

    def _join(
        self, job: GenerationJob, cache: DynamicCache, logits: Tensor, hidden: Tensor
    ) -> None:
        """Add a job's row, given the logits and hidden states at its prompt's last positions."""
        model, config, device = self._view.model, job.config, self._view.device
        prompt = job.heal(logits)
        cut = len(job.prompt) - len(prompt)
        cache.crop(-cut)
        logits, hidden = logits[-1 - cut, : job.selection.id_stop], hidden[-1 - cut]

        ids = torch.tensor([prompt], device=device)
        config.max_length = len(prompt) + config.max_new_tokens
        model._prepare_special_tokens(config, True, device)
        processors = model._get_logits_processor(
            generation_config=config,
            input_ids_seq_length=len(prompt),
            encoder_input_ids=ids,
            logits_processor=job.processors,
            device=device,
        )
        tokenizer = self._registry.tokenizer
        criteria = model._get_stopping_criteria(config, StoppingCriteriaList(), tokenizer)
        row = _JobRow(ids, processors, criteria, config, job.streamer())
        row.job, source = job, self._sources.of(job.selection, self._runner)
        row.start(self._view, job.selection, source, prompt, logits, hidden, job.seed)
        self._verifier.add(cache)
        self._rows.append(row)

    def _decode(self) -> None:
        jobs = [row.job for row in self._rows]
        size = 1 << (len(jobs) - 1).bit_length()  # Batches of similar sizes share a planner.
        planner = self._planners.setdefault(size, Planner(self._costs, size))
        try:
            with using_packs(self._registry, [job.selection for job in jobs]):
                while_decoding(lambda: step(self._rows, self._verifier, planner))
        except Exception as error:
            self._verifier.clear()
            self._rows = []
            for job in jobs:
                job.fail(error)
                job.finish()

    def _drop_finished(self) -> None:
        for index, row in reversed(list(enumerate(self._rows))):
            if row.is_finished or row.job.is_stopped:
                self._verifier.remove(index)
                self._rows.pop(index).job.finish()


class OneAtATime:
    """Runs each job through `generate`, for a model whose rows can't differ in length."""

    def __init__(self, registry: PackRegistry) -> None:
        self._registry = registry
        self._jobs: deque[GenerationJob] = deque()

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: GenerationJob) -> None:
        """Take a job."""
        self._jobs.append(job)

    def step(self) -> None:
        """Run the oldest job to its end."""
        job = self._jobs[0]
        if not job.is_stopped:
            with (
                job.keeping_errors(),
                using_packs(self._registry, [job.selection]),
                torch.random.fork_rng(enabled=job.seed is not None),
            ):
                self._generate(job)
        self._jobs.popleft().finish()

    def _generate(self, job: GenerationJob) -> None:
        view = self._registry.view
        if job.seed is not None:
            torch.manual_seed(job.seed)
        if job.score_prompt:
            # Not every cache can be continued, and the logits of a whole prompt may take gigabytes.
            for start in range(0, len(job.prompt), _SCORED_TOKENS):
                so_far = job.prompt[: start + _SCORED_TOKENS]
                job.score_prompt(last_logits(view, so_far, len(so_far) - start))

        ids = torch.tensor([job.heal()], device=view.device)

        def is_stopped(*args: object, **kwargs: object) -> Tensor:
            return ids.new_full((1,), job.is_stopped, dtype=torch.bool)

        view.generator.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            generation_config=job.config,
            logits_processor=job.processors,
            stopping_criteria=StoppingCriteriaList([is_stopped]),
            streamer=job.streamer(),
        )
