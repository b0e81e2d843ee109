"""What needs a GPU. Run `pytest` on this file where SGLang and hipkv's wheel are installed."""

import pytest
from checks import PREFILL_ROWS, figure
from test_sglang import DRAFTS, FP8, generate

SPARSE_MODELS = ["deepseek_v32", "glm_moe_dsa", "glm5_next", "deepseek_v4", "deepseek_v41"]
DENSE_MODELS = ["deepseek_v3", "glm4_moe_lite"]


def in_graphs(model, *flags, **keywords):
    """A dense model's attention is in decode's graphs, and between the pieces of the others."""
    output = generate(model, *flags, **keywords)
    assert figure(output, "rows through graphs") > (0 if model in DENSE_MODELS else PREFILL_ROWS)
    return output


@pytest.mark.parametrize("model", [*SPARSE_MODELS, *DENSE_MODELS])
def test_graphs(model):
    assert figure(in_graphs(model), "cached_tokens") > 0


@pytest.mark.parametrize("model", ["deepseek_v4", "deepseek_v41"])
def test_deepseek_v4_with_graphs_for_decode_alone(model):
    """That is SGLang's default for these models."""
    output = generate(model, options={"cuda_graph_backend_prefill": "disabled"})
    assert 0 < figure(output, "rows through graphs") < PREFILL_ROWS


@pytest.mark.parametrize("layout", ["v41", "v41_new"])
def test_deepseek_v41_in_528_and_288_bytes(layout):
    assert figure(in_graphs("deepseek_v41", SGLANG_DSV4_KV_LAYOUT=layout), "cached_tokens") > 0


@pytest.mark.parametrize("model", ["glm_moe_dsa", "glm5_next", "deepseek_v4", "deepseek_v3"])
def test_fp8_with_preemption(model):
    """A preempted request of GLM-5.3-Flash starts over, and the check has room for only a few."""
    interval = "25" if model == "glm5_next" else "3"
    output = in_graphs(model, *FP8, SGLANG_TEST_RETRACT="1", SGLANG_TEST_RETRACT_INTERVAL=interval)
    assert figure(output, "num_retractions") > 0


@pytest.mark.parametrize("model", ["deepseek_v32", "deepseek_v4", "glm4_moe_lite"])
def test_speculative_drafts(model):
    assert figure(in_graphs(model, options=DRAFTS), "spec_num_correct_drafts") > 0
