"""vLLM's cache, index and sparse attention functions, at release 0.35.0.

That release no longer has `copy_blocks`, `advance_step`, `kv_cache_update_op` or
`block_tables_transform`. The first follows ROCm/vllm at f8c9a38, and the others vLLM's MLU, TPU
and Neuron tests.
"""

from .._shared.exports import adopt as _adopt
from .attention import (
    _use_rocm_sparse_triton,
    _validate_dsv4_sparse_dims,
    _validate_sparse_dims,
    merge_attn_states,
    rocm_sparse_attn_decode,
    rocm_sparse_attn_decode_bf16,
    rocm_sparse_attn_prefill,
    rocm_sparse_decode_bf16_num_splits,
    triton_sparse_mla_fwd,
)
from .blocks import copy_blocks, swap_blocks
from .caches import (
    concat_and_cache_mla,
    convert_fp8,
    cp_gather_and_upconvert_fp8_kv_cache,
    cp_gather_cache,
    gather_and_maybe_dequant_cache,
    reshape_and_cache,
    reshape_and_cache_flash,
)
from .candidates import apply_candidate_mask, select_candidate_blocks
from .deepseek_v4 import (
    fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert,
    fused_indexer_q_rope_quant,
    fused_save_compress_norm,
    indexer_k_norm_rope_store,
    rocm_inverse_rope_rows_,
    rope_quant_insert,
)
from .indexer import (
    cp_gather_indexer_k_quant_cache,
    cp_gather_indexer_k_quant_cache_triton,
    fwht128_quant_fp8,
    indexer_k_cache_is_shuffled,
    indexer_k_quant_and_cache,
    indexer_k_quant_and_cache_triton,
    rocm_fp8_mqa_logits,
    rocm_fp8_paged_mqa_logits,
    top_k_per_row_decode,
    top_k_per_row_prefill,
)
from .indices import (
    _sparse_kv_row_offset,
    build_prefill_topk_ragged_indices,
    build_ragged_indices_from_dense,
    compute_global_topk_ragged_indices_and_indptr,
    expand_pools_and_append_tail,
    fit_kpool_indices_to_aiter,
    generate_sparse_seqlen_triton,
    triton_convert_req_index_to_global_index,
)
from .kpool import (
    kpool_compress_and_write_cache,
    kpool_decode_update_and_maybe_write_cache_batched,
    kpool_seed_tail_cache,
)
from .other_backends import advance_step, block_tables_transform, kv_cache_update_op
from .windows import (
    _COMPUTE_DSPARK_NONCAUSAL_SWA_INDICES_KERNEL,
    _COMPUTE_SWA_INDICES_AND_LENS_KERNEL,
    build_c128a_topk_metadata,
    get_compressed_slot_mapping,
)

__all__ = [
    "_COMPUTE_DSPARK_NONCAUSAL_SWA_INDICES_KERNEL",
    "_COMPUTE_SWA_INDICES_AND_LENS_KERNEL",
    "_sparse_kv_row_offset",
    "_use_rocm_sparse_triton",
    "_validate_dsv4_sparse_dims",
    "_validate_sparse_dims",
    "advance_step",
    "apply_candidate_mask",
    "block_tables_transform",
    "build_c128a_topk_metadata",
    "build_prefill_topk_ragged_indices",
    "build_ragged_indices_from_dense",
    "compute_global_topk_ragged_indices_and_indptr",
    "concat_and_cache_mla",
    "convert_fp8",
    "copy_blocks",
    "cp_gather_and_upconvert_fp8_kv_cache",
    "cp_gather_cache",
    "cp_gather_indexer_k_quant_cache",
    "cp_gather_indexer_k_quant_cache_triton",
    "expand_pools_and_append_tail",
    "fit_kpool_indices_to_aiter",
    "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert",
    "fused_indexer_q_rope_quant",
    "fused_save_compress_norm",
    "fwht128_quant_fp8",
    "gather_and_maybe_dequant_cache",
    "generate_sparse_seqlen_triton",
    "get_compressed_slot_mapping",
    "indexer_k_cache_is_shuffled",
    "indexer_k_norm_rope_store",
    "indexer_k_quant_and_cache",
    "indexer_k_quant_and_cache_triton",
    "kpool_compress_and_write_cache",
    "kpool_decode_update_and_maybe_write_cache_batched",
    "kpool_seed_tail_cache",
    "kv_cache_update_op",
    "merge_attn_states",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "rocm_fp8_mqa_logits",
    "rocm_fp8_paged_mqa_logits",
    "rocm_inverse_rope_rows_",
    "rocm_sparse_attn_decode",
    "rocm_sparse_attn_decode_bf16",
    "rocm_sparse_attn_prefill",
    "rocm_sparse_decode_bf16_num_splits",
    "rope_quant_insert",
    "select_candidate_blocks",
    "swap_blocks",
    "top_k_per_row_decode",
    "top_k_per_row_prefill",
    "triton_convert_req_index_to_global_index",
    "triton_sparse_mla_fwd",
]

_adopt(globals())
