"""Telling a user's forward hooks that edit from those that only watch.

A hook that edits, such as one that steers the last position, expects one new token in a pass.
"""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_leaves
from transformers import Cache

from sidevocab.generation.drafting.patching import Patch

EDITS: ContextVar[list[object] | None] = ContextVar("edits", default=None)
"""While this is a list, each patched hook that edits is added to it."""

MUTED = ContextVar("muted", default=False)
"""While this is set, patched hooks aren't called."""

_TRUSTED = "sidevocab", "transformers"  # Their hooks treat all positions alike.
_CACHED = "keys", "values"
_PROPERTIES = "shape", "dtype", "device"


def hook_patches(modules: Iterable[nn.Module]) -> list[Patch]:
    """Return a patch for each of the user's hooks and pre-hooks, global or on `modules`."""
    tables = [(torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks)]
    tables += [(module._forward_pre_hooks, module._forward_hooks) for module in modules]
    return [
        Patch(table, key, partial(_checked, table is pair[0]))
        for pair in tables
        for table in pair
        if table
        for key, hook in table.copy().items()
        if isinstance(hook, _CheckedHook) or package_of(hook) not in _TRUSTED
    ]


def package_of(function: object) -> str:
    """Return the top-level package that defines a function, a method or a callable object."""
    while isinstance(function, partial):
        function = function.func
    return (getattr(function, "__module__", None) or "").partition(".")[0]


def _checked(is_pre_hook: bool, hook: Callable[..., Any] | None) -> "_CheckedHook | None":
    return None if hook is None else _CheckedHook(hook, is_pre_hook)


class _CheckedHook:
    """Calls a hook, and compares what the model goes on with to what the hook was given."""

    def __init__(self, hook: Callable[..., Any], is_pre_hook: bool) -> None:
        self._hook, self._is_pre_hook = hook, is_pre_hook

    def __call__(self, module: nn.Module, *given: Any) -> Any:
        if MUTED.get():
            return None
        edits = EDITS.get()
        if edits is None:
            return self._hook(module, *given)
        # Values are compared, since `.data` and inference mode keep no count of in-place edits.
        before = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in _leaves(given)]
        result = self._hook(module, *given)
        if result is not None:
            given = result if self._is_pre_hook else (*given[:-1], result)
        after = _leaves(given)
        if len(before) != len(after) or not all(map(_is_same, before, after)):
            edits.append(self._hook)
        return result


def _leaves(values: object) -> list[object]:
    """Flatten `values`. A KV cache is too large to copy, so its tensors' addresses stand for it."""
    return [
        [_address(getattr(layer, name, None)) for layer in leaf.layers for name in _CACHED]
        if isinstance(leaf, Cache)
        else leaf
        for leaf in tree_leaves(values)
    ]


def _address(states: Tensor | None) -> object:
    if states is None:
        return None
    return states.data_ptr(), states.shape, states.is_inference() or states._version


def _is_same(before: object, after: object) -> bool:
    if isinstance(before, Tensor) and isinstance(after, Tensor):
        is_alike = all(getattr(before, name) == getattr(after, name) for name in _PROPERTIES)
        return is_alike and torch.allclose(before, after, rtol=0, atol=0, equal_nan=True)
    return before is after or (isinstance(before, list) and before == after)
