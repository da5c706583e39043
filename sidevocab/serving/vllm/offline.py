"""Packs on a `vllm.LLM`."""

import os
from collections.abc import Sequence
from typing import Any

from vllm import LLM, RequestOutput, SamplingParams

from sidevocab.errors import SideVocabError
from sidevocab.generation.prompts import Prompt, encode_prompt
from sidevocab.pack import Pack
from sidevocab.serving.vllm.renderer import ServedPack, check_loaded


class Packs:
    """Loads packs into an `LLM` that was made with `ENGINE_OPTIONS`, and generates with them."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._loaded: dict[str | None, ServedPack] = {None: ServedPack(llm.renderer)}

    def load(self, source: Pack | str | os.PathLike[str], name: str, **options: bool) -> None:
        """Load a pack, or change nothing.

        Args:
            source: A pack, or its folder or Hub id.
            name: What to call it.
            **options: `exact`, `merge_terms`, `read_only`, `drafting` and `allow_other_weights`,
                as in `SideVocab.load`.

        Raises:
            SideVocabError: The name is taken, or the pack is damaged or for another base.
        """
        if name in self._loaded:
            raise SideVocabError(f"A pack named {name!r} is loaded already. Unload it first.")
        pack = source if isinstance(source, Pack) else Pack.from_pretrained(source)
        self._loaded[name] = served = ServedPack(self._llm.renderer, pack, **options)
        try:
            check_loaded(self._llm.collective_rpc("sidevocab_load", args=served.load_arguments))
        except BaseException:
            self.unload(name)
            raise

    def unload(self, name: str) -> None:
        """Remove a pack, and free its ids."""
        served = self._get(str(name))
        self._llm.collective_rpc("sidevocab_unload", args=(served.key,))
        self._loaded.pop(name).release()

    def generate(
        self,
        prompts: Sequence[Prompt],
        packs: str | Sequence[str | None] | None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """Continue each prompt under its own pack, in one batch.

        Args:
            prompts: Each is a text or a chat. Control tokens in a chat's messages are plain text.
            packs: One name for all prompts, or a list with one for each. None is the base.
            sampling_params: As for `LLM.generate`: one for all prompts, or a list.
            **options: Passed on to `LLM.generate`.

        Raises:
            SideVocabError: A pack isn't loaded, or the lists differ in length.
        """
        prompts = [prompts] if isinstance(prompts, str) else prompts
        names = [packs] * len(prompts) if isinstance(packs, str | None) else packs
        params: Any = sampling_params or self._llm.get_default_sampling_params()
        params = [params] * len(prompts) if isinstance(params, SamplingParams) else params
        if not len(prompts) == len(names) == len(params):
            raise SideVocabError("Give one pack and one SamplingParams, or one for each prompt.")
        served, inputs, settings = list(map(self._get, names)), [], []
        for pack, prompt, given in zip(served, prompts, params, strict=True):
            ids = encode_prompt(pack.tokenizer.packs, prompt)
            encoded, own = pack.request({"prompt_token_ids": ids}, given)
            inputs.append(encoded)
            settings.append(own)
        outputs = self._llm.generate(inputs, settings, **options)
        return [pack.reply(output) for pack, output in zip(served, outputs, strict=True)]

    def _get(self, name: str | None) -> ServedPack:
        if name not in self._loaded:
            raise SideVocabError(f"No pack named {name!r} is loaded.")
        return self._loaded[name]
