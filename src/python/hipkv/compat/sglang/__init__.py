"""The cache, indexer and sparse attention functions that SGLang 1.0.1 calls on ROCm."""

from .._shared.exports import adopt as _adopt
from .attention import (
    flash_mla_with_kvcache_entrypoint,
    tilelang_sparse_fwd,
    triton_sparse_mla_decode_splitk,
    triton_sparse_mla_fwd,
)
from .buffers import (
    _get_k_and_s_triton,
    triton_fused_store_cache,
    triton_fused_store_flashmla,
    triton_fused_store_indexer,
)
from .caches import (
    dequantize_k_cache_paged_dsa,
    get_mla_kv_buffer_triton,
    quantize_k_cache_separate,
    set_mla_kv_buffer_cast_triton,
    set_mla_kv_buffer_triton,
    set_mla_kv_buffer_triton_fp8_quant,
)
from .indexer import (
    act_quant,
    aiter_paged_mqa_logits,
    fast_topk_transform_fused,
    fast_topk_transform_ragged_fused,
    fast_topk_v2,
    plan_topk_v2,
    topk_transform_packed_v2,
    topk_transform_paged_v2,
    topk_transform_ragged_v2,
    transform_index_page_table_decode,
)

__all__ = [
    "_get_k_and_s_triton",
    "act_quant",
    "aiter_paged_mqa_logits",
    "dequantize_k_cache_paged_dsa",
    "fast_topk_transform_fused",
    "fast_topk_transform_ragged_fused",
    "fast_topk_v2",
    "flash_mla_with_kvcache_entrypoint",
    "get_mla_kv_buffer_triton",
    "plan_topk_v2",
    "quantize_k_cache_separate",
    "set_mla_kv_buffer_cast_triton",
    "set_mla_kv_buffer_triton",
    "set_mla_kv_buffer_triton_fp8_quant",
    "tilelang_sparse_fwd",
    "topk_transform_packed_v2",
    "topk_transform_paged_v2",
    "topk_transform_ragged_v2",
    "transform_index_page_table_decode",
    "triton_fused_store_cache",
    "triton_fused_store_flashmla",
    "triton_fused_store_indexer",
    "triton_sparse_mla_decode_splitk",
    "triton_sparse_mla_fwd",
]

_adopt(globals())
