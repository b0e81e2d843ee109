"""DeepGEMM's indexer scores, as vLLM 0.35.0 ships them, and the names of 54e2261.

The paged cache is flat. For ROCm's shuffled one, see `hipkv.compat.vllm` and `hipkv.compat.aiter`.
"""

from typing import Any

import torch
from torch import Tensor

from .. import ArgumentError, BlockTable, DTypeError, IndexerKeys, device_info, indexer_scores
from ._shared.indexer import indexer_cache, paged_scores, query_encoding, ragged_scores
from ._shared.mxfp4 import as_bytes, mxfp4_cache
from ._shared.rows import count_up
from ._shared.tracing import fixed

# Compressed logits are cut from whole rows of scores, so many at a time.
_MOST_SCORES_AT_ONCE = 1 << 27


def get_num_sms() -> int:
    """The current device's compute units."""
    return device_info().compute_units


def get_mqa_logits_metadata(
    cu_seq_len_k_start: Tensor, cu_seq_len_k_end: Tensor, num_kv_tokens: int, num_heads: int
) -> Tensor:
    """An empty schedule: hipkv needs none."""
    return cu_seq_len_k_start.new_empty(0)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """A tensor of upstream's shape that nothing reads: hipkv needs no schedule."""
    return context_lens.new_empty((num_sms + 1, 2))


def _mxfp4_logits(
    q: tuple[Tensor, Tensor], weights: Tensor, keys: IndexerKeys, width: int, **options: Any
) -> Tensor:
    codes, scales = (part.flatten(0, -3) for part in as_bytes(q, "q"))
    weights = weights[: codes.shape[0]].float()
    logits: Tensor = indexer_scores(codes, weights, keys, width, query_scales=scales, **options)
    return logits


def _ragged_mxfp4(kv: tuple[Tensor, Tensor], starts: Tensor, ends: Tensor) -> IndexerKeys:
    codes, scales = as_bytes(kv, "kv")
    return IndexerKeys(data=codes, scales=scales, starts=starts.clamp(min=0), ends=ends)


def _ragged_logits(
    q: Tensor,
    q_scales: Tensor | None,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool,
    max_seqlen_k: int,
    dtype: torch.dtype,
) -> Tensor:
    if max_seqlen_k < 0:
        raise ArgumentError(f"max_seqlen_k is {max_seqlen_k}; expected 0 or more")

    def score(rows: slice) -> Tensor:
        if q_scales is not None:
            starts, ends = cu_seq_len_k_start[: q.shape[0]], cu_seq_len_k_end[: q.shape[0]]
            return _mxfp4_logits(
                (q[rows], q_scales[rows]),
                weights[rows],
                _ragged_mxfp4(kv, starts[rows], ends[rows]),
                kv[0].shape[0] + max_seqlen_k,
                fill_rest=clean_logits,
                dtype=dtype,
            )
        return ragged_scores(
            q[rows],
            kv,
            weights[rows],
            cu_seq_len_k_start[rows],
            cu_seq_len_k_end[rows],
            "deep_gemm",
            of_bytes=query_encoding(q),
            fill_rest=clean_logits,
            spare_columns=max_seqlen_k,
            dtype=dtype,
        )

    if max_seqlen_k == 0:
        return score(slice(None))
    num_keys = kv[0].shape[0]
    logits = q.new_empty((q.shape[0], max_seqlen_k), dtype=dtype)
    step = max(1, _MOST_SCORES_AT_ONCE // (num_keys + max_seqlen_k))
    for chunk in range(fixed((q.shape[0] + step - 1) // step)):
        rows = slice(chunk * step, (chunk + 1) * step)
        windows = score(rows).unfold(1, max_seqlen_k, 1)
        starts = cu_seq_len_k_start[rows].clamp(0, num_keys)
        logits[rows] = windows[count_up(windows.shape[0], q), starts]
    return logits


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Scores [queries, keys] of ragged keys; with `clean_logits`, -inf outside each row's range.

    With `max_seqlen_k`, they have that many columns, and each row's range starts in the first.
    """
    ranges = cu_seq_len_k_start, cu_seq_len_k_end
    return _ragged_logits(q, None, kv, weights, *ranges, clean_logits, max_seqlen_k, torch.float32)


def _first_rows_of_runs(indices: Tensor) -> Tensor:
    return count_up(indices.shape[0], indices).where(indices != indices.roll(1), 0).cummax(0).values


def _paged_logits(
    q: Tensor,
    q_scales: Tensor | None,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    max_context_len: int,
    clean_logits: bool,
    indices: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    requests = None if indices is None else _first_rows_of_runs(indices)
    if q_scales is not None:
        keys = IndexerKeys(
            mxfp4_cache(kv_cache),
            BlockTable(block_table),
            ends=context_lens.flatten(),
            requests=requests,
            rows_per_request=q.shape[1],
        )
        return _mxfp4_logits(
            (q, q_scales), weights, keys, max_context_len, fill_rest=clean_logits, dtype=dtype
        )
    return paged_scores(
        q,
        indexer_cache(kv_cache, "deep_gemm", of_bytes=query_encoding(q), width=q.shape[-1]),
        weights,
        context_lens,
        block_table,
        max_context_len,
        fill_rest=clean_logits,
        requests=requests,
        dtype=dtype,
    )


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """Scores [batch * next_n, max_context_len] of paged keys.

    context_lens: [batch, next_n], one for each query; or [batch], for queries that end causally.
    indices: [batch]; a run of equal ones is one request, which has its first row's pages.
    """
    keys = kv_cache, weights, context_lens, block_table
    return _paged_logits(q, None, *keys, max_context_len, clean_logits, indices, torch.float32)


def _check_types(q: tuple[Tensor, Tensor | None], logits_dtype: torch.dtype) -> None:
    if isinstance(q, Tensor):
        raise DTypeError("q is a tensor; expected a pair (values, None)")
    if not isinstance(logits_dtype, torch.dtype):
        raise DTypeError(
            f"logits_dtype is a {type(logits_dtype).__name__}; "
            "pass what another release has in its place by keyword"
        )


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
    *,
    clean_logits: bool = True,
) -> Tensor:
    """`fp8_mqa_logits` of q[0]. q[1] is None for fp8, or the scales of MXFP4."""
    if isinstance(max_seqlen_k, bool):  # 54e2261 has clean_logits in this place
        raise DTypeError(f"max_seqlen_k is {max_seqlen_k}; pass clean_logits by keyword")
    ranges = cu_seq_len_k_start, cu_seq_len_k_end
    _check_types(q, logits_dtype)
    return _ragged_logits(*q, kv, weights, *ranges, clean_logits, max_seqlen_k, logits_dtype)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
    *,
    clean_logits: bool = False,
) -> Tensor:
    """`fp8_paged_mqa_logits` of q[0]. q[1] is None for fp8, or the scales of MXFP4."""
    _check_types(q, logits_dtype)
    keys = kv_cache, weights, context_lens, block_table
    return _paged_logits(*q, *keys, max_context_len, clean_logits, indices, logits_dtype)


def get_sparse_mqa_logits_metadata(
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    num_kv_tokens: int,
    sparse_kv_block_indices: Tensor,
    qk_dtype: torch.dtype,
    sparse_block_kv: int,
    use_unaligned_ks: bool = False,
) -> Tensor:
    """Each row's start and end, and then its blocks, counted from that start."""
    first_blocks = cu_seq_len_k_start // sparse_block_kv
    starts = cu_seq_len_k_start if use_unaligned_ks else first_blocks * sparse_block_kv
    blocks = sparse_kv_block_indices - first_blocks[:, None]
    return torch.cat([starts[:, None], cu_seq_len_k_end[:, None], blocks], 1)


def get_paged_sparse_mqa_logits_metadata(
    context_lens: Tensor,
    block_table: Tensor,
    indices: Tensor,
    page_kv: int,
    sparse_kv_block_indices: Tensor,
    qk_dtype: torch.dtype,
    sparse_block_kv: int,
) -> Tensor:
    """Each row's length, its blocks and its pages."""
    return torch.cat([context_lens.reshape(-1, 1), sparse_kv_block_indices, block_table], 1)


def _sparse_logits(
    q: tuple[Tensor, Tensor], weights: Tensor, keys: IndexerKeys, blocks: Tensor, size: int
) -> Tensor:
    width = blocks.shape[1] * size
    return _mxfp4_logits(q, weights, keys, width, blocks=blocks, block_size=size, dtype="bf16")


def fp8_fp4_sparse_mqa_logits(
    q: tuple[Tensor, Tensor],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    metadata: Tensor,
    num_max_sparse_blocks: int,
    sparse_block_kv: int,
    use_unaligned_ks: bool = False,
) -> Tensor:
    """bf16 scores of the ragged MXFP4 keys in each row's blocks; -inf for those it cannot see."""
    keys = _ragged_mxfp4(kv, metadata[:, 0], metadata[:, 1])
    blocks = metadata[:, 2 : 2 + num_max_sparse_blocks]
    return _sparse_logits(q, weights, keys, blocks, sparse_block_kv)


def fp8_fp4_paged_sparse_mqa_logits(
    q: tuple[Tensor, Tensor],
    kv_cache: Tensor,
    weights: Tensor,
    metadata: Tensor,
    num_max_sparse_blocks: int,
    sparse_block_kv: int,
) -> Tensor:
    """`fp8_fp4_sparse_mqa_logits` of paged keys."""
    end = 1 + num_max_sparse_blocks
    keys = IndexerKeys(mxfp4_cache(kv_cache), BlockTable(metadata[:, end:]), ends=metadata[:, 0])
    return _sparse_logits(q, weights, keys, metadata[:, 1:end], sparse_block_kv)
