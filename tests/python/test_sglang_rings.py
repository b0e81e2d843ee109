"""The SGLang plug-in's compressor on a ring for each page. Logprobs would hide one wrong group."""

from types import SimpleNamespace

import pytest
import torch

import hipkv
from hipkv import BlockTable, Cache
from hipkv.engines._common import scratch
from hipkv.engines.sglang.deepseek_v4_compressor import Rows, compress, in_page_rings
from support import DEVICE, assert_near, full, indptr_of, ints, randn
from v4_support import EPSILON, pool, rms

PAGE_SIZE, TOKENS, RATIO, WIDTH = 32, 96, 4, 512
# The second request shares the first one's first page. Page 0 is for padding.
PAGES = [[3, 1, 5], [3, 4, 2]]


def step(compressor, cache, projected, spans, is_decode):
    """`spans` has each request's first position and its end. One more row is padding."""
    ring_size, window = (
        compressor.get_state_pool(None).ring_size,
        BlockTable(ints(PAGES), PAGE_SIZE),
    )
    starts, ends = ints(spans).T.contiguous()
    rows = [projected[request, start:end] for request, (start, end) in enumerate(spans)]
    indptr, rows = indptr_of(map(len, rows)), torch.cat([*rows, projected[0, :1]])
    slots, positions, requests = hipkv.slot_mapping(
        window, ends, len(rows), query_indptr=indptr, positions=True, requests=True
    )
    located = Rows(positions, requests, slots)
    calls = in_page_rings(ring_size, located, slots // RATIO, is_decode, window, starts, ends)
    compress(compressor, None, rows, calls, cache=cache)


@pytest.mark.parametrize("ring_size, drafts", [(8, 1), (16, 8)])
def test_chunks_drafts_and_a_prefix_hit(ring_size, drafts):
    scratch.reserve_workspace(256, DEVICE)
    states = full((6 * ring_size + 4, 4 * WIDTH), torch.nan, torch.float32)
    rings = SimpleNamespace(kv_score_buffer=SimpleNamespace(kv_score=states), ring_size=ring_size)
    compressor = SimpleNamespace(
        ratio=RATIO,
        overlap=True,
        ape=randn(RATIO, 2 * WIDTH).float(),
        norm=SimpleNamespace(weight=randn(WIDTH).float(), variance_epsilon=EPSILON),
        get_state_pool=lambda backend: rings,
    )
    cache = Cache(full((6, PAGE_SIZE // RATIO, WIDTH), torch.nan, torch.bfloat16))
    projected = randn(2, TOKENS, 4 * WIDTH).float()
    projected[1, :PAGE_SIZE] = projected[0, :PAGE_SIZE]

    # Chunks that start inside a group and a page, and are longer than a ring.
    for spans in [(0, 5), (0, 0)], [(5, 50), (0, 0)], [(50, 59), (32, 57)]:
        step(compressor, cache, projected, spans, is_decode=False)
    # Of each step's drafts only the first is accepted. They pass the end of a page.
    for first in range(59, 68):
        spans = [(start, start + drafts) for start in (first, first - 2)]
        drafted = randn(*projected.shape).float()
        for request, (start, _) in enumerate(spans):
            drafted[request, start] = projected[request, start]
        step(compressor, cache, drafted, spans, is_decode=True)
    step(compressor, cache, projected, [(68, TOKENS), (66, TOKENS)], is_decode=False)

    for pages, tokens in zip(PAGES, projected, strict=True):
        values, gates = tokens.chunk(2, -1)
        pooled = pool(values, gates + compressor.ape.repeat(TOKENS // RATIO, 1), RATIO, True)
        assert_near(cache.data[pages].flatten(0, 1), rms(pooled, compressor.norm.weight))
