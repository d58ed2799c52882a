"""Finds a sequence's rows in a paged cache. Whatever the table holds, a slot stays in the cache."""

from typing import Any, NamedTuple

from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.launch import packed


class Paged(NamedTuple):
    """Row j of sequence b is at [table[b, j // P], j % P] of each cache [pages, P, ...]."""

    keys: Tensor
    values: Tensor
    table: Tensor
    lengths: Tensor

    @property
    def capacity(self) -> Any:
        """The rows that the table can list for one sequence."""
        return self.table.shape[1] * self.keys.shape[1]


@triton.jit
def slots_of(table, row, wanted, pages, PAGE: tl.constexpr):
    """The slots of one sequence's rows, and which of those wanted have a page."""
    page = tl.load(table + row // PAGE, wanted, other=-1).to(tl.int64)
    return page * PAGE + row % PAGE, (page >= 0) & (page < pages)


def paged_arguments(paged: Paged | None) -> dict[str, Any]:
    """What a kernel takes to call `slots_of`, or as many Nones."""
    names = "key_cache", "value_cache", "page_table", "table_width", "pages", "PAGE"
    if paged is None:
        return dict.fromkeys(names)
    sizes = paged.table.shape[1], paged.keys.shape[0], int(paged.keys.shape[1])
    return dict(zip(names, (*map(packed, paged[:3]), *sizes), strict=True))
