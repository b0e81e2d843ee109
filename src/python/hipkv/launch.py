"""What every operation shares: launch options, plans and fault records."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import _native
from ._arrays import Array
from .errors import DTypeError


@dataclass(eq=False, kw_only=True)
class Plan:
    """What a call needs: see `plan`."""

    num_kernels: int = 0
    workspace_bytes: int = 0
    kernel: str = ""

    def _set(self, num_kernels: int, workspace_bytes: int, kernel: str) -> None:
        self.num_kernels, self.workspace_bytes, self.kernel = num_kernels, workspace_bytes, kernel


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How to run an operation, on the framework's current device and stream.

    pdl: start while the stream's previous kernel drains; it changes no result.
    fault: one zeroed int64, in which kernels note out-of-range input; see `decode_fault`.
    workspace: a flat array; without it, a call allocates what it needs.
    plan: what `hipkv.plan` sets.
    """

    pdl: bool = False
    fault: Array | None = None
    workspace: Array | None = None
    plan: Plan | None = None


def plan(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """What `operation(*args, **kwargs)` needs. It raises as that would, but launches nothing."""
    answer = Plan()
    launch = kwargs.pop("launch", None) or Launch()
    if not isinstance(launch, Launch):
        raise DTypeError(f"launch is a {type(launch).__name__}; expected a hipkv.Launch")
    launch = Launch(pdl=launch.pdl, fault=launch.fault, workspace=launch.workspace, plan=answer)
    operation(*args, **kwargs, launch=launch)
    return answer


class Fault(NamedTuple):
    kind: str  # "slot", "page", "position", "length" or "request"
    row: int
    column: int


def decode_fault(record: Array) -> Fault | None:
    """The out-of-range input at the lowest row and column, if any. This synchronises."""
    kind, row, column = _native.decode_fault(record.item())
    for name, value in _native.constants.items():
        if kind and value == kind and name.startswith("FAULT_"):
            return Fault(name.removeprefix("FAULT_").lower(), row, column)
    return None
