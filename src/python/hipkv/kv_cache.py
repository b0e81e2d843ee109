"""Writing and reading ordinary caches, which hold a key and a value for each token and head."""

from __future__ import annotations

from typing import NamedTuple

from ._arrays import (
    AnyDType,
    Array,
    dtype_name,
    empty,
    gathered_rows,
    gathered_type,
    output,
    shape_of,
)
from ._call import check_descriptor, run, write_flags
from ._writes import writes
from .block_table import Sequences
from .caches import Scaling
from .kv_layouts import KVCache
from .launch import Launch


@writes("cache.keys", "cache.values", "cache.key_scales", "cache.value_scales")
def kv_set(
    cache: KVCache,
    slots: Array,
    keys: Array,
    values: Array,
    *,
    reserved_slot: int | None = None,
    sanitize: bool = False,
    scaling: Scaling | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> None:
    """cache[slots[i]] = keys[i], values[i], each [heads, dim]. Options are as in `mla_set`."""
    flags = write_flags(reserved_slot, sanitize)
    run(
        "kv_set",
        launch,
        flags=flags,
        cache=cache,
        slots=slots,
        keys=keys,
        values=values,
        reserved_slot=reserved_slot,
        scaling=scaling,
        live_count=live_count,
    )


class KVRows(NamedTuple):
    keys: Array
    values: Array


@writes("keys", "values")
def kv_get(
    cache: KVCache,
    slots: Array | None = None,
    *,
    sequences: Sequences | None = None,
    rows: int | None = None,
    dtype: AnyDType = None,
    keys: Array | None = None,
    values: Array | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> KVRows:
    """keys[i], values[i] = cache[slots[i]]; zeros for padding. Options are as in `mla_get`."""
    check_descriptor(cache, "cache", KVCache)
    heads, key_dim, value_dim = cache.head_shape
    rows = gathered_rows(slots, rows, keys)
    if keys is None:
        is_scaled = cache.key_scales is not None
        shape = (rows, heads, key_dim)
        keys = empty(cache.keys, shape, dtype_name(dtype) or gathered_type(is_scaled, cache.dtype))
    values = output(values, keys, (shape_of(keys, "keys", 3)[0], heads, value_dim), dtype)
    run(
        "kv_get",
        launch,
        cache=cache,
        slots=slots,
        keys=keys,
        values=values,
        sequences=sequences,
        live_count=live_count,
    )
    return KVRows(keys, values)
