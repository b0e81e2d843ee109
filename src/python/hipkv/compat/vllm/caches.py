"""The cache writers and gathers of vllm._custom_ops."""

import torch
from torch import Tensor

import hipkv
from hipkv import ArgumentError, BlockTable, Cache, DType, KVCache, UnsupportedError

from .._shared.attention import refuse_given
from .._shared.encoding import fp8_encoding
from .._shared.rows import POWER_OF_TWO_SCALES, copy_where, flat_rows, is_in_sequence, memory_order
from .._shared.tracing import fixed
from .._shared.views import as_shape

_DS_MLA = hipkv.format_info("deepseek_v32")
_DS_MLA_BYTES, _DS_MLA_ROPE_DIM = _DS_MLA.row_bytes, _DS_MLA.rope_dim
_DS_MLA_FORMATS = [
    _DS_MLA,
    hipkv.format_info("deepseek_v32_zero_rope"),
    hipkv.format_info("deepseek_v32_no_rope"),
]
_WIDEST_FAST_ROW = 2048


def is_quantized(kv_cache_dtype: str) -> bool:
    if kv_cache_dtype in ("auto", "bfloat16", "float16"):
        return False
    if kv_cache_dtype not in ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"):
        raise UnsupportedError(f"kv_cache_dtype is {kv_cache_dtype!r}; expected auto or fp8")
    return True


def named_encoding(kv_cache_dtype: str) -> DType | None:
    """Every other name of fp8 means the device's."""
    return "fp8_e5m2" if kv_cache_dtype == "fp8_e5m2" else None


def _fp8_type(cache: Tensor, kv_cache_dtype: str) -> DType | None:
    if not is_quantized(kv_cache_dtype):
        return None
    return fp8_encoding(cache, "vllm", named_encoding(kv_cache_dtype))


def _mla_cache(cache: Tensor, kv_cache_dtype: str, scale: Tensor | None, rope_dim: int) -> Cache:
    dtype = _fp8_type(cache, kv_cache_dtype)
    if kv_cache_dtype != "fp8_ds_mla":
        return Cache(cache, "plain", dtype, rope_dim, scale if dtype else None)
    for info in _DS_MLA_FORMATS:
        if (cache.shape[-1], rope_dim) == (info.row_bytes, info.rope_dim):
            return Cache(cache, info.name, dtype)
    raise UnsupportedError(
        f"fp8_ds_mla has rows of {cache.shape[-1]} with a RoPE part of {rope_dim}; "
        "expected 656 bytes with 64 or 0, or 528 with 0"
    )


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
    return KVCache(keys, values, layout, dtype, k_scale.flatten(), v_scale.flatten())


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
    skip_scale: bool = False,
) -> None:
    """kv_cache[slot_mapping[i]] = kv_c[i] ++ k_pe[i]. fp8_ds_mla makes its own scales."""
    cache = _mla_cache(kv_cache, kv_cache_dtype, None if skip_scale else scale, k_pe.shape[-1])
    scaling = POWER_OF_TWO_SCALES if kv_cache_dtype == "fp8_ds_mla" else None
    hipkv.mla_set(cache, slot_mapping, kv_c, k_pe, scaling=scaling)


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
        shape = pages, heads, page_size // x, value.shape[-1], x
        value_cache = as_shape(value_cache, shape, "value_cache")
    if is_quantized(kv_cache_dtype):  # upstream has no scale for each head here
        k_scale, v_scale = k_scale.flatten()[:1], v_scale.flatten()[:1]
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


def _gather(
    cache: Cache, dst: Tensor, table: Tensor, indptr: Tensor, starts: Tensor | None
) -> None:
    if dst.shape[-1] != sum(cache.widths):
        raise ArgumentError(f"dst has rows of {dst.shape[-1]}; expected {sum(cache.widths)}")
    rows = dst.new_empty(dst.shape)
    nope, rope = rows.split(list(cache.widths), dim=-1)
    sequences = hipkv.Sequences(BlockTable(table), indptr, starts)
    hipkv.mla_get(cache, sequences=sequences, nope=nope, rope=rope)
    copy_where(is_in_sequence(indptr, dst.shape[0]), rows, dst)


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
    if kv_cache_dtype == "fp8_ds_mla":
        cache = _mla_cache(src_cache, kv_cache_dtype, None, _DS_MLA_ROPE_DIM)
    else:
        cache = _mla_cache(src_cache[..., : dst.shape[-1]], kv_cache_dtype, scale, 0)
    _gather(cache, flat_rows(dst[:num_tokens], "dst"), block_table, cu_seq_lens, seq_starts)


def cp_gather_cache(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    batch_size: int,
    seq_starts: Tensor | None = None,
) -> None:
    """As `gather_and_maybe_dequant_cache`, but bit for bit."""
    if src_cache.dtype != dst.dtype:
        raise hipkv.DTypeError(f"dst has type {dst.dtype}; expected {src_cache.dtype}")
    if batch_size != cu_seq_lens.shape[0] - 1:
        raise ArgumentError(f"batch_size is {batch_size}; expected {cu_seq_lens.shape[0] - 1}")
    cache = Cache(src_cache.flatten(2), rope_dim=0)
    _gather(cache, flat_rows(dst, "dst"), block_table, cu_seq_lens, seq_starts)


def cp_gather_and_upconvert_fp8_kv_cache(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    workspace_starts: Tensor,
    batch_size: int,
    seq_starts: Tensor | None = None,
    host_cache: Tensor | None = None,
    host_row_ids: Tensor | None = None,
    device_row_ids: Tensor | None = None,
) -> None:
    """Decodes rows of 656 bytes. A request fills `dst` up to the next one's start, or its end."""
    refuse_given(host_cache=host_cache, host_row_ids=host_row_ids, device_row_ids=device_row_ids)
    cache = _mla_cache(src_cache[..., :_DS_MLA_BYTES], "fp8_ds_mla", None, _DS_MLA_ROPE_DIM)
    indptr = torch.nn.functional.pad(workspace_starts[:batch_size], (0, 1), value=dst.shape[0])
    _gather(cache, dst, block_table, indptr, seq_starts)


def convert(output: Tensor, input: Tensor, scale: Tensor, kv_dtype: str) -> None:
    """The side that is fp8 serves as a cache, all of whose rows are written or read."""
    if (output.dtype.itemsize == 1) == (input.dtype.itemsize == 1):
        raise hipkv.DTypeError(f"{input.dtype} becomes {output.dtype}; expected fp8 on one side")
    if fixed(output.numel() == 0):
        return
    order = memory_order(output)
    output, input = output.permute(order), input.permute(order).contiguous()
    dense = output if output.is_contiguous() else output.new_empty(output.shape)
    width = _WIDEST_FAST_ROW
    while output.numel() % width:
        width //= 2
    target, source = dense.view(-1, width), input.view(-1, width)
    slots = torch.arange(source.shape[0], device=source.device)
    if output.dtype.itemsize == 1:
        hipkv.mla_set(_mla_cache(target, kv_dtype, scale, 0), slots, source)
    else:
        hipkv.mla_get(_mla_cache(source, kv_dtype, scale, 0), slots, nope=target)
    if dense is not output:
        output.copy_(dense)


def convert_fp8(output: Tensor, input: Tensor, scale: float = 1.0, kv_dtype: str = "fp8") -> None:
    """output = fp8(input / scale), or from fp8, input * scale."""
    if output.ndim > 0 and output.shape[1:] == input.shape[1:]:
        output = output[: input.shape[0]]
    if output.numel() != input.numel():
        raise ArgumentError(f"output has shape {list(output.shape)}; expected {list(input.shape)}")
    factor = input.new_full((1,), scale, dtype=torch.float32)
    convert(output, input.reshape(output.shape), factor, "fp8" if kv_dtype == "auto" else kv_dtype)
