"""vLLM's windows and compressed slots for DeepSeek-V4."""

import pytest
import torch

from hipkv.compat import vllm
from support import full, ints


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


def test_compressed_slots_have_the_requests_of_the_table(call):
    batch = ints([0, 2, 4, 0, 0, 0]), ints([4, 2, 0, 0, 0]), ints([[3], [5]])
    slots = call(vllm.get_compressed_slot_mapping, 4, full((4,), 9), *batch, 4, 2)
    assert slots.tolist() == [-1, 13, -1, 20]


def test_drafts_see_the_window_and_each_other(call):
    slots, lengths = full((4, 1, 6), 77), full((4,), 77)
    batch = ints([0, 2, 3]), ints([7, 2]), ints([0, 0, 1, 5]), ints([1, 1, 1, 0], torch.bool)
    arguments = slots, lengths, 3, 6, *batch, ints([[2, 0], [4, 1]]), 4
    call(
        vllm._COMPUTE_DSPARK_NONCAUSAL_SWA_INDICES_KERNEL, *arguments, num_tokens=4, token_offset=0
    )
    first = [10, 11, 0, 1, 2, -1]
    assert slots[:, 0].tolist() == [first, first, [16, 17, -1, -1, -1, -1], [-1] * 6]
    assert lengths.tolist() == [5, 5, 2, 0]


def test_all_compressed_rows_of_decode_and_prefill(call):
    buffers = full((3, 256), 77), full((3,), 77), full((3, 256), 77)
    batch = ints([0, 1, 1, 1]), ints([[2, 0], [4, 1]]), 2, ints([5, -1, 6, 7])
    positions = ints([383, 128, 126, 99999], torch.int64)
    slots, lengths, indices = call(
        vllm.build_c128a_topk_metadata, positions, 128, 2, *batch, *buffers, 128
    )
    assert slots.tolist() == [[4, 5, 0] + [-1] * 125, [8] + [-1] * 127]
    assert (lengths.tolist(), indices.tolist()) == ([3, 0], [[-1] * 128, list(range(128))])
    assert (buffers[0][:, 128:] == 77).all() and (buffers[2][2] == 77).all()
