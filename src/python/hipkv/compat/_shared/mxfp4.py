"""MXFP4 as DeepGEMM takes it: codes in bytes, and a row's four scales in one int32."""

import torch
from torch import Tensor

from hipkv import Cache
from hipkv.errors import UnsupportedTypeError

from .rows import paged
from .views import as_type


def mxfp4_cache(data: Tensor) -> Cache:
    return Cache(paged(data, "kv_cache"), "indexer_mxfp4")


def as_bytes(pair: tuple[Tensor, Tensor], name: str) -> tuple[Tensor, Tensor]:
    """Codes [..., 64] and scales [..., 4]."""
    codes, scales = pair
    if codes.dtype not in (torch.int8, torch.uint8) or scales.dtype != torch.int32:
        raise UnsupportedTypeError(
            f"{name} has {codes.dtype} values and {scales.dtype} scales; "
            "expected MXFP4, in bytes and int32"
        )
    scales = scales.reshape(*codes.shape[:-1], 1).contiguous()
    return as_type(codes, torch.uint8), as_type(scales, torch.uint8)
