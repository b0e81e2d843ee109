"""Sparse attention with the upstreams' rules for lengths, sinks and outputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hipkv import ArgumentError, Attention, Cache, Keys, UnsupportedError, sparse_mla

from .tracing import at_most

VALUE_DIM = 512


def check_value_dim(width: int, name: str) -> None:
    if width != VALUE_DIM:
        raise UnsupportedError(f"{name} is {width}; expected {VALUE_DIM}")


def refuse_given(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise UnsupportedError(f"{name} is set; hipkv has no kernel for it")


def dense_keys(cache: Cache, indices: Tensor, lengths: Tensor | None) -> Keys:
    """A length past the width means the whole list, where hipkv would empty it."""
    slots = indices.flatten(1)
    if lengths is not None:
        lengths = at_most(lengths.flatten()[: slots.shape[0]], slots.shape[1])
    return Keys(cache, slots, lengths)


def ragged_keys(cache: Cache, indices: Tensor, indptr: Tensor, rows: int) -> Keys:
    return Keys(cache, indices.flatten(), indptr=indptr[: rows + 1])


def output_types(q: Tensor) -> tuple[torch.dtype, ...]:
    """Those that hipkv writes itself."""
    return (torch.bfloat16, torch.float16) if q.dtype.itemsize == 1 else (q.dtype,)


def check_floats_for_each_head(out: Tensor, q: Tensor) -> None:
    if out.shape[:-1] != q.shape[:-1] or not out.dtype.is_floating_point:
        raise ArgumentError(
            f"the output is {out.dtype} {list(out.shape)}; expected floats for each head of q"
        )


def attend(
    q: Tensor,
    keys: Keys,
    scale: float,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    **options: Any,
) -> Attention:
    """`sparse_mla`, into an `out` of any type that may hold only the values' first columns."""
    has_rope = q.shape[-1] > VALUE_DIM or options.get("q_rope") is not None
    if keys.cache.format == "deepseek_v32" and not has_rope:
        raise UnsupportedError("q has no RoPE part; hipkv needs one beside rows of 656 bytes")
    if sinks is not None:
        sinks = sinks[: q.shape[1]].float()
    if out is not None and out.shape[-1] > VALUE_DIM:
        raise UnsupportedError(f"the output has {out.shape[-1]} columns; expected {VALUE_DIM}")
    if q.dtype.itemsize > 1:  # vLLM passes its scales whatever the types are
        options.pop("q_scale", None)
    if out is None or (out.shape[-1] == VALUE_DIM and out.dtype in output_types(q)):
        return sparse_mla(q, keys, scale, sinks=sinks, out=out, **options)
    check_floats_for_each_head(out, q)
    result = sparse_mla(q, keys, scale, sinks=sinks, **options)
    out.copy_(result.out[..., : out.shape[-1]])
    return Attention(out, result.lse, result.max_logit)


def attend_in_batches(
    q: Tensor,
    cache_of: Callable[[Tensor], Cache],
    main: tuple[Tensor, Tensor, Tensor | None],
    extra: tuple[Tensor | None, Tensor | None, Tensor | None],
    scale: float,
    sinks: Tensor | None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """FlashMLA's decode. q, the output and the LSE all start with [batch, queries, heads].

    main, extra: a cache, its indices [batch, queries, k], and their lengths [batch].
    """
    batch, queries, heads, _ = q.shape

    def keys_of(cache: Tensor, indices: Tensor, lengths: Tensor | None) -> Keys:
        if lengths is not None and queries > 1:
            lengths = lengths.flatten()[:batch, None].expand(-1, queries)
        return dense_keys(cache_of(cache), indices.flatten(0, 1), lengths)

    extra_cache, extra_indices, extra_lengths = extra
    extra_keys = None
    if extra_cache is not None and extra_indices is not None:
        extra_keys = keys_of(extra_cache, extra_indices, extra_lengths)
    elif extra_cache is not None or extra_indices is not None:
        raise UnsupportedError("extra_k_cache and extra_indices_in_kvcache go together")
    shape = (batch, queries, heads, VALUE_DIM)
    if out is not None and out.shape != shape:
        raise ArgumentError(f"out has shape {list(out.shape)}; expected {list(shape)}")
    out_rows = out.flatten(0, 1) if out is not None and out.is_contiguous() else None
    rows, lse, _ = attend(
        q.flatten(0, 1),
        keys_of(*main),
        scale,
        out_rows,
        sinks,
        extra_keys=extra_keys,
        lse=True,
        positive_empty_lse=True,
        batch_invariant=batch_invariant,
    )
    assert lse is not None
    if out is None:
        out = rows.view(shape)
    elif out_rows is None:
        out.copy_(rows.view(shape))
    return out, lse.view(shape[:3])
