"""From one step of a batch to the next, with no trip to the host. Arrays are int32 or int64."""

from __future__ import annotations

from typing import NamedTuple

from ._arrays import Array, optional_output, output, shape_of, sized_output
from ._call import flag, run
from ._writes import writes
from .block_table import BlockTable
from .launch import Launch


class NextStep(NamedTuple):
    tokens: Array
    positions: Array
    slots: Array


@writes("seq_lens", "tokens", "positions", "slots")
def advance_step(
    table: BlockTable,
    sampled: Array,
    seq_lens: Array,
    *,
    accepted: Array | None = None,
    reset_padding: bool = False,
    tokens: Array | None = None,
    positions: Array | None = None,
    slots: Array | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> NextStep:
    """Request i gains accepted[i] tokens, or one, and the last of them is its next input.

    sampled: [queries, width], or [queries]. Requests past it are padding.
    seq_lens: [requests], changed in place.
    reset_padding: padding gets token 0, position 0 and slot -1; else it stays untouched. It is
        always on where an output is new.
    """
    shape = shape_of(seq_lens, "seq_lens", 1)
    is_any_new = tokens is None or positions is None or slots is None
    tokens = output(tokens, seq_lens, shape, "int64")
    positions = output(positions, seq_lens, shape, "int64")
    slots = output(slots, seq_lens, shape, "int64")
    flags = flag("ADVANCE_RESET_PADDING", reset_padding or is_any_new)
    run(
        "advance_step",
        launch,
        flags=flags,
        table=table,
        sampled=sampled,
        accepted=accepted,
        seq_lens=seq_lens,
        tokens=tokens,
        positions=positions,
        slots=slots,
        live_count=live_count,
    )
    return NextStep(tokens, positions, slots)


class SlotMapping(NamedTuple):
    slots: Array  # None without a table
    positions: Array | None
    requests: Array | None


@writes("slots", "positions", "requests")
def slot_mapping(
    table: BlockTable | None,
    seq_lens: Array,
    num_tokens: int,
    *,
    query_indptr: Array | None = None,
    slots: Array | None = None,
    positions: Array | bool = False,
    requests: Array | bool = False,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> SlotMapping:
    """The slot, position and request of each of a step's tokens.

    Request r has the tokens query_indptr[r] up to query_indptr[r + 1], which are the last of its
    seq_lens[r]. Without `query_indptr`, all requests have equally many. Without a `table` there are
    no slots, and always positions.
    """
    shape_of(seq_lens, "seq_lens", 1)
    if table is None:
        given = None if isinstance(positions, bool) else positions
        positions = sized_output(given, seq_lens, (num_tokens,), "int64")
    else:
        slots = sized_output(slots, seq_lens, (num_tokens,), "int64")
        positions = optional_output(positions, seq_lens, (num_tokens,), "int64")
    requests = optional_output(requests, seq_lens, (num_tokens,), "int32")
    run(
        "slot_mapping",
        launch,
        table=table,
        seq_lens=seq_lens,
        query_indptr=query_indptr,
        slots=slots,
        positions=positions,
        requests=requests,
        live_count=live_count,
    )
    return SlotMapping(slots, positions, requests)


class SliceTable(NamedTuple):
    slices: Array
    live_count: Array


@writes("slices", "count")
def slice_table(
    slots: Array,
    page_size: int,
    *,
    slices: Array | None = None,
    count: Array | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> SliceTable:
    """The runs of `slots` within each page, and how many they are, as `slice_update` takes them."""
    (tokens,) = shape_of(slots, "slots", 1)
    slices = output(slices, slots, (3, tokens), "int32")
    count = output(count, slots, (1,), "int32")
    run(
        "slice_table",
        launch,
        slots=slots,
        slices=slices,
        count=count,
        page_size=page_size,
        live_count=live_count,
    )
    return SliceTable(slices, count)
