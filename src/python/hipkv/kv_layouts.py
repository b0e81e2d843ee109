"""The description of an ordinary cache, in each of its layouts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeAlias

from ._arrays import AnyDType, Array, Blank, is_dense, shape_of, strides_of
from ._call import Descriptor
from .caches import element_type, nested_strides
from .errors import ArgumentError, UnsupportedError, UnsupportedTypeError

Layout: TypeAlias = Literal["nhd", "hnd", "rocm_paged", "shuffled", "combined"]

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
        nhd         [pages, P, H, D]      likewise; or both [slots, H, D]
        hnd         [pages, H, P, D]      likewise
        rocm_paged  [pages, H, D/x, P, x] [pages, H, D, P]
        shuffled    [pages, H, D/x, P, x] [pages, H, P/x, D, x]
        combined    [pages, P, 2H, D]     None

    Keys and values are both dense, or have the same strides. An nhd array may be a transposed hnd
    one, and the reverse. The scales of an fp8 cache are fp32:
    [1], [H], or [pages, H, P], which `kv_set` makes.
    """

    keys: Array
    values: Array | None = None
    layout: Layout = "nhd"
    dtype: AnyDType = None
    key_scales: Array | None = None
    value_scales: Array | None = None

    def __post_init__(self) -> None:
        self._check_now(self.keys, "cache.keys")

    @property
    def head_shape(self) -> tuple[int, int, int]:
        """The heads, the width of a key, and the width of a value."""
        if self.layout not in _ROW_AND_HEAD_AXES:
            raise UnsupportedError(
                f"layout is {self.layout!r}; expected {list(_ROW_AND_HEAD_AXES)}"
            )
        if self.layout in ("rocm_paged", "shuffled"):
            _, heads, pieces, _, x = shape_of(self.keys, "cache.keys", 5)
            rank = 4 if self.layout == "rocm_paged" else 5
            return heads, pieces * x, shape_of(self.values, "cache.values", rank)[rank - 2]
        if self._has_no_pages:
            _, heads, key_dim = self.keys.shape
            return heads, key_dim, shape_of(self.values, "cache.values", 3)[2]
        shape = shape_of(self.keys, "cache.keys", 4)
        if self.layout == "combined":
            return shape[2] // 2, shape[3], shape[3]
        heads = shape[_ROW_AND_HEAD_AXES[self.layout][1]]
        return heads, shape[3], shape_of(self.values, "cache.values", 4)[3]

    @property
    def _has_no_pages(self) -> bool:
        return self.layout == "nhd" and len(shape_of(self.keys, "cache.keys")) == 3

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
            array, shape = getattr(self, name), [pages, *page[self._has_no_pages :]]
            if list(array.shape) != shape:
                raise ArgumentError(f"cache.{name} has shape {list(array.shape)}; expected {shape}")
            if array.dtype != self.keys.dtype:
                raise UnsupportedTypeError(
                    f"cache.{name} has type {array.dtype}; expected that of the keys"
                )

    def _strides(self) -> dict[str, Any]:
        """Of blank arrays, with the layout that their memory has."""
        arrays = [self.keys] if self.values is None else [self.keys, self.values]
        if all(is_dense(array.shape, array.strides) for array in arrays):
            return {"layout": self.layout}
        layout = self.layout
        rows, heads = _ROW_AND_HEAD_AXES[layout]
        names = {0: "page_stride", rows: "row_stride", heads: "head_stride"}
        axes = [0, 1, 2] if rows < 3 else [0, 1]
        if self._has_no_pages:
            names, axes = {0: "page_stride", 1: "head_stride"}, [0, 1]
        elif layout in ("nhd", "hnd") and min(self.keys.shape[1:3]) > 1:
            _, outer, inner, _ = self.keys.strides
            if outer < inner:
                layout, axes = "hnd" if layout == "nhd" else "nhd", [0, 2, 1]
        found = [nested_strides(each.shape, each.strides, axes, "cache") for each in arrays]
        if found[0] != found[-1]:
            raise UnsupportedError(
                f"cache.values has strides {found[-1]}; expected the keys' {found[0]}"
            )
        return {"layout": layout} | {names[i]: step for i, step in zip(axes, found[0], strict=True)}

    @cached_property
    def _struct(self) -> dict[str, Any]:
        keys, values = self.keys, self.values
        blank_values = None if values is None else _blank_of(values, "cache.values")
        fields = _describe(_blank_of(keys, "cache.keys"), blank_values, self.layout, self.dtype)
        return fields | {
            "keys": (keys, fields["keys"]),
            "values": None if values is None else (values, fields["values"]),
            "key_scales": self.key_scales,
            "value_scales": self.value_scales,
        }


def _blank_of(array: Array, name: str) -> Blank:
    shape = shape_of(array, name)
    return Blank(array.dtype, shape, strides_of(array, name))


# hipkv.compat makes a new KVCache for each call, and this would be most of its time.
@lru_cache
def _describe(keys: Blank, values: Blank | None, layout: Layout, dtype: AnyDType) -> dict[str, Any]:
    cache = KVCache(keys, values, layout)
    heads, key_dim, value_dim = cache.head_shape
    pages = keys.shape[0]
    rows = 1 if cache._has_no_pages else keys.shape[_ROW_AND_HEAD_AXES[layout][0]]
    cache._check_shapes(pages, rows)
    return {
        "keys": keys.geometry,
        "values": values and values.geometry,
        "dtype": element_type(keys.dtype, "cache.keys", dtype),
        "page_size": rows,
        "num_pages": pages,
        "num_heads": heads,
        "key_dim": key_dim,
        "value_dim": value_dim,
        **cache._strides(),
    }
