import math
from typing import get_args

import pytest
import torch

import hipkv
from hipkv import BlockTable, Cache, KVCache, Launch, Pool
from support import (
    FP8,
    INF,
    as_bytes,
    assert_near,
    assert_same_bits,
    deepseek_cache,
    distinct,
    floats,
    full,
    ints,
    pinned,
    quantize,
    randn,
    zero_bytes,
)

MORE_TRACERS = ["dynamic", "symbolic_fx", "jit"]


def test_mla_set_takes_views_and_skips_padding(call):
    layers, source = randn(4, 2, 3, 576), randn(6, 600)
    slots = ints([7, -1, 0, 11, 2, 5])
    expected = layers.clone()
    expected[2, 1, 1], expected[3, 1, 2] = source[0, :576], source[3, :576]
    call(
        hipkv.mla_set,
        Cache(layers[:, 1]),
        slots,
        source[:, :512],
        source[:, 512:576],
        reserved_slot=0,
        live_count=ints([4]),
        launch=Launch(pdl=True),
    )
    assert_same_bits(layers, expected)


def test_mla_set_sanitizes_and_quantizes(call):
    data, rows = zero_bytes(4, 4), floats([[1, math.nan, INF, -6]]).bfloat16()
    cache = Cache(data, dtype="fp8_e4m3", scale=floats([2]))
    call(hipkv.mla_set, cache, ints([2]), rows, sanitize=True)
    assert data.view(FP8)[2].tolist() == [0.5, 0, 448, -3]


def test_mla_set_rotates(call):
    data, nope, rope, query = (
        full((2, 12), 0, torch.bfloat16),
        randn(1, 8),
        randn(1, 4),
        randn(1, 3, 4),
    )
    quarter_turn = floats([[1, 1, 0, 0], [0, 0, 1, 1]])
    rope_out, query_out = torch.empty_like(rope), torch.empty_like(query)
    rotation = hipkv.Rotation("halves", ints([1]), quarter_turn)
    outputs = {"rope_out": rope_out[:, None], "query": query, "query_out": query_out}
    call(
        hipkv.mla_set, Cache(data, rope_dim=4), ints([1]), nope, rope, rotation=rotation, **outputs
    )
    for turned, given in ((data[1:, 8:], rope), (rope_out, rope), (query_out, query)):
        assert torch.equal(turned, torch.cat([-given[..., 2:], given[..., :2]], -1))


def test_mla_set_takes_a_scale_formula(call):
    data, rows = zero_bytes(1, 2, 656), randn(1, 576)
    cache, scaling = (
        Cache(data, "deepseek_v32", "fp8_e4m3"),
        hipkv.Scaling(divisor=240, is_power_of_two=True),
    )
    call(hipkv.mla_set, cache, ints([1]), rows[:, :512], rows[:, 512:], scaling=scaling)
    values, scales = quantize(rows[0, :512].view(4, 128), FP8, 240, is_power_of_two=True)
    expected = [as_bytes(part).flatten() for part in (values, scales, rows[0, 512:])]
    assert torch.equal(data[0, 1], torch.cat(expected))


@pytest.mark.parametrize("format", ["deepseek_v32", "deepseek_v4"])
def test_mla_get_decodes(call, format):
    data, rows = deepseek_cache(format, 3, 2)
    nope, rope = call(hipkv.mla_get, Cache(data, format, "fp8_e4m3"), ints([5, 0, 3]))
    assert_same_bits(torch.cat([nope, rope], -1), rows[[5, 0, 3]])


@pytest.mark.parametrize(
    ("stored", "named", "gathered"),
    [
        (torch.half, None, torch.half),
        (torch.half, "fp16", torch.half),
        (FP8, None, FP8),
        (FP8, "fp8_e4m3", torch.bfloat16),
    ],
)
def test_a_gather_loses_no_bits_by_default(stored, named, gathered):
    data = floats([1 + 2**-10] * 16).to(stored).view(1, 1, 1, 16)
    nope = hipkv.mla_get(Cache(data[0], dtype=named), ints([0])).nope
    rows = hipkv.kv_get(KVCache(data, data, dtype=named), ints([0]))
    for actual in (nope, rows.keys, rows.values):
        assert_same_bits(actual.flatten(), data.flatten().to(gathered))


@pytest.mark.parametrize(
    ("format", "width"), [("deepseek_v4", 584), ("indexer", 132), ("indexer_shuffled", 132)]
)
def test_scales_after_the_rows_need_a_page_size(format, width):
    gather = hipkv.mla_get if format == "deepseek_v4" else hipkv.indexer_get
    with pytest.raises(hipkv.ArgumentError, match="cache has 2 dimensions"):
        gather(Cache(zero_bytes(16, width), format, "fp8_e4m3"), ints([1]))


def test_mla_get_gathers_sequences(call):
    data = randn(4, 2, 16)
    sequences = hipkv.Sequences(BlockTable(ints([[3, 1], [0, 2]])), ints([0, 3, 4]), ints([0, 3]))
    nope, rope = call(hipkv.mla_get, Cache(data), sequences=sequences, rows=4, dtype="fp32")
    assert rope is None
    assert_same_bits(nope, data.flatten(0, 1)[[6, 7, 2, 5]].float())


@pytest.mark.parametrize("rows", [1, 3])
def test_a_gather_refuses_rows_that_it_would_not_write(rows):
    sequences = hipkv.Sequences(BlockTable(ints([[0]])), ints([0, 2]))
    for gather, cache, first in (
        (hipkv.mla_get, Cache(randn(1, 2, 8)), "nope"),
        (hipkv.kv_get, KVCache(randn(1, 2, 1, 8), randn(1, 2, 1, 8)), "keys"),
        (hipkv.indexer_get, Cache(zero_bytes(1, 2, 132), "indexer", "fp8_e4m3"), "keys"),
    ):
        out = gather(cache, ints([0, 1]), rows=2)[0]
        for options in ({"slots": ints([0, 1])}, {"sequences": sequences, first: out}):
            with pytest.raises(hipkv.ArgumentError, match=f"rows is {rows}; expected 2"):
                gather(cache, rows=rows, **options)


def test_a_gather_gives_its_type_to_a_second_new_output():
    data, slots = randn(1, 2, 1, 8), ints([1])
    cache = Cache(data[:, :, 0], rope_dim=2)
    rope = hipkv.mla_get(cache, slots, dtype="fp32", nope=randn(1, 6)).rope
    values = hipkv.kv_get(KVCache(data, data), slots, dtype="fp32", keys=randn(1, 1, 8)).values
    assert_same_bits(rope, data[0, 1:, 0, 6:].float())
    assert_same_bits(values, data[0, 1:].float())


def test_mla_convert(call):
    data, rows = deepseek_cache("deepseek_v32", 2, 2)
    plain = full((3, 576), 0, torch.bfloat16)
    source = Cache(data, "deepseek_v32", "fp8_e4m3")
    call(hipkv.mla_convert, source, ints([3, 1]), Cache(plain), ints([0, 2]))
    assert_same_bits(plain[[0, 2]], rows[[3, 1]])


def test_slice_table_and_update(call):
    data, source, slots = randn(4, 4, 16), randn(6, 16), ints([6, 7, 8, 9, -1, 1])
    expected = data.flatten(0, 1).clone()
    expected[[6, 7, 8, 9, 1]] = source[[0, 1, 2, 3, 5]]
    slices, count = call(hipkv.slice_table, slots, 4)
    assert count.tolist() == [3]
    call(hipkv.slice_update, Cache(data), source, slices, live_count=count)
    assert_same_bits(data.flatten(0, 1), expected)


def in_layout(layout, keys, values):
    """From [pages, P, H, D] to the layout's arrays."""
    keys_in_pieces = keys.unflatten(3, (-1, 8)).permute(0, 2, 3, 1, 4)
    arrays = {
        "nhd": (keys, values),
        "hnd": (keys.transpose(1, 2), values.transpose(1, 2)),
        "rocm_paged": (keys_in_pieces, values.permute(0, 2, 3, 1)),
        "shuffled": (keys_in_pieces, values.unflatten(1, (-1, 8)).permute(0, 3, 1, 4, 2)),
        "combined": (torch.stack([keys, values], 3).flatten(2, 3),),
    }[layout]
    return [array.clone(memory_format=torch.contiguous_format) for array in arrays]


@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize("layout", ["nhd", "hnd", "rocm_paged", "shuffled", "combined"])
def test_kv_layouts(layout, is_strided):
    keys, values, slots = randn(3, 16, 2, 24), randn(3, 16, 2, 24), distinct(5, 48)
    arrays = in_layout(layout, keys, values)
    if is_strided:
        arrays = [torch.stack([array, array], 1)[:, 1] for array in arrays]
    cache, new_keys, new_values = KVCache(*arrays, layout=layout), randn(5, 2, 24), randn(5, 2, 24)
    hipkv.kv_set(cache, slots, new_keys, new_values)
    keys.flatten(0, 1)[slots], values.flatten(0, 1)[slots] = new_keys, new_values
    for actual, expected in zip(arrays, in_layout(layout, keys, values), strict=True):
        assert_same_bits(actual, expected)
    assert_same_bits(hipkv.kv_get(cache, slots).values, new_values)


def test_kv_set_makes_scales_and_get_applies_them(call):
    scales = [full((2, 2, 4), 0, torch.float32) for _ in range(2)]
    cache = KVCache(zero_bytes(2, 4, 2, 32), zero_bytes(2, 4, 2, 16), "nhd", "fp8_e4m3", *scales)
    rows, slots = (randn(1, 2, 32), randn(1, 2, 16)), ints([6])
    call(hipkv.kv_set, cache, slots, *rows)
    gathered = call(hipkv.kv_get, cache, slots, dtype="fp32")
    for actual, given, stored_scales in zip(gathered, rows, scales, strict=True):
        values, expected_scales = quantize(given)
        assert torch.equal(stored_scales[1, :, 2], expected_scales[0])
        assert torch.equal(actual, values.float() * expected_scales[..., None])


def test_copy_pages_from_layers_to_a_page_first_pool(call):
    layers, page_first = [randn(4, 2, 8) for _ in range(3)], randn(5, 3, 2, 8)
    expected = page_first.clone()
    expected[[4, 0]] = torch.stack(layers, 1)[[1, 2]]
    destination = Pool(page_first.transpose(0, 1))
    call(hipkv.copy_pages, Pool(layers=layers), ints([1, 2]), destination, ints([4, 0]))
    assert_same_bits(page_first, expected)


def test_copy_rows_between_page_sizes(call):
    source, layers = randn(2, 3, 2, 8), [randn(2, 4, 8) for _ in range(2)]
    expected = torch.stack(layers)
    expected[:, 1, 3] = source[:, 2, 0]
    destination = Pool(layers=layers, page_size=4)
    call(hipkv.copy_rows, Pool(source, page_size=2), ints([4]), destination, ints([7]))
    assert_same_bits(torch.stack(layers), expected)


def test_zero_pages(call):
    data = randn(2, 3, 8)
    expected = data.index_fill(1, ints([1], torch.int64), 0)
    call(hipkv.zero_pages, Pool(data), ints([1, -1]))
    assert_same_bits(data, expected)


def test_a_pool_may_be_in_pinned_memory():
    device, host = randn(2, 3, 8), pinned(randn(2, 4, 8))
    hipkv.copy_pages(Pool(host), ints([3]), Pool(device), ints([0]))
    assert_same_bits(device[:, 0].cpu(), host[:, 3])


@pytest.mark.parametrize("format", get_args(hipkv.Format)[1:])
def test_a_cache_can_be_allocated_from_its_format_info(format):
    info = hipkv.format_info(format, 64)
    cache = hipkv.Cache(
        torch.zeros(2, info.page_bytes // info.row_bytes, info.row_bytes, dtype=torch.uint8),
        format,
        "fp8_e4m3",
    )
    assert (info.name, cache.data.shape[1]) == (format, 64)
    assert cache.widths == (info.nope_dim, info.rope_dim)


def test_python_names_every_format_of_the_library():
    assert list(get_args(hipkv.Format)) == list(hipkv.formats.FORMATS)
    with pytest.raises(hipkv.UnsupportedError, match="expected one of plain"):
        hipkv.format_info("mxfp3")


@pytest.mark.parametrize("page_size", [None, 16.0, -1, 2**31])
def test_format_info_names_a_bad_page_size(page_size):
    with pytest.raises(hipkv.Error, match="page_size"):
        hipkv.format_info("indexer", page_size)


def test_mla_set_normalises_and_joins_the_query(call):
    cache, slots = Cache(randn(2, 4, 576)), ints([5, 2])
    nope, rope, weight = randn(2, 512), randn(2, 64), randn(512)
    query, joined = randn(2, 3, 576), torch.empty_like(randn(2, 3, 576), dtype=FP8)
    quarter_turn = floats([[0] * 32 + [1] * 32])
    call(
        hipkv.mla_set,
        cache,
        slots,
        nope,
        rope,
        norm=hipkv.Norm("rms", weight, 1e-6),
        rotation=hipkv.Rotation("halves", ints([0, 0]), quarter_turn),
        query_nope=query[..., :512],
        query=query[..., 512:],
        query_out=joined,
        query_scale=floats([0.25]),
    )
    expected = torch.rms_norm(nope.double(), [512], weight.double(), 1e-6)
    assert_near(cache.data.flatten(0, 1)[slots.long(), :512], expected)
    rotated = torch.cat([query[..., :512], -query[..., 544:], query[..., 512:544]], -1)
    assert_same_bits(joined, (rotated * 4).to(FP8))


def test_rows_of_656_bytes_without_their_format_get_a_hint():
    keys = hipkv.Keys(Cache(zero_bytes(2, 16, 656), dtype="fp8_e4m3"), ints([[0]]))
    with pytest.raises(hipkv.UnsupportedError, match=r"rows of 656 \+ 0.*deepseek_v32"):
        hipkv.sparse_mla(randn(1, 8, 576), keys, 1.0)


def test_a_cache_reports_its_mistake_where_it_is_made():
    with pytest.raises(hipkv.UnsupportedError, match="rows of 576; expected 656"):
        Cache(zero_bytes(1, 16, 576), "deepseek_v32", "fp8_e4m3")
    with pytest.raises(hipkv.DTypeError, match="expected fp8_e4m3"):
        Cache(randn(1, 16, 576), dtype="fp8_e4m3")
    with pytest.raises(hipkv.ArgumentError, match="dimensions"):
        hipkv.KVCache(randn(8), randn(8))


def test_a_cache_may_start_as_an_empty_placeholder():
    cache, rows = Cache(randn(0)), randn(1, 512)
    cache.data.resize_(1, 16, 512)
    hipkv.mla_set(cache, ints([3]), rows)
    assert_same_bits(cache.data[0, 3:4], rows)
