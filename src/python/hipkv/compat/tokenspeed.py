"""tokenspeed.runtime.cache.utils, at f4d8ec6."""

from torch import Tensor

from .. import Cache, Launch, mla_get, mla_set

_PDL = Launch(pdl=True)


def set_mla_kv_buffer_triton(
    kv_buffer: Tensor,
    loc: Tensor,
    cache_k_nope: Tensor,
    cache_k_rope: Tensor,
    enable_pdl: bool = False,
    sanitize: bool = False,
) -> None:
    """kv_buffer[loc[i]] = cache_k_nope[i] ++ cache_k_rope[i]."""
    cache = Cache(kv_buffer, rope_dim=cache_k_rope.shape[-1])
    launch = _PDL if enable_pdl else None
    mla_set(cache, loc, cache_k_nope, cache_k_rope, sanitize=sanitize, launch=launch)


def get_mla_kv_buffer_triton(
    kv_buffer: Tensor,
    loc: Tensor,
    cache_k_nope: Tensor,
    cache_k_rope: Tensor,
    enable_pdl: bool = False,
) -> None:
    """cache_k_nope[i] ++ cache_k_rope[i] = kv_buffer[loc[i]]."""
    cache = Cache(kv_buffer, rope_dim=cache_k_rope.shape[-1])
    launch = _PDL if enable_pdl else None
    mla_get(cache, loc, nope=cache_k_nope, rope=cache_k_rope, launch=launch)
