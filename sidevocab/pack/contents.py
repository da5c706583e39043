"""The pack itself."""

import logging
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.errors import PackError, SideVocabError, WrongBaseError
from sidevocab.host.anatomy import Host
from sidevocab.host.loading import HUB_ID
from sidevocab.layers.pieces import Pieces
from sidevocab.layers.weights import SideWeights
from sidevocab.pack import card, format, tensors
from sidevocab.pack.fingerprint import Base
from sidevocab.pack.folder import CARD, FILES, write_folder
from sidevocab.pack.manifest import Manifest
from sidevocab.terms import Term, clean_terms
from sidevocab.tokenization.speller import Speller
from sidevocab.tokenization.tokenizer import PackTokenizer

logger = logging.getLogger(__name__)

_UNTRAINED_SHARE = 1e-5


@dataclass(frozen=True, eq=False, repr=False)
class Pack:
    """A domain's terms, and the side weights that teach them to one base model.

    >>> pack = Pack.from_terms(model, tokenizer, ["apixaban"])
    >>> pack.save_pretrained("packs/drugs")
    >>> [term.text for term in Pack.from_pretrained("packs/drugs").terms]
    ['apixaban']
    """

    manifest: Manifest
    terms: tuple[Term, ...]
    stored_tensors: Mapping[str, Tensor]

    @classmethod
    def from_terms(
        cls,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        terms: Iterable[str | Term],
    ) -> "Pack":
        """An untrained pack. Its rows are mixed from each term's pieces, and it stays quiet."""
        host = Host(model, tokenizer)
        spelled = spell_listed(terms, Speller(host.tokenizer))
        weights = SideWeights.starting(spelled, host.sample_rows(), host.head_width)
        # No side logit exceeds a base one by more than the bias, so their sum is bounded.
        quiet = math.log(_UNTRAINED_SHARE / len(weights.bias))
        # A cap squeezes the logits together, which a lower bias makes up for.
        torch.nn.init.constant_(weights.bias, quiet * (3 if host.measure_logit_scale().cap else 1))
        manifest = Manifest(base=Base.of(host), anchored=host.writes_in_order)
        return cls.from_state(manifest, spelled, weights.state_dict())

    @classmethod
    def from_state(
        cls, manifest: Manifest, terms: Iterable[Term], state: Mapping[str, Tensor]
    ) -> "Pack":
        """A pack of the state of `SideWeights`, rounded as it will be stored."""
        stored = tensors.compress({name: each.to("cpu", copy=True) for name, each in state.items()})
        return cls(manifest, tuple(terms), stored)

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
    ) -> "Pack":
        """Read and check a pack from a folder or a Hub id. No code from it is run."""
        if not isinstance(source, str | os.PathLike):
            raise PackError(f"Give a pack's folder or its Hub id, not {source!r:.60}.")
        folder = Path(source).expanduser()
        if not os.path.lexists(folder):
            missing = f"There is no pack at {folder}"
            # `packs/biomd` beside a folder `packs` is a slip of the hand, not a Hub id.
            is_local = "/" not in str(source) or os.path.lexists(folder.parent)
            if is_local or not isinstance(source, str) or not re.match(HUB_ID, source):
                raise PackError(f"{missing}. Give a pack's folder, or its Hub id as owner/name.")
            try:
                downloaded = snapshot_download(
                    source,
                    revision=revision,
                    token=token,
                    local_files_only=local_files_only,
                    allow_patterns=list(FILES),
                )
            except (OSError, ValueError) as error:
                raise PackError(
                    f"{missing}, and the Hub gave none of that name ({type(error).__name__}). "
                    "Check the path or the id, and your access to it."
                ) from error
            folder = Path(downloaded)
        return cls(*format.from_folder(folder))

    def with_weights(self, weights: SideWeights) -> "Pack":
        """This pack after the user's own training, or itself if that changed nothing."""
        before = tensors.expand(self.stored_tensors)
        if all(torch.equal(now.cpu(), before[name]) for name, now in weights.named_parameters()):
            return self
        if not all(each.isfinite().all() for each in weights.parameters()):
            raise PackError("Training has made the pack's weights NaN. Lower the learning rate.")
        manifest = self.manifest.model_copy(update={"tuned": True})
        return self.from_state(manifest, self.terms, weights.state_dict())

    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the pack as `folder`, all at once. Only another pack is ever overwritten."""
        write_folder(Path(folder).expanduser(), self.files(), overwrite=overwrite)

    def files(self) -> dict[str, bytes]:
        """What `save_pretrained` writes, by file name."""
        files = format.to_files(self.manifest, self.terms, self.stored_tensors)
        return files | {CARD: card.model_card(self.manifest, self.terms).encode()}

    def tokenizer(self, base_tokenizer: PreTrainedTokenizerBase) -> PackTokenizer:
        """The tokenizer that the pack gives when it is loaded alone, with no model needed."""
        base_tokenizer = getattr(base_tokenizer, "base_tokenizer", base_tokenizer)
        self.manifest.base.check_tokenizer(base_tokenizer)
        tokenizer = PackTokenizer.over(base_tokenizer, self.manifest.base.vocabulary_size)
        backend = tokenizer.backend_tokenizer
        backend.active = (backend.add(self.terms, backend.side_start),)
        return tokenizer

    @property
    def trained(self) -> bool:
        return self.manifest.training is not None or self.manifest.tuned

    @property
    def interrupted(self) -> bool:
        return self.manifest.training is not None and not self.manifest.training.completed

    def unpack(self, host: Host) -> tuple[SideWeights, Pieces]:
        """A copy of the pack's weights, and its pieces as `host` embeds them."""
        weights = tensors.blank_weights(self.terms, self.manifest.base)
        if host.head and host.head_width != len(weights.hidden_mean):
            raise WrongBaseError(
                "This pack was made on the base without its output head, and doesn't fit that "
                "head. Make it again on this model."
            )
        state = {name: each.clone() for name, each in tensors.expand(self.stored_tensors).items()}
        weights.load_state_dict(state, assign=True)
        return weights, weights.pieces(self.terms, host.embed, anchored=self.manifest.anchored)

    def __repr__(self) -> str:
        state = "trained" if self.trained else "untrained"
        return f"<Pack of {len(self.terms):,} terms for {self.manifest.base.label}, {state}>"


def spell_listed(terms: Iterable[str | Term], speller: Speller) -> list[Term]:
    """The listed terms that need side ids, with their forms. The others are named in the log."""
    listed = clean_terms(terms)
    spelled = speller.with_forms(listed)
    if not spelled:
        raise SideVocabError(
            "None of the terms needs a new token: each is one base token already."
            if listed
            else "The list of terms is empty. Give at least one."
        )
    kept = {term.text for term in spelled}
    if skipped := [term.text for term in listed if term.text not in kept]:
        logger.warning(
            "Left out %d of the terms, as one base token already or the same as another: %s",
            len(skipped),
            ", ".join(map(repr, skipped[:10])) + (", ..." if len(skipped) > 10 else ""),
        )
    return spelled
