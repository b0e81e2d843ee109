"""vLLM's indexer. The names of vllm._custom_ops have flat pages, and ROCm's shuffled ones."""

from torch import Tensor

from hipkv import ArgumentError, Cache, UnsupportedError

from .._shared import indexer, topk
from .._shared.rows import is_in_sequence, owners

# DeepSeek-V4's cache of this compression has flat pages on ROCm too.
_FLAT_RATIO = 4


def indexer_k_quant_and_cache(
    k: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quant_block_size: int, kv_cache_dtype: str
) -> None:
    """Quantises indexer keys into flat pages. "ue8m0" makes the scales powers of two."""
    indexer.check_group_size(quant_block_size, "quant_block_size", k.shape[-1])
    if kv_cache_dtype == "mxfp8":
        raise UnsupportedError("kv_cache_dtype is 'mxfp8'; hipkv's indexer has fp32 scales")
    cache = indexer.indexer_cache(kv_cache, "vllm", width=k.shape[-1])
    indexer.write_keys(cache, k, slot_mapping, kv_cache_dtype)


def cp_gather_indexer_k_quant_cache(
    kv_cache: Tensor, dst_k: Tensor, dst_scale: Tensor, block_table: Tensor, cu_seq_lens: Tensor
) -> None:
    """Whole sequences of keys and scales from flat pages, bit for bit."""
    cache = indexer.indexer_cache(kv_cache, "vllm", width=dst_k.shape[-1])
    indexer.gather_keys(cache, dst_k, dst_scale, block_table, cu_seq_lens, "vllm")


def indexer_k_cache_is_shuffled(block_size: int) -> bool:
    """The layout that ROCm's names take unless they are told another."""
    return block_size > 1


def _rocm_cache(
    data: Tensor,
    width: int,
    layout: str | None,
    tile: tuple[int, int] = (indexer.TILE, indexer.TILE),
) -> Cache:
    if layout not in (None, "NORMAL", "SHUFFLE"):
        raise UnsupportedError(f"cache_layout is {layout!r}; expected 'NORMAL' or 'SHUFFLE'")
    is_shuffled = layout == "SHUFFLE" if layout else indexer_k_cache_is_shuffled(data.shape[1])
    if is_shuffled and tile != (indexer.TILE, indexer.TILE):
        raise UnsupportedError(f"the tile sizes are {tile}; expected {indexer.TILE} for both")
    return indexer.indexer_cache(data, "vllm", is_shuffled, width=width)


def indexer_k_quant_and_cache_triton(
    k: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    quant_block_size: int,
    scale_fmt: str | None,
    block_tile_size: int = 16,
    head_tile_size: int = 16,
    cache_layout: str | None = None,
) -> None:
    """ROCm's writer. As upstream, a key has one scale whatever `quant_block_size` is."""
    cache = _rocm_cache(kv_cache, k.shape[-1], cache_layout, (block_tile_size, head_tile_size))
    indexer.write_keys(cache, k, slot_mapping, scale_fmt)


def cp_gather_indexer_k_quant_cache_triton(
    k_cache: Tensor,
    k_fp8: Tensor,
    k_fp8_scale: Tensor,
    block_table: Tensor,
    cu_seqlen: Tensor,
    token_to_seq: Tensor,
    block_tile_size: int = 16,
    head_tile_size: int = 16,
    cache_layout: str | None = None,
) -> None:
    """ROCm's gather. It writes the rows that lie in the sequence which `token_to_seq` names."""
    cache = _rocm_cache(k_cache, k_fp8.shape[-1], cache_layout, (block_tile_size, head_tile_size))
    rows = min(k_fp8.shape[0], token_to_seq.shape[0])
    is_wanted = is_in_sequence(cu_seqlen, rows) & (token_to_seq[:rows] == owners(cu_seqlen, rows))
    indexer.gather_keys(cache, k_fp8[:rows], k_fp8_scale, block_table, cu_seqlen, "vllm", is_wanted)


def rocm_fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
) -> Tensor:
    """Scores [queries, keys] of ragged keys, and -inf outside each row's range."""
    return indexer.ragged_scores(q, kv, weights, cu_seqlen_ks, cu_seqlen_ke, "vllm")


def rocm_fp8_paged_mqa_logits(
    q_fp8: Tensor,
    kv_cache_fp8: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_tables: Tensor,
    schedule_metadata: Tensor,
    max_model_len: int,
    *,
    compress_ratio: int = 1,
    cache_layout: str | None = None,
) -> Tensor:
    """Scores [batch * next_n, max_model_len] of paged keys, and -inf past each row's end."""
    is_flat = compress_ratio == _FLAT_RATIO or kv_cache_fp8.shape[1] == 1
    cache = _rocm_cache(kv_cache_fp8, q_fp8.shape[-1], "NORMAL" if is_flat else cache_layout)
    if cache.format == "indexer_shuffled" or kv_cache_fp8.shape[1] == 1:  # upstream calls AITER
        context_lens = indexer.request_lengths(context_lens, q_fp8)
    return indexer.paged_scores(q_fp8, cache, weights, context_lens, block_tables, max_model_len)


def fwht128_quant_fp8(q: Tensor) -> tuple[Tensor, Tensor]:
    """Hadamard-rotated rows [rows, 128] in OCP e4m3, and their scales [rows, 1]."""
    if q.ndim != 2 or q.shape[1] != indexer.KEY_DIM:
        raise ArgumentError(f"q has shape {list(q.shape)}; expected [rows, {indexer.KEY_DIM}]")
    return indexer.quantize_rows(q, "fp8_e4m3", is_power_of_two=True, hadamard=True)


def top_k_per_row_prefill(
    logits: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    raw_topk_indices: Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk_tokens: int,
) -> None:
    """Each row's top-k in its range, counted from its start."""
    scores = topk.leading_rows(logits, num_rows, stride0, stride1)
    starts = cu_seqlen_ks[:num_rows]
    chosen = topk.top_k(scores, topk_tokens, cu_seqlen_ke[:num_rows] - starts, starts)
    topk.store_rows(chosen, raw_topk_indices, "raw_topk_indices")


def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seq_lens: Tensor,
    raw_topk_indices: Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk_tokens: int,
) -> None:
    """seq_lens: [batch], for rows that end causally; or [batch, next_n], one for each row."""
    scores = topk.leading_rows(logits, num_rows, stride0, stride1)
    chosen = topk.top_k(scores, topk_tokens, topk.decode_lengths(seq_lens, next_n, num_rows))
    topk.store_rows(chosen, raw_topk_indices, "raw_topk_indices")
