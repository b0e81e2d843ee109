"""The arrays that each operation changes, which C's types do not tell."""

from collections.abc import Callable
from typing import Any, TypeVar

Operation = TypeVar("Operation", bound=Callable[..., Any])

WRITTEN_PATHS: dict[str, list[str]] = {}


def writes(*paths: str) -> Callable[[Operation], Operation]:
    """Marks a function that is named after its C operation. The paths name that one's fields."""

    def register(operation: Operation) -> Operation:
        WRITTEN_PATHS[operation.__name__] = [*paths, "launch.fault", "launch.workspace"]
        return operation

    return register


def is_written(operation: str, path: str) -> bool:
    return path in WRITTEN_PATHS[operation]
