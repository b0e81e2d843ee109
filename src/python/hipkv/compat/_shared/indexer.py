"""The indexer's cache and scores, in either layout."""

import torch
from torch import Tensor

import hipkv
from hipkv import BlockTable, Cache, DType, IndexerKeys, UnsupportedError
from hipkv._arrays import dtype_of
from hipkv.errors import UnsupportedTypeError
from hipkv.formats import FORMATS

from .encoding import check_byte_copy, fp8_encoding, torch_type
from .rows import copy_where, flat_rows, is_in_sequence, paged
from .views import as_type

_SHUFFLED = hipkv.format_info("indexer_shuffled")
KEY_DIM, TILE = _SHUFFLED.nope_dim, _SHUFFLED.page_size_multiple
_FLAT_FORMATS: dict[int, hipkv.Format] = {KEY_DIM: "indexer", 64: "indexer_64", 32: "indexer_32"}


def _check_width(width: int, name: str) -> None:
    if int(width) not in _FLAT_FORMATS:
        raise UnsupportedError(f"{name} has a width of {width}; expected 32, 64 or 128")


def indexer_cache(
    data: Tensor,
    module: str,
    is_shuffled: bool = False,
    of_bytes: DType | None = None,
    page_size: int | None = None,
    width: int = KEY_DIM,
) -> Cache:
    """`width` is that of the call's keys or query: a row of 68 bytes could be fp4 as well."""

    _check_width(width, "a key")
    if is_shuffled and width != KEY_DIM:
        raise UnsupportedError(f"a key has a width of {width}; shuffled pages need {KEY_DIM}")
    format: hipkv.Format = "indexer_shuffled" if is_shuffled else _FLAT_FORMATS[int(width)]
    data = paged(data, "kv_cache")
    if page_size is not None and data.shape[1] != page_size:
        raise hipkv.ArgumentError(f"the block size is {page_size}; kv_cache has {data.shape[1]}")
    row_bytes = FORMATS[format].row_bytes
    if data.ndim == 3 and data.shape[2] != row_bytes:
        raise UnsupportedError(
            f"kv_cache has rows of {data.shape[2]} bytes; expected {row_bytes}, for fp8 keys "
            f"of {width}"
        )
    if is_shuffled and data.shape[1] % TILE:
        raise UnsupportedError(
            f"kv_cache has pages of {data.shape[1]} rows; shuffled ones need a multiple of {TILE}"
        )
    return Cache(data, format, fp8_encoding(data, module, of_bytes))


def check_group_size(size: int, name: str, width: int = KEY_DIM) -> None:
    if size != width:
        raise UnsupportedError(f"{name} is {size}; expected {width}")


def write_keys(
    cache: Cache, keys: Tensor, slots: Tensor, scale_format: str | None, divisor: float = 0
) -> None:
    scaling = hipkv.Scaling(divisor=divisor, is_power_of_two=scale_format == "ue8m0")
    hipkv.indexer_set(cache, slots[: keys.shape[0]], keys, scaling=scaling)


def quantize_rows(
    rows: Tensor, encoding: DType, is_power_of_two: bool, hadamard: bool = False
) -> tuple[Tensor, Tensor]:
    """Codes of the same shape, and a scale for each 128 elements of the last dimension."""
    codes, scales = hipkv.indexer_quantize(
        rows.reshape(-1, 1, KEY_DIM),
        dtype=encoding,
        hadamard=hadamard,
        scaling=hipkv.Scaling(is_power_of_two=is_power_of_two),
    )
    return codes.view(rows.shape), scales.view(*rows.shape[:-1], rows.shape[-1] // KEY_DIM)


def gather_keys(
    cache: Cache,
    keys: Tensor,
    scales: Tensor,
    table: Tensor,
    indptr: Tensor,
    module: str,
    is_wanted: Tensor | None = None,
) -> None:
    """Copies bytes. `scales` is fp32, or four bytes for each key."""
    rows = keys.shape[0]
    if keys.dtype.itemsize != 1 or keys.ndim != 2:
        raise UnsupportedError(
            f"the keys are {keys.dtype} {list(keys.shape)}; expected rows of bytes"
        )
    check_byte_copy(cache.data, keys, module)
    scales = flat_rows(scales[:rows], "the output of scales")
    if scales.shape[0] != rows or scales.shape[1] * scales.dtype.itemsize != 4:
        raise UnsupportedError(
            f"the scales are {scales.dtype} {list(scales.shape)}; expected 4 bytes for each key"
        )
    found = hipkv.indexer_get(
        cache, sequences=hipkv.Sequences(BlockTable(table), indptr), rows=rows
    )
    is_written = is_in_sequence(indptr, rows) if is_wanted is None else is_wanted
    copy_where(is_written, found.keys, keys)
    copy_where(is_written, as_type(found.scales[:, None], scales.dtype), scales)


def query_encoding(q: Tensor) -> DType:
    _check_width(q.shape[-1], "q")
    encoding = dtype_of(q, "q")
    if encoding not in ("fp8_e4m3", "fp8_e4m3_fnuz"):
        raise UnsupportedTypeError(f"q has type {q.dtype}; expected e4m3")
    return encoding


def _match_keys(q: Tensor, weights: Tensor, encoding: DType | None) -> tuple[Tensor, Tensor]:
    """hipkv multiplies one encoding. Half of every OCP value is exact in FNUZ, but not back."""
    weights = weights[: q.shape[0]].float()
    if query_encoding(q) == encoding:
        return q, weights
    if encoding != "fp8_e4m3_fnuz":
        raise UnsupportedTypeError(f"q has type {q.dtype}; expected that of the keys, {encoding}")
    return (q.float() / 2).to(torch_type(encoding)), weights * 2


def ragged_scores(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    module: str,
    *,
    of_bytes: DType | None = None,
    fill_rest: bool = True,
    spare_columns: int = 0,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    data, scales = kv
    if scales.dtype != torch.float32 or data.shape[-1] != q.shape[-1]:
        raise UnsupportedTypeError(
            f"keys of {data.shape[-1]} have {scales.dtype} scales; "
            f"expected {q.shape[-1]}, as q has, and float32"
        )
    encoding = fp8_encoding(data, module, of_bytes)
    if data.dtype.itemsize == 1:
        data = as_type(data, torch_type(encoding))
    # To hipkv, a negative start empties the row.
    starts, ends = starts[: q.shape[0]].clamp(min=0), ends[: q.shape[0]]
    keys = IndexerKeys(
        data=data, scales=scales.flatten()[: data.shape[0]], starts=starts, ends=ends
    )
    scores: Tensor = hipkv.indexer_scores(
        *_match_keys(q, weights, encoding),
        keys,
        data.shape[0] + spare_columns,
        fill_rest=fill_rest,
        dtype=dtype,
    )
    return scores


def request_lengths(context_lens: Tensor, q: Tensor) -> Tensor:
    """AITER reads one for each request. A longer buffer could pass for one for each query."""
    return context_lens[: q.shape[0]] if context_lens.ndim == 1 else context_lens


def paged_scores(
    q: Tensor,
    cache: Cache,
    weights: Tensor,
    context_lens: Tensor,
    table: Tensor,
    width: int,
    *,
    fill_rest: bool = True,
    requests: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """q: [batch, next_n, heads, width].

    context_lens: [batch, next_n], one for each query; or [batch], for queries that end causally.
    """
    keys = IndexerKeys(
        cache,
        BlockTable(table),
        ends=context_lens.flatten(),
        requests=requests,
        rows_per_request=q.shape[1],
    )
    q, weights = _match_keys(q.flatten(0, 1), weights, cache.dtype)
    scores: Tensor = hipkv.indexer_scores(
        q, weights, keys, width, fill_rest=fill_rest, dtype=dtype, scores=out
    )
    return scores
