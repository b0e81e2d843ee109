"""The indexer's drop-ins: both cache layouts, scores and top-k."""

import math

import pytest
import torch

import hipkv
from compat_support import (
    DEVICE_FP8,
    FNUZ,
    VLLM_DIVISOR,
    indexer_pages,
    packed_pages,
    sorted_top_k,
)
from hipkv.compat import aiter, deep_gemm, vllm
from support import (
    FP8,
    INF,
    as_bytes,
    assert_near,
    assert_same_bits,
    distinct,
    floats,
    full,
    indexer_scores,
    ints,
    quantize,
    randn,
    slots_of,
    zero_bytes,
)

MORE_TRACERS = ["jit"]


def assert_scores(logits, expected, ranges):
    for row, (start, end) in enumerate(ranges):
        assert_near(logits[row, start:end], expected[row, start:end])
        assert (logits[row] == -INF).sum() == logits.shape[1] - (end - start)


def test_rocms_names_write_and_score_a_shuffled_cache():
    cache, keys = zero_bytes(16, 64, 132), randn(1024, 128)
    pages = distinct(16, 16, torch.int32)[None]
    vllm.indexer_k_quant_and_cache_triton(keys, cache, slots_of(pages, 64)[0], 128, "ue8m0")
    q, weights = randn(1, 1, 8, 128, dtype=DEVICE_FP8), randn(1, 8).float()
    logits = vllm.rocm_fp8_paged_mqa_logits(
        q, cache[:, :, None], weights, ints([1024]), pages, None, 1024
    )
    expected = indexer_scores(q[0], weights, *quantize(keys, DEVICE_FP8, VLLM_DIVISOR, True))
    assert_near(logits, expected)
    assert sorted_top_k(logits, 128, [1024]) == sorted_top_k(expected, 128, [1024])


@pytest.mark.parametrize(
    ("page_size", "layout", "is_shuffled"),
    [(16, None, True), (1, None, False), (16, "NORMAL", False)],
)
def test_rocms_writer(call, page_size, layout, is_shuffled):
    cache, keys = zero_bytes(32 // page_size, page_size, 132), randn(32, 128)
    arguments = keys, cache, ints(range(32)), 128, None
    call(vllm.indexer_k_quant_and_cache_triton, *arguments, cache_layout=layout)
    parts = quantize(keys, DEVICE_FP8, VLLM_DIVISOR)
    assert_same_bits(cache, packed_pages(*parts, page_size, is_shuffled))


@pytest.mark.parametrize(("dtype", "divisor", "preshuffle"), [(FNUZ, 240, True), (FP8, 448, False)])
def test_aiters_writer_uses_the_whole_range(call, dtype, divisor, preshuffle):
    cache, keys = zero_bytes(2, 16, 132).view(dtype), randn(32, 128)
    call(aiter.indexer_k_quant_and_cache, keys, cache, ints(range(40)), 128, "", preshuffle)
    assert_same_bits(as_bytes(cache), packed_pages(*quantize(keys, dtype, divisor), 16, preshuffle))


@pytest.mark.parametrize("name", ["vllm", "rocm", "aiter"])
def test_gathers_leave_other_rows_alone(call, name):
    data, keys, scales = indexer_pages(3, 16, is_shuffled=name != "vllm")
    out, out_scales = full((24, 128), 7, torch.uint8), full((24, 4), 7, torch.uint8)
    arguments = data, out.view(DEVICE_FP8), out_scales, ints([[2, 0], [1, 0]]), ints([0, 18, 21])
    slots, rows = [*range(32, 48), 0, 1, 16, 17, 18], list(range(21))
    if name == "vllm":
        call(vllm.cp_gather_indexer_k_quant_cache, *arguments)
    elif name == "aiter":
        call(aiter.cp_gather_indexer_k_quant_cache, *arguments, preshuffle=True)
    else:
        token_to_seq = ints([0] * 18 + [-1, 1, 1, 1, 2, 0])
        call(vllm.cp_gather_indexer_k_quant_cache_triton, *arguments, token_to_seq)
        del slots[18], rows[18]
    for actual, source in (out, keys), (out_scales, scales[:, None]):
        expected = torch.full_like(actual, 7)
        expected[rows] = as_bytes(source)[slots]
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("options", "is_shuffled", "query_type"),
    [
        ({}, True, DEVICE_FP8),
        ({}, True, FP8),  # as GLM-5.3-Flash's queries are on every GPU
        ({"compress_ratio": 4}, False, DEVICE_FP8),
        ({"cache_layout": "NORMAL"}, False, DEVICE_FP8),
    ],
)
def test_rocms_paged_scores(call, options, is_shuffled, query_type):
    data, keys, scales = indexer_pages(2, 16, is_shuffled=is_shuffled)
    q, weights, pages = randn(1, 2, 4, 128, dtype=query_type), randn(2, 4).float(), ints([[1, 0]])
    arguments = q, data[:, :, None], weights, ints([20]), pages, None, 40
    logits = call(vllm.rocm_fp8_paged_mqa_logits, *arguments, **options)
    expected = indexer_scores(q[0], weights, keys, scales)[:, slots_of(pages, 16)[0]]
    assert_scores(logits, expected, [(0, 19), (0, 20)])


@pytest.mark.parametrize(("page_size", "preshuffle"), [(16, True), (1, False)])
def test_aiters_paged_scores(call, page_size, preshuffle):
    data, keys, scales = indexer_pages(32 // page_size, page_size, is_shuffled=preshuffle)
    q, weights, out = (
        randn(1, 2, 4, 128, dtype=DEVICE_FP8),
        randn(2, 4).float(),
        randn(2, 32).float(),
    )
    arguments = q, data[:, :, None], weights, out, ints([20]), ints([range(len(data))]), 32
    call(aiter.deepgemm_fp8_paged_mqa_logits, *arguments, preshuffle, page_size)
    assert_scores(out, indexer_scores(q[0], weights, keys, scales), [(0, 19), (0, 20)])


@pytest.mark.parametrize("name", ["vllm", "aiter", "deep_gemm", "fp8_fp4"])
def test_ragged_scores_cut_a_range_to_the_keys(call, name):
    _, keys, scales = indexer_pages(1, 40)
    q, weights = randn(2, 4, 128, dtype=DEVICE_FP8), randn(2, 4).float()
    function, *operands = {
        "vllm": lambda: (vllm.rocm_fp8_mqa_logits, q, (keys, scales[:, None])),
        "aiter": lambda: (aiter.fp8_mqa_logits, q, keys, scales),
        "deep_gemm": lambda: (deep_gemm.fp8_mqa_logits, q, (keys, scales)),
        "fp8_fp4": lambda: (deep_gemm.fp8_fp4_mqa_logits, (q, None), (keys, scales)),
    }[name]()
    logits = call(function, *operands, weights, ints([-3, 7]), ints([9, 50]))
    assert_scores(logits, indexer_scores(q, weights, keys, scales), [(0, 9), (7, 40)])


@pytest.mark.parametrize("at_once", [1 << 27, 120])
def test_compressed_logits_start_in_the_first_column(call, monkeypatch, at_once):
    monkeypatch.setattr(deep_gemm, "_MOST_SCORES_AT_ONCE", at_once)
    _, keys, scales = indexer_pages(1, 40, FP8)
    q, weights = randn(3, 4, 128, dtype=FP8), randn(3, 4).float()
    starts, ends = ints([0, 7, 35]), ints([9, 19, 40])
    schedule = deep_gemm.get_mqa_logits_metadata(starts, ends, 40, 4)
    arguments = (keys, scales), weights, starts, ends
    logits = call(deep_gemm.fp8_fp4_mqa_logits, (q, None), *arguments, 12, torch.float32, schedule)
    older = call(deep_gemm.fp8_mqa_logits, q, *arguments, clean_logits=False, max_seqlen_k=12)
    expected = indexer_scores(q, weights, keys, scales)
    for row, (start, end) in enumerate([(0, 9), (7, 19), (35, 40)]):
        for each in logits, older:
            assert each.shape == (3, 12)
            assert_near(each[row, : end - start], expected[row, start:end])


@pytest.mark.parametrize("is_current", [False, True])
def test_rows_of_one_request_have_its_first_rows_pages(call, is_current):
    data, keys, scales = indexer_pages(4, 16, FP8)
    q, weights = randn(4, 1, 4, 128, dtype=FP8), randn(4, 4).float()
    lengths, pages = ints([[15], [16], [9], [3]]), ints([[3], [0], [1], [2]])
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 16, 132)
    function = deep_gemm.fp8_fp4_paged_mqa_logits if is_current else deep_gemm.fp8_paged_mqa_logits
    arguments = data.view(FP8)[:, :, None], weights, lengths, pages, schedule, 16
    query = (q, None) if is_current else q
    logits = call(function, query, *arguments, clean_logits=True, indices=ints([5, 5, 2, 5]))
    expected = indexer_scores(q[:, 0], weights, keys, scales).gather(
        1, slots_of(pages[[0, 0, 2, 3]], 16)
    )
    assert_scores(logits, expected, [(0, 15), (0, 16), (0, 9), (0, 3)])


def test_deep_gemm_counts_the_devices_units():
    assert deep_gemm.get_num_sms() == hipkv.device_info().compute_units


def test_hadamard_query(call):
    q, matrix = randn(5, 128), floats([[1]]).double()
    for _ in range(7):
        matrix = torch.kron(matrix, floats([[1, 1], [1, -1]]).double())
    codes, scales = call(vllm.fwht128_quant_fp8, q)
    expected = q.double() @ matrix / math.sqrt(128)
    assert codes.dtype == FP8
    assert torch.equal(scales[:, 0], quantize(expected.bfloat16(), is_power_of_two=True)[1])
    assert_near(codes.float() * scales, expected, 0.04)


def test_a_row_of_at_most_k_lists_all_its_indices(call):
    logits, indices = floats([[math.nan, -INF, 2, math.nan, 1, 0]] * 2), full((2, 4), 99)
    call(vllm.top_k_per_row_prefill, logits, ints([0, 2]), ints([4, 5]), indices, 2, 6, 1, 4)
    assert indices.tolist() == [[0, 1, 2, 3], [0, 1, 2, -1]]
    call(vllm.top_k_per_row_decode, logits, 2, ints([1]), indices, 2, 6, 1, 4)
    assert indices.tolist() == [[-1] * 4, [0, -1, -1, -1]]


@pytest.mark.parametrize("strides", [(4, 1), (8, 2)])
def test_top_k_refuses_strides_that_are_not_the_tensors(strides):
    logits, indices, ends = randn(2, 8).float(), full((2, 2), 9), ints([4, 4])
    with pytest.raises(hipkv.UnsupportedError, match="stride"):
        vllm.top_k_per_row_decode(logits, 1, ends, indices, 2, *strides, 2)
    with pytest.raises(hipkv.UnsupportedError, match="stride"):
        vllm.top_k_per_row_prefill(logits, ends * 0, ends, indices, 2, *strides, 2)


def test_aiters_top_k_gives_columns_and_values(call):
    logits, indices = floats([[5, 1, 4, 2, 6, 3]] * 2), full((2, 3), 99)
    values = randn(2, 3).float()
    arguments = indices, values, 2, 6, 1
    call(aiter.top_k_per_row_prefill, logits, ints([1, 4]), ints([6, 6]), *arguments, k=3)
    assert indices.tolist() == [[2, 4, 5], [4, 5, -1]]
    assert values.tolist() == [[4, 6, 3], [6, 3, 0]]
    call(aiter.top_k_per_row_decode, logits, 1, ints([5, 2]), indices, 2, 6, 1, 3, values=values)
    assert indices.tolist() == [[0, 2, 4], [0, 1, -1]]
    assert values.tolist() == [[5, 4, 6], [5, 1, -INF]]


def test_aiters_top_k_of_no_columns(call):
    logits, indices, values, none = (
        floats([[], []]),
        full((2, 3), 99),
        randn(2, 3).float(),
        ints([0, 0]),
    )
    call(aiter.top_k_per_row_prefill, logits, none, none, indices, values, 2, 0, 1, k=3)
    assert (indices.tolist(), values.tolist()) == ([[-1] * 3] * 2, [[0] * 3] * 2)
    call(aiter.top_k_per_row_decode, logits, 1, none, indices, 2, 0, 1, 3, values=values)
    assert values.tolist() == [[-INF] * 3] * 2


@pytest.mark.parametrize(
    "new_scales",
    [
        lambda: zero_bytes(4, 5).T,
        lambda: zero_bytes(5, 7)[:, 1:5],
        lambda: zero_bytes(5, 8)[:, ::2],
        lambda: randn(5, 3).float()[:, 1],
        lambda: randn(5, 1, 3).float()[..., 1:2],
    ],
)
def test_gathered_scales_may_have_any_strides(call, new_scales):
    (data, _, scales), out = indexer_pages(1, 16), new_scales()
    keys = zero_bytes(5, 128).view(DEVICE_FP8)
    call(vllm.cp_gather_indexer_k_quant_cache, data, keys, out, ints([[0]]), ints([0, 5]))
    assert_same_bits(out.reshape(-1).clone().view(torch.float32), scales[:5])


@pytest.mark.parametrize(("width", "dtype"), [(64, torch.bfloat16), (32, torch.float16)])
def test_narrow_keys_are_written_gathered_scored_and_chosen(call, width, dtype):
    cache, keys = zero_bytes(2, 16, width + 4), randn(32, width)
    call(aiter.indexer_k_quant_and_cache, keys, cache.view(FP8), ints(range(32)), width, "")
    codes, scales = quantize(keys, FP8, 448)
    table, gathered = ints([[0, 1]]), (zero_bytes(32, width), zero_bytes(32, 4))
    call(vllm.cp_gather_indexer_k_quant_cache, cache, *gathered, table, ints([0, 32]))
    assert_same_bits(gathered[0], as_bytes(codes))

    q, weights = randn(1, 4, width, dtype=FP8), randn(1, 4).float()
    expected = indexer_scores(q, weights, codes, scales)
    ragged = (codes, scales.flatten()), weights, ints([0]), ints([32]), 32
    paged = cache.view(FP8)[:, :, None], weights, ints([32]), table, None, 32
    for logits in (
        call(deep_gemm.fp8_fp4_mqa_logits, (q, None), *ragged, dtype),
        call(deep_gemm.fp8_fp4_paged_mqa_logits, (q[None], None), *paged, dtype),
    ):
        assert logits.dtype == dtype
        torch.testing.assert_close(logits.double(), expected.double(), rtol=2**-8, atol=0.02)
    chosen = full((1, 5), 0)
    call(vllm.top_k_per_row_decode, logits, 1, ints([32]), chosen, 1, 32, 1, 5)
    assert chosen.tolist() == sorted_top_k(logits, 5, [32])


def scores_with(q=None, q_scales=None, keys=None, scales=None, **options):
    q = randn(1, 4, 128, dtype=FP8) if q is None else q
    keys = randn(8, q.shape[-1], dtype=FP8) if keys is None else keys
    kv = keys, randn(8).float() if scales is None else scales
    ranges = ints([0]), ints([8])
    deep_gemm.fp8_fp4_mqa_logits((q, q_scales), kv, randn(1, 4).float(), *ranges, 8, **options)


def write_with(function, cache_shape, *arguments):
    function(randn(1, 128), zero_bytes(*cache_shape), ints([0]), *arguments)


UNSUPPORTED = {
    "fp4 query, fp8 keys": lambda: scores_with(zero_bytes(1, 4, 64), full((1, 4), 0)),
    "mxfp8 query": lambda: scores_with(q_scales=full((1, 4), 0), scales=full((8,), 0)),
    "block scales of keys": lambda: scores_with(scales=full((8,), 0)),
    "heads of 96": lambda: scores_with(randn(1, 4, 96, dtype=FP8)),
    "fp8 logits": lambda: scores_with(logits_dtype=FP8),
    "shuffled keys of 64": lambda: vllm.indexer_k_quant_and_cache_triton(
        randn(1, 64), zero_bytes(1, 16, 68), ints([0]), 64, None
    ),
    "mxfp8 cache": lambda: write_with(vllm.indexer_k_quant_and_cache, (1, 16, 132), 128, "mxfp8"),
    "fp4 cache": lambda: write_with(vllm.indexer_k_quant_and_cache, (1, 16, 68), 128, "ue8m0"),
    "shuffled pages of 8": lambda: write_with(
        vllm.indexer_k_quant_and_cache_triton, (1, 8, 132), 128, None
    ),
    "tiles of 8": lambda: write_with(
        vllm.indexer_k_quant_and_cache_triton, (1, 16, 132), 128, None, 8
    ),
}


@pytest.mark.parametrize("case", UNSUPPORTED)
def test_what_hipkv_lacks_is_unsupported(case):
    with pytest.raises(hipkv.UnsupportedError):
        UNSUPPORTED[case]()


def test_clean_logits_in_its_older_place_is_no_width():
    _, keys, scales = indexer_pages(1, 8, FP8)
    arguments = (keys, scales), randn(1, 4).float(), ints([0]), ints([8])
    with pytest.raises(TypeError, match="clean_logits by keyword"):
        deep_gemm.fp8_fp4_mqa_logits((randn(1, 4, 128, dtype=FP8), None), *arguments, True)


@pytest.mark.parametrize("spare", [[0], [0, 0]])
def test_paged_scores_read_one_length_a_request_from_a_longer_buffer(spare):
    from hipkv.compat import sglang

    cache = indexer_pages(4, 16, is_shuffled=True)[0][:, :, None]
    q, weights = randn(2, 2, 4, 128, dtype=DEVICE_FP8), randn(4, 4).float()
    lengths, table, out = ints([9, 20, *spare]), ints([[0, 1], [2, 3]]), randn(4, 32).float()
    aiter.deepgemm_fp8_paged_mqa_logits(q, cache, weights, out, lengths, table, 32, True, 16)
    options = {"preshuffle": True, "kv_block_size": 16, "next_n": 2}
    for scores in (
        out,
        vllm.rocm_fp8_paged_mqa_logits(q, cache, weights, lengths, table, None, 32),
        sglang.aiter_paged_mqa_logits(
            q.flatten(0, 1), cache, weights, lengths, table, 32, **options
        ),
    ):
        assert scores.isfinite().sum(1).tolist() == [8, 9, 19, 20]


def test_ragged_scores_read_the_start_of_longer_buffers():
    _, keys, scales = indexer_pages(1, 16)
    q, weights = randn(2, 4, 128, dtype=DEVICE_FP8), randn(3, 4).float()
    scores = aiter.fp8_mqa_logits(q, keys[:9], scales, weights, ints([0, 0, 5]), ints([9, 9, 7]))
    assert_near(scores, indexer_scores(q, weights[:2], keys[:9], scales[:9]))


def score_types(query=FP8, keys=FP8, scales=torch.float32):
    kv = randn(4, 128, dtype=keys), randn(4, dtype=scales)
    q, weights = randn(1, 4, 128, dtype=query), randn(1, 4).float()
    deep_gemm.fp8_mqa_logits(q, kv, weights, ints([0]), ints([4]))


@pytest.mark.parametrize(
    "refused",
    [
        lambda: score_types(query=torch.bfloat16),
        lambda: score_types(query=torch.float8_e5m2),
        lambda: score_types(query=FNUZ),
        lambda: score_types(keys=torch.float8_e5m2fnuz),
        lambda: score_types(scales=torch.bfloat16),
        lambda: vllm.top_k_per_row_decode(
            randn(1, 4, dtype=FP8), 1, ints([4]), full((1, 2), 0), 1, 4, 1, 2
        ),
    ],
)
def test_a_type_without_a_kernel_is_both_unsupported_and_a_type_error(refused):
    with pytest.raises(hipkv.UnsupportedError) as caught:
        refused()
    assert isinstance(caught.value, hipkv.DTypeError)
