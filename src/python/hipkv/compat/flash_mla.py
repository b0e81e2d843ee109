"""FlashMLA's sparse attention, at 9241ae3, for any head count up to 128."""

from typing import Any

from torch import Tensor

from .. import Cache, Format, Keys, UnsupportedError, sparse_mla


class FlashMLASchedMeta:
    """Empty: hipkv schedules each call on the device, so one object serves any batch."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """As upstream, this ignores its arguments."""
    return FlashMLASchedMeta(), None


def _one_head(tensor: Tensor, name: str) -> Tensor:
    if tensor.ndim < 3 or tensor.shape[-2] != 1:
        raise UnsupportedError(f"{name} has shape {list(tensor.shape)}; expected one KV head")
    return tensor.squeeze(-2)


def _attend(q: Tensor, keys: Keys, scale: float, d_v: int, **options: Any) -> Any:
    if d_v != 512:
        raise UnsupportedError(f"d_v is {d_v}; expected 512")
    return sparse_mla(q, keys, scale, lse=True, positive_empty_lse=True, **options)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """(output, max_logits, lse). A row with no keys has LSE +inf."""
    keys = Keys(Cache(_one_head(kv, "kv")), _one_head(indices, "indices"), topk_length)
    out, lse, max_logits = _attend(q, keys, sm_scale, d_v, sinks=attn_sink, max_logit=True)
    return out, max_logits, lse


def _decode_keys(k_cache: Tensor, indices: Tensor, lengths: Tensor | None, head_dim: int) -> Keys:
    format: Format = "deepseek_v32" if head_dim == 576 else "deepseek_v4"
    if lengths is not None and indices.shape[1] > 1:
        lengths = lengths[:, None].expand(indices.shape[:2]).flatten().contiguous()
    cache = Cache(_one_head(k_cache, "k_cache"), format, "fp8_e4m3")
    return Keys(cache, indices.flatten(0, 1), lengths)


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
) -> tuple[Tensor, Tensor]:
    """(out [batch, queries, heads, 512], lse [batch, heads, queries]). Sparse attention only."""
    assert isinstance(tile_scheduler_metadata, FlashMLASchedMeta), "expected a FlashMLASchedMeta"
    assert num_splits is None, "num_splits must be None"
    if indices is None:
        raise UnsupportedError("indices is missing; hipkv has no dense attention")
    assert not causal, "causal must be False with indices"
    assert is_fp8_kvcache, "is_fp8_kvcache must be True with indices"
    batch, queries, heads, head_dim = q.shape
    extra_keys = None
    if extra_k_cache is not None or extra_indices_in_kvcache is not None:
        if extra_k_cache is None or extra_indices_in_kvcache is None:
            raise UnsupportedError("extra_k_cache and extra_indices_in_kvcache go together")
        extra_keys = _decode_keys(
            extra_k_cache, extra_indices_in_kvcache, extra_topk_length, head_dim
        )
    out, lse, _ = _attend(
        q.flatten(0, 1),
        _decode_keys(k_cache, indices, topk_length, head_dim),
        head_dim**-0.5 if softmax_scale is None else softmax_scale,
        head_dim_v,
        sinks=attn_sink,
        extra_keys=extra_keys,
    )
    return out.view(batch, queries, heads, head_dim_v), lse.view(batch, queries, heads).mT
