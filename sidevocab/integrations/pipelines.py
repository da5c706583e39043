"""Having transformers' pipelines name a term as it was listed, and tag it once."""

from collections.abc import Callable
from typing import Any

from sidevocab.integrations.library import LibraryIntegration, LibraryPatches
from sidevocab.tokenization.tokenizer import PackTokenizer

_patches = LibraryPatches()


class PipelineIntegration(LibraryIntegration):
    """Keeps the patches in place."""

    patches = _patches


@_patches.around("transformers.pipelines.fill_mask", "FillMaskPipeline.postprocess")
def _postprocess(original: Callable[..., Any], pipeline: Any, *args: Any, **kwargs: Any) -> Any:
    """Decoding follows the base, which spaces out Chinese characters."""
    result = original(pipeline, *args, **kwargs)
    if isinstance(pipeline.tokenizer, PackTokenizer):
        backend = pipeline.tokenizer.backend_tokenizer
        by_mask = result if result and isinstance(result[0], list) else [result]
        for guess in (guess for guesses in by_mask for guess in guesses):
            if guess["token"] >= backend.side_start:
                space = " " * guess["token_str"].startswith(" ")
                guess["token_str"] = space + backend.entry(guess["token"])[0].text
    return result


@_patches.around(
    "transformers.pipelines.token_classification", "TokenClassificationPipeline.gather_pre_entities"
)
def _gather_pre_entities(
    original: Callable[..., Any],
    pipeline: Any,
    sentence: str,
    input_ids: Any,
    *args: Any,
    **kw: Any,
) -> Any:
    """Leave out meaning ids, each of which would be an entity with no text."""
    entities = original(pipeline, sentence, input_ids, *args, **kw)
    if not isinstance(pipeline.tokenizer, PackTokenizer):
        return entities
    expand = pipeline.tokenizer.backend_tokenizer.expand
    return [entity for entity in entities if expand([input_ids[entity["index"]]])]
