import math

import pytest
import torch

from hipkv.compat import aiter, deep_gemm, flash_mla, tokenspeed
from support import (
    FP8,
    INF,
    as_bytes,
    assert_close,
    assert_near,
    assert_same_bits,
    attention,
    deepseek_cache,
    distinct,
    floats,
    indexer_cache,
    indexer_scores,
    ints,
    key_lists,
    randn,
    slots_of,
    up_to,
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_tokenspeed_round_trip(call, dtype):
    buffer, loc = randn(50, 576, dtype=dtype), distinct(7, 50)
    nope, rope = randn(7, 1, 512, dtype=dtype), randn(7, 1, 64, dtype=dtype)
    expected = as_bytes(buffer).clone()
    expected[loc] = torch.cat([as_bytes(nope), as_bytes(rope)], -1)[:, 0]
    call(tokenspeed.set_mla_kv_buffer_triton, buffer, loc, nope, rope, enable_pdl=True)
    assert torch.equal(as_bytes(buffer), expected)
    outputs = torch.empty_like(nope), torch.empty_like(rope)
    call(tokenspeed.get_mla_kv_buffer_triton, buffer, loc, *outputs)
    assert_same_bits(outputs[0], nope)
    assert_same_bits(outputs[1], rope)


def test_tokenspeed_casts_and_sanitizes():
    buffer, source = randn(2, 1, 4, dtype=FP8), floats([[[math.nan, INF, 3, -INF]]]).bfloat16()
    tokenspeed.set_mla_kv_buffer_triton(buffer, ints([1]), *source.split(2, -1), sanitize=True)
    assert buffer[1, 0].tolist() == [0, 448, 3, -448]


def test_flash_mla_prefill(call):
    q, kv, indices = randn(3, 6, 576), randn(20, 1, 576), key_lists(3, 12, 24)
    sinks, lengths = floats([0, 1, -INF, INF, 2, 3]), ints([12, 0, 9])
    out, max_logits, lse = call(
        flash_mla.flash_mla_sparse_fwd, q, kv, indices[:, None], 0.05, 512, sinks, lengths
    )
    expected = attention(q, kv[:, 0], up_to(indices, lengths), 0.05, sinks)
    assert_near(out, expected[0])
    assert_close(lse, expected[1].nan_to_num(neginf=INF))
    assert_close(max_logits, expected[2])


@pytest.mark.parametrize(("format", "queries"), [("deepseek_v32", 1), ("deepseek_v4", 2)])
def test_flash_mla_decode(call, format, queries):
    (data, rows), (extra, extra_rows) = deepseek_cache(format, 4, 4), deepseek_cache(format, 2, 2)
    width = rows.shape[1]
    q, lengths, extra_lengths = randn(2, queries, 3, width), ints([0, 5]), ints([0, 3])
    slots, extra_slots = key_lists(2 * queries, 8, 16), key_lists(2 * queries, 3, 4)
    out, lse = call(
        flash_mla.flash_mla_with_kvcache,
        q,
        data[:, :, None],
        None,
        None,
        512,
        *flash_mla.get_mla_metadata(),
        is_fp8_kvcache=True,
        indices=slots.view(2, queries, 8),
        topk_length=lengths,
        extra_k_cache=extra[:, :, None],
        extra_indices_in_kvcache=extra_slots.view(2, queries, 3),
        extra_topk_length=extra_lengths,
    )
    lists = [
        up_to(slots, lengths.repeat_interleave(queries)),
        up_to(extra_slots + 16, extra_lengths.repeat_interleave(queries)),
    ]
    expected = attention(
        q.flatten(0, 1), torch.cat([rows, extra_rows]), torch.cat(lists, 1), width**-0.5
    )
    assert_near(out, expected[0].view(2, queries, 3, 512))
    assert_close(lse, expected[1].nan_to_num(neginf=INF).view(2, queries, 3).mT)


def test_flash_mla_fails_as_upstream_does():
    q, kv, indices = randn(1, 2, 576), randn(4, 1, 576), ints([[[0]]])
    with pytest.raises(RuntimeError, match="d_v"):
        flash_mla.flash_mla_sparse_fwd(q, kv, indices, 1.0, 256)
    with pytest.raises(RuntimeError, match="slots has type"):
        flash_mla.flash_mla_sparse_fwd(q, kv, indices.float(), 1.0)
    with pytest.raises(AssertionError, match="causal"):
        metadata = flash_mla.get_mla_metadata()
        flash_mla.flash_mla_with_kvcache(
            q, kv, None, None, 512, *metadata, causal=True, indices=indices
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_aiter_decode(call, dtype):
    q, kv, slots = randn(2, 8, 576, dtype=dtype), randn(16, 576, dtype=dtype), key_lists(2, 6, 16)
    o, scale = randn(2, 8, 512), floats(0.5)
    _, lse = call(
        aiter.mla_decode_fwd,
        q,
        kv.view(-1, 1, 1, 576),
        o,
        ints([0, 1, 2]),
        ints([0, 6, 12]),
        slots.flatten(),
        ints([1, 1]),
        1,
        q_scale=scale,
        kv_scale=scale,
        return_lse=True,
    )
    factor = 0.5 if dtype == FP8 else 1
    expected = attention(q.float() * factor, kv.float() * factor, slots, 576**-0.5)
    assert_near(o, expected[0])
    assert_close(lse, expected[1])


def test_aiter_refuses_context_parallelism():
    q, kv, o, indptr = randn(1, 8, 576), randn(1, 1, 1, 576), randn(1, 8, 512), ints([0, 1])
    with pytest.raises(RuntimeError, match="cp_world_size is 2"):
        aiter.mla_decode_fwd(q, kv, o, indptr, indptr, ints([0]), ints([1]), 1, cp_world_size=2)


def test_deep_gemm_ragged(call):
    _, keys, scales = indexer_cache(1, 40)
    q, weights = randn(2, 4, 128, dtype=FP8), randn(2, 4).float()
    logits = call(deep_gemm.fp8_mqa_logits, q, (keys, scales), weights, ints([0, 7]), ints([9, 38]))
    expected = indexer_scores(q, weights, keys, scales)
    for row, (start, end) in enumerate([(0, 9), (7, 38)]):
        assert_near(logits[row, start:end], expected[row, start:end])
        assert (logits[row] == -INF).sum() == 40 - (end - start)


@pytest.mark.parametrize(
    ("context_lens", "ends"), [([20, 9], [19, 20, 8, 9]), ([[5, 20], [9, 9]], [5, 20, 9, 9])]
)
def test_deep_gemm_paged(call, context_lens, ends):
    data, keys, scales = indexer_cache(4, 16)
    q, weights, pages = randn(2, 2, 4, 128, dtype=FP8), randn(4, 4).float(), ints([[3, 0], [1, 2]])
    metadata = deep_gemm.get_paged_mqa_logits_metadata(ints(context_lens), 16, 132)
    logits = call(
        deep_gemm.fp8_paged_mqa_logits,
        q,
        data[:, :, None],
        weights,
        ints(context_lens),
        pages,
        metadata,
        32,
    )
    expected = indexer_scores(q.flatten(0, 1), weights, keys, scales)
    for row, end in enumerate(ends):
        assert_near(logits[row, :end], expected[row, slots_of(pages, 16)[row // 2, :end]])
