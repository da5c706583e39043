"""Speculative decoding in vLLM, with each request's own drafter."""

from collections import defaultdict
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.states import RequestState

from sidevocab.serving.vllm.device import ChainDrafter, pack_of

_NO_DRAFT = -1


class Speculator(BaseSpeculator):
    """Runs each pack's drafter on all of that pack's requests in one batch."""

    def __init__(self, config: VllmConfig, device: torch.device, req_states: RequestState) -> None:
        self._count: int = config.speculative_config.num_speculative_tokens
        self._device, self._states = device, req_states
        self._use_fp64: bool = config.model_config.use_fp64_gumbel
        self._drafters: dict[str, ChainDrafter] = {}

    def init_cudagraph_manager(self, cudagraph_mode: object) -> None:
        """It captures no graph, since the packs of a batch change from step to step."""

    def capture(self) -> None:
        """There is nothing to capture."""

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        params = new_req_data.sampling_params
        if (pack := pack_of(params)) and (drafter := pack.head_for(params).drafter):
            self._drafters[new_req_data.req_id] = drafter

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        for req_id in finished_req_ids:
            self._drafters.pop(req_id, None)

    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: object,
        slot_mappings: object,
        last_hidden_states: Tensor,
        aux_hidden_states: object,
        num_sampled: Tensor,
        num_rejected: Tensor,
        last_sampled: Tensor,
        next_prefill_tokens: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        **unused: object,
    ) -> Tensor:
        """Return each request's drafts: (requests, count)."""
        drafts = torch.full((input_batch.num_reqs, self._count), _NO_DRAFT, device=self._device)
        groups = defaultdict(list)
        for row, req_id in enumerate(input_batch.req_ids):
            if drafter := self._drafters.get(req_id):
                groups[drafter].append(row)
        bounds = input_batch.seq_lens_cpu_upper_bound.numpy()
        for drafter, own in groups.items():
            size, at_once = drafter.window(int(bounds[own].max()) + 1)
            for rows in async_tensor_h2d(own, self._device, torch.int64).split(at_once):
                slots = input_batch.idx_mapping[rows]
                lengths = self._states.total_len.gpu[slots].long()
                places = lengths[:, None] + torch.arange(-size, 0, device=self._device)
                ids = self._states.all_token_ids.gpu[slots[:, None], places.clamp(min=0)]
                ids = ids.long().masked_fill(places < 0, -1)
                last = input_batch.query_start_loc[rows + 1] - 1 - num_rejected[rows]
                pick = partial(self._pick, slots, temperature, seeds, lengths - 1)
                states = last_hidden_states[last]
                drafts[rows] = drafter.draft(states, ids, temperature[slots], pick, self._count)
        return drafts

    def _pick(
        self,
        slots: Tensor,
        temperatures: Tensor,
        seeds: Tensor,
        positions: Tensor,
        logits: Tensor,
        level: int,
    ) -> Tensor:
        return _sampler(self._use_fp64)(logits, slots, temperatures, seeds, positions + level)


class Verifier(RejectionSampler):
    """Samples each position as if there were no drafts, and keeps the drafts while they match.

    vLLM's rejection sampling would be biased here, as the drafter has seen the Gumbel noise.
    """

    def _verify(
        self,
        logits: Tensor,
        draft_logits: None,
        input_ids: Tensor,
        positions: Tensor,
        starts: Tensor,
        slots: Tensor,
        slots_on_host: NDArray[np.intp],
        row_slots: Tensor,
        row_offsets: Tensor,
        length_bounds: NDArray[np.int32],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the processed logits, each request's new ids, and how many of them count."""
        sampler, states = self.sampler, self.sampler.sampling_states
        logits = sampler.apply_sampling_params(
            logits,
            row_slots,
            slots,
            slots_on_host,
            positions,
            input_ids,
            row_offsets,
            length_bounds,
        )
        sample = _sampler(sampler.use_fp64_gumbel)
        chosen = sample(logits, row_slots, states.temperature.gpu, states.seeds.gpu, positions)
        rows = starts[:-1, None] + torch.arange(
            self.num_speculative_steps + 1, device=starts.device
        )
        is_own = rows < starts[1:, None]
        rows = rows.clamp(max=len(chosen) - 1)
        is_right = is_own[:, 1:] & (input_ids[rows[:, 1:]] == chosen[rows[:, :-1]])
        return logits, chosen[rows], 1 + is_right.cumprod(1).sum(1, dtype=torch.int32)


def _sampler(use_fp64: bool) -> partial[Tensor]:
    """Return vLLM's Gumbel-max sampler. Its noise depends on the seed, the position and the id."""
    return partial(gumbel_sample, apply_temperature=False, is_drafting=False, use_fp64=use_fp64)
