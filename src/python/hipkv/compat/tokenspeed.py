"""tokenspeed_kernel.ops.kvcache.triton, at release 0.1.4."""

import torch
from torch import Tensor

from .. import ArgumentError, Launch, mla_get, mla_set
from ._shared.rows import split_rows

_PDL = Launch(pdl=True)


def set_mla_kv_buffer_triton(
    kv_buffer: Tensor,
    loc: Tensor,
    cache_k_nope: Tensor,
    cache_k_rope: Tensor,
    enable_pdl: bool | None = False,
    sanitize: bool = False,
    *,
    write_mask: Tensor | None = None,
) -> None:
    """kv_buffer[loc[i]] = cache_k_nope[i] ++ cache_k_rope[i], where write_mask[i] is true."""
    slots = loc.flatten()
    if write_mask is not None:
        if write_mask.shape != slots.shape or write_mask.dtype != torch.bool:
            raise ArgumentError(
                f"write_mask is {write_mask.dtype} {list(write_mask.shape)}; "
                "expected a bool for each of loc"
            )
        slots = slots.where(write_mask, -1)
    cache, rope = split_rows(kv_buffer, cache_k_nope, cache_k_rope)
    sanitize = sanitize and kv_buffer.is_floating_point()
    launch = _PDL if enable_pdl else None
    mla_set(cache, slots, cache_k_nope, rope, sanitize=sanitize, launch=launch)


def get_mla_kv_buffer_triton(
    kv_buffer: Tensor,
    loc: Tensor,
    cache_k_nope: Tensor,
    cache_k_rope: Tensor,
    enable_pdl: bool | None = False,
) -> None:
    """cache_k_nope[i] ++ cache_k_rope[i] = kv_buffer[loc[i]]."""
    cache, rope = split_rows(kv_buffer, cache_k_nope, cache_k_rope)
    launch = _PDL if enable_pdl else None
    mla_get(cache, loc.flatten(), nope=cache_k_nope, rope=rope, launch=launch)
