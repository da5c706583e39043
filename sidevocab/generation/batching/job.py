"""One sequence to generate, and what every way of running such jobs offers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList
from transformers.generation import BaseStreamer

from sidevocab.pack.selection import Selection

JobT = TypeVar("JobT", bound="Job", contravariant=True)


class Job:
    """Work for a model, which waits its turn.

    Attributes:
        is_stopped: Any thread may set it. The job then ends before the next pass.
        error: Why it failed, if it did.
        has_finished: Whether `finish` has been called.
        rank: How many jobs of its request were running when it began. Lower ones are read first.
    """

    def __init__(self) -> None:
        self.is_stopped = self.has_finished = False
        self.rank = 0
        self.error: Exception | None = None

    def finish(self) -> None:
        """Called once, when the job has ended in any way."""
        self.has_finished = True

    @contextmanager
    def keeping_errors(self) -> Iterator[None]:
        """Have an error in a block fail this job, and no other."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """Stop the job, and record why."""
        self.error, self.is_stopped = error, True


class GenerationJob(Job):
    """A prompt to continue.

    Args:
        prompt: Its ids, of which there is at least one.
        selection: The packs to use.
        config: Complete settings for greedy search or sampling, with `max_new_tokens`. It is the
            job's own, and is changed.
        processors: Logits processors besides those that `config` asks for.
        seed: For sampling.

    Attributes:
        tokens: The new ids so far.
        score_prompt: If it is set, it is given the logits (positions, vocabulary) after each
            stretch of the prompt, in order.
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
        self.score_prompt: Callable[[Tensor], object] | None = None

    def append(self, token: int) -> None:
        """Take the next id."""
        self.tokens.append(token)


class JobStreamer(BaseStreamer):
    """Passes new ids on to a job until it is stopped."""

    def __init__(self, job: GenerationJob) -> None:
        self._job = job

    def put(self, value: Tensor) -> None:
        if value.ndim == 1 and not self._job.is_stopped:  # The prompt comes as a whole batch.
            self._job.append(int(value))

    def end(self) -> None:
        pass


class Worker(Protocol[JobT]):
    """Runs jobs a step at a time, on one thread. A job's errors go to the job."""

    def __len__(self) -> int:
        """Return how many jobs it has."""

    def add(self, job: JobT) -> None:
        """Take a job. Its `finish` is called in a later `step`."""

    def step(self) -> None:
        """Do some of the work."""
