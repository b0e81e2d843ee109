"""The indexer of DeepSeek-V3.2 and GLM-5, which has a key for each token."""

import functools
from typing import Any

import torch
from sglang.srt.models.deepseek_common.utils import _is_block_scale_fp8
from torch import Tensor

from hipkv import Cache, Norm, Rotation

from .writer import PADDING_SLOT


@functools.cache
def _join(cosines: Tensor, sines: Tensor) -> Tensor:
    return torch.cat([cosines.flatten(1), sines.flatten(1)], 1)


def cos_sin_of(rope: Any) -> Any:
    """SGLang may replace the table with a longer one. AITER's modules keep it in two parts."""
    if hasattr(rope, "cos_sin_cache"):
        return rope.cos_sin_cache
    return _join(rope.cos_cache, rope.sin_cache)


def project(indexer: Any, x: Tensor, quantized: Any) -> Any:
    """The keys, and the heads' weights. fp8 weights take `quantized`, to save a launch."""
    if indexer.use_dsa_indexer_fusion:
        return indexer._fused_k_weights(x)
    for_keys = quantized if quantized is not None and _is_block_scale_fp8(indexer.wk) else x
    return indexer.wk(for_keys)[0], indexer.weights_proj(x)[0]


def write_options(
    indexer: Any, batch: Any, cache: Cache, positions: Tensor, keys: Tensor
) -> dict[str, Any]:
    """The Hadamard matrix is applied where SGLang's own writer would, so the bytes are its too."""
    norm, cos_sin = indexer.k_norm, cos_sin_of(indexer.rotary_emb)
    is_left_out = indexer.use_aiter_fused_fp8_writer or (
        indexer.use_dsa_indexer_fusion and not indexer.fused_indexer_hadamard
    )
    return {
        "cache": cache,
        "slots": batch.out_cache_loc[: len(keys)],
        "keys": keys,
        "norm": Norm("layer", norm.weight, norm.variance_epsilon, norm.bias),
        "rotation": Rotation("halves" if indexer.is_neox_style else "adjacent", positions, cos_sin),
        "hadamard": indexer.apply_hadamard and not is_left_out,
        "reserved_slot": PADDING_SLOT,
    }
