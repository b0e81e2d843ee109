"""DeepSeek-V4.1's compressors and indexers, for both plug-ins.

A few layers write compressed rows and the indexer's keys, and a few more choose among them. Every
other layer reads the cache, and the slots, that the last of those left.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hipkv
from hipkv import BlockTable, IndexerKeys, Norm, Rotation

from ._common import most_keys, scratch, selection_bytes, shaped

_MOST_SCORES = 1 << 26  # at a time, which take 256 MiB


def compress(
    values: Tensor, ratio: int, norm: Tensor, epsilon: float, rotation: Rotation, **options: Any
) -> None:
    hipkv.compress(
        values,
        rotation.positions,
        ratio,
        norm=Norm("rms", norm, epsilon),
        rotation=rotation,
        round_normed=True,
        launch=scratch.launch,
        **options,
    )


def lacks_an_indexer(model: Any) -> bool:
    """Later layers would then take slots that were chosen in another cache."""
    return not set(model.kv_source_layer_ids) <= set(model.index_source_layer_ids)


class Query(NamedTuple):
    codes: Tensor
    weights: Tensor
    scales: Tensor | None  # of MXFP4

    def rows(self, part: slice) -> "Query":
        scales = None if self.scales is None else self.scales[part]
        return Query(self.codes[part], self.weights[part], scales)


class Choice(NamedTuple):
    """For each of a step's rows."""

    slots: Tensor
    keys: Tensor
    blocks: Any  # None if the model has no candidates


def _aligned(keys: int) -> int:
    return -(-keys // 64) * 64


class Chooser:
    """The top-k of one layer's indexer, for at most so many `rows` of `longest` tokens."""

    def __init__(self, model: Any, layer: int, rows: int, longest: int, device: Any) -> None:
        keys = most_keys(longest, model.compress_ratios[layer])
        sizes = rows, model.index_n_heads, model.index_topk, keys
        self.workspace_bytes = selection_bytes(*sizes)
        source = getattr(model, "candidate_source_layer_id", -1)
        self.blocks = getattr(model, "candidate_topk_blocks", 0) if 0 <= source <= layer else 0
        self.block_size = model.candidate_block_size if self.blocks else 0
        self.is_source = self.blocks > 0 and layer == source
        needed = 0
        if self.is_source:
            width = _aligned(keys)
            count = max(min(rows * width, _MOST_SCORES), width)
            self.scores = scratch.reserve("scores", count, torch.float32, device)
            scores = shaped(count // width, width, dtype=torch.float32)
            needed = hipkv.plan(
                hipkv.top_blocks, scores, self.blocks, self.block_size
            ).workspace_bytes
        elif self.blocks:
            blocks = shaped(rows, self.blocks, dtype=torch.int32)
            needed = selection_bytes(*sizes, blocks=blocks, block_size=self.block_size)
        self.workspace_bytes = max(self.workspace_bytes, needed)

    def choose(
        self, query: Query, keys: IndexerKeys, table: BlockTable, most: int, choice: Choice
    ) -> None:
        """`table` is that of the compressed rows, of which no request has more than `most`."""
        # While every block would be a candidate, no layer needs them.
        has_candidates = 0 < self.blocks * self.block_size < most
        if has_candidates and self.is_source:
            self._choose_with_blocks(query, keys, table, _aligned(most), choice)
            return
        hipkv.select(
            query.codes,
            query.weights,
            keys,
            choice.keys.shape[1],
            table,
            query_scales=query.scales,
            blocks=choice.blocks if has_candidates else None,
            block_size=self.block_size if has_candidates else 0,
            max_keys=most,
            keep_pools=True,
            slots=choice.slots,
            tokens=choice.keys,
            launch=scratch.launch,
        )

    def _choose_with_blocks(
        self, query: Query, keys: Any, table: BlockTable, width: int, choice: Choice
    ) -> None:
        """`select` keeps its scores to itself, so this runs its stages one by one."""
        launch, chunk, counts = scratch.launch, len(self.scores) // width, keys.positions + 1
        if keys.pool_size > 1:
            counts //= keys.pool_size
        for first in range(0, len(counts), chunk):
            part = slice(first, first + chunk)
            codes, weights, scales = query.rows(part)
            ends, blocks, chosen = counts[part], choice.blocks[part], choice.keys[part]
            scores = hipkv.indexer_scores(
                codes,
                weights,
                replace(keys, positions=keys.positions[part], requests=keys.requests[part]),
                width,
                query_scales=scales,
                fill_rest=False,
                scores=self.scores[: len(ends) * width].view(-1, width),
                launch=launch,
            )
            sizes = self.blocks, self.block_size
            hipkv.top_blocks(scores, *sizes, ends=ends, blocks=blocks, launch=launch)
            hipkv.topk(scores, chosen.shape[1], ends=ends, indices=chosen, launch=launch)
        hipkv.index_to_slot(
            table, choice.keys, requests=keys.requests, slots=choice.slots, launch=launch
        )
