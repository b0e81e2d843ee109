"""AITER's MLA decode."""

import torch
from torch import Tensor

import hipkv
from hipkv import ArgumentError, BlockTable, Cache, Keys, UnsupportedError

from .._shared.attention import attend, check_value_dim, ragged_keys
from .._shared.dense_attention import attend_densely, latent_cache
from .._shared.rows import count_up, owners
from .._shared.tracing import at_most, fixed
from .schedule import Queries, Ranges, read_schedule


def _check_buffer(kv_buffer: Tensor, page_size: int, nhead_kv: int) -> None:
    if nhead_kv != 1 or kv_buffer.shape[1:3] != (page_size, 1):
        raise UnsupportedError(
            f"kv_buffer has shape {list(kv_buffer.shape)}, and nhead_kv is {nhead_kv}; "
            f"expected [pages, {page_size}, 1, dim] and 1"
        )
    if not kv_buffer.is_floating_point():
        raise UnsupportedError(
            f"kv_buffer has type {kv_buffer.dtype}, which to AITER is a layout that hipkv lacks; "
            "view plain fp8 rows as their type"
        )


def _listed_keys(cache: Cache, slots: Tensor, starts: Tensor, ends: Tensor, most: int) -> Keys:
    """hipkv's ragged rows follow each other, so ranges that overlap or leave gaps are copied."""
    lengths = (at_most(ends, slots.shape[0]) - starts).clamp(min=0).where(starts >= 0, 0)
    indptr = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    row = at_most(owners(indptr, most), starts.shape[0] - 1)
    places = count_up(most, slots) + (starts - indptr[:-1]).int()[row]
    return Keys(cache, slots[places.clamp(0, slots.shape[0] - 1)], indptr=indptr)


def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    page_size: int = 1,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: Tensor | None = None,
    work_meta_data: Tensor | None = None,
    work_indptr: Tensor | None = None,
    work_info_set: Tensor | None = None,
    reduce_indptr: Tensor | None = None,
    reduce_final_map: Tensor | None = None,
    reduce_partial_map: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    intra_batch_mode: bool = False,
    return_logits: bool = False,
    return_lse: bool = False,
    g_kv_indptr: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    causal: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Writes `o`, and returns it with the LSE, if that is asked for.

    A request's queries see the pages that `kv_indptr` gives it, or those that the schedule in
    `work_info_set` gives them. With `causal`, each sees one key fewer than the next.
    """
    assert logit_cap <= 0, "logit_cap is not supported"
    if return_logits:
        raise UnsupportedError("return_logits is set; hipkv returns no partial results")
    if cp_world_size != 1 and g_kv_indptr is None:
        raise ArgumentError(f"cp_world_size is {cp_world_size}; expected g_kv_indptr with it")
    _check_buffer(kv_buffer, page_size, nhead_kv)
    cache = latent_cache(kv_buffer, o.shape[-1], "aiter", scale=kv_scale)
    scale = q.shape[-1] ** -0.5 if sm_scale is None else sm_scale
    (rows, heads, _), slots = q.shape, kv_indices.flatten()
    # Programs for hipkv 0.1 may leave out what it did not read: qo_indptr, and the works.
    has_schedule = work_meta_data is not None and work_info_set is not None
    if qo_indptr is not None and fixed(qo_indptr.numel() == 0):
        qo_indptr = None
    if qo_indptr is None and max_seqlen_q != 1:
        raise ArgumentError(f"max_seqlen_q is {max_seqlen_q}; expected qo_indptr with it")
    requests = rows if qo_indptr is None else qo_indptr.shape[0] - 1
    is_mask_global = causal and cp_world_size != 1  # it counts the tokens of all ranks
    if qo_indptr is None and not has_schedule and (page_size, cp_world_size) == (1, 1):
        keys = ragged_keys(cache, slots, kv_indptr, rows)
    elif not has_schedule and not (is_mask_global and page_size > 1):
        table, counted = BlockTable(slots[None]), kv_indptr
        if is_mask_global:
            assert g_kv_indptr is not None
            table = BlockTable(slots[None], world_size=cp_world_size, rank=cp_rank)
            counted = g_kv_indptr
        return o, attend_densely(
            q,
            cache,
            table,
            counted[: requests + 1].diff() if page_size == 1 else None,
            scale,
            o,
            q_scale,
            query_indptr=qo_indptr,
            causal=causal,
            page_indptr=kv_indptr[: requests + 1],
            last_page_lens=None if page_size == 1 else kv_last_page_lens[:requests],
            lse=return_lse,
        ).lse
    elif fixed(rows * requests * slots.shape[0] == 0):
        keys = Keys(cache, slots, indptr=kv_indptr.new_zeros(rows + 1))
    else:  # each query may have keys of its own, which the host cannot tell
        qo_indptr = count_up(rows + 1, q) if qo_indptr is None else qo_indptr
        request, later, is_live = Queries.of(qo_indptr, rows)
        ends = kv_indptr[request + 1]
        ranges = Ranges(kv_indptr[request], ends, ends)
        if has_schedule:
            ranges = read_schedule(
                work_indptr, work_info_set, qo_indptr, max_seqlen_q, heads, ranges
            )
        if page_size > 1:
            slots = hipkv.split_pages(slots[None], page_size)[0]
            ranges = ranges.in_slots(page_size, kv_last_page_lens[request])
        starts, ends, causal_ends = ranges
        if is_mask_global:
            assert g_kv_indptr is not None
            seen = g_kv_indptr.diff()[request] - later
            ends = ends.minimum(starts + (seen - cp_rank + cp_world_size - 1) // cp_world_size)
        elif causal and max_seqlen_q > 1:
            ends = ends.minimum(causal_ends - later)
        most_keys = slots.shape[0] * max(max_seqlen_q, -(-rows // requests))
        keys = _listed_keys(cache, slots, starts, ends.where(is_live, 0), most_keys)
    check_value_dim(o.shape[-1], "the width of o")
    return o, attend(q, keys, scale, o, q_scale=q_scale, lse=return_lse).lse
