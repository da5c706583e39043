"""A private, frozen copy of the base model, set up for training to be quick."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from sidevocab.evaluation.cpu_attention import use_plain_attention
from sidevocab.evaluation.head import BaseHead
from sidevocab.model.architectures import start_token_id
from sidevocab.model.patches import as_one_matrix
from sidevocab.model.view import ModelView

_DISTILLATION_DEPTH = 0.55  # Shallower layers teach much less, and deeper ones little more.
_ENCODER_LAYERS = 6  # An encoder is distilled at this many depths, up to its last.
_LENGTH_MULTIPLE = 16  # Few distinct shapes keep the matrix kernels' caches warm.
_ENCODER_LENGTH_MULTIPLE = 4  # Its windows are too short for more padding.
_ASSUMED_CONTEXT = 512
_SPARE_POSITIONS = 4  # For a masked model's special tokens, and RoBERTa's offset.


class HiddenStates(NamedTuple):
    """The states of several windows, end to end and without padding. Each is (tokens, ...).

    Attributes:
        middle: Those to distil on. An encoder has those of several layers side by side.
        final: The input of the head, or the encoder's output if it has no head of its own.
    """

    middle: Tensor
    final: Tensor


class _StopForward(Exception):
    """Leaves a forward pass once the states that were asked for are there."""


def training_device(view: ModelView) -> torch.device:
    """Return the model's device, or an accelerator if there is one and the model is on the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator if accelerator and view.device.type == "cpu" else view.device


class FrozenModel:
    """Runs a copy of the base, as the teacher or, given side rows, as the student.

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
        ends = getattr(getattr(view.model, "generation_config", None), "eos_token_id", None)
        ends = [*(ends if isinstance(ends, list) else [ends]), view.tokenizer.eos_token_id]
        self.end_ids = [end for end in ends if end is not None]
        self.view.sentence_module = view.sentence_module
        self._pad_id = min(view.tokenizer.pad_token_id or 0, view.token_count - 1)  # It has a row.
        self._plain_id = int(self._pad_id == 0)  # RoBERTa numbers positions by what isn't padding.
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
    def head(self) -> BaseHead:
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
        self, windows: Sequence[Tensor], side_rows: Tensor | None = None, *, final: bool = True
    ) -> HiddenStates:
        """Run one batch, and return the hidden states at every token.

        Args:
            windows: The ids of each sequence, unpadded.
            side_rows: (side ids in `windows`, width), an input row for each, in order.
            final: If False, stop at the middle layer and return its states in both places.
        """
        ids, is_real = self._pad(windows)
        attention_mask = is_real.to(ids) if self._needs_padding_mask else torch.ones_like(ids)
        is_side = ids >= self.view.side_start
        middle: list[Tensor] = []
        last: list[Tensor] = []

        def insert_side_rows(module: nn.Module, args: object, rows: Tensor) -> Tensor:
            return rows if side_rows is None else rows.index_put((is_side,), side_rows.to(rows))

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
                hooks.enter_context(embedding.register_forward_hook(insert_side_rows))
            for layer in self._middle_layers:
                hooks.enter_context(layer.register_forward_hook(capture_middle))
            if self._has_own_head:
                hooks.enter_context(self.head.module.register_forward_pre_hook(capture_final))
            inputs: dict[str, object] = {"input_ids": ids.masked_fill(is_side, self._plain_id)}
            inputs |= {"use_cache": False} if self._has_own_head else {}
            last.append(self._body(**inputs, attention_mask=attention_mask)[0])

        def real(states: Tensor) -> Tensor:
            # Some models pad further, to a whole number of attention windows.
            return states[:, : ids.shape[1]][is_real].to(self.device)

        return HiddenStates(
            torch.cat(list(map(real, middle or last)), 1), real((last or middle)[0])
        )

    def states_before(
        self, windows: Sequence[Tensor], side_rows: Tensor | None = None, *, final: bool = True
    ) -> HiddenStates:
        """Like `states`, but return those from which a causal model predicts each token."""
        start = start_token_id(self.view.tokenizer)
        shifted = [functional.pad(window[:-1], (1, 0), value=start) for window in windows]
        return self.states(shifted, side_rows, final=final)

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
