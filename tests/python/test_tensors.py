"""Tensors as users bring them give the result of plain ones, or an error of the right class."""

import copy
import pickle

import numpy
import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils import _pytree as pytree

import hipkv
from hipkv import Cache, IndexerKeys, Keys, KVCache, Pool
from support import (
    FP8,
    IS_EMULATOR,
    assert_same_bits,
    deepseek_cache,
    floats,
    full,
    indexer_cache,
    ints,
    key_lists,
    randn,
    zero_bytes,
)
from tracers import map_tensors

needs_numpy = pytest.mark.skipif(not IS_EMULATOR, reason="only the emulator takes NumPy's arrays")


class Opaque(torch.Tensor):
    """A wrapper that knows none of our ops."""

    @staticmethod
    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=like.device,
        )

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return NotImplemented


class Doubled(torch.Tensor):
    """Its values are twice what its memory holds."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            args = pytree.tree_map_only(cls, lambda each: each.as_subclass(torch.Tensor) * 2, args)
            return function(*args, **kwargs or {})


class Tagged(torch.Tensor):
    pass


def write_sixes(scale):
    data = zero_bytes(1, 4)
    hipkv.mla_set(Cache(data, dtype="fp8_e4m3", scale=scale), ints([0]), floats([[6] * 4]))
    return data.view(FP8)[0, 0].item()


@pytest.fixture(params=["exchange", "capsules"])
def _either_interface(request, monkeypatch):
    if request.param == "capsules":
        monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)


@pytest.mark.usefixtures("_either_interface")
@pytest.mark.parametrize(
    "three",
    [
        lambda: AsyncCollectiveTensor(floats([3])),
        lambda: AsyncCollectiveTensor(floats([0, 3])[1:]),
        lambda: floats([1.5]).as_subclass(Doubled),
        lambda: floats([3]).as_subclass(Tagged),
    ],
)
def test_a_subclass_gives_its_values(three):
    assert write_sixes(three()) == 2


def test_every_argument_may_be_a_wrapper():
    data, slots, rows = randn(2, 4, 512), ints([6, 1]), randn(2, 512)
    arguments = Cache(data), slots, rows
    wrapped = map_tensors(AsyncCollectiveTensor, arguments)
    assert hipkv.plan(hipkv.mla_set, *wrapped).num_kernels == 1
    assert not torch.equal(data[1, 2], rows[0])
    hipkv.mla_set(*wrapped)
    assert_same_bits(data.flatten(0, 1)[slots.long()], rows)
    assert_same_bits(hipkv.mla_get(*wrapped[:2]).nope, rows)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.usefixtures("_either_interface")
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize(
    ("change", "text"),
    [
        (Opaque, "type refused the op"),
        (torch._neg_view, "lazily negated"),
        (lambda tensor: torch.complex(tensor, tensor).conj().imag, "lazily negated"),
        (torch._to_functional_tensor, "type refused the op"),
        (torch.Tensor.to_sparse, "no strided memory"),
        (freed, "no strided memory"),
    ],
)
def test_a_tensor_whose_values_are_elsewhere_is_refused(change, text, offset):
    with pytest.raises(hipkv.UnsupportedError, match=text):
        write_sixes(change(floats([3, 3])[offset : offset + 1]))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize(
    "change",
    [
        Opaque,
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda tensor: torch.nested.nested_tensor(list(tensor), layout=torch.jagged),
    ],
)
def test_such_a_tensor_is_refused_as_a_cache_and_as_the_model_of_an_output(change):
    tensor = change(floats([[1, 2], [3, 4]]))
    with pytest.raises(hipkv.UnsupportedError):
        hipkv.topk(tensor, 1)
    with pytest.raises(hipkv.UnsupportedError):
        hipkv.mla_get(Cache(tensor), ints([0]))
    with pytest.raises(hipkv.UnsupportedError):
        hipkv.mla_set(Cache(tensor), ints([0]), floats([[5, 6]]))


@pytest.mark.usefixtures("_either_interface")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_negated_view_is_never_read_or_written_as_it_lies(is_compiled):
    write = torch.compile(hipkv.mla_set, backend="aot_eager") if is_compiled else hipkv.mla_set
    data, rows = randn(2, 8), randn(1, 8)
    before = data.clone()
    for cache, source in ((torch._neg_view(data), rows), (data, torch._neg_view(rows))):
        with pytest.raises(RuntimeError, match="lazily negated"):
            write(Cache(cache), ints([0]), source)
    assert_same_bits(data, before)


@pytest.mark.usefixtures("_either_interface")
@pytest.mark.parametrize("kind", ["cache", "kv_cache", "pool", "layers"])
def test_a_negated_view_is_refused_in_a_descriptor_that_was_used(kind):
    data, rows = randn(2, 1, 1, 8), randn(1, 1, 8)
    layers, before = [data], data.clone()
    descriptor, write = {
        "cache": (Cache(data), lambda *args: hipkv.mla_set(*args, rows)),
        "kv_cache": (KVCache(before + 1, data), lambda *args: hipkv.kv_set(*args, rows, rows)),
        "pool": (Pool(data), hipkv.zero_pages),
        "layers": (Pool(layers=layers), hipkv.zero_pages),
    }[kind]
    write(descriptor, ints([-1]))
    if kind == "layers":
        layers[0] = torch._neg_view(data)
    else:
        torch._C._set_neg(data, True)
    with pytest.raises(hipkv.UnsupportedError, match="lazily negated"):
        write(descriptor, ints([0]))
    torch._C._set_neg(data, False)
    assert_same_bits(data, before)


@pytest.mark.usefixtures("_either_interface")
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, AsyncCollectiveTensor])
def test_autograd_notices_a_write_to_what_it_saved(wrap):
    data, weight = wrap(floats([[1, 2]])), floats([[3, 4]]).requires_grad_()
    loss, arguments = (data * weight).sum(), (Cache(data), ints([0]), floats([[5, 6]]))
    hipkv.plan(hipkv.mla_set, *arguments)
    hipkv.mla_get(*arguments[:2])
    assert torch.autograd.grad(loss, weight, retain_graph=True)[0].tolist() == [[1, 2]]
    hipkv.mla_set(*arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_only_written_tensors_get_a_new_version():
    source, first, second, slots, fault = *(randn(2, 8) for _ in range(3)), ints([0]), ints([0])
    tensors = source, first, second, slots, fault.long()
    launch = hipkv.Launch(fault=tensors[-1])
    pools = Pool(layers=[source, source]), Pool(layers=[first, second])
    hipkv.copy_pages(pools[0], slots, pools[1], slots, launch=launch)
    assert [tensor._version for tensor in tensors] == [0, 1, 1, 0, 1]


def test_a_tensor_without_a_version_can_be_written():
    with torch.inference_mode():
        data = floats([[1, 2]])
    hipkv.mla_set(Cache(data), ints([0]), floats([[5, 6]]))
    assert data.tolist() == [[5, 6]]


def test_a_tensor_of_implicit_zeros_is_zeros():
    data = randn(2, 8, dtype=torch.float32)
    zeros = torch._efficientzerotensor((2, 8), device=data.device)
    hipkv.mla_set(Cache(data), ints([1]), zeros[1:])
    assert data.any(1).tolist() == [True, False]


@needs_numpy
@pytest.mark.parametrize("rows", [numpy.ma.masked_equal([[1] * 8], 1), numpy.ones((1, 8), ">i8")])
def test_masked_and_swapped_arrays_are_refused(rows):
    with pytest.raises(hipkv.UnsupportedError, match=r"nope (is masked|cannot be read)"):
        hipkv.mla_set(Cache(numpy.zeros((2, 8), "int64")), numpy.array([0]), rows)


@needs_numpy
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_a_copy_of_a_descriptor_has_its_own_geometry(duplicate):
    def layer(*shape):
        return numpy.zeros((4, 3, *shape), numpy.float16)[:, 1]

    def used_and_copied(descriptor, use):
        use(descriptor, numpy.array([-1]))
        copied = duplicate(descriptor)
        use(copied, numpy.array([16]))
        return copied

    ones = numpy.ones((1, 1, 8), numpy.float16)
    source = Pool(ones[None])
    cache = used_and_copied(Cache(layer(16, 8)), lambda *args: hipkv.mla_set(*args, ones))
    kv = KVCache(layer(16, 1, 8), layer(16, 1, 8))
    kv = used_and_copied(kv, lambda *args: hipkv.kv_set(*args, ones, ones))
    pool = Pool(layers=[layer(16, 8)], page_size=16)
    pool = used_and_copied(pool, lambda *args: hipkv.copy_rows(source, numpy.array([0]), *args))
    for data in (cache.data, kv.keys, kv.values, pool.layers[0]):
        assert data.reshape(64, 8).any(1).nonzero()[0].tolist() == [16]


@pytest.mark.usefixtures("_either_interface")
def test_a_descriptor_follows_a_tensor_that_changes_in_place():
    data, rows = randn(4, 16, 8), floats([[1.5] * 8])
    cache = Cache(data)
    for other in (randn(4, 3, 16, 8)[:, 1], randn(8, 4, 8), randn(8, 4, 8).half(), randn(1, 4, 8)):
        hipkv.mla_set(cache, ints([-1]), rows)
        data.data, expected = other, other.flatten(0, 1).clone()
        expected[16:17] = 1.5
        hipkv.mla_set(cache, ints([16]), rows)
        assert_same_bits(other.flatten(0, 1), expected)


def test_a_pool_follows_its_list():
    layers = [randn(2, 8)]
    pool = Pool(layers=layers)
    hipkv.zero_pages(pool, ints([0]))
    layers[:] = randn(2, 8), randn(2, 8)
    hipkv.zero_pages(pool, ints([1]))
    assert torch.stack(layers).any(2).tolist() == [[True, False]] * 2


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("format", ["plain", "deepseek_v32", "deepseek_v4"])
def test_a_cache_may_have_one_head(call, format, axis):
    data, rows = deepseek_cache("deepseek_v32" if format == "plain" else format, 3, 2)
    if format == "plain":
        cache = Cache(rows.view(3, 2, 576).unsqueeze(axis))
    else:
        cache = Cache(data.unsqueeze(axis), format, FP8)
    assert_same_bits(torch.cat(call(hipkv.mla_get, cache, ints([5, 0, 3])), -1), rows[[5, 0, 3]])


def test_pages_may_be_flat():
    data, keys, scales = indexer_cache(3, 64)
    gathered = hipkv.indexer_get(Cache(data.flatten(1), "indexer", FP8), ints([70]))
    assert_same_bits(gathered.keys, keys[70:71])
    assert_same_bits(gathered.scales, scales[70:71])
    data, rows = deepseek_cache("deepseek_v4", 3, 2)
    padded = data.as_strided((3, 1728), (1728, 1))
    assert_same_bits(
        hipkv.mla_get(Cache(padded, "deepseek_v4", FP8), ints([5])).nope, rows[5:, :448]
    )


def test_lists_of_keys_may_have_one_head():
    q, cache, slots = randn(2, 2, 512), Cache(randn(9, 512)), key_lists(2, 4, 9)
    outs = [hipkv.sparse_mla(q, Keys(cache, each), 0.05).out for each in (slots[:, None], slots)]
    assert_same_bits(*outs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("form", ["pages", "slots", "heads_first", "named_heads_first"])
def test_kv_caches_as_engines_keep_them(form, dtype):
    pool = randn(3, 2, 2, 4, 8, dtype=dtype).transpose(2, 3)  # [pages, 2, P, H, D]
    if form != "heads_first":
        pool = pool.transpose(0, 1).contiguous().transpose(0, 1)
    halves = pool.unbind(1)
    if form == "slots":
        cache = KVCache(*[half.flatten(0, 1) for half in halves])
    elif form == "named_heads_first":
        cache = KVCache(*[half.transpose(1, 2) for half in halves], "hnd")
    else:
        cache = KVCache(*halves)
    rows, expected = randn(2, 2, 2, 8, dtype=dtype), pool.clone()
    expected[2, :, 1], expected[0, :, 3] = rows.unbind(1)
    hipkv.kv_set(cache, ints([9, 3]), *rows)
    assert_same_bits(pool, expected)
    assert_same_bits(torch.stack(hipkv.kv_get(cache, ints([9, 3]))), rows)


def test_a_type_may_have_its_frameworks_name(call):
    fnuz, rows = torch.float8_e4m3fnuz, floats([[0.5, 3] * 64])
    cache = Cache(zero_bytes(1, 128), dtype=fnuz)
    call(hipkv.mla_set, cache, ints([0]), rows)
    assert_same_bits(cache.data.view(fnuz), rows.to(fnuz))
    assert_same_bits(call(hipkv.mla_get, cache, ints([0])).nope, rows.bfloat16())
    assert_same_bits(call(hipkv.mla_get, cache, ints([0]), dtype=torch.half).nope, rows.half())
    assert call(hipkv.indexer_quantize, rows[None], dtype=fnuz).query.dtype == fnuz
    kv = KVCache(*[cache.data.view(1, 1, 1, 128)] * 2, dtype=fnuz)
    assert_same_bits(hipkv.kv_get(kv, ints([0]), dtype=numpy.float32).keys, rows[None])
    assert not hipkv.routes_to_sparse_mla(fnuz, 512, 512, 1, 0)


def test_the_query_is_not_quantized_to_another_type_than_the_named_one():
    query, out = randn(1, 2, 128), full((1, 2, 128), 0, FP8)
    with pytest.raises(hipkv.DTypeError, match="expected dtype, fp8_e4m3_fnuz"):
        hipkv.indexer_quantize(query, dtype="fp8_e4m3_fnuz", out=out)
    hipkv.indexer_quantize(query, dtype="fp8_e4m3", out=out)
    assert_same_bits(out, hipkv.indexer_quantize(query, dtype="fp8_e4m3").query)


def attend(cache, width, heads=2):
    return hipkv.sparse_mla(randn(1, heads, width), Keys(cache, ints([[0]])), 1.0)


def score(query, **options):
    keys = IndexerKeys(data=query[0], scales=floats([1, 1]), ends=ints([2]))
    return hipkv.indexer_scores(query, floats([[1, 1]]), keys, 2, **options)


def fp4(*shape):
    return zero_bytes(*shape).view(torch.float4_e2m1fn_x2)


def gather(*arrays, **options):
    return hipkv.kv_get(KVCache(*arrays, **options), ints([0]))


UNSUPPORTED = {
    "257 heads": lambda: attend(Cache(randn(1, 576)), 576, heads=257),
    r"rows of 384 \+ 64": lambda: attend(Cache(randn(1, 448), rope_dim=64), 448),
    "rope_dim is 0": lambda: attend(Cache(zero_bytes(1, 656), "deepseek_v32", FP8, 0), 512),
    "rows of 528": lambda: attend(Cache(zero_bytes(1, 528), "deepseek_v32", FP8), 512),
    "format is 'nvfp4'": lambda: attend(Cache(zero_bytes(1, 352), "nvfp4"), 576),
    "expected one head": lambda: attend(Cache(randn(1, 2, 2, 512)), 512),
    "expected dense rows": lambda: attend(Cache(randn(2, 1024)[:, ::2]), 512),
    "the greatest first": lambda: attend(Cache(randn(2, 3, 512).transpose(0, 1)), 512),
    "a width of 96": lambda: score(randn(1, 2, 96, dtype=FP8)),
    "rows of 68": lambda: hipkv.indexer_get(Cache(zero_bytes(1, 2, 68), "indexer", FP8), ints([0])),
    "pool_size is 3": lambda: hipkv.kpool_expand(ints([[0]]), 3, ends=ints([3])),
    "layout is 'tiled'": lambda: gather(randn(1, 1, 1, 8), layout="tiled"),
    "expected the keys'": lambda: gather(randn(2, 1, 1, 8), randn(2, 2, 1, 8)[:, :1]),
}
UNSUPPORTED_TYPES = {
    "scores has type fp8_e4m3": lambda: hipkv.topk(randn(1, 8, dtype=FP8), 1),
    "scores has type fp8_e5m2": lambda: score(
        randn(1, 2, 128, dtype=FP8), scores=randn(1, 2, dtype=torch.float8_e5m2)
    ),
    "keys.cache has type fp32": lambda: attend(Cache(randn(1, 512).float()), 512),
    "query has type torch.float4": lambda: score(fp4(1, 2, 64)),
    "cache has type torch.float4": lambda: attend(Cache(fp4(1, 576), dtype=FP8), 576),
    "cache.keys has type torch.float4": lambda: gather(fp4(1, 1, 1, 8), fp4(1, 1, 1, 8)),
    "dtype is 'fp4'": lambda: hipkv.indexer_quantize(randn(1, 1, 128), dtype="fp4"),
}


@pytest.mark.parametrize("text", UNSUPPORTED | UNSUPPORTED_TYPES)
def test_what_hipkv_cannot_do_is_unsupported(text):
    with pytest.raises(hipkv.UnsupportedError, match=text) as raised:
        (UNSUPPORTED | UNSUPPORTED_TYPES)[text]()
    assert isinstance(raised.value, hipkv.DTypeError) == (text in UNSUPPORTED_TYPES)


def test_a_mistake_is_not_unsupported():
    for mistake in (lambda: attend(Cache(randn(1, 576)), 512), lambda: hipkv.topk(ints([[1]]), 1)):
        with pytest.raises(hipkv.Error) as raised:
            mistake()
        assert not isinstance(raised.value, hipkv.UnsupportedError)


def test_an_output_must_not_overlap_itself():
    with pytest.raises(hipkv.ArgumentError, match="nope has elements that share memory"):
        hipkv.mla_get(Cache(randn(2, 8)), ints([0, 1]), nope=randn(12).unfold(0, 8, 4))
