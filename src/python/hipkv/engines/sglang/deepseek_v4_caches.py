"""The formats of the window and the compressed rows in DeepSeek-V4 and V4.1."""

from typing import Any

import torch
from sglang.kernels.ops.attention.dsv4.kv_layout import KVLayout
from sglang.srt.environ import envs
from torch import Tensor

import hipkv
from hipkv import Cache, Scaling

from .._common import ROW_SCALING

_V41_FORMATS: dict[Any, hipkv.Format] = {
    KVLayout.V41: "deepseek_v41_split",
    KVLayout.V41_FP4: "deepseek_v41_fp4_split",
    KVLayout.V41_NEW: "deepseek_v41",
    KVLayout.V41_FP4_NEW: "deepseek_v41_fp4",
}


def choose_layouts() -> tuple[Any, str]:
    """SGLang ties V4.1's layouts to the GPUs on which its own kernels read them."""
    name = envs.SGLANG_DSV4_KV_LAYOUT.get().lower()
    window = KVLayout.V41 if name == "auto" else KVLayout(name)
    return window, envs.SGLANG_DSV4_COMPRESSED_KV_LAYOUT.get().lower()


def _cache_of(pages: Tensor, layout: Any) -> Cache:
    if layout is KVLayout.V4:
        return Cache(pages, "deepseek_v4", hipkv.device_info().fp8_dtype)
    if layout.is_interleaved:
        pages = pages.unflatten(1, (-1, layout.bytes_per_token))
    dtype: Any = None if layout.is_fp4 else "fp8_e4m3"
    return Cache(pages.view(torch.uint8), _V41_FORMATS[layout], dtype)


def window_cache(pool: Any, layer: int) -> Cache:
    return _cache_of(pool.get_swa_key_buffer_radix(layer), pool.get_swa_key_layout())


def compressed_cache(pool: Any, layer: int) -> Cache:
    return _cache_of(pool.get_extra_key_buffer(layer), pool.get_extra_key_layout(layer))


def scaling_of(cache: Cache) -> Scaling | None:
    return ROW_SCALING if cache.format in ("deepseek_v41", "deepseek_v41_split") else None
