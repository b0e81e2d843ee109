"""Each tracer of PyTorch, as a function from (function, tensors) to the graph that it records."""

import copy
import dataclasses
import warnings

import torch
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return self.function(tensors)


def export(function, tensors, strict=False, functional=False):
    shapes = [[torch.export.Dim.AUTO] * tensor.ndim for tensor in tensors]
    program = torch.export.export(
        Module(function), (tensors,), dynamic_shapes=[shapes], strict=strict
    )
    return (program.run_decompositions() if functional else program).module()


def jit_trace(function, tensors):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of each size that becomes a constant
        return torch.jit.trace(function, (tensors,), check_trace=False)


def make_fx(**options):
    return lambda function, tensors: proxy_tensor.make_fx(function, **options)(tensors)


def compile_dynamic(function, tensors):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


TRACERS = {
    "dynamic": compile_dynamic,
    "export": export,
    "strict_export": lambda *args: export(*args, strict=True),
    "functional_export": lambda *args: export(*args, functional=True),
    "jit": jit_trace,
    "make_fx": make_fx(),
    "symbolic_fx": make_fx(tracing_mode="symbolic"),
    "pre_dispatch_fx": make_fx(pre_dispatch=True),
}


def map_tensors(change, value):
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(change, each) for each in value])
    if isinstance(value, dict):
        return {name: map_tensors(change, each) for name, each in value.items()}
    if hasattr(type(value), "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(value)]
        return type(value)(**{name: map_tensors(change, getattr(value, name)) for name in names})
    return value


def traced(tracer, function, *args, **kwargs):
    """Traces a call on copies of its tensors, and then runs the graph on the tensors themselves."""
    found, places = {}, []
    map_tensors(
        lambda tensor: places.append(found.setdefault(id(tensor), (len(found), tensor))[0]),
        (args, kwargs),
    )
    tensors = [tensor for _, tensor in found.values()]

    def call(tensors):
        ordered = iter([tensors[place] for place in places])
        new_args, new_kwargs = map_tensors(lambda _: next(ordered), (args, kwargs))
        return function(*new_args, **new_kwargs)

    def flat_call(tensors):  # a graph must return something
        return (
            tensors[0].new_zeros(1),
            *[each for each in pytree.tree_leaves(call(tensors)) if torch.is_tensor(each)],
        )

    like = call(copy.deepcopy(tensors))
    outputs = iter(TRACERS[tracer](flat_call, copy.deepcopy(tensors))(tensors)[1:])
    return pytree.tree_map_only(torch.Tensor, lambda _: next(outputs), like)
