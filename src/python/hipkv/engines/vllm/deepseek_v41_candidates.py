"""The layer of DeepSeek-V4.1 that also chooses the candidate blocks for later ones."""

from typing import Any

import torch
from torch import Tensor

import hipkv

from .._common import most_keys, scratch, shaped

_MOST_SCORES = 1 << 26  # at a time, which take 256 MiB


def _aligned(keys: int) -> int:
    return -(-keys // 64) * 64


class CandidateSource:
    """`select` keeps its scores to itself, so this runs its stages one by one."""

    def __init__(self, layer: Any, keys: int) -> None:
        self.layer, self.blocks = layer, layer.candidate_block_buffer
        rows, width = layer.max_num_batched_tokens, _aligned(keys)
        count = max(min(rows * width, _MOST_SCORES), width)
        self.scores = scratch.reserve("scores", count, torch.float32, self.blocks.device)
        scores = shaped(count // width, width, dtype=torch.float32)
        sizes = self.blocks.shape[1], layer.candidate_block_size
        self.workspace_bytes = hipkv.plan(hipkv.top_blocks, scores, *sizes).workspace_bytes

    def select(self, query: Tensor, weights: Tensor, scales: Any, step: Any) -> None:
        """Fills the layer's `slots`, and the model's list of blocks."""
        layer, rows, launch = self.layer, step.num_actual_tokens, scratch.launch
        width = _aligned(most_keys(step.longest, layer.compress_ratio))
        chosen, chunk = layer.topk_indices_buffer[:rows], len(self.scores) // width
        for first in range(0, rows, chunk):
            part = slice(first, min(first + chunk, rows))
            ends, blocks = step.counts[part], self.blocks[part]
            scores = hipkv.indexer_scores(
                query[part],
                weights[part],
                layer.indexer_keys(layer.key_cache, part),
                width,
                query_scales=None if scales is None else scales[part],
                fill_rest=False,
                scores=self.scores[: len(ends) * width].view(-1, width),
                launch=launch,
            )
            count, size = blocks.shape[1], layer.candidate_block_size
            hipkv.top_blocks(scores, count, size, ends=ends, blocks=blocks, launch=launch)
            hipkv.topk(scores, chosen.shape[1], ends=ends, indices=chosen[part], launch=launch)
        hipkv.index_to_slot(
            step.table, chosen, requests=step.requests, slots=layer.slots[:rows], launch=launch
        )
