"""A tensor's fp8 type decides its encoding in every drop-in. Plain bytes have a default."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hipkv
from compat_support import DEVICE_FP8, FNUZ, IS_FNUZ, indexer_pages
from hipkv.compat import aiter, deep_gemm, flash_mla, vllm
from hipkv.compat._shared import encoding
from support import FP8, assert_near, floats, full, indexer_scores, ints, randn, zero_bytes


def written_ones(dtype):
    cache, ones = zero_bytes(1, 2, 656).view(dtype), full((1, 576), 1, torch.bfloat16)
    vllm.concat_and_cache_mla(*ones.split(512, 1), cache, ints([1]), "fp8_ds_mla", floats(1))
    return cache


def decode(cache):
    arguments = randn(1, 1, 2, 576), cache[:, :, None], None, None, 512
    return flash_mla.flash_mla_with_kvcache(
        *arguments, *flash_mla.get_mla_metadata(), is_fp8_kvcache=True, indices=ints([[[1]]])
    )[0]


@pytest.mark.parametrize("dtype", [FP8, FNUZ])
def test_flash_mla_reads_the_type_that_vllm_wrote(dtype):
    assert (decode(written_ones(dtype)) == 1).all()


@pytest.mark.parametrize("dtype", [FP8, FNUZ])
def test_every_other_reader_takes_the_type(dtype):
    from hipkv.compat import sglang

    cache, q, slot = written_ones(dtype), randn(1, 2, 576), ints([1])
    flat, outputs = cache.view(2, 1, 656), randn(2, 1, 2, 512)
    vllm.rocm_sparse_attn_prefill(q, flat, slot[None], None, 1, 576, 512, 64, None, outputs[0])
    vllm.triton_sparse_mla_fwd(q, cache, outputs[1], 1, ints([0, 1]), slot)
    gathered = randn(1, 576)
    vllm.cp_gather_and_upconvert_fp8_kv_cache(cache, gathered, ints([[0]]), ints([0]), 1, slot)
    results = [
        outputs,
        gathered,
        sglang.triton_sparse_mla_fwd(*q.split(512, -1), flat, slot[None, None], 1),
        sglang.dequantize_k_cache_paged_dsa(flat, slot),
    ]
    assert all((result == 1).all() for result in results)


def test_plain_bytes_keep_each_drop_ins_encoding():
    cache = written_ones(torch.uint8)
    assert torch.equal(cache, written_ones(DEVICE_FP8).view(torch.uint8))
    assert torch.equal(decode(cache), decode(cache.view(FP8)))


@pytest.mark.parametrize(
    ("cache_type", "key_type", "query_type"),
    [(FNUZ, FNUZ, FP8), (torch.uint8, FNUZ, FNUZ), (torch.uint8, FP8, FP8)],
)
def test_deep_gemm_takes_the_caches_type_or_else_the_querys(call, cache_type, key_type, query_type):
    data, keys, scales = indexer_pages(1, 16, key_type)
    q, weights = randn(1, 1, 4, 128, dtype=query_type), randn(1, 4).float()
    arguments = q, data.view(cache_type)[:, :, None], weights, ints([[16]]), ints([[0]]), None, 16
    logits = call(deep_gemm.fp8_paged_mqa_logits, *arguments)
    assert_near(logits, indexer_scores(q[0], weights, keys, scales))


def test_a_query_that_the_keys_encoding_cannot_hold_is_refused():
    data, q = indexer_pages(1, 16, FP8)[0].view(FP8), randn(1, 1, 4, 128, dtype=FNUZ)
    with pytest.raises(hipkv.UnsupportedError, match="that of the keys"):
        deep_gemm.fp8_paged_mqa_logits(
            q, data[:, :, None], randn(1, 4).float(), ints([[16]]), ints([[0]]), None, 16
        )


def gather(module, cache_type, key_type):
    cache, keys = indexer_pages(1, 16)[0].view(cache_type), zero_bytes(2, 128).view(key_type)
    module.cp_gather_indexer_k_quant_cache(cache, keys, zero_bytes(2, 4), ints([[0]]), ints([0, 2]))


@pytest.mark.parametrize("module", [vllm, aiter])
@pytest.mark.parametrize("types", [(FP8, FNUZ), (FNUZ, FP8), (FP8, torch.float8_e5m2)])
def test_a_gather_of_bytes_into_another_encoding_is_refused(module, types):
    with pytest.raises(hipkv.UnsupportedError, match="that of the cache"):
        gather(module, *types)


@pytest.mark.parametrize("order", [1, -1])
def test_a_gather_warns_of_bytes_in_another_encoding_than_the_devices(order):
    encoding._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="plain bytes") as caught:
        for dtype in DEVICE_FP8, FP8 if IS_FNUZ else FNUZ:
            assert not caught
            gather(aiter, *[torch.uint8, dtype][::order])


WARNING_PROGRAM = """
import warnings
from test_compat_encoding import *

warnings.simplefilter("always")
decode(written_ones(FP8))
warnings.warn("typed tensors are done")
data, q = indexer_pages(1, 16)[0], randn(1, 1, 4, 128, dtype=FP8 if IS_FNUZ else FNUZ)
arguments = q, data[:, :, None], randn(1, 4).float(), ints([[16]]), ints([[0]]), None, 16
compiled = torch.compile(deep_gemm.fp8_paged_mqa_logits, fullgraph=True, backend="aot_eager")
for score in compiled, deep_gemm.fp8_paged_mqa_logits:
    decode(written_ones(torch.uint8))
    score(*arguments)
"""


def test_bytes_in_another_encoding_than_the_devices_warn_once():
    program = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n{WARNING_PROGRAM}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    typed, plain = done.stderr.split("typed tensors are done", 1)
    assert "plain bytes" not in typed
    assert plain.count("hipkv.compat.deep_gemm reads plain bytes") == 1
    assert plain.count("hipkv.compat.flash_mla reads plain bytes") == IS_FNUZ
    assert "hipkv.compat.vllm" not in plain
    assert f"cache.view({DEVICE_FP8})" in plain
