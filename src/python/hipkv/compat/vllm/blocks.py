"""vLLM's copies of whole blocks."""

import torch
from torch import Tensor

import hipkv
from hipkv import Pool

from .._shared.rows import memory_order


def copy_blocks(
    key_caches: list[Tensor], value_caches: list[Tensor], block_mapping: Tensor
) -> None:
    """Copies each pair (source, destination) of `block_mapping`, in every layer."""
    for layers in (key_caches, value_caches):
        if layers:
            pool = Pool(layers=[_as_stored(layer) for layer in layers])
            hipkv.copy_pages(pool, block_mapping[:, 0], pool, block_mapping[:, 1])


def _as_stored(cache: Tensor) -> Tensor:
    """A page's dimensions in the order of its memory, as vLLM's heads-first views need it."""
    return cache.permute(0, *memory_order(cache, first=1))


def _independent_runs(pairs: list[list[int]], is_one_pool: bool) -> list[slice]:
    """Cuts before each pair that depends on an earlier one of its run."""
    starts = [0]
    read: set[int] = set()
    written: set[int] = set()
    for i, (source, destination) in enumerate(pairs):
        if destination in written or (is_one_pool and (source in written or destination in read)):
            starts.append(i)
            read, written = set(), set()
        read.add(source)
        written.add(destination)
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], None], strict=True)]


def swap_blocks(src: Tensor, dst: Tensor, block_size_in_bytes: int, block_mapping: Tensor) -> None:
    """Copies blocks between the GPU and pinned host memory, or within the GPU."""

    def blocks(tensor: Tensor) -> Pool:
        data = _as_stored(tensor).view(-1).view(torch.uint8)
        return Pool(data.unfold(0, block_size_in_bytes, block_size_in_bytes)[None])

    runs = [slice(None)]
    # Upstream takes the pairs on the host only, and copies them one after the other.
    if block_mapping.is_cpu and not torch.compiler.is_compiling():
        runs = _independent_runs(block_mapping.tolist(), src.data_ptr() == dst.data_ptr())
    pairs = block_mapping.to(dst.device if src.is_cpu else src.device)
    for run in runs:
        hipkv.copy_pages(blocks(src), pairs[run, 0], blocks(dst), pairs[run, 1])
