"""vLLM's copies of whole blocks."""

import math

import torch
from torch import Tensor

import hipkv
from hipkv import Pool, UnsupportedError
from hipkv._tracers import is_in_dynamo

from .._shared.rows import memory_order
from .._shared.views import as_type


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


def _independent_runs(pairs: list[list[int]], distance: float) -> list[slice]:
    """Cuts before each pair that depends on an earlier one of its run.

    The destination starts `distance` blocks after the source, so the two may be views of one pool.
    """
    starts = [0]
    read: set[int] = set()
    written: set[int] = set()
    destinations: set[int] = set()
    for i, (source, destination) in enumerate(pairs):
        covered = {destination + math.floor(distance), destination + math.ceil(distance)}
        if source in written or covered & read or destination in destinations:
            starts.append(i)
            read, written, destinations = set(), set(), set()
        read.add(source)
        written |= covered
        destinations.add(destination)
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], None], strict=True)]


def _is_traced() -> bool:
    """In this thread, where torch.compiler.is_compiling holds in all."""
    if is_in_dynamo():
        return True
    modes = torch._C._TorchDispatchModeKey
    return any(map(torch._C._get_dispatch_mode, (modes.FAKE, modes.PROXY)))


def _as_blocks(tensor: Tensor, size: int, name: str) -> Pool:
    """Upstream counts blocks in memory, whatever the order of the dimensions."""
    data = tensor.permute(memory_order(tensor))
    if not data.is_contiguous():
        raise UnsupportedError(f"{name} has strides {tensor.stride()}; expected no gaps")
    data = data.view(-1)
    if size % data.dtype.itemsize:  # a compiled write to a view of another type costs a copy
        data = as_type(data, torch.uint8)
    step = size // data.dtype.itemsize
    return Pool(data.unfold(0, step, step)[None])


def swap_blocks(src: Tensor, dst: Tensor, block_size_in_bytes: int, block_mapping: Tensor) -> None:
    """Copies blocks between the GPU and pinned host memory, or within the GPU."""
    source = _as_blocks(src, block_size_in_bytes, "src")
    destination = _as_blocks(dst, block_size_in_bytes, "dst")
    runs = [slice(None)]
    # Upstream takes the pairs on the host only, and copies them one after the other.
    if block_mapping.is_cpu and not _is_traced():
        distance = (dst.data_ptr() - src.data_ptr()) / block_size_in_bytes
        runs = _independent_runs(block_mapping.tolist(), distance)
    pairs = block_mapping.to(dst.device if src.is_cpu else src.device)
    for run in runs:
        hipkv.copy_pages(source, pairs[run, 0], destination, pairs[run, 1])
