"""vLLM's writers of pooled keys, and its windows and compressed slots, against plain loops."""

import pytest
import torch

import hipkv
from compat_support import DEVICE_FP8, IS_FNUZ
from hipkv.compat import vllm
from support import assert_near, assert_same_bits, full, hadamard, ints, randn, zero_bytes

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


@pytest.mark.parametrize(
    ("ranks", "expected"), [(1, [-1, 14, -1, 15, -1, -1, -1]), (2, [-1, 12, -1, 13, -1, -1, -1])]
)
def test_compressed_slots(call, ranks, expected):
    """Positions 4 to 7 of one request, a replayed position 1 of another, and padding."""
    own_slots, out = ints([9, 9, 9, 9, -1, 9, 9], torch.int64), full((9,), 7, torch.int64)
    batch = ints([0, 4, 5]), ints([8, 2]), ints([[3], [1]])
    slots = call(vllm.get_compressed_slot_mapping, 7, own_slots, *batch, 4, 2, out, ranks, 4)
    assert (slots.tolist(), out[7:].tolist()) == (expected, [-1, -1])


@pytest.mark.parametrize("has_image", [False, True])
def test_windows(call, has_image):
    pages, positions, requests = [[2, 0, 5], [4, 1, 3]], [7, 8, 9, 1, 2], [0, 0, 0, 1, 1, 9]
    left, right, replay_starts = [0, 6, 0, 0, 0, 0], [0, 1, 0, 1, 0, 0], [0, 1]
    expected = []
    for token in range(1, 5):
        before, after = (max(left[token], 2), right[token]) if has_image else (2, 0)
        request, position = requests[token], positions[token]
        seen = range(max(position - before, replay_starts[request]), position + after + 1)
        expected.append([pages[request][each // 4] * 4 + each % 4 for each in seen])
    expected.append([])
    slots, lengths = full((6, 1, 8), 77), full((6,), 77)
    is_valid = ints([1, 1, 1, 1, 1, 0], torch.bool)
    batch = ints([0, 3, 5]), ints([10, 3]), ints(requests), is_valid, ints(pages)
    arguments = slots, lengths, 3, 8, ints(left), ints(right), *batch, 4, ints(replay_starts)
    options = {"num_tokens": 5, "token_offset": 1, "has_image": has_image}
    call(vllm._COMPUTE_SWA_INDICES_AND_LENS_KERNEL, *arguments, **options)
    assert lengths.tolist() == [*map(len, expected), 77]
    assert slots[:, 0].tolist() == [*(row + [-1] * (8 - len(row)) for row in expected), [77] * 8]
