"""FlashMLA's sparse attention, with the arguments of the fork in vLLM 0.35.0."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .. import Cache, UnsupportedError
from ._shared.attention import attend, attend_in_batches, check_value_dim, dense_keys
from ._shared.rows import mla_cache, one_head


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
    """(out [batch, queries, heads, 512], lse [batch, heads, queries]). Sparse attention only."""
    assert isinstance(tile_scheduler_metadata, FlashMLASchedMeta), "expected a FlashMLASchedMeta"
    assert num_splits is None, "num_splits must be None"
    if indices is None:
        raise UnsupportedError("indices is missing; hipkv has no dense attention")
    assert not causal, "causal must be False with indices"
    assert is_fp8_kvcache or k_cache.dtype.itemsize > 1, "is_fp8_kvcache must be True for fp8"
    check_value_dim(head_dim_v, "head_dim_v")
    out, lse = attend_in_batches(
        q,
        _cache_of,
        (k_cache, indices, topk_length),
        (extra_k_cache, extra_indices_in_kvcache, extra_topk_length),
        q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale,
        attn_sink,
        out,
        enable_batch_invariant,
    )
    return out, lse.mT
