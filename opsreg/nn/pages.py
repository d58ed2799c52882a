"""Who holds which pages of a paged cache. It is all on the host, and holds no tensor."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping

from opsreg.ops.expect import at_least


class PagePool:
    """Lends pages, numbered from 0, to owners such as users or requests. It takes no lock."""

    def __init__(self, pages: int, page_size: int) -> None:
        at_least("pages", pages, 1)
        at_least("page_size", page_size, 1)
        self._count, self._page_size = pages, page_size
        self._free = list(range(pages))[::-1]
        self._held: OrderedDict[Hashable, list[int]] = OrderedDict()  # The least recent is first.

    def pages_of(self, owner: Hashable) -> tuple[int, ...]:
        """In the order of the owner's rows, as a page table lists them."""
        return tuple(self._held.get(owner, ()))

    def reserve(self, rows: Mapping[Hashable, int]) -> list[Hashable]:
        """Gives each owner of a batch the pages for that many rows, keeping its first ones.

        It returns the other owners that lost their pages, the least recently reserved for first.
        An owner for which there is no room even then keeps what it had.
        """
        for owner, count in rows.items():
            at_least(f"rows[{owner!r}]", count, 0)
        needed = {owner: -(-count // self._page_size) for owner, count in rows.items()}
        batch = {owner: self._held.pop(owner, []) for owner in needed}
        for owner, pages in batch.items():
            self._free += pages[needed[owner] :]
            del pages[needed[owner] :]

        evicted, obtainable = [], self._count - sum(map(len, batch.values()))
        for owner, pages in batch.items():
            if (more := needed[owner] - len(pages)) <= obtainable:
                while len(self._free) < more:
                    evicted.append(next(iter(self._held)))
                    self.release(evicted[-1])
                pages += (self._free.pop() for _ in range(more))
                obtainable -= more
        self._held.update((owner, pages) for owner, pages in batch.items() if pages)
        return evicted

    def release(self, owner: Hashable) -> None:
        """Frees whatever pages the owner holds."""
        self._free += self._held.pop(owner, ())
