"""The drop-ins for V4.1's writers, against vLLM's own Triton kernels. It needs a GPU.

vLLM's fp4 kernels use an instruction of sm_100, so they are not here. `scripts/compare-peers`
checks V4's compressor.
"""

import pytest
import torch
from vllm.models.deepseek_v4.common.ops import fused_indexer_q
from vllm.models.deepseek_v41.common.ops import fused_compress_quant_cache, indexer_k_store

from hipkv.compat import vllm as drop_ins

TOKENS, PAGE_SIZE, RING_SIZE, EPSILON = 4096, 64, 8, 1e-6
# Triton fuses other products and sums in another order, so a rare value rounds the other way.
MOST_DIFFERING = 1e-4


@pytest.fixture(autouse=True)
def on_the_gpu():
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield


def normal(*shape):
    return torch.randn(shape).bfloat16()


def rope():
    angles = 7 * torch.rand(TOKENS, 32)
    return torch.arange(TOKENS), torch.cat([angles.cos(), angles.sin()], 1)


def new_cache(width, dtype=torch.uint8):
    return torch.zeros(TOKENS // PAGE_SIZE, PAGE_SIZE, width).to(dtype)


def assert_same_bytes(upstream, run):
    """`run` takes a module, and returns all that its function wrote."""
    for ours, theirs in zip(run(drop_ins), run(upstream), strict=True):
        assert ours.view(torch.uint8).any()
        share = (ours.view(torch.uint8) != theirs.view(torch.uint8)).float().mean().item()
        print(f"{share:.1e} of the bytes differ")
        assert share <= MOST_DIFFERING


@pytest.mark.parametrize("ratio", [1, 2])
def test_the_compressor(ratio):
    (positions, cos_sin), slots = rope(), torch.randperm(TOKENS)
    projected, weight = torch.randn(TOKENS, 512 * ratio), normal(512)
    chunk = torch.tensor([0, TOKENS]).int(), torch.zeros(TOKENS).int()

    def run(module):
        rings, latent = torch.zeros(2, RING_SIZE, 1024), torch.zeros(TOKENS, 512).bfloat16()
        state, cache = (rings, RING_SIZE + positions % RING_SIZE), new_cache(584)
        module.fused_save_compress_norm(
            *(projected, positions, *state, *chunk, weight, EPSILON, ratio, latent),
            kv_cache=cache,
            kv_slot_mapping=slots,
            cos_sin_cache=cos_sin,
        )
        return (cache, latent, rings)[: 1 + ratio]

    assert_same_bytes(fused_compress_quant_cache, run)


@pytest.mark.parametrize(
    ("width", "dtype"),
    [(584, torch.uint8), (528, torch.uint8), (512, torch.bfloat16), (512, torch.float8_e4m3fn)],
)
def test_compressed_rows(width, dtype):
    arguments, slots = (normal(TOKENS, 512), *rope()), torch.randperm(TOKENS)

    def run(module):
        cache = new_cache(width, dtype)
        module.rope_quant_insert(*arguments, cache, slots, 2, torch.tensor([0.3]))
        return [cache]

    assert_same_bytes(fused_compress_quant_cache, run)


def test_the_indexers_keys():
    arguments, slots = (normal(TOKENS, 128), *rope(), normal(128), EPSILON), torch.randperm(TOKENS)

    def run(module):
        cache = new_cache(132)
        module.indexer_k_norm_rope_store(*arguments, cache, slots, 1, False)
        return [cache]

    assert_same_bytes(indexer_k_store, run)


def test_the_indexers_query():
    positions, cos_sin = rope()
    arguments = positions, normal(TOKENS, 32, 128), cos_sin, normal(TOKENS, 32), 0.125, 0.25
    assert_same_bytes(fused_indexer_q, lambda module: module.fused_indexer_q_rope_quant(*arguments))
