"""What needs a GPU. Run `pytest` on this file where vLLM and hipkv's wheel are installed."""

import pytest
from checks import PREFILL_ROWS, figure
from test_vllm import ABSORBED, DRAFTS, FP4, FP8, MXFP4, NGRAMS, generate

MODELS = ["deepseek_v32", "glm_moe_dsa", "glm5_next"]
DENSE_MODELS = ["deepseek_v3", "glm4_moe_lite"]


def in_graphs(model, *flags, mode="FULL_AND_PIECEWISE", **options):
    """vLLM's own check makes any synchronisation in a step an error."""
    options["compilation_config"] = {"cudagraph_mode": mode}
    output = generate(model, *flags, options=options, VLLM_GPU_SYNC_CHECK="error")
    assert figure(output, "rows through graphs") > 0
    return output


@pytest.mark.parametrize("mode", ["FULL_AND_PIECEWISE", "PIECEWISE", "FULL"])
@pytest.mark.parametrize("model", MODELS)
def test_graphs(model, mode):
    output = in_graphs(model, mode=mode)
    assert figure(output, "prefix_cache_hits") > 0
    if (model, mode) != ("glm5_next", "FULL"):  # its linear attention cannot prefill in one
        assert figure(output, "rows through graphs") > PREFILL_ROWS


# Their full graphs are for decode alone, as vLLM's own are.
@pytest.mark.parametrize("mode", ["FULL_AND_PIECEWISE", "PIECEWISE"])
@pytest.mark.parametrize("model", ["deepseek_v4", "deepseek_v41"])
def test_deepseek_v4(model, mode):
    output = in_graphs(model, mode=mode)
    assert figure(output, "prefix_cache_hits") > 0
    assert figure(output, "rows through graphs") > PREFILL_ROWS


def test_deepseek_v41_in_fp4_with_drafts():
    output = in_graphs("deepseek_v41", *FP4, attention_config=MXFP4, speculative_config=NGRAMS)
    assert figure(output, "spec_decode_num_draft_tokens") > 0


# Their attention is in the full graphs of decode, and between the pieces of the others.
@pytest.mark.parametrize("prefill", [{}, ABSORBED], ids=["unabsorbed", "absorbed"])
@pytest.mark.parametrize("model", DENSE_MODELS)
def test_dense_graphs(model, prefill):
    assert figure(in_graphs(model, **prefill), "prefix_cache_hits") > 0


@pytest.mark.parametrize(
    "model, cache",
    [
        ("deepseek_v32", "fp8"),
        ("glm5_next", "fp8"),
        ("glm_moe_dsa", "fp8_ds_mla"),
        ("glm5_next", "fp8_ds_mla"),
        ("deepseek_v3", "fp8"),
    ],
)
def test_fp8(model, cache):
    in_graphs(model, "--kv-cache-dtype", cache)


def test_fp16():
    in_graphs("deepseek_v32", dtype="float16")


def test_preemption():
    sizes = {"block_size": 16, "num_gpu_blocks_override": 18}
    assert figure(in_graphs("deepseek_v32", *FP8, "--k", "64", **sizes), "num_preemptions") > 0


@pytest.mark.parametrize("model", [*MODELS, "deepseek_v4", *DENSE_MODELS])
def test_speculative_drafts(model):
    assert figure(in_graphs(model, **DRAFTS), "spec_decode_num_accepted_tokens") > 0


@pytest.mark.parametrize("model", ["deepseek_v32", "deepseek_v3"])
def test_an_engine_that_measures_its_memory(model):
    in_graphs(model, kv_cache_memory_bytes=None)
