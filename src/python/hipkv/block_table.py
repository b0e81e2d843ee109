"""Block tables, which give each request's token positions their slots."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from ._arrays import Array, optional_output, output, shape_of
from ._call import Descriptor, check_descriptor, run
from ._writes import writes
from .launch import Launch


@dataclass(frozen=True)
class BlockTable(Descriptor):
    """slot = pages[request, position // page_size] * slots_per_page + position % page_size

    page_size: required, unless the operation has a cache that gives it.
    slots_per_page: more than page_size where layers share pages.
    num_pages: the bound of a page.
    world_size, rank, interleave: context parallelism deals a request's tokens to the ranks in
        runs of `interleave`. A rank's table holds only its own.
    """

    pages: Array
    page_size: int = 0
    _: KW_ONLY
    slots_per_page: int = 0
    num_pages: int = 0
    world_size: int = 0
    rank: int = 0
    interleave: int = 0


@dataclass(frozen=True)
class Sequences(Descriptor):
    """Whole sequences in place of a gather's slots: row indptr[r] + j is token starts[r] + j."""

    table: BlockTable
    indptr: Array
    starts: Array | None = None


class PageLists(NamedTuple):
    pages: Array
    indptr: Array
    last_page_lens: Array | None


@writes("pages", "indptr", "last_page_lens")
def list_pages(
    table: BlockTable,
    seq_lens: Array,
    *,
    pages: Array | None = None,
    indptr: Array | None = None,
    last_page_lens: Array | bool = False,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> PageLists:
    """Each request's pages in ragged form, as FlashInfer and AITER take them."""
    check_descriptor(table, "table", BlockTable)
    (requests,) = shape_of(seq_lens, "seq_lens", 1)
    columns = shape_of(table.pages, "table.pages", 2)[1]
    pages = output(pages, seq_lens, (requests * columns,), "int32")
    indptr = output(indptr, seq_lens, (requests + 1,), "int32")
    last_page_lens = optional_output(last_page_lens, seq_lens, (requests,), "int32")
    run(
        "list_pages",
        launch,
        table=table,
        seq_lens=seq_lens,
        pages=pages,
        indptr=indptr,
        last_page_lens=last_page_lens,
        live_count=live_count,
    )
    return PageLists(pages, indptr, last_page_lens)


@writes("out")
def split_pages(
    pages: Array,
    factor: int,
    *,
    out: Array | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Array:
    """The same table [requests, columns] in pages that are `factor` times smaller."""
    requests, columns = shape_of(pages, "pages", 2)
    out = output(out, pages, (requests, columns * factor))
    run("split_pages", launch, pages=pages, out=out, factor=factor, live_count=live_count)
    return out


@writes("out")
def block_table_transform(
    pages: Array,
    *,
    num_heads: int = 1,
    head: int = 0,
    factor: int | None = None,
    out: Array | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Array:
    """A table for indirect loads of one head, from pages [tiles, pages in a tile].

    out[l, p, tile] = (pages[tile, j // factor] * num_heads + head) * factor + j % factor, with
    j = 128 * l + p. Tiles are padded to a multiple of 128, with page 0. By default `factor` is the
    least that makes a tile a multiple of 128 entries.
    """
    tiles, tile_pages = shape_of(pages, "pages", 2)
    entries = tile_pages * (factor or 1)
    while not factor and entries % 128:  # unlike math.lcm, this can be traced with dynamic sizes
        entries *= 2
    out = output(out, pages, (entries // 128, 128, (tiles + 127) // 128 * 128), "int32")
    run(
        "block_table_transform",
        launch,
        pages=pages,
        out=out,
        num_heads=num_heads,
        head=head,
        factor=factor,
        live_count=live_count,
    )
    return out
