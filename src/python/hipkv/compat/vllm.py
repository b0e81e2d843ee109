"""vLLM's cache, index and sparse attention functions, at release 0.35.0.

That release no longer has `copy_blocks`, `advance_step`, `kv_cache_update_op` or
`block_tables_transform`. The first follows ROCm/vllm at f8c9a38, and the others vLLM's MLU, TPU
and Neuron tests.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import hipkv
from hipkv import BlockTable, Cache, DType, Keys, KVCache, Pool, UnsupportedError
from hipkv._arrays import dtype_of


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _usual_fp8() -> DType:
    """The encoding that vLLM means by "fp8" on this GPU."""
    return _encoding_of_device()


@functools.cache
def _encoding_of_device() -> DType:
    return hipkv.device_info().fp8_dtype


def _fp8_type(cache: Tensor, kv_cache_dtype: str) -> DType | None:
    if kv_cache_dtype in ("auto", "bfloat16", "float16"):
        return None
    if kv_cache_dtype not in ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"):
        raise UnsupportedError(f"kv_cache_dtype is {kv_cache_dtype!r}; expected auto or fp8")
    if cache.dtype.itemsize == 1 and cache.dtype.is_floating_point:
        return dtype_of(cache, "the cache")
    return "fp8_e5m2" if kv_cache_dtype == "fp8_e5m2" else _usual_fp8()


def _mla_cache(cache: Tensor, kv_cache_dtype: str, scale: Tensor | None, rope_dim: int) -> Cache:
    dtype = _fp8_type(cache, kv_cache_dtype)
    if kv_cache_dtype == "fp8_ds_mla":
        return Cache(cache, "deepseek_v32", dtype)
    return Cache(cache, "plain", dtype, rope_dim, scale if dtype else None)


def _kv_cache(
    keys: Tensor,
    values: Tensor,
    layout: hipkv.Layout,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> KVCache:
    dtype = _fp8_type(keys, kv_cache_dtype)
    if dtype is None:
        return KVCache(keys, values, layout)
    return KVCache(keys, values, layout, dtype, k_scale.view(-1), v_scale.view(-1))


# vllm._custom_ops


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
    skip_scale: bool = False,
) -> None:
    """kv_cache[slot_mapping[i]] = kv_c[i] ++ k_pe[i]."""
    cache = _mla_cache(kv_cache, kv_cache_dtype, None if skip_scale else scale, k_pe.shape[-1])
    hipkv.mla_set(cache, slot_mapping, kv_c, k_pe)


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
    interleaved_v: bool = False,
) -> None:
    """Writes to the paged-attention layout, whose keys are [pages, H, D / x, P, x]."""
    if interleaved_v:
        pages, heads, _, page_size, x = key_cache.shape
        value_cache = value_cache.view(pages, heads, page_size // x, value.shape[-1], x)
    layout: hipkv.Layout = "shuffled" if interleaved_v else "rocm_paged"
    cache = _kv_cache(key_cache, value_cache, layout, kv_cache_dtype, k_scale, v_scale)
    hipkv.kv_set(cache, slot_mapping, key, value)


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    """Writes to caches of [pages, P, H, D], whose strides may put the heads first."""
    layout: hipkv.Layout = "nhd"
    if key_cache.stride(2) > key_cache.stride(1):
        key_cache, value_cache, layout = (
            key_cache.transpose(1, 2),
            value_cache.transpose(1, 2),
            "hnd",
        )
    cache = _kv_cache(key_cache, value_cache, layout, kv_cache_dtype, k_scale, v_scale)
    hipkv.kv_set(cache, slot_mapping, key, value)


def gather_and_maybe_dequant_cache(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    token_to_seq: Tensor,
    num_tokens: int,
    kv_cache_dtype: str,
    scale: Tensor,
    seq_starts: Tensor | None = None,
) -> None:
    """dst[cu_seq_lens[r] + j] = token seq_starts[r] + j of request r."""
    cache = _mla_cache(src_cache, kv_cache_dtype, scale, 0)
    nope, rope = dst[:num_tokens].split(list(cache.widths), dim=-1)
    sequences = hipkv.Sequences(BlockTable(block_table), cu_seq_lens, seq_starts)
    hipkv.mla_get(cache, sequences=sequences, nope=nope, rope=rope)


def copy_blocks(
    key_caches: list[Tensor], value_caches: list[Tensor], block_mapping: Tensor
) -> None:
    """Copies each pair (source, destination) of `block_mapping`, in every layer."""
    for layers in (key_caches, value_caches):
        if layers:
            pool = Pool(layers=[_as_stored(layer) for layer in layers])
            hipkv.copy_pages(pool, block_mapping[:, 0], pool, block_mapping[:, 1])


def _as_stored(cache: Tensor) -> Tensor:
    """A page's dimensions in the order of its memory, as vLLM's heads-first views need it."""
    return cache.permute(0, *sorted(range(1, cache.ndim), key=cache.stride, reverse=True))


def swap_blocks(src: Tensor, dst: Tensor, block_size_in_bytes: int, block_mapping: Tensor) -> None:
    """Copies blocks between the GPU and pinned host memory, or within the GPU."""

    def blocks(tensor: Tensor) -> Pool:
        data = _as_stored(tensor).view(-1).view(torch.uint8)
        return Pool(data.unfold(0, block_size_in_bytes, block_size_in_bytes)[None])

    pairs = block_mapping.to(dst.device if src.is_cpu else src.device)
    hipkv.copy_pages(blocks(src), pairs[:, 0], blocks(dst), pairs[:, 1])


def _convert(output: Tensor, input: Tensor, scale: Tensor, kv_dtype: str) -> None:
    """The side that is fp8 serves as a cache, all of whose rows are written or read."""
    output, input = output.view(-1, output.shape[-1]), input.reshape(-1, input.shape[-1])
    slots = torch.arange(input.shape[0], device=input.device)
    if output.dtype.itemsize == 1:
        hipkv.mla_set(_mla_cache(output, kv_dtype, scale, 0), slots, input)
    else:
        hipkv.mla_get(_mla_cache(input, kv_dtype, scale, 0), slots, nope=output)


def convert_fp8(output: Tensor, input: Tensor, scale: float = 1.0, kv_dtype: str = "fp8") -> None:
    """output = fp8(input / scale), or from fp8, input * scale."""
    _convert(output, input, input.new_full((1,), scale, dtype=torch.float32), kv_dtype)


def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    """Merges two results, whose LSEs are [heads, tokens].

    Tokens from `prefill_tokens_with_context` on take the suffix alone. With `output_scale`,
    `output` is fp8.
    """
    merged = output if output_scale is None else torch.empty_like(output, dtype=torch.float32)

    def merge(tokens: slice, outs: list[Tensor], lses: list[Tensor]) -> None:
        hipkv.merge_attention(
            [out[tokens] for out in outs],
            [lse.T[tokens] for lse in lses],
            out=merged[tokens],
            lse=False if output_lse is None else output_lse.T[tokens],
        )

    cut = prefill_tokens_with_context
    merge(slice(cut), [prefix_output, suffix_output], [prefix_lse, suffix_lse])
    if cut is not None:
        merge(slice(cut, None), [suffix_output], [suffix_lse])
    if output_scale is not None:
        _convert(output, merged, output_scale, "fp8")


def indexer_k_quant_and_cache(
    k: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quant_block_size: int, kv_cache_dtype: str
) -> None:
    """Quantises indexer keys into [pages, P, 132]. "ue8m0" makes the scales powers of two."""
    if quant_block_size != 128:
        raise UnsupportedError(f"quant_block_size is {quant_block_size}; expected 128")
    cache = Cache(kv_cache, "indexer", _fp8_type(kv_cache, "fp8"))
    scaling = hipkv.Scaling(is_power_of_two=kv_cache_dtype == "ue8m0")
    hipkv.indexer_set(cache, slot_mapping, k, scaling=scaling)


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
    """Each row's top-k in its range, counted from its start. The strides are those of `logits`."""
    hipkv.topk(
        logits[:num_rows],
        topk_tokens,
        starts=cu_seqlen_ks[:num_rows],
        ends=cu_seqlen_ke[:num_rows],
        indices=raw_topk_indices[:num_rows, :topk_tokens],
    )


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
    rows_per_request = next_n if seq_lens.ndim == 1 else 1
    hipkv.topk(
        logits[:num_rows],
        topk_tokens,
        ends=seq_lens.flatten()[: num_rows // rows_per_request],
        rows_per_request=rows_per_request,
        indices=raw_topk_indices[:num_rows, :topk_tokens],
    )


# vllm.v1.attention.backends.mla.rocm_aiter_mla_sparse


def _use_rocm_sparse_triton(
    *,
    kv_cache_dtype: str,
    head_size: int,
    kv_lora_rank: int,
    num_prefills: int,
    num_decodes: int,
    num_decode_tokens: int,
    max_query_len: int,
) -> bool:
    dtype: DType = "fp8_e4m3" if kv_cache_dtype.startswith("fp8") else "bf16"
    return hipkv.routes_to_sparse_mla(dtype, head_size, kv_lora_rank, num_prefills, num_decodes)


def fit_kpool_indices_to_aiter(token_indices: Tensor, topk_tokens: int) -> Tensor:
    """Cuts each row to `topk_tokens` columns, and keeps its tail."""
    # Upstream answers these two without a kernel, so on any device.
    if token_indices.shape[1] < topk_tokens:
        raise ValueError("token_indices must have at least topk_tokens columns")
    if token_indices.shape[1] == topk_tokens:
        return token_indices
    fitted: Tensor = hipkv.kpool_fit(token_indices, topk_tokens)
    return fitted


def triton_convert_req_index_to_global_index(
    req_id: Tensor,
    block_table: Tensor,
    token_indices: Tensor,
    cu_seqlens: Tensor,
    paged_kv_indices: Tensor,
    BLOCK_STRIDE_ROWS: int,
    BLOCK_SIZE: int = 64,
    NUM_TOPK_TOKENS: int = 2048,
    BLOCK_N: int = 128,
) -> None:
    """Token indices to ragged slots.

    An invalid entry gives -1, as upstream documents. Its kernel writes 0, which is a real row.
    """
    assert req_id.shape[0] == token_indices.shape[0], "req_id and token_indices differ in length"
    assert token_indices.shape[1] == NUM_TOPK_TOKENS, "token_indices is not NUM_TOPK_TOKENS wide"
    hipkv.index_to_slot(
        BlockTable(block_table, BLOCK_SIZE, slots_per_page=BLOCK_STRIDE_ROWS),
        token_indices,
        requests=req_id,
        indptr=cu_seqlens[: req_id.shape[0] + 1],
        slots=paged_kv_indices,
    )


# vllm.v1.attention.ops.rocm_aiter_mla_sparse


def _assert_dims(check: Callable[[int, int, int], None], op_name: str, *dims: int) -> None:
    try:
        check(*dims)
    except hipkv.Error as error:
        raise AssertionError(f"{op_name}: {error}") from None


def _validate_sparse_dims(
    head_dim: int, nope_head_dim: int, rope_head_dim: int, op_name: str
) -> None:
    _assert_dims(hipkv.check_mla_dims, op_name, head_dim, nope_head_dim, rope_head_dim)


def _validate_dsv4_sparse_dims(
    head_dim: int, nope_head_dim: int, rope_head_dim: int, op_name: str
) -> None:
    _assert_dims(hipkv.check_deepseek_v4_dims, op_name, head_dim, nope_head_dim, rope_head_dim)


class _EndlessRows(Cache):
    """The geometry of the largest cache of such rows, with no memory."""

    @property
    def _struct(self) -> dict[str, Any]:
        return {"dtype": "uint8", "page_size": 1, "num_pages": 2**31 - 1, "nope_dim": self.data}


def _sparse_kv_row_offset(slot: Tensor, stride: int) -> Tensor:
    """slot * stride in 64 bits. Upstream's runs inside Triton kernels; this takes a tensor."""
    offsets: Tensor = hipkv.row_offsets(_EndlessRows(stride), slot)
    return offsets


def rocm_sparse_attn_prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None,
    topk_length: Tensor | None,
    scale: float,
    head_dim: int,
    nope_head_dim: int,
    rope_head_dim: int,
    attn_sink: Tensor | None,
    output: Tensor,
    ragged_indices: Tensor | None = None,
    ragged_indptr: Tensor | None = None,
    kv_cache_dtype: str = "auto",
) -> None:
    """Attention over kv [slots, 1, head_dim], by the ragged indices if given, else the dense."""
    assert kv.ndim == 3 and kv.shape[1] == 1, f"kv has shape {kv.shape}; expected [slots, 1, dim]"
    if not torch.compiler.is_compiling():
        _validate_sparse_dims(head_dim, nope_head_dim, rope_head_dim, "rocm_sparse_attn_prefill")
    cache = _mla_cache(kv, kv_cache_dtype, None, rope_head_dim)
    if ragged_indices is not None and ragged_indptr is not None:
        keys = Keys(cache, ragged_indices, indptr=ragged_indptr[: q.shape[0] + 1])
    else:
        assert indices is not None, "there are neither dense nor ragged indices"
        keys = Keys(cache, indices.flatten(1), topk_length)
    sinks = None if attn_sink is None else attn_sink[: q.shape[1]]
    hipkv.sparse_mla(q, keys, scale, sinks=sinks, out=output)


# The MLU, TPU and Neuron backends


def advance_step(
    num_seqs: int,
    num_queries: int,
    block_size: int,
    input_tokens: Tensor,
    sampled_token_ids: Tensor,
    input_positions: Tensor,
    seq_lens: Tensor,
    slot_mapping: Tensor,
    block_tables: Tensor,
    TILE_SIZE: int = 64,
) -> None:
    """Advances the first `num_queries` requests by one token, and leaves the others untouched."""
    hipkv.advance_step(
        BlockTable(block_tables, block_size),
        sampled_token_ids[:num_queries],
        seq_lens[:num_seqs],
        tokens=input_tokens[:num_seqs],
        positions=input_positions[:num_seqs],
        slots=slot_mapping[:num_seqs],
    )


def kv_cache_update_op(
    kv: Tensor,
    slot_mapping: Tensor,
    kv_cache: Tensor,
    num_kv_update_slices: Tensor,
    page_size: int,
    num_slices_per_block: int,
) -> Tensor:
    """Copies the slices [3, slices] of `kv` into `kv_cache`, in place, and returns that."""
    cache = Cache(kv_cache.view(kv_cache.shape[0], -1))
    hipkv.slice_update(cache, kv.flatten(1), slot_mapping, live_count=num_kv_update_slices)
    return kv_cache


def block_tables_transform(
    block_tables: Tensor,
    num_tiles: int,
    num_blocks_per_tile: int,
    num_head: int,
    head_id: int,
    block_size_tiling_factor: int,
) -> Tensor:
    """The table for Neuron's indirect loads: see hipkv.block_table_transform."""
    assert block_tables.numel() == num_tiles * num_blocks_per_tile, "the tiles are not the table"
    pages = block_tables.view(num_tiles, num_blocks_per_tile)
    table: Tensor = hipkv.block_table_transform(
        pages, num_heads=num_head, head=head_id, factor=block_size_tiling_factor
    )
    return table
