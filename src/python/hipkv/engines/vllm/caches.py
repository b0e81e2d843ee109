"""vLLM's MLA cache and its share of the tokens, as hipkv describes them."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig

import hipkv
from hipkv import Cache


@functools.cache
def device_fp8() -> hipkv.DType:
    return hipkv.device_info().fp8_dtype


def _describe(attention: Any) -> Cache:
    data, kind, rope_dim = attention.kv_cache, attention.kv_cache_dtype, attention.qk_rope_head_dim
    if kind == "fp8_ds_mla":
        return Cache(data, "deepseek_v32" if rope_dim else "deepseek_v32_zero_rope", device_fp8())
    if kind.startswith("fp8"):
        dtype = "fp8_e5m2" if kind == "fp8_e5m2" else device_fp8()
        return Cache(data, "plain", dtype, rope_dim, attention._k_scale)
    return Cache(data, rope_dim=rope_dim)


def mla_cache(attention: Any, describe: Callable[[Any], Cache] = _describe) -> Cache:
    """vLLM binds a small cache to measure its graphs, and then the real one."""
    cache: Cache | None = getattr(attention, "hipkv_cache", None)
    if cache is None or cache.data is not attention.kv_cache:
        cache = attention.hipkv_cache = describe(attention)
    return cache


def sharing_of(implementation: Any, config: VllmConfig) -> dict[str, int]:
    """The options of a BlockTable under context parallelism."""
    if implementation.dcp_world_size == 1:
        return {}
    return {
        "world_size": implementation.dcp_world_size,
        "rank": implementation.dcp_rank,
        "interleave": config.parallel_config.cp_kv_cache_interleave_size,
    }
