"""The writers and inverse RoPE of DeepSeek-V4 and V4.1, on a row's last adjacent pairs."""

from typing import Any

import torch
from torch import Tensor

import hipkv
from hipkv import ArgumentError, Cache, Norm, Rotation, Scaling, UnsupportedError
from hipkv.errors import UnsupportedTypeError

from .._shared import indexer
from .._shared.encoding import device_encoding, fp8_encoding
from .._shared.mxfp4 import mxfp4_cache
from .._shared.rows import V41_ROW_BYTES, v41_cache
from .._shared.tracing import fixed
from .._shared.views import as_type
from .indexer import indexer_k_cache_is_shuffled

_V4, _V41 = hipkv.format_info("deepseek_v4"), hipkv.format_info("deepseek_v41")
_WIDTH = _V4.nope_dim + _V4.rope_dim
_POWER_OF_TWO = Scaling(is_power_of_two=True)


def _rotation(positions: Tensor, cos_sin: Tensor) -> Rotation:
    return Rotation("adjacent", positions, cos_sin, turns_last=True)


def _padded(slots: Tensor, rows: int) -> Tensor:
    """Upstream caches only as many rows as there are slots."""
    assert fixed(slots.shape[0] <= rows), "there are more slots than rows"
    if fixed(slots.shape[0] == rows):
        return slots
    return torch.nn.functional.pad(slots, (0, rows - slots.shape[0]), value=-1)


def _compressed_cache(data: Tensor, fp8_scale: Tensor | None = None) -> Cache:
    """Upstream writes OCP codes on every GPU."""
    if data.dtype == torch.uint8:
        return Cache(data, "deepseek_v4", "fp8_e4m3")
    if data.dtype == torch.bfloat16:
        return Cache(data, rope_dim=_V4.rope_dim)
    assert data.dtype == torch.float8_e4m3fn, "kv_cache is not uint8, bf16 or e4m3"
    assert fp8_scale is not None, "an fp8 kv_cache needs fp8_scale"
    return Cache(data, rope_dim=_V4.rope_dim, scale=fp8_scale)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_e8m0_key_scales() -> bool:
    return hipkv.device_info().architecture.startswith("sm_10")


def _key_cache(data: Tensor, is_mxfp4: bool) -> Cache:
    if is_mxfp4:
        return mxfp4_cache(data)
    if _has_e8m0_key_scales():
        raise UnsupportedError("vLLM keeps e8m0 scales on this GPU; hipkv's indexer has fp32 ones")
    is_shuffled = hipkv.platform != "nvidia" and indexer_k_cache_is_shuffled(data.shape[1])
    return indexer.indexer_cache(data, "vllm", fixed(is_shuffled), "fp8_e4m3")


def fused_save_compress_norm(
    kv_score: Tensor,
    positions: Tensor,
    state_cache: Tensor | None,
    slot_mapping: Tensor,
    query_start_loc: Tensor | None,
    token_to_req_indices: Tensor | None,
    rms_norm_weight: Tensor,
    rms_norm_eps: float,
    compress_ratio: int,
    latent_out: Tensor,
    prev_rows: Tensor | None = None,
    prev_row_indices: Tensor | None = None,
    kv_cache: Tensor | None = None,
    kv_slot_mapping: Tensor | None = None,
    cos_sin_cache: Tensor | None = None,
) -> None:
    """V4.1's compressor. The rings and positions tell where each request's chunk starts."""
    assert compress_ratio in (1, 2), "compress_ratio is not 1 or 2"
    assert kv_score.shape[1] == _WIDTH * compress_ratio, "kv_score has the wrong width"
    if prev_rows is not None:
        raise UnsupportedError("prev_rows is set; earlier tokens come only from the rings")
    rows = slot_mapping.shape[0]
    optional: dict[str, Any] = {}
    if compress_ratio == 2:
        assert state_cache is not None, "a compress_ratio of 2 needs state_cache"
        optional |= {
            "gates": kv_score[:, _WIDTH:],
            "value_states": state_cache[..., :_WIDTH],
            "gate_states": state_cache[..., _WIDTH:],
            "decode": fixed(rows < state_cache.shape[1]),  # no chunk can go round its ring
        }
    if kv_cache is not None:
        assert kv_slot_mapping is not None, "kv_cache needs kv_slot_mapping"
        assert cos_sin_cache is not None, "kv_cache needs cos_sin_cache"
        optional |= {
            "cache": _compressed_cache(kv_cache),
            "slots": _padded(kv_slot_mapping, rows),
            "rotation": _rotation(positions, cos_sin_cache),
        }
    hipkv.compress(
        kv_score[:, :_WIDTH],
        positions[:rows],
        compress_ratio,
        state_slots=slot_mapping,
        norm=Norm("rms", rms_norm_weight, rms_norm_eps),
        round_normed=True,
        round_rotated=True,
        out=latent_out,
        **optional,
    )


def rope_quant_insert(
    latent: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    compress_ratio: int,
    fp8_scale: Tensor | None = None,
) -> None:
    """Caches the rows of `latent` that end a group."""
    assert compress_ratio in (1, 2), "compress_ratio is not 1 or 2"
    is_v41 = kv_cache.dtype == torch.uint8 and fixed(kv_cache.shape[-1]) in V41_ROW_BYTES
    hipkv.compress(
        latent,
        positions[: slot_mapping.shape[0]],
        compress_ratio,
        rotation=_rotation(positions, cos_sin_cache),
        round_rotated=not is_v41,
        cache=v41_cache(kv_cache) if is_v41 else _compressed_cache(kv_cache, fp8_scale),
        slots=slot_mapping,
    )


def indexer_k_norm_rope_store(
    k_pre: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    rms_norm_weight: Tensor,
    rms_norm_eps: float,
    k_cache: Tensor,
    kv_slot_mapping: Tensor,
    compress_ratio: int,
    use_fp4_cache: bool,
) -> None:
    """V4.1's indexer keys. As upstream, fp8 is OCP, and its pages are shuffled only on ROCm."""
    assert compress_ratio in (1, 2), "compress_ratio is not 1 or 2"
    hipkv.compress(
        k_pre,
        positions[: kv_slot_mapping.shape[0]],
        compress_ratio,
        norm=Norm("rms", rms_norm_weight, rms_norm_eps),
        rotation=_rotation(positions, cos_sin_cache),
        round_normed=True,
        round_rotated=True,
        cache=_key_cache(k_cache, use_fp4_cache),
        slots=kv_slot_mapping,
        scaling=_POWER_OF_TWO,
    )


def fused_indexer_q_rope_quant(
    positions: Tensor,
    index_q: Tensor,
    index_q_cos_sin_cache: Tensor,
    index_weights: Tensor,
    index_weights_softmax_scale: float,
    index_weights_head_scale: float,
    use_fp4: bool = False,
    weights_out_dtype: torch.dtype = torch.float32,
) -> tuple[Tensor | tuple[Tensor, Tensor], Tensor]:
    """The query, and weights that hold both factors and fp8's scales. fp4 comes with its own."""
    assert use_fp4 or weights_out_dtype == torch.float32, "the weights of an fp8 query are fp32"
    if index_q.dtype != torch.bfloat16:  # upstream rounds to bf16 whatever the type
        raise UnsupportedTypeError(f"index_q has type {index_q.dtype}; expected bf16")
    factor = index_weights_softmax_scale * index_weights_head_scale
    scales = index_q.new_empty((*index_q.shape[:2], 4), dtype=torch.uint8) if use_fp4 else None
    query, weights = hipkv.indexer_quantize(
        index_q,
        index_weights if factor else index_weights * 0,
        dtype=None if use_fp4 else device_encoding(),
        out_scales=scales,
        weight_factor=factor or 1,
        scaling=_POWER_OF_TWO,
        rotation=_rotation(positions, index_q_cos_sin_cache),
    )
    if scales is None:
        return query, weights
    return (query, as_type(scales, torch.int32).squeeze(-1)), weights.to(weights_out_dtype)


def fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
    q_in: Tensor,
    kv: Tensor,
    k_cache: Tensor,
    slot_mapping: Tensor,
    position_ids: Tensor,
    cos_sin_cache: Tensor,
    q_head_padded: int,
    eps: float,
    cache_block_size: int,
    apply_q_norm: bool = True,
    kv_mxfp8: bool = False,
    apply_q_rope: bool = True,
    is_q_interleaved: bool = False,
) -> Tensor:
    """Writes the window's rows, and returns the query with zero heads up to `q_head_padded`."""
    if is_q_interleaved or not apply_q_rope or not q_head_padded:
        raise UnsupportedError("the query is interleaved, unrotated or not returned; expected none")
    rows, heads, _ = q_in.shape
    if fixed(q_head_padded < heads):
        raise ArgumentError(f"q_head_padded is {q_head_padded}; expected {heads} or more")
    info = _V41 if kv_mxfp8 else _V4
    pages = k_cache[:, : cache_block_size * info.row_bytes].unflatten(1, (cache_block_size, -1))
    query = q_in.new_empty((rows, q_head_padded, _WIDTH))
    query[:, heads:] = 0
    hipkv.mla_set(
        Cache(pages, info.name, fp8_encoding(k_cache, "vllm")),
        _padded(slot_mapping, rows),
        kv[:, : _V4.nope_dim],
        kv[:, _V4.nope_dim :],
        rotation=_rotation(position_ids, cos_sin_cache),
        query_nope=q_in[..., : _V4.nope_dim],
        query=q_in[..., _V4.nope_dim :],
        query_out=query[:, :heads],
        query_norm=Norm("rms", None, eps) if apply_q_norm else None,
    )
    return query


def rocm_inverse_rope_rows_(
    o: Tensor, positions: Tensor, cos_sin_cache: Tensor, rope_head_dim: int
) -> None:
    """Undoes RoPE in place, as a merge of one part."""
    if fixed(o.shape[0] == 0):
        return
    assert fixed(cos_sin_cache.shape[-1] == rope_head_dim), "cos_sin_cache has the wrong width"
    assert o.dtype == torch.bfloat16, "o is not bf16"
    turned, lse = o[..., -rope_head_dim:], o.new_zeros(o.shape[:2], dtype=torch.float32)
    rotation = _rotation(positions, cos_sin_cache)
    hipkv.merge_attention([turned], [lse], out=turned, inverse_rotation=rotation)
