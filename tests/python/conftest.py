"""The `call` fixture runs a test once for each way in which users reach an operation."""

import functools
import gc

import pytest
import torch

import hipkv.torch
from hipkv import _call
from support import IS_EMULATOR
from tracers import TRACERS, traced

# A full collection walks all of PyTorch's objects, and compiling sets off many.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def eagerly(function, *args, **kwargs):
    return function(*args, **kwargs)


def compiled(function, *args, **kwargs):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")(*args, **kwargs)


def replayed(function, *args, **kwargs):
    """Capture fails on any synchronisation, and misses a kernel that is on another stream."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*args, **kwargs)
    graph.replay()
    torch.cuda.synchronize()
    return result


def opcheck_and_run(name, fields, launch):
    op = getattr(torch.ops.hipkv, name).default
    arguments = hipkv.torch._arguments(name, fields, launch)
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    # PyTorch's schema check cannot compare fp8 tensors.
    if not any("float8" in str(getattr(each, "dtype", "")) for each in arguments):
        checks.append("test_schema")
    torch.library.opcheck(op, tuple(arguments), test_utils=checks)
    op(*arguments)


def pytest_generate_tests(metafunc):
    """A module whose calls take only tensors and descriptors can list MORE_TRACERS."""
    if "call" in metafunc.fixturenames:
        ways = ["eager", "capsules", "compiled", "opcheck"] + ["graph"] * (not IS_EMULATOR)
        ways += getattr(metafunc.module, "MORE_TRACERS", [])
        metafunc.parametrize("call", ways, indirect=True)


@pytest.fixture
def call(request, monkeypatch):
    if request.param in TRACERS:
        return functools.partial(traced, request.param)
    if request.param == "capsules":  # as with a PyTorch that lacks DLPack's C interface
        monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)
    if request.param == "opcheck":
        monkeypatch.setattr(_call, "is_tracing", lambda: True)
        monkeypatch.setattr(_call, "run_traced", opcheck_and_run)
    return {"compiled": compiled, "graph": replayed}.get(request.param, eagerly)
