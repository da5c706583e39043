"""Having transformers' fill-mask pipeline name a term as it was listed."""

from collections.abc import Callable
from typing import Any

from sidevocab.integrations.library import LibraryIntegration, LibraryPatches
from sidevocab.tokenization.tokenizer import PackTokenizer

_patches = LibraryPatches()


class PipelineIntegration(LibraryIntegration):
    """Keeps the patch in place. Decoding follows the base, which spaces out Chinese characters."""

    patches = _patches


@_patches.around("transformers.pipelines.fill_mask", "FillMaskPipeline.postprocess")
def _postprocess(original: Callable[..., Any], pipeline: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(pipeline, *args, **kwargs)
    if isinstance(pipeline.tokenizer, PackTokenizer):
        backend = pipeline.tokenizer.backend_tokenizer
        by_mask = result if result and isinstance(result[0], list) else [result]
        for guess in (guess for guesses in by_mask for guess in guesses):
            if guess["token"] >= backend.side_start:
                space = " " * guess["token_str"].startswith(" ")
                guess["token_str"] = space + backend.entry(guess["token"])[0].text
    return result
