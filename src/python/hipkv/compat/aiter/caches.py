"""AITER's fused write of a step's MLA rows."""

import torch
from torch import Tensor

import hipkv
from hipkv import ArgumentError, Cache, UnsupportedError

from .._shared.rows import count_up, one_head
from .._shared.tracing import fixed


def _store(values: Tensor, destination: Tensor) -> None:
    if destination.dtype.itemsize == 1:  # PyTorch's cast does not saturate
        largest = torch.finfo(destination.dtype).max
        values = values.clamp(-largest, largest)
    destination.copy_(values)


def fused_qk_rope_cat_and_cache_mla(
    q_nope: Tensor,
    q_pe: Tensor,
    k_nope: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    pos: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_scale: Tensor | None,
    is_neox: bool,
    num_decode_toks_for_zeros: int = 0,
    apply_scale: bool = True,
    q_out: Tensor | None = None,
    decode_q_pe_out: Tensor | None = None,
    k_pe_out: Tensor | None = None,
    q_out_dtype: torch.dtype | None = None,
    shuffled_kv_cache: bool = False,
    upcast_operand: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rotates q_pe and k_pe, and caches k_nope ++ k_pe. Keys past the queries are not rotated.

    Returns q_nope ++ q_pe; the first `num_decode_toks_for_zeros` rows of q_pe; k_pe; and zeros in
    place of as many rows of q_nope.
    """
    (rows, heads, nope_dim), rope_dim = q_nope.shape, q_pe.shape[-1]
    written = slot_mapping.shape[0]
    if shuffled_kv_cache or not kv_cache.is_floating_point():
        raise UnsupportedError("kv_cache is shuffled or holds fp4; expected plain rows")
    if cos.shape[-1] * 2 != rope_dim:
        raise UnsupportedError(f"cos has {cos.shape[-1]} columns; expected one for each pair")
    if written < rows:
        raise ArgumentError(f"slot_mapping has {written} slots; expected one for each query")
    scale = k_scale if apply_scale else None
    is_fp8 = kv_cache.dtype.itemsize == 1
    cache = Cache(
        one_head(kv_cache, "kv_cache"), rope_dim=rope_dim, scale=scale if is_fp8 else None
    )
    if k_pe_out is None:
        k_pe_out = k_pe.new_empty(k_pe.shape)
    angles = torch.cat([cos[pos[:rows]].flatten(1), sin[pos[:rows]].flatten(1)], 1)
    rotated = q_pe.new_empty(q_pe.shape)
    hipkv.mla_set(
        cache,
        slot_mapping[:rows],
        k_nope[:rows],
        k_pe[:rows],
        rotation=hipkv.Rotation("halves" if is_neox else "adjacent", count_up(rows, pos), angles),
        rope_out=k_pe_out[:rows],
        query=q_pe,
        query_out=rotated,
    )
    if fixed(written > rows):
        k_pe_out[rows:written] = k_pe[rows:written]
        hipkv.mla_set(cache, slot_mapping[rows:], k_nope[rows:], k_pe[rows:])
    if scale is not None and not is_fp8:  # upstream scales a 16-bit cache too, and hipkv does not
        hipkv.mla_set(cache, slot_mapping, k_nope.float() / scale, k_pe_out.float() / scale)

    if q_out is None:
        q_out = q_nope.new_empty((rows, heads, nope_dim + rope_dim), dtype=q_out_dtype)
    _store(torch.cat([q_nope, rotated], -1), q_out)
    if decode_q_pe_out is None:
        decode_q_pe_out = q_nope.new_empty((num_decode_toks_for_zeros, heads, rope_dim))
    _store(rotated[:num_decode_toks_for_zeros], decode_q_pe_out)
    zeros = q_nope.new_zeros((num_decode_toks_for_zeros, heads, nope_dim))
    return q_out, decode_q_pe_out, k_pe_out, zeros
