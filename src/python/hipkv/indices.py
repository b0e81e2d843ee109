"""From tokens to the lists of slots that attention takes. Every array is int32 or int64."""

from __future__ import annotations

from typing import NamedTuple

from ._arrays import Array, optional_output, output, shape_of, sized_output
from ._call import flag, run
from ._writes import writes
from .block_table import BlockTable
from .caches import Cache
from .launch import Launch


class Slots(NamedTuple):
    slots: Array
    counts: Array | None


@writes("slots", "counts")
def index_to_slot(
    table: BlockTable,
    indices: Array,
    *,
    requests: Array | None = None,
    indptr: Array | None = None,
    compact: bool = False,
    slots: Array | None = None,
    counts: Array | bool = False,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Slots:
    """slots[row, c] = slot(requests[row], indices[row, c]), and -1 for padding.

    indptr: makes `slots` ragged; a row fills slots[indptr[row] : indptr[row + 1]].
    compact: moves a row's valid slots to its front.
    counts: how many they are. Only with `compact` can it serve as `Keys.lengths`.
    """
    rows, width = shape_of(indices, "indices", 2)
    slots = output(slots, indices, (rows, width) if indptr is None else (rows * width,))
    counts = optional_output(counts, indices, (rows,), "int32")
    flags = flag("SLOTS_COMPACT", compact)
    run(
        "index_to_slot",
        launch,
        flags=flags,
        table=table,
        indices=indices,
        requests=requests,
        indptr=indptr,
        slots=slots,
        counts=counts,
        live_count=live_count,
    )
    return Slots(slots, counts)


@writes("slots", "counts")
def window_slots(
    table: BlockTable,
    positions: Array,
    width: int,
    *,
    requests: Array | None = None,
    starts: Array | None = None,
    ends: Array | None = None,
    compression: int = 1,
    compact: bool = False,
    slots: Array | None = None,
    counts: Array | bool = False,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Slots:
    """The slots of the last `width` of the (position + 1) // compression rows that a query sees.

    starts: [rows]. A window holds no cache row before start // compression.
    ends: [rows], the tokens that a query sees, in place of position + 1.
    """
    (rows,) = shape_of(positions, "positions", 1)
    slots = sized_output(slots, positions, (rows, width), "int32")
    counts = optional_output(counts, positions, (rows,), "int32")
    flags = flag("SLOTS_COMPACT", compact)
    run(
        "window_slots",
        launch,
        flags=flags,
        table=table,
        positions=positions,
        requests=requests,
        slots=slots,
        counts=counts,
        starts=starts,
        ends=ends,
        compression=compression,
        live_count=live_count,
    )
    return Slots(slots, counts)


class PackedIndices(NamedTuple):
    packed: Array
    indptr: Array


@writes("packed", "indptr")
def pack_indices(
    indices: Array,
    lengths: Array,
    *,
    num_slots: int = 0,
    packed: Array | None = None,
    indptr: Array | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> PackedIndices:
    """Dense to ragged: packed[indptr[row] : indptr[row + 1]] = indices[row, :lengths[row]].

    An index from `num_slots` on becomes -1.
    """
    rows, width = shape_of(indices, "indices", 2)
    packed = output(packed, indices, (rows * width,))
    indptr = output(indptr, indices, (rows + 1,), "int32")
    run(
        "pack_indices",
        launch,
        indices=indices,
        lengths=lengths,
        packed=packed,
        indptr=indptr,
        num_slots=num_slots,
        live_count=live_count,
    )
    return PackedIndices(packed, indptr)


@writes("out")
def kpool_fit(
    indices: Array,
    topk_tokens: int,
    *,
    out: Array | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Array:
    """Fits a pooled selection to exactly `topk_tokens` columns, and keeps its tail.

    If it has that width already, the result is `indices` itself.
    """
    rows, width = shape_of(indices, "indices", 2)
    if width != topk_tokens:
        out = output(out, indices, (rows, topk_tokens))
    run(
        "kpool_fit",
        launch,
        indices=indices,
        out=None if out is indices and width == topk_tokens else out,
        topk_tokens=topk_tokens,
        live_count=live_count,
    )
    return indices if out is None else out


@writes("offsets")
def row_offsets(
    cache: Cache,
    slots: Array,
    *,
    offsets: Array | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Array:
    """Where each slot's row starts, in elements of the cache's type, as int64."""
    offsets = output(offsets, slots, shape_of(slots, "slots", 1), "int64")
    run("row_offsets", launch, cache=cache, slots=slots, offsets=offsets, live_count=live_count)
    return offsets
