"""The build and the current device."""

from dataclasses import dataclass

from . import _native
from ._arrays import DType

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
