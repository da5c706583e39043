"""Which pack owns which token ids."""

from sidevocab.errors import SideVocabError

# Without a capacity, freed ids stay unused until they would widen the logits by this much.
_MAX_UNUSED_IDS = 16_384


class IdRanges:
    """Hands out ranges of ids, moving forward so that freed ones are reused last.

    Args:
        start: The first side id. A pack that is loaded alone always starts here.
        capacity: How many ids there are to hand out, or None for no limit.
    """

    def __init__(self, start: int, capacity: int | None = None) -> None:
        self.start = start
        self.capacity = capacity
        self.owned: dict[str, range] = {}
        self._cursor = start

    @property
    def stop(self) -> int:
        """The width of the logits that these ranges need."""
        if self.capacity is not None:
            return self.start + self.capacity
        return max((ids.stop for ids in self.owned.values()), default=self.start)

    def claim(self, name: str, count: int, preferred: int | None = None) -> range:
        """Give `name` a range of `count` ids, from the id `preferred` on if those are free."""
        in_use = sum(len(ids) for ids in self.owned.values())
        if preferred is not None and self._is_free(preferred, count):
            first = preferred
        else:
            limit = self.start + (self.capacity or in_use + count + _MAX_UNUSED_IDS)
            first = self._first_gap(self._cursor if self.owned else self.start, count)
            if first + count > limit:
                first = self._first_gap(self.start, count)
        if not self._is_free(first, count):
            raise SideVocabError(
                f"The pack needs {count:,} ids in a row, and other packs hold {in_use:,} of the "
                f"capacity of {self.capacity:,}. Unload one, or wrap with a larger capacity."
            )
        self.owned[name] = range(first, first + count)
        self._cursor = first + count
        return self.owned[name]

    def release(self, name: str) -> None:
        """Free the ids that `name` owns."""
        del self.owned[name]

    def _is_free(self, first: int, count: int) -> bool:
        fits = self.capacity is None or first + count <= self.stop
        return fits and first >= self.start and self._first_gap(first, count) == first

    def _first_gap(self, first: int, count: int) -> int:
        """Return the lowest id from `first` on that starts `count` unowned ids."""
        for ids in sorted(self.owned.values(), key=lambda ids: ids.start):
            if first < ids.stop and ids.start < first + count:
                first = ids.stop
        return first
