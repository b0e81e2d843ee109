"""Descriptions of caches. Each is a view: make it once, and use it in every call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeAlias

from ._arrays import Array, DType, check_dtype_name, is_dense, our_name, shape_of, strides_of
from ._call import Descriptor
from .errors import ArgumentError, DTypeError

Format: TypeAlias = Literal["plain", "deepseek_v32", "deepseek_v4", "indexer", "indexer_shuffled"]
Layout: TypeAlias = Literal["nhd", "hnd", "rocm_paged", "shuffled", "combined"]

# Bytes of a page for each of its rows, nope_dim and rope_dim.
_SCALED_FORMATS = {
    "deepseek_v32": (656, 512, 64),
    "deepseek_v4": (584, 448, 64),
    "indexer": (132, 128, 0),
    "indexer_shuffled": (132, 128, 0),
}


def _element_type(stored: Any, name: str, dtype: DType | None) -> DType:
    """`stored` is the framework's type of the array."""
    check_dtype_name(dtype)
    if dtype is not None and dtype.startswith("fp8") and stored.itemsize == 1:
        return dtype
    ours = our_name(stored)
    if ours is None or dtype not in (None, ours):
        raise DTypeError(f"{name} has type {stored}; expected {dtype or 'one that hipkv knows'}")
    return ours


def _stride(extent: int, stride: int, name: str) -> int:
    """To the C library, a stride of 0 means the usual one."""
    if extent > 1 and stride == 0:
        raise ArgumentError(f"{name} is broadcast; expected memory for each of its rows")
    return stride if extent > 1 else 0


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

    data: [pages, page_size, width], or in plain and deepseek_v32, [slots, width]. Pages and rows
        may be strided. In the scaled formats the width counts bytes: 656, 584, or 132 for the
        indexer.
    dtype: the fp8 encoding, where `data` holds bytes.
    rope_dim: of a plain cache; by default 64 if the width is 576, else 0.
    scale: of a plain fp8 cache; one fp32 element.
    """

    data: Array
    format: Format = "plain"
    dtype: DType | None = None
    rope_dim: int | None = None
    scale: Array | None = None

    @property
    def widths(self) -> tuple[int, int]:
        """nope_dim and rope_dim."""
        return _widths(self.format, shape_of(self.data, "cache", 2, 3)[-1], self.rope_dim)

    @cached_property
    def _struct(self) -> dict[str, Any]:
        data = self.data
        shape, strides = shape_of(data, "cache", 2, 3), strides_of(data)
        rows = _describe_rows(shape, strides, data.dtype, self.format, self.dtype, self.rope_dim)
        return {**rows, "data": data, "scale": self.scale}


def _widths(format: Format, width: int, rope_dim: int | None) -> tuple[int, int]:
    if format in _SCALED_FORMATS:
        return _SCALED_FORMATS[format][1:]
    if rope_dim is None:
        rope_dim = 64 if width == 576 else 0
    return width - rope_dim, rope_dim


# hipkv.compat makes a new Cache for each call, and this would be half of its time.
@lru_cache
def _describe_rows(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    stored: Any,
    format: Format,
    dtype: DType | None,
    rope_dim: int | None,
) -> dict[str, Any]:
    # Where scales follow a page's rows, the array's rows are not the format's.
    has_rows = format not in ("deepseek_v4", "indexer", "indexer_shuffled")
    if len(shape) == 2:
        if not has_rows:
            raise ArgumentError(
                f"cache has 2 dimensions; expected [pages, page_size, width] in {format}"
            )
        shape, strides = (shape[0], 1, shape[1]), (strides[0], 0, strides[1])
    pages, page_size, width = shape
    if format in _SCALED_FORMATS and width != (expected := _SCALED_FORMATS[format][0]):
        raise ArgumentError(f"cache has rows of {width}; expected {expected} in {format}")
    inner = 2 if has_rows else 1
    if not is_dense(shape[inner:], strides[inner:]):
        raise ArgumentError(f"cache has strides {strides}; expected dense rows or pages")
    nope_dim, usual_rope_dim = _widths(format, width, rope_dim)
    return {
        "format": format,
        "dtype": _element_type(stored, "cache", dtype),
        "page_size": page_size,
        "num_pages": pages,
        "page_stride": _stride(pages, strides[0], "cache"),
        "row_stride": _stride(page_size, strides[1], "cache") if has_rows else 0,
        "nope_dim": nope_dim,
        "rope_dim": usual_rope_dim if rope_dim is None else rope_dim,
    }


# The dimensions of `keys` that count a page's rows and its heads.
_ROW_AND_HEAD_AXES = {
    "nhd": (1, 2),
    "hnd": (2, 1),
    "combined": (1, 2),
    "rocm_paged": (3, 1),
    "shuffled": (3, 1),
}


@dataclass(frozen=True)
class KVCache(Descriptor):
    """An ordinary cache, with a key and a value for each token and head.

    With P rows in a page, H heads, D elements in a head and x elements in 16 bytes:

        layout      keys                  values
        nhd         [pages, P, H, D]      likewise
        hnd         [pages, H, P, D]      likewise
        rocm_paged  [pages, H, D/x, P, x] [pages, H, D, P]
        shuffled    [pages, H, D/x, P, x] [pages, H, P/x, D, x]
        combined    [pages, P, 2H, D]     None

    Keys and values are both dense, or have the same strides. The scales of an fp8 cache are
    fp32: [1], [H], or [pages, H, P], which `kv_set` makes.
    """

    keys: Array
    values: Array | None = None
    layout: Layout = "nhd"
    dtype: DType | None = None
    key_scales: Array | None = None
    value_scales: Array | None = None

    @property
    def head_shape(self) -> tuple[int, int, int]:
        """The heads, the width of a key, and the width of a value."""
        if self.layout not in _ROW_AND_HEAD_AXES:
            raise ArgumentError(f"layout is {self.layout!r}; expected {list(_ROW_AND_HEAD_AXES)}")
        if self.layout in ("rocm_paged", "shuffled"):
            _, heads, pieces, _, x = shape_of(self.keys, "cache.keys", 5)
            rank = 4 if self.layout == "rocm_paged" else 5
            return heads, pieces * x, shape_of(self.values, "cache.values", rank)[rank - 2]
        shape = shape_of(self.keys, "cache.keys", 4)
        if self.layout == "combined":
            return shape[2] // 2, shape[3], shape[3]
        heads = shape[_ROW_AND_HEAD_AXES[self.layout][1]]
        return heads, shape[3], shape_of(self.values, "cache.values", 4)[3]

    def _check_shapes(self, pages: int, rows: int) -> None:
        heads, key_dim, value_dim = self.head_shape
        if value_dim == 0:  # which the C library takes for key_dim
            raise ArgumentError("cache.values has heads of 0 elements; expected 1 or more")
        x = 16 // self.keys.itemsize
        split_keys = (heads, key_dim // x, rows, x)
        pages_of: dict[str, list[tuple[int, ...]]] = {
            "nhd": [(rows, heads, key_dim), (rows, heads, value_dim)],
            "hnd": [(heads, rows, key_dim), (heads, rows, value_dim)],
            "rocm_paged": [split_keys, (heads, value_dim, rows)],
            "shuffled": [split_keys, (heads, rows // x, value_dim, x)],
            "combined": [(rows, 2 * heads, key_dim)],
        }
        for name, page in zip(("keys", "values"), pages_of[self.layout], strict=False):
            array = getattr(self, name)
            if tuple(array.shape) != (pages, *page):
                found = list(array.shape)
                raise ArgumentError(f"cache.{name} has shape {found}; expected {[pages, *page]}")
            if array.dtype != self.keys.dtype:
                raise DTypeError(f"cache.{name} has type {array.dtype}; expected that of the keys")

    def _strides(self) -> dict[str, int]:
        arrays = [self.keys] if self.values is None else [self.keys, self.values]
        if all(is_dense(array.shape, strides_of(array)) for array in arrays):
            return {}
        row_axis, head_axis = _ROW_AND_HEAD_AXES[self.layout]
        axes = {"page_stride": 0, "head_stride": head_axis}
        if row_axis < 3:
            axes["row_stride"] = row_axis
        inner, found = len(axes), []
        for array in arrays:
            shape, strides = array.shape, strides_of(array)
            if not is_dense(shape[inner:], strides[inner:]):
                raise ArgumentError(f"cache has strides {strides}; expected dense heads")
            found.append({name: _stride(shape[i], strides[i], "cache") for name, i in axes.items()})
        if found[0] != found[-1]:
            raise ArgumentError(f"cache.values has {found[-1]}; expected the keys' {found[0]}")
        return found[0]

    @cached_property
    def _struct(self) -> dict[str, Any]:
        heads, key_dim, value_dim = self.head_shape
        pages, rows = self.keys.shape[0], self.keys.shape[_ROW_AND_HEAD_AXES[self.layout][0]]
        self._check_shapes(pages, rows)
        return {
            "layout": self.layout,
            "keys": self.keys,
            "values": self.values,
            "dtype": _element_type(self.keys.dtype, "cache.keys", self.dtype),
            "page_size": rows,
            "num_pages": pages,
            "num_heads": heads,
            "key_dim": key_dim,
            "value_dim": value_dim,
            "key_scales": self.key_scales,
            "value_scales": self.value_scales,
            **self._strides(),
        }


@dataclass(frozen=True)
class Pool(Descriptor):
    """The caches of several layers, as bytes, on the device or in pinned host memory.

    data: [layers, pages, ...]. The first two strides are free, so a page-first pool is a
        transposed view.
    layers: in its place, one array of [pages, ...] for each layer, all of one geometry.
    page_size: the rows in a page, which only `copy_rows` needs.
    """

    data: Array | None = None
    layers: Sequence[Array] = ()
    page_size: int = 1

    @cached_property
    def _struct(self) -> dict[str, Any]:
        arrays = list(self.layers) if self.data is None else [self.data]
        if not arrays or (self.data is not None and len(self.layers)):
            raise ArgumentError("a pool has either data or layers")
        geometries = {(shape_of(each, "pool"), strides_of(each), each.itemsize) for each in arrays}
        if len(geometries) > 1:
            raise ArgumentError("pool.layers differ in shape, strides or element size")
        shape, strides, size = geometries.pop()
        if self.data is None:
            shape, strides = (len(arrays), *shape), (0, *strides)
        if len(shape) < 2 or shape[0] == 0 or not is_dense(shape[2:], strides[2:]):
            raise ArgumentError(f"pool has shape {list(shape)}; expected layers of dense pages")
        page_bytes = math.prod(shape[2:]) * size
        if self.page_size < 1 or page_bytes % self.page_size:
            raise ArgumentError(f"page_size is {self.page_size}; a page has {page_bytes} bytes")
        return {
            "data": self.data,
            "layers": arrays if self.data is None else None,
            "num_layers": shape[0],
            "page_size": self.page_size,
            "num_pages": shape[1],
            "row_bytes": page_bytes // self.page_size,
            "page_stride": _stride(shape[1], strides[1], "pool") * size,
            "layer_stride": 0
            if self.data is None
            else _stride(shape[0], strides[0], "pool") * size,
        }
