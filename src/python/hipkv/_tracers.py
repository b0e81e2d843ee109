"""Whether a tracer or a dispatch mode of PyTorch must see what this thread calls.

torch.compiler.is_compiling would not do: it holds in every thread, and not for every tracer.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from .errors import UnsupportedError

SYMBOLIC_TRACE = (
    "torch.fx.symbolic_trace cannot follow a hipkv call; expected torch.export or make_fx, "
    "or the call in a function under torch.fx.wrap"
)


_compiler: Any = None  # torch.compiler, once it is loaded and can tell whether Dynamo traces


def _finds_compiler() -> bool:
    global _compiler
    if _compiler is None and "torch" in sys.modules:
        compiler = getattr(sys.modules["torch"], "compiler", None)
        _compiler = compiler if hasattr(compiler, "is_dynamo_compiling") else None
    return _compiler is not None


# As torch.compiler.assume_constant_result. Dynamo would walk sys.modules, which imports change.
_finds_compiler._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_in_dynamo() -> bool:
    return _finds_compiler() and _compiler.is_dynamo_compiling()


def hints() -> tuple[Callable[[], Any], ...] | None:
    """For the native module: cheap functions, one of which is true whenever `is_watched` is."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "compiler"):  # which it imports last
        return None
    fx = torch.fx._symbolic_trace
    is_in_fx = getattr(
        fx, "_get_is_fx_tracing", functools.partial(getattr, fx, "_is_fx_tracing_flag")
    )
    return torch._C._len_torch_dispatch_stack, torch._C._is_tracing, is_in_fx


def is_watched() -> bool:
    """By anything but Dynamo, which never runs the call."""
    import torch

    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    # Older releases of torch.fx have one flag for all threads, so only the stack tells.
    frame: Any = sys._getframe()
    while frame and frame.f_code is not torch.fx.Tracer.trace.__code__:
        frame = frame.f_back
    if frame is None:
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if get_proxy_mode() is None:
        raise UnsupportedError(SYMBOLIC_TRACE)
    return True
