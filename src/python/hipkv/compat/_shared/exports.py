"""For an upstream whose names fill several files."""

from typing import Any


def adopt(namespace: dict[str, Any]) -> None:
    """Makes a package the home of the names in its `__all__`, for help() and pickle."""
    for name in namespace["__all__"]:
        namespace[name].__module__ = namespace["__name__"]
