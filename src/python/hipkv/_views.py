"""Written views in a functionalized graph, in forms that PyTorch compiles rightly.

PyTorch would record a view's offset in the whole storage. That is wrong as soon as the graph runs
on another slice of the storage, such as the next layer of a pool, and no guard notices. So an op
gets `bases`, and in `views` a record for each written tensor: its position among the arguments,
its base's among the bases, its rank, its offset from the base, its shape and its strides.

Inductor also lets an op write only one tensor of a storage in place. It copies the others, and
from the wrong offset. Two small ops keep it from that.
"""

import collections
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops import auto_functionalize
from torch._subclasses import functional_tensor
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ._flat import LEAVES
from ._writes import is_written

HAS_HOOKS = torch.__version__ >= "2.8"
"""Older releases lack what it takes to mend aliased writes, or to see a transform in Dynamo."""

LIBRARY = torch.library.Library("hipkv", "FRAGMENT")
# After this, which does nothing, a tensor counts as a storage of its own.
LIBRARY.define("claim(Tensor(a!) written) -> ()")
LIBRARY.impl("claim", lambda written: None, "CompositeExplicitAutograd")
# A clone that no compiler removes.
LIBRARY.define("dense_copy(Tensor source) -> Tensor")
LIBRARY.impl(
    "dense_copy",
    lambda source: source.new_empty(source.shape).copy_(source),
    "CompositeExplicitAutograd",
)


def _base_of(tensor: Tensor) -> Tensor:
    """PyTorch follows no view back through view(dtype)."""
    base: Tensor | None = auto_functionalize.get_base(tensor)
    return tensor if base is None or base.dtype != tensor.dtype or tensor.is_neg() else base


def _bases_of(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    return {id(base): base for base in map(_base_of, tensors)}


def _storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _may_be_view_of(node: Any, source: Any) -> bool:
    """Once a compiler has removed clones, and all else that changes no value."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    value, given = node.meta.get("val"), source.meta.get("val")
    if not isinstance(value, Tensor) or not isinstance(given, Tensor):
        return False
    is_copy = "empty" not in node.target.name() and value.dtype == given.dtype
    return node.target.is_view or (
        is_copy and statically_known_true(value.numel() == given.numel())
    )


def _may_retype_an_input(tensor: Tensor) -> bool:
    """Inductor 2.13 writes such a tensor in place, even if the graph needs the input unchanged."""
    mode = proxy_tensor.get_proxy_mode()
    inner = functional_tensor.mb_unwrap_functional_tensor(tensor)
    tracked: Any = mode and proxy_tensor.get_proxy_slot(inner, mode.tracer, None)
    pending = [tracked.proxy.node] if tracked else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node.op == "placeholder" and node.meta["val"].dtype != tensor.dtype:
            return True
        sources = {each for each in node.all_input_nodes if _may_be_view_of(node, each)} - seen
        pending += sources
        seen |= sources
    return False


def _needs_copy(tensor: Tensor, sharing: collections.Counter[int]) -> bool:
    """Only for what the graph has given another type. `sharing` counts each storage's bases."""
    if sharing[_storage_of(tensor)] > 1:  # each would be written back whole, over the others
        return True
    base: Any = _base_of(tensor)
    if _may_retype_an_input(base):
        return True
    # Older releases of Inductor copy such a base themselves, from the wrong offset.
    return torch.__version__ < "2.13" and not base.is_base_tensor() and base.storage_offset() != 0


def _with_bases(
    arguments: tuple[Any, ...], positions: list[int], tensors: list[Tensor]
) -> list[Any]:
    *flat, _, _, offsets = arguments
    bases, views = _bases_of(tensors), []
    for position, tensor in zip(positions, tensors, strict=True):
        flat[position] = None if isinstance(arguments[position], Tensor) else []
        base = _base_of(tensor)
        index, offset = list(bases).index(id(base)), tensor.storage_offset() - base.storage_offset()
        views += [position, index, tensor.ndim, offset, *tensor.shape, *tensor.stride()]
    return [*flat, list(bases.values()), views, offsets]


def functionalize(name: str, mode: Any, op: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    """Stands between an op and PyTorch's functionalization, which is `mode`."""
    positions: list[int] = []
    given: list[Tensor] = []
    for position, ((path, _), value) in enumerate(zip(LEAVES[name], arguments, strict=False)):
        if value is not None and is_written(name, path):
            each = [value] if isinstance(value, Tensor) else value
            positions += [position] * len(each)
            given += each

    with mode:
        sharing = collections.Counter(map(_storage_of, _bases_of(given).values()))
        tensors = [
            torch.ops.hipkv.dense_copy(each) if _needs_copy(each, sharing) else each
            for each in given
        ]
        # Inputs of the graph share a storage only underneath.
        seen = set()
        for base in _bases_of(tensors).values():
            if (
                storage := _storage_of(functional_tensor.mb_unwrap_functional_tensor(base))
            ) in seen:
                torch.ops.hipkv.claim(base)
            seen.add(storage)

    if any(_base_of(tensor) is not each for tensor, each in zip(tensors, given, strict=True)):
        arguments = _with_bases(arguments, positions, tensors)
    mode.__torch_dispatch__(op, types, tuple(arguments), keywords)
    with mode:
        for each, tensor in zip(given, tensors, strict=True):
            if tensor is not each:
                each.copy_(tensor)


def restore(*arguments: Any) -> list[Any]:
    """The flat arguments, with the views made again."""
    *flat, bases, views, _ = arguments
    while views:
        position, index, rank, offset, *views = views
        shape, strides, views = views[:rank], views[rank : 2 * rank], views[2 * rank :]
        view = bases[index].as_strided(shape, strides, bases[index].storage_offset() + offset)
        flat[position] = view if flat[position] is None else [*flat[position], view]
    return flat
