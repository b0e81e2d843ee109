"""Context parallelism: each sequence's caches are interleaved across the ranks.

    torchrun --nproc-per-node 4 docs/examples/context_parallel.py

Uses RCCL or NCCL on GPUs, and gloo in the emulator. Every rank checks the step against one that it
runs alone, with the whole caches.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import hipkv

LENGTHS = (301, 40, 3)  # the last is shorter than a run, so some ranks hold none of it
PAGE_SIZE, INTERLEAVE, HEADS, INDEXER_HEADS, TOP_K = 16, 4, 4, 8, 64


class Batch(NamedTuple):
    """The same on every rank."""

    seq_lens: Tensor
    rows: Tensor  # of all tokens, one request after the other
    indexer_keys: Tensor
    q: Tensor  # of each request's last token
    indexer_q: Tensor
    indexer_weights: Tensor
    sinks: Tensor


def random_batch() -> Batch:
    torch.manual_seed(0)
    tokens, requests = sum(LENGTHS), len(LENGTHS)
    return Batch(
        seq_lens=torch.tensor(LENGTHS),
        rows=torch.randn(tokens, 576).bfloat16(),
        indexer_keys=torch.randn(tokens, 128).bfloat16(),
        q=torch.randn(requests, HEADS, 576).bfloat16(),
        indexer_q=torch.randn(requests, INDEXER_HEADS, 128).bfloat16(),
        indexer_weights=torch.rand(requests, INDEXER_HEADS),
        sinks=torch.randn(HEADS),
    )


def step(
    batch: Batch, rank: int, world_size: int, all_gather: Callable[[Tensor], list[Tensor]]
) -> tuple[Tensor, Tensor]:
    """The chosen tokens and the attention output, both the same on every rank."""
    columns = (max(LENGTHS) // world_size + INTERLEAVE) // PAGE_SIZE + 1
    pages = torch.arange(len(LENGTHS) * columns).view(-1, columns)
    table = hipkv.BlockTable(
        pages, PAGE_SIZE, world_size=world_size, rank=rank, interleave=INTERLEAVE
    )
    cache = hipkv.Cache(torch.empty(pages.numel(), PAGE_SIZE, 576, dtype=torch.bfloat16))
    indexer_pages = torch.empty(pages.numel(), PAGE_SIZE, 132, dtype=torch.uint8)
    indexer_cache = hipkv.Cache(indexer_pages, "indexer", "fp8_e4m3")

    # Another rank's token gets slot -1, which writers skip.
    indptr = torch.nn.functional.pad(batch.seq_lens.cumsum(0), (1, 0))
    slots = hipkv.slot_mapping(table, batch.seq_lens, len(batch.rows), query_indptr=indptr).slots
    hipkv.mla_set(cache, slots, batch.rows[:, :512], batch.rows[:, 512:])
    hipkv.indexer_set(indexer_cache, slots, batch.indexer_keys)

    # The top-k of all ranks' top-k is exactly that of the whole sequence.
    fp8 = hipkv.indexer_quantize(batch.indexer_q, batch.indexer_weights, dtype="fp8_e4m3")
    own_keys = hipkv.IndexerKeys(indexer_cache, table, ends=batch.seq_lens)
    own = hipkv.select(fp8.query, fp8.weights, own_keys, TOP_K, top_keys=True, top_scores=True)
    scores, ids = (torch.cat(all_gather(part), 1) for part in (own.top_scores, own.top_keys))
    tokens = hipkv.topk(scores, TOP_K, ids=ids).indices

    # Each rank attends to its share. The sinks enter once, in the merge.
    share = hipkv.index_to_slot(table, tokens, compact=True, counts=True)
    part = hipkv.sparse_mla(
        batch.q, hipkv.Keys(cache, share.slots, share.counts), 576**-0.5, lse=True
    )
    merged = hipkv.merge_attention(all_gather(part.out), all_gather(part.lse), sinks=batch.sinks)
    return tokens, merged.out


def gather_from_ranks(tensor: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts


def main() -> None:
    is_gpu = hipkv.platform != "emulator"
    if is_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device("cuda")
    dist.init_process_group("nccl" if is_gpu else "gloo")
    batch, rank, world_size = random_batch(), dist.get_rank(), dist.get_world_size()
    tokens, out = step(batch, rank, world_size, gather_from_ranks)
    dist.destroy_process_group()

    tokens_alone, out_alone = step(batch, 0, 1, lambda tensor: [tensor])
    error = ((out - out_alone).float().norm(dim=-1) / out_alone.float().norm(dim=-1)).max().item()
    assert torch.equal(tokens, tokens_alone), "the ranks chose other tokens"
    assert error < 1e-2, f"the outputs differ by {error}"  # each is within 5e-3 of the truth
    if rank == 0:
        print(f"{world_size} ranks chose the tokens of one; the outputs differ by {error:.1e}")


if __name__ == "__main__":
    main()
