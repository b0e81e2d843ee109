"""What the writers can do to a row on its way into a cache."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ._arrays import Array
from ._call import Descriptor


@dataclass(frozen=True)
class Rotation(Descriptor):
    """RoPE on the way into a cache, or into a quantised query.

    pairing: "halves" for GPT-NeoX, "adjacent" for GPT-J and DeepSeek.
    cos_sin: [positions, rope_dim], a position's cosines and then its sines.
    turns_last: the last rope_dim elements of an indexer key or head turn, and not its first.
    """

    pairing: Literal["halves", "adjacent"]
    positions: Array
    cos_sin: Array
    _: KW_ONLY
    turns_last: bool = False


@dataclass(frozen=True)
class Norm(Descriptor):
    """c / sqrt(mean(c * c) + epsilon) * weight + bias, rounded to the row's own type.

    kind: with "rms", c is the row; with "layer", it is the row less its mean.
    """

    kind: Literal["rms", "layer"]
    weight: Array | None
    epsilon: float
    bias: Array | None = None
