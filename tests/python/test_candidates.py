"""Candidate blocks against plain PyTorch."""

import pytest
import torch

import hipkv
from hipkv import BlockTable, Cache, IndexerKeys
from hipkv.compat import vllm
from support import FP8, INF, assert_same_bits, floats, indexer_cache, ints, randn


def best_blocks(row, k):
    maxima = torch.stack([block.max() for block in row.split(8)])
    maxima[-1] = INF
    best = sorted(maxima.topk(min(k, len(maxima))).indices.tolist())
    return best + [-1] * (k - len(best))


def masked(scores, ranges, blocks):
    expected = torch.full_like(scores, -INF)
    for row, (start, end) in enumerate(ranges):
        kept = [key for key in range(start, end) if (key - start) // 8 in blocks[row]]
        expected[row, kept] = scores[row, kept]
    return expected


def test_top_blocks_and_their_mask(call):
    scores, ranges = randn(2, 100, dtype=torch.float32), [(3, 90), (5, 20)]
    bounds = {"starts": ints([3, 5]), "ends": ints([90, 20])}
    blocks = call(hipkv.top_blocks, scores, 4, 8, **bounds)
    assert blocks.tolist() == [best_blocks(scores[i, a:b], 4) for i, (a, b) in enumerate(ranges)]
    expected = masked(scores, ranges, blocks.tolist())
    call(hipkv.mask_blocks, scores, blocks, 8, **bounds)
    assert torch.equal(scores, expected)


def test_listed_keys_keep_their_scores_and_select_keeps_to_them():
    table, blocks = BlockTable(ints([[2, 0, 1]]), page_size=16), ints([[5, -1, 1]])
    keys = IndexerKeys(
        Cache(indexer_cache(3, 16)[0], "indexer", "fp8_e4m3"), table, ends=ints([43])
    )
    query = randn(1, 32, 128, dtype=FP8), randn(1, 32).float()
    scores = hipkv.indexer_scores(*query, keys, 48)
    listed = hipkv.indexer_scores(*query, keys, 24, blocks=blocks, block_size=8)
    assert_same_bits(listed, torch.cat([scores[:, 40:], floats([[-INF] * 8]), scores[:, 8:16]], 1))
    hipkv.mask_blocks(scores, blocks, 8)
    for any_order in (False, True):
        chosen = hipkv.select(
            *query, keys, 5, blocks=blocks, block_size=8, tokens=True, any_order=any_order
        )
        assert torch.equal(chosen.tokens.sort().values, hipkv.topk(scores, 5).indices)


@pytest.mark.parametrize("starts", [None, [3, 5]])
def test_vllms_rows_of_a_group_share_their_bounds(starts):
    logits, out = randn(4, 100, dtype=torch.float32), ints([[7] * 5] * 4)
    ranges = [((starts or [0, 0])[row // 2], [100, 17][row // 2]) for row in range(4)]
    bounds = starts and ints(starts), ints([100, 17])
    vllm.select_candidate_blocks(logits, *bounds, 4, 8, out, 2)
    best = [best_blocks(logits[row, start:end], 4) for row, (start, end) in enumerate(ranges)]
    assert out.tolist() == [[*blocks, 7] for blocks in best]

    blocks = [[1, 50], [1, -1], [0, 50], [1, 0]]
    expected = masked(logits, ranges, blocks)
    expected[0, -1] = logits[0, -1]  # for the block past the width
    vllm.apply_candidate_mask(logits, *bounds, ints(blocks), 8, 2)
    assert torch.equal(logits, expected)
