"""What all the steps of one build share."""

from dataclasses import dataclass
from functools import cached_property

import torch

from sidevocab.building.drafter import TrainedDrafter
from sidevocab.building.recipe import precision_of
from sidevocab.config import BuildConfig
from sidevocab.distributed import Distributed
from sidevocab.evaluation.frozen import FrozenModel
from sidevocab.model.view import ModelView
from sidevocab.pack import Pack, history
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.manifest import Manifest, Version
from sidevocab.pack.weights import Part


@dataclass(frozen=True)
class Job:
    """One call of `sidevocab.build`.

    Attributes:
        view: The base.
        config: The options, as they were given.
        extend: The pack to add to.
        distributed: The processes that share the build.
        show: Whether to show progress.
    """

    view: ModelView
    config: BuildConfig
    extend: Pack | None
    distributed: Distributed
    show: bool

    @cached_property
    def base(self) -> BaseFingerprint:
        """The base's fingerprint."""
        return BaseFingerprint.of(self.view)

    @cached_property
    def frozen(self) -> FrozenModel:
        """The copy of the base that training runs."""
        dtype = getattr(torch, precision_of(self.config, self.view))
        return FrozenModel(self.view, dtype, checkpointing=self.config.gradient_checkpointing)

    def pack(
        self, version: Version, parts: tuple[Part, ...], drafter: TrainedDrafter | None
    ) -> Pack:
        """Return what a step has made as one version, after those of any pack that it extends."""
        weights, record = drafter or (None, None)
        versions = (version.model_copy(update={"drafting": record}),)
        manifest = Manifest(base=self.base, anchored=self.view.writes_in_order, versions=versions)
        new = history.Contents(manifest, parts, weights)
        return Pack(*(history.merged(self.extend.contents, new) if self.extend else new))
