"""Functions of vLLM's MLU, TPU and Neuron backends, as their tests call them."""

from torch import Tensor

import hipkv
from hipkv import BlockTable, Cache

from .._shared.rows import flat_rows


def advance_step(
    num_seqs: int,
    num_queries: int,
    block_size: int,
    input_tokens: Tensor,
    sampled_token_ids: Tensor,
    input_positions: Tensor,
    seq_lens: Tensor,
    slot_mapping: Tensor,
    block_tables: Tensor,
    TILE_SIZE: int = 64,
) -> None:
    """Advances the first `num_queries` requests by one token, and leaves the others untouched."""
    hipkv.advance_step(
        BlockTable(block_tables, block_size),
        sampled_token_ids[:num_queries],
        seq_lens[:num_seqs],
        tokens=input_tokens[:num_seqs],
        positions=input_positions[:num_seqs],
        slots=slot_mapping[:num_seqs],
    )


def kv_cache_update_op(
    kv: Tensor,
    slot_mapping: Tensor,
    kv_cache: Tensor,
    num_kv_update_slices: Tensor,
    page_size: int,
    num_slices_per_block: int,
) -> Tensor:
    """Copies the slices [3, slices] of `kv` into `kv_cache`, in place, and returns that."""
    cache = Cache(flat_rows(kv_cache, "kv_cache"))
    hipkv.slice_update(cache, kv.flatten(1), slot_mapping, live_count=num_kv_update_slices)
    return kv_cache


def block_tables_transform(
    block_tables: Tensor,
    num_tiles: int,
    num_blocks_per_tile: int,
    num_head: int,
    head_id: int,
    block_size_tiling_factor: int,
) -> Tensor:
    """The table for Neuron's indirect loads: see hipkv.block_table_transform."""
    assert block_tables.numel() == num_tiles * num_blocks_per_tile, "the tiles are not the table"
    pages = block_tables.reshape(num_tiles, num_blocks_per_tile)
    table: Tensor = hipkv.block_table_transform(
        pages, num_heads=num_head, head=head_id, factor=block_size_tiling_factor
    )
    return table
