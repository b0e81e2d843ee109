"""Copying and zeroing pages or rows of all layers at once. Bytes move as they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar

from ._arrays import ANY_TYPE, Array, dtype_name, geometry, our_name, shape_of, strides_of
from ._call import Descriptor, flag, run
from ._writes import writes
from .caches import Cache, nested_strides, rows_of
from .errors import ArgumentError, DTypeError, UnsupportedError
from .formats import FORMATS, Format
from .launch import Launch


@dataclass(frozen=True)
class Pool(Descriptor):
    """The caches of several layers, as bytes, on the device or in pinned host memory.

    data: a `Cache`, which is one layer; or an array of [layers, pages, ...]. Its first two strides
        are free, so a page-first pool is a transposed view.
    layers: in its place, a `Cache` or an array of [pages, ...] for each layer, all of one geometry.
    page_size: the rows in a page, which `copy_rows` needs unless there is a format.
    format: says that each layer is shaped as the array of such a `Cache`, so that rows move with
        their scales. A `Cache` brings its own.
    """

    data: Array | None = None
    layers: Sequence[Array] = ()
    page_size: int = 1
    _: KW_ONLY
    format: Format | None = None
    # What the rows of each cache hold. It is empty for arrays, which are only bytes.
    _contents: ClassVar[tuple[tuple[str | None, int], ...]] = ()

    def __post_init__(self) -> None:
        """Keeps only the arrays, the format and the contents of caches."""
        given: Any = self.layers if self.data is None else [self.data]
        if (
            not isinstance(given, (list, tuple))
            or not given
            or not issubclass(type(given[0]), Descriptor)
        ):
            return
        if self.data is not None and len(self.layers):
            raise ArgumentError("a pool has either data or layers")
        for cache in given:
            if not isinstance(cache, Cache):
                raise UnsupportedError(
                    f"a pool has a {type(cache).__name__}; expected only Caches, or only arrays"
                )
            shape_of(cache.data, "a pool's cache")
            if cache.format != (self.format or given[0].format):
                raise UnsupportedError(
                    f"a pool has a cache of format {cache.format}; expected one format for all"
                )
        object.__setattr__(self, "format", given[0].format)
        contents = [
            (dtype_name(cache.dtype) or our_name(cache.data.dtype), sum(cache.widths))
            for cache in given
        ]
        object.__setattr__(self, "_contents", tuple(contents))
        object.__setattr__(self, "layers", [cache.data for cache in given])
        object.__setattr__(self, "data", None)

    def _describe_layer(
        self, shape: Sequence[int], strides: Sequence[int], size: int
    ) -> dict[str, Any]:
        if self.format is None:
            page_bytes = math.prod(shape[1:]) * size
            if self.page_size < 1 or page_bytes % self.page_size:
                raise ArgumentError(f"page_size is {self.page_size}; a page has {page_bytes} bytes")
            page_size, row_bytes, row_stride = self.page_size, page_bytes // self.page_size, 0
            (page_stride,) = nested_strides(shape, strides, [0], "pool")
        else:
            if not 2 <= len(shape) <= 4:
                raise ArgumentError(f"a pool's layer has shape {list(shape)}; expected a cache's")
            if self.format != "plain" and size != 1:
                raise DTypeError(
                    f"a pool has elements of {size} bytes; expected 1 in {self.format}"
                )
            _, page_size, width, page_stride, row_stride = rows_of(shape, strides, self.format)
            if self.page_size not in (1, page_size):
                raise ArgumentError(
                    f"page_size is {self.page_size}; expected the cache's, {page_size}"
                )
            row_bytes = width * size
        return {
            "format": self.format,
            "num_pages": shape[0],
            "page_size": page_size,
            "row_bytes": row_bytes,
            # With one page, the default stride would add padding that a layer need not have.
            "page_stride": page_stride * size or page_size * (row_stride * size or row_bytes),
            "row_stride": row_stride * size,
        }

    @cached_property
    def _struct(self) -> dict[str, Any]:
        arrays = list(self.layers) if self.data is None else [self.data]
        if not arrays or (self.data is not None and len(self.layers)):
            raise ArgumentError("a pool has either data or layers")
        geometries = {
            (shape_of(each, "pool"), strides_of(each, "pool"), each.itemsize) for each in arrays
        }
        if len(geometries) > 1:
            raise UnsupportedError("pool.layers differ in shape, strides or element size")
        shape, strides, size = geometries.pop()
        seen = geometry(ANY_TYPE, size, shape, strides)
        if len(shape) < (1 if self.data is None else 2) or (self.data is not None and not shape[0]):
            raise ArgumentError(f"pool has shape {list(shape)}; expected layers of pages")
        if self.data is None:
            listed = self.layers if isinstance(self.layers, list) else arrays
            layers = {"layers": (listed, seen, len(arrays)), "num_layers": len(arrays)}
            return layers | self._describe_layer(shape, strides, size)
        (layer_stride,) = nested_strides(shape[:1], strides[:1], [0], "pool")
        layers = {
            "data": (self.data, seen),
            "num_layers": shape[0],
            "layer_stride": layer_stride * size,
        }
        return layers | self._describe_layer(shape[1:], strides[1:], size)


def _check_contents(source: Pool, destination: Pool) -> None:
    """Refuses caches in which the same bytes mean different values."""
    given, expected = getattr(source, "_contents", ()), getattr(destination, "_contents", ())
    if given == expected:
        return
    for (dtype, width), (to_dtype, to_width) in zip(given, expected, strict=False):
        if (dtype, width) != (to_dtype, to_width) and "uint8" not in (dtype, to_dtype):
            raise UnsupportedError(
                f"source has rows of {width} {dtype}; expected the destination's {to_width} "
                f"{to_dtype}, since a copy converts nothing"
            )


def _has_rows_inside(page: tuple[int, ...], rows: int) -> bool:
    """As in HND, or in ROCm's values: [H, D, P] and [H, P / x, D, x]."""
    is_inside = (
        rows in page[1:-1]
        or (len(page) == 3 and page[2] == rows)
        or (len(page) == 4 and page[1] * page[3] == rows)
    )
    return is_inside and all(math.prod(page[:end]) != rows for end in range(len(page)))


def _width_with_scales_apart(page: tuple[int, ...], rows: int) -> int | None:
    """Of a page of bytes that is shaped as in such a format."""
    for info in FORMATS.values():
        width, alignment = info.row_bytes, info.page_alignment
        padded = -(rows * width // -alignment) * alignment
        fits = math.prod(page) == rows * width or page[-1:] == (width,) or page == (padded,)
        # Narrow and MXFP4 keys are left out, since ordinary rows have their sizes too.
        if info.scale_bytes_apart and fits and width > 128:
            return width
    return None


def _check_whole_rows(pool: Pool, name: str) -> None:
    """Refuses a bare array whose shape shows that a page is not `page_size` rows in a row."""
    if not isinstance(pool, Pool) or pool.format is not None or pool.page_size == 1:
        return
    if pool.data is None and not len(pool.layers):
        return
    array, rows = pool.layers[0] if pool.data is None else pool.data, pool.page_size
    page = tuple(shape_of(array, "pool"))[1 if pool.data is None else 2 :]
    if _has_rows_inside(page, rows):
        raise UnsupportedError(
            f"{name} has pages of shape {list(page)}; expected its {rows} rows outermost"
        )
    page_in_bytes = (*page[:-1], math.prod(page[-1:]) * array.dtype.itemsize)
    if width := _width_with_scales_apart(page_in_bytes, rows):
        raise ArgumentError(
            f"{name} has rows of {width} bytes, as in a format whose scales lie apart from them; "
            "expected a Pool of Caches, or with a format"
        )


@writes("destination.data", "destination.layers")
def copy_pages(
    source: Pool,
    source_pages: Array,
    destination: Pool,
    destination_pages: Array,
    *,
    overlapping: bool = False,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> None:
    """destination[:, destination_pages[i]] = source[:, source_pages[i]].

    The pools may be the same one. Pairs move in no order, so none may read a page that another
    writes, unless `overlapping` is set. Every pair then reads what its source held before the call.
    """
    _check_contents(source, destination)
    run(
        "copy_pages",
        launch,
        flags=flag("COPY_OVERLAPPING", overlapping),
        source=source,
        destination=destination,
        source_pages=source_pages,
        destination_pages=destination_pages,
        live_count=live_count,
    )


@writes("destination.data", "destination.layers")
def copy_rows(
    source: Pool,
    source_slots: Array,
    destination: Pool,
    destination_slots: Array,
    *,
    overlapping: bool = False,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> None:
    """As `copy_pages`, for single rows. The pools may have different page sizes."""
    _check_whole_rows(source, "source")
    if destination is not source:
        _check_whole_rows(destination, "destination")
        _check_contents(source, destination)
    run(
        "copy_rows",
        launch,
        flags=flag("COPY_OVERLAPPING", overlapping),
        source=source,
        destination=destination,
        source_slots=source_slots,
        destination_slots=destination_slots,
        live_count=live_count,
    )


@writes("pool.data", "pool.layers")
def zero_pages(
    pool: Pool,
    pages: Array,
    *,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> None:
    """pool[:, pages[i]] = 0."""
    run("zero_pages", launch, pool=pool, pages=pages, live_count=live_count)
