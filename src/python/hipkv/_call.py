"""The one way from a Python function to its C operation."""

import sys
from typing import Any

from . import _native
from ._arrays import SYMBOLIC_TRACE
from .errors import UnsupportedError
from .launch import Launch

FLAGS = _native.constants


def is_tracing() -> bool:
    """Whether a tracer or a dispatch mode of PyTorch must see what this thread calls.

    torch.compiler.is_compiling would not do: it holds in every thread, and not for every tracer.
    """
    torch: Any = sys.modules.get("torch")
    compiler = getattr(torch, "compiler", None)
    return compiler is not None and (
        getattr(compiler, "is_dynamo_compiling", bool)()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or _is_in_fx(torch)
    )


def _is_in_fx(torch: Any) -> bool:
    fx = torch.fx._symbolic_trace
    if not (
        fx._is_fx_tracing_flag if hasattr(fx, "_is_fx_tracing_flag") else fx._get_is_fx_tracing()
    ):
        return False
    # Older releases have one flag for all threads, so only the stack tells which is traced.
    frame: Any = sys._getframe()
    while frame and frame.f_code is not torch.fx.Tracer.trace.__code__:
        frame = frame.f_back
    if frame is None:
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if get_proxy_mode() is None:
        raise UnsupportedError(SYMBOLIC_TRACE)
    return True


def run_traced(name: str, fields: dict[str, Any], launch: Launch | None) -> None:
    from .torch import dispatch

    dispatch(name, fields, launch)


def run(name: str, launch: Launch | None, /, **fields: Any) -> None:
    """Calls hipkv_NAME. The keywords are the fields of its argument struct.

    A call goes through PyTorch's dispatcher only where it must, since that is slow.
    """
    if is_tracing() or not _native.call(name, fields, launch):
        run_traced(name, fields, launch)


def write_flags(reserved_slot: int | None, sanitize: bool = False) -> int:
    flags = 0 if reserved_slot is None else FLAGS["WRITE_SKIP_RESERVED"]
    return flags | FLAGS["WRITE_SANITIZE"] if sanitize else flags


def flag(name: str, is_set: bool) -> int:
    return FLAGS[name] if is_set else 0


class Descriptor:
    """A frozen dataclass that stands for the C struct of its name."""

    @property
    def _struct(self) -> dict[str, Any]:
        """The struct's fields, which the native module reads.

        A pointer is (array, geometry_of(array)). A class may cache all this in its instance: the
        native module drops that when an array no longer has its geometry.
        """
        return self.__dict__
