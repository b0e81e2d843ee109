"""The build and the current device."""

import os
from dataclasses import dataclass

from . import _native
from ._arrays import DType
from .errors import ArgumentError

platform: str = _native.platform
"""What this package was built for: "amd", "nvidia" or "emulator"."""

architectures: tuple[str, ...] = tuple(_native.architectures.split())


@dataclass(frozen=True)
class DeviceInfo:
    device: int
    name: str
    architecture: str
    compute_units: int
    wave_size: int
    shared_memory_bytes: int
    runtime_version: int
    fp8_dtype: DType  # the e4m3 encoding that this chip multiplies fastest


def device_info() -> DeviceInfo:
    """Describes the current device. Raises `Error` if there is none that this build can use."""
    return DeviceInfo(*_native.device_info())


def load_cost_table(path: str | os.PathLike[str] | None) -> None:
    """Gives the current device a table that `hipkv tune` wrote, or with None, the built-in costs.

    Raises `ArgumentError`, and changes nothing, if the table is malformed or is for another device.
    """
    name = None if path is None else os.fsencode(path)
    if name and b"\0" in name:
        raise ArgumentError("load_cost_table: path has a null character")
    _native.load_cost_table(name)


def cost_table_path() -> str | None:
    """The file that the current device's costs came from, or None if they are built in."""
    path = _native.cost_table_path()
    return None if path is None else os.fsdecode(path)
