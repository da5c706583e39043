"""Giving each request of a batch its own pack, around vLLM's forward pass.

The host knows each token's request, so each pack's tokens are handled together, without any
host-device sync. It all runs outside the compiled model, so a load changes no CUDA graph.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.interface import ModelState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from sidevocab.errors import SideVocabError, WrongBaseError
from sidevocab.pack import Pack
from sidevocab.pack.selection import LoadOptions
from sidevocab.serving.vllm.device import PACKS, Base, DevicePack, Head, pack_of
from sidevocab.serving.vllm.speculator import Verifier

Ints = NDArray[np.int64]

# The copy mechanism takes as many rows at once as keep it within some hundred megabytes.
_POINTER_SUBWORDS, _POINTER_LOGITS = 2**19, 2**23


@dataclass(frozen=True)
class _Request:
    pack: DevicePack
    head: Head
    prompt_length: int
    extra_subwords: int

    def most_subwords(self, length: int) -> int:
        """Return a bound on the base tokens that its first `length` ids stand for, with drafts."""
        written = max(length - self.prompt_length, 0)
        return length + self.extra_subwords + written * (self.pack.longest - 1)


class PackState(ModelState):
    """A mixin for the base's own `ModelState` class, which embeds and scores side ids.

    Args:
        files: The safetensors files of the base.
        *args: As for any `ModelState`.
    """

    def __init__(self, files: Sequence[str], *args: Any) -> None:
        super().__init__(*args)
        self.base = Base(self.model, self.model_config, files, self.device)
        self.model.pack_state = self
        shape = self.max_num_tokens, self.base.view.embedding.embedding_dim
        self._embeddings = torch.zeros(shape, dtype=self.dtype, device=self.device)
        self._requests: dict[str, _Request] = {}
        self._scored_tokens = 0

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        params, ids = new_req_data.sampling_params, new_req_data.prefill_token_ids
        if pack := pack_of(params):
            request = _Request(pack, pack.head_for(params), len(ids), pack.extra_subwords(ids))
            self._requests[new_req_data.req_id] = request

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        self._requests.pop(req_id, None)

    def prepare_inputs(self, input_batch: InputBatch, req_states: RequestState) -> dict[str, Any]:
        self._batch, self._history = input_batch, req_states.all_token_ids.gpu
        ids, starts = input_batch.input_ids, input_batch.query_start_loc_np
        embeddings = self._embeddings[: len(ids)].copy_(self.base.embed(ids))
        spans = defaultdict(list)
        for row, request in self._with_packs():
            spans[request.pack].append(np.arange(starts[row], starts[row + 1]))
        for pack, own in spans.items():
            tokens = self._on_device(np.concatenate(own))
            embeddings[tokens] = pack.embed(ids[tokens], embeddings[tokens])
        inputs = super().prepare_inputs(input_batch, req_states)
        return {**inputs, "input_ids": None, "inputs_embeds": embeddings}

    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        inputs = super().prepare_dummy_inputs(num_reqs, num_tokens)
        return {**inputs, "input_ids": None, "inputs_embeds": self._embeddings[:num_tokens]}

    def custom_sampler(self, sampler: Sampler) -> tuple[Sampler, Verifier | None] | None:
        own: tuple[Sampler, None] | None = super().custom_sampler(sampler)
        if drafting := self.vllm_config.speculative_config:
            if own:
                raise self.base.view.refusal("it has its own sampler in vLLM, so it can't draft")
            return sampler, Verifier(sampler, drafting, self.device)
        return own

    def compute_sample_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits after each request's last id, and after each of its drafts."""
        batch, self._scored_tokens = self._batch, 0
        ends = batch.cu_num_logits_np[: batch.num_reqs + 1]
        offsets = batch.query_start_loc_np[1 : batch.num_reqs + 1] - ends[1:]
        return self._logits(hidden_states, np.arange(ends[-1]) + offsets.repeat(np.diff(ends)))

    def compute_prompt_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits after the batch's next tokens. vLLM asks for all, chunk by chunk."""
        first = self._scored_tokens
        self._scored_tokens += len(hidden_states)
        return self._logits(hidden_states, np.arange(first, self._scored_tokens))

    def _logits(self, states: Tensor, tokens: Ints) -> Tensor:
        """Return what each request's pack predicts, ahead of any grammar, penalty or logprob.

        Args:
            states: (rows, width), the head's input.
            tokens: (rows,), the index of each in the batch's flat ids.
        """
        logits = self.base.logits(states)
        groups: dict[Head, dict[int, _Request]] = defaultdict(dict)
        for row, request in self._with_packs():
            groups[request.head][row] = request
        for head, requests in groups.items():
            owners = np.searchsorted(self._batch.query_start_loc_np, tokens, side="right") - 1
            own = np.flatnonzero(np.isin(owners, list(requests)))
            if len(head.columns):
                rows = self._on_device(own)
                logits[rows[:, None], head.columns] = self.base.scale(head.logits(states[rows]))
            if head.pointer:
                self._point(head, requests, logits, np.stack([own, tokens[own], owners[own]]))
        return logits

    def _point(
        self, head: Head, requests: Mapping[int, _Request], logits: Tensor, places: Ints
    ) -> None:
        """Run the copy mechanism in place. `places` has each row, its token and its request."""
        assert head.pointer
        batch, lengths = self._batch, self._batch.seq_lens_cpu_upper_bound.numpy()
        length = min(int(lengths[list(requests)].max()), self._history.shape[1])
        width = max(request.most_subwords(int(lengths[row])) for row, request in requests.items())
        size = max(1, min(_POINTER_SUBWORDS // width, _POINTER_LOGITS // logits.shape[1]))
        for first in range(0, places.shape[1], size):
            rows, tokens, owners = self._on_device(places[:, first : first + size])
            last = batch.positions[tokens]
            # Drafts aren't in the history yet, so this step's ids come from the batch.
            in_batch = torch.arange(length, device=self.device) + (tokens - last)[:, None]
            ids = torch.where(
                in_batch >= batch.query_start_loc[owners, None],
                batch.input_ids[in_batch.clamp(0, batch.num_tokens - 1)],
                self._history[batch.idx_mapping[owners], :length],
            )
            ids = ids.long().clamp(min=0).masked_fill(in_batch > tokens[:, None], 0)
            before = logits[rows]
            after = head.pointer(ids, last, before, width)
            logits[rows] = after.masked_fill(before.isneginf(), -torch.inf)

    def _with_packs(self) -> list[tuple[int, _Request]]:
        """Return the batch's requests that have a pack, each with its index."""
        req_ids = self._batch.req_ids if self._requests else ()
        return [(row, self._requests[i]) for row, i in enumerate(req_ids) if i in self._requests]

    def _on_device(self, indices: Ints) -> Tensor:
        copied: Tensor = async_tensor_h2d(indices, self.device, torch.int64)
        return copied


class WorkerExtension:
    """The calls with which the front end changes a worker's packs, between two steps."""

    model_runner: Any

    @torch.inference_mode()
    def sidevocab_load(
        self,
        key: str,
        files: Mapping[str, bytes],
        first_id: int,
        options: str,
        allow_other_weights: bool,
    ) -> tuple[bool, str] | None:
        """Load a pack from its files' bytes, since a worker may be on another machine.

        Returns:
            None, or else whether the pack is for another base, and why it was refused.
        """
        base: Base = self.model_runner.model_state.base
        try:
            with TemporaryDirectory() as folder:
                for name, content in files.items():
                    Path(folder, name).write_bytes(content)
                pack = Pack.from_pretrained(folder)
            built_on = pack.manifest.base
            built_on.check(base.view, base.fingerprint, allow_other_weights=allow_other_weights)
            PACKS[key] = DevicePack(base, pack, LoadOptions.model_validate_json(options), first_id)
        except SideVocabError as error:
            return isinstance(error, WrongBaseError), str(error)
        return None

    def sidevocab_unload(self, key: str) -> None:
        """Forget a pack, if it was loaded."""
        PACKS.pop(key, None)
