"""How vLLM's ROCm backends turn chosen tokens into lists of slots."""

import torch
from torch import Tensor

import hipkv
from hipkv import BlockTable

from .._shared.rows import count_up, owners
from .._shared.tracing import fixed

_MOST_SLOTS = 2**31 - 1


def fit_kpool_indices_to_aiter(token_indices: Tensor, topk_tokens: int) -> Tensor:
    """Cuts each row to `topk_tokens` columns, and keeps its tail."""
    # Upstream answers these two without a kernel, so on any device.
    if token_indices.shape[1] < topk_tokens:
        raise ValueError("token_indices must have at least topk_tokens columns")
    if fixed(token_indices.shape[1] == topk_tokens):
        return token_indices
    fitted: Tensor = hipkv.kpool_fit(token_indices, topk_tokens)
    return fitted


def triton_convert_req_index_to_global_index(
    req_id: Tensor,
    block_table: Tensor,
    token_indices: Tensor,
    cu_seqlens: Tensor,
    paged_kv_indices: Tensor,
    BLOCK_STRIDE_ROWS: int,
    BLOCK_SIZE: int = 64,
    NUM_TOPK_TOKENS: int = 2048,
    BLOCK_N: int = 128,
) -> None:
    """Token indices to ragged slots.

    An invalid entry gives -1, as upstream documents. Its kernel writes 0, which is a real row.
    """
    assert req_id.shape[0] == token_indices.shape[0], "req_id and token_indices differ in length"
    assert token_indices.shape[1] == NUM_TOPK_TOKENS, "token_indices is not NUM_TOPK_TOKENS wide"
    hipkv.index_to_slot(
        BlockTable(block_table, BLOCK_SIZE, slots_per_page=BLOCK_STRIDE_ROWS),
        token_indices,
        requests=req_id,
        indptr=cu_seqlens[: req_id.shape[0] + 1],
        slots=paged_kv_indices,
    )


def generate_sparse_seqlen_triton(
    seq_lens: Tensor, cu_query_lens: Tensor, topk_token: int, num_tokens: int, max_query_len: int
) -> Tensor:
    """How many keys each query has: its position plus one, up to `topk_token`; 0 for padding."""
    num_requests = cu_query_lens.shape[0] - 1
    if fixed(num_requests == 0):
        return cu_query_lens.new_zeros(num_tokens).int()
    owner = owners(cu_query_lens, num_tokens)
    request = owner.clamp(0, num_requests - 1)
    seen = tokens_seen(count_up(num_tokens, owner), request, cu_query_lens, seq_lens)
    return seen.clamp(max=topk_token).where((owner == request) & (seq_lens[request] != 0), 0).int()


def tokens_seen(rows: Tensor, requests: Tensor, query_starts: Tensor, seq_lens: Tensor) -> Tensor:
    return seq_lens[requests] - query_starts[requests + 1] + rows + 1


def expand_pools_and_append_tail(
    pool_ids: Tensor,
    seq_lens: Tensor,
    pool_size: int,
    *,
    seq_len_offset: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """The tokens of the chosen pools, then those of the unfinished one, then -1."""
    rows, pools = pool_ids.shape
    if out is None:
        out = pool_ids.new_empty((rows, (pools + 1) * pool_size - 1), dtype=torch.int32)
    hipkv.kpool_expand(pool_ids, pool_size, ends=seq_lens[:rows] + seq_len_offset, tokens=out)
    return out


def _packed_slots(
    table: BlockTable, indices: Tensor, requests: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The valid slots of all rows, their indptr, and each row's count."""
    slots, counts = hipkv.index_to_slot(
        table, indices.int(), requests=requests, compact=True, counts=True
    )
    assert counts is not None
    return *hipkv.pack_indices(slots, counts), counts


def _valid_prefixes(indices: Tensor, lengths: Tensor, bound: int) -> Tensor:
    is_valid = count_up(indices.shape[1], indices) < lengths.view(-1, 1)
    return indices.where(is_valid & (indices < bound), -1)


def build_ragged_indices_from_dense(
    indices: Tensor, lengths: Tensor, num_rows: int = -1
) -> tuple[Tensor, Tensor]:
    """Each row's valid slots among its first `lengths`, and their indptr."""
    bound = _MOST_SLOTS if num_rows < 0 else num_rows
    indices = _valid_prefixes(indices.flatten(1), lengths.to(indices.device).flatten(), bound)
    # One page that holds every slot maps each to itself, so only the holes are closed.
    identity = BlockTable(indices.new_zeros((1, 1)), _MOST_SLOTS)
    return _packed_slots(identity, indices, indices.new_zeros(indices.shape[0]))[:2]


def compute_global_topk_ragged_indices_and_indptr(
    topk_indices: Tensor,
    token_to_req_indices: Tensor,
    block_table: Tensor,
    block_size: int,
    is_valid_token: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The slots of each valid token's choice, their indptr, and their counts."""
    rows = topk_indices.shape[0]
    requests = token_to_req_indices[:rows].where(is_valid_token[:rows].bool(), -1)
    return _packed_slots(BlockTable(block_table, block_size), topk_indices.flatten(1), requests)


def build_prefill_topk_ragged_indices(
    topk_indices: Tensor,
    token_to_req_indices: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    is_valid_token: Tensor,
    block_table: Tensor,
    block_size: int,
    compress_ratio: int,
    num_compressed: int,
    token_offset: int,
    num_rows: int = -1,
) -> tuple[Tensor, Tensor]:
    """Ragged slots for the batch's tokens from `token_offset` on, of compressed rows that exist."""
    tokens = count_up(topk_indices.shape[0], topk_indices) + token_offset
    requests = token_to_req_indices[tokens]
    seen = tokens_seen(tokens, requests, query_start_loc, seq_lens) // compress_ratio
    lengths = seen.where(is_valid_token[tokens].bool(), 0)
    indices = _valid_prefixes(topk_indices.flatten(1), lengths, num_compressed)
    slots = hipkv.index_to_slot(BlockTable(block_table, block_size), indices, requests=requests)
    return build_ragged_indices_from_dense(slots.slots, lengths, num_rows)


def _sparse_kv_row_offset(slot: Tensor, stride: int) -> Tensor:
    """slot * stride in 64 bits. Upstream's runs inside Triton kernels; this takes a tensor."""
    return slot.long() * stride
