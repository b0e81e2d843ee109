"""Importing this module makes every hipkv function traceable by torch.compile and torch.export.

It registers torch.ops.hipkv.NAME for each C operation. An op takes the fields of the argument
struct, with descriptors flattened (`keys_cache_data`), writes its outputs in place and returns
nothing. Only traced code goes through the ops, so eager calls do not pay for the dispatcher.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from . import _call, _native
from ._writes import is_written
from .launch import Launch

_SCHEMA_TYPES = {
    "Array": "Tensor{}?",
    "Sequence[Array]": "Tensor{}[]",
    "int": "SymInt?",
    "float": "float?",
    "bool": "bool?",
}
_DESCRIPTORS = {each.__name__.lower(): each for each in _call.Descriptor.__subclasses__()}


class _Field(NamedTuple):
    name: str
    annotation: str
    descriptor: Any = None  # the class that holds `members`
    members: tuple["_Field", ...] = ()


def _describe(name: str, annotation: str) -> _Field:
    """`annotation` is Python's, or the name of a C struct."""
    annotation = annotation.removesuffix(" | None")
    descriptor: Any = _DESCRIPTORS.get(annotation.removeprefix("hipkv_").replace("_", "").lower())
    if descriptor is None:
        return _Field(name, annotation)
    members = tuple(_describe(each.name, str(each.type)) for each in dataclasses.fields(descriptor))
    return _Field(name, annotation, descriptor, members)


_LAUNCH = _Field(
    "launch",
    "Launch",
    Launch,
    (_Field("pdl", "bool"), _Field("fault", "Array"), _Field("workspace", "Array")),
)
_FIELDS = {
    name: (*(_describe(*field) for field in fields.items()), _LAUNCH)
    for name, fields in _native.operations.items()
}


def _leaves(fields: tuple[_Field, ...], prefix: str = "") -> Iterator[tuple[str, str]]:
    for field in fields:
        if field.members:
            yield from _leaves(field.members, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.annotation


def _schema(name: str) -> str:
    arguments = []
    for i, (path, annotation) in enumerate(_leaves(_FIELDS[name])):
        alias = f"(a{i}!)" if is_written(name, path) else ""
        schema_type = _SCHEMA_TYPES.get(annotation, "str?").format(alias)
        arguments.append(f"{schema_type} {path.replace('.', '_')}")
    return f"({', '.join(arguments)}) -> ()"


def _flatten(field: _Field, value: Any) -> list[Any]:
    if field.annotation == "Sequence[Array]":
        return [[] if value is None else list(value)]
    if not field.members:
        return [value]
    flat = []
    for member in field.members:
        flat += _flatten(member, None if value is None else getattr(value, member.name))
    return flat


def _unflatten(fields: tuple[_Field, ...], flat: Iterator[Any]) -> dict[str, Any]:
    values = {}
    for field in fields:
        if field.members:
            members = _unflatten(field.members, flat)
            value = field.descriptor(**members) if members else None
        else:
            value = next(flat)
        if value is not None and not (isinstance(value, list) and not value):
            values[field.name] = value
    return values


def _arguments(name: str, fields: dict[str, Any], launch: Launch | None) -> list[Any]:
    flat = []
    for field in _FIELDS[name]:
        flat += _flatten(field, launch if field.name == "launch" else fields.get(field.name))
    return flat


def _run_traced(name: str, fields: dict[str, Any], launch: Launch | None) -> None:
    getattr(torch.ops.hipkv, name).default(*_arguments(name, fields, launch))


def _register(name: str) -> None:
    def kernel(*flat: Any) -> None:
        fields = _unflatten(_FIELDS[name], iter(flat))
        launch = fields.pop("launch", None)
        _native.call(name, fields, launch)

    torch.library.define(f"hipkv::{name}", _schema(name))
    torch.library.impl(f"hipkv::{name}", "CompositeExplicitAutograd", kernel)
    torch.library.register_fake(f"hipkv::{name}", lambda *flat: None)


for _name in _FIELDS:
    _register(_name)
_call.run_traced = _run_traced
_call.is_tracing = torch.compiler.is_compiling
