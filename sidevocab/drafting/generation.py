"""The decoding method that `generate` is given while a pack drafts."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput

from sidevocab.drafting.decoding import Row, step
from sidevocab.drafting.eligibility import can_draft
from sidevocab.drafting.kernels import kernels_for, plain_cpu_layers
from sidevocab.drafting.planner import Costs, Planner
from sidevocab.drafting.sources import DraftSources
from sidevocab.drafting.verifier import Verifier
from sidevocab.runtime.logits_processors import PerRowProcessor
from sidevocab.runtime.registry import PackRegistry


class DraftedDecoding:
    """Stands in for transformers' `_sample`, to which it leaves any call that it can't speed up.

    Args:
        registry: The packs on the model.
    """

    def __init__(self, registry: PackRegistry) -> None:
        self._registry = registry
        self._sources = DraftSources()
        self._costs: dict[object, Costs] = {}

    def __reduce__(self) -> tuple[type["DraftedDecoding"], tuple[PackRegistry]]:
        """Leave the caches out of a copy, which may run on another machine."""
        return DraftedDecoding, (self._registry,)

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: BaseStreamer | None = None,
        **model_kwargs: Any,
    ) -> Tensor | GenerateDecoderOnlyOutput:
        config = generation_config
        call = input_ids, logits_processor, stopping_criteria, config
        view = self._registry.view
        if synced_gpus or not view.head or not can_draft(model, *call, streamer, model_kwargs):
            return model._sample(*call, synced_gpus, streamer, **model_kwargs)

        verifier = Verifier(model, view.head, view.device, model_kwargs)
        logits, hidden = verifier.prefill(input_ids, config)
        selections, mask = self._registry.rows, model_kwargs.get("attention_mask")
        is_real = torch.ones_like(input_ids) if mask is None else mask[:, -input_ids.shape[1] :]
        rows = []
        for index, ids in enumerate(input_ids):
            owner = index * len(selections) // len(input_ids)  # Its copies follow each prompt.
            processors = _of_row(logits_processor, owner)
            row = Row(
                ids[None], processors, stopping_criteria, config, streamer, view.context_length
            )
            prompt = ids[is_real[index].to(ids.device).bool()].tolist()
            source = self._sources.of(selections[owner], view)
            row.start(source, prompt, logits[index], hidden[index])
            rows.append(row)

        layers = plain_cpu_layers(model)
        setting = view.device, model.dtype, len(rows), bool(layers), torch.get_num_threads()
        costs = self._costs.setdefault(setting, Costs(kernels_for(layers)))
        planner = Planner(costs)
        with verifier.croppable():
            while not all(row.is_finished for row in rows):
                step(rows, verifier, planner, layers)
        if streamer is not None:
            streamer.end()

        sequences = _padded([row.ids[0] for row in rows], config)
        if not config.return_dict_in_generate:
            return sequences
        return GenerateDecoderOnlyOutput(
            sequences=sequences, scores=rows[0].scores, logits=rows[0].logits, cache=verifier.cache
        )


def _of_row(processors: LogitsProcessorList, index: int) -> LogitsProcessorList:
    lists = (
        part.rows[index] if isinstance(part, PerRowProcessor) else [part] for part in processors
    )
    return LogitsProcessorList(chain.from_iterable(lists))


def _padded(sequences: Sequence[Tensor], config: GenerationConfig) -> Tensor:
    pad_id = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
    return pad_sequence(list(sequences), batch_first=True, padding_value=pad_id)
