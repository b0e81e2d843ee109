import pytest
import torch

import hipkv
from hipkv import BlockTable, Cache, IndexerKeys
from support import (
    FP8,
    INF,
    assert_near,
    assert_same_bits,
    distinct,
    floats,
    hadamard,
    indexer_cache,
    indexer_scores,
    ints,
    quantize,
    randn,
    slots_of,
    zero_bytes,
)

MORE_TRACERS = ["dynamic", "symbolic_fx", "jit"]


@pytest.mark.parametrize("format", ["indexer", "indexer_shuffled"])
def test_indexer_set_and_get(call, format):
    cache, keys, slots = (
        Cache(zero_bytes(2, 16, 132), format, "fp8_e4m3"),
        randn(3, 128),
        ints([17, 2, 31]),
    )
    call(hipkv.indexer_set, cache, slots, keys)
    for actual, expected in zip(call(hipkv.indexer_get, cache, slots), quantize(keys), strict=True):
        assert_same_bits(actual, expected)


def test_indexer_quantize(call):
    query, weights = randn(2, 3, 128), randn(2, 3)
    out, out_weights = call(
        hipkv.indexer_quantize, query, weights, dtype="fp8_e4m3", hadamard=True, weight_factor=0.25
    )
    expected = hadamard(query).float() * weights[..., None] * 0.25
    assert out.dtype == FP8
    assert_near(out.float() * out_weights[..., None], expected, 0.04)


def test_indexer_quantize_guesses_nothing():
    query, out = floats([[[224] * 128]]), zero_bytes(1, 1, 128).view(torch.float8_e4m3fnuz)
    with pytest.raises(hipkv.ArgumentError, match="dtype is missing"):
        hipkv.indexer_quantize(query)
    for factor in (0, INF, 1e300):
        with pytest.raises(hipkv.ArgumentError, match="weight_factor is"):
            hipkv.indexer_quantize(query, out=out, weight_factor=factor)
    assert hipkv.indexer_quantize(query, out=out, weight_factor=-2).weights.tolist() == [[-2]]
    assert torch.equal(out.float(), query)


@pytest.mark.parametrize("pairing", ["halves", "adjacent"])
def test_the_indexer_rotates_its_first_elements(call, pairing):
    query, cache, slots = (
        randn(2, 3, 128),
        Cache(zero_bytes(2, 1, 132), "indexer", "fp8_e4m3"),
        ints([1, 0]),
    )
    quarter_turn = floats([[1] * 32 + [0] * 32, [0] * 32 + [1] * 32])
    rotation = hipkv.Rotation(pairing, ints([0, 1]), quarter_turn)
    x, y = (slice(32), slice(32, 64)) if pairing == "halves" else (slice(0, 64, 2), slice(1, 64, 2))
    turned = query.clone()
    turned[1, :, x], turned[1, :, y] = -query[1, :, y], query[1, :, x]

    call(hipkv.indexer_set, cache, slots, query[:, 0], rotation=rotation)
    actual = (
        *hipkv.indexer_get(cache, slots),
        *call(hipkv.indexer_quantize, query, dtype="fp8_e4m3", rotation=rotation),
    )
    for ours, expected in zip(actual, (*quantize(turned[:, 0]), *quantize(turned)), strict=True):
        assert_same_bits(ours, expected)


def test_indexer_scores(call):
    data, keys, scales = indexer_cache(3, 16)
    query, weights, pages = randn(2, 4, 128, dtype=FP8), randn(2, 4).float(), ints([[2, 0]])
    paged = IndexerKeys(
        Cache(data, "indexer", "fp8_e4m3"), BlockTable(pages), ends=ints([20]), rows_per_request=2
    )
    scores = call(hipkv.indexer_scores, query, weights, paged, 24)
    expected = indexer_scores(query, weights, keys, scales)[:, slots_of(pages, 16)[0]]
    for row, end in enumerate((19, 20)):
        assert_near(scores[row, :end], expected[row, :end])
        assert (scores[row, end:] == -INF).all()


def test_topk(call):
    scores = randn(2, 300, dtype=torch.float32)
    indices, top = call(
        hipkv.topk,
        scores,
        5,
        starts=ints([10, 10]),
        ends=ints([200, 200]),
        by_score=True,
        top_scores=True,
    )
    expected = scores[:, 10:200].topk(5)
    assert torch.equal(indices, expected.indices.int()) and torch.equal(top, expected.values)


def test_topk_in_any_order():
    scores, ids = randn(1, 300, dtype=torch.float32), distinct(300, 900).view(1, 300).int()
    chosen = hipkv.topk(scores, 5, ids=ids, any_order=True).indices
    assert torch.equal(chosen.sort().values, ids.gather(1, scores.topk(5).indices).sort().values)


def test_select(call):
    data, keys, scales = indexer_cache(3, 16)
    query, weights = randn(1, 4, 128, dtype=FP8), randn(1, 4).float().abs()
    pages, kv_pages = ints([[2, 0]]), distinct(8, 50).view(1, 8)
    paged = IndexerKeys(
        Cache(data, "indexer", "fp8_e4m3"), BlockTable(pages), ends=ints([61]), pool_size=2
    )
    selection = call(
        hipkv.select,
        query,
        weights,
        paged,
        4,
        BlockTable(kv_pages, 8),
        fp16_products=True,
        tokens=True,
        lengths=True,
        top_keys=True,
        top_scores=True,
    )
    scores = indexer_scores(query, weights, keys, scales)[0, slots_of(pages, 16)[0, :30]]
    pools = scores.topk(4).indices.sort().values
    tokens = [*slots_of(pools, 2).tolist(), 60]
    assert selection.top_keys.tolist() == [pools.tolist()]
    assert (selection.tokens.tolist(), selection.lengths.tolist()) == ([tokens], [9])
    assert selection.slots.tolist() == slots_of(kv_pages, 8)[:, tokens].tolist()
    assert_near(selection.top_scores[0], scores[pools])


@pytest.mark.parametrize("given", ["slots", "tokens"])
def test_select_makes_a_new_output_as_wide_as_a_given_one(call, given):
    cache = Cache(indexer_cache(1, 16)[0], "indexer", "fp8_e4m3")
    keys = IndexerKeys(cache, BlockTable(ints([[0]])), ends=ints([2]))
    query, weights = randn(1, 1, 128, dtype=FP8), randn(1, 1).float()
    outputs = {"tokens": True, given: ints([[0, 0, 0]])}
    selection = call(hipkv.select, query, weights, keys, 2, BlockTable(ints([[1]]), 8), **outputs)
    assert (selection.tokens.tolist(), selection.slots.tolist()) == ([[0, 1, -1]], [[8, 9, -1]])


def test_kpool_set_keeps_an_unfinished_pool(call):
    cache, table = Cache(zero_bytes(2, 16, 132), "indexer", "fp8_e4m3"), BlockTable(ints([[1]]))
    keys, gates, bias = randn(4, 128), randn(4, 128), randn(4, 128).float()
    rings = randn(2, 4, 128), randn(2, 4, 128)
    for chunk in (slice(0, 3), slice(3, 4)):
        positions = ints(range(4))[chunk]
        call(
            hipkv.kpool_set,
            cache,
            table,
            keys[chunk],
            gates[chunk],
            bias,
            positions,
            *rings,
            requests=torch.zeros_like(positions),
            states=ints([1]),
        )
    values, scales = hipkv.indexer_get(cache, ints([16]))
    pooled = ((gates + bias).softmax(0) * keys).sum(0, keepdim=True).bfloat16()
    assert_near(values.float() * scales, hadamard(pooled), 0.04)


def test_kpool_expand(call):
    tokens, lengths = call(hipkv.kpool_expand, ints([[2, 0]]), 2, ends=ints([7]), lengths=True)
    assert (tokens.tolist(), lengths.tolist()) == ([[4, 5, 0, 1, 6]], [5])


def test_indexer_set_normalises(call):
    cache, slots = Cache(zero_bytes(1, 16, 132), "indexer", "fp8_e4m3"), ints([3, 9])
    keys, weight, bias = randn(2, 128) + 2, randn(128).float(), randn(128).float()
    call(hipkv.indexer_set, cache, slots, keys, norm=hipkv.Norm("layer", weight, 1e-6, bias))
    codes, scales = hipkv.indexer_get(cache, slots)
    expected = torch.layer_norm(keys.float(), [128], weight, bias, 1e-6)
    assert_near(codes.float() * scales[:, None], expected, 0.04)


def test_one_launch_caches_the_keys_and_quantises_the_query(call):
    rows = 37  # so that the keys too have several blocks
    together, apart = (Cache(zero_bytes(4, 16, 132), "indexer", "fp8_e4m3") for _ in range(2))
    query, slots = randn(rows, 5, 128), ints(list(range(rows))[::-1])
    shared = {"rotation": hipkv.Rotation("halves", slots, randn(rows, 64)), "hadamard": True}
    write = {"slots": slots, "keys": randn(rows, 128), "reserved_slot": 0}
    write["norm"] = hipkv.Norm("layer", randn(128), 1e-6, randn(128))
    both = {"dtype": "fp8_e4m3", "cache": together, **write, **shared}
    result = call(hipkv.indexer_quantize, query, **both)
    hipkv.indexer_set(apart, **write, **shared)
    expected = hipkv.indexer_quantize(query, dtype="fp8_e4m3", **shared)
    for got, wanted in zip((*result, together.data), (*expected, apart.data), strict=True):
        assert_same_bits(got, wanted)


def test_the_keys_of_a_query_need_a_cache_and_a_slot_each():
    cache = Cache(zero_bytes(1, 16, 132), "indexer", "fp8_e4m3")
    query, write = randn(2, 5, 128), {"dtype": "fp8_e4m3", "keys": randn(2, 128)}
    plan = hipkv.plan(hipkv.indexer_quantize, query, cache=cache, slots=ints([0, 1]), **write)
    assert plan.num_kernels == 1
    with pytest.raises(hipkv.ArgumentError, match="cache is null"):
        hipkv.indexer_quantize(query, slots=ints([0, 1]), **write)
    with pytest.raises(hipkv.ArgumentError, match="slots has shape"):
        hipkv.indexer_quantize(query, cache=cache, slots=ints([0]), **write)


def test_first_and_latest_keys_of_16_bit_scores(call):
    scores = randn(1, 50)
    scores[0, 20] = 100
    chosen = call(hipkv.topk, scores, 4, first_keys=1, latest_keys=2).indices
    assert chosen.tolist() == [[0, 20, 48, 49]]


def test_select_takes_narrow_keys_and_forced_ones(call):
    query, data = randn(1, 4, 64, dtype=FP8), randn(40, 64, dtype=FP8)
    weights, scales = randn(1, 4).float(), randn(40).float().abs()
    keys = hipkv.IndexerKeys(data=data, scales=scales, ends=ints([40]))
    best = indexer_scores(query, weights, data, scales)[0, 2:39].argmax() + 2
    chosen = call(hipkv.select, query, weights, keys, 4, first_keys=2, latest_keys=1, tokens=True)
    assert chosen.tokens.tolist() == [[0, 1, best, 39]]
