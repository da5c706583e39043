"""Getting the drafter of a selection of packs ready to run."""

from weakref import WeakKeyDictionary

import torch

from sidevocab.generation.drafting.runner import Runner
from sidevocab.generation.drafting.tree import DraftSource
from sidevocab.model.view import ModelView
from sidevocab.pack.card import most_saving
from sidevocab.pack.selection import LoadedPack, Selection
from sidevocab.pack.weights import blank_drafter
from sidevocab.terms import has_unknown

_PHRASES = 200

_Key = tuple[torch.device, int]


class DraftSources:
    """Makes each `DraftSource` on first use, and keeps it while its pack is loaded."""

    def __init__(self) -> None:
        self._made: WeakKeyDictionary[LoadedPack, dict[_Key, DraftSource]] = WeakKeyDictionary()

    def of(self, selection: Selection, runner: Runner) -> DraftSource | None:
        """Return the source for `selection`. The first pack that has a trained drafter serves."""
        drafting = [loaded for loaded in selection.packs.values() if loaded.options.drafting]
        if not drafting:
            return None
        owner = min(drafting, key=lambda loaded: loaded.pack.drafter is None)
        stack = hash(tuple(selection.packs.values()))
        made, key = self._made.setdefault(owner, {}), (runner.device, stack)
        if key not in made:
            made[key] = runner.without_user_hooks(lambda: self._make(owner, selection, runner.view))
        return made[key]

    def _make(self, owner: LoadedPack, selection: Selection, view: ModelView) -> DraftSource:
        pack, phrases = owner.pack, []
        if pack.drafter:
            drafter = pack.drafter.weights(pack.manifest.base)
        else:
            drafter = blank_drafter(pack.manifest.base)
            if not owner.is_written.any():
                # The latest places count for most, so the best terms go last.
                forms = (term.forms[0] for term in reversed(most_saving(pack.terms, _PHRASES)))
                phrases = [int(piece) for form in forms if not has_unknown(form) for piece in form]
        forms_by_id, written = selection.spellings()
        return DraftSource(drafter.to(view.device), view.embed, forms_by_id, written, phrases)


def ids_of(selection: Selection, view: ModelView) -> list[range]:
    """Return the ids of the base, and those of each pack in `selection`."""
    return [range(view.side_start), *(loaded.ids for loaded in selection.packs.values())]
