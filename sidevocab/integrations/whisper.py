"""Making Whisper's `generate` treat side ids as text.

Its timestamps are the last ids of its vocabulary, so it takes every later id for one too.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, WhisperTimeStampLogitsProcessor

from sidevocab.model.patches import Attachment
from sidevocab.model.view import ModelView

_TEXT_ID = 0  # Stands in for a side id. Any text token's id would do.

Segment = dict[str, Any]


class WhisperIntegration(Attachment):
    """Overrides the private methods in which Whisper tells timestamps from text."""

    def __init__(self, view: ModelView) -> None:
        super().__init__()
        self._model = view.model
        self._side_start = view.side_start

    def attach(self) -> None:
        """Override the methods, if the model is Whisper."""
        if hasattr(self._model, "_retrieve_segment"):
            names = "_retrieve_logit_processors", "_retrieve_segment", "_prepare_decoder_input_ids"
            for name in names:
                self._overrides.set(self._model, name, getattr(self, name))

    def _retrieve_logit_processors(self, **options: Any) -> list[LogitsProcessor] | None:
        processors = type(self._model)._retrieve_logit_processors(self._model, **options)
        return processors and [
            TimestampRules(processor, self._side_start)
            if isinstance(processor, WhisperTimeStampLogitsProcessor)
            else processor
            for processor in processors
        ]

    def _retrieve_segment(self, seek_sequence: Tensor, **options: Any) -> tuple[list[Segment], int]:
        """Split a window's tokens into segments at real timestamps, and not at side ids."""
        as_text = seek_sequence.masked_fill(seek_sequence >= self._side_start, _TEXT_ID)
        segments, frames = type(self._model)._retrieve_segment(seek_sequence=as_text, **options)
        lengths = [len(segment["tokens"]) for segment in segments]
        for segment, ids in zip(
            segments, seek_sequence[: sum(lengths)].split(lengths), strict=True
        ):
            segment["tokens"] = ids
        return segments, frames

    def _prepare_decoder_input_ids(
        self, current_segments: list[list[Segment]], **options: Any
    ) -> tuple[Tensor, dict[str, Any]]:
        """Keep the last token of an earlier segment, which Whisper drops after a timestamp."""

        def padded(segment: Segment) -> Segment:
            ids = segment["tokens"]
            follows_a_term = len(ids) > 2 and ids[-2] >= self._side_start
            return segment | {"tokens": torch.cat([ids, ids[-1:]])} if follows_a_term else segment

        segments = [list(map(padded, row)) for row in current_segments]
        return type(self._model)._prepare_decoder_input_ids(current_segments=segments, **options)


class TimestampRules(LogitsProcessor):
    """Applies Whisper's rules for timestamps, and allows side ids wherever they allow text.

    Args:
        rules: Whisper's own processor.
        side_start: The first side id.
    """

    def __init__(self, rules: WhisperTimeStampLogitsProcessor, side_start: int) -> None:
        self._rules = rules
        self._side_start = side_start

    def set_begin_index(self, begin_index: int) -> None:
        """Note where the prompt of the next window ends."""
        self._rules.set_begin_index(begin_index)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Return `scores`, of shape (batch, vocab_size), with what the rules forbid at -inf."""
        base, side = scores[:, : self._side_start].clone(), scores[:, self._side_start :]
        # The rules compare the best text token with the timestamps, so give it the best side score.
        base[:, _TEXT_ID] = torch.cat([base[:, _TEXT_ID, None], side], dim=1).amax(1)
        base = self._rules(input_ids.masked_fill(input_ids >= self._side_start, _TEXT_ID), base)
        bans_text = base[:, _TEXT_ID].isneginf()
        base[:, _TEXT_ID] = scores[:, _TEXT_ID].masked_fill(bans_text, -torch.inf)
        return torch.cat([base, side.masked_fill(bans_text[:, None], -torch.inf)], dim=1)
