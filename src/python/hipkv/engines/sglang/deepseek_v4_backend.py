"""hipkv's backend for DeepSeek-V4 and V4.1. Each step lists the slots that the layers share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import hipkv
from hipkv import BlockTable

from .._common import INDEXED_RATIO, most_keys, refuse
from .deepseek_v4_compressor import Call, Rows, in_page_rings, in_request_rings
from .steps import PagedBackend


class Compressed(NamedTuple):
    """For the layers of one ratio."""

    table: BlockTable
    most_keys: int  # of a request
    calls: list[Call]
    listed: tuple[Tensor, ...] = ()  # without an indexer: each query's slots, and their count
    key_table: BlockTable | None = None  # in V4.1, whose indexer has smaller pages


class CompressedBackend(PagedBackend):
    """A page of tokens has the page of the same number in each compressed cache."""

    def __init__(self, runner: Any, draft_step: int = 0) -> None:
        super().__init__(runner, draft_step)
        pool = self.token_to_kv_pool
        if not hasattr(pool, "present_ratios"):
            raise refuse("a draft model that is not DeepSeek-V4's own")
        self.ratios = pool.present_ratios

    def _allocate(self, requests: int) -> tuple[Tensor, ...]:
        """Also the window's pages. Those are looked up for every column, so each holds a page."""
        pages, *rest = super()._allocate(requests)
        return pages.zero_(), *rest, torch.empty_like(pages, dtype=torch.int64)

    def _describe(self, batch: Any, *buffers: Tensor) -> None:
        super()._describe(batch, *buffers[:-1])
        pages = self.forward_metadata.pages
        first_slots = self.token_to_kv_pool.full_to_swa_index_mapping[:: self.page_size]
        window_pages = buffers[-1][: len(pages)]
        torch.floor_divide(first_slots[pages], self.page_size, out=window_pages)
        self.window_table = BlockTable(window_pages, self.page_size)

    def init_forward_metadata(self, batch: Any) -> None:
        super().init_forward_metadata(batch)
        self.init_forward_metadata_in_graph(batch)

    def init_forward_metadata_in_graph(self, batch: Any) -> None:
        step = self.forward_metadata
        mapping: Any = hipkv.slot_mapping(
            self.window_table,
            step.lengths,
            sum(batch.extend_seq_lens_cpu) if step.uniform_rows is None else step.uniform_rows,
            query_indptr=step.query_indptr,
            positions=True,
            requests=True,
        )
        self.rows = Rows(mapping.positions, mapping.requests, mapping.slots)
        self.window = self._last(self.window_table, self.token_to_kv_pool.sliding_window).slots
        self.compressed = {ratio: self._compressed(batch, ratio) for ratio in self.ratios}

    def _last(self, table: BlockTable, width: int, **options: Any) -> Any:
        positions, requests, _ = self.rows
        return hipkv.window_slots(
            table, positions, width, requests=requests, compact=True, **options
        )

    def _compressed(self, batch: Any, ratio: int) -> Compressed:
        step = self.forward_metadata
        is_decode = step.uniform_rows is not None
        # Decode may be in a graph, which must serve the longest request that SGLang allows.
        lengths = None if is_decode else batch.seq_lens_cpu
        longest = self.slots.shape[1] if lengths is None else int(lengths.max())
        table, most = BlockTable(step.pages, self.page_size // ratio), most_keys(longest, ratio)
        latest = self._last(table, 1, compression=ratio).slots[:, 0]
        if ratio == 1:
            calls = [Call(self.rows.positions, None, latest)]
            return Compressed(table, most, calls, key_table=self._key_table(ratio))
        writes = self.token_to_kv_pool.get_ring_size(ratio), self.rows, latest, is_decode
        if ratio == INDEXED_RATIO:
            starts = step.lengths - step.query_indptr.diff()
            calls = in_page_rings(*writes, self.window_table, starts, step.lengths)
            return Compressed(table, most, calls)
        calls = in_request_rings(*writes, batch.req_pool_indices)
        if ratio == 2:
            return Compressed(table, most, calls, key_table=self._key_table(ratio))
        listed = self._last(table, most, compression=ratio, counts=True)
        return Compressed(table, most, calls, listed)

    def _key_table(self, ratio: int) -> BlockTable:
        """A key has the slot of its compressed row."""
        size = self.token_to_kv_pool.get_index_k_page_size(ratio)
        pages, count = self.forward_metadata.pages, self.page_size // ratio // size
        parts = torch.arange(count, dtype=pages.dtype, device=pages.device)
        return BlockTable(parts.add(pages[..., None], alpha=count).flatten(1), size)
