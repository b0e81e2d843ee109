"""The one rule for which fp8 encoding a tensor holds."""

import functools
import warnings

import torch
from torch import Tensor

from hipkv import DType, device_info
from hipkv._arrays import FRAMEWORK_NAMES, our_name
from hipkv.errors import UnsupportedTypeError


def torch_type(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, FRAMEWORK_NAMES[dtype])
    return found


@functools.cache
def _ask_device() -> DType:
    return device_info().fp8_dtype


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def device_encoding() -> DType:
    """FNUZ on gfx942, and OCP elsewhere."""
    return _ask_device()


@functools.cache
def _warn_once(module: str, encoding: DType) -> None:
    taken, usual = torch_type(encoding), torch_type(_ask_device())
    warnings.warn(
        f"hipkv.compat.{module} reads plain bytes as {taken}, but writers on this GPU fill them "
        f"with {usual}, and the two differ by a factor of 2. To say what a cache holds, pass "
        f"cache.view({usual}) or cache.view({taken}).",
        stacklevel=1,
    )


# A compiler runs this while it traces, so the warning breaks no graph.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _fixed_encoding(module: str, encoding: DType) -> DType:
    if encoding not in (_ask_device(), "fp8_e5m2"):
        _warn_once(module, encoding)
    return encoding


def fp8_encoding(tensor: Tensor, module: str, of_bytes: DType | None = None) -> DType:
    """That of the tensor's fp8 type. Plain bytes hold `of_bytes`, by default the device's."""
    if tensor.dtype.itemsize == 1 and tensor.dtype.is_floating_point:
        typed = our_name(tensor.dtype)
        if typed is None:
            raise UnsupportedTypeError(f"a cache has type {tensor.dtype}; expected e4m3 or e5m2")
        return typed
    encoding: DType = device_encoding() if of_bytes is None else _fixed_encoding(module, of_bytes)
    return encoding


def check_byte_copy(source: Tensor, destination: Tensor, module: str) -> None:
    """A copy keeps the encoding, so plain bytes on one side hold that of the other."""
    typed = [each for each in (source, destination) if each.is_floating_point()]
    if len(typed) == 1:
        _fixed_encoding(module, fp8_encoding(typed[0], module))
    elif typed and source.dtype != destination.dtype:
        raise UnsupportedTypeError(
            f"the output has type {destination.dtype}; expected that of the cache, {source.dtype}"
        )
