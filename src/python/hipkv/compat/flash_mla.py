"""FlashMLA's decode and sparse prefill, with the arguments of the fork in vLLM 0.35.0."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import ArgumentError, BlockTable, Cache, DTypeError
from ._shared.attention import attend, attend_in_batches, check_value_dim, dense_keys, output_types
from ._shared.dense_attention import attend_densely, latent_cache
from ._shared.rows import V41_ROW_BYTES, mla_cache, one_head, v41_cache
from ._shared.tracing import fixed

_SCHEDULE_FIELDS = 8


@dataclass(eq=False)
class FlashMLASchedMeta:
    """Upstream's fields, which engines read and set. hipkv does neither.

    It schedules each call on the device, so one object serves any batch.
    """

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """As upstream, this ignores its arguments."""
    return FlashMLASchedMeta(), None


def _cache_of(data: Tensor) -> Cache:
    return mla_cache(one_head(data, "the cache"), "flash_mla", of_bytes="fp8_e4m3")


def _v41_cache_of(data: Tensor) -> Cache:
    return v41_cache(one_head(data, "the cache"))


def _decode_densely(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    softmax_scale: float | None,
    out: Tensor | None = None,
    descale_k: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    batch, queries, heads, width = q.shape
    shape = (batch, queries, heads, head_dim_v)
    if cache_seqlens.shape != (batch,):
        raise ArgumentError(
            f"cache_seqlens has shape {list(cache_seqlens.shape)}; expected [{batch}]"
        )
    if out is None:
        out = q.new_empty(shape, dtype=output_types(q)[0])
    elif out.shape != shape:
        raise ArgumentError(f"out has shape {list(out.shape)}; expected {list(shape)}")
    dense = out if out.is_contiguous() else out.new_empty(shape)
    _, lse, _ = attend_densely(
        q.flatten(0, 1),
        latent_cache(one_head(k_cache, "k_cache"), head_dim_v, "flash_mla", "fp8_e4m3", descale_k),
        BlockTable(block_table),
        cache_seqlens,
        fixed(width) ** -0.5 if softmax_scale is None else softmax_scale,
        dense.flatten(0, 1),
        lse=True,
        positive_empty_lse=True,
        **options,
    )
    assert lse is not None
    return out if dense is out else out.copy_(dense), lse.view(shape[:3]).mT


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """(output, max_logits, lse). A row with no keys has LSE +inf."""
    check_value_dim(d_v, "d_v")
    if out is not None:
        check_value_dim(out.shape[-1], "the width of out")
    keys = dense_keys(_cache_of(kv), one_head(indices, "indices"), topk_length)
    output, lse, max_logits = attend(
        q, keys, sm_scale, out, attn_sink, lse=True, max_logit=True, positive_empty_lse=True
    )
    assert lse is not None and max_logits is not None
    return output, max_logits, lse


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """(out [batch, queries, heads, head_dim_v], lse [batch, heads, queries]).

    Without `indices`, attention is dense.
    """
    assert isinstance(tile_scheduler_metadata, FlashMLASchedMeta), "expected a FlashMLASchedMeta"
    assert num_splits is None, "num_splits must be None"
    assert is_fp8_kvcache or k_cache.dtype.itemsize > 1, "is_fp8_kvcache must be True for fp8"
    if indices is None:
        sparse = attn_sink, extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length
        assert all(each is None for each in sparse), "sinks, extra keys and top-k need indices"
        assert block_table is not None and cache_seqlens is not None, (
            "block_table and cache_seqlens are needed without indices"
        )
        return _decode_densely(
            q,
            k_cache,
            block_table,
            cache_seqlens,
            head_dim_v,
            softmax_scale,
            out,
            causal=causal,
            batch_invariant=enable_batch_invariant,
        )
    assert not causal, "causal must be False with indices"
    check_value_dim(head_dim_v, "head_dim_v")
    # As upstream, this takes 528 bytes for V4.1's rows, and 288 only in an extra cache beside them.
    is_v41 = k_cache.dtype.itemsize == 1 and fixed(k_cache.shape[-1] == V41_ROW_BYTES[0])
    out, lse = attend_in_batches(
        q,
        _v41_cache_of if is_v41 else _cache_of,
        (k_cache, indices, topk_length),
        (extra_k_cache, extra_indices_in_kvcache, extra_topk_length),
        q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale,
        attn_sink,
        out,
        enable_batch_invariant,
    )
    return out, lse.mT


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    """Zeros in the shapes of a schedule of one part, which vLLM copies and hipkv never reads."""
    sizes = (1, _SCHEDULE_FIELDS), (cache_seqlens.shape[0] + 1,)
    schedule, num_splits = (cache_seqlens.new_zeros(size, dtype=torch.int32) for size in sizes)
    return schedule, num_splits


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Tensor,
    num_splits: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """vLLM's dense decode of an fp8 query and plain fp8 rows, each with one scale, into bf16."""
    if q.dtype.itemsize > 1 or k_cache.dtype.itemsize > 1:
        raise DTypeError(f"q has type {q.dtype}, and k_cache {k_cache.dtype}; expected fp8")
    if k_cache.shape[-1] != q.shape[-1]:
        raise ArgumentError(f"k_cache has rows of {k_cache.shape[-1]}; expected {q.shape[-1]}")
    if descale_q is None or descale_k is None:
        raise ArgumentError("descale_q or descale_k is missing; expected both")
    return _decode_densely(
        q,
        k_cache,
        block_table,
        cache_seqlens,
        head_dim_v,
        softmax_scale,
        descale_k=descale_k,
        q_scale=descale_q,
        causal=causal,
    )
