"""Embedding texts with a sentence encoder, or with the mean hidden state of any other encoder."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.generation.batching import Job
from sidevocab.serving.engine import ServedModel
from sidevocab.serving.rules import ApiError
from sidevocab.wrapper import SideVocab

_TEXTS_PER_PASS = 32


def default_prompt(vocab: SideVocab) -> str:
    """Return what a sentence encoder puts before every text."""
    name = getattr(vocab.encoder, "default_prompt_name", None)
    return str(getattr(vocab.encoder, "prompts", {}).get(name) or "")


class EmbeddingJob(Job):
    """The texts of one request.

    Args:
        model: The model that the request named.
        texts: What to embed.
        prefix: What the encoder will put before each text.
        context: The most tokens in a text.
        truncate: Whether a longer one is truncated. If not, it is refused.
        on_finish: Called on the model's thread.

    Attributes:
        token_count: How many tokens the texts have in all.
        embeddings: Those that are done, by the index of their text.
        pending: The indices of the other texts, sorted by length to save padding.
    """

    def __init__(
        self,
        model: ServedModel,
        texts: list[str],
        prefix: str,
        context: int,
        truncate: bool,
        on_finish: Callable[[], object],
    ) -> None:
        super().__init__()
        if truncate:
            texts = [_truncated(text, prefix, model, context) for text in texts]
        encoded = model.tokenizer([prefix + text for text in texts], verbose=False)
        lengths = list(map(len, encoded.input_ids))
        if max(lengths) > context:
            message = f"An input has {max(lengths):,} tokens, and the limit is {context:,}."
            advice = " Split it, send truncate_prompt_tokens=-1, or serve with --truncate."
            message += "" if truncate else advice
            raise ApiError(400, message, "context_length_exceeded", "input")
        self.model, self.texts, self._on_finish = model, texts, on_finish
        self.token_count = sum(lengths)
        self.embeddings: dict[int, Tensor] = {}
        self.pending = sorted(range(len(texts)), key=lengths.__getitem__)

    def finish(self) -> None:
        super().finish()
        self._on_finish()


def _truncated(text: str, prefix: str, model: ServedModel, context: int) -> str:
    """Return as much of `text` as fits. The encoder is given text, so its ids can't be cut."""
    while text:  # A term that is cut may take more tokens than it did whole.
        encoding = model.tokenizer(prefix + text, verbose=False).encodings[0]
        excess = len(encoding.ids) - context
        if excess <= 0:
            break
        spans = zip(encoding.offsets, encoding.sequence_ids, strict=True)
        starts = [start - len(prefix) for (start, _), sequence in spans if sequence is not None]
        end = starts[-excess] if excess < len(starts) else 0
        text = text[: max(0, min(end, len(text) - 1))].rstrip()
    return text


class Embedder:
    """Embeds the texts of several requests for one pack in a pass. Requests take turns."""

    def __init__(self, vocab: SideVocab) -> None:
        self._vocab = vocab
        self._jobs: list[EmbeddingJob] = []

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: EmbeddingJob) -> None:
        """Queue a job."""
        self._jobs.append(job)

    def step(self) -> None:
        """Run one pass, for the job whose turn it is and for others with its pack."""
        model = self._jobs[0].model
        sharing = [job for job in self._jobs if job.model is model and not job.is_stopped]
        batch = [(job, index) for job in sharing for index in job.pending[:_TEXTS_PER_PASS]]
        del batch[_TEXTS_PER_PASS:]
        try:
            embeddings = self._embed([job.texts[index] for job, index in batch], model)
            for (job, index), embedding in zip(batch, embeddings, strict=True):
                job.embeddings[index] = embedding
                del job.pending[0]
        except Exception as error:
            for job, _ in batch:
                job.fail(error)
        self._jobs.append(self._jobs.pop(0))
        for job in [job for job in self._jobs if job.is_stopped or not job.pending]:
            self._jobs.remove(job)
            job.finish()

    @torch.inference_mode()
    def _embed(self, texts: list[str], model: ServedModel) -> Sequence[Tensor]:
        vocab = self._vocab
        if not texts:
            return []
        with vocab.using(*model.selection.packs):
            if vocab.encoder:
                embeddings = vocab.encoder.encode(  # type: ignore[operator]
                    texts, convert_to_tensor=True, show_progress_bar=False
                )
                return list(embeddings.float().cpu())
            with vocab.request(texts) as inputs:
                states = vocab.registry.view.encoder(**inputs)[0].float()
        total = (states * inputs.attention_mask[..., None]).sum(1)
        return list(functional.normalize(total, dim=1).cpu())
