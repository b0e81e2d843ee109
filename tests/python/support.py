"""Inputs on this build's device, and plain PyTorch to check results against."""

import itertools

import torch

import hipkv

IS_EMULATOR = hipkv.platform == "emulator"
DEVICE = torch.device("cpu" if IS_EMULATOR else "cuda")
FP8 = torch.float8_e4m3fn
INF = float("inf")


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def floats(values):
    return ints(values, torch.float32)


def indptr_of(lengths, dtype=torch.int32):
    return ints([0, *itertools.accumulate(lengths)], dtype)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def full(shape, value, dtype=torch.int32):
    return torch.full(shape, value, device=DEVICE).to(dtype)


def zero_bytes(*shape):
    return full(shape, 0, torch.uint8)


def distinct(count, bound, dtype=torch.int64):
    return torch.randperm(bound, device=DEVICE)[:count].to(dtype)


def key_lists(rows, width, bound):
    return torch.stack([distinct(width, bound, torch.int32) for _ in range(rows)])


def pinned(tensor):
    return tensor.cpu() if IS_EMULATOR else tensor.cpu().pin_memory()


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(as_bytes(actual), as_bytes(expected))


def assert_near(actual, expected, tolerance=5e-3):
    """Each vector's L2 error is under `tolerance` of its norm."""
    assert actual.shape == expected.shape
    error = (actual.double() - expected.double()).norm(dim=-1)
    assert (error <= tolerance * expected.double().norm(dim=-1)).all()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected.float(), atol=2e-3, rtol=1e-3)


def up_to(slots, lengths):
    return slots.where(torch.arange(slots.shape[-1], device=DEVICE) < lengths[:, None], -1)


def attention(q, rows, slots, scale, sinks=None):
    """(out, lse, max_logit) in fp64, for cache rows [slots, width] and dense slots."""
    keys = rows.double()[slots.long().clamp(0, len(rows) - 1)]
    is_padding = (slots < 0) | (slots >= len(rows))
    logits = (q.double() @ keys.mT * scale).masked_fill(is_padding[:, None], -INF)
    lse = logits.logsumexp(-1)
    total = lse if sinks is None else lse.logaddexp(sinks.double())
    weights = (logits - total[..., None]).exp().nan_to_num(0)
    return weights @ keys[..., :512], lse, logits.amax(-1)


def deepseek_cache(format, pages, page_size):
    """Random bytes of that format, and the bf16 rows that they stand for."""
    width, group = (512, 128) if format == "deepseek_v32" else (448, 64)
    shape = (pages, page_size)
    nope, rope = randn(*shape, width, dtype=FP8), randn(*shape, 64)
    exponents = torch.randint(126, 129, (*shape, 8), device=DEVICE)
    scales = (2.0 ** (exponents - 127))[..., : width // group].float()
    rows = torch.cat([nope.float() * scales.repeat_interleave(group, -1), rope], -1)
    if format == "deepseek_v32":
        data = torch.cat([as_bytes(nope), as_bytes(scales), as_bytes(rope)], -1)
    else:
        body = torch.cat([as_bytes(nope), as_bytes(rope)], -1).flatten(1)
        data = zero_bytes(pages, (page_size * 584 + 575) // 576 * 576)[:, : page_size * 584]
        data.copy_(torch.cat([body, exponents.byte().flatten(1)], -1))
    return data.view(*shape, -1), rows.flatten(0, 1).bfloat16()


def indexer_cache(pages, page_size):
    """Random bytes of the plain indexer format, with their keys and scales."""
    keys = randn(pages, page_size * 128, dtype=FP8)
    scales = torch.rand(pages, page_size, device=DEVICE) + 0.5
    data = torch.cat([as_bytes(keys), as_bytes(scales)], -1).view(pages, page_size, 132)
    return data, keys.view(-1, 128), scales.flatten()


def indexer_scores(query, weights, keys, scales):
    products = (query.double() @ keys.double().T).relu()
    return (products * weights[..., None]).sum(1) * scales


def hadamard(rows):
    matrix = floats([[1]])
    for _ in range(7):
        matrix = torch.kron(floats([[1, 1], [1, -1]]), matrix)
    return (rows.float() @ matrix * 128**-0.5).to(rows.dtype)


def quantize(rows, dtype=FP8, divisor=448, is_power_of_two=False):
    scales = rows.float().abs().amax(-1).clamp(min=1e-4) / floats(divisor)
    if is_power_of_two:
        scales = 2 ** scales.log2().ceil()
    return (rows.float() / scales[..., None]).to(dtype), scales


def slots_of(pages, page_size):
    """[requests, tokens]: every slot of a block table."""
    return (pages[..., None] * page_size + torch.arange(page_size, device=DEVICE)).flatten(-2)


def seen_slots(pages, page_size, lengths, queries, causal=True, window=None):
    """[rows, tokens]: the slots that each query of dense attention sees, and -1."""
    rows = []
    for slots, length, count in zip(slots_of(pages, page_size), lengths, queries, strict=False):
        positions = torch.arange(len(slots), device=DEVICE)
        for end in range(length - count + 1, length + 1) if causal else [length] * count:
            start = 0 if window is None else end - window
            rows.append(slots.where((start <= positions) & (positions < end), -1))
    return torch.stack(rows)
