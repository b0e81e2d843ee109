"""DeepSeek-V4.1's attention layers in plain PyTorch, for one whole sequence and with no pages."""

from typing import NamedTuple

import torch
from torch.nn.functional import rms_norm

from support import DEVICE, INF, attention, indexer_scores, quantize, randn
from v4_support import pool, rotate, v41_page

EPSILON, HEADS, INDEXER_HEADS, BLOCK_SIZE, SOFTMAX_SCALE = 1e-20, 8, 32, 8, 512**-0.5


class Role(NamedTuple):
    """A layer that does not write or select takes the nearest earlier cache or selection."""

    ratio: int
    writes: bool = False
    selects: bool = False


# One of each kind among the model's 40. The writer of ratio 1 also chooses the candidate blocks.
ROLES = [
    Role(0),
    Role(2, writes=True, selects=True),
    Role(2),
    Role(2, writes=True, selects=True),
    Role(1, writes=True, selects=True),
    Role(1),
    Role(1, selects=True),
    Role(1),
]


class Layer:
    """Its weights, and random rows in place of its projections of the tokens."""

    def __init__(self, role, tokens, cos_sin):
        self.role, self.cos_sin, self.sinks = role, cos_sin, randn(HEADS).float()
        self.q, self.window_rows = randn(tokens, HEADS, 512), normed(randn(tokens, 512), randn(512))
        if role.writes:
            self.values, self.gates = randn(2, tokens, 512).float()
            self.row_norm, self.key_norm = randn(512), randn(128)
            self.key_projection = randn(512, 128)
        if role.selects:
            self.query = randn(tokens, INDEXER_HEADS, 128)
            self.weights = randn(tokens, INDEXER_HEADS)


def normed(rows, weight):
    return rms_norm(rows.float(), weight.shape, weight.float(), EPSILON).bfloat16()


def in_584_bytes(rows):
    codes, scales = quantize(rows[:, :448].unflatten(1, (7, 64)), is_power_of_two=True)
    return torch.cat([(codes.float() * scales[..., None]).flatten(1), rows[:, 448:]], 1)


def in_mxfp4(rows):
    groups = rows.double().unflatten(-1, (4, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 6).clamp(min=2.0**-126).log2().ceil().exp2()
    scaled = groups / scales
    spacing = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1, 2))
    return ((scaled / spacing).round() * spacing * scales).flatten(-2)


def stored(rows, format):
    """What a cache gives back."""
    if "v41" in format:
        return v41_page(rows, format)[1]
    return in_584_bytes(rows) if "v4" in format else rows


def window_rows(layer, format):
    return stored(rotate(layer.window_rows, layer.cos_sin), format)


def compressed_rows_and_keys(layer, format):
    ratio = layer.role.ratio
    rows = normed(pool(layer.values, layer.gates, ratio), layer.row_norm)
    keys = normed((rows.double() @ layer.key_projection.double()).bfloat16(), layer.key_norm)
    cos_sin = layer.cos_sin[::ratio]
    rows = rotate(rows, cos_sin, torch.float32 if "v41" in format else torch.bfloat16)
    return stored(rows, format), in_mxfp4(rotate(keys, cos_sin))


def scores(layer, keys, positions):
    query = in_mxfp4(rotate(layer.query[positions], layer.cos_sin[positions]))
    is_seen = torch.arange(len(keys), device=DEVICE) < (positions[:, None] + 1) // layer.role.ratio
    return indexer_scores(query, layer.weights[positions], keys, 1).where(is_seen, -INF)


def block_scores(scores, positions):
    maxima = scores.unflatten(1, (-1, BLOCK_SIZE)).amax(2)
    return maxima.scatter(1, positions[:, None] // BLOCK_SIZE, INF)


def as_mask(indices, width):
    mask = torch.zeros(len(indices), width + 1, dtype=torch.bool, device=DEVICE)
    return mask.scatter(1, indices.long().where(indices >= 0, width), True)[:, :width]


def within(scores, blocks):
    is_listed = as_mask(blocks, scores.shape[1] // BLOCK_SIZE)
    return scores.where(is_listed.repeat_interleave(BLOCK_SIZE, 1), -INF)


def attend(layer, window, width, compressed, chosen, positions):
    """To the last `width` rows of `window`, and to the `chosen` rows of `compressed`."""
    rows, listed = window, positions[:, None] - torch.arange(width, device=DEVICE)
    if layer.role.ratio:
        rows = torch.cat([window, compressed])
        listed = torch.cat([listed, (chosen + len(window)).where(chosen >= 0, -1)], 1)
    cos_sin = layer.cos_sin[positions]
    out = attention(rotate(layer.q[positions], cos_sin), rows, listed, SOFTMAX_SCALE, layer.sinks)
    return rotate(out[0], torch.cat([cos_sin[:, :32], -cos_sin[:, 32:]], 1))
