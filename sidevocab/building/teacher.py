"""The teacher: a private, frozen copy of the base model, set up for training to be fast."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from sidevocab.evaluation.inference import sample_top_k
from sidevocab.model.architectures import start_token_id
from sidevocab.model.head import LinearHead
from sidevocab.model.patches import as_one_matrix
from sidevocab.model.view import ModelView

_DISTILLATION_DEPTH = 0.55  # Shallower layers distil much worse, and deeper ones little better.
_ENCODER_LAYERS = 6  # An encoder is distilled at this many depths, up to its last.
_LENGTH_MULTIPLE = 16  # Few distinct shapes keep the matrix kernels' caches warm.
_ENCODER_LENGTH_MULTIPLE = 4  # Its windows are too short for more padding.
_ASSUMED_CONTEXT = 512
_SPARE_POSITIONS = 4  # For a masked model's special tokens, and RoBERTa's offset.

_LOGITS_AT_ONCE = 2048
_POSITION_MULTIPLE = 32

_PLAIN_ATTENTION = "sidevocab_cpu"
_QUERIES_AT_ONCE = 256

_RANDOM_WINDOWS = 16
_RANDOM_WINDOW_TOKENS = 30
_RESAMPLING_RATE = 0.35
_RESAMPLING_ROUNDS = 5
_BURN_IN_ROUNDS = 2  # Until then the text is noise to the model, and side logits stay low.


class HiddenStates(NamedTuple):
    """The hidden states of several windows, end to end and without padding. Each is (tokens, ...).

    Attributes:
        middle: Those to distil on. An encoder has those of several layers side by side.
        final: The input of the head, or the encoder's output if it has no head of its own.
    """

    middle: Tensor
    final: Tensor


class SideInputs(NamedTuple):
    """What the model reads for each side id of a batch, in order.

    Attributes:
        embeddings: (side ids, width), the input embeddings.
        stand_ins: (side ids,), the base ids for other tables, such as Gemma 4's per-layer ones.
    """

    embeddings: Tensor
    stand_ins: Tensor


class _StopForward(Exception):
    """Leaves a forward pass once the states that were asked for are there."""


def training_device(view: ModelView) -> torch.device:
    """Return the model's device, or an accelerator if there is one and the model is on the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator if accelerator and view.device.type == "cpu" else view.device


class FrozenModel:
    """Runs a copy of the base, as the teacher or, given side embeddings, as the student.

    The copy shares the user's weights where their dtype and device suit. The user's model is never
    changed.

    Args:
        view: The base model and its tokenizer.
        dtype: What the copy computes in.
        checkpointing: Recompute each layer's activations in the backward pass, to save memory.
    """

    def __init__(self, view: ModelView, dtype: torch.dtype, *, checkpointing: bool = False) -> None:
        self.device, self.dtype = training_device(view), dtype
        target = self.device if self.device != view.device else None
        shared = {id(p): _frozen(p, dtype, target) for p in view.model.parameters()}
        self.model = copy.deepcopy(view.model, shared).eval()
        if target:
            self.model.to(target)
        self.view = ModelView(self.model, view.tokenizer)
        self.view.sentence_module = view.sentence_module
        self._pad_id = min(view.tokenizer.pad_token_id or 0, view.token_count - 1)
        self._needs_padding_mask = not view.is_causal  # A causal model can't see what comes last.

        self._has_own_head = view.is_causal or view.is_masked
        self._body = self.model if self._has_own_head else self.view.encoder
        self._embeddings, layers = self.view.embeddings, self._layers()
        if view.is_causal:
            self._middle_layers = layers[: round(_DISTILLATION_DEPTH * len(layers))][-1:]
        else:
            self._middle_layers = layers[:: -max(1, len(layers) // _ENCODER_LAYERS)]
        for layer in layers if checkpointing else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        if self.device.type == "cpu":
            use_plain_attention(self.model)
        if self._has_own_head:
            self.head.module.register_forward_pre_hook(as_one_matrix)

    @cached_property
    def head(self) -> "BaseHead":
        """The head of a causal or a masked model."""
        return BaseHead(self.view)

    @property
    def max_window_tokens(self) -> int:
        """The most tokens of text that fit in the model's context."""
        spare = 0 if self.view.is_causal else _SPARE_POSITIONS
        return (self.view.context_length or _ASSUMED_CONTEXT) - spare

    def autocast(self) -> torch.autocast:
        """Return a context in which fp32 side weights compute in the copy's dtype."""
        enabled = self.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)

    def states(
        self, windows: Sequence[Tensor], side: SideInputs | None = None, *, final: bool = True
    ) -> HiddenStates:
        """Run one batch, and return the hidden states at every token.

        Args:
            windows: The ids of each sequence, unpadded.
            side: The inputs for the side ids among them, if there are any.
            final: If False, stop at the middle layer and return its states in both places.
        """
        ids, is_real = self._pad(windows)
        attention_mask = is_real.to(ids) if self._needs_padding_mask else torch.ones_like(ids)
        is_side = ids >= self.view.side_start
        if side:
            # RoBERTa numbers positions by what isn't padding, so no stand-in may be the pad token.
            stand_ins = side.stand_ins.where(side.stand_ins != self._pad_id, int(self._pad_id == 0))
            ids = ids.masked_scatter(is_side, stand_ins.to(ids))
        middle: list[Tensor] = []
        last: list[Tensor] = []

        def insert_side_embeddings(module: nn.Module, args: object, output: Tensor) -> Tensor:
            return output.index_put((is_side,), side.embeddings.to(output)) if side else output

        def capture_middle(
            module: nn.Module, args: object, output: Tensor | Sequence[Tensor]
        ) -> None:
            middle.append(output if isinstance(output, Tensor) else output[0])
            if not final:
                raise _StopForward

        def capture_final(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            last.append(args[0])
            raise _StopForward

        with ExitStack() as hooks, suppress(_StopForward):
            for embedding in self._embeddings:
                hooks.enter_context(embedding.register_forward_hook(insert_side_embeddings))
            for layer in self._middle_layers:
                hooks.enter_context(layer.register_forward_hook(capture_middle))
            if self._has_own_head:
                hooks.enter_context(self.head.module.register_forward_pre_hook(capture_final))
            uncached = {"use_cache": False} if self._has_own_head else {}
            last.append(self._body(input_ids=ids, attention_mask=attention_mask, **uncached)[0])

        def real(states: Tensor) -> Tensor:
            # Some models pad further, to a whole number of attention windows.
            return states[:, : ids.shape[1]][is_real].to(self.device)

        return HiddenStates(
            torch.cat(list(map(real, middle or last)), 1), real((last or middle)[0])
        )

    def states_before(
        self, windows: Sequence[Tensor], side: SideInputs | None = None, *, final: bool = True
    ) -> HiddenStates:
        """Like `states`, but return those from which a causal model predicts each token."""
        start = start_token_id(self.view.tokenizer)
        shifted = [functional.pad(window[:-1], (1, 0), value=start) for window in windows]
        return self.states(shifted, side, final=final)

    def _pad(self, windows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the ids as one batch, and a mask of those that aren't padding."""
        ids = nn.utils.rnn.pad_sequence(list(windows), batch_first=True, padding_value=self._pad_id)
        longest = ids.shape[1]
        multiple = _ENCODER_LENGTH_MULTIPLE if self._needs_padding_mask else _LENGTH_MULTIPLE
        padded = longest + -longest % multiple
        padded = min(padded, self.view.context_length or padded)
        ids = functional.pad(ids, (0, padded - longest), value=self._pad_id)
        lengths = torch.tensor([len(window) for window in windows])
        return ids.to(self.device), torch.arange(padded) < lengths[:, None]

    def _layers(self) -> Sequence[nn.Module]:
        """Return the stack of layers. ALBERT has none, so its final states stand in."""
        stacks = [module for module in self._body.modules() if isinstance(module, nn.ModuleList)]
        config = self.model.config
        config = config if config.is_encoder_decoder else config.get_text_config()
        count = getattr(config, "num_hidden_layers", None)
        return next((list(stack) for stack in stacks if len(stack) == count), [])


def _frozen(weight: nn.Parameter, dtype: torch.dtype, device: torch.device | None) -> nn.Parameter:
    is_plain = type(weight) is nn.Parameter and weight.is_floating_point()
    if not is_plain or weight.element_size() == 1:
        return weight  # Quantised.
    return nn.Parameter(weight.detach().to(device=device, dtype=dtype), requires_grad=False)


class BaseHead:
    """Computes logits and losses from final hidden states, a slice of the vocabulary at a time.

    Its logits may differ from the model's by a constant at each position, as softmax allows.

    Attributes:
        module: The model's own head.
        scale: What the model does to its logits after the head.
    """

    def __init__(self, view: ModelView) -> None:
        if view.head is None or view.head.weight.is_meta:
            raise view.refusal("training needs its output head in memory")
        if not _is_linear(view.head):
            raise view.refusal("training needs a head that is a plain matrix product")
        self.module = view.head
        self.scale = view.measure_logit_scale()
        self._view = view

    @cached_property
    def linear(self) -> LinearHead:
        """A copy of its weight and bias, before `scale`."""
        weight, bias = self.module.weight.detach().to(self._view.device), self._view.head_bias
        # Centring keeps bf16 precise where all logits are far from 0, as GPT-2's are.
        return LinearHead(
            weight if self.scale.cap else weight - weight.mean(0),
            weight.new_zeros(len(weight)) if bias is None else bias.detach().to(weight),
        )

    def logits(self, hidden: Tensor, ids: Tensor | slice = slice(None)) -> Tensor:
        """Return the logits of `ids`, or all, at a few positions: (n, width) -> (n, ids)."""
        return self._logits(hidden, self.linear.weight[ids], self.linear.bias[ids])

    def logits_of(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """Return the logit of one id at each position: (n, width), (n,) -> (n,)."""
        chosen = self.linear.at(ids)
        return self.scale((hidden.float() * chosen.weight).sum(-1) + chosen.bias)

    def nll(self, hidden: Tensor, ids: Tensor, log_normalizer: Tensor | None = None) -> Tensor:
        """Return the loss on `ids` among base tokens alone: (n, width), (n,) -> (n,)."""
        total = self.log_normalizer(hidden) if log_normalizer is None else log_normalizer
        return total - self.logits_of(hidden, ids.to(hidden.device))

    def log_normalizer(self, hidden: Tensor) -> Tensor:
        """Return the log-sum-exp of all base logits: (n, width) -> (n,).

        Gradients reach `hidden`. They are summed slice by slice, so no logits are kept for the
        backward pass.
        """
        states = functional.pad(hidden.detach(), (0, 0, 0, -len(hidden) % _POSITION_MULTIPLE))
        total = states.new_full((len(states), 1), -torch.inf, dtype=torch.float32)
        gradient = torch.zeros_like(states, dtype=torch.float32)
        weights = self.linear.weight.split(_LOGITS_AT_ONCE)
        for weight, bias in zip(weights, self.linear.bias.split(_LOGITS_AT_ONCE), strict=True):
            logits = self._logits(states, weight, bias)
            cap_slope = 1 - (logits / self.scale.cap) ** 2 if self.scale.cap else None
            peak = logits.amax(-1, keepdim=True)
            masses = logits.sub_(peak).exp_()
            previous, total = total, total.logaddexp(peak + masses.sum(-1, keepdim=True).log())
            if hidden.requires_grad:
                masses = masses if cap_slope is None else masses * cap_slope
                slice_gradient = (masses.to(weight) @ weight) * (peak - total).exp()
                gradient = gradient * (previous - total).exp() + slice_gradient
        # Its value is zero, but it carries the gradient that the loop computed without a graph.
        carrier = ((hidden - hidden.detach()).float() * gradient[: len(hidden)]).sum(-1)
        return total[: len(hidden), 0] + self.scale.factor * carrier

    def expected_counts(self, hidden: Tensor, log_normalizer: Tensor, ids: Tensor) -> Tensor:
        """Return the probability of each of `ids`, summed over the positions."""
        counts = []
        for part in ids.split(_LOGITS_AT_ONCE):
            logits = self.logits(hidden, part)
            counts.append((logits - log_normalizer[:, None]).exp().sum(0))
        return torch.cat(counts)

    def _logits(self, hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self.scale(functional.linear(hidden, weight, bias).float())


@torch.no_grad()
def _is_linear(head: nn.Linear) -> bool:
    """Check that a subclass does nothing more, as Dory's does by scaling each token's logit."""
    if type(head) is nn.Linear:
        return True
    probe = head.weight[:2].contiguous()
    plain = functional.linear(probe, head.weight, head.bias).float()
    return bool((head.forward(probe) - plain).norm() <= 0.02 * plain.norm())


@torch.no_grad()
def out_of_domain_states(frozen: FrozenModel, generator: torch.Generator) -> Tensor:
    """Return states at masks, (masks, width), as a masked model resamples random tokens.

    A side head that has seen only the domain gives its highest logits where the states are least
    like it. Training on these keeps such logits low, with no need for out-of-domain text.
    """
    tokenizer, mask_id = frozen.view.tokenizer, frozen.view.tokenizer.mask_token_id
    plain_ids = torch.tensor(
        sorted(set(range(frozen.view.token_count)) - set(tokenizer.all_special_ids))
    )
    # One mask between the special tokens is stretched to a window, and filled with random tokens.
    one_mask = torch.tensor(tokenizer.encode(tokenizer.mask_token))
    length = min(_RANDOM_WINDOW_TOKENS, frozen.max_window_tokens)
    template = one_mask.repeat_interleave(torch.where(one_mask == mask_id, length, 1))
    is_text = (template == mask_id).expand(_RANDOM_WINDOWS, -1)
    random_ids = plain_ids[torch.randint(len(plain_ids), is_text.shape, generator=generator)]
    ids = random_ids.where(is_text, template)

    states = []
    for _ in range(_RESAMPLING_ROUNDS):
        is_masked = is_text & (torch.rand(ids.shape, generator=generator) < _RESAMPLING_RATE)
        hidden = frozen.states(list(ids.masked_fill(is_masked, mask_id))).final[is_masked.flatten()]
        states.append(hidden)
        logits = frozen.head.logits(hidden).cpu()[:, plain_ids]
        ids[is_masked] = plain_ids[sample_top_k(logits, generator)]
    return torch.cat(states[_BURN_IN_ROUNDS:])


def use_plain_attention(model: PreTrainedModel) -> None:
    """Replace SDPA with two matrix products, if the model needs nothing more.

    In bf16, torch's fused CPU kernel is several times slower than that at most lengths.
    """
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        AttentionInterface.register(_PLAIN_ATTENTION, _attend)
        AttentionMaskInterface.register(_PLAIN_ATTENTION, AttentionMaskInterface()["eager"])
        model.set_attn_implementation(_PLAIN_ATTENTION)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **kwargs: object,
) -> tuple[Tensor, None]:
    """Attend as transformers' eager attention does. Inputs are (batch, heads, length, width)."""
    scaled, blocks = query * (scaling or query.shape[3] ** -0.5), []
    for start in range(0, query.shape[2], _QUERIES_AT_ONCE):
        rows = slice(start, start + _QUERIES_AT_ONCE)
        mask = None if attention_mask is None else attention_mask[:, :, rows, : key.shape[2]]
        seen = key.shape[2]
        if mask is not None and rows.stop < query.shape[2]:  # Skip keys that no query here sees.
            seen = int((mask.flatten(0, 2).amax(0) == 0).nonzero().max()) + 1
            mask = mask[..., :seen]
        blocks.append(_attend_block(scaled[:, :, rows], key[:, :, :seen], value[:, :, :seen], mask))
    return torch.cat(blocks, dim=1), None


def _attend_block(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Return the outputs of some scaled queries: (batch, queries, heads, width)."""
    length, kv = query.shape[2], key.shape[1]
    # Heads that share keys are stacked along the queries, so the keys need no copies.
    stacked = rearrange(query, "b (kv group) q d -> b kv (group q) d", kv=kv)
    scores = rearrange(stacked @ key.mT, "b kv (group q) k -> b (kv group) q k", q=length)
    if mask is not None:
        scores += mask
    weights = rearrange(scores.softmax(-1), "b (kv group) q k -> b kv (group q) k", kv=kv)
    return rearrange(weights @ value, "b kv (group q) d -> b q (kv group) d", q=length)
