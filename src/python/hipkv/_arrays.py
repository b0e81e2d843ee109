"""What differs between PyTorch, CuPy and NumPy. A framework is imported only for its own arrays."""

import functools
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from ._native import constants
from ._tracers import SYMBOLIC_TRACE, is_watched
from ._writes import is_written
from .errors import ArgumentError, DTypeError, UnsupportedError, UnsupportedTypeError

Array: TypeAlias = Any
"""A PyTorch tensor, or a CuPy or NumPy array."""

DType: TypeAlias = Literal[
    "bf16", "fp16", "fp32", "fp8_e4m3", "fp8_e4m3_fnuz", "fp8_e5m2", "int32", "int64", "uint8"
]

AnyDType: TypeAlias = Any
"""A DType, or the same type as PyTorch, CuPy or NumPy names it."""

# All three frameworks use these names, the last two through ml_dtypes.
FRAMEWORK_NAMES: dict[DType, str] = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e4m3_fnuz": "float8_e4m3fnuz",
    "fp8_e5m2": "float8_e5m2",
    "int32": "int32",
    "int64": "int64",
    "uint8": "uint8",
}
OUR_NAMES = {theirs: ours for ours, theirs in FRAMEWORK_NAMES.items()}

# Types that NumPy and older PyTorch cannot export travel as integers of their size.
DISGUISES = {"bf16": "int16", "fp8_e4m3": "uint8", "fp8_e4m3_fnuz": "uint8", "fp8_e5m2": "uint8"}


NEGATED = "is a lazily negated view; expected its resolve_neg()"
_NESTED = "has no one shape, as a nested tensor"
ANY_TYPE = -1


def geometry(type_code: int, itemsize: int, shape: Sequence[int], strides: Sequence[int]) -> bytes:
    """All that a descriptor reads from an array, for the native module to check in each call."""
    return struct.pack(f"{2 + 2 * len(shape)}q", type_code, itemsize, *shape, *strides)


class Blank(NamedTuple):
    """An array with no memory, which is all that a plan or a description needs."""

    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return int(self.dtype.itemsize)

    @property
    def geometry(self) -> bytes:
        name = our_name(self.dtype)
        return geometry(constants[name.upper()] if name else 0, self.itemsize, *self[1:])


def is_torch(array: Array) -> bool:
    return hasattr(type(array), "new_empty")


def is_cupy(array: Array) -> bool:
    return type(array).__module__.startswith("cupy")


def our_name(framework_dtype: Any) -> DType | None:
    return OUR_NAMES.get(str(framework_dtype).removeprefix("torch."))


def dtype_name(dtype: AnyDType) -> DType | None:
    """Our name for a `dtype` argument."""
    if dtype is None or (isinstance(dtype, str) and dtype in FRAMEWORK_NAMES):
        return dtype
    name = our_name(dtype.__name__ if isinstance(dtype, type) else dtype)
    if name is None:
        raise UnsupportedTypeError(f"dtype is {dtype!r}; expected one of {list(FRAMEWORK_NAMES)}")
    return name


def dtype_of(array: Array, name: str) -> DType:
    dtype = our_name(array.dtype)
    if dtype is None:
        raise UnsupportedTypeError(f"{name} has type {array.dtype}, which hipkv does not know")
    return dtype


def shape_of(array: Array, name: str, *ranks: int) -> tuple[int, ...]:
    try:
        shape: tuple[int, ...] | None = getattr(array, "shape", None)
    except RuntimeError as error:
        raise UnsupportedError(f"{name} {_NESTED}") from error
    if not isinstance(shape, tuple):
        if hasattr(array, "tracer"):
            raise UnsupportedError(SYMBOLIC_TRACE)
        raise DTypeError(f"{name} is a {type(array).__name__}; expected an array")
    if getattr(array, "is_nested", False):  # a jagged one has a symbol in its shape
        raise UnsupportedError(f"{name} {_NESTED}")
    if ranks and len(shape) not in ranks:
        expected = " or ".join(map(str, ranks))
        raise ArgumentError(f"{name} has {len(shape)} dimensions; expected {expected}")
    return shape


def strides_of(array: Array, name: str) -> tuple[int, ...]:
    """In elements, of an array that a descriptor will point to."""
    if is_torch(array):
        try:
            return tuple(array.stride())
        except RuntimeError as error:
            raise UnsupportedError(f"{name} has no strided memory: {error}") from error
    if isinstance(array, Blank):
        return array.strides
    if any(stride % array.itemsize for stride in array.strides):
        raise UnsupportedError(
            f"{name} has strides of {array.strides} bytes; expected whole elements"
        )
    return tuple(stride // array.itemsize for stride in array.strides)


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    size = 1
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent > 1 and stride != size:
            return 0 in shape
        size *= extent
    return True


def empty(like: Array, shape: Sequence[int], dtype: AnyDType = None) -> Array:
    """Memory from the allocator of like's framework, on its device; by default of its type."""
    dtype = dtype_name(dtype)
    for size in shape:  # min would compare them, and so tie dynamic sizes to each other
        if size < 0:
            raise ArgumentError(
                f"an output would have shape {list(shape)}; expected no negative size"
            )
    if is_torch(like):
        import torch

        try:
            return like.new_empty(shape, dtype=dtype and getattr(torch, FRAMEWORK_NAMES[dtype]))
        except (RuntimeError, TypeError) as error:
            is_plain = kind_of(like.__class__) == 2 and like.layout == torch.strided
            if is_plain or is_watched() or isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            raise UnsupportedError(f"a tensor's type refused to make an output: {error}") from error
    if dtype in DISGUISES:
        import ml_dtypes  # noqa: F401 - it gives NumPy these names
    their_dtype = FRAMEWORK_NAMES[dtype] if dtype else like.dtype
    if is_cupy(like):
        import cupy

        return cupy.empty(shape, dtype=their_dtype)
    if not hasattr(like, "__array_interface__"):
        raise DTypeError(f"hipkv cannot allocate a {type(like).__name__}; pass every output")
    import numpy

    return numpy.empty(shape, dtype=their_dtype)


def output(given: Array, like: Array, shape: Sequence[int], dtype: AnyDType = None) -> Array:
    """An output that the caller may leave to us."""
    return empty(like, shape, dtype) if given is None else given


def sized_output(
    given: Array, like: Array, shape: Sequence[int], dtype: DType | None = None
) -> Array:
    """Likewise, where the C library takes a size from the output and Python has an argument too."""
    if given is not None and tuple(shape_of(given, "the output")) != tuple(shape):
        raise ArgumentError(f"the output has shape {list(given.shape)}; expected {list(shape)}")
    return output(given, like, shape, dtype)


def optional_output(given: Array, like: Array, shape: Sequence[int], dtype: DType) -> Array:
    """An output that is wanted only if it is given, or True."""
    if given is True:
        return empty(like, shape, dtype)
    return None if given is False else given


def gathered_type(is_scaled: bool, cache_dtype: AnyDType) -> DType | None:
    """Of a gather's new outputs. None is the type of the cache's array."""
    return "bf16" if is_scaled or (dtype_name(cache_dtype) or "").startswith("fp8") else None


def gathered_rows(slots: Array | None, rows: int | None, first_output: Array | None) -> int:
    """The C library counts them in `slots`, or else in the first output."""
    if slots is not None:
        count = shape_of(slots, "slots", 1)[0]
    elif first_output is not None:
        count = shape_of(first_output, "the output", 2, 3)[0]
    elif rows is not None:
        return rows
    else:
        raise ArgumentError("slots is missing; expected it, or sequences with rows or outputs")
    if rows is not None and rows != count:
        raise ArgumentError(f"rows is {rows}; expected {count}, as in slots or the output")
    return count


# The native module calls the rest.


@functools.lru_cache
def kind_of(array_type: Any) -> int:
    """0 for others, 1 for Blank, 2 for a tensor, and 3 for one that PyTorch asks for its values."""
    torch: Any = sys.modules.get("torch")
    if not issubclass(array_type, getattr(torch, "Tensor", ())):
        return int(array_type is Blank)
    function = getattr(array_type.__torch_function__, "__func__", array_type.__torch_function__)
    usual = torch.Tensor.__torch_function__.__func__, torch.nn.Parameter.__torch_function__
    is_plain = (
        function in usual and array_type.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )
    return 2 if is_plain else 3


def version_bumper() -> Callable[[list[Array]], object]:
    """Makes autograd refuse a backward pass that saved one of these tensors before."""
    import torch

    bump: Callable[[Any], object] = torch._C._increment_version
    if torch.__version__ >= "2.5":
        return bump
    return lambda tensors: [bump(tensor) for tensor in tensors if not tensor.is_inference()]


# For arrays that lack DLPack's C exchange interface.

_cached_name = functools.cache(our_name)


def export(array: Array, path: str) -> tuple[Any, int]:
    """A DLPack capsule, made without synchronising, and the type that it disguises, or 0."""
    dtype = _cached_name(getattr(array, "dtype", None)) or ""
    disguise = DISGUISES.get(dtype)
    code = constants[dtype.upper()] if disguise else 0
    if is_torch(array):
        import torch

        if disguise and not array.is_neg():
            array = array.detach().view(getattr(torch, disguise))
        return torch.to_dlpack(array), code  # type: ignore[attr-defined]
    operation, argument = path.split(".", 1)
    if hasattr(array, "mask"):
        raise UnsupportedError(f"hipkv_{operation}: {argument} is masked; expected its filled()")
    try:
        return _export_other(array.view(disguise) if disguise else array, operation, argument), code
    except BufferError as error:
        raise UnsupportedError(f"hipkv_{operation}: {argument} cannot be read: {error}") from None


def _export_other(array: Array, operation: str, argument: str) -> Any:
    if is_cupy(array):
        return array.__dlpack__(stream=-1)
    if hasattr(array, "flags") and not array.flags.writeable:
        if is_written(operation, argument):
            raise ArgumentError(f"hipkv_{operation}: {argument} is read-only; expected an output")
        return array.__dlpack__(max_version=(1, 0))
    return array.__dlpack__()


def current_stream(array: Array) -> int:
    if is_torch(array):
        import torch

        return int(torch.cuda.current_stream(array.device).cuda_stream)
    if is_cupy(array):
        import cupy

        return int(cupy.cuda.get_current_stream().ptr)
    return 0
