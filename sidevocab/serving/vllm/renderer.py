"""Packs in vLLM's front end: their ids, their tokenizers, and what their requests may hold.

vLLM gets a tokenizer for each pack, which encodes, and one that decodes the ids of all packs.
"""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerBase
from vllm import RequestOutput, SamplingParams
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.logprobs import Logprob
from vllm.renderers.hf import HfRenderer

from sidevocab.errors import SideVocabError, WrongBaseError
from sidevocab.pack import Pack
from sidevocab.pack.registry import IdRanges
from sidevocab.pack.selection import LoadOptions
from sidevocab.serving.vllm import NAME
from sidevocab.serving.vllm.loader import check_supported
from sidevocab.terms import count_forms
from sidevocab.tokenization.backend import MergingBackend
from sidevocab.tokenization.chat import Message, encode_chat
from sidevocab.tokenization.term_index import TermIndex
from sidevocab.tokenization.tokenizer import PackTokenizer

_MARK = "\ufdd5"  # A noncharacter. With the id after it, it tells equal spellings apart.
_AS_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
_ID_FIELDS = "logit_bias", "allowed_token_ids", "logprob_token_ids"


class Renderer(HfRenderer):
    """The engine's renderer. It encodes for the base, and keeps the ids of all packs.

    Attributes:
        packs: The tokenizer in which every pack is loaded, and none is active.
        ranges: Which pack has which ids.
    """

    def __init__(self, config: VllmConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        check_supported(config)
        super().__init__(config, tokenizer)
        self.base_size: int = config.model_config.hf_text_config.vocab_size
        start, stop = max(len(tokenizer), self.base_size), config.model_config.get_vocab_size()
        self.packs = PackTokenizer.over(tokenizer, start)
        self.ranges = IdRanges(start, stop - start)
        self.plain_tokenizer: PreTrainedTokenizerBase = self.get_tokenizer()
        with_side_ids = type("AllIds", (_AllIds, type(self.plain_tokenizer)), {})
        self.tokenizer: Any = object.__new__(with_side_ids)
        self.tokenizer.__dict__.update(vars(self.plain_tokenizer))
        self.tokenizer.backend_tokenizer = self.plain_tokenizer.backend_tokenizer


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
        SideVocabError: The pack has another tokenizer, doesn't support these options, or won't fit.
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
            drafting = drafting and bool(renderer.config.speculative_config)
            use = LoadOptions.of(
                pack, exact, merge_terms, read_only, drafting=drafting, is_trainable=False
            )
            files, terms = pack.files(), use.terms_of(pack)
            first_id = self._claim(count_forms(terms))
            self.indexes.append(self._backend.add(terms, first_id))
            renderer.tokenizer.follow(self._backend)
            options = use.model_dump_json()
            self.load_arguments = self.key, files, first_id, options, allow_other_weights
        entries = {i: form for index in self.indexes for i, (_, form) in index.entries.items()}
        self._own_ids = {*entries, *(i for index in self.indexes for i in index.aliases.values())}
        self._meaning_ids = {token_id for token_id, form in entries.items() if not form}
        view = renderer.packs.with_active(self.indexes)
        self.tokenizer = _OwnIds(renderer.plain_tokenizer, view, self._has)

    def release(self) -> None:
        """Free the pack's ids, once the workers have dropped it."""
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

        A meaning id in a prompt gets a logprob of 0, since the tokenizer put it there.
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
        return 0 <= token_id < self._renderer.base_size or token_id in self._own_ids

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


class _OwnIds:
    """Encodes and decodes for the requests of one pack, or of the base.

    Args:
        plain: The base's tokenizer.
        packs: A tokenizer in which that pack alone is active.
        has: Says whether those requests may hold an id.
    """

    def __init__(
        self, plain: PreTrainedTokenizerBase, packs: PackTokenizer, has: Callable[[int], bool]
    ) -> None:
        self._plain, self.packs, self._has = plain, packs, has
        # vLLM refuses a text that is too long even in tokens of this size, before it encodes it.
        terms = [term for index in packs.backend_tokenizer.active for term in index.terms]
        self.max_chars_per_token = max(
            [plain.max_chars_per_token, *(len(t.text) + 1 for t in terms)]
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_plain"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.packs(*args, **kwargs)

    def __len__(self) -> int:
        return len(self._plain)

    def encode(self, *args: Any, **kwargs: Any) -> list[int]:
        return list(self.packs.encode(*args, **kwargs))

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self.packs.convert_tokens_to_string(tokens)

    def check(self, ids: Iterable[int] | int) -> None:
        """Refuse an id of any other pack."""
        for token_id in [ids] if isinstance(ids, int) else ids:
            if not self._has(token_id):
                raise VLLMValidationError(f"Token id {token_id} isn't in this model's vocabulary.")

    def convert_ids_to_tokens(self, ids: Sequence[int], skip_special_tokens: bool = False) -> Any:
        self.check(ids)
        return self.packs.convert_ids_to_tokens(ids, skip_special_tokens)

    def decode(self, ids: Sequence[int] | int, skip_special_tokens: bool = False) -> str:
        self.check(ids)
        return str(self.packs.decode(ids, skip_special_tokens=skip_special_tokens))

    def apply_chat_template(
        self, conversation: Sequence[Message], chat_template: str | None = None, **options: Any
    ) -> list[int]:
        """Return ids even if asked for text, in which a user could inject a control token."""
        tokenizer = self.packs.with_active(self.packs.backend_tokenizer.active)
        tokenizer.chat_template = chat_template or tokenizer.chat_template
        options = {name: options[name] for name in options.keys() - {"tokenize", "return_dict"}}
        return encode_chat(tokenizer, conversation, options)


class _AllIds:
    """A mixin with which the engine's tokenizer decodes side ids too.

    vLLM decodes a reply in Rust, with the `_tokenizer` that it finds as the request starts. Here
    that is a table of each id's text, which can't encode. Encoding uses a pool of copies.
    """

    backend_tokenizer: Tokenizer = None  # It hides transformers' property, which is `_tokenizer`.

    def follow(self, backend: MergingBackend) -> None:
        """Rebuild the table, for the packs that are loaded now."""
        base, decoder = backend.base, backend.base.decoder
        ids = base.get_vocab(with_added_tokens=True)
        added = {i: token.content for i, token in base.get_added_tokens_decoder().items()}
        special = list(map(base.id_to_token, backend.base_encoder.special_ids))
        is_byte_level = decoder.decode(["aĠ"]) == "a "
        for index in backend.loaded:
            for token_id, (term, _) in index.entries.items():
                if term.is_added_token:
                    added[token_id] = term.text
                    spelling = (
                        _AS_BYTES.pre_tokenize_str(term.text)[0][0] if is_byte_level else term.text
                    )
                else:
                    spelling = decoders.ByteFallback().decode(backend.base_tokens([token_id]))
                ids[name := f"{spelling}{_MARK}{token_id}"] = token_id
                special += [name] if term.control else []
        table = Tokenizer(models.WordLevel(ids))
        table.add_special_tokens(special)
        table.decoder = decoders.Sequence([decoders.Replace(Regex(rf"{_MARK}\d+$"), ""), decoder])
        table.added_token_ids = added  # vLLM would otherwise show their marked names.
        self._tokenizer = table

    def decode(self, token_ids: Any, skip_special_tokens: bool = False) -> str:
        return str(self._tokenizer.decode(np.ravel(token_ids).tolist(), skip_special_tokens))

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        if np.ndim(ids) == 0:
            return (self._tokenizer.id_to_token(int(ids)) or "").partition(_MARK)[0]
        kept = (i for i in ids if not skip_special_tokens or self.decode(i, True) == self.decode(i))
        return list(map(self.convert_ids_to_tokens, kept))
