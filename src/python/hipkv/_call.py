"""The one way from a Python function to its C operation."""

from collections.abc import Callable
from typing import Any

from . import _native
from .launch import Launch

FLAGS = _native.constants

# hipkv.torch sets these, so that a compiler sees custom ops while eager calls skip the dispatcher.
is_tracing: Callable[[], bool] = bool
run_traced: Callable[[str, dict[str, Any], Launch | None], None]


def run(name: str, launch: Launch | None, /, **fields: Any) -> None:
    """Calls hipkv_NAME. The keywords are the fields of its argument struct."""
    if is_tracing():
        run_traced(name, fields, launch)  # noqa: F821
    else:
        _native.call(name, fields, launch)


def write_flags(reserved_slot: int | None, sanitize: bool = False) -> int:
    flags = 0 if reserved_slot is None else FLAGS["WRITE_SKIP_RESERVED"]
    return flags | FLAGS["WRITE_SANITIZE"] if sanitize else flags


def flag(name: str, is_set: bool) -> int:
    return FLAGS[name] if is_set else 0


class Descriptor:
    """A frozen dataclass that stands for the C struct of its name."""

    @property
    def _struct(self) -> dict[str, Any]:
        """The struct's fields, which the native module reads."""
        return self.__dict__
