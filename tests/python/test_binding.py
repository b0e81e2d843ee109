import inspect
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy
import pytest
import torch

import hipkv
from disguise import DEVICE_TYPES, OnDevice
from hipkv import BlockTable, Cache, Keys, KVCache, Launch, Pool, _call, _native, _writes
from support import (
    IS_EMULATOR,
    assert_near,
    assert_same_bits,
    attention,
    floats,
    full,
    ints,
    key_lists,
    randn,
    zero_bytes,
)

needs_gpu = pytest.mark.skipif(IS_EMULATOR, reason="needs a GPU")


@pytest.mark.parametrize("name", _native.operations)
def test_each_c_operation_has_a_function_that_fills_every_field(name):
    function = getattr(hipkv, name)
    assert name in hipkv.__all__ and function.__doc__
    source = inspect.getsource(function).split("run(")[-1]
    passed = set(re.findall(r"(\w+)=", source)) | {"flags"}
    assert passed == {*_native.operations[name], "flags"}
    schema = getattr(torch.ops.hipkv, name).default._schema
    written = {each.name for each in schema.arguments if each.is_write}
    assert written >= {path.replace(".", "_") for path in _writes.WRITTEN_PATHS[name]}


DESCRIPTORS = {each.__name__ for each in _call.Descriptor.__subclasses__()}
DESCRIBED = [
    (name, each.name)
    for name in _native.operations
    for each in inspect.signature(getattr(hipkv, name)).parameters.values()
    if each.annotation.removesuffix(" | None") in DESCRIPTORS
]


def plausible(parameter):
    """Of the right type and rank, which is all that Python looks at."""
    slots = ints([0])
    ranks = {"q": 3, "query": 3, "indices": 2}
    is_gather = parameter.kind != parameter.KEYWORD_ONLY
    cache, table = Cache(rows()), BlockTable(slots[None], 1)
    return {
        "Array": slots.view([1] * ranks.get(parameter.name, 1)),
        "Array | None": slots if parameter.name == "slots" and is_gather else None,
        "Sequence[Array]": [slots.view(1, 1, 1)],
        "AnyDType": "fp8_e4m3",
        "Cache": cache,
        "KVCache": KVCache(randn(1, 1, 8), randn(1, 1, 8)),
        "Pool": Pool(cache),
        "BlockTable": table,
        "Keys": Keys(cache, slots),
        "IndexerKeys": hipkv.IndexerKeys(cache, table),
    }.get(parameter.annotation, 1 if parameter.default is parameter.empty else parameter.default)


@pytest.mark.parametrize(("name", "argument"), DESCRIBED)
def test_a_bare_tensor_is_no_descriptor(name, argument):
    function = getattr(hipkv, name)
    parameters = inspect.signature(function).parameters
    arguments = {key: plausible(each) for key, each in parameters.items()} | {argument: rows()}
    with pytest.raises(hipkv.DTypeError, match=f"{argument} is a .*Tensor; expected"):
        function(**arguments)


def test_a_pool_names_a_cache_that_holds_no_array():
    with pytest.raises(hipkv.DTypeError, match="cache is a list; expected an array"):
        Pool(Cache([1]))


def test_importing_needs_no_framework():
    code = "import sys, hipkv; assert not {'torch', 'numpy', 'cupy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_build_describes_itself():
    assert re.fullmatch(r"\d+\.\d+\.\d+", hipkv.__version__)
    assert hipkv.architectures and hipkv.device_info().wave_size in (32, 64)


def rows(count=2, width=8):
    return randn(count, width)


BAD_ARGUMENTS = [
    (ValueError, r"hipkv_mla_set: nope has shape \[2, 9\]", lambda: {"nope": rows(2, 9)}),
    (ValueError, "slots has 5 dimensions", lambda: {"slots": full((1, 1, 1, 1, 2), 0)}),
    (TypeError, "slots has type fp32; expected int32 or int64", lambda: {"slots": floats([0, 1])}),
    (TypeError, "nope has type torch.float64", lambda: {"nope": rows().double()}),
    (TypeError, "hipkv_mla_set: slots is a list", lambda: {"slots": [0, 1]}),
    (TypeError, "cache is a .*Tensor", lambda: {"cache": rows()}),
    (TypeError, "cache.page.* is no field", lambda: {"cache": BlockTable(ints([[0]]))}),
    (TypeError, "reserved_slot is a str", lambda: {"reserved_slot": "0"}),
    (ValueError, "reserved_slot is 1180591620717411303424", lambda: {"reserved_slot": 2**70}),
    (TypeError, "live_count has type int64", lambda: {"live_count": ints([1], torch.int64)}),
    (ValueError, "live_count has 0 elements", lambda: {"live_count": ints([])}),
    (TypeError, "launch is a bool", lambda: {"launch": True}),
    (ValueError, "slots is one element, broadcast", lambda: {"slots": ints([0]).expand(2)}),
    (ValueError, "nope has 3 dimensions", lambda: {"nope": randn(1).expand(2, 1, 8)}),
    (ValueError, "cache is broadcast", lambda: {"cache": Cache(rows(1).expand(4, 8))}),
    (ValueError, "expected dense rows", lambda: {"cache": Cache(rows(4, 16)[:, ::2])}),
    (ValueError, "expected one of plain", lambda: {"cache": Cache(rows(), "nvfp4")}),
    (ValueError, "expected 656", lambda: {"cache": Cache(zero_bytes(2, 576), "deepseek_v32")}),
    (TypeError, "expected fp32", lambda: {"cache": Cache(rows(), dtype="fp32")}),
    (TypeError, "expected one of .*fp8_e4m3", lambda: {"cache": Cache(rows(), dtype="half")}),
    (ValueError, "rope_dim is -8", lambda: {"cache": Cache(rows(), rope_dim=-8)}),
]


@pytest.mark.parametrize(("error", "text", "changes"), BAD_ARGUMENTS)
def test_a_bad_argument_is_refused_and_changes_nothing(error, text, changes):
    data = rows(4)
    before = data.clone()
    with pytest.raises(error, match=text) as raised:
        hipkv.mla_set(**{"cache": Cache(data), "slots": ints([0, 1]), "nope": rows(), **changes()})
    assert isinstance(raised.value, hipkv.Error)
    assert_same_bits(data, before)


@pytest.mark.parametrize(
    ("text", "refused"),
    [
        ("scores has 1 dimensions", lambda: hipkv.topk(floats([1]), 1)),
        ("no negative size", lambda: hipkv.topk(floats([[1]]), -1)),
        (r"expected \[1, 2\]", lambda: hipkv.topk(floats([[1]]), 2, indices=ints([[0]]))),
        ("slots is missing", lambda: hipkv.mla_get(Cache(rows()))),
        ("expected one each", lambda: hipkv.merge_attention([randn(1, 1, 8)], [])),
        ("layers differ", lambda: hipkv.zero_pages(Pool(layers=[rows(2), rows(1)]), ints([1]))),
        (
            "values has shape",
            lambda: hipkv.kv_get(KVCache(randn(2, 4, 1, 8), randn(1, 4, 1, 8)), ints([7])),
        ),
        (
            "values has heads of 0",
            lambda: hipkv.kv_get(KVCache(randn(2, 4, 1, 8), randn(2, 4, 1, 0)), ints([7])),
        ),
    ],
)
def test_sizes_that_c_cannot_see_are_checked(text, refused):
    with pytest.raises(ValueError, match=text):
        refused()


def test_a_size_past_a_limit_is_unsupported():
    with pytest.raises(hipkv.UnsupportedError, match="is 4097; expected at most 4096"):
        hipkv.topk(floats([[1]]), 4097)


@pytest.mark.parametrize(
    ("descriptor", "positional"),
    [(BlockTable, 2), (hipkv.IndexerKeys, 2), (hipkv.Rotation, 3), (hipkv.Scaling, 0), (Launch, 0)],
)
def test_options_are_keyword_only(descriptor, positional):
    descriptor(*[None] * positional)
    with pytest.raises(TypeError, match="positional"):
        descriptor(*[None] * (positional + 1))


@pytest.mark.parametrize("platform", sorted(DEVICE_TYPES.keys() - {hipkv.platform}))
def test_the_wrong_kind_of_device_says_how_to_reinstall(platform):
    with pytest.raises(ValueError, match=f"slots is on .* HIPKV_PLATFORM={platform} pip install"):
        hipkv.mla_set(Cache(rows()), OnDevice(numpy.arange(2), platform), rows())


def test_arrays_share_one_device():
    with pytest.raises(ValueError, match="slots is on device 1; expected"):
        hipkv.mla_set(Cache(rows()), OnDevice(numpy.arange(2), hipkv.platform, 1), rows())


def test_a_plan_sizes_the_workspace_and_launches_nothing():
    q, data, slots = randn(1, 2, 512), randn(64, 512), key_lists(1, 64, 64)
    keys, out = Keys(Cache(data), slots), full((1, 2, 512), 0, torch.bfloat16)
    plan = hipkv.plan(hipkv.sparse_mla, q, keys, 0.05, out=out, splits=2)
    assert plan.num_kernels >= 1 and not out.any()
    workspace = zero_bytes(plan.workspace_bytes)
    with pytest.raises(ValueError, match="workspace has"):
        hipkv.sparse_mla(q, keys, 0.05, splits=2, launch=Launch(workspace=workspace[:-1]))
    hipkv.sparse_mla(q, keys, 0.05, out=out, splits=2, launch=Launch(workspace=workspace))
    assert_near(out, attention(q, data, slots, 0.05)[0])


def test_no_rows_and_no_fault():
    fault, keys = ints([0], torch.int64), Keys(Cache(randn(4, 512)), full((0, 8), 0))
    result = hipkv.sparse_mla(randn(0, 2, 512), keys, 1.0, launch=Launch(fault=fault))
    assert result.out.shape == (0, 2, 512) and hipkv.decode_fault(fault) is None


def test_parameters_are_arrays_too(call):
    data, source = rows(), torch.nn.Parameter(rows())
    with torch.no_grad():
        call(hipkv.mla_set, Cache(data), ints([0, 1]), source)
    assert_same_bits(data, source.detach())


def test_calls_keep_no_reference():
    data, slots, source = rows(), ints([0, 1]), rows()
    before = sys.getrefcount(data), sys.getrefcount(slots)
    for _ in range(10):
        hipkv.mla_set(Cache(data), slots, source)
    assert (sys.getrefcount(data), sys.getrefcount(slots)) == before


def test_threads_get_their_own_results():
    scores = randn(8, 1, 500, dtype=torch.float32)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda row: hipkv.topk(row, 9, by_score=True).indices, scores))
    assert torch.equal(torch.stack(results), scores.topk(9).indices.int())


@pytest.fixture
def xp():
    """NumPy in the emulator, and CuPy on a GPU."""
    return numpy if IS_EMULATOR else pytest.importorskip("cupy")


@pytest.mark.parametrize("dtype", [numpy.float16, ml_dtypes.bfloat16])
def test_numpy_or_cupy(xp, dtype):
    source = xp.asarray(numpy.repeat([[2], [4]], 1024, 1).astype(dtype))[:, 512:]
    cache, slots = Cache(xp.zeros((2, 4, 512), dtype)), xp.asarray([6, 1])
    hipkv.mla_set(cache, slots, source)
    keys = Keys(cache, slots[None])
    out, lse, _ = hipkv.sparse_mla(xp.zeros((1, 2, 512), dtype), keys, 1.0, lse=True, splits=2)
    assert isinstance(out, xp.ndarray) and out.dtype == dtype
    assert (out.view("int16") == int(numpy.array(3, dtype).view("int16"))).all()
    assert lse[0].tolist() == pytest.approx([math.log(2)] * 2)


@pytest.mark.skipif(not IS_EMULATOR, reason="only NumPy has read-only arrays")
def test_a_read_only_array_is_only_read():
    frozen, data = numpy.ones((2, 8), numpy.float16), numpy.zeros((2, 8), numpy.float16)
    frozen.flags.writeable = False
    hipkv.mla_set(Cache(data), numpy.arange(2)[::-1], frozen)
    assert data.all()
    with pytest.raises(ValueError, match=r"cache\.data is read-only"):
        hipkv.mla_set(Cache(frozen), numpy.arange(2), data)


@needs_gpu
def test_a_graph_follows_its_inputs():
    q, data, slots, live_count = (
        randn(4, 8, 576),
        randn(999, 576),
        key_lists(4, 512, 999),
        ints([4]),
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = hipkv.sparse_mla(q, Keys(Cache(data), slots), 0.05, live_count=live_count).out
    slots.copy_(key_lists(4, 512, 999))
    live_count.fill_(3)
    graph.replay()
    assert_near(out[:3], attention(q, data, slots, 0.05)[0][:3])
    assert not out[3].any()


@needs_gpu
def test_cupy_captures_on_its_own_stream(xp):
    data, source, slots = xp.zeros((2, 8), "float16"), xp.ones((1, 8), "float16"), xp.asarray([1])
    with xp.cuda.Stream() as stream:
        stream.begin_capture()
        hipkv.mla_set(Cache(data), slots, source)
        graph = stream.end_capture()
        assert not data.any()
        graph.launch()
        assert data[1].all()


@pytest.mark.parametrize("name", _native.operations)
def test_the_reference_lists_each_operation(name):
    parameters = inspect.signature(getattr(hipkv, name)).parameters.values()
    positional = ", ".join(each.name for each in parameters if each.kind != each.KEYWORD_ONLY)
    assert f"`{name}({positional})`" in (Path(__file__).parents[2] / "docs/api.md").read_text()
