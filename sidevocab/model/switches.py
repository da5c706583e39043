"""Which packs are active, for the whole model and inside each `using` block."""

from collections.abc import Callable, Sequence
from typing import Any

from sidevocab.model.request import Request, open_requests
from sidevocab.model.router import Router
from sidevocab.model.selection import Selection
from sidevocab.tokenization.term_index import TermIndex


class Switches:
    """The selection that `use` made, and one for each open block. The registry locks changes.

    A caller inside a block follows that block. Any other follows the latest switch that still
    stands, so that a block also covers a thread that it starts, as a streamer needs.

    Args:
        router: The router, whose mask is kept at that of the latest switch.
    """

    def __init__(self, router: Router) -> None:
        self._router = router
        self._outside = Request(router, [Selection({}, router.side_ids, router.device)])
        self._switches: tuple[Request, ...] = (self._outside,)  # The latest is last.

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the blocks, which would never end in a copy."""
        outside = Request(self._router, self._switches[-1].rows)
        return {"_router": self._router, "_outside": outside, "_switches": (outside,)}

    @property
    def active(self) -> Selection:
        """The packs that are active for the caller."""
        return (self._own_block() or self._switches[-1]).rows[0]

    def active_term_indexes(self) -> tuple[TermIndex, ...]:
        """Return the terms that the tokenizer is to merge for the caller."""
        return self.active.term_indexes

    def use(self, selection: Selection) -> None:
        """Switch to `selection`: inside a block until that ends, and otherwise for good."""
        switch = self._own_block() or self._outside
        switch.set_rows([selection])
        self._set([*self._others(switch), switch])

    def begin(self, selection: Selection) -> Request:
        """Switch to `selection` until `end`. The caller opens the request that is returned."""
        block = Request(self._router, [selection])
        self._set([*self._switches, block])
        return block

    def end(self, block: Request) -> None:
        """Take back the switch that `begin` made."""
        block.is_binding = False
        self._set(self._others(block))

    def select_again(self, select: Callable[[Sequence[str]], Selection]) -> None:
        """Replace each selection with what `select` makes of its names, after packs changed."""
        for switch in self._switches:
            switch.set_rows([select(list(switch.rows[0].packs))])
        self._set(self._switches)

    def _own_block(self) -> Request | None:
        requests = open_requests.of_caller(id(self._router))
        return next((request for request in requests if request in self._switches), None)

    def _others(self, switch: Request) -> list[Request]:
        return [other for other in self._switches if other is not switch]

    def _set(self, switches: Sequence[Request]) -> None:
        self._switches = tuple(switches)
        self._router.logit_mask = switches[-1].logit_mask
