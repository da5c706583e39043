"""Wrapping functions of peft, trl and sentence-transformers, while a wrapped model is alive.

Those libraries have no hooks for what a pack needs. None of them is imported for this, and every
wrapper leaves other models alone.
"""

import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from types import ModuleType
from typing import Any, ClassVar, Self, TypeVar

from transformers import PreTrainedModel

from sidevocab.imports import Callback, import_hooks
from sidevocab.model.architectures import SentenceModule

Value = TypeVar("Value")
Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])


class LibraryPatches:
    """Wrappers that are in place while there are users, which are held weakly.

    Attributes:
        missing: By module, the functions that the installed version of the library doesn't have.
    """

    def __init__(self) -> None:
        self._users: set[weakref.ref[Any]] = set()
        self._installers: list[tuple[str, Callback]] = []
        self._undo: list[Callable[[], None]] = []
        self.missing: dict[str, list[str]] = {}
        self._lock = threading.RLock()  # The garbage collector may call `_forget` at any time.

    def around(self, module: str, path: str) -> Callable[[Wrapper], Wrapper]:
        """Have a function stand in for `path` in `module`. It gets the original first."""

        def register(wrapper: Wrapper) -> Wrapper:
            self._installers.append((module, partial(self._install, path, wrapper)))
            return wrapper

        return register

    @property
    def users(self) -> list[Any]:
        """The users that are alive."""
        users = (reference() for reference in self._users.copy())
        return [user for user in users if user is not None]

    def add(self, user: object) -> None:
        """Keep the wrappers in place until `user` is removed or collected."""
        with self._lock:
            reference = weakref.ref(user, self._forget)
            self._users.add(reference)
            for module, install in self._installers if len(self._users) == 1 else ():
                import_hooks.when_imported(module, install)

    def remove(self, user: object) -> None:
        """Give the library its own functions back, if `user` was the last."""
        self._forget(weakref.ref(user))

    def _forget(self, reference: weakref.ref[Any]) -> None:
        with self._lock:
            self._users.discard(reference)
            if self._users or sys.is_finalizing():
                return
            for _, install in self._installers:
                import_hooks.cancel(install)
            while self._undo:
                self._undo.pop()()
            self.missing.clear()

    def _install(self, path: str, wrapper: Callable[..., Any], module: ModuleType) -> None:
        class_name, _, name = path.rpartition(".")
        holder = getattr(module, class_name, None) if class_name else module
        original = getattr(holder, "__dict__", {}).get(name)
        if original is None:
            self.missing.setdefault(module.__name__, []).append(path)
            warnings.warn(
                f"{module.__name__} has no {path}, which sidevocab must wrap for packs to work "
                "with it. Upgrade sidevocab, or install an earlier version of that library.",
                stacklevel=1,
            )
            return
        function = getattr(original, "__func__", original)
        is_in_use = True

        @wraps(function)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(function, *args, **kwargs) if is_in_use else function(*args, **kwargs)

        def undo() -> None:
            nonlocal is_in_use
            is_in_use = False  # Another library's later patch stays, and may go on calling this.
            if vars(holder).get(name) is installed:
                setattr(holder, name, original)

        installed = patched if function is original else type(original)(patched)
        self._undo.append(undo)
        setattr(holder, name, installed)


class LibraryIntegration:
    """What one wrapped model needs of a library. Its class's `patches` find it with `of`."""

    patches: ClassVar[LibraryPatches]

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._is_attached = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Serve a copy of a wrapped model too."""
        vars(self).update(state)
        if self._is_attached:
            self.patches.add(self)

    @classmethod
    def of(cls, model: object) -> Self | None:
        """Return the integration of `model`, or of the one inside it, if that is wrapped."""
        model = _innermost(model)
        return next((user for user in cls.patches.users if user._model is model), None)

    def attach(self) -> None:
        """Put the patches in place."""
        self._is_attached = True
        self.patches.add(self)

    def detach(self) -> None:
        """Let go of the patches."""
        self._is_attached = False
        self.patches.remove(self)


@contextmanager
def holding(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    """Set `variable` for a block. This is how one wrapper tells those that run inside it."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _innermost(model: object) -> object:
    """Return the model inside whatever peft, sentence-transformers and `torch.compile` add."""
    if sentence_module := SentenceModule.find(model):
        return _innermost(sentence_module.model)
    is_from_peft = type(model).__module__.startswith("peft.")
    children = getattr(model, "_modules", {})
    for name in ("base_model", "model") if is_from_peft else ("_orig_mod",):
        if name in children:
            return _innermost(children[name])
    return model
