"""Having trl's trainers score side ids, and compare with a reference that has the packs too."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial, wraps
from types import MethodType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from sidevocab.errors import SideVocabError
from sidevocab.integrations.head import HeadAccess
from sidevocab.integrations.library import LibraryIntegration, LibraryPatches, holding
from sidevocab.model.architectures import tokenizer_of
from sidevocab.pack.registry import PackRegistry
from sidevocab.tokenization.tokenizer import PackTokenizer

_WITH_REFERENCE = "DPO", "KTO", "GRPO", "RLOO"
_TRAINERS = "SFT", "Reward", *_WITH_REFERENCE

_policy: ContextVar["TrlIntegration | None"] = ContextVar("policy", default=None)
"""The wrapped model whose trainer is being made."""


class TrlIntegration(LibraryIntegration):
    """Gives trl what it needs of one wrapped model."""

    patches = LibraryPatches()

    def __init__(self, registry: PackRegistry) -> None:
        super().__init__(registry.view.model)
        self._registry = registry
        self._starting_packs: nn.ModuleDict | None = None

    def check_arguments(self, arguments: dict[str, Any]) -> None:
        """Refuse the arguments of a trainer that would leave the packs out, and fill in ours."""
        registry = self._registry
        processor = arguments.get("processing_class")
        if processor is None:  # trl would load the base's.
            sees_images = "image" in self._model.input_modalities
            processor = self._model.sidevocab.processor if sees_images else registry.tokenizer
            arguments["processing_class"] = processor
        if not registry.active.packs:
            return
        if not isinstance(tokenizer_of(processor), PackTokenizer):
            raise SideVocabError(
                "The trainer's tokenizer knows no packs, so their tokens would never be trained. "
                "Pass processing_class=vocab.tokenizer, or vocab.processor."
            )
        reference = arguments.get("ref_model")
        if reference is not None and _width(reference) != _width(self._model):
            raise SideVocabError(
                "ref_model lacks the model's packs. Leave it out to get a frozen copy of the "
                "model, or call sidevocab.wrap() on it and load the same packs."
            )
        if getattr(arguments.get("args"), "use_vllm", False):
            raise SideVocabError("vLLM would sample without sidevocab's packs. Set use_vllm=False.")

    @contextmanager
    def keeping_precision(self) -> Iterator[None]:
        """Undo the cast to 16 bits that trl gives every trainable weight on a quantised base."""
        originals = [(weight, weight.data) for weight in self._registry.router.parameters()]
        yield
        for weight, original in originals:
            weight.data = original.to(weight.device)

    def reference_model(self, name: str) -> PreTrainedModel | None:
        """Return a frozen copy of the model, if `name` is what the model was loaded from."""
        if name != self._model.config.name_or_path:
            return None
        reference = copy.deepcopy(self._model).requires_grad_(False).eval()
        if not hasattr(reference, "_hf_hook"):
            # An earlier trainer's `forward` would call the model, and not its copy.
            vars(reference).pop("forward", None)
            vars(reference).pop("_original_forward", None)
        return reference

    def note_starting_packs(self) -> None:
        """Keep the trainable packs as they are now, for `with_starting_packs`."""
        self._starting_packs = copy.deepcopy(self._registry.router.learners).requires_grad_(False)

    @contextmanager
    def with_starting_packs(self) -> Iterator[None]:
        """Run the model with the packs as they were before training, as a reference must."""
        router = self._registry.router
        learners = router.learners
        if self._starting_packs is not None:
            router.learners = self._starting_packs.to(router.inputs.device)
        try:
            yield
        finally:
            router.learners = learners


class _WithWholeHead:
    """A model as trl's fused `forward` is to see it."""

    def __init__(self, model: PreTrainedModel, head: HeadAccess) -> None:
        self._model = model
        self.get_output_embeddings = head.whole

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _init_trainer(module: str, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    policy = TrlIntegration.of(call.arguments.get("model"))
    if policy is None:
        original(*args, **kwargs)
        return
    if missing := TrlIntegration.patches.missing.get(module):
        raise SideVocabError(
            f"This version of trl has no {missing[0]} in {module}, so it would train without the "
            "packs. Upgrade sidevocab, or run: pip install 'trl==1.21.*'"
        )
    policy.check_arguments(call.arguments)
    with holding(_policy, policy), policy.keeping_precision():
        original(*call.args, **call.kwargs)


def _create_model(original: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
    """trl loads its reference by the policy's name, which gives the base as it was untrained."""
    policy = _policy.get()
    reference = policy.reference_model(name) if policy else None
    return original(name, *args, **kwargs) if reference is None else reference


def _add_fused_head(
    original: Callable[..., None], model: PreTrainedModel, *args: Any, **kwargs: Any
) -> None:
    original(model, *args, **kwargs)
    integration = TrlIntegration.of(model)
    if integration is None:
        return
    integration.note_starting_packs()
    fused = model.forward.__func__

    @wraps(fused)
    def forward(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        vocab = getattr(self, "sidevocab", None)  # `self` may be a copy, or unwrapped by now.
        return fused(
            self if vocab is None else _WithWholeHead(self, vocab.head_access), *args, **kwargs
        )

    model.forward = MethodType(forward, model)


@contextmanager
def _use_adapter(
    original: Callable[..., AbstractContextManager[None]], model: nn.Module, **options: Any
) -> Iterator[None]:
    """With peft, trl's reference is the policy under another adapter or none."""
    integration = TrlIntegration.of(model)
    packs = integration.with_starting_packs() if integration else nullcontext()
    with original(model, **options), packs:
        yield


def _width(model: PreTrainedModel) -> int:
    return int(model.config.get_text_config().vocab_size)


for _trainer in _TRAINERS:  # Each module has imported the functions under its own names.
    _module = f"trl.trainer.{_trainer.lower()}_trainer"
    _around = partial(TrlIntegration.patches.around, _module)
    _around(f"{_trainer}Trainer.__init__")(partial(_init_trainer, _module))
    _around("create_model_from_path")(_create_model)
    if _trainer != "Reward":
        _around("add_fused_lm_head")(_add_fused_head)
    if _trainer in _WITH_REFERENCE:
        _around("use_adapter")(_use_adapter)
