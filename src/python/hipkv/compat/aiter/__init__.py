"""The functions of AITER, at e404860, that vLLM 0.35.0 and SGLang 1.0.1 call."""

from .._shared.exports import adopt as _adopt
from .caches import fused_qk_rope_cat_and_cache_mla
from .indexer import (
    cp_gather_indexer_k_quant_cache,
    deepgemm_fp8_paged_mqa_logits,
    fp8_mqa_logits,
    indexer_k_quant_and_cache,
    top_k_per_row_decode,
    top_k_per_row_prefill,
)
from .mla import mla_decode_fwd
from .schedule import get_mla_metadata_info_v1, get_mla_metadata_v1

__all__ = [
    "cp_gather_indexer_k_quant_cache",
    "deepgemm_fp8_paged_mqa_logits",
    "fp8_mqa_logits",
    "fused_qk_rope_cat_and_cache_mla",
    "get_mla_metadata_info_v1",
    "get_mla_metadata_v1",
    "indexer_k_quant_and_cache",
    "mla_decode_fwd",
    "top_k_per_row_decode",
    "top_k_per_row_prefill",
]

_adopt(globals())
