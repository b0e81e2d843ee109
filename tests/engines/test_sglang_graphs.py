"""What needs a GPU. Run `pytest` on this file where SGLang and hipkv's wheel are installed."""

import pytest
from checks import PREFILL_ROWS, figure
from test_sglang import DRAFTS, FP8, generate


def in_graphs(model, *flags, **keywords):
    output = generate(model, *flags, **keywords)
    assert figure(output, "rows through graphs") > PREFILL_ROWS
    return output


@pytest.mark.parametrize("model", ["deepseek_v32", "glm_moe_dsa", "glm5_next"])
def test_graphs(model):
    assert figure(in_graphs(model), "cached_tokens") > 0


def test_fp8_with_preemption():
    assert figure(in_graphs("glm_moe_dsa", *FP8, SGLANG_TEST_RETRACT="1"), "num_retractions") > 0


def test_speculative_drafts():
    assert figure(in_graphs("deepseek_v32", options=DRAFTS), "spec_num_correct_drafts") > 0
