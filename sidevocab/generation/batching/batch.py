"""A batch that sequences join and leave between passes, each with its own packs and settings.

transformers' continuous batching gives logits processors no history, which the pointer needs, and
has no place for drafts. So this runs the rows of `drafting` over a cache of its own.
"""

import inspect
from bisect import insort
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import DynamicCache, StoppingCriteriaList
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from sidevocab.generation.batching.job import GenerationJob, JobStreamer, Worker
from sidevocab.generation.batching.slots import FULL, SLIDING, SlotVerifier, layer_types
from sidevocab.generation.drafting.costs import Costs
from sidevocab.generation.drafting.decoding import Row, step
from sidevocab.generation.drafting.eligibility import obstacle_in_model
from sidevocab.generation.drafting.planner import Planner
from sidevocab.generation.drafting.runner import Predictions, Runner
from sidevocab.generation.drafting.sources import DraftSources, ids_of
from sidevocab.generation.drafting.tree import Tree
from sidevocab.generation.drafting.verifier import takes_any_mask
from sidevocab.model.request import Request, open_requests
from sidevocab.model.router import while_decoding
from sidevocab.model.view import ModelView
from sidevocab.pack.registry import PackRegistry

# Between two passes of the batch, so that a long prompt doesn't hold up the other rows.
_CPU_PROMPT_TOKENS, _ACCELERATOR_PROMPT_TOKENS = 512, 4096
_SCORED_TOKENS = 1024


def worker_for(registry: PackRegistry, max_length: int) -> Worker[GenerationJob]:
    """Return the best way to run sequences of up to `max_length` tokens on a model."""
    is_batched = can_batch(registry.view, max_length)
    return ContinuousBatch(registry) if is_batched else OneAtATime(registry)


def can_batch(view: ModelView, max_length: int) -> bool:
    """Return whether rows of different lengths can share the model's passes."""
    if not view.is_causal or view.generator is not view.model:
        return False
    model = view.model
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


@dataclass
class _Joining:
    """A job whose prompt is being read."""

    job: GenerationJob
    cache: DynamicCache = field(default_factory=DynamicCache)


class _JobRow(Row):
    """A row whose errors are its job's alone."""

    job: GenerationJob

    def follow(self, tree: Tree, logits: Tensor, hidden: Tensor) -> None:
        with self.job.keeping_errors():
            super().follow(tree, logits, hidden)


class ContinuousBatch:
    """Runs jobs together on a model that `can_batch`.

    Args:
        registry: The packs on the model. A job's packs must stay loaded until it ends.
    """

    def __init__(self, registry: PackRegistry) -> None:
        self._registry, self._view = registry, registry.view
        self._model, self._runner = self._view.model, Runner(self._view)
        self._verifier = SlotVerifier(self._runner)
        self._joining: deque[_Joining] = deque()
        self._rows: list[_JobRow] = []
        self._sources = DraftSources()
        self._costs = Costs.of(self._model)
        self._planners: dict[int, Planner] = {}

    def __len__(self) -> int:
        return len(self._joining) + len(self._rows)

    def add(self, job: GenerationJob) -> None:
        """Take a job. It joins the batch once its prompt has been read."""
        insort(self._joining, _Joining(job), key=lambda joining: joining.job.rank)

    @torch.inference_mode()
    def step(self) -> None:
        """Read some of the waiting prompts, and run one pass of the batch."""
        self._read_prompts()
        self._drop_finished()
        if self._rows:
            self._decode()
        self._drop_finished()
        if not self._rows:
            self._planners.clear()  # A job that runs alone doesn't depend on those before it.

    def _decode(self) -> None:
        jobs = [row.job for row in self._rows]
        rows = 1 << (len(jobs) - 1).bit_length()  # Like sizes cost alike.
        planner = self._planners.setdefault(rows, Planner(self._costs, rows))
        try:
            with _following(self._registry, *jobs):
                while_decoding(lambda: step(self._rows, self._verifier, planner))
        except Exception as error:
            self._verifier.clear()
            self._rows = []
            for job in jobs:
                job.fail(error)
                job.finish()

    def _read_prompts(self) -> None:
        is_cpu = self._view.device.type == "cpu"
        budget = _CPU_PROMPT_TOKENS if is_cpu else _ACCELERATOR_PROMPT_TOKENS
        while self._joining and budget:
            job, cache = self._joining[0].job, self._joining[0].cache
            start, has_joined = cache.get_seq_length(), False
            if not job.is_stopped:
                chunk = job.prompt[start : start + budget]
                budget -= len(chunk)
                with job.keeping_errors(), _following(self._registry, job):
                    predictions = self._read(chunk, cache, job)
                    if start + len(chunk) < len(job.prompt):
                        return
                    row = self._start(job, predictions)
                    self._verifier.add(cache)
                    self._rows.append(row)
                    has_joined = True
            self._joining.popleft()
            if not has_joined:
                job.finish()

    def _read(self, ids: list[int], cache: DynamicCache, job: GenerationJob) -> Predictions:
        last_only = {} if job.score_prompt else _keeping_logits(self._view, 1)
        inputs = torch.tensor([ids], device=self._view.device)
        # As in `generate`. Left to itself, RoBERTa would start from another position.
        positions = cache.get_seq_length() + torch.arange(len(ids), device=inputs.device)[None]
        predictions = self._runner.predict(cache, inputs, position_ids=positions, **last_only)
        if job.score_prompt:
            job.score_prompt(predictions.logits[0])
        return predictions

    def _start(self, job: GenerationJob, predictions: Predictions) -> _JobRow:
        """Return the job's row, which has chosen its first token."""
        model, config, device = self._model, job.config, self._view.device
        ids = torch.tensor([job.prompt], device=device)
        config.max_length = len(job.prompt) + config.max_new_tokens
        model._prepare_special_tokens(config, True, device)
        processors = model._get_logits_processor(
            generation_config=config,
            input_ids_seq_length=len(job.prompt),
            encoder_input_ids=ids,
            logits_processor=job.processors,
            device=device,
        )
        criteria = model._get_stopping_criteria(
            config, StoppingCriteriaList(), self._registry.tokenizer
        )
        context_length = self._view.context_length
        row = _JobRow(ids, processors, criteria, config, JobStreamer(job), context_length)
        row.job = job
        logits = predictions.logits[0, -1:, : job.selection.id_stop]
        source = self._sources.of(job.selection, self._runner)
        hidden = predictions.hidden[0, -1:]
        row.start(ids_of(job.selection, self._view), source, job.prompt, logits, hidden, job.seed)
        return row

    def _drop_finished(self) -> None:
        for index, row in reversed(list(enumerate(self._rows))):
            if row.is_finished or row.job.is_stopped:
                self._verifier.remove(index)
                self._rows[index] = self._rows[-1]
                self._rows.pop()
                row.job.finish()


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
            with job.keeping_errors(), _following(self._registry, job), _seeded(job.seed):
                self._generate(job)
        self._jobs.popleft().finish()

    def _generate(self, job: GenerationJob) -> None:
        view = self._registry.view
        ids = torch.tensor([job.prompt], device=view.device)

        if job.score_prompt:
            # Not every cache can be continued, and the logits of a whole prompt may take gigabytes.
            for start in range(0, len(job.prompt), _SCORED_TOKENS):
                inputs = ids[:, : start + _SCORED_TOKENS]
                count = inputs.shape[1] - start
                with torch.no_grad():
                    output = view.generator(input_ids=inputs, **_keeping_logits(view, count))
                job.score_prompt(output.logits[0, -count:])

        def is_stopped(*args: object, **kwargs: object) -> Tensor:
            return ids.new_full((1,), job.is_stopped, dtype=torch.bool)

        view.generator.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            generation_config=job.config,
            logits_processor=job.processors,
            stopping_criteria=StoppingCriteriaList([is_stopped]),
            streamer=JobStreamer(job),
        )


def _keeping_logits(view: ModelView, count: int) -> dict[str, int]:
    return {"logits_to_keep": count} if view.model._supports_logits_to_keep() else {}


@contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    with torch.random.fork_rng(enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield


def _following(registry: PackRegistry, *jobs: GenerationJob) -> AbstractContextManager[None]:
    """Have the model follow the packs of each job, in a row of its own, for a block."""
    return open_requests.open(Request(registry.router, [job.selection for job in jobs]))
