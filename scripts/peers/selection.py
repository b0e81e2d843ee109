"""The cases of top-k and `select`, and how their peers are called.

Orders and ties differ, so the true scores of the chosen keys are compared.
"""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import hipkv

from .workloads import FP8, PAGE_SIZE, Entry, choose_calls, normal, shrink

DIM = 128
SGLANG_TOPK = "sglang.kernels.ops.attention.dsv4.topk"


def chosen_scores(scores: Tensor, chosen: Tensor) -> Tensor:
    found = scores.gather(1, chosen.long().clamp(min=0))
    return found.where(chosen >= 0, 0).sort().values


class TopK:
    def __init__(self, rows: int, width: int, k: int, is_clustered: bool) -> None:
        scores = normal(shrink(rows, 2), shrink(width, 4096), dtype=torch.float32)
        self.scores = 1.3 + 1e-4 * scores if is_clustered else scores
        self.k, self.calls = shrink(k, 64), choose_calls(self.scores.nbytes)

    def entry(self, name: str, run: Callable[[int], Tensor]) -> Entry:
        return Entry(name, run, lambda chosen: chosen_scores(self.scores, chosen))

    def entries(self, launch: hipkv.Launch) -> list[Entry]:
        return [
            self.entry("hipkv", lambda _: hipkv.topk(self.scores, self.k, launch=launch).indices),
            self.entry("PyTorch", lambda _: self.scores.topk(self.k, sorted=False).indices),
        ]


class Select:
    """The last `queries` of each request. In decode, each call has keys of its own."""

    def __init__(
        self, heads: int, requests: int, queries: int, keys: int, k: int, is_prefill: bool
    ) -> None:
        self.requests, self.queries = shrink(requests, 2), shrink(queries, 4)
        self.length, self.k, self.is_prefill = shrink(keys, 200), shrink(k, 16), is_prefill
        rows, columns = self.requests * self.queries, -(-self.length // PAGE_SIZE)
        self.calls = choose_calls(self.length * (4 * rows if is_prefill else self.requests * 132))
        self.inputs = 1 if is_prefill else self.calls
        pages = self.inputs * self.requests * columns
        self.codes = normal(pages, PAGE_SIZE, DIM, dtype=FP8)
        self.scales = 0.5 + torch.rand(pages, PAGE_SIZE)
        parts = [part.view(torch.uint8).flatten(1) for part in (self.codes, self.scales)]
        self.cache = hipkv.Cache(torch.cat(parts, 1).view(pages, PAGE_SIZE, -1), "indexer", FP8)
        self.tables = torch.randperm(pages, dtype=torch.int32).view(self.inputs, -1, columns)
        self.ends = torch.full((self.requests,), self.length, dtype=torch.int32)
        self.row_ends = (self.ends[:, None] + torch.arange(1 - self.queries, 1)).int()
        self.query = normal(self.inputs, rows, heads, DIM, dtype=FP8)
        self.weights = torch.randn(self.inputs, rows, heads)

    def keys(self, i: int) -> hipkv.IndexerKeys:
        table = hipkv.BlockTable(self.tables[i], page_size=PAGE_SIZE)
        return hipkv.IndexerKeys(
            cache=self.cache, table=table, ends=self.ends, rows_per_request=self.queries
        )

    def entry(self, name: str, run: Callable[[int], Tensor], gives_slots: bool) -> Entry:
        def result(chosen: Tensor) -> Tensor:
            if gives_slots:
                pages = self.tables.flatten().argsort() % self.tables.shape[2]
                found = pages[chosen.long() // PAGE_SIZE] * PAGE_SIZE + chosen % PAGE_SIZE
                chosen = found.where(chosen >= 0, -1)
            arguments = self.query[0], self.weights[0], self.keys(0), self.length
            return chosen_scores(hipkv.indexer_scores(*arguments), chosen)

        return Entry(name, run, result)

    def in_pytorch(self, call: int) -> Tensor:
        i = call % self.inputs
        table = self.tables[i].long()
        keys = self.codes.view(torch.uint8)[table].view(FP8).flatten(1, 2).bfloat16()
        query, weights = (
            tensor[i].unflatten(0, (self.requests, -1)) for tensor in (self.query, self.weights)
        )
        scores = torch.zeros(self.requests, self.queries, keys.shape[1])
        for head in range(query.shape[2]):
            products = query[:, :, head].bfloat16() @ keys.mT
            scores.addcmul_(products.relu_(), weights[:, :, head, None])
        scores *= self.scales[table].flatten(1)[:, None]
        scores.masked_fill_(torch.arange(keys.shape[1]) >= self.row_ends[..., None], -torch.inf)
        return scores.flatten(0, 1).topk(self.k, sorted=False).indices

    def entries(self, launch: hipkv.Launch) -> list[Entry]:
        keys = [self.keys(i) for i in range(self.inputs)]

        def run(call: int) -> Tensor:
            i = call % self.inputs
            arguments = self.query[i], self.weights[i], keys[i], self.k, keys[i].table
            return hipkv.select(*arguments, launch=launch).slots

        return [self.entry("hipkv", run, True), self.entry("PyTorch", self.in_pytorch, False)]


def sglang_topk(peer: Any, work: object) -> Iterator[Entry]:
    if not isinstance(work, TopK):
        return
    rows, width = work.scores.shape
    lengths = torch.full((rows,), width, dtype=torch.int32)
    plan = peer.plan_topk_v2(lengths)

    def run(_: int) -> Tensor:
        out = torch.empty(rows, work.k, dtype=torch.int32)
        peer.topk_transform_paged_v2(work.scores, lengths, None, out, PAGE_SIZE, plan)
        return out

    yield work.entry("SGLang-v2", run)


def deep_gemm_decode(peer: Any, topk: Any, work: Select) -> Entry:
    """With four queries, two blocks share each task."""
    units = peer.get_num_sms() // (2 if work.queries == 4 else 1)
    schedule = peer.get_paged_mqa_logits_metadata(work.row_ends, PAGE_SIZE, units)
    lengths, cache = work.row_ends.flatten(), work.cache.data[:, :, None]
    plan, row_tables = topk.plan_topk_v2(lengths), work.tables.repeat_interleave(work.queries, 1)

    def run(call: int) -> Tensor:
        i = call % work.inputs
        query = work.query[i].unflatten(0, (work.requests, -1)), None
        scores = peer.fp8_fp4_paged_mqa_logits(
            query, cache, work.weights[i], work.row_ends, work.tables[i], schedule, work.length
        )
        out = torch.empty(len(lengths), work.k, dtype=torch.int32)
        topk.topk_transform_paged_v2(scores, lengths, row_tables[i], out, PAGE_SIZE, plan)
        return out

    return work.entry("DeepGEMM+SGLang-v2", run, True)


def deep_gemm_prefill(peer: Any, topk: Any, work: Select) -> Entry:
    """It takes gathered keys, and looks up no pages. The gather is not counted."""
    table, ends = work.tables[0, 0].long(), work.row_ends[0]
    codes = work.codes.view(torch.uint8)[table].view(FP8).flatten(0, 1)
    keys, starts = (codes, work.scales[table].flatten()), torch.zeros_like(ends)

    def run(_: int) -> Tensor:
        query = work.query[0], None
        scores = peer.fp8_fp4_mqa_logits(query, keys, work.weights[0], starts, ends, work.length)
        out = torch.empty(len(ends), work.k, dtype=torch.int32)
        topk.topk_transform_ragged_v2(scores, ends, out_offsets=starts, out_indices=out)
        return out

    return work.entry("DeepGEMM+SGLang-v2", run, False)


def deep_gemm(peer: Any, work: object) -> Iterator[Entry]:
    """Its scores, with SGLang's top-k."""
    if isinstance(work, Select):
        make_entry = deep_gemm_prefill if work.is_prefill else deep_gemm_decode
        yield make_entry(peer, importlib.import_module(SGLANG_TOPK), work)
