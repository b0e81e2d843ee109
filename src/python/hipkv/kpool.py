"""kpool: the indexer keeps one key for each pool of consecutive tokens, and chooses whole pools."""

from __future__ import annotations

from typing import NamedTuple

from ._arrays import Array, optional_output, output, shape_of
from ._call import run
from ._writes import writes
from .block_table import BlockTable
from .caches import Cache, Scaling
from .launch import Launch
from .transforms import Norm, Rotation


@writes("cache.data", "key_rings", "gate_rings")
def kpool_set(
    cache: Cache,
    table: BlockTable,
    keys: Array,
    gates: Array,
    gate_bias: Array,
    positions: Array,
    key_rings: Array,
    gate_rings: Array,
    *,
    requests: Array | None = None,
    states: Array | None = None,
    scaling: Scaling | None = None,
    rotation: Rotation | None = None,
    norm: Norm | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> None:
    """Pools, rotates, quantises and caches the keys of each pool that ends among the rows.

    keys, gates: [rows, 128]. A request's rows are consecutive, and may start anywhere in a pool.
    gate_bias: [pool_size, 128], the model's "ape".
    key_rings, gate_rings: [states, ring_size, 128], where unfinished pools wait between calls.
        ring_size is at least pool_size plus the speculative tokens of a step.
    states: each request's ring; by default its own number.
    rotation: with the tokens' own positions. A pool is turned by the angles of its first token.
    """
    run(
        "kpool_set",
        launch,
        cache=cache,
        table=table,
        keys=keys,
        gates=gates,
        gate_bias=gate_bias,
        positions=positions,
        requests=requests,
        states=states,
        key_rings=key_rings,
        gate_rings=gate_rings,
        scaling=scaling,
        rotation=rotation,
        norm=norm,
        live_count=live_count,
    )


class Tokens(NamedTuple):
    tokens: Array
    lengths: Array | None


@writes("tokens", "lengths")
def kpool_expand(
    pools: Array,
    pool_size: int,
    *,
    ends: Array | None = None,
    positions: Array | None = None,
    rows_per_request: int = 1,
    tokens: Array | None = None,
    lengths: Array | bool = False,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Tokens:
    """The tokens of the chosen pools [rows, k], then those of the unfinished pool, then -1.

    `ends` are lengths in tokens; `positions`, in their place, are one less.
    `lengths` gets the columns after which a row holds only -1.
    """
    rows, k = shape_of(pools, "pools", 2)
    tokens = output(tokens, pools, (rows, (k + 1) * pool_size - 1))
    lengths = optional_output(lengths, pools, (rows,), "int32")
    run(
        "kpool_expand",
        launch,
        pools=pools,
        ends=ends,
        positions=positions,
        tokens=tokens,
        lengths=lengths,
        pool_size=pool_size,
        rows_per_request=rows_per_request,
        live_count=live_count,
    )
    return Tokens(tokens, lengths)
