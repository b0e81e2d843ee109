"""The MXFP4 indexer against bytes that ml_dtypes makes, and layouts that PyTorch permutes."""

import ml_dtypes
import numpy as np
import pytest
import torch

import hipkv
from hipkv import BlockTable, Cache, IndexerKeys, Pool
from hipkv.compat import deep_gemm, vllm
from support import INF, assert_near, floats, full, indexer_scores, ints, randn, zero_bytes

FORMATS = ["indexer_mxfp4", "indexer_mxfp4_shuffled", "indexer_mxfp4_codes"]


def quantize(rows):
    """Codes, scales and the values that they stand for."""
    groups = rows.double().cpu().numpy().reshape(*rows.shape[:-1], 4, 32)
    exponents = np.ceil(np.log2(np.maximum(abs(groups).max(-1) / 6, 2.0**-126)))[..., None]
    rounded = (groups / 2**exponents).astype(ml_dtypes.float4_e2m1fn)
    nibbles = rounded.view(np.uint8).reshape(rows.shape)
    parts = (
        nibbles[..., ::2] | nibbles[..., 1::2] << 4,
        (exponents[..., 0] + 127).astype(np.uint8),
        (rounded.astype(np.float64) * 2**exponents).reshape(rows.shape),
    )
    return [torch.from_numpy(part).to(rows.device) for part in parts]


def buffers_of(format, codes, scales):
    """Of pages of 64 rows."""
    if format == "indexer_mxfp4_shuffled":
        codes = codes.view(-1, 32, 4, 16).transpose(1, 2)
        scales = scales.view(-1, 32, 2, 2).permute(0, 3, 1, 2)
    elif format == "indexer_mxfp4_codes":
        codes = codes.view(-1, 64, 4, 16).transpose(1, 2)
        scales = scales.view(-1, 4, 16, 4).permute(0, 3, 2, 1)
    parts = [codes.reshape(-1, 4096), scales.reshape(-1, 256)]
    return parts if format == "indexer_mxfp4_codes" else [torch.cat(parts, 1)]


def caches_of(format, buffers):
    apart = Cache(buffers[1], "indexer_mxfp4_scales") if len(buffers) > 1 else None
    return Cache(buffers[0], format), apart


def spread_rows(*shape):
    return randn(*shape, 128) * floats([0.01, 1, 0.3, 4]).repeat_interleave(32).bfloat16()


def test_two_buffers_are_written(call):
    keys, format = spread_rows(64), FORMATS[2]
    buffers = [zero_bytes(1, 4096), zero_bytes(1, 256)]
    cache, apart = caches_of(format, buffers)
    call(hipkv.indexer_set, cache, ints(range(64)), keys, scale_cache=apart)
    assert all(map(torch.equal, buffers, buffers_of(format, *quantize(keys)[:2])))


@pytest.mark.parametrize("format", FORMATS)
def test_each_layout_is_written_moved_read_and_scored(format):
    keys, slots = spread_rows(128), ints(range(128))
    codes, scales, values = quantize(keys)
    expected = buffers_of(format, codes, scales)
    buffers = [torch.zeros_like(each) for each in expected]
    cache, apart = caches_of(format, buffers)
    hipkv.compress(keys, slots, 1, cache=cache, scale_cache=apart, slots=slots.flip(0))
    for pool in (Pool(each) for each in (cache, apart) if each):
        hipkv.copy_rows(pool, slots.flip(0), pool, slots, overlapping=True)
    assert all(map(torch.equal, buffers, expected))
    assert all(
        map(torch.equal, hipkv.indexer_get(cache, slots, scale_cache=apart), (codes, scales))
    )

    heads, weights, query_scales = spread_rows(1, 32), randn(1, 32), zero_bytes(1, 32, 4)
    query = hipkv.indexer_quantize(heads, weights, weight_factor=2, out_scales=query_scales)
    assert all(map(torch.equal, (query.query, query_scales), quantize(heads)[:2]))
    paged = IndexerKeys(cache, BlockTable(ints([[0, 1]])), scale_cache=apart, ends=ints([128]))
    scores = hipkv.indexer_scores(*query, paged, 128, query_scales=query_scales)
    assert_near(scores, indexer_scores(quantize(heads)[2], 2 * weights, values, 1), 1e-4)
    chosen = hipkv.select(*query, paged, 9, query_scales=query_scales, tokens=True)
    assert torch.equal(chosen.tokens, hipkv.topk(scores, 9).indices)


def test_vllms_writers():
    keys, heads, weights = spread_rows(64), spread_rows(2, 3), randn(2, 3)
    no_turn, positions = floats([[1] * 32 + [0] * 32]), full((64,), 0)
    pages, norm = zero_bytes(1, 64, 68), full((128,), 1, torch.bfloat16)
    vllm.indexer_k_norm_rope_store(
        keys.sign(), positions, no_turn, norm * 5, 1e-20, pages, ints(range(64)), 1, True
    )
    assert torch.equal(pages.view(1, -1), *buffers_of(FORMATS[0], *quantize(keys.sign() * 5)[:2]))
    (codes, scales), folded = vllm.fused_indexer_q_rope_quant(
        positions[:2], heads, no_turn, weights, 0.5, 4, True, torch.bfloat16
    )
    assert torch.equal(codes, quantize(heads)[0]) and torch.equal(folded, weights * 2)
    assert torch.equal(scales, quantize(heads)[1].view(torch.int32)[..., 0])


def test_deep_gemms_logits():
    def packed(codes, scales, _):
        return codes.view(torch.int8), scales.view(torch.int32)[..., 0]

    keys, heads, weights = quantize(spread_rows(128)), quantize(spread_rows(2, 4)), randn(2, 4)
    expected = indexer_scores(heads[2], weights, keys[2], 1)
    q, kv, starts, ends = packed(*heads), packed(*keys), ints([0, 19]), ints([128, 100])
    logits = deep_gemm.fp8_fp4_mqa_logits(q, kv, weights.float(), starts, ends)
    assert_near(logits[1, 19:100], expected[1, 19:100], 1e-4)
    cut = deep_gemm.fp8_fp4_mqa_logits(q, kv, weights.float(), starts, ends, 128)
    assert torch.equal(cut[1, :81], logits[1, 19:100])
    blocks = ints([[0, 15], [2, 12]])
    plan = deep_gemm.get_sparse_mqa_logits_metadata(starts, ends, 128, blocks, torch.int8, 8, True)
    sparse = deep_gemm.fp8_fp4_sparse_mqa_logits(q, kv, weights, plan, 2, 8, True)
    assert torch.equal(sparse[1], torch.cat([logits[1, 19:27], logits[1, 99:107]]).bfloat16())

    q, table = (q[0][:, None], q[1][:, None]), ints([[0, 1], [0, 1]])
    pages = buffers_of(FORMATS[0], *keys[:2])[0].view(2, 64, 1, 68)
    logits = deep_gemm.fp8_fp4_paged_mqa_logits(q, pages, weights, ends, table, None, 128)
    assert_near(logits[:, :100], expected[:, :100], 1e-4)
    plan = deep_gemm.get_paged_sparse_mqa_logits_metadata(
        ends, table, ints([0, 0]), 64, blocks, torch.int8, 8
    )
    sparse = deep_gemm.fp8_fp4_paged_sparse_mqa_logits(q, pages, weights, plan, 2, 8)
    listed = torch.cat([logits[1, 16:24], logits[1, 96:100], floats([-INF] * 4)])
    assert torch.equal(sparse[1], listed.bfloat16())
