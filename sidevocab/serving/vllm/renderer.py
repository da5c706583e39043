"""The tokenizers that vLLM's front end gets: one for each pack, and one that decodes them all."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerBase
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.renderers.hf import HfRenderer

from sidevocab.pack.registry import IdRanges
from sidevocab.serving.vllm.loader import check_supported
from sidevocab.tokenization.backend import MergingBackend
from sidevocab.tokenization.chat import Message, encode_chat
from sidevocab.tokenization.tokenizer import PackTokenizer

_MARK = "\ufdd5"  # A noncharacter. With the id after it, it tells equal spellings apart.
_AS_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


class Renderer(HfRenderer):
    """The engine's renderer. It encodes for the base, and keeps the ids of all packs.

    Attributes:
        packs: The tokenizer in which every pack is loaded, and none is active.
        ranges: Which pack has which ids.
    """

    def __init__(self, config: VllmConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        check_supported(config)
        super().__init__(config, tokenizer)
        self.base_rows: int = config.model_config.hf_text_config.vocab_size
        start, stop = max(len(tokenizer), self.base_rows), config.model_config.get_vocab_size()
        self.packs, self.ranges = (
            PackTokenizer.over(tokenizer, start),
            IdRanges(start, stop - start),
        )
        self.plain_tokenizer: PreTrainedTokenizerBase = self.get_tokenizer()
        self.tokenizer: Any = object.__new__(
            type("AllIds", (_AllIds, type(self.plain_tokenizer)), {})
        )
        self.tokenizer.__dict__.update(vars(self.plain_tokenizer))
        self.tokenizer.backend_tokenizer = self.plain_tokenizer.backend_tokenizer


class _AllIds:
    """Comes before the class of the engine's tokenizer, so that it decodes side ids too.

    vLLM decodes a reply in Rust, with the `_tokenizer` that it finds as the request starts. Here
    that is a table of what each id spells, which can't encode. Encoding uses a pool of copies.
    """

    backend_tokenizer: Tokenizer = None  # It hides transformers' property, which is `_tokenizer`.

    def follow(self, backend: MergingBackend) -> None:
        """Make the table anew, for the packs that are loaded now."""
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


class OwnIds:
    """Encodes and decodes for the requests of one pack, or of the base.

    Args:
        plain: The base's tokenizer.
        packs: A view in which that pack alone is active.
        has: Says whether those requests may hold an id.
    """

    def __init__(
        self, plain: PreTrainedTokenizerBase, packs: PackTokenizer, has: Callable[[int], bool]
    ) -> None:
        self._plain, self._packs, self._has = plain, packs, has
        # vLLM refuses a text that is too long even in tokens of this size, before it encodes it.
        terms = [term for index in packs.backend_tokenizer.active for term in index.terms]
        self.max_chars_per_token = max(
            [plain.max_chars_per_token, *(len(t.text) + 1 for t in terms)]
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_plain"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._packs(*args, **kwargs)

    def __len__(self) -> int:
        return len(self._plain)

    def encode(self, *args: Any, **kwargs: Any) -> list[int]:
        return list(self._packs.encode(*args, **kwargs))

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self._packs.convert_tokens_to_string(tokens)

    def check(self, ids: Iterable[int] | int) -> None:
        """Refuse an id of any other pack."""
        for token_id in [ids] if isinstance(ids, int) else ids:
            if not self._has(token_id):
                raise VLLMValidationError(f"Token id {token_id} isn't in this model's vocabulary.")

    def convert_ids_to_tokens(self, ids: Sequence[int], skip_special_tokens: bool = False) -> Any:
        self.check(ids)
        return self._packs.convert_ids_to_tokens(ids, skip_special_tokens)

    def decode(self, ids: Sequence[int] | int, skip_special_tokens: bool = False) -> str:
        self.check(ids)
        return str(self._packs.decode(ids, skip_special_tokens=skip_special_tokens))

    def apply_chat_template(
        self, conversation: Sequence[Message], chat_template: str | None = None, **options: Any
    ) -> list[int]:
        """Return ids even if asked for text, in which a typed control token would pass for real."""
        tokenizer = self._packs.with_active(self._packs.backend_tokenizer.active)
        tokenizer.chat_template = chat_template or tokenizer.chat_template
        options = {name: options[name] for name in options.keys() - {"tokenize", "return_dict"}}
        return encode_chat(tokenizer, conversation, options)
