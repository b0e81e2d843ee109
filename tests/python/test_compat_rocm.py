"""The attention and index functions of vLLM's ROCm backends."""

import pytest
import torch

import hipkv
from compat_support import DEVICE_FP8, IS_FNUZ, unpacked
from hipkv.compat import vllm
from support import (
    FP8,
    assert_close,
    assert_near,
    attention,
    deepseek_cache,
    floats,
    full,
    ints,
    key_lists,
    randn,
    up_to,
    zero_bytes,
)

MORE_TRACERS = ["jit"]


@pytest.mark.parametrize(
    ("lengths", "seen"), [([99, 2], [[3, -1, 5, 7], [1, 2]]), (None, [[3, -1, 5], [1, 2, 4, 6]])]
)
def test_prefill_has_upstreams_lengths(call, lengths, seen):
    q, kv, output = randn(2, 3, 576), randn(8, 1, 576), randn(2, 3, 512)
    dense = ints([[3, -1, 5, 7], [1, 2, 4, 6]]), lengths and ints(lengths)
    call(vllm.rocm_sparse_attn_prefill, q, kv, *dense, 0.05, 576, 512, 64, None, output)
    slots = ints([row + [-1] * (4 - len(row)) for row in seen])
    assert_near(output, attention(q, kv[:, 0], slots, 0.05)[0])


@pytest.mark.parametrize(("width", "dtype"), [(448, torch.bfloat16), (512, torch.float32)])
def test_prefill_into_the_nope_part_or_another_type(call, width, dtype):
    q, kv, slots, sinks = randn(2, 3, 512), randn(8, 1, 512), key_lists(2, 4, 8), randn(3)
    output = randn(2, 3, width, dtype=dtype)
    call(vllm.rocm_sparse_attn_prefill, q, kv, slots, None, 0.05, 512, 448, 64, sinks, output)
    assert_near(output, attention(q, kv[:, 0], slots, 0.05, sinks)[0][..., :width])


def test_split_decode(call):
    q, kv, slots, output = randn(2, 3, 512), randn(8, 1, 512), key_lists(2, 4, 8), randn(2, 3, 512)
    ragged = slots.flatten(), ints([0, 4, 7, 7])
    call(vllm.rocm_sparse_attn_decode_bf16, q, kv, 0.05, 512, 512, 0, None, output, *ragged, 4)
    assert_near(output, attention(q, kv[:, 0], up_to(slots, ints([4, 3])), 0.05)[0])


def window_cache():
    """Its bytes hold the device's encoding, in which the same codes may mean half as much."""
    data, rows = deepseek_cache("deepseek_v4", 2, 4)
    codes = data.flatten(1)[:, : 4 * 576].unflatten(1, (4, 576))[..., :448]
    codes.masked_fill_(codes == 0x80, 0)
    rows[:, :448] /= 2 if IS_FNUZ else 1
    return data, rows


@pytest.mark.parametrize("form", ["dense", "ragged", "window only", "aiter"])
def test_deepseek_v4_decode(call, form):
    (window, rows), (extra, extra_rows) = window_cache(), deepseek_cache("deepseek_v4", 3, 2)
    q, output, sinks = randn(2, 3, 512), randn(2, 3, 512), randn(16).float()
    slots, extra_slots = key_lists(2, 4, 8), key_lists(2, 3, 6)
    ragged = slots.flatten(), ints([0, 4, 6]), extra_slots.flatten(), ints([0, 3, 4])
    if form == "aiter":
        names = "extra_kv_buffer", "extra_kv_indices", "extra_kv_indptr"
        keywords = dict(zip(names, (extra, *ragged[2:]), strict=True), attn_sink=sinks[:3])
        call(vllm.triton_sparse_mla_fwd, q, window, output, 0.05, *ragged[1::-1], **keywords)
    else:
        dense = extra_slots[:, None], ints([3, 1]), slots[:, None], ints([9, 2])
        lists = (
            (None, None, slots * 0, None, *ragged) if form == "ragged" else (*dense, *[None] * 4)
        )
        arguments = q, extra, window, form == "window only", *lists, sinks, 0.05, 512, 448, 64
        assert call(vllm.rocm_sparse_attn_decode, *arguments, output) == 0
    extra_lengths = ints([0, 0] if form == "window only" else [3, 1])
    seen = torch.cat([up_to(slots, ints([4, 2])), up_to(extra_slots + 8, extra_lengths)], 1)
    assert_near(output, attention(q, torch.cat([rows, extra_rows]), seen, 0.05, sinks[:3])[0])


def test_triton_attention_to_plain_fp8(call):
    q, kv = randn(2, 3, 576, dtype=DEVICE_FP8), randn(8, 1, 1, 576, dtype=DEVICE_FP8)
    slots, output = key_lists(2, 4, 8), randn(2, 3, 512)
    arguments = q, kv, output, 0.05, ints([0, 4, 8]), slots.flatten()
    scales = {"q_scale": floats(2), "kv_scale": floats(0.25)}
    lse = call(vllm.triton_sparse_mla_fwd, *arguments, **scales, return_lse=True)
    expected = attention(q.float() * 2, kv.float().view(8, 576) / 4, slots, 0.05)
    assert_near(output, expected[0])
    assert_close(lse, expected[1])


def prefill(q_width, kv, out_width, kv_cache_dtype="auto"):
    q, output, dims = randn(1, 2, q_width), randn(1, 2, out_width), (q_width, 512, q_width - 512)
    arguments = q, kv, ints([[0]]), None, 0.05, *dims, None, output
    vllm.rocm_sparse_attn_prefill(*arguments, kv_cache_dtype=kv_cache_dtype)


def decode(**options):
    q, lists = randn(1, 2, 512), (None, None, ints([[0]]), ints([1]), *[None] * 4)
    arguments = q, None, window_cache()[0], True, *lists, None, 0.05, 512, 448, 64, q.clone()
    vllm.rocm_sparse_attn_decode(*arguments, **options)


UNSUPPORTED = {
    "values with RoPE": lambda: prefill(576, randn(1, 1, 576), 576),
    "fp4 rows": lambda: prefill(512, zero_bytes(1, 1, 272), 512, "mxfp4_mla"),
    "656 bytes without RoPE": lambda: prefill(512, zero_bytes(1, 1, 656).view(FP8), 512),
    "inverse RoPE": lambda: decode(inv_rope_positions=ints([0])),
}


@pytest.mark.parametrize("case", UNSUPPORTED)
def test_what_hipkv_lacks_is_unsupported(case):
    with pytest.raises(hipkv.UnsupportedError):
        UNSUPPORTED[case]()


@pytest.mark.parametrize(
    ("num_rows", "expected"), [(-1, [[4, 2**30], [], [9, 1, 0]]), (9, [[4], [], [1, 0]])]
)
def test_dense_to_ragged_closes_holes(call, num_rows, expected):
    indices = ints([[4, -1, 2**30, 7], [1, 2, 3, 4], [9, 1, -1, 0]])
    ragged = call(vllm.build_ragged_indices_from_dense, indices, ints([3, -1, 9]), num_rows)
    assert unpacked(*ragged) == expected


def test_top_k_to_ragged_slots(call):
    indices, table = ints([[0, -1, 5], [1, 2, 3], [-1, 4, -1]]), ints([[7, 2], [3, 1]])
    arguments = indices, ints([0, 0, 1, 1]), table, 4, ints([1, 0, 1, 1], torch.bool)
    *ragged, lengths = call(vllm.compute_global_topk_ragged_indices_and_indptr, *arguments)
    assert (unpacked(*ragged), lengths.tolist()) == ([[28, 9], [], [4]], [2, 0, 1])


def test_prefill_top_k_drops_rows_that_do_not_exist_yet(call):
    batch = ints([0, 1, 1, 1, 1]), ints([0, 1, 5]), ints([30, 6]), ints([1, 1, 1, 0, 1], torch.bool)
    indices = ints([[0, 1, 2], [1, 0, 2], [0, 1, 2], [2, 7, 0]])
    arguments = indices, *batch, ints([[7, 2], [3, 1]]), 2, 2, 4, 1
    assert unpacked(*call(vllm.build_prefill_topk_ragged_indices, *arguments)) == [
        [6],
        [7, 6],
        [],
        [2, 6],
    ]


def test_sparse_lengths(call):
    arguments = ints([9, 0, 3]), ints([0, 2, 3, 6]), 8, 7, 3
    assert call(vllm.generate_sparse_seqlen_triton, *arguments).tolist() == [8, 8, 0, 1, 2, 3, 0]


def test_pools_and_tail(call):
    pools, out = ints([[2, 0], [0, -1]], torch.int64), full((2, 7), 9)
    tokens = call(vllm.expand_pools_and_append_tail, pools, ints([7, 3, 5]), 2)
    assert (tokens.dtype, tokens.tolist()) == (torch.int32, [[4, 5, 0, 1, 6], [0, 1, 2, -1, -1]])
    call(vllm.expand_pools_and_append_tail, pools, ints([6, 2]), 2, seq_len_offset=1, out=out)
    assert out.tolist() == [[*row, -1, -1] for row in tokens.tolist()]
