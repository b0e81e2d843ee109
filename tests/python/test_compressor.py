"""The compressor, and V4's norm and RoPE in the other writers."""

import pytest
import torch

import hipkv
from conftest import eagerly
from hipkv import BlockTable, Cache, Norm, Rotation, Scaling
from support import (
    DEVICE,
    assert_near,
    assert_same_bits,
    distinct,
    full,
    hadamard,
    ints,
    randn,
    slots_of,
    zero_bytes,
)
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


def compress_in_chunks(call, values, gates, ratio, is_paged, cos_sin, out=None, **options):
    """One request, whose second chunk starts inside a group. Group i goes to slot i."""
    tokens, columns = values.shape
    positions = ints(range(tokens))
    if is_paged:
        pages = distinct(tokens // 2, tokens // 2)[None]
        state_slots, state = slots_of(pages, 2)[0], randn(tokens // 2, 2, 2 * columns).float()
        options["state_table"] = BlockTable(pages)
    else:
        state_slots = positions % (2 * ratio) + 2 * ratio
        state = randn(2, 2 * ratio, 2 * columns).float()
    value_states, gate_states = (half.clone() for half in state.chunk(2, -1))
    for chunk in (slice(0, ratio + 1), slice(ratio + 1, tokens)):
        call(
            hipkv.compress,
            values[chunk],
            positions[chunk],
            ratio,
            gates=gates[chunk],
            overlap=ratio == 4,
            value_states=value_states,
            gate_states=gate_states,
            state_slots=state_slots[chunk],
            requests=torch.zeros_like(positions[chunk]) if is_paged else None,
            rotation=Rotation("adjacent", positions[chunk], cos_sin, turns_last=True),
            slots=positions[chunk] // ratio,
            out=None if out is None else out[chunk],
            **options,
        )


def check_bytes(call, width, ratio, is_paged):
    tokens, columns = 3 * ratio, 2 * width if ratio == 4 else width
    values, gates = whole(tokens, columns), paired_gates(tokens, width).repeat(1, columns // width)
    weight, cos_sin = randn(width), angles(tokens)
    normed = rms(pool(values, gates, ratio, ratio == 4), weight)
    expected = (v4_page if width == 512 else indexer_page)(rotate(normed, cos_sin[::ratio]))
    data, out = torch.zeros_like(expected), full((tokens, width), 7, torch.bfloat16)
    compress_in_chunks(
        call,
        values,
        gates,
        ratio,
        is_paged,
        cos_sin,
        out,
        norm=Norm("rms", weight, EPSILON),
        round_rotated=True,
        cache=Cache(data, "deepseek_v4" if width == 512 else "indexer", "fp8_e4m3"),
        scaling=Scaling(is_power_of_two=True),
    )
    assert_same_bits(data, expected)
    assert_same_bits(out[ratio - 1 :: ratio], normed.bfloat16())
    assert (out[::ratio] == 7).all()


def test_compress(call):
    check_bytes(call, 512, 4, True)


@pytest.mark.parametrize("is_paged", [True, False])
@pytest.mark.parametrize("ratio", [2, 4, 128])
@pytest.mark.parametrize("width", [512, 128])
def test_bytes_are_those_of_plain_pytorch(width, ratio, is_paged):
    check_bytes(eagerly, width, ratio, is_paged)


@pytest.mark.parametrize("ratio", [4, 128])
def test_rows_are_those_of_transformers(ratio):
    from transformers.models.deepseek_v4 import DeepseekV4Config, modeling_deepseek_v4

    config = DeepseekV4Config(hidden_size=32, q_lora_rank=32, index_n_heads=1)
    kind = "CSA" if ratio == 4 else "HCA"
    layer = getattr(modeling_deepseek_v4, f"DeepseekV4{kind}Compressor")(config).to(DEVICE)
    layer.requires_grad_(False)
    for parameter in layer.parameters():
        parameter.normal_(std=0.5)
    hidden = randn(1, 3 * ratio, 32).float()
    positions = ints([range(3 * ratio)], torch.int64)
    expected = layer(hidden, hidden, positions, None, 0)[0][0]
    rows = torch.zeros_like(expected)
    compress_in_chunks(
        eagerly,
        layer.kv_proj(hidden[0]),
        layer.gate_proj(hidden[0]),
        ratio,
        False,
        torch.cat(layer.rotary_emb(hidden, positions, "compress"), -1)[0],
        gate_bias=layer.position_bias,
        norm=Norm("rms", layer.kv_norm.weight, config.rms_norm_eps),
        cache=Cache(rows, rope_dim=64),
    )
    assert_near(rows, expected, 1e-5)


def test_a_layer_norm_without_gates_or_a_cache():
    values, weight, bias, out = randn(4, 128) + 2, randn(128), randn(128), randn(4, 128).float()
    hipkv.compress(
        values, ints([5, 0, 1, 7]), 1, norm=Norm("layer", weight, EPSILON, bias), out=out
    )
    assert_near(
        out, torch.layer_norm(values.float(), [128], weight.float(), bias.float(), EPSILON), 1e-5
    )


def test_kpool_normalises_and_rotates():
    values, gates, weight, cos_sin = whole(8, 128), paired_gates(8, 128), randn(128), angles(8)
    values, gates, positions = values.bfloat16(), gates.bfloat16(), ints(range(8))
    data = zero_bytes(1, 2, 132)
    hipkv.kpool_set(
        Cache(data, "indexer", "fp8_e4m3"),
        BlockTable(ints([[0]])),
        values,
        gates,
        torch.zeros_like(gates[:4]),
        positions,
        randn(1, 4, 128),
        randn(1, 4, 128),
        requests=torch.zeros_like(positions),
        norm=Norm("rms", weight, EPSILON),
        rotation=Rotation("adjacent", positions, cos_sin, turns_last=True),
    )
    codes, scales = hipkv.indexer_get(Cache(data, "indexer", "fp8_e4m3"), ints([0, 1]))
    expected = hadamard(rotate(rms(pool(values, gates, 4), weight), cos_sin[::4]))
    assert_near(codes.float() * scales[:, None], expected, 0.04)


def test_the_query_is_normalised_and_rotated_in_place():
    query, key, cos_sin = whole(3, 5, 512, dtype=torch.bfloat16), randn(3, 512), angles(3)
    expected = rotate(rms(query), cos_sin)
    hipkv.mla_set(
        Cache(randn(1, 3, 512), rope_dim=64),
        ints([0, -1, 2]),
        key[:, :448],
        key[:, 448:],
        rotation=Rotation("adjacent", ints([0, 1, 2]), cos_sin),
        query_nope=query[..., :448],
        query=query[..., 448:],
        query_out=query,
        query_norm=Norm("rms", None, EPSILON),
    )
    assert_same_bits(query, expected)
