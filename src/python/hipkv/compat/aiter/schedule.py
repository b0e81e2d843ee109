"""AITER's schedules, which say where each query's keys are, and so can change a result.

A schedule is a list of works. Each gives a range of query rows a range of `kv_indices`. hipkv reads
these ranges, and deals the work in its own way.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hipkv import ArgumentError

from .._shared.rows import count_up, owners
from .._shared.tracing import at_most, fixed

_WORK_FIELDS = 8
# Where AITER has no kernel for a head count, it schedules so many heads as a request of their own.
_FOLDED_HEADS = 16


class Queries(NamedTuple):
    requests: Tensor
    later: Tensor  # how many queries of its request follow a row
    is_live: Tensor

    @staticmethod
    def of(qo_indptr: Tensor, rows: int) -> "Queries":
        owner = owners(qo_indptr, rows)
        requests = owner.clamp(0, qo_indptr.shape[0] - 2)
        later = qo_indptr[requests + 1] - 1 - count_up(rows, qo_indptr)
        return Queries(requests, later, owner == requests)


class Ranges(NamedTuple):
    """Of each query row, in `kv_indices`."""

    starts: Tensor
    ends: Tensor
    causal_ends: Tensor  # where the last query of its request ends

    def in_slots(self, page_size: int, last_page_lens: Tensor) -> "Ranges":
        ends = (self.ends - 1) * page_size + last_page_lens
        return Ranges(self.starts * page_size, ends, ends)


def read_schedule(
    work_indptr: Tensor | None,
    work_info_set: Tensor | None,
    qo_indptr: Tensor,
    max_seqlen_q: int,
    heads: int,
    unscheduled: Ranges,
) -> Ranges:
    """All that the works give each row. A row that none names keeps its `unscheduled` range."""
    if work_indptr is None or work_info_set is None:
        raise ArgumentError("work_meta_data is set; expected work_indptr and work_info_set with it")
    if fixed(work_info_set.numel() < _WORK_FIELDS) or fixed(work_indptr.numel() == 0):
        return unscheduled
    works = work_info_set.reshape(-1, _WORK_FIELDS, 1)
    first_row, end_row, start, end, rest = works[:, 2:7].unbind(1)
    is_listed = count_up(works.shape[0], works)[:, None] < work_indptr[-1]
    named = first_row + count_up(max_seqlen_q, works)
    is_named = is_listed & (named >= 0) & (named < end_row)
    if heads > _FOLDED_HEADS:
        last_end = end_row.where(is_listed, 0).max()
        is_folded = (last_end > qo_indptr[-1]) & (
            last_end > (qo_indptr.shape[0] - 1) * max_seqlen_q
        )
        request = named // (heads // _FOLDED_HEADS * max_seqlen_q)
        named = torch.where(is_folded, request * max_seqlen_q + named % max_seqlen_q, named)
    rows = unscheduled.starts.shape[0]
    targets = at_most(named.where(is_named, rows), rows).flatten().long()

    def reduce(values: Tensor, how: str, otherwise: Tensor) -> Tensor:
        spare_row = torch.nn.functional.pad(otherwise, (0, 1))
        values = values.expand_as(named).flatten().to(otherwise.dtype)
        return spare_row.scatter_reduce(0, targets, values, how, include_self=False)[:rows]

    return Ranges(
        reduce(start, "amin", unscheduled.starts),
        reduce(end, "amax", unscheduled.ends),
        reduce(end + rest, "amax", unscheduled.causal_ends),
    )


def get_mla_metadata_info_v1(
    batch_size: int,
    max_seqlen_qo: int,
    num_head_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    is_sparse: bool,
    fast_mode: bool = True,
    num_kv_splits: int = 32,
    intra_batch_mode: bool = False,
    max_split_per_batch: int = -1,
) -> tuple[tuple[tuple[int, ...], torch.dtype], ...]:
    """The shapes and types of a schedule's six buffers, for `get_mla_metadata_v1`.

    They are work_meta_data, work_indptr, work_info_set, reduce_indptr, reduce_final_map and
    reduce_partial_map.
    """
    shapes = [(2,), (batch_size * max(max_seqlen_qo, 1), _WORK_FIELDS), (1,), (1, 2), (1,)]
    return ((2,), torch.uint64), *((shape, torch.int32) for shape in shapes)


def get_mla_metadata_v1(
    seqlens_qo_indptr: Tensor,
    seqlens_kv_indptr: Tensor,
    kv_last_page_lens: Tensor,
    num_heads_per_head_k: int,
    num_heads_k: int,
    is_causal: bool,
    work_metadata_ptrs: Tensor,
    work_info_set: Tensor,
    work_indptr: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor,
    reduce_partial_map: Tensor,
    page_size: int = 1,
    kv_granularity: int = 16,
    max_seqlen_qo: int = -1,
    uni_seqlen_qo: int = -1,
    fast_mode: bool = True,
    topk: int = -1,
    max_split_per_batch: int = -1,
    intra_batch_mode: bool = False,
    is_cp_round_robin: bool = False,
    mla_version: int = 0,
    dtype_q_nope: torch.dtype | None = None,
    dtype_q_rope: torch.dtype | None = None,
    dtype_kv_nope: torch.dtype | None = None,
    dtype_kv_rope: torch.dtype | None = None,
    dtype_q: torch.dtype | None = None,
    dtype_kv: torch.dtype | None = None,
) -> None:
    """Writes a schedule for hipkv's `mla_decode_fwd`; AITER's kernels cannot run it.

    With `topk`, query i has up to that many keys, from i * topk on.
    """
    qo_indptr, kv_indptr = seqlens_qo_indptr, seqlens_kv_indptr
    requests, capacity = qo_indptr.shape[0] - 1, work_info_set.shape[0]
    needed = requests * (max(max_seqlen_qo, 1) if topk >= 0 else 1)
    if capacity < needed:
        raise ArgumentError(f"work_info_set has room for {capacity} works; expected {needed}")
    work_indptr.zero_()
    if requests == 0:
        return
    if topk < 0:
        request, rows = count_up(requests, qo_indptr), (qo_indptr[:-1], qo_indptr[1:])
        bounds = kv_indptr[: requests + 1] - kv_indptr[0]
        start, end, rest = bounds[:-1], bounds[1:], torch.zeros_like(request)
        work_indptr[1:] = requests
    else:
        request, rest, _ = Queries.of(qo_indptr, capacity)
        row, pages = count_up(capacity, qo_indptr), -(-topk // page_size)
        rows, start = (row, row + 1), row * pages
        end = start + kv_indptr.diff()[request].clamp(max=pages)
        work_indptr[1:] = qo_indptr[-1]
    unsplit = torch.full_like(request, -1)
    fields = [request, unsplit, *rows, start, end, rest, torch.zeros_like(request)]
    work_info_set[: request.shape[0]] = torch.stack([field.int() for field in fields], 1)
