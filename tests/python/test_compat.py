import math

import pytest
import torch

import hipkv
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
    zero_bytes,
)

MORE_TRACERS = ["jit"]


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


def test_tokenspeed_write_mask(call):
    buffer, rows, loc = randn(5, 1, 576), randn(3, 1, 576), ints([4, 1, 0])
    expected = buffer.clone()
    expected[[4, 0]] = rows[::2]
    arguments = buffer, loc, *rows.split(512, -1), None
    call(tokenspeed.set_mla_kv_buffer_triton, *arguments, write_mask=ints([1, 0, 1], torch.bool))
    assert_same_bits(buffer, expected)
    call(tokenspeed.set_mla_kv_buffer_triton, *arguments, write_mask=None)
    assert_same_bits(buffer[loc], rows)
    with pytest.raises(ValueError, match="write_mask"):
        tokenspeed.set_mla_kv_buffer_triton(*arguments, write_mask=ints([1], torch.bool))


def test_tokenspeed_does_not_sanitize_raw_words():
    buffer, words = zero_bytes(2, 1, 6), ints([[[255, 127, 128, 0]]], torch.uint8)
    tokenspeed.set_mla_kv_buffer_triton(buffer, ints([1]), *words.split(2, -1), sanitize=True)
    assert buffer[1, 0].tolist() == [255, 127, 128, 0, 0, 0]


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


def decode(q, cache, indices, **options):
    metadata = flash_mla.get_mla_metadata()
    return flash_mla.flash_mla_with_kvcache(
        q, cache, None, None, 512, *metadata, indices=indices, **options
    )


def test_flash_mla_length_past_the_width_is_the_whole_list(call):
    (data, rows), q, slots = (
        deepseek_cache("deepseek_v32", 4, 4),
        randn(2, 3, 576),
        key_lists(2, 6, 16),
    )
    lengths, expected = ints([7, 2**31 - 1]), attention(q, rows, slots, 0.05)[0]
    arguments = q, rows[:, None], slots[:, None], 0.05
    assert_near(call(flash_mla.flash_mla_sparse_fwd, *arguments, topk_length=lengths)[0], expected)
    cache = data.view(FP8)[:, :, None]
    out, _ = call(
        decode,
        q[:, None],
        cache,
        slots[:, None, :4],
        softmax_scale=0.05,
        is_fp8_kvcache=True,
        topk_length=lengths,
        extra_k_cache=cache,
        extra_indices_in_kvcache=slots[:, None, 4:],
        extra_topk_length=lengths,
    )
    assert_near(out[:, 0], expected)


def test_flash_mla_prefill_writes_out(call):
    q, kv, slots, wider = randn(2, 3, 576), randn(8, 576), key_lists(2, 4, 8), randn(2, 5, 512)
    out, rest = wider[:, :3], wider[:, 3:].clone()
    result = call(flash_mla.flash_mla_sparse_fwd, q, kv[:, None], slots[:, None], 0.05, out=out)
    assert result[0] is out
    assert_near(out, attention(q, kv, slots, 0.05)[0])
    assert_same_bits(wider[:, 3:], rest)


@pytest.mark.parametrize("is_dense", [True, False])
def test_flash_mla_decodes_a_bf16_cache_into_out(call, is_dense):
    q, cache, slots = randn(2, 2, 3, 576), randn(4, 4, 1, 576), key_lists(4, 6, 16)
    out = randn(2, 2, 3, 512) if is_dense else randn(2, 2, 3, 512).transpose(0, 1)
    result, lse = call(decode, q, cache, slots.view(2, 2, 6), out=out)
    expected = attention(q.flatten(0, 1), cache.view(16, 576), slots, 576**-0.5)
    assert result is out
    assert_near(out.flatten(0, 1), expected[0])
    assert_close(lse.mT.flatten(0, 1), expected[1])


def test_flash_mla_batch_invariance():
    q, cache, slots = randn(3, 1, 2, 576), randn(300, 1, 1, 576), key_lists(3, 300, 300)
    keys = hipkv.Keys(hipkv.Cache(cache[:, 0]), slots[:1])
    alone = hipkv.sparse_mla(q[0], keys, 576**-0.5, batch_invariant=True).out
    assert_same_bits(decode(q, cache, slots[:, None], enable_batch_invariant=True)[0][0], alone)


def test_flash_mla_schedule_has_upstreams_fields():
    schedule, _ = flash_mla.get_mla_metadata()
    assert schedule.tile_scheduler_metadata is schedule.num_splits is schedule.config is None
    assert schedule.have_initialized is False
    given = ints([[0] * 8])
    assert (
        flash_mla.FlashMLASchedMeta(tile_scheduler_metadata=given).tile_scheduler_metadata is given
    )


@pytest.mark.parametrize(("head_dim", "row_bytes"), [(512, 288), (576, 352), (512, 656)])
def test_flash_mla_rows_that_hipkv_lacks_are_unsupported(head_dim, row_bytes):
    q, cache = randn(1, 1, 2, head_dim), zero_bytes(1, 2, 1, row_bytes).view(FP8)
    with pytest.raises(hipkv.UnsupportedError, match=str(row_bytes)):
        decode(q, cache, ints([[[0]]]), is_fp8_kvcache=True)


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
