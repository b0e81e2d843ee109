"""A call means the same under every tracer, mode and transform of PyTorch, or is refused."""

import contextlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import hipkv
from hipkv import BlockTable, Cache, Keys, KVCache, Pool
from support import (
    DEVICE,
    IS_EMULATOR,
    assert_same_bits,
    floats,
    full,
    ints,
    key_lists,
    randn,
    zero_bytes,
)
from tracers import TRACERS, traced


def zeros(*shape):
    return full(shape, 0, torch.bfloat16)


def facts(plan):
    return plan.num_kernels, plan.workspace_bytes, plan.kernel


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(str(op))
        return op(*args, **kwargs or {})


def step(data, slots, rows, q):
    hipkv.mla_set(Cache(data), slots, rows)
    pool = Pool(Cache(data))
    hipkv.copy_rows(pool, slots, pool, slots.flip(0), overlapping=True)
    return hipkv.sparse_mla(q, Keys(Cache(data), slots[:, None]), 0.05).out


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_keeps_every_call(tracer):
    data, slots, rows = zeros(4, 2, 512), ints([5, 0, 3]), randn(3, 512)
    out = traced(tracer, step, data, slots, rows, randn(3, 2, 512))
    assert_same_bits(data.flatten(0, 1)[slots.long()], rows.flip(0))
    assert_same_bits(out, rows.flip(0)[:, None].repeat(1, 2, 1))


def test_torchscript_keeps_a_write_to_a_constant():
    data, slots = zeros(2, 8), ints([1])

    def write(tensors):
        hipkv.mla_set(Cache(data), slots, tensors[0])
        return tensors[0] + 1

    rows = randn(1, 8)
    TRACERS["jit"](write, [randn(1, 8)])([rows])
    assert_same_bits(data[1:], rows)


@pytest.mark.parametrize("tracer", ["dynamic", "export", "strict_export", "symbolic_fx"])
def test_one_graph_serves_every_size(tracer):
    def call(tensors):
        scores, pages = tensors
        indices = hipkv.topk(scores, 3, by_score=True).indices
        return hipkv.index_to_slot(BlockTable(pages, 4), indices).slots

    def inputs(rows, width):
        return [randn(rows, width, dtype=torch.float32), key_lists(rows, width, 99)]

    graph = TRACERS[tracer](call, inputs(5, 7))
    graph(inputs(5, 7))
    with torch.compiler.set_stance("fail_on_recompile"):
        for tensors in (inputs(2, 11), inputs(13, 6)):
            assert torch.equal(graph(tensors), call(tensors))


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_plan_launches_nothing_under_a_tracer(tracer):
    def plans(data, slots, rows, q):
        write = hipkv.plan(hipkv.mla_set, Cache(data), slots, rows)
        attend = hipkv.plan(hipkv.sparse_mla, q, Keys(Cache(data), slots[:, None]), 0.05, splits=2)
        return slots.new_tensor([write.num_kernels, len(write.kernel), attend.workspace_bytes])

    data = zeros(4, 2, 512)
    arguments = data, ints([5, 0, 3]), randn(3, 512), randn(3, 2, 512)
    expected = plans(*arguments).tolist()
    assert expected[:2] == [1, len("mla_set")] and expected[2] > 0
    assert traced(tracer, plans, *arguments).tolist() == expected
    assert not data.any()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_function_returns_its_plan_and_can_fall_back(fullgraph):
    @torch.compile(backend="aot_eager", fullgraph=fullgraph)
    def plan_or_none(scores, k):
        try:
            return scores + 1, hipkv.plan(hipkv.topk, scores, k)
        except hipkv.UnsupportedError:
            return scores + 1, None

    torch.compiler.reset()
    for width in (40_000, 90_000, 8):
        scores = floats([[0] * width])
        assert facts(plan_or_none(scores, 4)[1]) == facts(hipkv.plan(hipkv.topk, scores, 4))
    assert plan_or_none(scores, 4097)[1] is None


@pytest.mark.parametrize("kind", ["fake", "meta"])
def test_tensors_without_memory_give_shapes_and_plans(kind):
    def arguments(device):
        data, q = (torch.empty(9, n, 576, dtype=torch.half, device=device) for n in (64, 16))
        return q, Keys(Cache(data), torch.empty(9, 2048, dtype=torch.int32, device=device)), 0.05

    expected = facts(hipkv.plan(hipkv.sparse_mla, *arguments(DEVICE)))
    with FakeTensorMode() if kind == "fake" else contextlib.nullcontext():
        blank = arguments(DEVICE if kind == "fake" else "meta")
        assert hipkv.sparse_mla(*blank).out.shape == (9, 16, 512)
    assert hipkv.sparse_mla(*blank, lse=True).lse.shape == (9, 16)
    assert facts(hipkv.plan(hipkv.sparse_mla, *blank)) == expected


def test_one_meta_tensor_does_not_cancel_a_real_write():
    with pytest.raises(hipkv.ArgumentError, match="nope is on meta"):
        hipkv.mla_set(Cache(zeros(2, 8)), ints([0]), randn(1, 8).to("meta"))


def test_a_dispatch_mode_sees_calls_but_no_plans():
    data, slots, rows = zeros(2, 8), ints([1]), randn(1, 8)
    with Recorder() as mode:
        assert hipkv.plan(hipkv.mla_set, Cache(data), slots, rows).num_kernels == 1
        hipkv.mla_set(Cache(data), slots, rows)
    assert mode.ops == ["hipkv.mla_set.default"]
    assert_same_bits(data[1:], rows)
    with Recorder(), pytest.raises(hipkv.DTypeError, match="cache is a Tensor"):
        hipkv.mla_set(data, slots, rows)


@pytest.mark.skipif(not IS_EMULATOR, reason="only the emulator takes NumPy's arrays")
def test_numpy_runs_under_a_mode_unless_it_is_mixed_with_tensors():
    data, rows = numpy.zeros((2, 8), numpy.float16), numpy.ones((1, 8), numpy.float16)
    with Recorder():
        hipkv.mla_set(Cache(data), numpy.array([1]), rows)
        with pytest.raises(hipkv.DTypeError, match="is a ndarray"):
            hipkv.mla_set(Cache(data), ints([0]), rows)
    assert data.any(1).tolist() == [False, True]


def test_symbolic_trace_is_refused_and_runs_nothing():
    data, slots, rows = zeros(2, 8), ints([1]), randn(1, 8)
    for function in (
        lambda x: hipkv.mla_set(Cache(data), slots, x),
        lambda x: hipkv.mla_set(Cache(data), slots, rows),
        lambda x: hipkv.topk(x, 1),
    ):
        with pytest.raises(hipkv.UnsupportedError, match="symbolic_trace cannot follow"):
            torch.fx.symbolic_trace(function)
    assert not data.any()


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.vmap(f)(x[None]),
        lambda f, x: torch.func.grad(f)(x),
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.func.functionalize(f)(x),
    ],
    ids=["vmap", "grad", "jvp", "functionalize"],
)
def test_function_transforms_are_refused(transform):
    def best(scores):
        return hipkv.topk(scores, 1, top_scores=True).top_scores.sum()

    with pytest.raises(hipkv.UnsupportedError, match="under a transform"):
        transform(best, floats([[1, 2]]))
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"transform|functional"):
        torch.compile(transform, backend="aot_eager")(best, floats([[1, 2]]))


@pytest.mark.parametrize("tracer", ["compile", "export", "make_fx", "symbolic_trace"])
def test_a_thread_calls_while_another_traces(tracer):
    data, slots, rows = zeros(2, 8), ints([1]), randn(1, 8)
    is_tracing, has_called = threading.Event(), threading.Event()

    def pause(value, *_):
        is_tracing.set()
        assert has_called.wait(100)
        return value

    def call():
        try:
            assert is_tracing.wait(100)
            plan = hipkv.plan(hipkv.mla_set, Cache(data), slots, rows)
            was_written = bool(data.any())
            hipkv.mla_set(Cache(data), slots, rows)
            return plan.num_kernels, was_written
        finally:
            has_called.set()

    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(call)
        if tracer == "compile":
            torch.compiler.reset()
            torch.compile(lambda x: x + 1, backend=pause)(rows)
        elif tracer == "symbolic_trace":
            torch.fx.symbolic_trace(lambda x: pause(x + 1))
        else:
            TRACERS[tracer](lambda tensors: pause(tensors[0] + 1), [randn(2, 8)])
    assert result.result() == (1, False)
    assert_same_bits(data[1:], rows)


def test_dynamo_does_not_read_the_loaded_modules():
    """It fails if an import changes them meanwhile."""
    data, slots = zeros(2, 8), ints([1])
    write = torch._dynamo.explain(lambda rows: hipkv.mla_set(Cache(data), slots, rows))
    guards = [guard.name for guard in write(randn(1, 8)).out_guards]
    assert guards
    assert not [name for name in guards if "sys.modules" in name]


def test_tracers_need_no_import():
    code = f"""
import hipkv, torch
data, slots = torch.zeros(2, 8, device="{DEVICE}"), torch.ones(1, device="{DEVICE}").int()
write = lambda rows: hipkv.mla_set(hipkv.Cache(data), slots, rows)
write = torch.compile(write, fullgraph=True, backend="aot_eager")
write(data[:1] + 1)
import wave
with torch.compiler.set_stance("fail_on_recompile"):
    write(data[:1] + 2)
assert data[:, 0].tolist() == [0, 2]
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def as_given(keys, values):
    return KVCache(keys, values)


def split_inside(layer):
    return KVCache(layer[:, 0], layer[:, 1])


def typed_inside(layer):
    return KVCache(*[half.view(torch.half) for half in layer.unbind(0)])


def one_typed_inside(layer):
    return KVCache(torch.empty_like(layer[0], dtype=torch.half), layer[1].view(torch.half))


# A pool is [layers, 2, 2, P, H, D], and has two pages in either of the middle dimensions.
SHARED_STORAGE = {
    "interleaved": (as_given, lambda layer: layer.unbind(1)),
    "halves": (as_given, lambda layer: layer.unbind(0)),
    "split_inside": (split_inside, lambda layer: [layer]),
    "one_typed_inside": (one_typed_inside, lambda layer: [layer]),
    "typed_inside": (typed_inside, lambda layer: [layer]),
}


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("form", SHARED_STORAGE)
def test_a_compiled_write_reaches_each_layer_of_a_pool(form, backend, dynamic):
    cache_of, inputs_of = SHARED_STORAGE[form]
    slots, keys, values = ints([1, 6]), randn(2, 3, 8), randn(2, 3, 8)

    def write(*inputs):
        hipkv.kv_set(cache_of(*inputs), slots, keys, values)

    torch.compiler.reset()
    compiled = torch.compile(write, fullgraph=True, backend=backend, dynamic=dynamic)
    pool = torch.randint(1, 999, (3, 2, 2, 4, 3, 8), device=DEVICE).bfloat16()
    expected = pool.clone()
    for layer in (0, 1, 2):
        write(*inputs_of(expected[layer]))
        is_settled = layer == 2 and form != "interleaved"
        with torch.compiler.set_stance("fail_on_recompile" if is_settled else "default"):
            compiled(*inputs_of(pool[layer]))
        assert_same_bits(pool, expected)


@pytest.mark.parametrize("form", ["interleaved", "split_inside"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_pool_under_inference_mode_is_written_or_the_cause_is_named(form, dynamic):
    cache_of, inputs_of = SHARED_STORAGE[form]
    slots, rows = ints([1, 6]), randn(2, 3, 8)

    def write(*inputs):
        hipkv.kv_set(cache_of(*inputs), slots, rows, rows)

    torch.compiler.reset()
    compiled = torch.compile(write, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    with torch.inference_mode():
        pool, expected = zeros(2, 2, 2, 4, 3, 8), zeros(2, 2, 2, 4, 3, 8)
        if dynamic and form == "interleaved":
            with pytest.raises(RuntimeError, match="inputs that interleave, have dynamic shapes"):
                compiled(*inputs_of(pool[0]))
        else:
            expected[:, 0, :, 1], expected[:, 1, :, 2] = rows
            for layer in pool:
                compiled(*inputs_of(layer))
        assert_same_bits(pool, expected)


def write_ones(data):
    hipkv.mla_set(Cache(data), ints([1]), data.new_ones(1, 8))
    return data + 1


def write_after_a_snapshot(data):
    snapshot = data.view(torch.int16).clone()
    write_ones(data.view(torch.half))
    return snapshot + 1


RETYPED_WRITES = {
    "view then clone": lambda data: write_ones(data.view(torch.half).clone()),
    "clone then view": lambda data: write_ones(data.clone().view(torch.half)),
    "part of a clone": lambda data: write_ones(data.view(torch.half)[1:].clone()[:2]),
    "copy": lambda data: write_ones(zeros(4, 8).half().copy_(data.view(torch.half))),
    "snapshot": write_after_a_snapshot,
}


@pytest.mark.parametrize("form", RETYPED_WRITES)
def test_inductor_keeps_a_copy_of_a_retyped_input_apart(form):
    data, expected = zero_bytes(4, 16), zero_bytes(4, 16)
    torch.compiler.reset()
    result = torch.compile(RETYPED_WRITES[form], fullgraph=True)(data)
    assert_same_bits(result, RETYPED_WRITES[form](expected))
    assert_same_bits(data, expected)
    assert bool(data.any()) == (form == "snapshot")


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_calls_in_the_branches_of_a_condition(backend):
    def extreme(is_best, scores):
        branches = (lambda x: hipkv.topk(x, 1).indices, lambda x: hipkv.topk(-x, 1).indices)
        return torch.cond(is_best, *branches, (scores,))

    torch.compiler.reset()
    compiled, scores = torch.compile(extreme, fullgraph=True, backend=backend), floats([[2, 3, 1]])
    assert [compiled(ints(each).bool(), scores).item() for each in (1, 0)] == [1, 2]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_branch_may_write_its_operands_without_gradients(backend):
    def clear(first, second, pages):
        hipkv.zero_pages(Pool(layers=[first, second]), pages)
        return pages + 1

    def clear_if(is_wanted, *operands):
        return torch.cond(is_wanted, clear, lambda first, second, pages: pages - 1, operands)

    torch.compiler.reset()
    compiled = torch.compile(clear_if, fullgraph=True, backend=backend)
    layers = floats([[1], [2]]), floats([[3], [4]])
    with torch.no_grad():
        if torch.__version__ < "2.12":  # 2.11 lets no branch write its operands
            with pytest.raises(RuntimeError, match="input mutation"):
                compiled(ints(1).bool(), *layers, ints([1]))
            return
        assert compiled(ints(0).bool(), *layers, ints([0])).item() == -1
        assert compiled(ints(1).bool(), *layers, ints([1])).item() == 2
    assert torch.cat(layers).flatten().tolist() == [1, 0, 3, 0]


def test_calls_in_a_loop():
    def follow(scores):
        def jump(steps, row):
            return steps + 1, hipkv.topk(scores[row[0]], 1).indices

        return torch.while_loop(lambda steps, _: steps < 2, jump, (ints(0), ints([[0]])))[1]

    torch.compiler.reset()
    compiled = torch.compile(follow, fullgraph=True, backend="aot_eager")
    assert compiled(floats([[0, 0, 1], [1, 0, 0], [0, 1, 0]])).item() == 1
