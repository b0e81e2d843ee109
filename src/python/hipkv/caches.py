"""A paged cache of rows. Its description is a view: make it once, and use it in every call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from ._arrays import (
    AnyDType,
    Array,
    Blank,
    DType,
    dtype_name,
    is_dense,
    our_name,
    shape_of,
    strides_of,
)
from ._call import Descriptor
from .errors import ArgumentError, DTypeError, UnsupportedError, UnsupportedTypeError
from .formats import FORMATS, Format, check_format


def element_type(stored: Any, name: str, named: AnyDType) -> DType:
    """`stored` is the framework's type of the array."""
    dtype, ours = dtype_name(named), our_name(stored)
    if ours is None and not (dtype and str(stored).removeprefix("torch.") == "int8"):
        raise UnsupportedTypeError(f"{name} has type {stored}; expected one that hipkv knows")
    if dtype is not None and dtype.startswith("fp8") and stored.itemsize == 1:
        return dtype
    if ours is None or dtype not in (None, ours):
        raise DTypeError(f"{name} has type {stored}; expected {dtype}")
    return ours


def nested_strides(
    shape: Sequence[int], strides: Sequence[int], axes: Sequence[int], name: str
) -> list[int]:
    """Those of the leading `axes`, from the outermost, as the C library takes them.

    To it, 0 means the default stride. The remaining dimensions must be dense.
    """
    inner = len(axes)
    if not is_dense(shape[inner:], strides[inner:]):
        raise UnsupportedError(
            f"{name} has strides {tuple(strides)}; expected dense rows, heads or pages"
        )
    steps = [strides[i] for i in axes if shape[i] > 1]
    if 0 in steps and 0 not in shape:
        raise ArgumentError(f"{name} is broadcast; expected memory for each of its rows")
    if steps != sorted(steps, reverse=True) or min(steps, default=0) < 0:
        raise UnsupportedError(
            f"{name} has strides {tuple(strides)}; expected positive ones, the greatest first"
        )
    return [strides[i] if shape[i] > 1 else 0 for i in axes]


@dataclass(frozen=True, kw_only=True)
class Scaling(Descriptor):
    """scale = max(max(amax, least_amax) / divisor, least_scale). Zeros give vLLM's formula."""

    divisor: float = 0
    least_amax: float = 0
    least_scale: float = 0
    is_power_of_two: bool = False


@dataclass(frozen=True)
class Cache(Descriptor):
    """A paged cache of MLA rows or indexer keys.

    data: [pages, page_size, width], with or without a dimension of 1 for the head before or after
        page_size. Pages and rows may be strided. In the scaled formats the width counts bytes:
        as in `format_info`. Two dimensions are [slots, width] where each row holds its own scales,
        or none, and [pages, bytes of a page] in the other formats.
    dtype: the fp8 encoding, where `data` holds bytes. The fp4 formats are uint8, and take none.
    rope_dim: of a plain cache; by default 64 if the width is 576, else 0.
    scale: of a plain fp8 cache; one fp32 element.
    """

    data: Array
    format: Format = "plain"
    dtype: AnyDType = None
    rope_dim: int | None = None
    scale: Array | None = None

    def __post_init__(self) -> None:
        self._check_now(self.data, "cache")

    @property
    def widths(self) -> tuple[int, int]:
        """nope_dim and rope_dim."""
        return _widths(self.format, shape_of(self.data, "cache", 2, 3, 4)[-1], self.rope_dim)

    @cached_property
    def _struct(self) -> dict[str, Any]:
        data = self.data
        shape, strides = shape_of(data, "cache", 2, 3, 4), strides_of(data, "cache")
        rows, seen = _describe(shape, strides, data.dtype, self.format, self.dtype, self.rope_dim)
        return {**rows, "data": (data, seen), "scale": self.scale}


def _widths(format: Format, width: int, rope_dim: int | None) -> tuple[int, int]:
    check_format(format)
    if format != "plain":
        return FORMATS[format].nope_dim, FORMATS[format].rope_dim
    if rope_dim is None:
        rope_dim = 64 if width == 576 else 0
    return width - rope_dim, rope_dim


class Rows(NamedTuple):
    """In elements. A stride of 0 is the default."""

    num_pages: int
    page_size: int
    width: int
    page_stride: int
    row_stride: int


def _in_pages(
    shape: Sequence[int], strides: Sequence[int], format: str
) -> tuple[Sequence[int], Sequence[int]]:
    """As [pages, page_size, width]."""
    if len(shape) == 4:
        if 1 not in shape[1:3]:
            raise UnsupportedError(f"cache has shape {list(shape)}; expected one head")
        rows = 2 if shape[1] == 1 else 1
        return (shape[0], shape[rows], shape[3]), (strides[0], strides[rows], strides[3])
    if len(shape) == 3:
        return shape, strides
    info = FORMATS[format]
    if not info.scale_bytes_apart and info.page_size_multiple == 1:
        return (shape[0], 1, shape[1]), (strides[0], 0, strides[1])
    width = info.row_bytes
    page_size, padding = divmod(shape[1], width)
    is_padded = padding < info.page_alignment and shape[1] % info.page_alignment == 0
    # [slots, width] would pass for pages of one row, whose scales lie elsewhere.
    if shape[1] <= width or (padding and not is_padded):
        raise ArgumentError(
            f"cache has 2 dimensions, {list(shape)}; expected [pages, page_size, {width}] or "
            f"[pages, page_size * {width}] in {format}"
        )
    return (shape[0], page_size, width), (strides[0], width * strides[1], strides[1])


def rows_of(shape: Sequence[int], strides: Sequence[int], format: str) -> Rows:
    """Of an array that holds a cache of this format."""
    check_format(format)
    shape, strides = _in_pages(shape, strides, format)
    pages, page_size, width = shape
    if format != "plain" and width != (expected := FORMATS[format].row_bytes):
        raise UnsupportedError(f"cache has rows of {width}; expected {expected} in {format}")
    if FORMATS[format].scale_bytes_apart:
        return Rows(pages, page_size, width, nested_strides(shape, strides, [0], "cache")[0], 0)
    return Rows(pages, page_size, width, *nested_strides(shape, strides, [0, 1], "cache"))


# hipkv.compat makes a new Cache for each call, and this would be half of its time.
@lru_cache
def _describe(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    stored: Any,
    format: Format,
    dtype: AnyDType,
    rope_dim: int | None,
) -> tuple[dict[str, Any], bytes]:
    dtype = element_type(stored, "cache", dtype)
    fields: dict[str, Any] = rows_of(shape, strides, format)._asdict()
    nope_dim, usual_rope_dim = _widths(format, fields.pop("width"), rope_dim)
    rope_dim = usual_rope_dim if rope_dim is None else rope_dim
    fields |= {"format": format, "dtype": dtype, "nope_dim": nope_dim, "rope_dim": rope_dim}
    return fields, Blank(stored, shape, strides).geometry
