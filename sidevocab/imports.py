"""Acting on another library once it is imported, without importing it."""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], object]


class _ImportHooks:
    """Waits in `sys.meta_path`, for only as long as some callback's module isn't imported."""

    def __init__(self) -> None:
        self._waiting: list[tuple[str, Callback]] = []
        self._lock = threading.RLock()  # The garbage collector may cause a `cancel` at any time.

    def when_imported(self, name: str, callback: Callback) -> None:
        """Call `callback` with the module: now if it is imported, and otherwise right after."""
        if name in sys.modules:
            callback(sys.modules[name])
            return
        with self._lock:
            self._wait_for([*self._waiting, (name, callback)])

    def cancel(self, callback: Callback) -> None:
        """Forget `callback`, if it is still waiting."""
        with self._lock:
            self._wait_for([entry for entry in self._waiting if entry[1] != callback])

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> Any:
        """Have an awaited module load as it otherwise would, and run its callbacks afterwards."""
        if all(name != awaited for awaited, _ in self._waiting):
            return None
        finders: list[Any] = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        specs = (finder.find_spec(name, path) for finder in finders if finder is not self)
        spec: ModuleSpec | None = next(filter(None, specs), None)
        if spec is not None:
            vars(spec.loader)["exec_module"] = partial(self._exec_and_call_back, spec.loader, name)
        return spec

    def _exec_and_call_back(self, loader: Any, name: str, module: ModuleType) -> None:
        del loader.exec_module
        loader.exec_module(module)
        if module.__name__ != name:  # It was only looked for, and one loader serves a zip file.
            return
        with self._lock:
            callbacks = [callback for awaited, callback in self._waiting if awaited == name]
            self._wait_for([entry for entry in self._waiting if entry[0] != name])
        for callback in callbacks:
            callback(sys.modules[name])  # Not `module`: a lazy one puts another in its place.

    def _wait_for(self, waiting: list[tuple[str, Callback]]) -> None:
        self._waiting = waiting
        # A new list is assigned, since an import may be going through the present one.
        others: list[Any] = [finder for finder in sys.meta_path if finder is not self]
        sys.meta_path = [self, *others] if waiting else others


import_hooks = _ImportHooks()
