"""Which pack owns which token ids."""

from sidevocab.errors import SideVocabError

# Without a capacity, freed ids lie fallow until they would widen the logits by this much.
_FALLOW_IDS = 16_384


class IdRanges:
    """Hands out ids from `start` up, moving forward so that freed ranges are reused last.

    A pack loaded alone always starts at `start`.
    """

    def __init__(self, start: int, capacity: int | None = None) -> None:
        self.start, self.capacity = start, capacity
        self.owned: dict[str, range] = {}
        self._cursor = start

    @property
    def stop(self) -> int:
        """The width of the logits that these ranges need."""
        if self.capacity is not None:
            return self.start + self.capacity
        return max((ids.stop for ids in self.owned.values()), default=self.start)

    def claim(self, name: str, count: int, wish: int | None = None) -> range:
        """`wish` is the first id to give, if that range is free."""
        in_use = sum(map(len, self.owned.values()))
        limit = self.start + (self.capacity or in_use + count + _FALLOW_IDS)
        first = self._first_gap(self._cursor if self.owned else self.start, count)
        if first + count > limit:
            first = self._first_gap(self.start, count)
        is_in_reach = wish is not None and (self.capacity is None or wish + count <= limit)
        if wish and is_in_reach and self.start <= wish == self._first_gap(wish, count):
            first = wish
        if self.capacity is not None and first + count > limit:
            raise SideVocabError(
                f"The pack needs {count:,} ids in a row, and other packs hold {in_use:,} of the "
                f"capacity of {self.capacity:,}. Unload one, or wrap with a larger capacity."
            )
        self.owned[name] = range(first, first + count)
        self._cursor = first + count
        return self.owned[name]

    def release(self, name: str) -> None:
        del self.owned[name]

    def _first_gap(self, first: int, count: int) -> int:
        for ids in sorted(self.owned.values(), key=lambda ids: ids.start):
            if first < ids.stop and ids.start < first + count:
                first = ids.stop
        return first
