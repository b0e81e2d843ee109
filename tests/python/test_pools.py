"""Pools of caches, whose rows move with their scales, and moves that overlap."""

import pytest
import torch

import hipkv
from hipkv import Cache, KVCache, Pool
from support import FP8, assert_same_bits, deepseek_cache, ints, pinned, randn, zero_bytes

FORMATS = ["plain", "deepseek_v32", "deepseek_v4", "indexer", "indexer_shuffled", "indexer_32"]


def new_cache(format, pages, page_size=16):
    if format == "plain":  # the gaps between its rows belong to another layer
        return Cache(randn(pages, page_size, 2, 24)[:, :, 1])
    if format.startswith("deepseek"):
        return Cache(deepseek_cache(format, pages, page_size)[0], format, FP8)
    width = 32 if format == "indexer_32" else 128
    cache = Cache(zero_bytes(pages, page_size, width + 4), format, FP8)
    hipkv.indexer_set(cache, every_slot(cache), randn(pages * page_size, width))
    return cache


def every_slot(cache):
    return ints(range(cache.data.shape[0] * cache.data.shape[1]))


def values_of(cache):
    if cache.format.startswith("indexer"):
        keys, scales = hipkv.indexer_get(cache, every_slot(cache))
        return keys.float() * scales[:, None]
    return torch.cat(
        [part for part in hipkv.mla_get(cache, every_slot(cache)) if part is not None], 1
    )


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_accepted_drafts_close_up(call, format, is_reversed):
    caches = [new_cache(format, 17) for _ in range(2)]
    firsts = ints(range(5, 5 + 32 * 8, 8), torch.int64)[:, None]
    sources, slots = (firsts + ints([0, 2, 3, 5, 6])).flatten(), (firsts + ints(range(5))).flatten()
    if is_reversed:
        sources, slots = sources.flip(0), slots.flip(0)
    expected = torch.stack([values_of(cache) for cache in caches])
    expected[:, slots] = expected[:, sources]
    pool = Pool(layers=caches)
    call(hipkv.copy_rows, pool, sources, pool, slots, overlapping=True)
    assert_same_bits(torch.stack([values_of(cache) for cache in caches]), expected)


def test_pages_change_places(call):
    data = randn(2, 4, 8)
    expected, pool = data[:, [1, 2, 0, 3]], Pool(data)
    pairs = ints([1, 2, 0, 0]), ints([0, 1, 2, 3])
    call(hipkv.copy_pages, pool, pairs[0], pool, pairs[1], overlapping=True, live_count=ints([3]))
    assert_same_bits(data, expected)


@pytest.mark.parametrize("format", FORMATS[1:])
def test_rows_move_with_their_scales(format):
    source, destination = new_cache(format, 2, 64), new_cache(format, 3)
    expected = values_of(destination)
    expected[[40, 3]] = values_of(source)[[70, 17]]
    stacked = Pool(destination.data[None], format=format)
    hipkv.copy_rows(Pool(source, page_size=64), ints([70, 17]), stacked, ints([40, 3]))
    assert_same_bits(values_of(destination), expected)


def test_pages_of_a_cache_swap_to_plain_bytes_and_back():
    cache, host = new_cache("deepseek_v4", 2, 2), Pool(pinned(zero_bytes(1, 3, 2 * 584)))
    expected = values_of(cache)[[2, 3, 2, 3]]
    hipkv.copy_pages(Pool(cache), ints([1]), host, ints([2]))
    hipkv.copy_pages(host, ints([2]), Pool(cache), ints([0]))
    assert_same_bits(values_of(cache), expected)


@pytest.mark.parametrize(
    ("text", "pool"),
    [
        ("scales lie apart", lambda: Pool(zero_bytes(1, 2, 64, 132), page_size=64)),
        ("scales lie apart", lambda: Pool(layers=[zero_bytes(2, 8448)], page_size=64)),
        ("scales lie apart", lambda: Pool(layers=[zero_bytes(2, 2, 1, 584)], page_size=2)),
        ("scales lie apart", lambda: Pool(randn(1, 2, 64, 33).float(), page_size=64)),
        ("scales lie apart", lambda: Pool(layers=[randn(2, 2112).float()], page_size=64)),
        ("scales lie apart", lambda: Pool(randn(1, 2, 37440 // 2), page_size=64)),
        ("16 rows outermost", lambda: Pool(randn(1, 2, 4, 16, 8), page_size=16)),
        ("scales lie apart", lambda: Pool(zero_bytes(1, 2, 64, 132), page_size=32)),
        ("scales lie apart", lambda: Pool(zero_bytes(1, 2, 37440), page_size=64)),
        ("16 rows outermost", lambda: Pool(randn(1, 2, 2, 64, 16), page_size=16)),
        ("16 rows outermost", lambda: Pool(randn(1, 2, 4, 2, 64, 8), page_size=16)),
        ("expected the cache's, 16", lambda: Pool(new_cache("indexer", 1), page_size=64)),
        ("one format for all", lambda: Pool(layers=[new_cache(each, 1) for each in FORMATS[3:]])),
        ("has a KVCache", lambda: Pool(KVCache(randn(1, 2, 1, 8), randn(1, 2, 1, 8)))),
    ],
)
def test_rows_that_would_be_torn_are_refused(text, pool):
    with pytest.raises(hipkv.ArgumentError, match=text):
        both = pool()
        hipkv.copy_rows(both, ints([0]), both, ints([1]))


@pytest.mark.parametrize("page", [(16, 2, 16), (16, 2, 4, 8), (64, 2, 8), (1, 16, 16)])
def test_rows_that_are_outermost_move(page):
    data = randn(1, 2, *page)
    pool = Pool(data, page_size=16)
    hipkv.copy_rows(pool, ints([0]), pool, ints([17]))
    assert_same_bits(data.view(32, -1)[17], data.view(32, -1)[0])


def test_plain_rows_of_an_indexers_size_move_when_they_say_so():
    data = randn(1, 2, 64, 33).float()
    pool = Pool(data, format="plain")
    hipkv.copy_rows(pool, ints([0]), pool, ints([65]))
    assert_same_bits(data[0, 1, 1], data[0, 0, 0])


@pytest.mark.parametrize("words", [9, 17])
def test_bare_rows_as_long_as_narrow_indexer_keys_move(words):
    rows = randn(1, 2, 16, words).float()
    pool, moved = Pool(rows, page_size=16), rows[0, 0, 0].clone()
    hipkv.copy_rows(pool, ints([0]), pool, ints([17]))
    assert torch.equal(rows[0, 1, 1], moved)


def indexer_keys(dtype):
    return Cache(zero_bytes(1, 2, 132), "indexer", dtype)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("copy", [hipkv.copy_pages, hipkv.copy_rows])
@pytest.mark.parametrize(
    "caches",
    [
        lambda: (Cache(randn(1, 2, 8)), Cache(randn(1, 2, 8).half())),
        lambda: (Cache(randn(1, 2, 8)), Cache(randn(1, 4, 4))),
        lambda: (indexer_keys("fp8_e4m3"), indexer_keys(torch.float8_e4m3fnuz)),
        lambda: (Cache(zero_bytes(1, 2, 132), dtype=FP8), indexer_keys(FP8)),
    ],
)
def test_bytes_do_not_move_to_a_cache_that_reads_them_otherwise(caches, copy, is_compiled):
    def move(source, destination):
        copy(Pool(source), ints([0]), Pool(destination), ints([0]))

    torch.compiler.reset()
    with pytest.raises(hipkv.UnsupportedError, match="converts nothing"):
        (torch.compile(move, backend="aot_eager") if is_compiled else move)(*caches())


@pytest.mark.parametrize("dtype", ["fp8_e4m3", None])
def test_fp8_moves_to_the_same_encoding_or_to_bytes(call, dtype):
    def move(source, destination, pages):
        pools = Pool(Cache(source, dtype=FP8)), Pool(Cache(destination, dtype=dtype))
        hipkv.copy_pages(pools[0], pages, pools[1], pages)

    source, destination = randn(1, 2, 8).to(FP8).view(torch.uint8), zero_bytes(1, 2, 8)
    call(move, source, destination, ints([0]))
    assert_same_bits(destination, source)
