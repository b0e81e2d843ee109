"""The MLA cache's writer, and attention."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_exec
from torch import Tensor

import hipkv
from hipkv import Cache, Keys

from .._common import ROW_SCALING, scratch

# SGLang's padding rows all name this slot.
PADDING_SLOT = 0

_ROW_BYTES_WITH_SCALES = hipkv.format_info("deepseek_v32").row_bytes


def _cache_of(rows: Tensor) -> Cache:
    return Cache(rows, "deepseek_v32" if rows.shape[-1] == _ROW_BYTES_WITH_SCALES else "plain")


def build_backend(
    build: Callable[..., None], backend: Any, *arguments: Any, **options: Any
) -> None:
    build(backend, *arguments, **options)
    backend.supports_mha_one_shot = False  # so that short prompts also come here
    backend.use_fused_topk = True  # the indexer returns slots


def write_rows(pool: Any, rows: Tensor, slots: Tensor, nope: Tensor, rope: Tensor | None) -> None:
    nope = nope.flatten(1)
    nope, rope = (nope, rope.flatten(1)) if rope is not None else nope.split(pool.kv_lora_rank, 1)
    hipkv.mla_set(
        _cache_of(rows.view(pool.dtype)),
        slots,
        nope,
        rope,
        scaling=ROW_SCALING if pool.kv_scale_ue8m0 else None,
        reserved_slot=PADDING_SLOT,
        launch=scratch.launch,
    )


def _attend(q: Tensor, q_rope: Tensor, rows: Tensor, slots: Tensor, scale: float) -> Tensor:
    out: Tensor = hipkv.sparse_mla(
        q,
        Keys(_cache_of(rows), slots),
        scale,
        q_rope=q_rope,
        batch_invariant=get_exec().deterministic.enable_deterministic_inference,
        launch=scratch.launch,
    ).out
    return out


def decode(
    backend: Any,
    q_nope: Tensor,
    q_rope: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    page_table_1: Tensor,
    sm_scale: float,
) -> Tensor:
    return _attend(q_nope, q_rope, kv_cache, page_table_1, sm_scale)


def prefill(
    q_nope: Tensor,
    q_rope: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int,
    topk_length: None,
    max_topk_length: int,
) -> Tensor:
    """No row has more keys than `max_topk_length`, and `select` lists them first."""
    return _attend(q_nope, q_rope, kv, indices[:, 0, :max_topk_length], sm_scale)[None]
