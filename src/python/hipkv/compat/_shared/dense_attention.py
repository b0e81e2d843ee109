"""Dense attention with the upstreams' rules for caches and outputs."""

from typing import Any

from torch import Tensor

from hipkv import Attention, BlockTable, Cache, DType, dense_mla

from .attention import check_floats_for_each_head, output_types
from .encoding import fp8_encoding
from .rows import mla_cache, paged

_ROPE_DIMS = (0, 64)


def latent_cache(
    data: Tensor,
    value_dim: int,
    module: str,
    of_bytes: DType | None = None,
    scale: Tensor | None = None,
) -> Cache:
    """As `mla_cache`, but the caller says how much of a plain row is its latent."""
    data = paged(data, "the cache")
    for rope_dim in _ROPE_DIMS:
        if data.shape[-1] == value_dim + rope_dim:
            if data.dtype.itemsize > 1:
                return Cache(data, rope_dim=rope_dim)
            return Cache(data, "plain", fp8_encoding(data, module, of_bytes), rope_dim, scale)
    return mla_cache(data, module, of_bytes, scale)


def attend_densely(
    q: Tensor,
    cache: Cache,
    table: BlockTable,
    seq_lens: Tensor | None,
    scale: float,
    out: Tensor,
    q_scale: Tensor | None = None,
    **options: Any,
) -> Attention:
    """`dense_mla`, into an `out` of any type. Only an fp8 query has its scale."""
    options["q_scale"] = q_scale if q.dtype.itemsize == 1 else None
    types = output_types(q)
    if out.dtype in types:
        return dense_mla(q, cache, table, seq_lens, scale, out=out, **options)
    check_floats_for_each_head(out, q)
    narrow = out.new_empty(out.shape, dtype=types[0])
    result = dense_mla(q, cache, table, seq_lens, scale, out=narrow, **options)
    return Attention(out.copy_(narrow), result.lse)
