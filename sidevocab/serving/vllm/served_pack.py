"""A pack in vLLM's front end: its ids, its tokenizer, and what its requests may hold."""

import secrets
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any

from vllm import RequestOutput, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.logprobs import Logprob

from sidevocab.errors import SideVocabError, WrongBaseError
from sidevocab.pack import Pack
from sidevocab.pack.selection import LoadOptions
from sidevocab.serving.vllm.renderer import OwnIds, Renderer
from sidevocab.serving.vllm.settings import NAME
from sidevocab.terms import count_forms
from sidevocab.tokenization.term_index import TermIndex

_ID_FIELDS = "logit_bias", "allowed_token_ids", "logprob_token_ids"


class ServedPack:
    """The base with one pack, or with none. It holds the pack's ids until `release`.

    Args:
        renderer: The engine's renderer.
        pack: The pack, or None for the base.
        exact: As in `SideVocab.load`, like the other options.

    Attributes:
        key: What its requests carry, to name it to the workers and to salt their cached prefixes.
            No client can guess it, and it is new at each load, so ids are safe to use again.
        indexes: The pack's terms at their ids. The base has none.
        load_arguments: Those of the workers' `sidevocab_load`.

    Raises:
        SideVocabError: The pack has another tokenizer, can't be used so, or finds no room.
    """

    def __init__(
        self,
        renderer: Renderer,
        pack: Pack | None = None,
        *,
        exact: bool | None = None,
        merge_terms: bool | None = None,
        read_only: bool | None = None,
        drafting: bool = True,
        allow_other_weights: bool = False,
    ) -> None:
        if not isinstance(renderer, Renderer):
            raise SideVocabError(f"Packs need vLLM's option tokenizer_mode={NAME}.")
        self.key = secrets.token_hex(16)
        self._renderer, self._backend = renderer, renderer.packs.backend_tokenizer
        self.indexes: list[TermIndex] = []
        if pack:
            pack.manifest.base.check_tokenizer(renderer.packs.base_tokenizer)
            self._backend.base_encoder.check_spelled(pack.all_terms)
            use = LoadOptions.of(
                pack,
                exact,
                merge_terms,
                read_only,
                drafting=drafting and bool(renderer.config.speculative_config),
                is_trainable=False,
            )
            files, terms = pack.files(), use.terms_of(pack)
            first_id = self._claim(count_forms(terms))
            self.indexes.append(self._backend.add(terms, first_id))
            renderer.tokenizer.follow(self._backend)
            self.load_arguments = (
                self.key,
                files,
                first_id,
                use.model_dump_json(),
                allow_other_weights,
            )
        entries = {i: form for index in self.indexes for i, (_, form) in index.entries.items()}
        self._own_ids = {*entries, *(i for index in self.indexes for i in index.aliases.values())}
        self._meaning_ids = {token_id for token_id, form in entries.items() if not form}
        view = renderer.packs.with_active(self.indexes)
        self.tokenizer = OwnIds(renderer.plain_tokenizer, view, self._has)

    def release(self) -> None:
        """Give the pack's ids back, once the workers have dropped it."""
        for index in self.indexes:
            self._backend.remove(index)
            self._renderer.ranges.release(self.key)

    def request(
        self, prompt: Mapping[str, Any], params: SamplingParams
    ) -> tuple[dict[str, Any], SamplingParams]:
        """Return copies of an encoded prompt and of its settings that are for this pack.

        Raises:
            VLLMValidationError: They hold an id of another pack.
        """
        if params.prompt_logprob_token_ids is not None:
            raise VLLMValidationError("With packs, ask for prompt_logprobs instead.")
        for ids in prompt["prompt_token_ids"], *(getattr(params, name) for name in _ID_FIELDS):
            self.tokenizer.check(ids or ())
        params = copy(params)
        params.extra_args = {**(params.extra_args or {}), NAME: self.key}
        params.flat_logprobs = False  # `reply` edits them.
        # Without ids of its own, a pack computes what the base does, so they share their prefixes.
        salt = (self.key if self._own_ids else "") + (prompt.get("cache_salt") or "")
        return {**prompt, "cache_salt": salt or None}, params

    def reply(self, output: RequestOutput) -> RequestOutput:
        """Take other packs' ids out of the logprobs, where they may tie for last place.

        A meaning id in a prompt is certain, as the tokenizer put it there.
        """
        for positions in output.prompt_logprobs, *(choice.logprobs for choice in output.outputs):
            for logprobs in filter(None, positions or ()):
                for token_id in [i for i in logprobs if not self._has(i)]:
                    del logprobs[token_id]
        for logprobs in filter(None, output.prompt_logprobs or ()):
            if (token_id := next(iter(logprobs))) in self._meaning_ids:  # The prompt's comes first.
                logprobs.clear()
                logprobs[token_id] = Logprob(0.0, rank=1, decoded_token="")
        return output

    def _has(self, token_id: int) -> bool:
        return 0 <= token_id < self._renderer.base_rows or token_id in self._own_ids

    def _claim(self, count: int) -> int:
        try:
            return self._renderer.ranges.claim(self.key, count).start
        except SideVocabError:
            raise SideVocabError(
                f"There is no room for the pack's {count:,} ids. Unload another, or start with a "
                "larger capacity, as in SIDEVOCAB_VLLM='{\"capacity\": 100000}'."
            ) from None


def check_loaded(answers: Iterable[tuple[bool, str] | None]) -> None:
    """Raise the first refusal among the workers' answers to `sidevocab_load`."""
    for is_for_another_base, message in filter(None, answers):
        raise (WrongBaseError if is_for_another_base else SideVocabError)(message)
