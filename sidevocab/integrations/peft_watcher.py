"""Noticing when peft puts a tuner or a `PeftModel` around a model, without importing peft.

peft has no hook for that, so the constructors of those two classes are wrapped, but only while a
wrapped model is alive. torch's module registration hook would do too, but adding or removing it
recompiles other models.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Protocol

from torch import nn

_PEFT_MODULE = "peft.peft_model"  # Not "peft": transformers looks that up without importing it.


class Listener(Protocol):
    """Hears of the objects that peft makes."""

    def on_new_tuner(self, tuner: nn.Module, model: nn.Module) -> None:
        """Take note of a tuner that is about to add its adapters to `model`."""

    def on_new_peft_model(self, peft_model: Any, model: nn.Module) -> None:
        """Take note of a `PeftModel` that has been made around `model`."""


class _PeftWatcher:
    """Wraps peft's constructors while it has listeners, which it holds weakly.

    Until peft is imported it waits in `sys.meta_path` instead.
    """

    def __init__(self) -> None:
        self._listeners: set[weakref.ref[Listener]] = set()
        self._original_constructors: dict[Any, Callable[..., None]] = {}
        self._lock = threading.RLock()  # The garbage collector may call `_forget` at any time.

    def add(self, listener: Listener) -> None:
        """Tell `listener` of peft's new objects, until it is removed or collected."""
        self._listeners.add(weakref.ref(listener, self._forget))
        self._update()

    def remove(self, listener: Listener) -> None:
        """Stop telling `listener`."""
        self._forget(weakref.ref(listener))

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> Any:
        """Have peft's module load as it otherwise would, and wrap the constructors afterwards."""
        if name != _PEFT_MODULE:
            return None
        finders: list[Any] = sys.meta_path
        specs = (finder.find_spec(name, path) for finder in finders if finder is not self)
        spec: ModuleSpec | None = next(filter(None, specs), None)
        if spec is not None:
            loader = spec.loader
            vars(loader)["exec_module"] = partial(self._exec_module_and_update, loader)
        return spec

    def _exec_module_and_update(self, loader: Any, module: ModuleType) -> None:
        del loader.exec_module
        loader.exec_module(module)
        self._update()

    def _forget(self, reference: weakref.ref[Listener]) -> None:
        self._listeners.discard(reference)
        self._update()

    def _update(self) -> None:
        """Wrap the constructors, wait for peft's import, or do neither, as is needed now."""
        if sys.is_finalizing():
            return
        with self._lock:
            peft_module: Any = sys.modules.get(_PEFT_MODULE)
            has_peft = hasattr(peft_module, "PeftModel")
            if not self._listeners:
                while self._original_constructors:
                    cls, constructor = self._original_constructors.popitem()
                    cls.__init__ = constructor
            elif has_peft and not self._original_constructors:
                self._wrap_constructors(peft_module.BaseTuner, peft_module.PeftModel)

            # A new list is assigned, since an import may be going through the present one.
            finders: list[Any] = sys.meta_path
            should_wait = bool(self._listeners) and not has_peft
            if should_wait and self not in finders:
                sys.meta_path = [self, *finders]
            elif not should_wait and self in finders:
                sys.meta_path = [finder for finder in finders if finder is not self]

    def _wrap_constructors(self, tuner_class: Any, model_class: Any) -> None:
        init_tuner, init_model = tuner_class.__init__, model_class.__init__
        self._original_constructors = {tuner_class: init_tuner, model_class: init_model}

        @wraps(init_tuner)
        def tell_and_init(tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
            for listener in self._live_listeners():
                listener.on_new_tuner(tuner, model)
            init_tuner(tuner, model, *args, **kwargs)

        @wraps(init_model)
        def init_and_tell(peft_model: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
            init_model(peft_model, model, *args, **kwargs)
            for listener in self._live_listeners():
                listener.on_new_peft_model(peft_model, model)

        tuner_class.__init__, model_class.__init__ = tell_and_init, init_and_tell

    def _live_listeners(self) -> list[Listener]:
        listeners = (reference() for reference in self._listeners.copy())
        return [listener for listener in listeners if listener is not None]


peft_watcher = _PeftWatcher()
