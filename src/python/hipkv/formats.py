"""The geometry of the cache formats, as the C library defines them."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from . import _native
from .errors import ArgumentError, DTypeError, UnsupportedError

Format: TypeAlias = Literal[
    "plain",
    "deepseek_v32",
    "deepseek_v4",
    "indexer",
    "indexer_shuffled",
    "indexer_64",
    "indexer_32",
    "indexer_mxfp4",
    "indexer_mxfp4_shuffled",
    "indexer_mxfp4_codes",
    "indexer_mxfp4_scales",
    "deepseek_v32_no_rope",
    "deepseek_v32_zero_rope",
    "deepseek_v41",
    "deepseek_v41_split",
    "deepseek_v41_fp4",
    "deepseek_v41_fp4_split",
]

_NUMBERS = {
    name.removeprefix("FORMAT_").lower(): number
    for name, number in _native.constants.items()
    if name.startswith("FORMAT_")
}


@dataclass(frozen=True, kw_only=True)
class FormatInfo:
    """The plain format has 0 for its widths and bytes, since each cache chooses its own."""

    name: Format
    family: Literal["mla", "indexer"]
    nope_dim: int
    rope_dim: int
    row_bytes: int  # all that a row takes of its page, with its scales
    scale_bytes_apart: int  # the part of those that lies after the page's rows
    page_size_multiple: int  # a page's rows must be a multiple of this
    page_alignment: int  # the default page stride is a multiple of so many bytes
    page_bytes: int  # the default page stride


def check_format(format: str) -> None:
    if format not in _NUMBERS:
        raise UnsupportedError(f"cache.format is {format!r}; expected one of {' '.join(_NUMBERS)}")


def format_info(format: Format, page_size: int = 0) -> FormatInfo:
    """Describes a format with pages of `page_size` rows. It needs no device.

    It runs on the host, so call it outside a compiled function.
    """
    check_format(format)
    if not hasattr(page_size, "__index__"):
        raise DTypeError(f"page_size is a {type(page_size).__name__}; expected an integer")
    if not 0 <= page_size < 2**31:
        raise ArgumentError(f"page_size is {page_size}; expected 0 to {2**31 - 1}")
    return FormatInfo(**_native.format_info(_NUMBERS[format], page_size))


# Tracers cannot follow a native call, so these are asked once.
FORMATS = {name: FormatInfo(**_native.format_info(number, 0)) for name, number in _NUMBERS.items()}
