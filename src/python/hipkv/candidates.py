"""Candidate blocks: one layer chooses blocks of keys, and later ones choose only among those."""

from __future__ import annotations

from ._arrays import Array, shape_of, sized_output
from ._call import run
from ._writes import writes
from .launch import Launch


@writes("blocks")
def top_blocks(
    scores: Array,
    k: int,
    block_size: int,
    *,
    starts: Array | None = None,
    ends: Array | None = None,
    rows_per_request: int = 1,
    blocks: Array | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Array:
    """The k blocks of scores[row, start:end] with the greatest maxima, ascending; then -1.

    A row's last block counts as +inf, and so does any that holds NaN. One that holds only -inf is
    never chosen. Ranges and ties are as in `topk`.
    """
    blocks = sized_output(blocks, scores, (shape_of(scores, "scores", 2)[0], k), "int32")
    run(
        "top_blocks",
        launch,
        scores=scores,
        starts=starts,
        ends=ends,
        blocks=blocks,
        block_size=block_size,
        rows_per_request=rows_per_request,
        live_count=live_count,
    )
    return blocks


@writes("scores")
def mask_blocks(
    scores: Array,
    blocks: Array,
    block_size: int,
    *,
    starts: Array | None = None,
    ends: Array | None = None,
    rows_per_request: int = 1,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> None:
    """Every score becomes -inf, unless it lies in its row's range and in one of its `blocks`."""
    run(
        "mask_blocks",
        launch,
        scores=scores,
        blocks=blocks,
        block_size=block_size,
        starts=starts,
        ends=ends,
        rows_per_request=rows_per_request,
        live_count=live_count,
    )
