"""How calls fail. A call that is refused launches nothing."""

from ._native import constants


class Error(RuntimeError):
    """Any failure. By itself: no GPU, no code for this GPU, or a runtime that refused."""


class ArgumentError(Error, ValueError):
    """A wrong shape, value, device or workspace."""


class UnsupportedError(ArgumentError):
    """A call that is meaningful, but past a limit or without a kernel."""


class DTypeError(Error, TypeError):
    """A Python type or element type that the argument cannot have."""


class UnsupportedTypeError(UnsupportedError, DTypeError):
    """An element type that no kernel takes. Callers catch it as either."""


def _type_of(status: int, text: str) -> type[Error]:
    if status == constants["ERROR_UNSUPPORTED"] and " has type " in text:
        return UnsupportedTypeError
    return {
        constants["ERROR_ARGUMENT"]: ArgumentError,
        constants["ERROR_WORKSPACE"]: ArgumentError,
        constants["ERROR_WRONG_DEVICE"]: ArgumentError,
        constants["ERROR_UNSUPPORTED"]: UnsupportedError,
        constants["ERROR_DTYPE"]: DTypeError,
    }.get(status, Error)
