"""Views of a caller's tensors, which tracers can follow and whose errors name their cause."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hipkv import UnsupportedError


def as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """tensor.view(dtype), which torch.jit.trace would record as a view of another shape."""
    if tensor.dtype == dtype:
        return tensor
    view: Tensor = (
        torch.ops.prims.view_of_dtype(tensor, dtype)
        if torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        else tensor.view(dtype)
    )
    return view


def as_shape(tensor: Tensor, shape: Sequence[int], name: str) -> Tensor:
    """For a tensor that is written, so that a copy would not do."""
    try:
        return tensor.view(shape)
    except RuntimeError as error:
        raise UnsupportedError(
            f"{name} has shape {list(tensor.shape)} and strides {tensor.stride()}; "
            f"expected one that can be viewed as {list(shape)}"
        ) from error
