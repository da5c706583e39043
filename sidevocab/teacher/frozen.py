"""A private, frozen copy of the base model, set up for training to be quick."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from sidevocab.host.patches import as_one_matrix
from sidevocab.host.view import ModelView, start_token_id
from sidevocab.teacher.cpu_attention import use_plain_attention
from sidevocab.teacher.head import BaseHead

_TEACHING_DEPTH = 0.55  # Shallower layers teach much less, and deeper ones little more.
_LENGTH_MULTIPLE = 16  # Few distinct shapes keep the matrix kernels' caches warm.


class _Finished(Exception):
    """Leaves a forward pass once the states that were asked for are there."""


def training_device(view: ModelView) -> torch.device:
    """Where the model is, unless it is on the CPU and there is something faster."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator if accelerator and view.device.type == "cpu" else view.device


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class FrozenModel:
    """Shares the user's weights where their dtype and device suit, and never changes the model."""

    def __init__(self, view: ModelView, dtype: torch.dtype, *, checkpointing: bool = False) -> None:
        self.device, self.dtype = training_device(view), dtype
        target = self.device if self.device != view.device else None
        shared = {id(p): _frozen(p, dtype, target) for p in view.model.parameters()}
        self.model = copy.deepcopy(view.model, shared).eval()
        if target:
            self.model.to(target)
        self.view = ModelView(self.model, view.tokenizer)
        self.head = BaseHead(self.view)
        self._pad_id = view.tokenizer.pad_token_id or 0
        self._plain_id = int(self._pad_id == 0)  # RoBERTa numbers positions by what isn't padding.
        self._needs_padding_mask = not view.is_causal  # A causal model can't see what comes last.

        layers = self._layers()
        self._middle_layer = layers[round(_TEACHING_DEPTH * len(layers)) - 1] if layers else None
        for layer in layers if checkpointing else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        if self.device.type == "cpu":
            use_plain_attention(self.model)
        self.head.module.register_forward_pre_hook(as_one_matrix)

    def states(
        self, windows: Sequence[Tensor], side_rows: Tensor | None = None, *, final: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The middle and the final hidden state at each token: twice (tokens, width).

        `side_rows` has a row for each side id that is read, in order. Without `final`, the pass
        ends at the middle layer and gives its states twice.
        """
        ids = nn.utils.rnn.pad_sequence(list(windows), True, self._pad_id)
        length = ids.shape[1]
        padded = min(length + -length % _LENGTH_MULTIPLE, self.view.context_length or 1 << 30)
        ids = functional.pad(ids, (0, padded - length), value=self._pad_id).to(self.device)
        lengths = torch.tensor([len(window) for window in windows])
        is_real = torch.arange(padded) < lengths[:, None]
        is_side = ids >= self.view.side_start
        captured: list[Tensor] = []

        def insert_side_rows(module: nn.Module, args: Any, rows: Tensor) -> Tensor:
            return rows if side_rows is None else rows.index_put((is_side,), side_rows.to(rows))

        def capture_middle(module: nn.Module, args: Any, output: Any) -> None:
            captured.append(output[0] if isinstance(output, tuple | list) else output)
            if not final:
                raise _Finished

        def capture_final(module: nn.Module, args: Any) -> None:
            captured.append(args[0])
            raise _Finished

        with ExitStack() as hooks, suppress(_Finished):
            hooks.enter_context(self.view.embedding.register_forward_hook(insert_side_rows))
            if self._middle_layer:
                hooks.enter_context(self._middle_layer.register_forward_hook(capture_middle))
            hooks.enter_context(self.head.module.register_forward_pre_hook(capture_final))
            self.model(
                input_ids=ids.masked_fill(is_side, self._plain_id),
                attention_mask=is_real.to(ids)
                if self._needs_padding_mask
                else torch.ones_like(ids),
                use_cache=False,
            )
        # Some models pad further, to a whole number of attention windows.
        middle, last = (each[:, :padded][is_real] for each in (captured[0], captured[-1]))
        return middle.to(self.device), last.to(self.device)

    def states_before(
        self, windows: Sequence[Tensor], side_rows: Tensor | None = None, *, final: bool = True
    ) -> tuple[Tensor, Tensor]:
        """For a causal model: the states from which it predicts each token."""
        start = start_token_id(self.view.tokenizer)
        shifted = [functional.pad(window[:-1], (1, 0), value=start) for window in windows]
        return self.states(shifted, side_rows, final=final)

    def _layers(self) -> Sequence[nn.Module]:
        """Empty where there is no plain stack, as in ALBERT. The final states then stand in."""
        stacks = [module for module in self.model.modules() if isinstance(module, nn.ModuleList)]
        count = getattr(self.model.config.get_text_config(), "num_hidden_layers", None)
        return next((list(stack) for stack in stacks if len(stack) == count), [])


def _frozen(weight: nn.Parameter, dtype: torch.dtype, device: torch.device | None) -> nn.Parameter:
    is_plain = type(weight) is nn.Parameter and weight.is_floating_point()
    if not is_plain or weight.element_size() == 1:
        return weight  # Quantised.
    return nn.Parameter(weight.detach().to(device=device, dtype=dtype), requires_grad=False)
