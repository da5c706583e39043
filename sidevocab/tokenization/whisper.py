"""The methods of Whisper's tokenizer that take every id past its special tokens for a timestamp."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase
from transformers.utils import to_py_obj

from sidevocab.tokenization.backend import MergingBackend


def is_whisper(tokenizer_class: type) -> bool:
    """Return whether a class is Whisper's tokenizer, without importing that."""
    return hasattr(tokenizer_class, "_decode_asr")


class WhisperMethods:
    """Mixed into a pack tokenizer. Each method spells terms in base ids, and asks the base."""

    _tokenizer: MergingBackend
    base_tokenizer: PreTrainedTokenizerBase
    language: str | None

    def get_prompt_ids(self, text: str, return_tensors: str = "np") -> Any:
        """Return the ids of a prompt for `generate`, in base tokens."""
        with self._tokenizer.base_encoder.settings_lock:
            return self.base_tokenizer.get_prompt_ids(text, return_tensors)

    def _decode_with_timestamps(
        self, token_ids: Iterable[int], skip_special_tokens: bool = False, **options: float
    ) -> str:
        ids = self._tokenizer.without_controls(token_ids) if skip_special_tokens else token_ids
        base_ids = self._tokenizer.base_ids(ids)
        return self.base_tokenizer._decode_with_timestamps(base_ids, skip_special_tokens, **options)

    def _compute_offsets(self, token_ids: Any, **options: float) -> list[dict[str, Any]]:
        rows = np.atleast_2d(to_py_obj(token_ids)).tolist()
        if len(rows) > 1:
            raise ValueError("Can only process a single input at a time")
        return self.base_tokenizer._compute_offsets(self._tokenizer.base_ids(rows[0]), **options)

    def _decode_asr(self, model_outputs: Sequence[Mapping[str, Any]], **options: Any) -> Any:
        """Decode for the speech recognition pipeline, which leaves out special tokens."""
        base = copy.copy(self.base_tokenizer)
        base.language = self.language
        return base._decode_asr(list(map(self._in_base_ids, model_outputs)), **options)

    def _in_base_ids(self, output: Mapping[str, Any]) -> dict[str, Any]:
        """Spell out a chunk's `tokens` (1, length). Each piece ends when its term does."""
        backend = self._tokenizer
        ids = output["tokens"][0].tolist()
        spelled = [backend.base_ids(backend.without_controls([token_id])) for token_id in ids]
        changed = {"tokens": np.array([[piece for pieces in spelled for piece in pieces]])}
        if "token_timestamps" in output:
            times = np.array(output["token_timestamps"][0].tolist()[: len(ids)])
            changed["token_timestamps"] = times.repeat(list(map(len, spelled[: len(times)])))[None]
        return {**output, **changed}
