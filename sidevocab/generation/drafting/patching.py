"""Changing a model for the length of one call, safely under threads and Ctrl-C.

These are functions and not context managers, since an interrupt can land between a manager's
`__enter__` or `__exit__` and the code that it runs, and then nothing is undone.
"""

import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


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
    table: dict[Any, Any]
    original: object
    entry: object
    users: set[tuple[int, int]] = field(default_factory=set)


_DEPTH = ContextVar("depth", default=0)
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
