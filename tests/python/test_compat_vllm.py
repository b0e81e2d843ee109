import pytest
import torch

import hipkv
from compat_support import DEVICE_FP8, FNUZ, VLLM_DIVISOR
from hipkv.compat import vllm
from support import (
    FP8,
    INF,
    as_bytes,
    assert_close,
    assert_near,
    assert_same_bits,
    attention,
    deepseek_cache,
    distinct,
    floats,
    full,
    ints,
    key_lists,
    pinned,
    quantize,
    randn,
    up_to,
    zero_bytes,
)
from tracers import TRACERS, traced

MORE_TRACERS = ["jit"]


@pytest.mark.parametrize(
    ("kv_cache_dtype", "width", "dtype", "tolerance"),
    [
        ("auto", 576, torch.bfloat16, 0),
        ("fp8", 576, torch.uint8, 0.04),
        ("fp8_ds_mla", 656, torch.uint8, 0.04),
    ],
)
def test_concat_and_gather(call, kv_cache_dtype, width, dtype, tolerance):
    cache, rows, scale = full((4, 2, width), 0, dtype), randn(3, 576), floats(0.5)
    slots = ints([6, 7, 2], torch.int64)
    call(vllm.concat_and_cache_mla, *rows.split(512, 1), cache, slots, kv_cache_dtype, scale)
    if kv_cache_dtype == "fp8":
        assert_same_bits(cache.flatten(0, 1)[slots].view(DEVICE_FP8), (rows * 2).to(DEVICE_FP8))
    dst = full((3, 576), 7, torch.bfloat16)
    call(
        vllm.gather_and_maybe_dequant_cache,
        cache,
        dst,
        ints([[3, 1]]),
        ints([0, 2]),
        ints([0, 0]),
        2,
        kv_cache_dtype,
        scale,
        ints([1]),
    )
    assert_near(dst[:2], rows[1:], tolerance)
    assert (dst[2] == 7).all()


@pytest.mark.parametrize(("dtype", "scale"), [(FP8, 1), (FNUZ, 2)])
def test_ds_mla_scales_are_powers_of_two_with_a_floor(call, dtype, scale):
    cache, rows = zero_bytes(1, 1, 656).view(dtype), full((1, 576), 336, torch.bfloat16)
    rows[:, 384:512] = 0
    call(vllm.concat_and_cache_mla, *rows.split(512, 1), cache, ints([0]), "fp8_ds_mla", floats(3))
    assert cache[0, 0, 512:528].view(torch.float32).tolist() == [scale] * 3 + [2**-13]


@pytest.mark.parametrize(("width", "rope_dim"), [(528, 64), (288, 0), (584, 64)])
def test_other_ds_mla_rows_are_unsupported(width, rope_dim):
    arguments = randn(1, 512), randn(1, rope_dim), zero_bytes(1, 1, width), ints([0])
    with pytest.raises(hipkv.UnsupportedError, match="fp8_ds_mla"):
        vllm.concat_and_cache_mla(*arguments, "fp8_ds_mla", floats(1))


@pytest.mark.parametrize("width", [576, 512])
def test_gather_leaves_rows_outside_the_sequences_alone(call, width):
    cache, dst = randn(3, 2, 576), full((5, width), 7, torch.bfloat16)
    arguments = cache, dst, ints([[2, 0]]), ints([1, 4]), ints([0] * 5), 5, "auto", floats(1)
    call(vllm.gather_and_maybe_dequant_cache, *arguments)
    assert_same_bits(dst[1:4], cache.flatten(0, 1)[[4, 5, 0], :width])
    assert (dst[::4] == 7).all()


@pytest.mark.parametrize("dtype", [torch.uint8, FP8, torch.float32])
def test_cp_gather_cache(call, dtype):
    cache, dst = (randn(3, 2, 40).abs() * 9).to(dtype), full((4, 40), 7, dtype)
    call(vllm.cp_gather_cache, cache, dst, ints([[2, 0], [1, 0]]), ints([0, 2, 3]), 2, ints([1, 0]))
    assert_same_bits(as_bytes(dst)[:3], as_bytes(cache).flatten(0, 1)[[5, 0, 2]])
    assert (dst[3].float() == 7).all()


def test_cp_gather_and_upconvert(call):
    (data, rows), dst = deepseek_cache("deepseek_v32", 3, 2), randn(5, 576)
    arguments = data.view(FP8), dst, ints([[2, 0], [1, 0]]), ints([0, 3, 99]), 2
    call(vllm.cp_gather_and_upconvert_fp8_kv_cache, *arguments)
    assert_same_bits(dst, rows[[4, 5, 0, 2, 3]])
    with pytest.raises(hipkv.UnsupportedError, match="host_cache"):
        vllm.cp_gather_and_upconvert_fp8_kv_cache(*arguments, host_cache=data.cpu())


def test_reshape_and_cache_reads_only_the_first_scale():
    key_cache, value_cache = zero_bytes(1, 2, 1, 16, 16), zero_bytes(1, 2, 16, 16)
    key, scales = randn(1, 2, 16), floats([0.5, 4])
    vllm.reshape_and_cache(key, key, key_cache, value_cache, ints([3]), "fp8", scales, scales)
    assert_same_bits(key_cache[:, :, 0, 3], as_bytes((key * 2).to(DEVICE_FP8)))


@pytest.mark.parametrize("interleaved_v", [False, True])
def test_reshape_and_cache(call, interleaved_v):
    key_cache, value_cache, scale = randn(2, 3, 2, 16, 8), randn(2, 3, 16, 16), floats(2)
    key, value = randn(1, 3, 16), randn(1, 3, 16)
    call(
        vllm.reshape_and_cache,
        key,
        value,
        key_cache,
        value_cache,
        ints([25]),
        "auto",
        scale,
        scale,
        interleaved_v,
    )
    assert_same_bits(key_cache[1, :, :, 9].flatten(1), key[0])
    stored = (
        value_cache.view(2, 3, 2, 16, 8)[1, :, 1, :, 1]
        if interleaved_v
        else value_cache[1, :, :, 9]
    )
    assert_same_bits(stored, value[0])


@pytest.mark.parametrize("is_heads_first", [False, True])
def test_reshape_and_cache_flash(call, is_heads_first):
    both = (
        zero_bytes(2, 2, 3, 4, 16).transpose(2, 3) if is_heads_first else zero_bytes(2, 2, 4, 3, 16)
    )
    key, value = randn(1, 3, 16), randn(1, 3, 16)
    call(
        vllm.reshape_and_cache_flash,
        key,
        value,
        *both.unbind(1),
        ints([6]),
        "fp8",
        floats(0.5),
        floats(2),
    )
    assert_same_bits(both[1, :, 2].view(DEVICE_FP8), torch.cat([key * 2, value / 2]).to(DEVICE_FP8))


def test_copy_blocks(call):
    keys, values = (
        [randn(4, 2, 3, 8).transpose(1, 2) for _ in range(2)],
        [randn(4, 24) for _ in range(2)],
    )
    expected = [layer[[0, 1, 0, 1]] for layer in keys + values]
    call(vllm.copy_blocks, keys, values, ints([[0, 2], [1, 3]], torch.int64))
    assert all(map(torch.equal, keys + values, expected))


def test_swap_blocks_out_and_in():
    device, host = randn(4, 2, 8), pinned(randn(3, 2, 8))
    vllm.swap_blocks(device, host, 32, torch.tensor([[3, 1]]))
    vllm.swap_blocks(host, device, 32, torch.tensor([[1, 0]]))
    assert torch.equal(device[0], device[3]) and torch.equal(device[3].cpu(), host[1])


def test_swap_blocks_copies_one_pair_after_the_other():
    blocks, other = randn(5, 64), randn(2, 64)
    expected = blocks[[0, 0, 0, 4, 0]]
    vllm.swap_blocks(blocks, other, 128, torch.tensor([[i, 1] for i in (1, 2, 3, 4, 0)]))
    vllm.swap_blocks(blocks, blocks, 128, torch.tensor([[0, 1], [1, 2], [4, 3], [2, 4]]))
    assert torch.equal(blocks, expected) and torch.equal(other[1], expected[0])


@pytest.mark.parametrize(
    ("offset", "pairs", "kernels"),
    [
        (64, [[0, 0], [1, 1], [2, 2]], 3),
        (64, [[2, 2], [1, 1], [0, 0]], 3),
        (96, [[0, 0], [2, 3]], 2),
        (352, [[0, 0], [1, 1], [2, 2]], 1),
    ],
)
def test_swap_blocks_orders_views_of_one_pool_while_another_thread_compiles(
    monkeypatch, offset, pairs, kernels
):
    pool, calls, copy_pages = randn(640), [], hipkv.copy_pages
    expected = pool.clone()
    for source, destination in pairs:
        expected[offset + 64 * destination :][:64] = expected[64 * source :][:64]
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    # The emulator may run a kernel's blocks in order, so the result alone would not tell.
    monkeypatch.setattr(hipkv, "copy_pages", lambda *args: calls.append(copy_pages(*args)))
    vllm.swap_blocks(pool, pool[offset:], 128, torch.tensor(pairs))
    assert torch.equal(pool, expected) and len(calls) == kernels


@pytest.mark.parametrize("tracer", ["dynamic", "export", "make_fx", "symbolic_fx"])
def test_swap_blocks_can_be_traced(tracer):
    source, destination = randn(3, 64), randn(2, 64)
    traced(tracer, vllm.swap_blocks, source, destination, 128, torch.tensor([[2, 0], [0, 1]]))
    assert torch.equal(destination, source[[2, 0]])


def test_swap_blocks_counts_blocks_in_memory():
    source, destination, pair = randn(3, 2, 8), randn(3, 2, 8), torch.tensor([[2, 0]])
    vllm.swap_blocks(source.transpose(0, 1), destination.transpose(0, 1), 32, pair)
    assert torch.equal(destination[0], source[2])
    with pytest.raises(hipkv.UnsupportedError, match="gaps"):
        vllm.swap_blocks(source[:, 1], destination[:, 1], 16, pair)


LAYOUTS = {
    "dense": lambda make: make(2, 3, 4, 8),
    "permuted": lambda make: make(2, 4, 3, 8).transpose(1, 2),
    "reversed": lambda make: make(8, 4, 3, 2).permute(3, 2, 1, 0),
    "sliced": lambda make: make(2, 2, 3, 4, 16)[:, 1, ..., ::2],
}


@pytest.mark.parametrize(
    "layouts", [("permuted", "permuted"), ("reversed", "dense"), ("sliced", "reversed")]
)
def test_convert_fp8_takes_any_strides(call, layouts):
    stored, source, back = (
        LAYOUTS[layouts[0]](zero_bytes),
        *(LAYOUTS[name](randn) for name in layouts[::-1]),
    )
    call(vllm.convert_fp8, stored, source, 0.25)
    call(vllm.convert_fp8, back, stored, 0.25)
    assert_same_bits(stored, as_bytes((source * 4).to(DEVICE_FP8)))
    assert_same_bits(back, stored.view(DEVICE_FP8).bfloat16() / 4)


@pytest.mark.parametrize("shape", [(), (0, 8), (7,), (2**20 + 2048,)])
def test_convert_fp8_takes_any_shape_and_always_scales(shape):
    source, stored = full(shape, 3, torch.float32), full(shape, 0, FP8)
    vllm.convert_fp8(stored, source, 0.5, "auto")
    assert torch.equal(stored.float(), source * 2)


def test_convert_fp8_and_back(call):
    source, stored, back = randn(2, 3, 16), zero_bytes(2, 3, 16), randn(2, 3, 16)
    call(vllm.convert_fp8, stored, source, 0.25)
    call(vllm.convert_fp8, back, stored, 0.25)
    assert_same_bits(stored.view(DEVICE_FP8), (source * 4).to(DEVICE_FP8))
    assert_same_bits(back, stored.view(DEVICE_FP8).bfloat16() / 4)


@pytest.mark.parametrize("is_fp8", [False, True])
def test_merge_attn_states(call, is_fp8):
    outs, lses = randn(2, 4, 3, 16), randn(2, 3, 4).float()
    lses[0, 0, 0] = INF
    output, output_lse = (
        randn(4, 3, 16, dtype=FP8 if is_fp8 else torch.bfloat16),
        randn(3, 4).float(),
    )
    call(
        vllm.merge_attn_states,
        output,
        outs[0],
        lses[0],
        outs[1],
        lses[1],
        output_lse,
        3,
        floats(0.5) if is_fp8 else None,
    )
    lses[0, 0, 0] = lses[0, :, 3] = -INF
    expected = (lses.softmax(0).mT[..., None] * outs).sum(0)
    assert_near(output.float() * (0.5 if is_fp8 else 1), expected, 0.06 if is_fp8 else 5e-3)
    assert_close(output_lse, lses.logsumexp(0))


@pytest.mark.parametrize("empty", [INF, -INF])
def test_merge_attn_states_copies_where_it_does_not_merge(call, empty):
    prefix, suffix, output = (randn(3, 2, 16) for _ in range(3))
    prefix_lse, suffix_lse, output_lse = (randn(2, 3).float() for _ in range(3))
    prefix_lse[:, 0] = suffix_lse[:, ::2] = empty
    call(vllm.merge_attn_states, output, prefix, prefix_lse, suffix, suffix_lse, output_lse, 1)
    assert_same_bits(output, torch.cat([prefix[:1], suffix[1:]]))
    assert_same_bits(output_lse[:, 1:], suffix_lse[:, 1:])
    assert (output_lse[:, 0] == -INF).all()


@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
def test_indexer_k_quant_and_cache(call, scale_format):
    cache, keys = zero_bytes(2, 4, 132), randn(4, 128)
    call(vllm.indexer_k_quant_and_cache, keys, cache, ints([4, 5, 6, 7]), 128, scale_format)
    parts = quantize(keys, DEVICE_FP8, VLLM_DIVISOR, scale_format == "ue8m0")
    assert torch.equal(cache[1].flatten(), torch.cat([as_bytes(part).flatten() for part in parts]))


def test_top_k_per_row(call):
    logits, indices = floats(range(10)).repeat(4, 1), full((4, 3), 99)
    call(vllm.top_k_per_row_prefill, logits, ints([2, 4]), ints([9, 6]), indices, 2, 10, 1, 3)
    assert indices.tolist() == [[4, 5, 6], [0, 1, -1], [99] * 3, [99] * 3]
    for seq_lens in ([10, 3], [[9, 10], [2, 3]]):
        indices.fill_(99)
        call(vllm.top_k_per_row_decode, logits, 2, ints(seq_lens), indices, 4, 10, 1, 3)
        assert indices.tolist() == [[6, 7, 8], [7, 8, 9], [0, 1, -1], [0, 1, 2]]


def test_fit_kpool_indices():
    indices = ints([[10, 9, 8, 7, 100, 101], [10, -1, -1, -1, 100, -1]])
    fitted = vllm.fit_kpool_indices_to_aiter(indices, topk_tokens=4)
    assert fitted.tolist() == [[10, 9, 100, 101], [10, 100, -1, -1]]
    on_cpu = indices.cpu()
    assert vllm.fit_kpool_indices_to_aiter(on_cpu, topk_tokens=6) is on_cpu
    with pytest.raises(ValueError, match="at least topk_tokens"):
        vllm.fit_kpool_indices_to_aiter(on_cpu, topk_tokens=7)


def test_convert_req_index(call):
    out, indices = full((6,), 99), ints([[0, 65, -1, 128], [3, 4, 5, 6]])
    call(
        vllm.triton_convert_req_index_to_global_index,
        ints([0, 0]),
        ints([[9, 4]]),
        indices,
        ints([0, 4, 5]),
        out,
        128,
        NUM_TOPK_TOKENS=4,
    )
    assert out.tolist() == [1152, 513, -1, -1, 1155, 99]


@pytest.mark.parametrize(
    ("dtype", "head_size", "num_decodes", "expected"),
    [
        ("auto", 512, 2, True),
        ("fp8_ds_mla", 512, 2, False),
        ("auto", 576, 2, False),
        ("auto", 512, 0, False),
    ],
)
def test_route(dtype, head_size, num_decodes, expected):
    route = vllm._use_rocm_sparse_triton(
        kv_cache_dtype=dtype,
        head_size=head_size,
        kv_lora_rank=512,
        num_prefills=0,
        num_decodes=num_decodes,
        num_decode_tokens=12,
        max_query_len=6,
    )
    assert route is expected


@pytest.mark.parametrize("another_thread_compiles", [False, True])
def test_dimension_checks(monkeypatch, another_thread_compiles):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: another_thread_compiles)
    vllm._validate_sparse_dims(512, 512, 0, "test")
    vllm._validate_dsv4_sparse_dims(512, 448, 64, "test")
    with pytest.raises(AssertionError, match="expected head_dim"):
        vllm._validate_sparse_dims(511, 512, 0, "test")
    with pytest.raises(AssertionError, match="expects 448 NoPE dims"):
        vllm._validate_dsv4_sparse_dims(512, 512, 0, "test")


def test_row_offset_passes_int32():
    assert vllm._sparse_kv_row_offset(ints([6554 * 640]), 512).item() == 6554 * 640 * 512


@pytest.mark.parametrize("tracer", TRACERS)
def test_row_offset_is_the_product_under_every_tracer(tracer):
    offsets = traced(tracer, vllm._sparse_kv_row_offset, ints([[-2, 5], [0, 2**30]]), 2**21)
    assert offsets.tolist() == [[-(2**22), 5 * 2**21], [0, 2**51]]


@pytest.mark.parametrize("is_ragged", [False, True])
def test_rocm_sparse_attn_prefill(call, is_ragged):
    q, kv, sinks = randn(2, 12, 512), randn(16, 1, 512), randn(16).float()
    slots, output = key_lists(2, 5, 16), randn(2, 12, 512)
    dense, ragged = (
        ((None, None), (slots.flatten(), ints([0, 5, 8])))
        if is_ragged
        else ((slots[:, None], ints([5, 3])), ())
    )
    call(vllm.rocm_sparse_attn_prefill, q, kv, *dense, 0.05, 512, 512, 0, sinks, output, *ragged)
    assert_near(output, attention(q, kv[:, 0], up_to(slots, ints([5, 3])), 0.05, sinks[:12])[0])


def test_advance_step(call):
    tokens, sampled = full((3,), 9, torch.int64), ints([[41], [42]], torch.int64)
    positions, seq_lens, slots = full((3,), 9), ints([16, 1, 1]), full((3,), 9)
    call(
        vllm.advance_step,
        3,
        2,
        16,
        tokens,
        sampled,
        positions,
        seq_lens,
        slots,
        ints([[7, 3], [5, 6], [0, 1]]),
        TILE_SIZE=8,
    )
    results = [each.tolist() for each in (tokens, positions, seq_lens, slots)]
    assert results == [[41, 42, 9], [16, 1, 9], [17, 2, 1], [48, 81, 9]]


def test_kv_cache_update_op(call):
    cache, new = randn(99, 2, 16), randn(40, 2, 16)
    expected = cache.clone()
    expected[26:66] = new
    slices = ints([[26, 33, 0], [0, 7, 0], [7, 33, 5]])
    assert call(vllm.kv_cache_update_op, new, slices, cache, ints([2]), 33, 4) is cache
    assert_same_bits(cache, expected)


def test_kv_cache_update_op_takes_one_layer_of_a_pool_and_strided_rows(call):
    pool, new = randn(9, 3, 2, 16), randn(16, 2, 4).permute(2, 1, 0)
    expected = pool.clone()
    expected[5:9, 1] = new
    call(vllm.kv_cache_update_op, new, ints([[5], [0], [4]]), pool[:, 1], ints([1]), 16, 1)
    assert_same_bits(pool, expected)


def test_an_output_whose_rows_cannot_be_viewed_is_named():
    odd, one = randn(4, 16, 2).mT, ints([1])
    with pytest.raises(hipkv.UnsupportedError, match=r"kv_cache has .* strides \(32, 1, 2\)"):
        vllm.kv_cache_update_op(randn(1, 2, 16), ints([[0], [0], [1]]), odd, one, 4, 1)
    with pytest.raises(hipkv.UnsupportedError, match=r"dst has .* strides \(32, 1, 2\)"):
        vllm.cp_gather_cache(randn(1, 4, 32), odd, ints([[0]]), ints([0, 4]), 1)


def test_block_tables_transform(call):
    pages = distinct(2 * 256, 9999, torch.int32)
    padded = torch.nn.functional.pad(pages.view(2, 256), (0, 0, 0, 126))
    table = call(vllm.block_tables_transform, pages, 2, 256, 3, 1, 1)
    assert_same_bits(table, (padded * 3 + 1).T.reshape(2, 128, 128))


def test_strides_are_ordered_with_dynamic_shapes():
    def convert_and_copy(stored, source, pairs):
        vllm.convert_fp8(stored, source)
        vllm.copy_blocks([stored], [], pairs)

    stored, source = zero_bytes(2, 4, 3, 8).transpose(1, 2), randn(2, 3, 4, 8)
    compiled = torch.compile(convert_and_copy, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(stored, source, ints([[1, 0]]))
    assert_same_bits(stored, as_bytes(source.to(DEVICE_FP8))[[1, 1]])
