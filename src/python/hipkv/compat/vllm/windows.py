"""The slots of DeepSeek-V4's sliding windows and compressed rows, as vLLM's builders make them."""

import torch
from torch import Tensor

import hipkv
from hipkv import BlockTable

from .._shared.rows import count_up, owners
from .._shared.tracing import fixed
from .._shared.views import as_shape
from .indices import tokens_seen


def get_compressed_slot_mapping(
    num_tokens: int,
    slot_mapping: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    block_size: int,
    compress_ratio: int,
    out: Tensor | None = None,
    dcp_world_size: int = 1,
    cp_interleave: int = 1,
) -> Tensor:
    """The slot of the compressed row that each token completes, or -1."""
    if out is None:
        out = query_start_loc.new_empty(num_tokens, dtype=torch.int64)
    slots = out.fill_(-1)[:num_tokens]
    slot_mapping, num_requests = slot_mapping[:num_tokens], block_table.shape[0]
    rows, query_start_loc = slot_mapping.shape[0], query_start_loc[: num_requests + 1]
    if fixed(num_requests == 0):
        return slots
    owner = owners(query_start_loc, rows)
    requests = owner.clamp(0, num_requests - 1)
    seen = tokens_seen(count_up(rows, owner), requests, query_start_loc, seq_lens)
    completes = (owner == requests) & (seen % compress_ratio == 0) & (slot_mapping != -1)
    rounds, in_run = (seen - 1) // (cp_interleave * dcp_world_size), (seen - 1) % cp_interleave
    indices = ((rounds * cp_interleave + in_run) // compress_ratio).where(completes, -1)
    table = BlockTable(block_table, block_size)
    hipkv.index_to_slot(table, indices[:, None], requests=requests, slots=slots[:rows, None])
    return slots


def _store_windows(
    slots: Tensor,
    lengths: Tensor,
    width: int,
    table: BlockTable,
    requests: Tensor,
    starts: Tensor,
    ends: Tensor,
) -> None:
    rows, positions = starts.shape[0], starts[:, None] + count_up(width, starts)
    slots = as_shape(slots, (slots.shape[0], slots.shape[-1]), "swa_indices")[:rows, :width]
    hipkv.index_to_slot(
        table, positions.where(positions < ends[:, None], -1), requests=requests, slots=slots
    )
    lengths[:rows] = ends - starts


def _COMPUTE_SWA_INDICES_AND_LENS_KERNEL(
    swa_indices: Tensor,
    swa_lens: Tensor,
    window_size: int,
    index_width: int,
    left_visible: Tensor,
    right_visible: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    token_to_req_indices: Tensor,
    is_valid_token: Tensor,
    block_table: Tensor,
    block_size: int,
    replay_start: Tensor,
    *,
    num_tokens: int,
    token_offset: int,
    has_image: bool = False,
) -> None:
    """The slots of each token's sliding window, which an image widens, and their count."""
    tokens = count_up(num_tokens, swa_indices) + token_offset
    is_valid = is_valid_token[tokens].bool()
    requests = token_to_req_indices[tokens].where(is_valid, 0)
    ends = tokens_seen(tokens, requests, query_start_loc, seq_lens)
    starts = ends - window_size
    if has_image:
        starts = starts.minimum(ends - 1 - left_visible[tokens])
        ends = ends + right_visible[tokens]
    starts = starts.clamp(min=0).maximum(replay_start[requests])
    table = BlockTable(block_table, block_size)
    _store_windows(
        swa_indices, swa_lens, index_width, table, requests, starts, ends.where(is_valid, starts)
    )


def _COMPUTE_DSPARK_NONCAUSAL_SWA_INDICES_KERNEL(
    swa_indices: Tensor,
    swa_lens: Tensor,
    window_size: int,
    index_width: int,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    token_to_req_indices: Tensor,
    is_valid_token: Tensor,
    block_table: Tensor,
    block_size: int,
    *,
    num_tokens: int,
    token_offset: int,
) -> None:
    """Each of a request's drafts sees the window before them, and all of the drafts."""
    tokens = count_up(num_tokens, swa_indices) + token_offset
    is_valid = is_valid_token[tokens].bool()
    requests = token_to_req_indices[tokens].where(is_valid, 0)
    ends = seq_lens[requests]
    starts = (ends - query_start_loc.diff()[requests] - window_size).clamp(min=0)
    table = BlockTable(block_table, block_size)
    _store_windows(
        swa_indices, swa_lens, index_width, table, requests, starts, ends.where(is_valid, starts)
    )


def build_c128a_topk_metadata(
    positions: Tensor,
    compress_ratio: int,
    num_decode_tokens: int,
    token_to_req_indices: Tensor,
    block_table: Tensor,
    block_size: int,
    slot_mapping: Tensor,
    global_decode_buffer: Tensor,
    decode_lens_buffer: Tensor,
    prefill_buffer: Tensor,
    max_compressed_tokens: int = 8192,
) -> tuple[Tensor, Tensor, Tensor]:
    """The compressed rows that tokens see: slots and counts in decode, and indices in prefill."""
    decodes, width = num_decode_tokens, max_compressed_tokens
    assert 0 < width <= global_decode_buffer.shape[1], "global_decode_buffer is too narrow"
    assert width <= prefill_buffer.shape[1], "prefill_buffer is too narrow"
    counts, columns = (
        ((positions + 1) // compress_ratio).clamp(0, width),
        count_up(width, positions),
    )
    indices = columns.where(columns < counts[:, None], -1)
    slots, lengths = global_decode_buffer[:decodes, :width], decode_lens_buffer[:decodes]
    table, requests = BlockTable(block_table, block_size), token_to_req_indices[:decodes]
    hipkv.index_to_slot(table, indices[:decodes], requests=requests, slots=slots)
    lengths.copy_(counts[:decodes].where(slot_mapping[:decodes] >= 0, 0))
    prefills = prefill_buffer[: positions.shape[0] - decodes, :width]
    return slots, lengths, prefills.copy_(indices[decodes:])
