import math

import pytest
import torch

import hipkv
from compat_support import DEVICE_FP8, FNUZ, VLLM_DIVISOR, indexer_pages, packed_pages, sorted_top_k
from hipkv.compat import sglang
from support import (
    FP8,
    INF,
    as_bytes,
    assert_close,
    assert_near,
    assert_same_bits,
    attention,
    deepseek_cache,
    full,
    indexer_scores,
    ints,
    key_lists,
    quantize,
    randn,
    up_to,
    zero_bytes,
)

MORE_TRACERS = ["jit"]


@pytest.mark.parametrize(
    ("options", "written"),
    [({}, [3, 5]), ({"reserved_skip_index": -1}, [3, 0, 5]), ({"reserved_skip_index": 5}, [3, 0])],
)
def test_set_skips_the_reserved_slot(call, options, written):
    buffer, rows, slots = randn(6, 1, 576), randn(3, 1, 576), [3, 0, 5]
    expected = buffer.clone()
    expected[written] = rows[[slots.index(slot) for slot in written]]
    call(sglang.set_mla_kv_buffer_triton, buffer, ints(slots), *rows.split(512, -1), **options)
    assert_same_bits(buffer, expected)


@pytest.mark.parametrize("rope_shape", [None, (2, 1, 0), (0,)])
def test_rows_without_rope_in_pages_that_lie_apart(call, rope_shape):
    pool, nope, slots = randn(3, 2, 4, 1, 576), randn(2, 1, 512), ints([9, 2])
    rope = rope_shape and randn(*rope_shape)
    expected = pool.clone()
    expected[2, 1, 1, :, :512], expected[0, 1, 2, :, :512] = nope
    call(sglang.set_mla_kv_buffer_triton, pool[:, 1], slots, nope, rope)
    assert_same_bits(pool, expected)
    back = torch.empty_like(nope)
    call(sglang.get_mla_kv_buffer_triton, pool[:, 1], slots, back, rope)
    assert_same_bits(back, nope)


@pytest.mark.parametrize(
    ("world", "rank", "row_of_slot"),
    [(1, 0, {3: 1, 1: 2, 4: 3}), (2, 1, {1: 1, 0: 2}), (2, 0, {2: 3})],
)
def test_fp8_writer_keeps_its_ranks_slots(call, world, rank, row_of_slot):
    buffer, rows = zero_bytes(5, 1, 576), randn(4, 1, 576)
    arguments = buffer, ints([0, 3, 1, 4]), *rows.split(512, -1), FNUZ
    call(sglang.set_mla_kv_buffer_triton_fp8_quant, *arguments, dcp_world_size=world, dcp_rank=rank)
    expected = zero_bytes(5, 1, 576)
    expected[list(row_of_slot)] = as_bytes(rows.to(FNUZ))[list(row_of_slot.values())]
    assert_same_bits(buffer, expected)


@pytest.mark.parametrize("scale_ue8m0", [False, True])
def test_rows_of_656_bytes(call, scale_ue8m0):
    rows, buffer, slots = randn(2, 1, 576), zero_bytes(4, 1, 656), ints([3, 1])
    parts = call(sglang.quantize_k_cache_separate, *rows.split(512, -1), scale_ue8m0=scale_ue8m0)
    codes, scales = quantize(rows[..., :512].reshape(2, 4, 128), is_power_of_two=scale_ue8m0)
    expected = torch.cat([as_bytes(codes).flatten(1), as_bytes(scales)], 1)
    assert_same_bits(parts[0][:, 0], expected)
    call(sglang.set_mla_kv_buffer_triton, buffer, slots, *parts)
    back = call(sglang.dequantize_k_cache_paged_dsa, buffer.view(FP8), slots)
    assert_near(back[:, 0, :512], (codes.float() * scales[..., None]).flatten(1))
    assert_same_bits(back[..., 512:], rows[..., 512:])


def cache_and_rows(kind):
    if kind == "656":
        data, rows = deepseek_cache("deepseek_v32", 16, 1)
        return data.view(FP8), rows
    rows = randn(
        16, 512 if kind == "no rope" else 576, dtype=FNUZ if kind == "fp8" else torch.bfloat16
    )
    return rows[:, None], rows


@pytest.mark.parametrize("kind", ["bf16", "fp8", "656", "no rope"])
def test_sparse_attention(call, kind):
    kv, rows = cache_and_rows(kind)
    q, slots, lengths = randn(3, 4, rows.shape[1]), key_lists(3, 6, 16), ints([9, 0, 2])
    arguments = q[..., :512], q[..., 512:], kv, slots[:, None], 0.05
    out, lse = call(sglang.triton_sparse_mla_fwd, *arguments, topk_length=lengths, return_lse=True)
    expected = attention(q, rows, up_to(slots, lengths), 0.05)
    assert_near(out, expected[0][None])
    assert_close(lse, expected[1])
    whole = call(sglang.tilelang_sparse_fwd, q, kv, slots[:, None], 0.05)
    assert_near(whole, attention(q, rows, slots, 0.05)[0][None])


@pytest.mark.parametrize("natural_lse", [False, True])
def test_split_decode_has_a_base_2_lse(call, natural_lse):
    q, kv, slots, lengths = randn(2, 4, 576), randn(16, 576), key_lists(2, 6, 16), ints([4, 0, 6])
    out, lse = call(
        sglang.triton_sparse_mla_decode_splitk,
        *q.split(512, -1),
        kv[:, None],
        slots[:, None],
        0.05,
        return_lse=True,
        lengths=lengths,
        natural_lse=natural_lse,
    )
    expected = attention(q, kv, up_to(slots, lengths[:2]), 0.05)
    assert_near(out, expected[0][None])
    assert_close(lse[0], expected[1][0] * (1 if natural_lse else math.log2(math.e)))
    assert (lse[1] == (-INF if natural_lse else -(2**30))).all()


def test_deepseek_v4_entry_point(call):
    (data, rows), (extra, extra_rows) = (deepseek_cache("deepseek_v4", 2, 4) for _ in range(2))
    q, slots, sinks = randn(2, 1, 3, 512), key_lists(2, 5, 8), randn(3).float()
    keywords = {
        "q": q,
        "k_cache": data.view(FP8)[:, :, None],
        "head_dim_v": 512,
        "block_table": None,
        "softmax_scale": 0.05,
        "indices": slots[:, None],
        "topk_length": ints([5, 2]),
        "attn_sink": sinks,
        "extra_k_cache": extra.view(FP8)[:, :, None],
        "extra_indices_in_kvcache": slots[:, None, :3],
    }
    out, lse = call(sglang.flash_mla_with_kvcache_entrypoint, backend="triton", **keywords)
    lists = torch.cat([up_to(slots, ints([5, 2])), slots[:, :3] + 8], 1)
    expected = attention(q[:, 0], torch.cat([rows, extra_rows]), lists, 0.05, sinks)
    assert_near(out, expected[0][:, None])
    assert_close(lse, expected[1][:, None])
    with pytest.raises(hipkv.UnsupportedError, match="inv_rope"):
        sglang.flash_mla_with_kvcache_entrypoint("aiter_sparse", **keywords, inv_rope=(q, q))


def test_a_buffer_of_several_heads_is_unsupported():
    with pytest.raises(hipkv.UnsupportedError, match="one KV head"):
        sglang.set_mla_kv_buffer_triton(randn(4, 2, 512), ints([1]), randn(1, 1, 512), None)


def test_fp4_rows_are_unsupported():
    arguments = *randn(1, 4, 576).split(512, -1), zero_bytes(4, 1, 400), ints([[[0]]]), 0.05
    with pytest.raises(hipkv.UnsupportedError, match="mxfp4"):
        sglang.triton_sparse_mla_fwd(*arguments, kv_format="mxfp4")


@pytest.mark.parametrize("scale_fmt", [None, "ue8m0"])
def test_act_quant(call, scale_fmt):
    x = randn(2, 3, 256)
    codes, scales = call(sglang.act_quant, x, 128, scale_fmt)
    expected = quantize(x.view(2, 3, 2, 128), DEVICE_FP8, VLLM_DIVISOR, scale_fmt is not None)
    assert_same_bits(codes, expected[0].view(x.shape))
    assert_same_bits(scales, expected[1])


@pytest.mark.parametrize("shape", [(2, 64, 1, 132), (2, 8448)])
def test_paged_scores_of_shuffled_pages(call, shape):
    data, keys, scales = indexer_pages(2, 64, is_shuffled=True)
    q, weights = randn(2, 4, 128, dtype=DEVICE_FP8), randn(2, 4).float()
    arguments = q, data.view(shape), weights, ints([70]), ints([[0, 1]]), 128
    logits = call(
        sglang.aiter_paged_mqa_logits, *arguments, preshuffle=True, kv_block_size=64, next_n=2
    )
    assert_near(logits[:, :69], indexer_scores(q, weights, keys, scales)[:, :69])
    assert (logits > -INF).sum(1).tolist() == [69, 70]


class Choice:
    """Three rows of scores, and their top 4 in each of the forms that SGLang asks for."""

    def __init__(self, starts=None):
        self.scores, self.lengths = randn(3, 20).float(), ints([12, 3, 7])
        self.starts, self.table = starts and ints(starts), key_lists(3, 12, 50)
        self.indices = sorted_top_k(self.scores, 4, [12, 3, 7], starts)

    def mapped(self, slot_of):
        return [[i if i < 0 else slot_of(r, i) for i in row] for r, row in enumerate(self.indices)]

    def slots(self, requests, size=1):
        table = self.table.tolist()
        return self.mapped(lambda row, i: table[requests[row]][i // size] * size + i % size)


def test_top_k_of_decode(call):
    choice, out, raw = Choice(), full((3, 4), 9), full((3, 4), 9)
    arguments = choice.scores, choice.lengths, choice.table
    slots = call(sglang.fast_topk_transform_fused, *arguments, ints([0, 1, 2, 3]), 4)
    assert slots.tolist() == choice.slots([0, 1, 2])
    plan = sglang.plan_topk_v2(choice.lengths)
    call(sglang.topk_transform_paged_v2, *arguments, out, 4, plan, raw)
    assert (out.tolist(), raw.tolist()) == (choice.slots([0, 1, 2], 4), choice.indices)
    assert call(sglang.transform_index_page_table_decode, choice.table, raw, out) is out
    assert out.tolist() == choice.slots([0, 1, 2])


def test_top_k_of_prefill(call):
    choice, out, offsets = Choice([0, 17, 5]), full((3, 4), 9), ints([100, 200, 300])
    arguments, starts = (choice.scores, choice.lengths), {"row_starts": choice.starts}
    assert call(sglang.fast_topk_v2, *arguments, 4, **starts).tolist() == choice.indices
    slots = call(
        sglang.fast_topk_transform_fused, *arguments, choice.table, ints([0, 2, 2, 3]), 4, **starts
    )
    assert slots.tolist() == choice.slots([0, 0, 2])
    requests = {"row_to_batch": ints([1, 1, 0])}
    call(sglang.topk_transform_packed_v2, *arguments, choice.table, out, 2, **starts, **requests)
    assert out.tolist() == choice.slots([1, 1, 0], 2)
    ragged = call(sglang.fast_topk_transform_ragged_fused, *arguments, offsets, 4, **starts)
    call(
        sglang.topk_transform_ragged_v2, *arguments, out_offsets=offsets, out_indices=out, **starts
    )
    assert ragged.tolist() == out.tolist() == choice.mapped(lambda row, i: 100 * (row + 1) + i)


LARGEST_CODE = torch.finfo(DEVICE_FP8).max


def test_fused_store_of_deepseek_v4_rows(call):
    buffer, rows = zero_bytes(2, 1728), randn(1, 512) * 1e-6  # below vLLM's floor of 1e-4
    call(sglang.triton_fused_store_cache, rows, buffer, ints([3]), page_size=2, type="flashmla")
    groups = rows[0, :448].float().view(7, 64)
    exponents = (groups.abs().amax(1) / LARGEST_CODE).log2().ceil()
    assert buffer[1, 1160:1167].tolist() == (exponents + 127).tolist()
    codes = (groups / exponents.exp2()[:, None]).to(DEVICE_FP8).flatten()
    assert_same_bits(buffer[1, 576:1152], torch.cat([as_bytes(codes), as_bytes(rows[0, 448:])]))
    assert not buffer[0].any()


@pytest.mark.parametrize("preshuffle", [False, True])
def test_fused_store_of_indexer_keys(call, preshuffle):
    buffer, keys, slots = zero_bytes(1, 16 * 132), randn(16, 128), ints(range(16))
    call(sglang.triton_fused_store_indexer, keys, buffer, slots, 16, preshuffle=preshuffle)
    expected = packed_pages(*quantize(keys, DEVICE_FP8, LARGEST_CODE), 16, preshuffle)
    assert_same_bits(buffer, expected.flatten(1))


def test_fused_store_does_not_guess_the_layout():
    with pytest.raises(hipkv.UnsupportedError, match="preshuffle"):
        sglang.triton_fused_store_indexer(randn(1, 128), zero_bytes(1, 16 * 132), ints([0]), 16)


def test_gather_of_flat_pages(call):
    data, keys, scales = indexer_pages(3, 2)
    found = call(
        sglang._get_k_and_s_triton,
        data.flatten(1),
        ints([[2, 0], [1, 9]]),
        ints([3, 1]),
        4,
        3,
        2,
        128,
    )
    assert_same_bits(found[0], as_bytes(keys)[[4, 5, 0, 2]])
    assert_same_bits(found[1], as_bytes(scales[[4, 5, 0, 2], None]))
