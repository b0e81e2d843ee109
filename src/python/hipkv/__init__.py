"""Paged KV cache and MLA attention kernels, for PyTorch, CuPy and NumPy arrays.

Every operation runs on the framework's current device and stream, takes strided views as they
are, and can be captured in a graph. An output that is left out is allocated; an optional one is
wanted if it is given, or True. `live_count` is one int32 on the device; rows from it on are
padding.
"""

from ._arrays import Array, DType
from ._native import version as __version__
from .attention import (
    Attention,
    Keys,
    dense_mla,
    merge_attention,
    sparse_mla,
    sparse_mla_variants,
    unite_keys,
)
from .block_table import (
    BlockTable,
    PageLists,
    Sequences,
    block_table_transform,
    list_pages,
    split_pages,
)
from .caches import Cache, Scaling
from .candidates import mask_blocks, top_blocks
from .compressor import compress
from .device import (
    DeviceInfo,
    architectures,
    cost_table_path,
    device_info,
    load_cost_table,
    platform,
)
from .errors import ArgumentError, DTypeError, Error, UnsupportedError
from .fixed_shape import (
    check_deepseek_v4_dims,
    check_mla_dims,
    pad_heads,
    padded_heads,
    routes_to_sparse_mla,
    unpad_heads,
)
from .formats import Format, FormatInfo, format_info
from .indexer import (
    IndexerKeys,
    QuantizedKeys,
    QuantizedQuery,
    Selection,
    TopK,
    indexer_get,
    indexer_quantize,
    indexer_scores,
    indexer_set,
    select,
    topk,
)
from .indices import (
    PackedIndices,
    Slots,
    index_to_slot,
    kpool_fit,
    pack_indices,
    row_offsets,
    window_slots,
)
from .kpool import Tokens, kpool_expand, kpool_set
from .kv_cache import KVRows, kv_get, kv_set
from .kv_layouts import KVCache, Layout
from .launch import Fault, Launch, Plan, decode_fault, plan
from .mla_cache import MLARows, mla_convert, mla_get, mla_set, slice_update
from .pool import Pool, copy_pages, copy_rows, zero_pages
from .step import NextStep, SliceTable, SlotMapping, advance_step, slice_table, slot_mapping
from .transforms import Norm, Rotation

__all__ = [
    "ArgumentError",
    "Array",
    "Attention",
    "BlockTable",
    "Cache",
    "DType",
    "DTypeError",
    "DeviceInfo",
    "Error",
    "Fault",
    "Format",
    "FormatInfo",
    "IndexerKeys",
    "KVCache",
    "KVRows",
    "Keys",
    "Launch",
    "Layout",
    "MLARows",
    "NextStep",
    "Norm",
    "PackedIndices",
    "PageLists",
    "Plan",
    "Pool",
    "QuantizedKeys",
    "QuantizedQuery",
    "Rotation",
    "Scaling",
    "Selection",
    "Sequences",
    "SliceTable",
    "SlotMapping",
    "Slots",
    "Tokens",
    "TopK",
    "UnsupportedError",
    "__version__",
    "advance_step",
    "architectures",
    "block_table_transform",
    "check_deepseek_v4_dims",
    "check_mla_dims",
    "compress",
    "copy_pages",
    "copy_rows",
    "cost_table_path",
    "decode_fault",
    "dense_mla",
    "device_info",
    "format_info",
    "index_to_slot",
    "indexer_get",
    "indexer_quantize",
    "indexer_scores",
    "indexer_set",
    "kpool_expand",
    "kpool_fit",
    "kpool_set",
    "kv_get",
    "kv_set",
    "list_pages",
    "load_cost_table",
    "mask_blocks",
    "merge_attention",
    "mla_convert",
    "mla_get",
    "mla_set",
    "pack_indices",
    "pad_heads",
    "padded_heads",
    "plan",
    "platform",
    "routes_to_sparse_mla",
    "row_offsets",
    "select",
    "slice_table",
    "slice_update",
    "slot_mapping",
    "sparse_mla",
    "sparse_mla_variants",
    "split_pages",
    "top_blocks",
    "topk",
    "unite_keys",
    "unpad_heads",
    "window_slots",
    "zero_pages",
]
