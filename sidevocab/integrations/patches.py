"""Every function of another library that sidevocab monkey-patches, as it offers no hook there.

`PATCHES` are installed while a wrapped model is alive, and a call for any other model goes
straight to the original. If a target is gone, or a library's version is out of bounds, there is a
warning, and the module's other patches refuse wrapped models. Only `skip_config_guard` is
permanent, and is installed with the auto classes.
"""

import inspect
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial, wraps
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from packaging.specifiers import SpecifierSet
from torch import nn
from transformers import configuration_utils

from sidevocab.errors import SideVocabError
from sidevocab.tokenization.saving import ADVICE
from sidevocab.tokenization.tokenizer import PackTokenizer

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from transformers import Pipeline, Trainer

    from sidevocab.integrations.losses import LabelCheck
    from sidevocab.integrations.peft import PeftIntegration
    from sidevocab.integrations.trainers import TrainerIntegration

Function = Callable[..., Any]

VERSIONS = {"trl": ">=1.21,<2", "sentence_transformers": ">=6.3,<7"}
"""The bounds on the optional libraries. Those on transformers and peft are in pyproject.toml."""

_policy: ContextVar["Patched | None"] = ContextVar("policy", default=None)
"""The wrapped model whose trl trainer is being constructed."""


class Patched:
    """What the patches need from one wrapped model. They stay installed while any is attached."""

    def __init__(
        self, peft: "PeftIntegration", trainers: "TrainerIntegration", labels: "LabelCheck"
    ) -> None:
        self.peft = peft
        self.trainers = trainers
        self.labels = labels
        self._is_attached = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Attach a copy of a wrapped model too."""
        vars(self).update(state)
        if self._is_attached:
            self.attach()

    def attach(self) -> None:
        """Install the patches, if this is the first wrapped model."""
        self._is_attached = True
        installer.add(self)

    def detach(self) -> None:
        """Uninstall the patches, if this is the last wrapped model."""
        self._is_attached = False
        installer.remove(weakref.ref(self))

    @classmethod
    def find(cls, args: Sequence[object], kwargs: Mapping[str, object]) -> "Patched | None":
        """Return the wrapped model in a call's arguments, if any.

        It is one of the first two arguments or `model=`, or is held by one that is a trainer or a
        pipeline. A `PeftModel` and a compiled model forward its attributes.
        """
        policy = _policy.get()
        for argument in *args[:2], kwargs.get("model"):
            if policy and isinstance(argument, str) and argument == policy.trainers.model_name:
                return policy
            model = getattr(argument, "__dict__", {}).get("model", argument)
            model = getattr(model, "transformers_model", model)  # Of sentence-transformers.
            found = getattr(getattr(model, "sidevocab", None), "patched", None)
            if isinstance(found, cls):
                return found
        return None


# Each replacement takes the wrapped model and the original function, and then the call's arguments.


def _init_peft_model(
    patched: Patched,
    original: Function,
    peft_model: "PeftModel",
    model: nn.Module,
    peft_config: "PeftConfig",
    *args: Any,
    **kwargs: Any,
) -> None:
    """peft has no hook for when a model is wrapped in a `PeftModel`."""
    with patched.peft.adding_adapter(peft_config):
        original(peft_model, model, peft_config, *args, **kwargs)
    patched.peft.adopt(peft_model)


def _load_peft_model(patched: Patched, original: Function, *args: Any, **kwargs: Any) -> Any:
    """Pass the adapter's config, since peft would stop at the guard in its file."""
    call = inspect.signature(original).bind(*args, **kwargs)
    if call.arguments.get("config") is None:
        call.arguments["config"] = patched.peft.saved_config(call.arguments["model_id"], kwargs)
    return original(*call.args, **call.kwargs)


def _inject_adapter(
    patched: Patched,
    original: Function,
    tuner: Any,
    model: nn.Module,
    adapter_name: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Adapters without a `PeftModel` come this way, such as those of `model.add_adapter`."""
    with patched.peft.adding_adapter(tuner.peft_config[adapter_name]):
        original(tuner, model, adapter_name, *args, **kwargs)


def _resume(
    patched: Patched,
    original: Function,
    trainer: "Trainer",
    resume_from_checkpoint: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Callbacks run only after the weights are loaded, which is too late to swap a pack."""
    patched.trainers.prepare_to_resume(Path(resume_from_checkpoint), trainer.optimizer)
    original(trainer, resume_from_checkpoint, *args, **kwargs)


def _count_labels(
    patched: Patched,
    original: Function,
    trainer: "Trainer",
    batch_samples: list[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The loss is a mean over this count, which must leave out the ids that it ignores."""
    for batch in batch_samples:
        patched.labels.mask(batch)
    return original(trainer, batch_samples, *args, **kwargs)


def _prepare_inputs(patched: Patched, original: Function, trainer: "Trainer", inputs: Any) -> Any:
    """With label smoothing or a `compute_loss_func`, the model's hooks never see the labels."""
    inputs = original(trainer, inputs)
    patched.labels.mask(inputs)
    return inputs


def _apply_liger_kernel(
    patched: Patched, original: Function, model: nn.Module, kernel_config: dict[str, bool] | None
) -> None:
    """Liger's fused loss, which is on by default, reads the head's weight and so skips packs."""
    fused_loss = "fused_linear_cross_entropy"
    kernel_config = {fused_loss: False} | (kernel_config or {})
    if kernel_config[fused_loss]:
        raise SideVocabError(
            f"Liger's fused loss would leave sidevocab's packs out. Take {fused_loss} out of "
            "liger_kernel_config."
        )
    original(model, kernel_config)


def _name_mask_fills(
    patched: Patched, original: Function, pipeline: "Pipeline", *args: Any, **kwargs: Any
) -> Any:
    """Give a term as it was listed. The base's decoder may put spaces inside Chinese words."""
    result = original(pipeline, *args, **kwargs)
    if isinstance(pipeline.tokenizer, PackTokenizer):
        backend = pipeline.tokenizer.backend_tokenizer
        by_mask = result if result and isinstance(result[0], list) else [result]
        for guess in (guess for guesses in by_mask for guess in guesses):
            if guess["token"] >= backend.side_start:
                space = " " * guess["token_str"].startswith(" ")
                guess["token_str"] = space + backend.entry(guess["token"])[0].text
    return result


def _gather_entities(
    patched: Patched,
    original: Function,
    pipeline: "Pipeline",
    sentence: str,
    input_ids: Sequence[int],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Leave out meaning ids, each of which would be an entity with no text."""
    entities = original(pipeline, sentence, input_ids, *args, **kwargs)
    if not isinstance(pipeline.tokenizer, PackTokenizer):
        return entities
    expand = pipeline.tokenizer.backend_tokenizer.expand
    return [entity for entity in entities if expand([input_ids[entity["index"]]])]


def _resume_encoder(patched: Patched, original: Function, trainer: "Trainer", folder: str) -> None:
    """The trainer would load a second model, and a checkpoint doesn't say where a local base is."""
    if not patched.trainers.resume_encoder(trainer.model, Path(folder)):
        original(trainer, folder)


def _init_trl_trainer(patched: Patched, original: Function, *args: Any, **kwargs: Any) -> None:
    """The constructor tokenizes the data, by default with the base's tokenizer."""
    call = inspect.signature(original).bind(*args, **kwargs)
    patched.peft.adopt_if_new(call.arguments["model"])
    token = _policy.set(patched)
    try:
        with patched.trainers.constructing_trl_trainer(call.arguments):
            original(*call.args, **call.kwargs)
    finally:
        _policy.reset(token)


def _create_reference(patched: Patched, original: Function, *args: Any, **kwargs: Any) -> nn.Module:
    """trl loads its reference model by the policy's name, which gives the base without packs."""
    return patched.trainers.frozen_copy()


@contextmanager
def _use_adapter(patched: Patched, original: Function, *args: Any, **kwargs: Any) -> Iterator[None]:
    """With peft, trl's reference model is the policy under another adapter or none."""
    with original(*args, **kwargs), patched.trainers.with_initial_packs():
        yield


# Each of trl's modules has imported these under its own name.
_TRL_REFERENCE = {"create_model_from_path": _create_reference, "use_adapter": _use_adapter}

PATCHES: dict[str, dict[str, Function]] = {
    "peft.peft_model": {
        "PeftModel.__init__": _init_peft_model,
        "PeftModel.from_pretrained": _load_peft_model,
        "BaseTuner.inject_adapter": _inject_adapter,
    },
    "transformers.trainer": {
        "Trainer._load_from_checkpoint": _resume,
        "Trainer._get_num_items_in_batch": _count_labels,
        "Trainer._prepare_inputs": _prepare_inputs,
        "apply_liger_kernel": _apply_liger_kernel,
    },
    "transformers.pipelines.fill_mask": {"FillMaskPipeline.postprocess": _name_mask_fills},
    "transformers.pipelines.token_classification": {
        "TokenClassificationPipeline.gather_pre_entities": _gather_entities
    },
    "sentence_transformers.base.trainer": {"BaseTrainer._load_from_checkpoint": _resume_encoder},
    "trl.trainer.sft_trainer": {"SFTTrainer.__init__": _init_trl_trainer},
    "trl.trainer.reward_trainer": {"RewardTrainer.__init__": _init_trl_trainer},
    "trl.trainer.dpo_trainer": {"DPOTrainer.__init__": _init_trl_trainer, **_TRL_REFERENCE},
    "trl.trainer.kto_trainer": {"KTOTrainer.__init__": _init_trl_trainer, **_TRL_REFERENCE},
    "trl.trainer.grpo_trainer": {"GRPOTrainer.__init__": _init_trl_trainer, **_TRL_REFERENCE},
    "trl.trainer.rloo_trainer": {"RLOOTrainer.__init__": _init_trl_trainer, **_TRL_REFERENCE},
}
"""By module and then by name, what replaces each function."""


def skip_config_guard() -> None:
    """Let `AutoConfig` past the guard in config.json, which it reads before the model type."""
    original = getattr(configuration_utils, "get_configuration_file", None)
    if original is None:
        warnings.warn(_missing(configuration_utils, "get_configuration_file"), stacklevel=1)
        return

    @wraps(original)
    def get_configuration_file(configuration_files: list[str]) -> str:
        return str(original([name for name in configuration_files if ADVICE not in name]))

    configuration_utils.get_configuration_file = get_configuration_file


class Installer:
    """Keeps patches installed while it has users, which it holds weakly.

    It imports no library. Until one is imported, it waits for it as a finder in `sys.meta_path`.
    """

    def __init__(self, patches: Mapping[str, Mapping[str, Function]]) -> None:
        self._patches = patches
        self._users: set[weakref.ref[Patched]] = set()
        self._awaited: set[str] = set()
        self._undo: list[Callable[[], None]] = []
        self._lock = threading.RLock()  # The garbage collector may call `remove` at any time.

    def add(self, user: Patched) -> None:
        """Keep the patches installed until `user` is removed or collected."""
        with self._lock:
            is_first = not self._users
            self._users.add(weakref.ref(user, self.remove))
            if is_first:
                self.install()

    def remove(self, user: weakref.ref[Patched]) -> None:
        """Uninstall the patches, if `user` was the last."""
        with self._lock:
            self._users.discard(user)
            if not self._users and not sys.is_finalizing():
                self.uninstall()

    def install(self) -> None:
        """Patch the modules that are imported, and wait for the others."""
        self._wait_for(self._patches.keys() - sys.modules.keys())
        for name in self._patches.keys() - self._awaited:
            self._patch_module(sys.modules[name])

    def uninstall(self) -> None:
        """Restore the libraries' own functions."""
        self._wait_for(set())
        while self._undo:
            self._undo.pop()()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        """Have an awaited module load as it otherwise would, and then be patched."""
        if name not in self._awaited:
            return None
        finders = [finder for finder in self._other_finders() if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec is not None:
            spec.loader.exec_module = partial(self._import_and_patch, spec.loader)
        return spec

    def _import_and_patch(self, loader: Any, module: ModuleType) -> None:
        del loader.exec_module
        loader.exec_module(module)
        with self._lock:
            if module.__name__ in self._awaited:  # One loader serves a whole zip file.
                self._wait_for(self._awaited - {module.__name__})
                self._patch_module(module)

    def _wait_for(self, modules: set[str]) -> None:
        self._awaited = modules
        # A new list is assigned, since an import may be iterating over the current one.
        sys.meta_path = [self, *self._other_finders()] if modules else self._other_finders()

    def _other_finders(self) -> list[Any]:
        return [finder for finder in sys.meta_path if finder is not self]

    def _patch_module(self, module: ModuleType) -> None:
        problems = _version_problems(module)
        for path, replacement in self._patches[module.__name__].items():
            class_name, _, name = path.rpartition(".")
            holder = getattr(module, class_name, None) if class_name else module
            if name in getattr(holder, "__dict__", {}):
                self._undo.append(_patch(holder, name, replacement, problems))
            else:
                problems.append(_missing(module, path))
        for problem in problems:
            warnings.warn(problem, stacklevel=1)


def _patch(
    holder: object, name: str, replacement: Function, problems: Sequence[str]
) -> Callable[[], None]:
    """Replace a function of a class or a module, and return what undoes that."""
    original = vars(holder)[name]
    function = getattr(original, "__func__", original)  # It may be a class method.
    is_installed = True

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        patched = Patched.find(args, kwargs) if is_installed else None
        if patched is None:
            return function(*args, **kwargs)
        if problems:
            raise SideVocabError(problems[0])
        return replacement(patched, function, *args, **kwargs)

    def undo() -> None:
        nonlocal is_installed
        is_installed = False  # Another library's later patch stays, and may still call ours.
        if vars(holder).get(name) is installed:
            setattr(holder, name, original)

    installed = wrapper if function is original else type(original)(wrapper)
    setattr(holder, name, installed)
    return undo


def _version_problems(module: ModuleType) -> list[str]:
    library = module.__name__.partition(".")[0]
    with suppress(KeyError, metadata.PackageNotFoundError):
        bounds, version = VERSIONS[library], metadata.version(library)
        if not SpecifierSet(bounds).contains(version, prereleases=True):
            return [
                f"sidevocab's packs don't work with {library} {version}. Upgrade sidevocab, or "
                f"run: pip install '{library}{bounds}'"
            ]
    return []


def _missing(module: ModuleType, path: str) -> str:
    return (
        f"{module.__name__} has no {path}, which sidevocab must patch for packs to work with it. "
        "Upgrade sidevocab, or install an earlier version of that library."
    )


installer = Installer(PATCHES)
