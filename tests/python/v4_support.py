"""DeepSeek-V4's rows in plain PyTorch. With `whole` inputs every sum and byte is exact."""

import torch

from compat_support import packed_pages
from support import DEVICE, FP8, as_bytes, floats, ints, quantize

EPSILON = 1e-6
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def whole(*shape, dtype=torch.float32):
    return torch.randint(-9, 10, shape, device=DEVICE).to(dtype)


def paired_gates(tokens, width):
    """In each column, the two tokens of one pair share all the weight of a softmax."""
    ranks = torch.rand(tokens // 2, width, device=DEVICE).argsort(0)
    return ranks.repeat_interleave(2, 0) * -1024.0


def angles(positions):
    turns = torch.rand(positions, 32, device=DEVICE) * 7
    return torch.cat([turns.cos(), turns.sin()], 1)


def pool(values, gates, ratio, overlap=False):
    values, gates = (each.unflatten(0, (-1, ratio)) for each in (values, gates))
    if overlap:
        (old_values, values), (old_gates, gates) = values.chunk(2, -1), gates.chunk(2, -1)
        old_gates = old_gates.roll(1, 0)
        old_gates[0] = -torch.inf
        values, gates = (
            torch.cat([old_values.roll(1, 0), values], 1),
            torch.cat([old_gates, gates], 1),
        )
    return (gates.softmax(1) * values).sum(1)


def rms(rows, weight=1):
    rows = rows.float()
    return rows * (1 / (rows.square().mean(-1, keepdim=True) + EPSILON).sqrt()) * weight


def rotate(rows, cos_sin, dtype=torch.bfloat16):
    """Adjacent pairs of the last 64 elements."""
    rows = rows.float()
    cos, sin = (cos_sin[:, None] if rows.ndim == 3 else cos_sin).chunk(2, -1)
    x, y = rows[..., -64::2], rows[..., -63::2]
    turned = torch.stack([x * cos - y * sin, y * cos + x * sin], -1).flatten(-2)
    return torch.cat([rows[..., :-64], turned], -1).to(dtype)


def v4_page(rows, dtype=FP8, divisor=448):
    """[1, rows, 584]"""
    codes, scales = quantize(rows[:, :448].unflatten(1, (7, 64)), dtype, divisor, True)
    exponents = torch.nn.functional.pad(scales.log2().round() + 127, (0, 1)).byte()
    body = torch.cat([as_bytes(codes).flatten(1), as_bytes(rows[:, 448:])], 1)
    return torch.cat([body.flatten(), exponents.flatten()]).view(1, -1, 584)


def _nearest_e2m1(values):
    """Even codes come first, so that they win a tie."""
    order = ints([0, 2, 4, 6, 1, 3, 5, 7], torch.int64)
    return order[(values.abs()[..., None] - floats(E2M1)[order]).abs().argmin(-1)]


def v41_page(rows, format, dtype=FP8, divisor=448):
    """[1, rows, 528 or 288], and the fp32 rows that those bytes stand for."""
    if "fp4" in format:
        groups = rows.float().unflatten(1, (32, 16))
        stored = (groups.abs().amax(-1) / floats(6)).clamp(2**-9, 448).to(FP8)
        scales = stored.float()
        sizes = _nearest_e2m1(groups / scales[..., None])
        values = floats(E2M1)[sizes].copysign(groups)
        halves = (sizes + 8 * groups.signbit()).flatten(1)
        codes = (halves[:, ::2] + 16 * halves[:, 1::2]).byte()
    else:
        codes, scales = quantize(rows.unflatten(1, (16, 32)), dtype, divisor, True)
        stored, values = (scales.log2().round() + 127).byte(), codes.float()
    parts = [as_bytes(codes).flatten(1), as_bytes(stored)]
    data = torch.cat([each.flatten() for each in parts] if "split" in format else parts, -1)
    return data.view(1, len(rows), -1), (values * scales[..., None]).flatten(1)


def indexer_page(rows, is_shuffled=False):
    """[1, rows, 132]"""
    return packed_pages(*quantize(rows, is_power_of_two=True), len(rows), is_shuffled)
