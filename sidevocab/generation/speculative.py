"""The speculative decoding loop: draft, verify in one pass, and choose tokens as `generate` would.

A draft never decides a token. It only says which logits to compute ahead, so every logits
processor, stopping criterion and streamer sees just what it would see without drafting.
"""

import copy
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers.generation as hf
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, DynamicCache, GenerationConfig, PreTrainedModel, cache_utils

from sidevocab.generation.drafts import (
    DraftSource,
    DraftSources,
    GumbelNoise,
    Node,
    Tree,
    TreeBuilder,
)
from sidevocab.generation.logits_processors import (
    BadWordsProcessor,
    PerRowProcessor,
    TermLogitsProcessor,
)
from sidevocab.generation.patching import package_of
from sidevocab.generation.planner import Costs, Planner
from sidevocab.generation.runner import Runner
from sidevocab.generation.verifier import DynamicVerifier, Verifier, can_branch
from sidevocab.model.view import ModelView
from sidevocab.pack.registry import PackRegistry
from sidevocab.pack.selection import Selection

logger = logging.getLogger(__name__)

_FEWEST_NEW_TOKENS = 4
_MAX_ROWS = 8  # A larger batch is bound by compute, and here its rows are processed one by one.

_PLAIN_INPUTS = frozenset(
    {"attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep", "tokenizer"}
)
# The sweep in tests/support/drafted_architectures.py finds these.
_ONE_TOKEN_AT_A_TIME = (
    *("cpmant", "dory", "kosmos_2_5_text_model", "openai-gpt", "prophetnet"),
    *("recurrent_gemma", "zamba", "zaya"),
)
_CROPPABLE_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.DummyLayer,  # It stores nothing, or shares another layer's keys and values.
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)

_CHECKED_PACKAGES = "torch", "transformers", "peft", "accelerate", "sidevocab"

# These keep no state between steps and ignore the other rows, so each row can go at its own pace.
# The repetition penalty alone has a setting for each row, which `_of_row` splits.
_ROW_BY_ROW = (
    *(BadWordsProcessor, PerRowProcessor, TermLogitsProcessor, hf.TemperatureLogitsWarper),
    *(hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.MinPLogitsWarper, hf.TypicalLogitsWarper),
    *(hf.RepetitionPenaltyLogitsProcessor, hf.NoRepeatNGramLogitsProcessor),
    *(hf.NoBadWordsLogitsProcessor, hf.SequenceBiasLogitsProcessor),
    *(hf.SuppressTokensLogitsProcessor, hf.SuppressTokensAtBeginLogitsProcessor),
    *(hf.MinLengthLogitsProcessor, hf.MinNewTokensLengthLogitsProcessor),
    *(hf.MaxLengthCriteria, hf.MaxTimeCriteria, hf.EosTokenCriteria, hf.StopStringCriteria),
)


class Row:
    """One sequence of a batch, which advances at its own pace.

    Args:
        ids: (1, length), its prompt, with any padding.
        processors: Its logits processors.
        criteria: When it stops.
        config: The call's settings.
        streamer: Is given each new token.

    Attributes:
        scores: The processed logits of each new token, if `config` asks for them.
        logits: The raw ones, likewise.
        path: The nodes of its last tree that were accepted.
    """

    def __init__(
        self,
        ids: Tensor,
        processors: hf.LogitsProcessorList,
        criteria: hf.StoppingCriteriaList,
        config: GenerationConfig,
        streamer: hf.BaseStreamer | None,
    ) -> None:
        self.ids, self.is_finished = ids, False
        self._processors, self._criteria = processors, criteria
        self._config, self._streamer = config, streamer
        is_dict = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if is_dict and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if is_dict and config.output_logits else None
        self.path: list[int] = []

    def start(
        self,
        view: ModelView,
        selection: Selection,
        source: DraftSource | None,
        prompt: Sequence[int],
        logits: Tensor,
        hidden: Tensor,
        seed: int | None = None,
    ) -> None:
        """Choose the first token, and get ready to draft.

        Args:
            view: The model.
            selection: The row's packs.
            source: Their drafter, if they draft.
            prompt: Its ids without padding.
            logits: (vocabulary,), the model's after the prompt. Later ones are cut to this width.
            hidden: (head width,), the input of the head there.
            seed: For sampling. By default it is drawn from the global generator.
        """
        config, self._width = self._config, len(logits)
        self._max_length = min(config.max_length, view.context_length or config.max_length)
        spans = [range(view.side_start), *(loaded.ids for loaded in selection.packs.values())]
        noise = GumbelNoise(self._width, spans, self.ids.device, seed) if config.do_sample else None
        self._noise, temperature = noise, config.temperature or 1.0
        self._builder = TreeBuilder(source, prompt, noise, temperature) if source else None
        self._choose(logits, hidden)

    def draft(self, size: int, *, branching: bool) -> Tree:
        """Return a tree of at most `size` nodes, which stays within the length limits."""
        depth = min(size, self._max_length - self.ids.shape[1]) - 1
        if self.is_finished or depth < 1 or not self._builder:
            return [Node(self._token)]
        return self._builder.build(self._hidden, size, depth, branching=branching)

    def follow(self, tree: Tree, logits: Tensor, hidden: Tensor) -> None:
        """Choose tokens until one isn't in the tree. The tensors have an entry for each node."""
        children = {(node.parent, node.token): i for i, node in enumerate(tree) if node.depth}
        self.path = []
        index: int | None = 0
        while index is not None and not self.is_finished:
            self.path.append(index)
            self._choose(logits[index], hidden[index])
            index = children.get((index, self._token))
        if self._builder and not self.is_finished:
            self._builder.observe(tree, logits[: len(tree), : self._width], self.path[-1])

    def _choose(self, raw_logits: Tensor, hidden: Tensor) -> None:
        logits = raw_logits[None, : self._width].to(self.ids.device, torch.float32, copy=True)
        scores = self._processors(self.ids, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        # Softmax first, so that scores that give no distribution are refused as they always are.
        best = (scores.log_softmax(1) + self._noise.pop() if self._noise else scores).max(1)
        if self._noise and best.values.isnan():
            raise RuntimeError("The logits leave no token to sample: they are all -inf, or NaN.")
        self.ids = torch.cat([self.ids, best.indices[:, None]], dim=1)
        self.is_finished = bool(self._criteria(self.ids, self.scores))
        if self._streamer is not None:
            self._streamer.put(best.indices.cpu())
        self._token, self._hidden = int(best.indices), hidden
        if self._builder:
            self._builder.append(self._token)


def step(rows: Sequence[Row], verifier: Verifier, planner: Planner) -> None:
    """Run one pass, which gives each unfinished row at least one token unless a hook edits it.

    Args:
        rows: The batch. Each row must have been started.
        verifier: The model, with the prompts in its cache.
        planner: Chooses the width of the pass.
    """
    runner = verifier.runner
    size = planner.tree_size if planner.should_draft and runner.takes_drafts() else 1
    trees = runner.without_user_hooks(
        lambda: [row.draft(size, branching=verifier.branching) for row in rows]
    )
    running = [tree for tree, row in zip(trees, rows, strict=True) if not row.is_finished]
    width = planner.choose(running, len(rows))
    logits, hidden = verifier.check([tree[:width] for tree in trees])
    if runner.is_edited and logits.shape[1] > 1:  # A hook has begun to edit, at a draft's position.
        verifier.keep([[] for _ in rows])
        return

    try:
        for index, row in enumerate(rows):
            row.follow(trees[index][:width], logits[index], hidden[index])
    finally:  # A streamer may raise to cancel, and a user's cache must not keep the drafts.
        verifier.keep([row.path for row in rows])
    if size > 1:
        accepted = sum(len(row.path) for row in rows) / len(running) - 1
        planner.record(running, len(rows), width, accepted)
    else:
        planner.rest()


class SpeculativeDecoding:
    """The `custom_generate` that replaces transformers' `_sample`, or falls back to it.

    Args:
        registry: The model and its packs.
    """

    def __init__(self, registry: PackRegistry) -> None:
        self._registry = registry
        self._sources = DraftSources()
        self._reasons_given: set[str] = set()

    def __reduce__(self) -> tuple[type["SpeculativeDecoding"], tuple[PackRegistry]]:
        """Leave the cached drafters out of a copy."""
        return SpeculativeDecoding, (self._registry,)

    def warn_once(self, reason: str) -> None:
        """Log why a call isn't drafted for, unless that has been logged. `reason` is a clause."""
        if reason not in self._reasons_given:
            self._reasons_given.add(reason)
            logger.warning("Generating without drafts, at the base's speed, because %s.", reason)

    def __call__(
        self,
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: hf.LogitsProcessorList,
        stopping_criteria: hf.StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: hf.BaseStreamer | None = None,
        **model_kwargs: Any,
    ) -> Tensor | hf.GenerateDecoderOnlyOutput:
        config = generation_config
        call = input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer
        if config.is_assistant or config.max_length - input_ids.shape[-1] < _FEWEST_NEW_TOKENS:
            return model._sample(*call, **model_kwargs)
        if reason := _obstacle_in_call(model, *call, model_kwargs):
            self.warn_once(reason)
            return model._sample(*call, **model_kwargs)

        runner = Runner(self._registry)
        verifier = DynamicVerifier(runner, len(input_ids), model_kwargs)
        logits, hidden = (x[:, -1] for x in verifier.prefill(input_ids, config))
        selections, mask = self._registry.rows, model_kwargs.get("attention_mask")
        is_real = torch.ones_like(input_ids) if mask is None else mask[:, -input_ids.shape[1] :]
        rows = []
        for index, ids in enumerate(input_ids):
            processors = hf.LogitsProcessorList(_of_row(logits_processor, index, len(input_ids)))
            row = Row(ids[None], processors, stopping_criteria, config, streamer)
            # A prompt's copies follow it in the batch.
            selection = selections[index * len(selections) // len(input_ids)]
            source = self._sources.of(selection, runner)
            prompt = ids[is_real[index].to(ids.device).bool()].tolist()
            row.start(runner.view, selection, source, prompt, logits[index], hidden[index])
            rows.append(row)

        def decode() -> None:
            planner = Planner(Costs.of(model), len(rows))
            while not all(row.is_finished for row in rows):
                step(rows, verifier, planner)

        verifier.while_checking(decode)
        if runner.is_edited:
            self.warn_once("a forward hook edits the model's inputs or outputs")
        if streamer is not None:
            streamer.end()

        pad_id = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
        sequences = pad_sequence([row.ids[0] for row in rows], True, pad_id)
        if not config.return_dict_in_generate:
            return sequences
        return hf.GenerateDecoderOnlyOutput(
            sequences=sequences, scores=rows[0].scores, logits=rows[0].logits, cache=verifier.cache
        )


def _of_row(
    processors: hf.LogitsProcessorList, row: int, rows: int
) -> Iterator[hf.LogitsProcessor]:
    """Yield the processors for one row alone, of a batch of so many."""
    for processor in processors:
        padding = getattr(processor, "prompt_ignore_length", None)
        if isinstance(processor, PerRowProcessor):
            yield from processor.rows[row * len(processor.rows) // rows]
        elif type(processor) is hf.RepetitionPenaltyLogitsProcessor and isinstance(padding, Tensor):
            own = copy.copy(processor)
            own.prompt_ignore_length = padding[row : row + 1]
            yield own
        else:
            yield processor


def _obstacle_in_call(
    model: PreTrainedModel,
    input_ids: Tensor,
    processors: hf.LogitsProcessorList,
    criteria: hf.StoppingCriteriaList,
    config: GenerationConfig,
    synced_gpus: bool,
    streamer: hf.BaseStreamer | None,
    model_kwargs: dict[str, Any],
) -> str | None:
    """Return why not to draft, as a clause, or None. The arguments are those of `_sample`."""
    if synced_gpus:
        return "the model is sharded over processes"
    if config.output_attentions or config.output_hidden_states:
        return "attentions or hidden states are asked for"
    reason = _obstacle_in_inputs(input_ids, model_kwargs)
    reason = reason or obstacle_in_model(model, config.max_length)
    if reason or len(input_ids) == 1:
        return reason

    if len(input_ids) > _MAX_ROWS:
        return f"the batch has over {_MAX_ROWS} rows"
    if not can_branch(model, model_kwargs):
        return "this model drafts for one row at a time, and the batch has more"
    if others := [step for step in (*processors, *criteria) if type(step) not in _ROW_BY_ROW]:
        return f"{type(others[0]).__name__} needs the rows of a batch in step"
    # Only with one does transformers stop each row by itself, and pad it.
    if not any(isinstance(criterion, hf.EosTokenCriteria) for criterion in criteria):
        return "the batch has no end token"
    has_own_cache = getattr(model_kwargs["cache"], "_is_user_defined", False)
    if streamer is not None or config.return_dict_in_generate or has_own_cache:
        return "a streamer, return_dict_in_generate or your own cache needs a batch's rows in step"
    return None


def _obstacle_in_inputs(input_ids: Tensor, model_kwargs: dict[str, Any]) -> str | None:
    given = {name for name, value in model_kwargs.items() if value is not None}
    if "mm_encoder_outputs" in given and not model_kwargs["mm_encoder_outputs"]:
        # A multimodal model on plain text, whose processor marks every token as text.
        marks = given & {"token_type_ids", "mm_token_type_ids"}
        given -= {"mm_encoder_outputs", *(name for name in marks if not model_kwargs[name].any())}
    if others := sorted(given - _PLAIN_INPUTS):
        return f"the call has {others[0]}, and only plain text is drafted"
    if input_ids.ndim != 2:
        return "the model reads more than one sequence of ids"
    cache: Cache = model_kwargs.get("cache")
    if not model_kwargs["use_cache"] or type(cache) is not DynamicCache or cache.offloading:
        return "the call has no plain DynamicCache"
    if odd := [layer for layer in cache.layers if type(layer) not in _CROPPABLE_LAYERS]:
        return f"the cache's {type(odd[0]).__name__} can't be rolled back"
    return None


def obstacle_in_model(model: PreTrainedModel, max_length: int) -> str | None:
    """Return why a pass over several tokens may not give what a pass over each would, or None."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if any(
        kind.get("rope_type") in ("dynamic", "longrope")
        and max_length
        > kind.get("original_max_position_embeddings", config.max_position_embeddings)
        for kind in (rope, *rope.values())  # Some models have settings for each kind of layer.
        if isinstance(kind, dict)
    ):
        return "the model's RoPE would rescale at this length"
    if model.training:
        return "the model is in training mode"
    if config.model_type in _ONE_TOKEN_AT_A_TIME:
        return f"{config.model_type} models take one new token in a pass"
    # Drafted passes skip this method. Other code may rely on it, as peft's learned prompts do.
    if package_of(model.prepare_inputs_for_generation) != "transformers" or model.is_remote_code():
        return "the model prepares its inputs with code from outside transformers"
    for name, module in model.named_modules():
        if module._compiled_call_impl or hasattr(module.forward, "_torchdynamo_orig_callable"):
            return "the model is compiled"
        # Steering libraries wrap a block, and unlike a hook's, those edits can't be seen.
        is_block = module is not model and any(module.children())
        if is_block and package_of(module.forward) not in _CHECKED_PACKAGES:
            return f"{name} runs code from outside transformers"
    return None
