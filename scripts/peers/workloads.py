"""The tensors of attention's and the cache's cases, and their calls in hipkv and plain PyTorch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hipkv

IS_GPU = hipkv.platform != "emulator"
POOL_ROWS, RUN_ROWS = (2**22, 32768) if IS_GPU else (1024, 256)
PAGE_SIZE, WINDOW_KEYS = 64, 128
FP8 = torch.float8_e4m3fn


class Entry(NamedTuple):
    name: str
    run: Callable[[int], Any]  # takes the call's number
    result: Callable[[Any], Tensor] = lambda output: output
    expected: Tensor | None = None  # where this peer computes something else than the case


class Paged(NamedTuple):
    """A case of attention as a dense kernel sees it. Each request has causal queries."""

    q: Tensor  # [inputs, rows, heads, width]
    data: Tensor  # [pages, page size, width]
    tables: Tensor  # [inputs, requests, columns]
    lengths: Tensor
    expected: Tensor | None = None

    @property
    def queries(self) -> int:
        return self.q.shape[1] // len(self.lengths)

    def query_indptr(self) -> Tensor:
        return torch.arange(len(self.lengths) + 1, dtype=torch.int32) * self.queries


def shrink(size: int, in_emulator: int) -> int:
    return size if IS_GPU else min(size, in_emulator)


def choose_calls(bytes_a_call: int) -> int:
    """Enough that cache rows come from memory, and not from L2."""
    return shrink(min(max(400_000_000 // bytes_a_call, 8), 128), 2)


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16 if dtype == FP8 else dtype).to(dtype)


@functools.lru_cache(maxsize=2)
def random_cache(format: str, rows: int, seed: int = 0) -> hipkv.Cache:
    torch.manual_seed(seed)
    kind, width = format.split("-")
    shape = (rows // PAGE_SIZE, PAGE_SIZE, int(width))
    if format not in ("fp8-656", "dsv4-584"):
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": FP8}[kind]
        return hipkv.Cache(normal(*shape, dtype=dtype))
    page_bytes = PAGE_SIZE * 656 if kind == "fp8" else -(-PAGE_SIZE * 584 // 576) * 576
    data = torch.zeros(shape[0], page_bytes, dtype=torch.uint8)[:, : PAGE_SIZE * shape[2]]
    cache = hipkv.Cache(
        data.view(FP8).view(shape), "deepseek_v32" if kind == "fp8" else "deepseek_v4"
    )
    parts = [normal(rows, part) for part in cache.widths]
    hipkv.mla_set(cache, torch.arange(rows), *parts, scaling=hipkv.Scaling(is_power_of_two=True))
    return cache


def gather(cache: hipkv.Cache, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """The decoded rows, in plain PyTorch."""
    if cache.format == "plain":
        return cache.data.flatten(0, 1)[slots].to(dtype)
    pages, page, row = (
        cache.data.view(torch.uint8).flatten(1),
        slots // PAGE_SIZE,
        slots % PAGE_SIZE,
    )
    if cache.format == "deepseek_v32":
        nope, scales, rope = pages.unflatten(1, (-1, 656))[page, row].split([512, 16, 128], -1)
        scales = scales.view(torch.float32)
    else:
        rows, exponents = (
            part.unflatten(1, (PAGE_SIZE, -1))[page, row]
            for part in pages.split(PAGE_SIZE * 576, 1)
        )
        nope, rope = rows.split([448, 128], -1)
        scales = torch.exp2(exponents[..., :7].float() - 127)
    nope = nope.view(FP8).to(dtype).unflatten(-1, (scales.shape[-1], -1)) * scales[..., None].to(
        dtype
    )
    return torch.cat([nope.flatten(-2), rope.view(torch.bfloat16)], -1)


def select_for_decode(inputs: int, requests: int, queries: int, keys: int) -> Tensor:
    """One query has its keys in no order, and several share about 90% of theirs."""
    scores = torch.randn(inputs * requests, 1, RUN_ROWS)
    if queries > 1:
        scores = scores + 0.1 * torch.randn(inputs * requests, queries, RUN_ROWS)
    chosen = scores.topk(keys).indices.view(inputs, -1, keys)
    return chosen.sort().values if queries > 1 else chosen


def select_for_prefill(rows: int, keys: int, kind: str | None) -> Tensor:
    positions = torch.arange(RUN_ROWS)
    if kind == "causal":
        return positions[:keys].where(positions[:keys] <= positions[:rows, None], -1)[None]
    scores = torch.randn(rows, RUN_ROWS)
    if kind != "overlap":
        return scores.topk(keys).indices[None]
    passing = torch.randn(-(-rows // 64), RUN_ROWS).repeat_interleave(64, 0)[:rows]
    scores = torch.randn(RUN_ROWS) + 0.5 * passing + 0.15 * scores
    age = positions[-rows:, None] - positions
    scores = scores.masked_fill(age < WINDOW_KEYS, torch.inf).masked_fill(age < 0, -torch.inf)
    return scores.topk(keys).indices.sort().values[None]


class Attention:
    """Prefill, which has 0 `queries`, repeats one input. In decode each request has its own run."""

    def __init__(
        self,
        format: str,
        heads: int,
        requests: int,
        keys: int,
        queries: int,
        kind: str | None = None,
    ) -> None:
        requests, keys = shrink(requests, 2), shrink(keys, RUN_ROWS // 2)
        self.heads, self.requests, self.rows = heads, requests, requests * max(queries, 1)
        self.has_fp8_products = kind == "qfp8"
        self.cache = random_cache(format, POOL_ROWS if queries else RUN_ROWS)
        self.caches = [self.cache]
        has_window = queries > 0 and format == "dsv4-584"
        row_bytes = self.cache.data[0, 0].nbytes
        self.calls = choose_calls(requests * (keys + has_window * WINDOW_KEYS) * row_bytes)
        self.inputs = self.calls if queries else 1
        is_shared = queries > 1 or kind in ("overlap", "causal")
        self.sharing = {"shared": is_shared, "request_rows": queries}
        if queries:
            row = torch.arange(self.inputs * self.rows).view(self.inputs, -1, 1)
            runs = row // queries * RUN_ROWS % POOL_ROWS
            self.slots = [(runs + select_for_decode(self.inputs, requests, queries, keys)).int()]
        else:
            self.slots = [select_for_prefill(self.rows, keys, kind).int()]
        self.lengths = (self.slots[0][0] >= 0).sum(1).int() if kind == "causal" else None
        if has_window:
            self.caches.append(random_cache(format, POOL_ROWS, seed=1))
            starts = torch.randint(RUN_ROWS - WINDOW_KEYS - queries, (row.numel(),))
            first = runs + starts[row // queries] + row % queries
            self.slots.append((first + torch.arange(WINDOW_KEYS)).int())
        width = sum(self.cache.widths)
        dtype = torch.float16 if format.startswith("fp16") else torch.bfloat16
        self.q = normal(
            self.inputs, self.rows, heads, width, dtype=FP8 if kind == "qfp8" else dtype
        )
        self.sinks, self.scale = normal(heads, dtype=torch.float32), width**-0.5

    def ours(self, launch: hipkv.Launch, call: int, has_sinks: bool = True) -> Tensor:
        i = call % self.inputs
        keys, *extra = (
            hipkv.Keys(cache, slots[i], self.lengths, **self.sharing)
            for cache, slots in zip(self.caches, self.slots, strict=True)
        )
        sinks, extra_keys = self.sinks if has_sinks else None, extra[0] if extra else None
        return hipkv.sparse_mla(
            self.q[i],
            keys,
            self.scale,
            sinks=sinks,
            extra_keys=extra_keys,
            fp8_products=self.has_fp8_products,
            launch=launch,
        ).out

    def pytorch(self, call: int) -> Tensor:
        i, outputs = call % self.inputs, []
        for first in range(0, self.rows, 512):  # which bounds the memory of the gathered rows
            q, part = self.q[i, first : first + 512], slice(first, first + 512)
            q = q.bfloat16() if self.has_fp8_products else q
            lists = [
                gather(cache, slots[i, part], q.dtype)
                for cache, slots in zip(self.caches, self.slots, strict=True)
            ]
            keys = torch.cat(lists, 1) if len(lists) > 1 else lists[0]
            logits = (q @ keys.mT).float() * self.scale
            if self.lengths is not None:
                logits.masked_fill_(self.slots[0][i, part, None] < 0, -torch.inf)
            total = logits.logsumexp(-1).logaddexp(self.sinks)
            outputs.append((logits - total[..., None]).exp().to(q.dtype) @ keys[..., :512])
        return torch.cat(outputs)

    def without_sinks(self) -> Tensor:
        return self.ours(hipkv.Launch(), 0, has_sinks=False)

    def paged(self) -> Paged:
        """A causal prefill is one request. Otherwise each row is one, and each key is a page."""
        data = self.cache.data
        if self.lengths is not None:
            tables = torch.arange(-(-self.rows // PAGE_SIZE), dtype=torch.int32)[None, None]
            return Paged(self.q, data, tables, self.lengths[-1:].clone(), self.without_sinks())
        lengths = (self.slots[0][0] >= 0).sum(1).int()
        return Paged(
            self.q, data.flatten(0, 1)[:, None], self.slots[0], lengths, self.without_sinks()
        )

    def entries(self, launch: hipkv.Launch) -> list[Entry]:
        return [
            Entry("hipkv", functools.partial(self.ours, launch)),
            Entry("PyTorch", self.pytorch),
        ]


class Dense:
    """Each call has other pages. With fp8 products, the query is fp8 too."""

    def __init__(self, format: str, heads: int, requests: int, tokens: int, queries: str) -> None:
        self.has_fp8_products, self.scale = queries == "fp8", 576**-0.5
        requests, tokens = shrink(requests, 2), shrink(tokens, 2 * PAGE_SIZE)
        columns, count = -(-tokens // PAGE_SIZE), 1 if self.has_fp8_products else int(queries)
        self.calls = choose_calls(
            requests * tokens * random_cache(format, PAGE_SIZE).data[0, 0].nbytes
        )
        pages = self.calls * requests * columns
        self.cache = random_cache(format, pages * PAGE_SIZE)
        self.pages = torch.randperm(pages, dtype=torch.int32).view(self.calls, requests, columns)
        self.lengths = torch.full((requests,), tokens, dtype=torch.int32)
        dtype = (
            self.cache.data.dtype
            if self.has_fp8_products or format == "fp16-576"
            else torch.bfloat16
        )
        self.q = normal(self.calls, requests, count, heads, 576, dtype=dtype)

    def ours(self, launch: hipkv.Launch, call: int) -> Tensor:
        q, table = self.q[call].flatten(0, 1), hipkv.BlockTable(self.pages[call])
        return hipkv.dense_mla(
            q,
            self.cache,
            table,
            self.lengths,
            self.scale,
            fp8_products=self.has_fp8_products,
            launch=launch,
        ).out

    def pytorch(self, call: int) -> Tensor:
        q, (requests, count) = self.q[call].bfloat16(), self.q.shape[1:3]
        slots = (self.pages[call, :, :, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten(1)
        keys = gather(self.cache, slots, q.dtype)
        ends = self.lengths[:, None] - count + 1 + torch.arange(count)
        is_later = torch.arange(slots.shape[1]) >= ends[..., None, None]
        logits = (q.flatten(1, 2) @ keys.mT).view(*q.shape[:3], -1).float() * self.scale
        weights = logits.masked_fill(is_later, -torch.inf).softmax(-1).to(q.dtype)
        return (weights.flatten(1, 2) @ keys[..., :512]).view(requests * count, -1, 512)

    def paged(self) -> Paged:
        return Paged(self.q.flatten(1, 2), self.cache.data, self.pages, self.lengths)

    def entries(self, launch: hipkv.Launch) -> list[Entry]:
        return [
            Entry("hipkv", functools.partial(self.ours, launch)),
            Entry("PyTorch", self.pytorch),
        ]


class Copy:
    def __init__(self, direction: str, kind: str, rows: int) -> None:
        rows, self.is_set = shrink(rows, 16), direction == "set"
        self.cache = random_cache(f"{kind}-576", POOL_ROWS)
        self.calls = choose_calls(2 * rows * self.cache.data[0, 0].nbytes)
        self.slots = [torch.randperm(POOL_ROWS)[:rows].clone() for _ in range(self.calls)]

    def entries(self, launch: hipkv.Launch) -> list[Entry]:
        cache, slots = self.cache, self.slots
        rows = cache.data.flatten(0, 1).view(torch.int64)
        if not self.is_set:
            return [
                Entry(
                    "hipkv",
                    lambda i: hipkv.mla_get(cache, slots[i], launch=launch),
                    lambda parts: torch.cat([part.view(torch.int64) for part in parts], 1),
                ),
                Entry("PyTorch", lambda i: rows[slots[i]]),
            ]
        source = normal(self.calls, len(slots[0]), 576, dtype=cache.data.dtype)

        def take_written(_: object) -> Tensor:
            written = rows[slots[0]]
            rows[slots[0]] = 0
            return written

        return [
            Entry(
                "hipkv",
                lambda i: hipkv.mla_set(cache, slots[i], *source[i].split(512, 1), launch=launch),
                take_written,
            ),
            Entry(
                "PyTorch",
                lambda i: rows.index_copy_(0, slots[i], source[i].view(torch.int64)),
                take_written,
            ),
        ]
