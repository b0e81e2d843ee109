"""AITER's indexer cache, scores and top-k. `preshuffle` chooses the cache's layout."""

import math

import torch
from torch import Tensor

from .._shared import indexer, topk
from .._shared.encoding import torch_type


def indexer_k_quant_and_cache(
    k: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    quant_block_size: int,
    scale_fmt: str,
    preshuffle: bool = False,
) -> None:
    """Quantises indexer keys to their encoding's whole range: 240 in FNUZ, where vLLM has 224."""
    indexer.check_group_size(quant_block_size, "quant_block_size", k.shape[-1])
    cache = indexer.indexer_cache(kv_cache, "aiter", preshuffle, width=k.shape[-1])
    assert cache.dtype is not None
    indexer.write_keys(cache, k, slot_mapping, scale_fmt, torch.finfo(torch_type(cache.dtype)).max)


def cp_gather_indexer_k_quant_cache(
    kv_cache: Tensor,
    dst_k: Tensor,
    dst_scale: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    preshuffle: bool = False,
) -> None:
    """Whole sequences of keys and scales, bit for bit."""
    cache = indexer.indexer_cache(kv_cache, "aiter", preshuffle, width=dst_k.shape[-1])
    indexer.gather_keys(cache, dst_k, dst_scale, block_table, cu_seq_lens, "aiter")


def fp8_mqa_logits(
    Q: Tensor,
    KV: Tensor,
    kv_scales: Tensor,
    weights: Tensor,
    cu_starts: Tensor,
    cu_ends: Tensor,
    clean_logits: bool = True,
) -> Tensor:
    """Scores [queries, keys] of ragged keys; with `clean_logits`, -inf outside each row's range."""
    return indexer.ragged_scores(
        Q, (KV, kv_scales), weights, cu_starts, cu_ends, "aiter", fill_rest=clean_logits
    )


def deepgemm_fp8_paged_mqa_logits(
    q_fp8: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    out_logits: Tensor,
    context_lens: Tensor,
    kv_indices: Tensor,
    max_model_len: int,
    Preshuffle: bool = False,
    KVBlockSize: int = 1,
    ChunkK: int = 256,
    TotalCuCount: int | None = None,
    WavePerEU: int = 2,
    VarCtxSchedule: Tensor | None = None,
    *,
    PersistentSchedule: Tensor | None = None,
) -> None:
    """Writes scores [batch * next_n, max_model_len] of paged keys, and -inf past each row's end."""
    cache = indexer.indexer_cache(
        kv_cache, "aiter", Preshuffle, page_size=KVBlockSize, width=q_fp8.shape[-1]
    )
    out = out_logits[: q_fp8.shape[0] * q_fp8.shape[1], :max_model_len]
    lengths = indexer.request_lengths(context_lens, q_fp8)
    indexer.paged_scores(q_fp8, cache, weights, lengths, kv_indices, max_model_len, out=out)


def _store_choice(
    scores: Tensor, columns: Tensor, indices: Tensor, values: Tensor | None, padding: float
) -> None:
    topk.store_rows(columns, indices, "indices")
    if values is not None:
        if scores.shape[1] == 0:  # padding needs some column to gather
            scores = scores.new_zeros(scores.shape[0], 1)
        chosen = scores.gather(1, columns.long().clamp(0, scores.shape[1] - 1))
        topk.store_rows(chosen.where(columns >= 0, padding), values, "values")


def top_k_per_row_prefill(
    logits: Tensor,
    rowStarts: Tensor,
    rowEnds: Tensor,
    indices: Tensor,
    values: Tensor | None,
    numRows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
    stable: bool = False,
) -> None:
    """Each row's top-k in its range, as columns of `logits`. It is always stable."""
    scores, starts = topk.leading_rows(logits, numRows, stride0, stride1), rowStarts[:numRows]
    chosen = topk.top_k(scores, k, rowEnds[:numRows] - starts, starts)
    _store_choice(scores, topk.shifted(chosen, starts), indices, values, 0)


def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seqLens: Tensor,
    indices: Tensor,
    numRows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
    stable: bool = False,
    values: Tensor | None = None,
) -> None:
    """Each row's top-k. A request's `next_n` rows end causally. It is always stable."""
    scores = topk.leading_rows(logits, numRows, stride0, stride1)
    chosen = topk.top_k(scores, k, topk.decode_lengths(seqLens, next_n, numRows))
    _store_choice(scores, chosen, indices, values, -math.inf)
