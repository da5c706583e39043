"""What a worker keeps on its device: the base, and each pack's embeddings, head and drafter."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel
from vllm import SamplingParams
from vllm.config import ModelConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.tokenizers import cached_tokenizer_from_config

from sidevocab.errors import PackError, UnsupportedModelError
from sidevocab.generation.drafts import NOISE_WEIGHT, DraftSource
from sidevocab.generation.logits_processors import TermLogitsProcessor
from sidevocab.model.architectures import id_readers
from sidevocab.model.drafter import UNSEEN, Places, extend_matches
from sidevocab.model.head import LinearHead, SideEmbeddings, fold_anchors
from sidevocab.model.hooks import cloned_embeddings
from sidevocab.model.loading import class_named, load_config
from sidevocab.model.view import LogitScale, ModelView
from sidevocab.pack import Pack
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.selection import LoadedPack, LoadOptions, Selection
from sidevocab.serving.vllm import NAME
from sidevocab.tokenization.term_index import TermIndex
from sidevocab.tokenization.tokenizer import PackTokenizer

_PROBED_IDS = 64
_TOLERANCE = 0.05  # Quantising a head to 8 bits moves its logits by less.

_WINDOW = 2048  # How many of the latest tokens a draft may copy from.
_PLACES_AT_ONCE = 2**17
_IDS_AT_ONCE = 4096
_NONE = -1

Pick = Callable[[Tensor, int], Tensor]
"""Samples an id from logits (batch, all ids), with the Gumbel noise of a future step."""


class Base:
    """vLLM's model, whose weights are fused and sharded, and a transformers model of its files.

    Packs are checked and unpacked against transformers' model, which is never run.

    Args:
        model: vLLM's model, with its weights loaded.
        config: Its settings.
        files: The safetensors files that it was loaded from.
        device: Where it is.

    Attributes:
        view: transformers' model. Its weights are memory-mapped, so they take no extra memory.
        head: Its output head.
        scale: What vLLM's model does to the logits after its head.

    Raises:
        UnsupportedModelError: Side ids wouldn't act in vLLM's model as they do in transformers'.
    """

    def __init__(
        self, model: nn.Module, config: ModelConfig, files: Iterable[str], device: torch.device
    ) -> None:
        self.model, self.device, self.dtype = model, device, config.dtype
        self.width: int = config.get_vocab_size()
        mapped = _mapped(load_config(config.model, config.revision, token=config.hf_token), files)
        self.view = view = ModelView(mapped, cached_tokenizer_from_config(config))
        if not (view.is_causal and view.head):
            raise view.refusal("vLLM serves packs only on causal language models")
        if id_readers(mapped):
            raise view.refusal("in vLLM, its second table of token ids would get no side ids")
        if view.embedding.weight.is_meta or view.head.weight.is_meta:
            raise view.refusal("its files hold no plain embedding and head")
        view.embedding.to(self.dtype)  # One that scales its output rounds in its own precision.
        bias = view.head.bias if view.head.bias is not None else torch.zeros(view.head_size)
        self.head = LinearHead(view.head.weight, bias)
        steps = (module for module in model.modules() if isinstance(module, LogitsProcessor))
        self.scale = next((LogitScale(step.scale, step.soft_cap) for step in steps), LogitScale())
        self.fingerprint = BaseFingerprint.of(view)
        self.tokenizer = PackTokenizer.over(view.tokenizer, view.side_start)
        self._check_same_embedding_and_head()

    def embed(self, ids: Tensor) -> Tensor:
        """Return the base's input embeddings: (ids,) -> (ids, width). Others are read as id 0."""
        if not len(ids):  # An empty all-reduce can fail under tensor parallelism.
            return ids.new_zeros(0, self.view.embedding.embedding_dim, dtype=self.dtype)
        is_known = (ids >= 0) & (ids < self.view.embedding.num_embeddings)
        embeddings: Tensor = self.model.embed_input_ids(ids * is_known)  # type: ignore[operator]
        return embeddings

    def logits(self, states: Tensor) -> Tensor:
        """Return fp32 logits with every side id masked: (rows, width) -> (rows, all ids)."""
        own = self.model.compute_base_logits(states)  # type: ignore[operator]
        logits = own.new_empty(len(own), self.width, dtype=torch.float32)
        logits[:, : own.shape[1]], logits[:, own.shape[1] :] = own, -torch.inf
        return logits

    @torch.inference_mode()
    def _check_same_embedding_and_head(self) -> None:
        """Check that both models embed and score some ids alike, as packs rely on that."""
        ids = torch.linspace(0, self.view.token_count - 1, _PROBED_IDS).long()
        head = self.head.at(ids)
        states = torch.randn(8, self.view.head_width, generator=torch.Generator().manual_seed(0))
        logits = self.logits(states.to(self.device, self.dtype))[:, ids]
        for name, expected, actual in [
            ("embedding", self.view.embed(ids), self.embed(ids.to(self.device))),
            ("head", self.scale(states @ head.weight.T + head.bias), logits),
        ]:
            is_alike = actual.shape == expected.shape
            if not (is_alike and (actual.cpu() - expected).norm() <= _TOLERANCE * expected.norm()):
                raise self.view.refusal(f"its {name} differs between vLLM and transformers")


class ChainDrafter:
    """Drafts a chain for each of many sequences at once, without a host-device sync.

    So it has tensors where `TreeBuilder` has dictionaries. It keeps no state for a sequence, so it
    also works for a prompt from the prefix cache.

    Args:
        base: The model.
        selection: The pack whose drafter to use.
        embed: Gives the input embeddings of ids, with the pack's.
        outputs: (ids, width), the drafter's output embedding of each id, if already computed.
    """

    def __init__(
        self,
        base: Base,
        selection: Selection,
        embed: Callable[[Tensor], Tensor],
        outputs: Tensor | None = None,
    ) -> None:
        self._source = source = DraftSource(selection, embed, base.device)
        self._embed, self._width = embed, base.width
        every_id = range(selection.id_stop)
        if outputs is None:
            chunks = (every_id[first : first + _IDS_AT_ONCE] for first in every_id[::_IDS_AT_ONCE])
            outputs = torch.cat([source.output_embeddings(ids).to(base.dtype) for ids in chunks])
        self.outputs = outputs
        self._phrases = source.tokens.new_tensor([_NONE, *source.phrases])

        # `DraftSource.input_embeddings` and `as_generated`, as lookup tables.
        generated = [source.as_generated([token_id]) for token_id in every_id]
        tensor = source.tokens.new_tensor
        self._last_subwords = tensor([source.forms.get(i, [i])[-1] for i in every_id])
        self._subwords = tensor([token for run in generated for token in run])
        self._lengths = tensor(list(map(len, generated)))
        self._ends = self._lengths.cumsum(0)
        self._longest = max(map(len, generated))

    def window(self, length: int) -> tuple[int, int]:
        """Return the copy window for sequences of `length` ids, and how many to draft at once."""
        size = min(len(self._phrases) + length * self._longest, _WINDOW)
        return size, _PLACES_AT_ONCE // size

    def draft(
        self, states: Tensor, ids: Tensor, temperatures: Tensor, pick: Pick, count: int
    ) -> Tensor:
        """Return `count` ids for each sequence: (rows, count).

        Args:
            states: (rows, head width), the hidden state from which each last id was sampled.
            ids: (rows, window), each sequence's latest ids, left-padded with -1.
            temperatures: (rows,), the sampling temperatures.
            pick: The sampler.
            count: The length of a chain.
        """
        source, ids = self._source, self._as_generated(ids)
        is_unseen, places = ids[:, None] == _NONE, Places.before_end(ids, self.outputs[ids].float())
        slot_ids = torch.cat([source.tokens.expand(len(ids), -1), ids.clamp(min=0)], dim=1)
        # This weighs the drafter's guess against the noise as `TreeBuilder` does.
        scale = 1 / (NOISE_WEIGHT * temperatures.clamp(min=0.01))

        state, chain = source.drafter.first_state(states)[:, None], [ids[:, -1]]
        for level in range(count):
            read = self._last_subwords[chain[-1]]
            inputs = source.drafter.input_embeddings(read, self._embed(read))[:, None]
            seen = places._replace(matches=places.matches.masked_fill(is_unseen, UNSEEN))
            state, *logits = source.drafter(state, inputs, seen, source.head)
            by_slot = torch.cat(logits, dim=2).softmax(2)[:, 0, :-1]
            masses = by_slot.new_zeros(len(ids), self._width).scatter_add_(1, slot_ids, by_slot)
            chain.append(pick(masses.log_().mul_(scale[:, None]), level))
            matches = extend_matches(places.matches, ids, chain[-1][:, None])
            places = places._replace(matches=matches)
        return torch.stack(chain[1:], dim=1)

    def _as_generated(self, ids: Tensor) -> Tensor:
        """Apply `DraftSource.as_generated` to each sequence, keeping the last tokens that fit.

        The source's phrases come before the text, and -1 before those.
        """
        is_known = (ids >= 0) & (ids < len(self._lengths))
        ids = ids * is_known
        ends = (self._lengths[ids] * is_known).cumsum(1)
        places = ends[:, -1:] + torch.arange(-ids.shape[1], 0, device=ids.device)
        owners = torch.searchsorted(ends, places, right=True).clamp(max=ids.shape[1] - 1)
        subwords = self._ends[ids.gather(1, owners)] + places - ends.gather(1, owners)
        phrases = self._phrases[(places + len(self._phrases)).clamp(0, len(self._phrases) - 1)]
        return torch.where(places >= 0, self._subwords[subwords.clamp(min=0)], phrases)


@dataclass(frozen=True, eq=False)
class Head:
    """What a pack does to the logits of a request, and how it drafts.

    Attributes:
        columns: (columns,) The ids that it scores: side ids, and base tokens that it trained.
        linear: Their output embeddings and biases, with their anchors' folded in.
        pointer: Its copy mechanism, as `TermLogitsProcessor.correct`, if it has one.
        drafter: Its drafter, unless the pack is loaded without.
    """

    columns: Tensor
    linear: LinearHead
    pointer: Callable[..., Tensor] | None
    drafter: ChainDrafter | None

    def logits(self, states: Tensor) -> Tensor:
        """Return the logits of `columns`, before any scale: (rows, width) -> (rows, columns)."""
        return functional.linear(states, self.linear.weight).float() + self.linear.bias


class DevicePack:
    """One pack at its ids. It is immutable, so a running request can keep it after an unload.

    Args:
        base: The model, which the caller has checked to be the pack's.
        pack: The pack.
        options: How it is used.
        first_id: Where its ids start.

    Attributes:
        embed: Takes ids and the base's embeddings of them, and puts the pack's in their places.
        longest: The most base tokens that one of its ids stands for.
    """

    def __init__(self, base: Base, pack: Pack, options: LoadOptions, first_id: int) -> None:
        view, encoder = base.view, base.tokenizer.backend_tokenizer.base_encoder
        index = TermIndex(options.terms_of(pack), first_id, encoder)
        side = cloned_embeddings(view, []) if options.exact else pack.fold(view)
        side = side.for_head(view.head_width, base.scale.factor)
        if not side.fit_in(base.dtype):
            raise PackError("The pack's weights overflow. Get a fresh copy, or build it again.")

        # An id that isn't this pack's has the slot -1.
        slots = torch.full((base.width,), -1, dtype=torch.int32)
        slots[index.ids.start : index.ids.stop] = torch.arange(len(index.ids))
        slots[list(index.aliases.values())] = slots[list(index.aliases)]
        # Not a method, since a cycle through the drafter would keep the memory after an unload.
        embed = partial(_embed, side.inputs.to(base.device, base.dtype), slots.to(base.device))
        self.embed = embed

        self._extra_subwords = np.zeros(base.width, dtype=np.int32)
        for token_id, (_, form) in index.entries.items():
            self._extra_subwords[token_id] = max(len(form) - 1, 0)
        self.longest = 1 + int(self._extra_subwords.max())

        def selected(use: LoadOptions) -> Selection:
            side_ids = range(view.side_start, base.width)
            return Selection({NAME: LoadedPack(pack, index, use, [])}, side_ids, base.device)

        def embed_all(ids: Tensor) -> Tensor:
            return embed(ids, base.embed(ids))

        selection = selected(options)
        drafter = ChainDrafter(base, selection, embed_all) if options.drafting else None
        self._head = self._read_only_head = _head(base, selection, side, drafter)
        if selection.logit_mask.spans:
            selection = selected(options.model_copy(update={"read_only": True}))
            drafter = drafter and ChainDrafter(base, selection, embed_all, drafter.outputs)
            self._read_only_head = _head(base, selection, side, drafter)

    def extra_subwords(self, ids: list[int]) -> int:
        """Return how many more base tokens than ids there are in `ids`."""
        return int(self._extra_subwords[ids].sum())

    def head_for(self, params: SamplingParams) -> Head:
        """Return its head, or a read-only one for grammars and bad words, which use base tokens."""
        is_read_only = bool(params.structured_outputs or params.bad_words)
        return self._read_only_head if is_read_only else self._head


PACKS: dict[str, DevicePack] = {}
"""This worker's packs, by the key that a request carries."""


def pack_of(params: SamplingParams | None) -> DevicePack | None:
    """Return the pack that a request is for, if any."""
    key = (params.extra_args or {}).get(NAME) if params else None
    return PACKS.get(key) if isinstance(key, str) else None


def _mapped(config: PreTrainedConfig, files: Iterable[str]) -> PreTrainedModel:
    """Return a model with the weights that the files hold unchanged. The rest stay on `meta`."""
    model_class = class_named((config.architectures or ["?"])[0])
    if model_class is None:
        raise UnsupportedModelError(f"transformers has no class for {config.architectures}.")
    with init_empty_weights(include_buffers=False):
        model = model_class(config)
    wrappers = "model", "language_model", model.base_model_prefix

    def plain(key: str) -> tuple[str, ...]:
        return tuple(part for part in key.split(".") if part not in wrappers)

    saved = {plain(key): weight for file in files for key, weight in load_file(file).items()}
    found = {
        key: weight
        for key, empty in model.named_parameters()
        if (weight := saved.get(plain(key))) is not None
        and weight.shape == empty.shape
        and weight.is_floating_point()
        and weight.element_size() > 1
    }
    model.load_state_dict(found, strict=False, assign=True)
    model.tie_weights()
    return model.eval().requires_grad_(False)


def _embed(table: Tensor, slots: Tensor, ids: Tensor, of_base: Tensor) -> Tensor:
    own = slots[ids]
    return torch.where(own[:, None] >= 0, table[own], of_base) if len(table) else of_base


def _head(
    base: Base, selection: Selection, side: SideEmbeddings, drafter: ChainDrafter | None
) -> Head:
    loaded = selection.packs[NAME]
    index, device = loaded.term_index, base.device
    slots = loaded.is_generated.nonzero()[:, 0]
    ids = [index.ids[slot] for slot in slots.tolist()]
    columns = torch.tensor([index.aliases.get(i, i) for i in ids], dtype=torch.long, device=device)
    own = LinearHead(side.outputs[slots], side.bias[slots])
    linear = fold_anchors(base.head, own, side.anchors[slots])
    linear = LinearHead(linear.weight.to(device, base.dtype), linear.bias.to(device))
    pointer = TermLogitsProcessor(selection, device).correct if selection.pointer else None
    return Head(columns, linear, pointer, drafter)
