import torch

import hipkv
from hipkv import BlockTable, Cache, Keys
from support import (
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
    randn,
    up_to,
)
from v4_support import angles, rotate

MORE_TRACERS = ["dynamic", "symbolic_fx", "jit"]


def test_dense_keys_with_every_output(call):
    q, rows, sinks = randn(3, 5, 576), randn(64, 576), randn(5, dtype=torch.float32)
    slots, lengths = key_lists(3, 20, 64), ints([20, 0, 7])
    keys = Keys(Cache(rows.view(16, 4, 576)), slots, lengths)
    result = call(
        hipkv.sparse_mla,
        q[..., :512],
        keys,
        0.05,
        q_rope=q[..., 512:],
        sinks=sinks,
        lse=True,
        max_logit=True,
        splits=2,
    )
    out, lse, max_logit = attention(q, rows, up_to(slots, lengths), 0.05, sinks)
    assert_near(result.out, out)
    assert_close(result.lse, lse)
    assert_close(result.max_logit, max_logit)


def test_inverse_rope_undoes_the_rope_of_a_lone_key(call):
    rows, positions, cos_sin = randn(3, 512), ints([4, 0, 2]), angles(5)
    keys = Keys(Cache(rotate(rows, cos_sin[positions])[None], rope_dim=64), ints([[0], [1], [2]]))
    q, rotation = randn(3, 1, 512), hipkv.Rotation("adjacent", positions, cos_sin)
    assert_near(call(hipkv.sparse_mla, q, keys, 0.05, inverse_rotation=rotation).out[:, 0], rows)
    part = hipkv.sparse_mla(q, keys, 0.05, lse=True)
    merged = call(hipkv.merge_attention, [part.out], [part.lse], inverse_rotation=rotation)
    assert_near(merged.out[:, 0], rows)


def test_two_caches_and_ragged_keys(call):
    (first, first_rows), (second, second_rows) = (
        deepseek_cache("deepseek_v4", 4, size) for size in (4, 2)
    )
    q, slots, extra = randn(2, 4, 512), key_lists(2, 9, 16), key_lists(2, 3, 8)
    keys = Keys(Cache(first, "deepseek_v4", "fp8_e4m3"), slots.flatten(), indptr=ints([0, 9, 18]))
    extra_keys = Keys(Cache(second, "deepseek_v4", "fp8_e4m3"), extra)
    out = randn(4, 2, 512).transpose(0, 1)
    result = call(
        hipkv.sparse_mla, q, keys, 0.04, extra_keys=extra_keys, out=out, batch_invariant=True
    )
    assert result.out is out and result.lse is None
    rows, all_slots = torch.cat([first_rows, second_rows]), torch.cat([slots, extra + 16], 1)
    assert_near(out, attention(q, rows, all_slots, 0.04)[0])


def test_every_variant_can_be_forced():
    """Each has a kernel for one of these caches, and leaves the others to the planner."""
    variants, forced = hipkv.sparse_mla_variants(), set()
    assert "sparse_mla_plain" in variants
    for width, dtype in (512, torch.bfloat16), (512, torch.float8_e4m3fn), (256, torch.bfloat16):
        q, rows, slots = randn(1, 2, width), randn(8, width).to(dtype), key_lists(1, 5, 8)
        keys = Keys(Cache(rows), slots)
        for variant in variants:
            if hipkv.plan(hipkv.sparse_mla, q, keys, 0.05, variant=variant).kernel == variant:
                forced.add(variant)
            out = hipkv.sparse_mla(q, keys, 0.05, variant=variant).out
            assert_near(out, attention(q, rows.bfloat16(), slots, 0.05)[0])
    if own := hipkv.device_info().fp8_dtype:  # fp8 products may have a variant of their own
        dtype = torch.float8_e4m3fn if own == "fp8_e4m3" else torch.float8_e4m3fnuz
        q, keys = randn(1, 2, 512).to(dtype), Keys(Cache(randn(8, 512).to(dtype)), slots)
        for variant in variants:
            plan = hipkv.plan(hipkv.sparse_mla, q, keys, 0.05, variant=variant, fp8_products=True)
            forced |= {variant} & {plan.kernel}
    assert forced == set(variants)


def test_merged_parts_are_the_whole(call):
    q, rows, slots = randn(2, 3, 512), randn(16, 512), key_lists(2, 12, 16)
    sinks = randn(3, dtype=torch.float32)
    parts = [attention(q, rows, part, 0.05) for part in slots.split(4, 1)]
    outs, lses = ([part[i].float() for part in parts] for i in (0, 1))
    result = call(hipkv.merge_attention, outs, lses, sinks=sinks, lse=True)
    out, lse, _ = attention(q, rows, slots, 0.05, sinks)
    assert_near(result.out, out, 1e-5)
    assert_close(result.lse, lse)


def test_padding_heads_and_back(call):
    q = randn(2, 12, 8)
    padded = call(hipkv.pad_heads, q, hipkv.padded_heads(12))
    assert_same_bits(padded, torch.cat([q, q[:, :4]], 1))
    assert_same_bits(call(hipkv.unpad_heads, padded, 12), q)
    sinks = floats(range(8))
    assert_same_bits(hipkv.pad_heads(sinks, 16), sinks.repeat_interleave(2))


def test_inductor_compiles_a_step_for_any_batch():
    def step(data, pages, seq_lens, new_rows, q, tokens):
        cache, table = Cache(data), BlockTable(pages, 4)
        written = hipkv.slot_mapping(table, seq_lens, q.shape[0]).slots
        hipkv.mla_set(cache, written, new_rows * 2)
        slots = hipkv.index_to_slot(table, tokens).slots
        return hipkv.sparse_mla(q, Keys(cache, slots), 0.05).out * 2

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for batch in (2, 3):
        data = randn(8, 2, 4, 512)
        twin, pages = data.clone(), distinct(2 * batch, 8).view(batch, 2)
        inputs = (
            pages,
            full((batch,), 6),
            randn(batch, 512),
            randn(batch, 4, 512),
            key_lists(batch, 6, 6),
        )
        assert_same_bits(compiled(data[:, 1], *inputs), step(twin[:, 1], *inputs))
        assert_same_bits(data, twin)


def overlapping_keys(cache):
    order = distinct(64, 64, torch.int32)
    return Keys(cache, torch.stack([order[row : row + 40] for row in range(4)]), shared=True)


def test_shared_keys_give_each_row_its_own_result(call):
    q, rows = randn(4, 8, 576), randn(64, 576)
    keys = overlapping_keys(Cache(rows))
    out = call(hipkv.sparse_mla, q, keys, 0.05, variant="sparse_mla_h16").out
    assert_near(out, attention(q, rows, keys.slots, 0.05)[0])


def test_a_kept_union_gives_the_same_bits(call):
    q, rows = randn(4, 8, 576), randn(64, 576)
    shared = overlapping_keys(Cache(rows))
    unions = call(hipkv.unite_keys, shared, 8)
    assert unions.shape == (4, 48)
    kept = Keys(shared.cache, shared.slots, unions=unions)
    calls = [(hipkv.sparse_mla, q, keys, 0.05) for keys in (shared, kept)]
    assert_same_bits(*(call(*each, variant="sparse_mla_h16").out for each in calls))


def test_the_unions_of_ragged_keys_have_room_for_their_mean():
    keys = Keys(Cache(randn(64, 512)), distinct(50, 64), indptr=ints([0, 30, 50]))
    assert hipkv.unite_keys(keys, 16).shape == (2, 33)


def test_a_latent_of_256(call):
    for rope_dim in (0, 64):
        q, rows, slots = randn(2, 3, 256 + rope_dim), randn(64, 256 + rope_dim), key_lists(2, 9, 64)
        out = call(hipkv.sparse_mla, q, Keys(Cache(rows, rope_dim=rope_dim), slots), 0.06).out
        assert_near(out, attention(q, rows, slots, 0.06)[0][..., :256])


def test_fp8_products(call):
    fp8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e4m3_fnuz": torch.float8_e4m3fnuz}
    own = fp8[hipkv.device_info().fp8_dtype]
    q, rows, slots = randn(2, 3, 576).to(own), randn(64, 576).to(own), key_lists(2, 50, 64)
    out = call(hipkv.sparse_mla, q, Keys(Cache(rows), slots), 0.05, fp8_products=True).out
    assert_near(out, attention(q, rows, slots, 0.05)[0], 2e-2)
