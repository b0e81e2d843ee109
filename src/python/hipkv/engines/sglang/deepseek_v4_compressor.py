"""DeepSeek-V4's compressors, on the rings in which SGLang keeps their state.

Ratios of 2 and 128 have a ring for each request. A ratio of 4 has one for each page of the window,
so that a prefix hit finds the tokens before it. A page's first group thus spans two rings, and
`compress` takes those as the pages of a table.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import hipkv
from hipkv import BlockTable, Norm

from .._common import INDEXED_RATIO, scratch

_SOFTMAX_TOKENS = 2 * INDEXED_RATIO


class Rows(NamedTuple):
    positions: Tensor
    requests: Tensor
    window_slots: Tensor


class Call(NamedTuple):
    """The arguments of `compress` that a step's layers share."""

    positions: Tensor
    state_slots: Tensor | None  # a ratio of 1 has no state
    slots: Tensor
    decode: bool = True
    state_table: BlockTable | None = None
    requests: Tensor | None = None


def in_request_rings(
    size: int, rows: Rows, slots: Tensor, is_decode: bool, rings: Tensor
) -> list[Call]:
    state_slots = rings[rows.requests] * size + rows.positions % size
    return [Call(rows.positions, state_slots, slots, is_decode)]


def in_page_rings(
    size: int,
    rows: Rows,
    slots: Tensor,
    is_decode: bool,
    window: BlockTable,
    starts: Tensor,
    ends: Tensor,
) -> list[Call]:
    """`starts` and `ends` bound each request's positions in this step."""
    positions, requests = rows.positions, rows.requests
    # Only the few tokens before the step are looked up. Counted from there, they need two columns.
    earliest = (starts - (_SOFTMAX_TOKENS - 1)).clamp(min=0)
    columns = torch.stack([earliest, starts], 1).long() // window.page_size
    table = BlockTable(window.pages.gather(1, columns))
    counted, entries = positions - (earliest - earliest % size)[requests], positions % size
    state_slots = rows.window_slots // window.page_size * size + entries
    if is_decode:
        return [Call(counted, state_slots, slots, True, table, requests)]
    # A chunk would overwrite what its first groups need. So one call pools, and spills its states
    # into the padding page's ring. Another saves each page's last tokens, and reads no state.
    page_ends = (positions // window.page_size + 1) * window.page_size
    is_overwritten = positions + size < torch.minimum(page_ends, ends[requests])
    kept, nowhere = state_slots.masked_fill(is_overwritten, -1), torch.full_like(slots, -1)
    return [
        Call(counted, entries, slots, True, table, requests),
        Call(entries, kept, nowhere, True, BlockTable(nowhere[:, None])),
    ]


def rings_of(pool: Any) -> dict[str, Any]:
    states, size = pool.kv_score_buffer.kv_score, pool.ring_size
    values, gates = states[: len(states) // size * size].unflatten(0, (-1, size)).chunk(2, -1)
    return {"value_states": values, "gate_states": gates}


def compress(
    compressor: Any, backend: Any, projected: Tensor, calls: list[Call], **options: Any
) -> None:
    rings = rings_of(compressor.get_state_pool(backend))
    values, gates = projected.chunk(2, -1)
    for call in calls:
        hipkv.compress(
            values,
            ratio=compressor.ratio,
            gates=gates,
            gate_bias=compressor.ape,
            overlap=compressor.overlap,
            norm=Norm("rms", compressor.norm.weight, compressor.norm.variance_epsilon),
            launch=scratch.launch,
            **rings,
            **call._asdict(),
            **options,
        )
