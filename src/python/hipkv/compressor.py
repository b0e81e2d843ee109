"""The compressor of DeepSeek V4 and V4.1, which caches one row for each group of tokens."""

from __future__ import annotations

from ._arrays import Array
from ._call import flag, run, write_flags
from ._writes import writes
from .block_table import BlockTable
from .caches import Cache, Scaling
from .launch import Launch
from .transforms import Norm, Rotation


@writes("cache.data", "scale_cache.data", "value_states", "gate_states", "out")
def compress(
    values: Array,
    positions: Array,
    ratio: int,
    *,
    gates: Array | None = None,
    gate_bias: Array | None = None,
    overlap: bool = False,
    value_states: Array | None = None,
    gate_states: Array | None = None,
    state_slots: Array | None = None,
    state_table: BlockTable | None = None,
    requests: Array | None = None,
    decode: bool = False,
    norm: Norm | None = None,
    rotation: Rotation | None = None,
    hadamard: bool = False,
    round_normed: bool = False,
    round_rotated: bool = False,
    cache: Cache | None = None,
    scale_cache: Cache | None = None,
    slots: Array | None = None,
    out: Array | None = None,
    scaling: Scaling | None = None,
    reserved_slot: int | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> None:
    """Saves each token's state, and pools, normalises, rotates and caches each group that ends.

    values, gates: [rows, D], or [rows, 2 * D] with `overlap`. D is 512, or 128 for the indexer.
        A request's rows are consecutive. Without gates, a group's row is that of its last token.
    gate_bias: [ratio, D or 2 * D], the model's "ape".
    value_states, gate_states: fp32 [pages, page_size, D or 2 * D]. Each page is one request's
        ring, unless `state_table` and `requests` say where earlier tokens are.
    state_slots: where each token's state goes. A negative one makes its row padding.
    decode: a promise that saves a launch. No row's state goes to a slot from which the call
        reads an earlier step's token, or another request's.
    rotation: with the tokens' own positions. A row is turned by the angles of its first token.
    round_normed, round_rotated: round the row to bf16 after that step.
    scale_cache: as in `indexer_set`.
    out: [rows, D], which gets each group's row before RoPE, at the row of its last token.
    """
    run(
        "compress",
        launch,
        flags=write_flags(reserved_slot)
        | flag("COMPRESS_OVERLAP", overlap)
        | flag("COMPRESS_DECODE", decode)
        | flag("COMPRESS_ROUND_NORMED", round_normed)
        | flag("COMPRESS_ROUND_ROTATED", round_rotated)
        | flag("INDEXER_HADAMARD", hadamard),
        values=values,
        gates=gates,
        gate_bias=gate_bias,
        positions=positions,
        value_states=value_states,
        gate_states=gate_states,
        state_slots=state_slots,
        state_table=state_table,
        requests=requests,
        norm=norm,
        rotation=rotation,
        cache=cache,
        scale_cache=scale_cache,
        slots=slots,
        out=out,
        scaling=scaling,
        ratio=ratio,
        reserved_slot=reserved_slot,
        live_count=live_count,
    )
