"""A call's arguments as one flat list, which is how a custom op of PyTorch takes them."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import _call, _native
from ._arrays import dtype_name
from .launch import Launch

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


LEAVES = {name: list(_leaves(fields)) for name, fields in _FIELDS.items()}
"""Of each operation, the path and the annotation of each flat argument."""


def _flatten(field: _Field, value: Any) -> list[Any]:
    if field.annotation == "Sequence[Array]":
        return [[] if value is None else list(value)]
    if not field.members:
        return [dtype_name(value) if field.annotation == "AnyDType" else value]
    if value is not None:
        _call.check_descriptor(value, field.name, field.descriptor)
    flat = []
    for member in field.members:
        flat += _flatten(member, None if value is None else getattr(value, member.name))
    return flat


def flatten(name: str, fields: dict[str, Any], launch: Launch | None) -> list[Any]:
    flat = []
    for field in _FIELDS[name]:
        flat += _flatten(field, launch if field.name == "launch" else fields.get(field.name))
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


def unflatten(name: str, flat: list[Any]) -> tuple[dict[str, Any], Launch | None]:
    fields = _unflatten(_FIELDS[name], iter(flat))
    return fields, fields.pop("launch", None)


def arrays_in(name: str, flat: list[Any]) -> list[tuple[str, Any]]:
    """Each with its path."""
    arrays = []
    for (path, annotation), value in zip(LEAVES[name], flat, strict=True):
        if annotation == "Sequence[Array]":
            arrays += [(path, each) for each in value]
        elif annotation == "Array" and value is not None:
            arrays.append((path, value))
    return arrays
