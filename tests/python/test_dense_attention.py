"""`dense_mla` against PyTorch, which lists each query's slots from the rule in the header."""

import contextlib

import pytest
import torch
from torch._subclasses import FakeTensorMode

import hipkv
from hipkv import BlockTable, Cache, Launch
from support import (
    DEVICE,
    FP8,
    INF,
    IS_EMULATOR,
    assert_close,
    assert_near,
    assert_same_bits,
    attention,
    deepseek_cache,
    distinct,
    floats,
    full,
    indptr_of,
    ints,
    randn,
    seen_slots,
    slots_of,
    zero_bytes,
)

MORE_TRACERS = ["dynamic", "export", "symbolic_fx", "jit"]

SCALE = 0.05


def table_of(requests, columns):
    return distinct(requests * columns, requests * columns, torch.int32).view(requests, columns)


def assert_attends(result, q, rows, slots, sinks=None):
    out, lse, max_logit = attention(q, rows.flatten(0, -2), slots, SCALE, sinks)
    assert_near(result.out, out)
    if result.lse is not None:
        assert_close(result.lse, lse)
    if result.max_logit is not None:
        assert_close(result.max_logit, max_logit)


def test_equally_many_queries_with_every_output(call):
    q, data, pages = randn(6, 5, 576), randn(12, 4, 576), table_of(3, 4)
    lengths, sinks = [16, 1, 7], randn(5, dtype=torch.float32)
    result = call(
        hipkv.dense_mla,
        q[..., :512],
        Cache(data),
        BlockTable(pages),
        ints(lengths),
        SCALE,
        q_rope=q[..., 512:],
        sinks=sinks,
        lse=True,
        max_logit=True,
        splits=2,
    )
    assert_attends(result, q, data, seen_slots(pages, 4, lengths, [2] * 3), sinks)


@pytest.mark.parametrize("window", [None, 1, 6])
@pytest.mark.parametrize("causal", [True, False])
def test_any_number_of_queries_a_request(causal, window):
    data, pages, lengths, queries = randn(28, 3, 576), table_of(4, 7), [21, 9, 4, 2], [19, 0, 1, 3]
    q = randn(sum(queries) + 2, 3, 576)  # the last rows are padding
    result = hipkv.dense_mla(
        q,
        Cache(data),
        BlockTable(pages.long()),
        ints(lengths, torch.int64),
        SCALE,
        query_indptr=indptr_of(queries, torch.int64),
        causal=causal,
        window=window,
        lse=True,
    )
    slots = seen_slots(pages, 3, lengths, queries, causal, window)
    assert_attends(result, q, data, torch.nn.functional.pad(slots, (0, 0, 0, 2), value=-1))


@pytest.mark.parametrize("by_last_pages", [False, True])
def test_the_lists_of_list_pages(call, by_last_pages):
    q, data, pages, lengths = randn(4, 2, 512), randn(9, 4, 512), table_of(3, 3), [9, 0, 8]
    lists = hipkv.list_pages(BlockTable(pages, 4), ints(lengths), last_page_lens=True)
    out = randn(2, 4, 512).transpose(0, 1)
    result = call(
        hipkv.dense_mla,
        q,
        Cache(data),
        BlockTable(lists.pages[None]),
        None if by_last_pages else ints(lengths),
        SCALE,
        query_indptr=ints([0, 2, 3, 4]),
        window=5,
        page_indptr=lists.indptr,
        last_page_lens=lists.last_page_lens if by_last_pages else None,
        out=out,
    )
    assert result.out is out and result.lse is None
    assert_attends(result, q, data, seen_slots(pages, 4, lengths, [2, 1, 1], window=5))


@pytest.mark.parametrize("format", ["deepseek_v32", "deepseek_v4"])
def test_scaled_formats(format):
    (data, rows), pages = deepseek_cache(format, 4, 4), table_of(2, 2)
    q, cache = randn(4, 4, rows.shape[1]), Cache(data, format, FP8)
    result = hipkv.dense_mla(q, cache, BlockTable(pages), ints([8, 5]), SCALE)
    assert_attends(result, q, rows, seen_slots(pages, 4, [8, 5], [2, 2]))


def test_fp8_queries_and_keys_have_their_scales(call):
    q, data, pages = randn(2, 4, 576, dtype=FP8), randn(3, 4, 576, dtype=FP8), table_of(1, 3)
    cache, table = Cache(data, scale=floats(0.7)), BlockTable(pages)
    result = call(hipkv.dense_mla, q, cache, table, ints([11]), SCALE, q_scale=floats(1.3))
    assert result.out.dtype == torch.bfloat16
    assert_attends(result, q.double() * 1.3, data.double() * 0.7, seen_slots(pages, 4, [11], [2]))


@pytest.mark.parametrize("heads", [1, 20, 256])
def test_any_number_of_heads_in_fp16(heads):
    q, data = randn(3, heads, 576, dtype=torch.half), randn(5, 8, 576, dtype=torch.half)
    pages = table_of(1, 5)
    result = hipkv.dense_mla(q, Cache(data), BlockTable(pages), ints([37]), SCALE)
    assert_attends(result, q, data, seen_slots(pages, 8, [37], [3]))


def test_rows_that_no_query_sees_may_hold_nan():
    q, data, pages = randn(2, 2, 512), randn(4, 8, 512), table_of(1, 4)
    slots, poisoned = seen_slots(pages, 8, [21], [2], window=9), torch.full_like(data, torch.nan)
    poisoned.view(-1, 512)[slots[slots >= 0]] = data.view(-1, 512)[slots[slots >= 0]]
    result = hipkv.dense_mla(q, Cache(poisoned), BlockTable(pages), ints([21]), SCALE, window=9)
    assert_attends(result, q, data, slots)


@pytest.mark.parametrize("interleave", [1, 4])
def test_the_parts_of_context_parallel_ranks_merge_into_the_whole(interleave):
    q, tokens, ranks = randn(5, 2, 576), randn(24, 576), 3
    owners = torch.arange(24, device=DEVICE) // interleave % ranks
    parts = []
    for rank in range(ranks):
        cache = Cache(tokens[owners == rank].view(2, 4, 576))
        table = BlockTable(ints([[0, 1]]), world_size=ranks, rank=rank, interleave=interleave)
        parts.append(hipkv.dense_mla(q, cache, table, ints([22]), SCALE, lse=True))
        slots = seen_slots(ints([[0]]), 24, [22], [5])
        assert_attends(parts[-1], q, tokens, slots.where(owners == rank, -1))
    whole = hipkv.merge_attention([each.out for each in parts], [each.lse for each in parts])
    assert_attends(whole, q, tokens, slots)


def test_requests_past_the_live_count_have_no_keys(call):
    q, data, pages = randn(4, 2, 512), randn(2, 4, 512), table_of(2, 1)
    arguments = q, Cache(data), BlockTable(pages), ints([4, 4]), SCALE
    out, lse, _ = call(
        hipkv.dense_mla, *arguments, live_count=ints([1]), lse=True, positive_empty_lse=True
    )
    assert_near(
        out[:2], attention(q[:2], data.view(8, 512), seen_slots(pages, 4, [4], [2]), SCALE)[0]
    )
    assert not out[2:].any() and (lse[2:] == INF).all()


def test_a_request_alone_has_the_bits_of_its_batch_on_request():
    q, cache, pages = randn(6, 2, 512), Cache(randn(15, 64, 512)), table_of(3, 5)
    lengths = ints([300, 70, 320])
    batch = hipkv.dense_mla(q, cache, BlockTable(pages), lengths, SCALE, batch_invariant=True)
    alone = hipkv.dense_mla(
        q[1:2], cache, BlockTable(pages[:1]), lengths[:1], SCALE, batch_invariant=True
    )
    assert_same_bits(alone.out, batch.out[1:2])


def test_a_length_past_the_table_is_cut_with_a_fault():
    q, data, pages = randn(2, 2, 512), randn(2, 4, 512), table_of(2, 1)
    fault, table = ints([0], torch.int64), BlockTable(pages)
    result = hipkv.dense_mla(q, Cache(data), table, ints([4, 9]), SCALE, launch=Launch(fault=fault))
    assert_attends(result, q, data, slots_of(pages, 4))
    assert hipkv.decode_fault(fault).row == 1


def test_a_plan_sizes_the_workspace_and_launches_nothing():
    q, data, pages = randn(2, 2, 512), randn(8, 16, 512), table_of(1, 8)
    arguments = q, Cache(data), BlockTable(pages), ints([120]), SCALE
    out = full((2, 2, 512), 0, torch.bfloat16)
    plan = hipkv.plan(hipkv.dense_mla, *arguments, out=out)
    assert plan.num_kernels >= 1 and not out.any()
    workspace = zero_bytes(plan.workspace_bytes)
    with pytest.raises(ValueError, match="workspace has"):
        hipkv.dense_mla(*arguments, launch=Launch(workspace=workspace[:-1]))
    result = hipkv.dense_mla(*arguments, out=out, launch=Launch(workspace=workspace))
    assert_attends(result, q, data, seen_slots(pages, 16, [120], [2]))


@pytest.mark.parametrize("kind", ["fake", "meta"])
def test_tensors_without_memory_give_shapes_and_plans(kind):
    def arguments(device):
        data, q = (torch.empty(9, n, 576, dtype=torch.half, device=device) for n in (64, 16))
        pages = torch.empty(3, 40, dtype=torch.int32, device=device)
        return q, Cache(data), BlockTable(pages), pages.new_empty(3), SCALE

    with FakeTensorMode() if kind == "fake" else contextlib.nullcontext():
        blank = arguments(DEVICE if kind == "fake" else "meta")
        assert hipkv.dense_mla(*blank).out.shape == (9, 16, 512)
    plans = [hipkv.plan(hipkv.dense_mla, *each) for each in (blank, arguments(DEVICE))]
    assert plans[0].workspace_bytes == plans[1].workspace_bytes > 0
    assert plans[0].kernel == plans[1].kernel


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        ("window is 0", lambda: {"window": 0}),
        ("window is -1", lambda: {"window": -1}),
        ("both missing", lambda: {"seq_lens": None}),
        ("both set", lambda: {"last_page_lens": ints([1, 1])}),
        ("as many for each of 2 requests", lambda: {"q": randn(3, 2, 512)}),
        ("query_indptr has", lambda: {"query_indptr": ints([0, 2])}),
        ("expected 1 with page_indptr", lambda: {"page_indptr": ints([0, 1, 2])}),
    ],
)
def test_a_bad_argument_is_named(text, changes):
    arguments = {"q": randn(2, 2, 512), "cache": Cache(randn(2, 4, 512)), "seq_lens": ints([1, 1])}
    arguments |= {"table": BlockTable(table_of(2, 1)), "softmax_scale": SCALE}
    with pytest.raises(hipkv.Error, match=text):
        hipkv.dense_mla(**arguments | changes())


def test_inductor_compiles_a_step_for_any_batch():
    def step(data, pages, seq_lens, new_rows, q):
        cache, table = Cache(data), BlockTable(pages, 4)
        hipkv.mla_set(cache, hipkv.slot_mapping(table, seq_lens, q.shape[0]).slots, new_rows * 2)
        return hipkv.dense_mla(q, cache, table, seq_lens, SCALE).out * 2

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for batch in (3, 5):
        data = randn(2 * batch, 4, 512)
        twin = data.clone()
        inputs = table_of(batch, 2), full((batch,), 7), randn(batch, 512), randn(batch, 4, 512)
        assert_same_bits(compiled(data, *inputs), step(twin, *inputs))
        assert_same_bits(data, twin)


@pytest.mark.skipif(IS_EMULATOR, reason="PyTorch has graphs only on a GPU")
def test_a_graph_follows_its_lengths_and_queries():
    q, data, pages = randn(6, 8, 576), randn(40, 64, 576), table_of(2, 20)
    lengths, indptr = ints([3, 3]), ints([0, 3, 6])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = hipkv.dense_mla(
            q, Cache(data), BlockTable(pages), lengths, SCALE, query_indptr=indptr
        )
    lengths.copy_(ints([1280, 77]))
    indptr.copy_(ints([0, 1, 6]))
    graph.replay()
    assert_attends(result, q, data, seen_slots(pages, 64, [1280, 77], [1, 5]))
