"""vLLM's writers of pooled keys, against plain loops."""

import pytest
import torch

import hipkv
from compat_support import DEVICE_FP8, IS_FNUZ
from hipkv.compat import vllm
from support import assert_near, assert_same_bits, hadamard, ints, randn, zero_bytes

POOL, RING = 4, 8


def pooled(keys, gates, bias):
    weights = (gates.double() + bias.double()).softmax(-2)
    return hadamard((weights * keys.double()).sum(-2).bfloat16())


def stored(data):
    """The codes and scales of all slots."""
    pages, page_size, _ = data.shape
    page = data.view(pages, -1)
    codes = page[:, : page_size * 128]
    if page_size > 1:
        codes = codes.reshape(-1, 8, 16, 16).transpose(1, 2)
    scales = page[:, page_size * 128 :].contiguous().view(torch.float32)
    return codes.reshape(-1, 128).view(DEVICE_FP8), scales.view(-1)


def assert_holds(codes, scales, expected):
    assert_near(codes.float() * scales[:, None], expected, 0.04)
    least = expected.float().abs().amax(1) / (240 if IS_FNUZ else 448)
    assert scales.tolist() == least.log2().ceil().exp2().tolist()


@pytest.mark.parametrize("page_size", [1, 16])
def test_compress_writes_the_pools_of_its_mask(call, page_size):
    data, bias = zero_bytes(32 // page_size, page_size, 132), randn(POOL, 128).float()
    keys, gates = randn(4, POOL, 128), randn(4, POOL, 128)
    slots, mask = ints([19, 3, -1, 30], torch.int64), ints([1, 0, 1, 1], torch.bool)
    call(vllm.kpool_compress_and_write_cache, data, keys, gates, bias, slots, POOL, 128, mask)
    codes, scales = stored(data)
    assert scales.nonzero().view(-1).tolist() == [19, 30]
    assert_holds(codes.float()[[19, 30]], scales[[19, 30]], pooled(keys, gates, bias)[[0, 3]])


@pytest.mark.parametrize("pools", [0, 3])
def test_compress_returns_keys_without_writing(pools):
    data, bias = zero_bytes(1, 16, 132), randn(POOL, 128).float()
    keys, gates, slots = randn(pools, POOL, 128), randn(pools, POOL, 128), ints([], torch.int64)
    codes, scales = vllm.kpool_compress_and_write_cache(
        data, keys, gates, bias, slots, POOL, return_compressed=True, write_cache=False
    )
    assert (codes.dtype, codes.shape, data.any()) == (DEVICE_FP8, (pools, 128), False)
    if pools:
        assert_holds(codes, scales, pooled(keys, gates, bias))


def test_compress_refuses_what_hipkv_lacks():
    keys, slots = randn(1, POOL, 128), ints([0], torch.int64)
    data, bias = zero_bytes(1, 16, 132), randn(POOL, 128).float()
    with pytest.raises(hipkv.UnsupportedError, match="round_scale"):
        vllm.kpool_compress_and_write_cache(data, keys, keys, bias, slots, POOL, round_scale=False)
    with pytest.raises(hipkv.UnsupportedError, match="slot_score"):
        vllm.kpool_compress_and_write_cache(data, keys, keys.float(), bias, slots, POOL)


def test_seed_keeps_the_last_pool_of_each_request(call):
    tail, keys, gates = randn(3, 2, RING, 128), randn(14, 128), randn(14, 128)
    slots = [2 * RING + position % RING for position in range(10)] + [0, 1, -1, 3 * RING]
    expected = tail.clone()
    for row in (6, 7, 8, 9, 10, 11):
        ring, entry = divmod(slots[row], RING)
        expected[ring, 0, entry], expected[ring, 1, entry] = keys[row], gates[row]
    call(vllm.kpool_seed_tail_cache, tail, keys, gates, ints(slots), POOL)
    assert_same_bits(tail, expected)


def test_decode_finishes_pools_from_the_rings(call):
    data, tail, bias = zero_bytes(2, 16, 132), randn(3, 2, RING, 128), randn(POOL, 128).float()
    keys, gates = randn(3, 3, 128), randn(3, 3, 128)
    positions = [[100_006, 100_007, 100_008], [1, 2, 3], [-1, -1, -1]]
    slots = [[-1, 21, -1], [-1, -1, 4], [-1, -1, -1]]
    tail_slots = [[2 * RING + 6, 2 * RING + 7, 2 * RING], [1, 2, 3], [-1, -1, -1]]
    expected = tail.clone()
    for request in (0, 1):
        for token, slot in enumerate(tail_slots[request]):
            ring, entry = divmod(slot, RING)
            expected[ring, :, entry] = torch.stack([keys[request, token], gates[request, token]])
    update = vllm.kpool_decode_update_and_maybe_write_cache_batched
    call(
        update, data, tail, ints(tail_slots), keys, gates, bias, ints(slots), ints(positions), POOL
    )
    assert_same_bits(tail, expected)
    codes, scales = stored(data)
    assert scales.nonzero().view(-1).tolist() == [4, 21]
    pools = torch.stack([expected[0, :, :POOL], expected[2, :, POOL:]])
    assert_holds(codes.float()[[4, 21]], scales[[4, 21]], pooled(pools[:, 0], pools[:, 1], bias))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_of_one_token_refuses_more():
    def update(data, tail, bias, keys, slots):
        vllm.kpool_decode_update_and_maybe_write_cache_batched(
            data, tail, slots, keys, keys, bias, slots, slots, POOL
        )
        return slots + 1

    fixed = zero_bytes(1, 16, 132), randn(1, 2, RING, 128), randn(POOL, 128).float()
    trace = torch.jit.trace(update, (*fixed, randn(1, 1, 128), ints([[0]])), check_trace=False)
    trace(*fixed, randn(1, 1, 128), ints([[3]]))
    assert fixed[0].any()
    with pytest.raises(RuntimeError, match="trace the function again"):
        trace(*fixed, randn(1, 2, 128), ints([[0, 1]]))
