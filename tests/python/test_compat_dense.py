"""FlashMLA's dense decode, and vLLM's fp8 form of it."""

import pytest
import torch

import hipkv
from hipkv.compat import flash_mla
from support import (
    FP8,
    INF,
    assert_close,
    assert_near,
    assert_same_bits,
    attention,
    deepseek_cache,
    distinct,
    floats,
    ints,
    randn,
    seen_slots,
)

MORE_TRACERS = ["jit"]


def decode(q, cache, pages, lengths, head_dim_v=512, **options):
    metadata = flash_mla.get_mla_metadata(lengths, q.shape[1] * q.shape[2], 1)
    return flash_mla.flash_mla_with_kvcache(
        q, cache, pages, lengths, head_dim_v, *metadata, **options
    )


def decode_fp8(q, cache, pages, lengths, **options):
    metadata = flash_mla.get_mla_metadata_dense_fp8(lengths, q.shape[1] * q.shape[2], 1)
    return flash_mla.flash_mla_with_kvcache_fp8(q, cache, pages, lengths, 512, *metadata, **options)


def assert_decodes(result, q, rows, slots, scale):
    out, lse, _ = attention(q.flatten(0, 1), rows.flatten(0, -2), slots, scale)
    assert_near(result[0], out.unflatten(0, q.shape[:2]))
    assert_close(result[1], lse.nan_to_num(neginf=INF).unflatten(0, q.shape[:2]).mT)


@pytest.mark.parametrize("causal", [True, False])
def test_several_queries_and_requests_without_keys(call, causal):
    q, cache, lengths = randn(3, 3, 4, 576), randn(6, 64, 1, 576), [70, 0, 2]
    pages = distinct(6, 6, torch.int32).view(3, 2)
    result = call(decode, q, cache, pages, ints(lengths), causal=causal)
    assert_decodes(result, q, cache, seen_slots(pages, 64, lengths, [3] * 3, causal), 576**-0.5)


@pytest.mark.parametrize("is_dense", [True, False])
def test_fp16_without_rope_into_out(call, is_dense):
    q, cache = randn(2, 2, 3, 512, dtype=torch.half), randn(2, 5, 1, 512, dtype=torch.half)
    out, pages = randn(2, 2, 3, 512, dtype=torch.half), ints([[1], [0]])
    out = out if is_dense else out.transpose(0, 1)
    result = call(decode, q, cache, pages, ints([5, 3]), softmax_scale=0.07, out=out)
    assert result[0] is out
    assert_decodes(result, q, cache, seen_slots(pages, 5, [5, 3], [2, 2], False), 0.07)


def test_rows_of_656_bytes():
    (data, rows), q, pages = (
        deepseek_cache("deepseek_v32", 2, 4),
        randn(1, 2, 3, 576),
        ints([[1, 0]]),
    )
    result = decode(q, data.view(FP8)[:, :, None], pages, ints([7]), is_fp8_kvcache=True)
    assert_decodes(result, q, rows, seen_slots(pages, 4, [7], [2], False), 576**-0.5)


def test_batch_invariance():
    q, cache, lengths = randn(2, 1, 2, 576), randn(10, 64, 1, 576), ints([300, 90])
    arguments = q, cache, ints(range(10)).view(2, 5), lengths
    alone = hipkv.dense_mla(
        q[0],
        hipkv.Cache(cache),
        hipkv.BlockTable(arguments[2]),
        lengths[:1],
        576**-0.5,
        batch_invariant=True,
    )
    assert_same_bits(decode(*arguments, enable_batch_invariant=True)[0][0], alone.out)


@pytest.mark.parametrize("causal", [True, False])
def test_the_fp8_form_scales_queries_keys_and_values(call, causal):
    q, cache = randn(2, 2, 4, 576, dtype=FP8), randn(2, 64, 1, 576, dtype=FP8)
    pages, scales = ints([[1], [0]]), {"descale_q": floats([0.7]), "descale_k": floats([1.3])}
    result = call(decode_fp8, q, cache, pages, ints([40, 1]), causal=causal, **scales)
    assert result[0].dtype == torch.bfloat16
    slots = seen_slots(pages, 64, [40, 1], [2, 2], causal)
    assert_decodes(result, q.double() * 0.7, cache.double() * 1.3, slots, 576**-0.5)


def test_the_fp8_schedule_fits_vllms_buffers():
    schedule, num_splits = flash_mla.get_mla_metadata_dense_fp8(ints([3, 4, 5]), 16, 1)
    assert (schedule.shape, num_splits.shape) == ((1, 8), (4,))
    assert schedule.dtype == num_splits.dtype == torch.int32


@pytest.mark.parametrize(
    ("error", "text", "changes"),
    [
        (AssertionError, "need indices", lambda: {"attn_sink": floats([0, 0])}),
        (AssertionError, "need indices", lambda: {"topk_length": ints([1])}),
        (AssertionError, "block_table", lambda: {"pages": None}),
        (AssertionError, "is_fp8_kvcache", lambda: {"cache": randn(1, 4, 1, 576, dtype=FP8)}),
        (hipkv.UnsupportedError, "one KV head", lambda: {"cache": randn(1, 4, 2, 576)}),
        (hipkv.ArgumentError, "cache_seqlens has shape", lambda: {"lengths": ints([2, 2])}),
        (hipkv.ArgumentError, "out has shape", lambda: {"out": randn(2, 1, 2, 512)}),
        (hipkv.Error, "576", lambda: {"head_dim_v": 576}),
        (hipkv.Error, "256", lambda: {"head_dim_v": 256}),
    ],
)
def test_what_has_no_dense_result_is_refused(error, text, changes):
    arguments = {"q": randn(1, 2, 2, 576), "cache": randn(1, 4, 1, 576)}
    arguments |= {"pages": ints([[0], [0]]), "lengths": ints([2])}
    with pytest.raises(error, match=text):
        decode(**arguments | changes())


def test_the_fp8_form_fails_as_upstream_does():
    q, cache = randn(1, 1, 2, 576, dtype=FP8), randn(1, 4, 1, 576, dtype=FP8)
    tables, scales = (ints([[0]]), ints([2])), {"descale_q": floats([1]), "descale_k": floats([1])}
    with pytest.raises(RuntimeError, match="expected both"):
        decode_fp8(q, cache, *tables)
    with pytest.raises(RuntimeError, match="expected fp8"):
        decode_fp8(q.bfloat16(), cache, *tables, **scales)
    with pytest.raises(RuntimeError, match="rows of 656"):
        decode_fp8(q, randn(1, 4, 1, 656, dtype=FP8), *tables, **scales)
