"""The writers and the gather of SGLang's buffers of whole pages."""

import torch
from torch import Tensor

import hipkv
from hipkv import Cache, UnsupportedError
from hipkv.formats import FORMATS

from .._shared.encoding import fp8_encoding
from .._shared.indexer import TILE, check_group_size
from .._shared.rows import flat_rows
from .._shared.views import as_shape, as_type


def _pages_of(buffer: Tensor, page_size: int, format: hipkv.Format) -> Cache:
    """SGLang's buffers are [pages, bytes], in the device's encoding."""
    row_bytes = FORMATS[format].row_bytes
    pages = as_shape(
        buffer[:, : page_size * row_bytes], (buffer.shape[0], page_size, row_bytes), "cache"
    )
    return Cache(pages, format, fp8_encoding(buffer, "sglang"))


def _unfloored_scaling(cache: Cache) -> hipkv.Scaling:
    return hipkv.Scaling(divisor=240 if cache.dtype == "fp8_e4m3_fnuz" else 448, least_amax=1e-8)


def triton_fused_store_flashmla(
    input: Tensor, cache: Tensor, indices: Tensor, page_size: int
) -> None:
    """Quantises rows of 448 + 64 into DeepSeek-V4's format."""
    pages, rows = _pages_of(cache, page_size, "deepseek_v4"), flat_rows(input, "input")
    nope_dim, slots = pages.widths[0], indices[: rows.shape[0]]
    hipkv.mla_set(
        pages, slots, rows[:, :nope_dim], rows[:, nope_dim:], scaling=_unfloored_scaling(pages)
    )


def triton_fused_store_indexer(
    input: Tensor, cache: Tensor, indices: Tensor, page_size: int, *, preshuffle: bool | None = None
) -> None:
    """Quantises indexer keys. Upstream's layout depends on its process, so the caller names it."""
    if preshuffle is None and page_size % TILE == 0:
        raise UnsupportedError(
            "preshuffle is not given; expected SGLang's aiter_can_use_preshuffle_paged_mqa()"
        )
    pages = _pages_of(cache, page_size, "indexer_shuffled" if preshuffle else "indexer")
    keys = flat_rows(input, "input")
    hipkv.indexer_set(pages, indices[: keys.shape[0]], keys, scaling=_unfloored_scaling(pages))


def triton_fused_store_cache(
    input: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    page_size: int,
    type: str,
    preshuffle: bool | None = None,
) -> None:
    """One of the two above, by `type`."""
    if type == "flashmla":
        triton_fused_store_flashmla(input, cache, indices, page_size)
    else:
        triton_fused_store_indexer(input, cache, indices, page_size, preshuffle=preshuffle)


def _get_k_and_s_triton(
    buf: Tensor,
    page_indices: Tensor,
    seq_lens: Tensor,
    seq_len_sum: int,
    max_seq_len: int,
    page_size: int,
    index_head_dim: int,
) -> tuple[Tensor, Tensor]:
    """The bytes of whole sequences of keys, and of their scales, from flat pages."""
    check_group_size(index_head_dim, "index_head_dim")
    indptr = torch.nn.functional.pad(seq_lens.cumsum(0), (1, 0))
    sequences = hipkv.Sequences(hipkv.BlockTable(page_indices), indptr)
    keys, scales = hipkv.indexer_get(
        _pages_of(buf, page_size, "indexer"), sequences=sequences, rows=seq_len_sum
    )
    return as_type(keys, torch.uint8), as_type(scales[:, None], torch.uint8)
