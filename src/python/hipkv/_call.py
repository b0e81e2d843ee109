"""The one way from a Python function to its C operation."""

from typing import Any

from . import _native
from ._arrays import Array, Blank, shape_of
from ._tracers import is_in_dynamo as is_tracing
from .errors import DTypeError
from .launch import Launch

FLAGS = _native.constants


def run_traced(name: str, fields: dict[str, Any], launch: Launch | None) -> None:
    from .torch import dispatch

    dispatch(name, fields, launch)


def run(name: str, launch: Launch | None, /, **fields: Any) -> None:
    """Calls hipkv_NAME. The keywords are the fields of its argument struct.

    A call goes through PyTorch's dispatcher only where it must, since that is slow. The native
    module declines it for a wrapped tensor, and for every tracer but Dynamo.
    """
    if is_tracing() or not _native.call(name, fields, launch):
        run_traced(name, fields, launch)


def write_flags(reserved_slot: int | None, sanitize: bool = False) -> int:
    flags = 0 if reserved_slot is None else FLAGS["WRITE_SKIP_RESERVED"]
    return flags | FLAGS["WRITE_SANITIZE"] if sanitize else flags


def flag(name: str, is_set: bool) -> int:
    return FLAGS[name] if is_set else 0


def check_descriptor(value: Any, name: str, expected: type) -> None:
    """For a function that reads it before the native module does."""
    if not isinstance(value, expected):
        raise DTypeError(
            f"{name} is a {type(value).__name__}; expected a hipkv.{expected.__name__}"
        )


class Descriptor:
    """A frozen dataclass that stands for the C struct of its name."""

    @property
    def _struct(self) -> dict[str, Any]:
        """The struct's fields, which the native module reads.

        A pointer is (array, its `geometry`). A class may cache all this in its instance: the
        native module drops that when an array no longer has its geometry.
        """
        return self.__dict__

    def _check_now(self, array: Array, name: str) -> None:
        """So that a mistake shows where it is made. Placeholders and symbolic shapes must wait."""
        if is_tracing() or isinstance(array, Blank) or not hasattr(array, "dtype"):
            return
        if all(type(extent) is int and extent for extent in shape_of(array, name)):
            self._struct  # noqa: B018
