"""Hooking a router into a model, and the self-check that side ids then work as tokens do."""

from collections import OrderedDict
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.model.architectures import id_readers
from sidevocab.model.head import SideEmbeddings
from sidevocab.model.patches import Attachment, ModelPatches
from sidevocab.model.request import LogitMask
from sidevocab.model.router import Router
from sidevocab.model.view import PROBE_TOKENS, LogitScale, ModelView, quietly, same_draws


class RouterHooks(Attachment):
    """Registers the router's methods as forward hooks on the embedding and the head.

    They are bound methods, which survive pickling and follow a deep copy as closures would not.
    """

    def __init__(self, view: ModelView, router: Router, logit_scale: LogitScale) -> None:
        super().__init__()
        self._view = view
        self._router = router
        self._has_capped_logits = bool(logit_scale.cap)
        self._hooked_modules: list[nn.Module] = []

    def attach(self) -> None:
        """Register the hooks."""
        view, router, hooks = self._view, self._router, self._hooks
        embeddings = dict.fromkeys(view.embeddings, router.after_embedding)
        if view.decoder_embedding:
            embeddings[view.decoder_embedding] = self._after_decoder_embedding
        for module, after in embeddings.items():
            hooks.append(
                module.register_forward_pre_hook(router.before_embedding, with_kwargs=True)
            )
            hooks.append(module.register_forward_hook(after, prepend=True))
        readers = id_readers(view.model)
        hooks += [reader.register_forward_pre_hook(router.before_id_reader) for reader in readers]
        if view.head:
            hooks.append(view.head.register_forward_hook(router.after_head, prepend=True))
        if view.head and view.outside_bias:
            hooks.append(view.head.register_forward_pre_hook(self._extend_outside_bias))
        if self._has_capped_logits:
            hooks.append(view.model.register_forward_hook(router.after_capped_model))

        self._hooked_modules = [*embeddings, *readers, *([view.head] if view.head else [])]
        self._set_dict_type(OrderedDict)

    def detach(self) -> None:
        """Remove the hooks, and what they left on the model."""
        super().detach()
        self._set_dict_type(dict)
        if self._view.outside_bias:
            self._view.outside_bias.restore()

    def _set_dict_type(self, dict_type: type[dict[str, object]]) -> None:
        """Make graphs that were compiled without the hooks stop matching, or match again.

        `torch.compile` doesn't notice a module's first hook, but it guards on the type of these
        private dicts. Its supported remedies would recompile every model in the process.
        """
        for module in self._hooked_modules:
            for name in "_parameters", "_buffers", "_modules":
                vars(module)[name] = dict_type(vars(module)[name])

    def _after_decoder_embedding(
        self, module: nn.Module, args: tuple[Any, ...], output: Tensor
    ) -> Tensor:
        """Embed a side id as its stand-in, plus its offset from that in the encoder's embedding.

        A pack has one input embedding for each id, and the two tables may have drifted apart.
        """
        stand_ins = self._router.with_stand_ins(args[0].sidevocab_ids)
        # Calling `forward` skips the hooks.
        in_encoder = self._view.embedding.forward(stand_ins.to(self._view.device))
        offsets = self._router.after_embedding(module, args, in_encoder) - in_encoder
        offsets = functional.pad(offsets, (0, output.shape[-1] - offsets.shape[-1]))
        return module.forward(stand_ins) + offsets.to(output)

    def _extend_outside_bias(self, head: nn.Module, args: tuple[Tensor, ...]) -> None:
        """Pad the bias in each pass, so that it follows training and changes of device."""
        bias = self._view.outside_bias
        assert bias is not None
        bias.extend(self._router.side_part_of(bias.values))


def cloned_embeddings(view: ModelView, base_ids: list[int]) -> SideEmbeddings:
    """Return the tensors for side ids that should behave exactly as `base_ids` do."""
    anchors = torch.tensor(base_ids, dtype=torch.long, device=view.device)
    inputs = view.embed(anchors)
    outputs = inputs.new_zeros(len(anchors), view.head_width if view.head else 0)
    bias = inputs.new_zeros(len(anchors))
    return SideEmbeddings(inputs, outputs, bias, anchors, stand_ins=anchors)


def check_routing(view: ModelView, router: Router, patches: ModelPatches) -> None:
    """Check that side ids which clone base tokens act as those tokens. The router must be empty.

    Raises:
        UnsupportedModelError: They don't, or the model can't be run.
    """
    special_ids = set(view.tokenizer.all_special_ids)
    plain_ids = (i for i in range(view.token_count // 3, view.token_count) if i not in special_ids)
    originals = list(islice(plain_ids, PROBE_TOKENS // 2))
    clones = range(router.side_start, router.side_start + len(originals))
    base_ids, mixed_ids = torch.tensor([originals * 2]), torch.tensor([[*originals, *clones]])

    with view.trial():
        expected = _first_output(view, base_ids)
        has_loss = view.head is not None and _gives_a_loss(view, base_ids)
        router.resize(clones.stop)
        router.place(clones, cloned_embeddings(view, originals))
        router.logit_mask = LogitMask(router.owned, (router.slots(clones),))
        patches.set_width(clones.stop)
        actual = _first_output(view, mixed_ids)
        keeps_loss = not has_loss or _gives_a_loss(view, mixed_ids)
    router.resize(router.side_start)
    patches.set_width(None)

    if not _is_close(actual[..., : expected.shape[-1]], expected):
        raise view.refusal("it reads token ids somewhere other than in its embedding")
    if view.head and not _is_close(actual[..., clones.start :], actual[..., originals]):
        raise view.refusal("its logits don't come from its output head alone")
    if not keeps_loss:
        raise view.refusal("its loss can't be made to count side logits")


@same_draws()
def _first_output(view: ModelView, ids: Tensor) -> Tensor:
    """Return the logits, or the last hidden states of a model that has no head."""
    return view.run(ids)[0]


@same_draws()
def _gives_a_loss(view: ModelView, ids: Tensor) -> bool:
    """Return whether the model computes a loss from text alone. GIT, for one, needs an image."""
    with quietly(), suppress(RuntimeError, ValueError, IndexError, TypeError):  # GPT-2 warns.
        view.run(ids, with_loss=True)
        return True
    return False


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    # The arithmetic is the same on both sides, but some GPU kernels aren't deterministic.
    largest = float(expected.abs().nan_to_num(posinf=0).max())
    tolerance = 4 * torch.finfo(expected.dtype).eps * largest
    return actual.shape == expected.shape and actual.allclose(expected, rtol=0, atol=tolerance)
