"""SGLang's sparse attention on ROCm."""

import math
from typing import Any

import torch
from torch import Tensor

from hipkv import UnsupportedError

from .._shared.attention import (
    VALUE_DIM,
    attend,
    attend_in_batches,
    check_value_dim,
    dense_keys,
    refuse_given,
)
from .._shared.rows import mla_cache, one_head

# Finite, so that the merge of context-parallel ranks that are all empty stays finite.
_EMPTY_BASE_2_LSE = -(2.0**30)


def triton_sparse_mla_fwd(
    q_nope: Tensor,
    q_rope: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    topk_length: Tensor | None = None,
    max_topk_length: int | None = None,
    return_lse: bool = False,
    bf16_dot: bool = False,
    kv_format: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """bf16 [1, rows, heads, 512], and with `return_lse` the natural LSE [rows, heads]."""
    check_value_dim(d_v, "d_v")
    if kv_format != "auto":
        raise UnsupportedError(f"kv_format is {kv_format!r}; expected 'auto'")
    if indices.ndim == 3:
        indices = one_head(indices, "indices")
    cache = mla_cache(one_head(kv, "kv"), "sglang", of_bytes="fp8_e4m3")
    out = q_nope.new_empty((*q_nope.shape[:2], VALUE_DIM), dtype=torch.bfloat16)
    keys = dense_keys(cache, indices, topk_length)
    rope = q_rope if q_rope.shape[-1] else None
    lse = attend(q_nope, keys, sm_scale, out, q_rope=rope, lse=return_lse).lse
    return out[None] if lse is None else (out[None], lse)


def triton_sparse_mla_decode_splitk(
    q_nope: Tensor,
    q_rope: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    kv_splits: int | None = None,
    workspace: Any = None,
    return_lse: bool = False,
    lengths: Tensor | None = None,
    expected_topk: int | None = None,
    natural_lse: bool = False,
    kv_format: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """As `triton_sparse_mla_fwd`, but without `natural_lse` the LSE is in base 2."""
    result = triton_sparse_mla_fwd(
        q_nope, q_rope, kv, indices, sm_scale, d_v, lengths, None, return_lse, kv_format=kv_format
    )
    if isinstance(result, Tensor) or natural_lse:
        return result
    out, lse = result
    return out, (lse / math.log(2)).masked_fill(lse == -math.inf, _EMPTY_BASE_2_LSE)


def tilelang_sparse_fwd(
    q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, d_v: int = 512
) -> Tensor:
    """As `triton_sparse_mla_fwd`, with q in one piece."""
    out = triton_sparse_mla_fwd(q[..., :d_v], q[..., d_v:], kv, indices, sm_scale, d_v)
    assert isinstance(out, Tensor)
    return out


def flash_mla_with_kvcache_entrypoint(backend: str, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """DeepSeek-V4's attention, with FlashMLA's keywords. The LSE is [batch, queries, heads].

    Every `backend` runs hipkv.
    """
    given = kwargs.get
    refuse_given(inv_rope=given("inv_rope"), q_rope_freqs=given("q_rope_freqs"), out=given("out"))
    check_value_dim(given("head_dim_v", VALUE_DIM), "head_dim_v")
    if given("indices") is None:
        raise UnsupportedError("indices is missing; expected DeepSeek-V4's sparse attention")
    return attend_in_batches(
        kwargs["q"],
        lambda data: mla_cache(data, "sglang"),
        (kwargs["k_cache"], kwargs["indices"], given("topk_length")),
        (given("extra_k_cache"), given("extra_indices_in_kvcache"), given("extra_topk_length")),
        kwargs["softmax_scale"],
        given("attn_sink"),
    )
