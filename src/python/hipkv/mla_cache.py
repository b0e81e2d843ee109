"""Writing MLA rows, nope followed by rope, to slots, and reading them back.

Rows of a plain cache's own type move bit for bit. Rows of another type are converted.
`nope` and `rope` are [rows, width], or [rows, 1, width].
"""

from __future__ import annotations

from typing import NamedTuple

from ._arrays import AnyDType, Array, dtype_name, empty, gathered_rows, gathered_type, shape_of
from ._call import check_descriptor, run, write_flags
from ._writes import writes
from .block_table import Sequences
from .caches import Cache, Scaling
from .launch import Launch
from .transforms import Norm, Rotation


@writes("cache.data", "rope_out", "query_out")
def mla_set(
    cache: Cache,
    slots: Array,
    nope: Array,
    rope: Array | None = None,
    *,
    reserved_slot: int | None = None,
    sanitize: bool = False,
    scaling: Scaling | None = None,
    rotation: Rotation | None = None,
    rope_out: Array | None = None,
    query: Array | None = None,
    query_out: Array | None = None,
    norm: Norm | None = None,
    query_nope: Array | None = None,
    query_scale: Array | None = None,
    query_norm: Norm | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> None:
    """cache[slots[i]] = nope[i] ++ rope[i].

    Negative slots and `reserved_slot` are skipped. `sanitize` makes NaN 0 and infinities finite.
    `scaling` is for the DeepSeek formats. A `norm` applies to `nope`.

    With a `rotation`, `rope_out` gets the rotated key, and `query_out` gets the rotated `query`,
    [rows, heads, rope_dim]. Each output may be its input. With `query_nope` too, `query_out` gets
    the whole query, [rows, heads, nope_dim + rope_dim]. That may be fp8, over `query_scale`.
    A `query_norm` then applies to each whole head, before RoPE.
    """
    flags = write_flags(reserved_slot, sanitize)
    run(
        "mla_set",
        launch,
        flags=flags,
        cache=cache,
        slots=slots,
        nope=nope,
        rope=rope,
        reserved_slot=reserved_slot,
        scaling=scaling,
        rotation=rotation,
        rope_out=rope_out,
        query=query,
        query_out=query_out,
        norm=norm,
        query_nope=query_nope,
        query_scale=query_scale,
        query_norm=query_norm,
        live_count=live_count,
    )


class MLARows(NamedTuple):
    nope: Array
    rope: Array | None


@writes("nope", "rope")
def mla_get(
    cache: Cache,
    slots: Array | None = None,
    *,
    sequences: Sequences | None = None,
    rows: int | None = None,
    dtype: AnyDType = None,
    nope: Array | None = None,
    rope: Array | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> MLARows:
    """nope[i] ++ rope[i] = cache[slots[i]]; zeros for padding.

    `sequences` can take the place of `slots`; `rows` or `nope` then tells how many rows to write.
    New outputs have `dtype`: by default that of the cache's array, or bf16 if the cache has
    scales or names an fp8 encoding.
    """
    check_descriptor(cache, "cache", Cache)
    nope_dim, rope_dim = cache.widths
    rows = gathered_rows(slots, rows, nope)
    if nope is None:
        is_scaled = cache.format != "plain" or cache.scale is not None
        nope = empty(
            cache.data, (rows, nope_dim), dtype_name(dtype) or gathered_type(is_scaled, cache.dtype)
        )
    if rope is None and rope_dim:
        rope = empty(nope, (shape_of(nope, "nope", 2, 3)[0], rope_dim), dtype)
    run(
        "mla_get",
        launch,
        cache=cache,
        slots=slots,
        nope=nope,
        rope=rope,
        sequences=sequences,
        live_count=live_count,
    )
    return MLARows(nope, rope)


@writes("destination.data")
def mla_convert(
    source: Cache,
    source_slots: Array,
    destination: Cache,
    destination_slots: Array,
    *,
    reserved_slot: int | None = None,
    sanitize: bool = False,
    scaling: Scaling | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> None:
    """Copies rows between caches of the same widths, and of any formats, types and geometry."""
    flags = write_flags(reserved_slot, sanitize)
    run(
        "mla_convert",
        launch,
        flags=flags,
        reserved_slot=reserved_slot,
        scaling=scaling,
        source=source,
        destination=destination,
        source_slots=source_slots,
        destination_slots=destination_slots,
        live_count=live_count,
    )


@writes("cache.data")
def slice_update(
    cache: Cache,
    source: Array,
    slices: Array,
    *,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> None:
    """cache[slot : slot + length] = source[row : row + length], bit for bit.

    slices: [3, slices], whose columns are (slot, row, length). `live_count` counts slices.
    """
    run("slice_update", launch, cache=cache, source=source, slices=slices, live_count=live_count)
