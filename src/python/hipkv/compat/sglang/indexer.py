"""SGLang's indexer on ROCm: queries, scores, and top-k with its mapping to slots."""

from torch import Tensor

import hipkv
from hipkv import BlockTable, UnsupportedError

from .._shared import indexer
from .._shared.encoding import device_encoding
from .._shared.rows import owners
from .._shared.topk import shifted, store_rows, top_k


def act_quant(
    x: Tensor, block_size: int = 128, scale_fmt: str | None = None
) -> tuple[Tensor, Tensor]:
    """x in the device's e4m3, and a scale for each 128; any `scale_fmt` makes it a power of two."""
    indexer.check_group_size(block_size, "block_size")
    assert x.shape[-1] % block_size == 0, "block_size must divide the last dimension"
    return indexer.quantize_rows(x, device_encoding(), is_power_of_two=scale_fmt is not None)


def aiter_paged_mqa_logits(
    q_fp8: Tensor,
    kv_cache_fp8: Tensor,
    weights: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    max_seq_len: int,
    *,
    preshuffle: bool,
    kv_block_size: int,
    persistent_schedule: Tensor | None = None,
    next_n: int = 1,
) -> Tensor:
    """Scores [rows, max_seq_len] of paged keys. A request's `next_n` rows end causally."""
    if kv_cache_fp8.ndim == 2:  # the pool's own buffer, of whole pages
        kv_cache_fp8 = kv_cache_fp8.unflatten(1, (kv_block_size, -1))
    cache = indexer.indexer_cache(
        kv_cache_fp8, "sglang", preshuffle, page_size=kv_block_size, width=q_fp8.shape[-1]
    )
    q = q_fp8.unflatten(0, (q_fp8.shape[0] // next_n, next_n))
    lengths = indexer.request_lengths(seq_lens, q)
    return indexer.paged_scores(q, cache, weights, lengths, block_tables, max_seq_len)


def _slots(
    indices: Tensor, table: Tensor, page_size: int = 1, requests: Tensor | None = None
) -> Tensor:
    slots: Tensor = hipkv.index_to_slot(
        BlockTable(table, page_size), indices, requests=requests
    ).slots
    return slots.int()


def transform_index_page_table_decode(
    page_table: Tensor, topk_indices: Tensor, result: Tensor | None = None, page_size: int = 1
) -> Tensor:
    """page_table[row, topk_indices[row]], and -1 for padding."""
    if page_size != 1:
        raise UnsupportedError(f"page_size is {page_size}; expected 1")
    slots = _slots(topk_indices, page_table)
    if result is None:
        return slots
    store_rows(slots, result, "result")
    return result


def fast_topk_v2(
    score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None
) -> Tensor:
    """Each row's top-k among its `lengths` scores from `row_starts` on, counted from there."""
    return top_k(score, topk, lengths, row_starts)


def fast_topk_transform_fused(
    score: Tensor,
    lengths: Tensor,
    page_table_size_1: Tensor,
    cu_seqlens_q: Tensor,
    topk: int,
    row_starts: Tensor | None = None,
) -> Tensor:
    """`fast_topk_v2`, mapped through the table of each row's request."""
    rows = score.shape[0]
    # Upstream takes this for decode, and does not read cu_seqlens_q then.
    is_decode = row_starts is None and cu_seqlens_q.shape[0] == rows + 1
    requests = None if is_decode else owners(cu_seqlens_q, rows)
    return _slots(top_k(score, topk, lengths, row_starts), page_table_size_1, 1, requests)


def fast_topk_transform_ragged_fused(
    score: Tensor,
    lengths: Tensor,
    topk_indices_offset: Tensor,
    topk: int,
    row_starts: Tensor | None = None,
) -> Tensor:
    """`fast_topk_v2`, plus each row's offset."""
    return shifted(top_k(score, topk, lengths, row_starts), topk_indices_offset)


def plan_topk_v2(
    seq_lens: Tensor, static_threshold: int = -1, *, out: Tensor | None = None
) -> Tensor:
    """A tensor of upstream's shape that nothing reads: hipkv needs no plan."""
    return seq_lens.new_empty((seq_lens.shape[0] + 1, 2)) if out is None else out


def topk_transform_paged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    metadata: Tensor,
    out_raw_indices: Tensor | None = None,
    *,
    deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    """Each row's top-k, as slots if there are `page_tables`. k is the output's width."""
    chosen = top_k(scores, out_page_indices.shape[1], seq_lens)
    if out_raw_indices is not None:
        store_rows(chosen, out_raw_indices, "out_raw_indices")
    if page_tables is not None:
        chosen = _slots(chosen, page_tables, page_size)
    store_rows(chosen, out_page_indices, "out_page_indices")


def topk_transform_ragged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    *,
    out_offsets: Tensor,
    out_indices: Tensor,
    row_starts: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    """`fast_topk_transform_ragged_fused` into `out_indices`."""
    chosen = top_k(scores, out_indices.shape[1], seq_lens, row_starts)
    store_rows(shifted(chosen, out_offsets), out_indices, "out_indices")


def topk_transform_packed_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    *,
    row_starts: Tensor,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    """Each row's top-k from `row_starts` on, as slots of the request that `row_to_batch` names."""
    chosen = top_k(scores, out_page_indices.shape[1], seq_lens, row_starts)
    slots = _slots(chosen, page_tables, page_size, row_to_batch)
    store_rows(slots, out_page_indices, "out_page_indices")
