"""vLLM's fused writers of DeepSeek-V4 and V4.1, against bytes that plain PyTorch makes."""

import pytest
import torch

import hipkv
from compat_support import DEVICE_FP8, VLLM_DIVISOR
from hipkv.compat import vllm
from support import FP8, assert_same_bits, floats, full, ints, quantize, randn, zero_bytes
from v4_support import (
    EPSILON,
    angles,
    indexer_page,
    paired_gates,
    pool,
    rms,
    rotate,
    v4_page,
    whole,
)

HAS_E8M0_KEY_SCALES = hipkv.device_info().architecture.startswith("sm_10")


@pytest.mark.parametrize("ratio", [1, 2])
def test_fused_save_compress_norm(ratio):
    """The first chunk goes round its ring, and the second starts inside a group."""
    values, gates, weight, cos_sin = whole(12, 512), paired_gates(12, 512), randn(512), angles(12)
    kv_score = torch.cat([values, gates][:ratio], 1)
    latents = rms(pool(values, gates, ratio), weight).bfloat16()
    expected = v4_page(rotate(latents, cos_sin[::ratio]))
    cache, out, rings = torch.zeros_like(expected), randn(12, 512), randn(3, 8, 1024).float()
    for chunk in (slice(0, 9), slice(9, 12)):
        positions = ints(range(12), torch.int64)[chunk]
        vllm.fused_save_compress_norm(
            kv_score[chunk],
            positions,
            rings,
            16 + positions % 8,
            ints([0, len(positions)]),
            torch.zeros_like(positions),
            weight,
            EPSILON,
            ratio,
            out[chunk],
            kv_cache=cache,
            kv_slot_mapping=positions // ratio,
            cos_sin_cache=cos_sin,
        )
    assert_same_bits(cache, expected)
    assert_same_bits(out[ratio - 1 :: ratio], latents)
    if ratio == 2:
        assert_same_bits(rings[2], kv_score[4:].roll(4, 0))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, FP8])
def test_rope_quant_insert(dtype):
    latent, cos_sin, positions = randn(5, 512), angles(9), ints([7, 2, 3, 5, 1])
    rows = rotate(latent[[2, 0]], cos_sin[[2, 6]])
    scaled = (rows.float() / 0.25 if dtype == FP8 else rows)[None]
    expected = v4_page(rows) if dtype == torch.uint8 else scaled.to(dtype)
    cache = torch.zeros_like(expected)
    vllm.rope_quant_insert(
        latent, positions, cos_sin, cache, ints([1, 1, 0, -1]), 2, floats([0.25])
    )
    assert_same_bits(cache, expected)


@pytest.mark.skipif(HAS_E8M0_KEY_SCALES, reason="it is refused on this GPU")
@pytest.mark.filterwarnings("ignore:hipkv.compat.vllm reads plain bytes")
def test_indexer_k_norm_rope_store():
    keys, weight, cos_sin = whole(32, 128, dtype=torch.bfloat16), randn(128), angles(32)
    cache, positions = zero_bytes(1, 16, 132), ints(range(32))
    vllm.indexer_k_norm_rope_store(
        keys, positions, cos_sin, weight, EPSILON, cache, positions // 2, 2, False
    )
    rows = rotate(rms(keys[1::2], weight).bfloat16(), cos_sin[::2])
    assert_same_bits(cache, indexer_page(rows, hipkv.platform != "nvidia"))


@pytest.mark.parametrize("head_scale", [0.125, 0])
def test_fused_indexer_q_rope_quant(head_scale):
    query, weights, cos_sin, positions = randn(3, 5, 128), randn(3, 5), angles(9), ints([8, 0, 3])
    got = vllm.fused_indexer_q_rope_quant(positions, query, cos_sin, weights, 0.3, head_scale)
    codes, scales = quantize(rotate(query, cos_sin[positions]), DEVICE_FP8, VLLM_DIVISOR, True)
    assert_same_bits(got[0], codes)
    assert_same_bits(got[1], weights * scales * 0.3 * head_scale)


@pytest.mark.parametrize("has_norm", [True, False])
def test_the_window_and_the_padded_query(has_norm):
    query, keys, cos_sin = whole(3, 5, 512, dtype=torch.bfloat16), randn(3, 512), angles(9)
    positions, cache = ints([8, 0, 3], torch.int64), full((1, 3 * 576), 0, torch.uint8)
    padded = vllm.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
        query, keys, cache, ints([0, 1]), positions, cos_sin, 8, EPSILON, 2, has_norm
    )
    expected = rotate(rms(query) if has_norm else query, cos_sin[positions])
    assert_same_bits(padded, torch.nn.functional.pad(expected, (0, 0, 0, 3)))
    page = v4_page(rotate(keys, cos_sin[positions])[:2], DEVICE_FP8, VLLM_DIVISOR)
    assert_same_bits(cache[0, : 2 * 584], page.flatten())


def test_what_has_no_kernel_is_refused():
    rows, one, cos_sin, weight = randn(1, 512), ints([0]), angles(1), randn(512)
    window = (rows[None], rows, zero_bytes(1, 2 * 584), one, one, cos_sin, 8, EPSILON, 2)
    insert = vllm.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert
    refusals = {
        "interleaved": lambda: insert(*window, is_q_interleaved=True),
        "rows of 656": lambda: vllm.rope_quant_insert(
            rows, one, cos_sin, zero_bytes(1, 2, 656), one, 1
        ),
        "prev_rows": lambda: vllm.fused_save_compress_norm(
            rows.float(), one, None, one, None, None, weight, EPSILON, 1, rows, prev_rows=rows
        ),
        "expected 68 in indexer_mxfp4": lambda: vllm.indexer_k_norm_rope_store(
            rows, one, cos_sin, weight, EPSILON, zero_bytes(1, 16, 132), one, 1, True
        ),
    }
    for text, refused in refusals.items():
        with pytest.raises(hipkv.UnsupportedError, match=text):
            refused()


def test_rocm_inverse_rope_rows():
    o, positions, cos_sin = randn(3, 4, 512), ints([6, 0, 2], torch.int64), angles(7)
    cos, sin = cos_sin[positions].chunk(2, 1)
    expected = rotate(o, torch.cat([cos, -sin], 1))
    vllm.rocm_inverse_rope_rows_(o, positions, cos_sin, 64)
    assert_same_bits(o, expected)
    with pytest.raises(AssertionError, match="cos_sin_cache has the wrong width"):
        vllm.rocm_inverse_rope_rows_(o, positions, cos_sin, 32)
