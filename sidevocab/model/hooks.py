"""Hooking a router into a model, and checking that the model then treats side ids rightly."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from sidevocab.model.patches import ModelPatches, mark_as_hooked
from sidevocab.model.quirks import id_readers
from sidevocab.model.router import Router
from sidevocab.model.rows import Rows
from sidevocab.model.selection import LogitMask
from sidevocab.model.self_check import CloneCheck
from sidevocab.model.view import LogitScale, ModelView


class RouterHooks:
    """Registers the router's methods as forward hooks on the embedding and the head.

    They are bound methods, which survive pickling and follow a deep copy as closures would not.
    """

    def __init__(self, view: ModelView, router: Router, logit_scale: LogitScale) -> None:
        self._view = view
        self._router = router
        self._has_capped_logits = bool(logit_scale.cap)
        self._hooks: list[RemovableHandle] = []
        self._hooked_modules: list[nn.Module] = []

    def attach(self) -> None:
        """Register the hooks."""
        view, router = self._view, self._router
        embeddings, readers = view.embeddings, id_readers(view.model)
        embeddings += [view.decoder_embedding] if view.decoder_embedding else []
        for embedding in embeddings:
            is_second = embedding is view.decoder_embedding
            after = self._after_decoder_embedding if is_second else router.after_embedding
            self._hooks += [
                embedding.register_forward_pre_hook(router.before_embedding, with_kwargs=True),
                embedding.register_forward_hook(after, prepend=True),
            ]
        for reader in readers:
            self._hooks.append(reader.register_forward_pre_hook(router.before_id_reader))
        if view.head:
            self._hooks.append(view.head.register_forward_hook(router.after_head, prepend=True))
        if view.head and view.outside_bias:
            self._hooks.append(view.head.register_forward_pre_hook(self._extend_outside_bias))
        if self._has_capped_logits:
            self._hooks.append(view.model.register_forward_hook(router.after_capped_model))

        self._hooked_modules = [*embeddings, *readers, *([view.head] if view.head else [])]
        for module in self._hooked_modules:
            mark_as_hooked(module, True)

    def detach(self) -> None:
        """Remove the hooks, and what they left on the model."""
        for hook in self._hooks:
            hook.remove()
        for module in self._hooked_modules:
            mark_as_hooked(module, False)
        if self._view.outside_bias:
            self._view.outside_bias.restore()

    def _after_decoder_embedding(
        self, module: nn.Module, args: tuple[Any, ...], rows: Tensor
    ) -> Tensor:
        """Embed a side id as its stand-in, plus how far it is from that in the encoder's table.

        A pack has one embedding for each id, and the two tables may have drifted apart.
        """
        (stand_ins,) = self._router.before_id_reader(module, (args[0].sidevocab_ids,))
        # Calling `forward` skips the hooks.
        in_encoder = self._view.embedding.forward(stand_ins.to(self._view.device))
        offsets = self._router.after_embedding(module, args, in_encoder) - in_encoder
        offsets = functional.pad(offsets, (0, rows.shape[-1] - offsets.shape[-1]))
        return module.forward(stand_ins) + offsets.to(rows)

    def _extend_outside_bias(self, head: nn.Module, args: tuple[Tensor, ...]) -> None:
        """Pad the bias in each pass, so that it follows training and changes of device."""
        bias = self._view.outside_bias
        assert bias is not None
        bias.extend(self._router.side_part_of(bias.values))


def check_routing(view: ModelView, router: Router, patches: ModelPatches) -> None:
    """Try a hooked model on side ids that clone base tokens. The router must be empty.

    Raises:
        UnsupportedModelError: The clones don't act as their originals.
    """
    check = CloneCheck(view)
    clones = range(router.side_start, router.side_start + len(check.originals))
    with view.trial():
        router.resize(clones.stop)
        router.place(clones, cloned_rows(view, check.originals))
        router.logit_mask = LogitMask(router.owned, (router.slots(clones),))
        patches.set_width(clones.stop)
    check.verify(clones)
    router.resize(router.side_start)
    patches.set_width(None)


def cloned_rows(view: ModelView, base_ids: list[int]) -> Rows:
    """Return side rows that should behave exactly as `base_ids` do."""
    anchors = torch.tensor(base_ids, dtype=torch.long, device=view.device)
    inputs = view.embed(anchors)
    outputs = inputs.new_zeros(len(anchors), view.head_width if view.head else 0)
    return Rows(inputs, outputs, inputs.new_zeros(len(anchors)), anchors, stand_ins=anchors)
