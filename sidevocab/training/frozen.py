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

from sidevocab.host.anatomy import Host, start_token_id
from sidevocab.host.patches import as_one_matrix
from sidevocab.training.base_head import BaseHead
from sidevocab.training.cpu_attention import use_plain_attention

_TEACHING_DEPTH = 0.55  # Shallower layers teach much less, and deeper ones little more.
_LENGTH_MULTIPLE = 16  # Few distinct shapes keep the matrix kernels' caches warm.


class _Finished(Exception):
    """Leaves a forward pass once the states that were asked for are there."""


def training_device(host: Host) -> torch.device:
    """Where the model is, unless it is on the CPU and there is something faster."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator if accelerator and host.device.type == "cpu" else host.device


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class FrozenModel:
    """Shares the user's weights where their dtype and device suit, and never changes the model."""

    def __init__(self, host: Host, dtype: torch.dtype, *, checkpointing: bool = False) -> None:
        self.device, self.dtype = training_device(host), dtype
        target = self.device if self.device != host.device else None
        shared = {id(p): _frozen(p, dtype, target) for p in host.model.parameters()}
        self.model = copy.deepcopy(host.model, shared).eval()
        if target:
            self.model.to(target)
        self.host = Host(self.model, host.tokenizer)
        self.head = BaseHead(self.host)
        self.start_id = start_token_id(host.tokenizer)

        layers = self._layers()
        self._middle_layer = layers[round(_TEACHING_DEPTH * len(layers)) - 1]
        for layer in layers if checkpointing else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        if self.device.type == "cpu":
            use_plain_attention(self.model)
        self.head.module.register_forward_pre_hook(as_one_matrix)

    def states(
        self, windows: Sequence[Tensor], side_rows: Tensor | None = None, *, final: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The middle and the final hidden state that precede each token: twice (tokens, width).

        `side_rows` has a row for each side id that is read, in order. Without `final`, the pass
        ends at the middle layer and gives its states twice.
        """
        ids = nn.utils.rnn.pad_sequence([window[:-1] for window in windows], batch_first=True)
        length = ids.shape[1] + 1
        padded = min(length + -length % _LENGTH_MULTIPLE, self.host.context_length or 1 << 30)
        ids = functional.pad(ids, (1, padded - length), value=self.start_id).to(self.device)
        lengths = torch.tensor([len(window) for window in windows])
        is_real = torch.arange(padded) < lengths[:, None]
        is_side = ids >= self.host.side_start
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
            hooks.enter_context(self.host.embedding.register_forward_hook(insert_side_rows))
            hooks.enter_context(self._middle_layer.register_forward_hook(capture_middle))
            hooks.enter_context(self.head.module.register_forward_pre_hook(capture_final))
            # Padding comes last, where a causal model can't see it, so it needs no mask.
            self.model(
                input_ids=ids.masked_fill(is_side, 0),
                attention_mask=torch.ones_like(ids),
                use_cache=False,
            )
        return captured[0][is_real].to(self.device), captured[-1][is_real].to(self.device)

    def _layers(self) -> nn.ModuleList:
        stacks = [module for module in self.model.modules() if isinstance(module, nn.ModuleList)]
        count = getattr(self.model.config.get_text_config(), "num_hidden_layers", None)
        for stack in stacks:
            if len(stack) == count:
                return stack
        raise self.host.refusal("its stack of layers can't be found, and training needs it")


def _frozen(weight: nn.Parameter, dtype: torch.dtype, device: torch.device | None) -> nn.Parameter:
    is_plain = type(weight) is nn.Parameter and weight.is_floating_point()
    if not is_plain or weight.element_size() == 1:
        return weight  # Quantised.
    return nn.Parameter(weight.detach().to(device=device, dtype=dtype), requires_grad=False)
