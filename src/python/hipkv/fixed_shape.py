"""For engines that keep a fixed-shape attention backend beside hipkv, as vLLM does on ROCm."""

from __future__ import annotations

from . import _native
from ._arrays import AnyDType, Array, dtype_name, shape_of, sized_output
from ._call import run
from ._writes import writes
from .launch import Launch


def routes_to_sparse_mla(
    cache_dtype: AnyDType, head_dim: int, kv_lora_rank: int, num_prefills: int, num_decodes: int
) -> bool:
    """vLLM's rule: whether a batch goes to `sparse_mla`, and not to the fixed-shape backend."""
    dtype = _native.constants[(dtype_name(cache_dtype) or "dtype_none").upper()]
    return bool(
        _native.routes_to_sparse_mla(dtype, head_dim, kv_lora_rank, num_prefills, num_decodes)
    )


def check_mla_dims(head_dim: int, nope_dim: int, rope_dim: int) -> None:
    """Raises unless nope_dim > 0, rope_dim >= 0 and head_dim is their sum."""
    _native.check_mla_dims(head_dim, nope_dim, rope_dim)


def check_deepseek_v4_dims(head_dim: int, nope_dim: int, rope_dim: int) -> None:
    """As `check_mla_dims`, and the parts must be 448 and 64."""
    _native.check_deepseek_v4_dims(head_dim, nope_dim, rope_dim)


def padded_heads(heads: int) -> int:
    """`heads` rounded up to a multiple of 16."""
    return _native.padded_heads(heads)


def _with_heads(source: Array, heads: int) -> tuple[int, ...]:
    shape = shape_of(source, "source", 1, 2, 3)
    return (heads,) if len(shape) == 1 else (shape[0], heads, *shape[2:])


@writes("out")
def pad_heads(
    source: Array,
    heads: int,
    *,
    out: Array | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Array:
    """Repeats the H heads of [rows, H, dim], [rows, H] or [H] until there are `heads`.

    Head j is head j // (heads / H) if H divides `heads`, else head j % H.
    """
    out = sized_output(out, source, _with_heads(source, heads))
    run("pad_heads", launch, source=source, out=out, live_count=live_count)
    return out


@writes("out")
def unpad_heads(
    source: Array,
    heads: int,
    *,
    out: Array | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Array:
    """The inverse of `pad_heads`: the first copy of each of the original `heads`."""
    out = sized_output(out, source, _with_heads(source, heads))
    run("unpad_heads", launch, source=source, out=out, live_count=live_count)
    return out
