"""GLM's rows without RoPE and DeepSeek-V4.1's, against bytes that plain PyTorch makes."""

import pytest
import torch

import hipkv
from compat_support import DEVICE_FP8, VLLM_DIVISOR
from hipkv import Cache, Keys, Pool
from hipkv.compat import flash_mla, sglang, vllm
from support import (
    FP8,
    as_bytes,
    assert_near,
    assert_same_bits,
    attention,
    floats,
    full,
    ints,
    key_lists,
    quantize,
    randn,
    zero_bytes,
)
from v4_support import EPSILON, angles, rotate, v41_page

V41_FORMATS = ["deepseek_v41", "deepseek_v41_split", "deepseek_v41_fp4", "deepseek_v41_fp4_split"]


def v41_cache(data, format):
    return Cache(data, format, None if "fp4" in format else FP8)


def varied_rows(count):
    """Their groups of 16 differ in size."""
    sizes = 4.0 ** randn(count, 32, 1).float()
    return (randn(count, 32, 16) * sizes).flatten(1).bfloat16()


def glm_rows(rows, row_bytes, is_power_of_two=False):
    """Their bytes, and the fp32 rows that those stand for."""
    codes, scales = quantize(rows.unflatten(1, (4, 128)), is_power_of_two=is_power_of_two)
    data = torch.cat([as_bytes(codes).flatten(1), as_bytes(scales)], 1)
    values = (codes.float() * scales[..., None]).flatten(1)
    return torch.nn.functional.pad(data, (0, row_bytes - 528)), values


@pytest.mark.parametrize("format", ["deepseek_v32_no_rope", "deepseek_v32_zero_rope"])
def test_rows_without_rope_are_written_gathered_and_attended_to(format):
    rows, q, slots = randn(9, 512), randn(2, 3, 512), key_lists(2, 7, 9)
    expected, values = glm_rows(rows, hipkv.format_info(format).row_bytes)
    cache = Cache(full(expected.shape, 255, torch.uint8), format, FP8)
    hipkv.mla_set(cache, ints(range(9)), rows)
    assert_same_bits(cache.data, expected)
    cache.data[:, 528:] = 255  # NaN, which no reader may see
    assert_same_bits(hipkv.mla_get(cache, ints(range(9)), dtype="fp32").nope, values)
    out = hipkv.sparse_mla(q, Keys(cache, slots), 0.1).out
    assert_near(out, attention(q, values, slots, 0.1)[0])


@pytest.mark.parametrize("format", V41_FORMATS)
def test_v41_rows_are_written_gathered_and_moved(format):
    rows, slots = varied_rows(16), ints(range(16))
    expected, values = v41_page(rows, format)
    cache = v41_cache(torch.zeros_like(expected), format)
    hipkv.mla_set(cache, slots, rows[:, :448], rows[:, 448:])
    assert_same_bits(cache.data, expected)
    assert_same_bits(torch.cat(hipkv.mla_get(cache, slots), 1), values.bfloat16())
    moved = v41_cache(torch.zeros_like(expected), format)
    hipkv.copy_rows(Pool(cache), slots, Pool(moved), slots.flip(0))
    assert_same_bits(moved.data, v41_page(rows.flip(0), format)[0])


@pytest.mark.parametrize("arrangement", ["", "_split"])
def test_a_window_of_fp8_beside_compressed_rows_of_fp4(call, arrangement):
    formats = "deepseek_v41" + arrangement, "deepseek_v41_fp4" + arrangement
    pages, rows = zip(*(v41_page(varied_rows(16), each) for each in formats), strict=True)
    q, slots = randn(2, 4, 512), (key_lists(2, 9, 16), key_lists(2, 5, 16))
    window, compressed = map(Keys, map(v41_cache, pages, formats), slots)
    out = call(hipkv.sparse_mla, q, window, 0.01, extra_keys=compressed).out
    all_slots = torch.cat([slots[0], slots[1] + 16], 1)
    assert_near(out, attention(q, torch.cat(rows), all_slots, 0.01)[0])


@pytest.mark.parametrize("extra_format", ["deepseek_v41", "deepseek_v41_fp4"])
def test_flash_mla_reads_interleaved_rows(call, extra_format):
    window, window_rows = v41_page(randn(8, 512), "deepseek_v41")
    extra, extra_rows = v41_page(randn(8, 512), extra_format)
    q, slots, extra_slots = randn(2, 1, 4, 512), key_lists(2, 5, 8), key_lists(2, 3, 8)
    out, _ = call(
        flash_mla.flash_mla_with_kvcache,
        *(q, window.view(FP8)[:, :, None], None, None, 512, *flash_mla.get_mla_metadata()),
        is_fp8_kvcache=True,
        indices=slots[:, None],
        extra_k_cache=extra.view(FP8)[:, :, None],
        extra_indices_in_kvcache=extra_slots[:, None],
    )
    rows, all_slots = torch.cat([window_rows, extra_rows]), torch.cat([slots, extra_slots + 8], 1)
    assert_near(out[:, 0], attention(q[:, 0], rows, all_slots, 512**-0.5)[0])


@pytest.mark.parametrize("row_bytes", [528, 288])
def test_sglang_does_not_say_how_its_rows_are_arranged(row_bytes):
    with pytest.raises(hipkv.UnsupportedError, match=f"rows of {row_bytes} bytes"):
        sglang.flash_mla_with_kvcache_entrypoint(
            "triton",
            q=randn(1, 1, 2, 512),
            k_cache=zero_bytes(1, 2, 1, row_bytes),
            indices=ints([[[0]]]),
            softmax_scale=1.0,
        )


@pytest.mark.parametrize("format", ["deepseek_v41", "deepseek_v41_fp4"])
def test_rope_quant_insert_does_not_round_after_rope(call, format):
    latent, cos_sin, positions = varied_rows(32), angles(32), ints(range(32))
    expected, _ = v41_page(rotate(latent[1::2], cos_sin[::2], torch.float32), format)
    cache = torch.zeros_like(expected)
    call(vllm.rope_quant_insert, latent, positions, cos_sin, cache, positions // 2, 2)
    assert_same_bits(cache, expected)


def test_the_window_in_mxfp8():
    query, keys, cos_sin, slots = randn(4, 2, 512), varied_rows(4), angles(4), ints(range(4))
    cache = zero_bytes(1, 4 * 528)
    turned = vllm.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
        query, keys, cache, slots, slots, cos_sin, 2, EPSILON, 4, False, kv_mxfp8=True
    )
    assert_same_bits(turned, rotate(query, cos_sin))
    page, _ = v41_page(rotate(keys, cos_sin), "deepseek_v41", DEVICE_FP8, VLLM_DIVISOR)
    assert_same_bits(cache, page.flatten(1))


@pytest.mark.parametrize("row_bytes", [528, 656])
def test_concat_and_cache_mla_without_rope(row_bytes):
    rows, cache = randn(3, 512), full((1, 3, row_bytes), 255, torch.uint8)
    arguments = rows, rows[:, :0], cache.view(FP8), ints(range(3))
    vllm.concat_and_cache_mla(*arguments, "fp8_ds_mla", floats(1))
    assert_same_bits(cache[0], glm_rows(rows, row_bytes, is_power_of_two=True)[0])


@pytest.mark.parametrize("has_empty_rope", [False, True])
def test_sglangs_rows_without_rope(call, has_empty_rope):
    rows, buffer, slots = randn(2, 1, 512), zero_bytes(4, 1, 528), ints([3, 1])
    expected, values = glm_rows(rows[:, 0], 528)
    parts = call(sglang.quantize_k_cache_separate, rows, rows[..., :0] if has_empty_rope else None)
    assert_same_bits(parts[0][:, 0], expected)
    assert parts[1].shape == (2, 1, 0)
    sglang.set_mla_kv_buffer_triton(buffer, slots, *parts)
    back = call(sglang.dequantize_k_cache_paged_dsa, buffer.view(FP8), slots)
    assert_same_bits(back[:, 0], values.bfloat16())
