"""The indexer: fp8 keys and queries of D = 128, 64 or 32 elements, their scores, and top-k.

In MXFP4, D is 128. Codes are then uint8 [..., 64], and their scales uint8 [..., 4].
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from ._arrays import (
    AnyDType,
    Array,
    dtype_name,
    empty,
    gathered_rows,
    optional_output,
    our_name,
    output,
    shape_of,
    sized_output,
)
from ._call import Descriptor, check_descriptor, flag, run, write_flags
from ._writes import writes
from .block_table import BlockTable, Sequences
from .caches import Cache, Scaling
from .errors import ArgumentError, DTypeError, UnsupportedError
from .launch import Launch
from .transforms import Norm, Rotation


@writes("cache.data", "scale_cache.data")
def indexer_set(
    cache: Cache,
    slots: Array,
    keys: Array,
    *,
    scale_cache: Cache | None = None,
    norm: Norm | None = None,
    rotation: Rotation | None = None,
    hadamard: bool = False,
    scaling: Scaling | None = None,
    reserved_slot: int | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> None:
    """cache[slots[i]] = keys[i], quantised with a scale of its own.

    First comes the `norm`. Then `rotation` turns a key's first elements, and `hadamard` mixes all.
    scale_cache: the "indexer_mxfp4_scales" of a cache of "indexer_mxfp4_codes".
    """
    flags = write_flags(reserved_slot) | flag("INDEXER_HADAMARD", hadamard)
    run(
        "indexer_set",
        launch,
        flags=flags,
        cache=cache,
        scale_cache=scale_cache,
        slots=slots,
        keys=keys,
        norm=norm,
        rotation=rotation,
        scaling=scaling,
        reserved_slot=reserved_slot,
        live_count=live_count,
    )


class QuantizedKeys(NamedTuple):
    keys: Array
    scales: Array


@writes("keys", "scales")
def indexer_get(
    cache: Cache,
    slots: Array | None = None,
    *,
    scale_cache: Cache | None = None,
    sequences: Sequences | None = None,
    rows: int | None = None,
    keys: Array | None = None,
    scales: Array | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> QuantizedKeys:
    """The codes and scales at `slots`, bit for bit. Options are as in `mla_get`."""
    check_descriptor(cache, "cache", Cache)
    rows = gathered_rows(slots, rows, keys)
    is_mxfp4 = cache.format.startswith("indexer_mxfp4")
    if keys is None:
        keys = empty(cache.data, (rows, cache.widths[0] // (2 if is_mxfp4 else 1)), cache.dtype)
    rows = shape_of(keys, "keys", 2)[0]
    if scales is None:
        scales = empty(keys, (rows, 4), "uint8") if is_mxfp4 else empty(keys, (rows,), "fp32")
    run(
        "indexer_get",
        launch,
        cache=cache,
        slots=slots,
        keys=keys,
        scales=scales,
        scale_cache=scale_cache,
        sequences=sequences,
        live_count=live_count,
    )
    return QuantizedKeys(keys, scales)


def _check_output_type(array: Array, name: str, dtype: AnyDType) -> None:
    given = getattr(array, "dtype", None)
    if dtype is not None and given is not None and our_name(given) != dtype_name(dtype):
        raise DTypeError(f"{name} has type {given}; expected dtype, {dtype_name(dtype)}")


class QuantizedQuery(NamedTuple):
    query: Array
    weights: Array


@writes("out", "out_weights", "out_scales", "cache.data", "scale_cache.data")
def indexer_quantize(
    query: Array,
    weights: Array | None = None,
    *,
    dtype: AnyDType = None,
    rotation: Rotation | None = None,
    hadamard: bool = False,
    scaling: Scaling | None = None,
    weight_factor: float = 1,
    out: Array | None = None,
    out_weights: Array | None = None,
    out_scales: Array | None = None,
    cache: Cache | None = None,
    scale_cache: Cache | None = None,
    slots: Array | None = None,
    keys: Array | None = None,
    norm: Norm | None = None,
    reserved_slot: int | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> QuantizedQuery:
    """Quantises each head of [rows, heads, D], and folds its scale into its weight.

    out_weights = scale * weights * weight_factor.
    dtype: the keys' fp8 encoding; required unless `out` is given, whose type it must be.
    rotation, hadamard: as in `indexer_set`. Keys from `kpool_set` need `hadamard`.
    out_scales: uint8 [rows, heads, 4]. It asks for MXFP4, whose scales it gets in place of the
        weights. `dtype` is then not needed.
    cache, scale_cache, slots, keys, norm, reserved_slot: the same launch does `indexer_set` for
        these rows' keys, with the query's `rotation`, `hadamard` and `scaling`.
    """
    if dtype is None and out_scales is not None:
        dtype = "uint8"
    if dtype is None and out is None:
        raise ArgumentError("dtype is missing; expected the keys' fp8 encoding, or out")
    if weight_factor == 0:  # which the C library takes for its default, 1
        raise UnsupportedError("weight_factor is 0; expected any other finite number")
    shape = shape_of(query, "query", 3)
    _check_output_type(out, "out", dtype)
    out = output(out, query, shape if out_scales is None else (*shape[:2], shape[2] // 2), dtype)
    out_weights = output(out_weights, query, shape[:2], "fp32")
    flags = write_flags(reserved_slot) | flag("INDEXER_HADAMARD", hadamard)
    run(
        "indexer_quantize",
        launch,
        flags=flags,
        query=query,
        weights=weights,
        out=out,
        out_weights=out_weights,
        out_scales=out_scales,
        scale_cache=scale_cache,
        rotation=rotation,
        scaling=scaling,
        weight_factor=weight_factor,
        cache=cache,
        slots=slots,
        keys=keys,
        norm=norm,
        reserved_slot=reserved_slot,
        live_count=live_count,
    )
    return QuantizedQuery(out, out_weights)


@dataclass(frozen=True)
class IndexerKeys(Descriptor):
    """The keys that each query row sees.

    Paged: `cache` and `table`; a row that ends after n tokens sees n // pool_size keys.
    Ragged: `data` [keys, D] and `scales` [keys]; a row sees data[start : end].
    ends: lengths in tokens, this step's included; or `positions`, each one less.
    requests: without it, entry i is request i.
    rows_per_request: so many rows share an entry, and end causally, the last at its end.
    scale_cache: as in `indexer_set`.
    """

    cache: Cache | None = None
    table: BlockTable | None = None
    _: KW_ONLY
    data: Array | None = None
    scales: Array | None = None
    starts: Array | None = None
    ends: Array | None = None
    positions: Array | None = None
    requests: Array | None = None
    rows_per_request: int = 1
    pool_size: int = 1
    scale_cache: Cache | None = None


@writes("scores")
def indexer_scores(
    query: Array,
    weights: Array,
    keys: IndexerKeys,
    width: int,
    *,
    query_scales: Array | None = None,
    blocks: Array | None = None,
    block_size: int = 0,
    fp16_products: bool = False,
    fill_rest: bool = True,
    dtype: AnyDType = None,
    scores: Array | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Array:
    """scores[row, n] = scale[n] * sum over h of weights[row, h] * max(0, query[row, h] . key[n]).

    The result is [rows, width]. Outside a row's range it is -inf, or untouched without
    `fill_rest`. `fp16_products` avoids fp8 matrix instructions, whose sums are shorter on Hopper.
    dtype: of the result: fp32 by default, bf16 or fp16.
    query_scales: of an MXFP4 query, which MXFP4 keys need.
    blocks, block_size: [rows, count], as `top_blocks` gives them. The columns are then the keys of
        these blocks alone, and `width` is count * block_size.
    """
    _check_output_type(scores, "scores", dtype)
    shape = shape_of(query, "query", 3)[0], width
    scores = sized_output(scores, query, shape, "fp32" if dtype is None else dtype_name(dtype))
    flags = flag("INDEXER_FP16_PRODUCTS", fp16_products) | flag("INDEXER_FILL_REST", fill_rest)
    run(
        "indexer_scores",
        launch,
        flags=flags,
        query=query,
        weights=weights,
        query_scales=query_scales,
        keys=keys,
        blocks=blocks,
        block_size=block_size,
        scores=scores,
        live_count=live_count,
    )
    return scores


class TopK(NamedTuple):
    indices: Array
    top_scores: Array | None


@writes("indices", "top_scores")
def topk(
    scores: Array,
    k: int,
    *,
    starts: Array | None = None,
    ends: Array | None = None,
    ids: Array | None = None,
    rows_per_request: int = 1,
    first_keys: int = 0,
    latest_keys: int = 0,
    by_score: bool = False,
    any_order: bool = False,
    indices: Array | None = None,
    top_scores: Array | bool = False,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> TopK:
    """The k greatest of scores[row, start:end], exactly, counted from the start; then -1.

    Ties go to the lowest index, and NaN is never chosen. The order is by index, or `by_score`;
    with `any_order` it is whichever is fastest.
    With `ids`, a score's index is its id, which merges the candidates of several ranks.
    first_keys, latest_keys: so many at the start and at the end of a row count as +inf.
    """
    rows, _ = shape_of(scores, "scores", 2)
    indices = sized_output(indices, scores, (rows, k), "int32")
    top_scores = optional_output(top_scores, scores, (rows, k), "fp32")
    flags = flag("TOPK_BY_SCORE", by_score) | flag("TOPK_ANY_ORDER", any_order)
    run(
        "topk",
        launch,
        flags=flags,
        scores=scores,
        starts=starts,
        ends=ends,
        ids=ids,
        indices=indices,
        top_scores=top_scores,
        rows_per_request=rows_per_request,
        first_keys=first_keys,
        latest_keys=latest_keys,
        live_count=live_count,
    )
    return TopK(indices, top_scores)


class Selection(NamedTuple):
    slots: Array | None
    tokens: Array | None
    lengths: Array | None
    top_keys: Array | None
    top_scores: Array | None


@writes("slots", "tokens", "lengths", "top_keys", "top_scores")
def select(
    query: Array,
    weights: Array,
    keys: IndexerKeys,
    k: int,
    kv_table: BlockTable | None = None,
    *,
    query_scales: Array | None = None,
    blocks: Array | None = None,
    block_size: int = 0,
    max_keys: int = 0,
    first_keys: int = 0,
    latest_keys: int = 0,
    by_score: bool = False,
    any_order: bool = False,
    fp16_products: bool = False,
    keep_pools: bool = False,
    slots: Array | None = None,
    tokens: Array | bool = False,
    lengths: Array | bool = False,
    top_keys: Array | bool = False,
    top_scores: Array | bool = False,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Selection:
    """From queries to the slots that attention takes: scores, top-k, pools, tail and mapping.

    k: the keys, and so pools, that a row chooses. `slots` and `tokens` have k columns, or
        (k + 1) * pool_size - 1 unless `keep_pools`.
    kv_table: from tokens to the KV cache's slots. Without it there are no `slots`.
    query_scales: as in `indexer_scores`.
    blocks, block_size: a row chooses only among the keys of these, as `top_blocks` gives them.
    max_keys: past which a row is cut; one near the real lengths saves workspace.
        Keys that have `starts` take none.
    first_keys, latest_keys, by_score, any_order: as in `topk`.
    lengths: the columns after which a row holds only -1.
    top_keys, top_scores: [rows, k]; under context parallelism, this rank's candidates.
    """
    check_descriptor(keys, "keys", IndexerKeys)
    rows = shape_of(query, "query", 3)[0]
    width = k if keep_pools else (k + 1) * (keys.pool_size or 1) - 1
    # The two have one width, and a given one may be wider than it need be.
    if slots is not None:
        width = shape_of(slots, "slots", 2)[1]
    elif tokens is not None and not isinstance(tokens, bool):
        width = shape_of(tokens, "tokens", 2)[1]
    if kv_table is not None:
        slots = output(slots, query, (rows, width), "int32")
    tokens = optional_output(tokens, query, (rows, width), "int32")
    lengths = optional_output(lengths, query, (rows,), "int32")
    top_keys = optional_output(top_keys, query, (rows, k), "int32")
    top_scores = optional_output(top_scores, query, (rows, k), "fp32")
    flags = (
        flag("TOPK_BY_SCORE", by_score)
        | flag("TOPK_ANY_ORDER", any_order)
        | flag("INDEXER_FP16_PRODUCTS", fp16_products)
        | flag("INDEXER_KEEP_POOLS", keep_pools)
    )
    run(
        "select",
        launch,
        flags=flags,
        query=query,
        weights=weights,
        query_scales=query_scales,
        keys=keys,
        kv_table=kv_table,
        k=k,
        blocks=blocks,
        block_size=block_size,
        max_keys=max_keys,
        first_keys=first_keys,
        latest_keys=latest_keys,
        slots=slots,
        tokens=tokens,
        lengths=lengths,
        top_keys=top_keys,
        top_scores=top_scores,
        live_count=live_count,
    )
    return Selection(slots, tokens, lengths, top_keys, top_scores)
