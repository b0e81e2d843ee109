"""Every hipkv operation as a custom op, for PyTorch's tracers, dispatch modes and subclasses.

The first call that needs this module imports it. Import it yourself before you load an exported
program. torch.ops.hipkv.NAME takes the fields of the argument struct, with descriptors flattened
(`keys_cache_data`), writes its outputs in place and returns nothing. Eager calls on plain tensors
do not pay for the dispatcher.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils._pytree import tree_map_only

from . import _native, _views
from ._arrays import NEGATED, version_bumper
from ._flat import LEAVES, arrays_in, flatten, unflatten
from ._tracers import is_watched
from ._views import LIBRARY
from ._writes import is_written
from .errors import ArgumentError, DTypeError, Error, UnsupportedError
from .launch import Launch

_SCHEMA_TYPES = {
    "Array": "Tensor{}?",
    "Sequence[Array]": "Tensor{}[]",
    "int": "SymInt?",
    "float": "float?",
    "bool": "bool?",
}


def _schema(name: str, shows_writes: bool, result: str = "()") -> str:
    leaves = [(path, _SCHEMA_TYPES.get(annotation, "str?")) for path, annotation in LEAVES[name]]
    leaves += [("bases", "Tensor{}[]"), ("views", "SymInt[]"), ("input_offsets", "int[]")]
    arguments = []
    for i, (path, schema_type) in enumerate(leaves):
        writes = _views.HAS_HOOKS if path == "bases" else is_written(name, path)
        alias = f"(a{i}!)" if shows_writes and writes else ""
        arguments.append(f"{schema_type.format(alias)} {path.replace('.', '_')}")
    return f"({', '.join(arguments)}) -> {result}"


def _arguments(name: str, fields: dict[str, Any], launch: Launch | None) -> list[Any]:
    """`_views` fills in the bases and the views, and `_dynamo` the offsets."""
    return [*flatten(name, fields, launch), [], [], []]


def _written(name: str, arguments: Sequence[Any]) -> list[Any]:
    arrays = arrays_in(name, list(arguments[:-3]))
    return [array for path, array in arrays if is_written(name, path)]


def _with_written_copies(name: str, arguments: Sequence[Any]) -> list[Any]:
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)

    flat = [
        tree_map_only(torch.Tensor, copy, value) if is_written(name, path) else value
        for (path, _), value in zip(LEAVES[name], arguments, strict=False)
    ]
    return [*flat, *arguments[-3:]]


def _check_tensors(name: str, arrays: list[tuple[str, Any]]) -> None:
    for path, array in arrays:
        if not isinstance(array, torch.Tensor):
            raise DTypeError(
                f"hipkv_{name}: {path} is a {type(array).__name__}; expected a PyTorch tensor, "
                "since PyTorch traces or dispatches this call"
            )


def dispatch(name: str, fields: dict[str, Any], launch: Launch | None) -> None:
    """Runs a call that PyTorch must see."""
    arguments = _arguments(name, fields, launch)
    arrays = arrays_in(name, arguments[:-3])
    is_compiling = torch.compiler.is_dynamo_compiling()
    if not is_compiling and not any(isinstance(array, torch.Tensor) for _, array in arrays):
        _native.call(name, fields, launch, True)  # NumPy or CuPy, which no tracer follows
        return
    _check_tensors(name, arrays)
    if launch is not None and launch.plan is not None:
        from ._dynamo import plan_from_shapes

        plan_from_shapes(name, arguments[:-3], launch.plan)
    elif (_views.HAS_HOOKS or not is_compiling) and torch._C._are_functorch_transforms_active():
        raise UnsupportedError(
            f"hipkv_{name}: the call is under a transform of torch.func; expected none, since "
            "hipkv has no gradients and no batching rules"
        )
    elif is_compiling:
        from ._dynamo import guard_shared_inputs, is_in_control_flow

        if is_in_control_flow():
            results = getattr(torch.ops.hipkv, f"pure_{name}").default(*arguments)
            for array, result in zip(_written(name, arguments), results, strict=True):
                array.copy_(result)
        else:
            guard_shared_inputs()
            getattr(torch.ops.hipkv, name).default(*arguments)
    else:
        _dispatch_eagerly(name, arguments)
        # The kernel sees only what a wrapper holds.
        version_bumper()(_written(name, arguments))


def _dispatch_eagerly(name: str, arguments: list[Any]) -> None:
    try:
        getattr(torch.ops.hipkv, f"jit_{name}" if torch._C._is_tracing() else name).default(
            *arguments
        )
    except (RuntimeError, TypeError, AssertionError) as error:
        if isinstance(error, Error) or is_watched():
            raise
        # Such as a DTensor, which asks for a rule for each op.
        raise UnsupportedError(f"hipkv_{name}: a tensor's type refused the op: {error}") from error


def _register(name: str) -> None:
    def kernel(*arguments: Any) -> None:
        _native.call(name, *unflatten(name, _views.restore(*arguments)), True)

    def fake_kernel(*arguments: Any) -> None:
        arrays = arrays_in(name, list(arguments[:-3]))
        for path, array in arrays:
            if array.is_neg():
                raise UnsupportedError(f"hipkv_{name}: {path} {NEGATED}")
            # One meta tensor selects this kernel, which would leave a real output unwritten.
            if array.is_meta != arrays[0][1].is_meta:
                raise ArgumentError(
                    f"hipkv_{name}: {path} is on {array.device}; expected all or none on meta"
                )

    def on_copies(write: Callable[..., None], *arguments: Any) -> list[Any]:
        copied = _with_written_copies(name, arguments)
        write(*copied)
        return _written(name, copied)

    LIBRARY.define(name + _schema(name, shows_writes=True))
    # TorchScript drops a call that writes only lists or constants, unless it knows nothing of it.
    LIBRARY.define(f"jit_{name}{_schema(name, shows_writes=False)}", alias_analysis="CONSERVATIVE")
    for each in (name, f"jit_{name}"):
        LIBRARY.impl(each, kernel, "CompositeExplicitAutograd")
        # PyTorch's own handling of negated views assumes that an op returns what it writes.
        LIBRARY.impl(each, torch.library.fallthrough_kernel, "Negative")
    torch.library.register_fake(f"hipkv::{name}", fake_kernel)
    # PyTorch's control flow fails on a custom op that has optional or listed outputs.
    LIBRARY.define(f"pure_{name}{_schema(name, shows_writes=False, result='Tensor[]')}")
    LIBRARY.impl(f"pure_{name}", functools.partial(on_copies, kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"hipkv::pure_{name}", functools.partial(on_copies, fake_kernel))
    if _views.HAS_HOOKS:
        rule = functools.partial(_views.functionalize, name)
        torch.library.register_torch_dispatch(f"hipkv::{name}", FunctionalTensorMode, rule)


for _name in LEAVES:
    _register(_name)


def _expect(value: torch.Tensor, traced: int) -> None:
    if value.item() != traced:
        raise UnsupportedError("hipkv takes other steps at these sizes; trace the function again")


LIBRARY.define("jit_expect(Tensor value, int traced) -> ()", alias_analysis="CONSERVATIVE")
LIBRARY.impl("jit_expect", _expect, "CompositeExplicitAutograd")


def expect_in_replays(value: torch.Tensor) -> None:
    """Makes the running torch.jit.trace fail wherever this value is another."""
    torch.ops.hipkv.jit_expect(value, int(value.item()))
