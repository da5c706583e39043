"""Patching a model for the length of one forward pass, and noticing user hooks that edit a pass.

A hook that edits, such as one that steers the last position, expects one new token in a pass, so
speculative decoding must stop for it.

Patches are safe under threads and Ctrl-C. That is why they aren't context managers: an interrupt
can land between `__enter__` or `__exit__` and the code that it runs, and then nothing is undone.
"""

import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_leaves
from transformers import Cache

T = TypeVar("T")

EDITS: ContextVar[list[object] | None] = ContextVar("edits", default=None)
"""While this is a list, each patched hook that edits is added to it."""

MUTED = ContextVar("muted", default=False)
"""While this is set, patched hooks aren't called."""

_DEPTH = ContextVar("depth", default=0)
_TRUSTED_PACKAGES = "sidevocab", "transformers"  # Their hooks treat all positions alike.


class Patch(NamedTuple):
    """A change to one entry of a dict. `replace` gets the entry, or None if there is none.

    Threads share a patch, so the new entry must act as the old one for any thread that hasn't
    asked for more through a `ContextVar`.
    """

    table: dict[Any, Any]
    key: object
    replace: Callable[[Any], object]


@dataclass
class _Applied:
    """A patch that is in place, and the callers that need it, by thread and depth of nesting."""

    table: dict[Any, Any]
    original: object
    entry: object
    users: set[tuple[int, int]] = field(default_factory=set)


_applied: dict[tuple[int, object], _Applied] = {}
_lock = threading.RLock()


def run_patched(patches: Iterable[Patch], run: Callable[[], T]) -> T:
    """Call `run` with `patches` in place. Any `ContextVar` that it sets is set for it alone."""

    def apply_and_run() -> T:
        _apply(patches)
        _DEPTH.set(_DEPTH.get() + 1)
        return run()

    return run_and_undo(lambda: copy_context().run(apply_and_run), remove_patches)


def run_and_undo(run: Callable[[], T], undo: Callable[[], None]) -> T:
    """Call `run` and then `undo`, which is called again if it is itself interrupted."""
    try:
        result = run()
        undo()
    except BaseException:
        undo()
        raise
    return result


def remove_patches() -> None:
    """Take back the caller's patches, with any that repeated interrupts have left behind."""
    user = _user()
    with _lock:
        for (table_id, key), patch in list(_applied.items()):
            patch.users.discard(user)
            if not patch.users:
                if patch.table.get(key) is patch.entry:  # Its owner may have changed it since.
                    _put(patch.table, key, patch.original)
                del _applied[table_id, key]


def _apply(patches: Iterable[Patch]) -> None:
    user = _user()
    with _lock:
        for table, key, replace in patches:
            current = table.get(key)
            patch = _applied.get((id(table), key))
            if patch is None:
                patch = _applied[id(table), key] = _Applied(table, current, replace(current))
            patch.users.add(user)
            if current is patch.original:
                _put(table, key, patch.entry)


def _put(table: dict[Any, Any], key: object, entry: object) -> None:
    if entry is None:
        table.pop(key, None)
    else:
        table[key] = entry


def _user() -> tuple[int, int]:
    return threading.get_ident(), _DEPTH.get()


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
        if isinstance(hook, _CheckedHook) or package_of(hook) not in _TRUSTED_PACKAGES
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
        [
            _address(getattr(layer, name, None))
            for layer in leaf.layers
            for name in ("keys", "values")
        ]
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
        is_alike = (before.shape, before.dtype, before.device) == (
            after.shape,
            after.dtype,
            after.device,
        )
        return is_alike and torch.allclose(before, after, rtol=0, atol=0, equal_nan=True)
    return before is after or (isinstance(before, list) and before == after)
