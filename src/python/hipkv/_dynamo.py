"""What runs while PyTorch traces, and leaves only constants in the graph."""

import collections
import dataclasses
import operator
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._pytree import tree_leaves

from . import _native, _views, errors
from ._arrays import Blank
from ._flat import LEAVES, unflatten
from .launch import Launch, Plan

_CONTROL_FLOW = ("cond", "while_loop", "map_impl", "scan")


def _constant(value: Any, annotation: str) -> Any:
    """Fixes dynamic sizes at their present values."""
    if value is None:
        return None
    if annotation == "Sequence[Array]":
        return [_constant(each, "Array") for each in value]
    if annotation == "Array":
        shape = tuple([operator.index(size) for size in value.shape])
        return value.dtype, shape, tuple([operator.index(step) for step in value.stride()])
    if annotation == "int":
        return operator.index(value)
    return guard_scalar(value) if isinstance(value, (float, torch.SymFloat)) else value


def _blank(value: Any) -> Any:
    if isinstance(value, list):
        return [_blank(each) for each in value]
    return Blank(*value) if isinstance(value, tuple) else value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _plan(name: str, constants: list[Any]) -> tuple[str, str, int, int]:
    """The class and text of an error, which the traced code must raise; or "", and the plan."""
    plan = Plan()
    try:
        fields, launch = unflatten(name, _blank(constants))
        _native.call(name, fields, dataclasses.replace(launch or Launch(), plan=plan), True)
    except errors.Error as error:
        return type(error).__name__, str(error), 0, 0
    return "", plan.kernel, plan.num_kernels, plan.workspace_bytes


def plan_from_shapes(name: str, flat: list[Any], answer: Plan) -> None:
    """As if every tensor were aligned, which can change only the kernel's name."""
    pairs = zip(flat, LEAVES[name], strict=True)
    constants = [_constant(value, annotation) for value, (_, annotation) in pairs]
    error, text, num_kernels, workspace_bytes = _plan(name, constants)
    if error:
        raise getattr(errors, error)(text)
    answer._set(num_kernels, workspace_bytes, text)


def _storage_of(node: torch.fx.Node) -> int | None:
    value: Any = node.meta.get("example_value")
    is_strided = isinstance(value, torch.Tensor) and torch._C._has_storage(value)
    return value.untyped_storage()._cdata if is_strided else None


def _written_storages(call: Any) -> set[int | None]:
    pairs = zip(call.target._schema.arguments, call.args, strict=True)
    written = tree_leaves([value for argument, value in pairs if argument.is_write])
    return {_storage_of(node) for node in written if node is not None} - {None}


def _check_base_can_be_made(tensor: Any) -> None:
    """PyTorch will do the same, and its error would not say why."""
    try:
        with tensor.fake_mode:
            tensor.new_empty(0).set_(tensor.untyped_storage())
    except RuntimeError as error:
        raise errors.UnsupportedError(
            "hipkv writes inputs that interleave, have dynamic shapes, and are detached or made "
            "under torch.inference_mode, which PyTorch cannot compile; expected the tensor that "
            "holds them as the input, dynamic=False, or torch.no_grad"
        ) from error


def _guard_offsets_of(sharing: list[torch.fx.Node]) -> list[int]:
    """Guards those inputs of one storage whose offset the graph will assume, and returns them."""
    tensors = [node.meta["example_value"] for node in sharing]
    interleaved = torch._C._dynamo.guards.compute_overlapping_tensors(tensors, symbolic=True)
    if interleaved and all(tensor._base is None for tensor in tensors):
        _check_base_can_be_made(tensors[0])
    offsets = []
    for i, (node, tensor) in enumerate(zip(sharing, tensors, strict=True)):
        # Among dynamic sizes, an offset of 0 or 1 is a constant; the next graph has a symbol.
        is_assumed = i in interleaved or any(isinstance(n, torch.SymInt) for n in tensor.shape)
        if is_assumed and isinstance(tensor.storage_offset(), int):
            source = node.meta["grapharg"].source
            source = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
            install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
            offsets.append(tensor.storage_offset())
    return offsets


def _guard_offsets(module: torch.fx.GraphModule) -> None:
    inputs = collections.defaultdict(list)
    for node in module.graph.find_nodes(op="placeholder"):
        inputs[_storage_of(node)].append(node)
    for call in module.graph.nodes:
        if getattr(call.target, "namespace", None) == "hipkv":
            written = _written_storages(call)
            groups = [inputs.pop(storage) for storage in list(inputs) if storage in written]
            # The caches of compiled graphs ignore offsets too, unless they are in the graph.
            offsets = [offset for group in groups for offset in _guard_offsets_of(group)]
            call.update_arg(len(call.args) - 1, offsets)
    module.recompile()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def guard_shared_inputs() -> bool:
    """Makes a graph compile again when written inputs that interleave lie at other offsets.

    PyTorch replaces such inputs by views of their common base, at the offsets of the first call.
    """
    output = InstructionTranslator.current_tx().output
    if _views.HAS_HOOKS and _guard_offsets not in output.register_finalizer_fns:
        output.add_graph_finalizer(_guard_offsets)
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_in_control_flow() -> bool:
    """Such as in a branch of torch.cond."""
    tracer: Any = InstructionTranslator.current_tx().output.current_tracer
    while tracer.parent is not None:
        if getattr(tracer.source_target, "__name__", "") in _CONTROL_FLOW:
            return True
        tracer = tracer.parent
    return False
