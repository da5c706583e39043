"""The decoding method that `generate` is given while a pack drafts."""

import copy
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteriaList,
)
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput

from sidevocab.generation.drafting.costs import Costs
from sidevocab.generation.drafting.decoding import Row, step
from sidevocab.generation.drafting.eligibility import obstacle_to_drafting
from sidevocab.generation.drafting.planner import Planner
from sidevocab.generation.drafting.runner import Runner
from sidevocab.generation.drafting.sources import DraftSources, ids_of
from sidevocab.generation.drafting.verifier import Verifier
from sidevocab.pack.logits_processors import PerRowProcessor
from sidevocab.pack.registry import PackRegistry

logger = logging.getLogger(__name__)

_FEWEST_NEW_TOKENS = 4


class DraftedDecoding:
    """Stands in for transformers' `_sample`, to which it leaves any call that it can't speed up.

    Args:
        registry: The packs on the model.
    """

    def __init__(self, registry: PackRegistry) -> None:
        self._registry = registry
        self._sources = DraftSources()
        self._reasons_given: set[str] = set()

    def __reduce__(self) -> tuple[type["DraftedDecoding"], tuple[PackRegistry]]:
        """Leave the caches out of a copy."""
        return DraftedDecoding, (self._registry,)

    def step_aside(self, reason: str) -> None:
        """Say why a call isn't drafted for, unless that has been said. `reason` is a clause."""
        if reason not in self._reasons_given:
            self._reasons_given.add(reason)
            logger.warning("Generating without drafts, at the base's speed, because %s.", reason)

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
        if config.is_assistant or config.max_length - input_ids.shape[-1] < _FEWEST_NEW_TOKENS:
            return model._sample(*call, synced_gpus, streamer, **model_kwargs)
        if reason := obstacle_to_drafting(model, *call, synced_gpus, streamer, model_kwargs):
            self.step_aside(reason)
            return model._sample(*call, synced_gpus, streamer, **model_kwargs)

        view = self._registry.view
        runner = Runner(view)
        verifier = Verifier(runner, len(input_ids), model_kwargs)
        logits, hidden = verifier.prefill(input_ids, config)
        selections, mask = self._registry.rows, model_kwargs.get("attention_mask")
        is_real = torch.ones_like(input_ids) if mask is None else mask[:, -input_ids.shape[1] :]
        rows = []
        for index, ids in enumerate(input_ids):
            owner = index * len(selections) // len(input_ids)  # Its copies follow each prompt.
            processors = LogitsProcessorList(_of_row(logits_processor, index, owner))
            row = Row(
                ids[None], processors, stopping_criteria, config, streamer, view.context_length
            )
            prompt = ids[is_real[index].to(ids.device).bool()].tolist()
            source = self._sources.of(selections[owner], runner)
            row.start(ids_of(selections[owner], view), source, prompt, logits[index], hidden[index])
            rows.append(row)

        def decode() -> None:
            planner = Planner(Costs.of(model), len(rows))
            while not all(row.is_finished for row in rows):
                step(rows, verifier, planner)

        verifier.while_checking(decode)
        if runner.is_edited:
            self.step_aside("a forward hook edits the model's inputs or outputs")
        if streamer is not None:
            streamer.end()

        sequences = _padded([row.ids[0] for row in rows], config)
        if not config.return_dict_in_generate:
            return sequences
        return GenerateDecoderOnlyOutput(
            sequences=sequences, scores=rows[0].scores, logits=rows[0].logits, cache=verifier.cache
        )


def _of_row(processors: LogitsProcessorList, row: int, owner: int) -> Iterator[LogitsProcessor]:
    """Yield the processors for one row alone. `owner` is the index of its prompt's packs."""
    for processor in processors:
        padding = getattr(processor, "prompt_ignore_length", None)
        if isinstance(processor, PerRowProcessor):
            yield from processor.rows[owner]
        elif type(processor) is RepetitionPenaltyLogitsProcessor and isinstance(padding, Tensor):
            own = copy.copy(processor)
            own.prompt_ignore_length = padding[row : row + 1]
            yield own
        else:
            yield processor


def _padded(sequences: Sequence[Tensor], config: GenerationConfig) -> Tensor:
    pad_id = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
    return pad_sequence(list(sequences), batch_first=True, padding_value=pad_id)
