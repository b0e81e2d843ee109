"""SGLang's writers and gathers of MLA rows. The writers skip slot 0 unless told another."""

import torch
from torch import Tensor

import hipkv
from hipkv import Cache, UnsupportedError

from .._shared.encoding import fp8_encoding
from .._shared.indexer import check_group_size
from .._shared.rows import POWER_OF_TWO_SCALES, count_up, one_head, split_rows
from .._shared.views import as_type

_WITH_ROPE, _NO_ROPE = hipkv.format_info("deepseek_v32"), hipkv.format_info("deepseek_v32_no_rope")


def _token_rows(kv_buffer: Tensor) -> Tensor:
    """To SGLang, the middle of three dimensions counts heads, and not a page's rows."""
    return kv_buffer if kv_buffer.ndim == 2 else one_head(kv_buffer, "kv_buffer")


def _write(
    kv_buffer: Tensor,
    loc: Tensor,
    nope: Tensor,
    rope: Tensor | None,
    reserved: int,
    world_size: int = 1,
    rank: int = 0,
    dtype: torch.dtype | None = None,
) -> None:
    if world_size != 1 or rank != 0:
        is_own = (loc != reserved) & (loc % world_size == rank)
        loc, reserved = (loc // world_size).where(is_own, -1), -1
    cache, rope = split_rows(_token_rows(kv_buffer), nope, rope, dtype)
    reserved_slot = reserved if reserved >= 0 else None
    hipkv.mla_set(cache, loc.flatten(), nope, rope, reserved_slot=reserved_slot)


def set_mla_kv_buffer_triton(
    kv_buffer: Tensor,
    loc: Tensor,
    cache_k_nope: Tensor,
    cache_k_rope: Tensor | None,
    *,
    reserved_skip_index: int = 0,
) -> None:
    """kv_buffer[loc[i]] = cache_k_nope[i] ++ cache_k_rope[i]. -1 reserves no slot."""
    _write(kv_buffer, loc, cache_k_nope, cache_k_rope, reserved_skip_index)


def set_mla_kv_buffer_cast_triton(
    kv_buffer: Tensor,
    loc: Tensor,
    cache_k_nope: Tensor,
    cache_k_rope: Tensor,
    *,
    dcp_world_size: int,
    dcp_rank: int,
    reserved_skip_index: int = 0,
) -> None:
    """Likewise, where `loc` deals slots to the ranks in turn, and this rank writes its own."""
    rows = cache_k_nope, cache_k_rope
    _write(kv_buffer, loc, *rows, reserved_skip_index, dcp_world_size, dcp_rank)


def set_mla_kv_buffer_triton_fp8_quant(
    kv_buffer: Tensor,
    loc: Tensor,
    cache_k_nope: Tensor,
    cache_k_rope: Tensor,
    fp8_dtype: torch.dtype,
    *,
    reserved_skip_index: int = 0,
    dcp_world_size: int = 1,
    dcp_rank: int = 0,
) -> None:
    """`set_mla_kv_buffer_cast_triton` into a view of type `fp8_dtype`, with no scale."""
    if kv_buffer.dtype.itemsize != 1:  # bytes need no view, which a compiler would copy
        kv_buffer = as_type(kv_buffer, fp8_dtype)
    rows = cache_k_nope, cache_k_rope
    _write(kv_buffer, loc, *rows, reserved_skip_index, dcp_world_size, dcp_rank, fp8_dtype)


def get_mla_kv_buffer_triton(
    kv_buffer: Tensor, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor | None = None
) -> None:
    """cache_k_nope[i] ++ cache_k_rope[i] = kv_buffer[loc[i]]."""
    cache, rope = split_rows(_token_rows(kv_buffer), cache_k_nope, cache_k_rope)
    hipkv.mla_get(cache, loc.flatten(), nope=cache_k_nope, rope=rope)


def quantize_k_cache_separate(
    k_nope: Tensor, k_rope: Tensor | None, tile_size: int = 128, scale_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """Rows in OCP e4m3, as their parts [rows, 1, 528] and [rows, 1, 128, or 0 without RoPE]."""
    check_group_size(tile_size, "tile_size")
    rope_dim = 0 if k_rope is None else k_rope.shape[-1]
    info = _WITH_ROPE if rope_dim else _NO_ROPE
    if (k_nope.shape[-1], rope_dim) != (info.nope_dim, info.rope_dim):
        raise UnsupportedError("expected k_nope of 512 elements and k_rope of 64 or none")
    rows = k_nope.new_empty((k_nope.shape[0], 1, info.row_bytes), dtype=torch.uint8)
    hipkv.mla_set(
        Cache(rows, info.name, "fp8_e4m3"),
        count_up(rows.shape[0], rows),
        k_nope,
        k_rope if rope_dim else None,
        scaling=POWER_OF_TWO_SCALES if scale_ue8m0 else None,
    )
    return rows[..., : _NO_ROPE.row_bytes], rows[..., _NO_ROPE.row_bytes :]


def dequantize_k_cache_paged_dsa(
    quant_k_cache: Tensor, page_table_1_flattened: Tensor, group_size: int = 128
) -> Tensor:
    """The listed rows of 656 or 528 bytes, as bf16 [rows, 1, 576 or 512]."""
    check_group_size(group_size, "group_size")
    info = _NO_ROPE if quant_k_cache.shape[-1] == _NO_ROPE.row_bytes else _WITH_ROPE
    if quant_k_cache.shape[-1] != info.row_bytes:
        raise UnsupportedError(f"rows have {quant_k_cache.shape[-1]} bytes; expected 656 or 528")
    data = _token_rows(quant_k_cache)
    cache = Cache(data, info.name, fp8_encoding(data, "sglang", "fp8_e4m3"))
    slots = page_table_1_flattened
    rows = slots.new_empty((slots.shape[0], 1, sum(cache.widths)), dtype=torch.bfloat16)
    nope, rope = rows.split(list(cache.widths), dim=-1)
    hipkv.mla_get(cache, slots, nope=nope, rope=rope)
    return rows
