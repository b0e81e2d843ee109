"""Rows of a batch, and rows of MLA caches, as the engines shape them."""

import math

import torch
from torch import Tensor

from hipkv import Cache, DType, Format, Scaling, UnsupportedError, format_info
from hipkv.formats import FORMATS

from .encoding import fp8_encoding
from .tracing import fixed
from .views import as_shape, as_type

# The formula of FlashMLA's reference for rows of 656 bytes, which the engines took over.
POWER_OF_TWO_SCALES = Scaling(least_scale=1e-4, is_power_of_two=True)

_SCALED_FORMATS = (format_info("deepseek_v4"), format_info("deepseek_v32"))
_FORMATS_BY_BYTES: dict[int, Format] = {
    512: "plain",
    576: "plain",
    **{info.row_bytes: info.name for info in _SCALED_FORMATS},
}
V41_ROW_BYTES = FORMATS["deepseek_v41"].row_bytes, FORMATS["deepseek_v41_fp4"].row_bytes


def count_up(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def owners(indptr: Tensor, count: int) -> Tensor:
    """For each of `count` rows, the entry of `indptr` whose range has it.

    A row before them all gives -1, and one past them all their number.
    """
    rows = count_up(count, indptr)
    return torch.searchsorted(indptr.contiguous(), rows, right=True, out_int32=True) - 1


def is_in_sequence(indptr: Tensor, count: int) -> Tensor:
    rows = count_up(count, indptr)
    return (rows >= indptr[0]) & (rows < indptr[-1])


def copy_where(is_written: Tensor, source: Tensor, destination: Tensor) -> None:
    """Upstream's gathers leave the other rows untouched, where hipkv's write zeros."""
    if destination.dtype.itemsize == 1:  # PyTorch cannot select among fp8 everywhere
        source, destination = as_type(source, torch.uint8), as_type(destination, torch.uint8)
    destination.copy_(source.where(is_written[:, None], destination))


def flat_rows(tensor: Tensor, name: str) -> Tensor:
    return as_shape(tensor, (tensor.shape[0], math.prod(tensor.shape[1:])), name)


def memory_order(tensor: Tensor, first: int = 0) -> list[int]:
    """The dimensions from `first` on, by falling stride. `sorted` cannot take symbolic strides."""
    order: list[int] = []
    for dim in range(first, tensor.ndim):
        larger = [other for other in order if tensor.stride(other) >= tensor.stride(dim)]
        order.insert(len(larger), dim)
    return order


def one_head(tensor: Tensor, name: str) -> Tensor:
    if tensor.ndim < 3 or tensor.shape[-2] != 1:
        raise UnsupportedError(f"{name} has shape {list(tensor.shape)}; expected one KV head")
    return tensor.squeeze(-2)


def paged(cache: Tensor, name: str) -> Tensor:
    """Without the KV head of [pages, P, 1, width]."""
    return one_head(cache, name) if cache.ndim == 4 else cache


def mla_cache(
    data: Tensor, module: str, of_bytes: DType | None = None, scale: Tensor | None = None
) -> Cache:
    """A cache whose format is told by the size of its rows. Only plain fp8 has a `scale`."""
    data = paged(data, "the cache")
    if data.dtype.itemsize > 1:
        return Cache(data)
    for width, format in _FORMATS_BY_BYTES.items():
        if data.shape[-1] == width:
            encoding = fp8_encoding(data, module, of_bytes)
            return Cache(data, format, encoding, scale=scale if format == "plain" else None)
    raise UnsupportedError(
        f"the cache has rows of {data.shape[-1]} bytes; expected one of {list(_FORMATS_BY_BYTES)}"
    )


def v41_cache(data: Tensor) -> Cache:
    """Rows of 528 or 288 bytes, for an upstream that takes them for V4.1's, interleaved."""
    if data.shape[-1] == FORMATS["deepseek_v41_fp4"].row_bytes:
        return Cache(as_type(data, torch.uint8), "deepseek_v41_fp4")
    return Cache(data, "deepseek_v41", "fp8_e4m3")


def split_rows(
    buffer: Tensor, nope: Tensor, rope: Tensor | None, dtype: torch.dtype | None = None
) -> tuple[Cache, Tensor | None]:
    """The columns of `buffer` that the two parts fill, and the RoPE part unless it is empty."""
    rope_dim = 0 if rope is None else rope.shape[-1]
    if rope is not None and fixed(rope.numel() == 0) and nope.numel() > 0:
        rope_dim = 0
    buffer = paged(buffer, "kv_buffer")
    if buffer.shape[-1] > nope.shape[-1] + rope_dim:
        buffer = buffer[..., : nope.shape[-1] + rope_dim]
    return Cache(buffer, dtype=dtype, rope_dim=rope_dim), rope if rope_dim else None
