"""Unedited SGLang on hipkv. Run `scripts/engine sglang -m pytest tests/engines/test_sglang.py`."""

import re

import checks
import pytest
from checks import SHORT, TAKES_OVER, figure, run_python

FP8 = "--kv-cache-dtype", "fp8_e4m3"
DRAFTS = {
    "speculative_algorithm": "EAGLE",
    "speculative_num_steps": 2,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 3,
}


def generate(model, *flags, **keywords):
    """In no run may SGLang's RoPE or its norm of the latent take a launch beside hipkv's writer."""
    output = checks.generate("sglang", model, *flags, **keywords)
    assert "unfused:" not in output
    return output


def formats(output):
    return set(re.findall(r"attention reads the format (\w+)", output))


# A page of GLM-5.3-Flash has 256 tokens, so its prompts must be longer.
@pytest.mark.parametrize(
    "model, k", [("deepseek_v32", 64), ("glm_moe_dsa", 64), ("glm5_next", 128)]
)
def test_bf16_with_chunked_prefill_and_prefix_caching(model, k):
    output = generate(model, "--k", str(k))
    assert "watching for unfused launches" in output
    assert output.count(TAKES_OVER) == 1
    assert figure(output, "cached_tokens") > 0


def test_656_bytes():
    assert formats(generate("glm_moe_dsa", *FP8, FP8_SCALES="1")) == {"deepseek_v32"}


def test_528_bytes_without_rope():
    output = generate("glm5_next", *FP8, "--new-tokens", "4", FP8_SCALES="1")
    assert formats(output) == {"deepseek_v32_no_rope"}


def test_plain_fp8_with_preemption_and_the_fused_projections_of_gfx950():
    output = generate("deepseek_v32", *FP8, fresh=True, SGLANG_TEST_RETRACT="1", AS_GFX950="1")
    assert figure(output, "num_retractions") > 0
    assert "in decode, it writes the MLA cache" in output
    assert "stand-in: absorb and write" in output and "stand-in: project twice" in output


def test_speculative_drafts():
    assert figure(generate("deepseek_v32", options=DRAFTS), "spec_num_correct_drafts") > 0


def test_kpool_in_fp8_with_drafts():
    options = DRAFTS | {"mamba_radix_cache_strategy": "extra_buffer"}
    assert figure(generate("glm5_next", *FP8, options=options), "spec_num_correct_drafts") > 0


@pytest.mark.parametrize("sizes", [{}, {"dcp_size": 2}, {"attn_dp_size": 2}], ids=str)
def test_tensor_context_and_data_parallelism(sizes):
    """The second rank is slow to save its notes, and the check must wait for them."""
    options = {"tp_size": 2, **sizes}
    generate("glm_moe_dsa", options=options, SGLANG_CPU_OMP_THREADS_BIND="0|0", SLOW_RANKS="1")


@pytest.mark.parametrize("fault", ["indexer-layout", "slot"])
def test_the_check_notices(fault):
    checks.assert_faults_are_noticed(generate("deepseek_v32", status=1, PLANTED_FAULT=fault), fault)


def test_deepseek_v4_with_chunked_prefill_and_prefix_caching():
    output = generate("deepseek_v4")
    assert output.count(TAKES_OVER) == 1
    assert figure(output, "cached_tokens") == 256


def test_deepseek_v4_with_drafts_and_tensor_parallelism():
    """The longest prompt has 251 tokens, so that drafts end a group of 128 and begin a page."""
    options = DRAFTS | {"tp_size": 2}
    flags = "--k", "114", "--new-tokens", "24"
    output = generate("deepseek_v4", *flags, options=options, SGLANG_CPU_OMP_THREADS_BIND="0|0")
    assert figure(output, "spec_num_correct_drafts") > 0


def test_deepseek_v4_with_data_parallelism_and_preemption():
    options = {"tp_size": 2, "attn_dp_size": 2, "chunked_prefill_size": 512}
    variables = {"SGLANG_CPU_OMP_THREADS_BIND": "0|0", "SGLANG_TEST_RETRACT": "1"}
    output = generate("deepseek_v4", "--k", "64", options=options, fresh=True, **variables)
    assert figure(output, "num_retractions") > 0


def test_the_check_notices_one_misplaced_row_of_128_tokens():
    flags = "--k", "64", "--new-tokens", "4"
    output = generate("deepseek_v4", *flags, status=1, PLANTED_FAULT="compressed-slot")
    checks.assert_faults_are_noticed(output, "compressed-slot")


def test_deepseek_v4_in_another_form_stops_at_start_up():
    options = {"dtype": "float16", "enable_deepseek_v4_fp4_indexer": True}
    options |= DRAFTS | {"speculative_num_steps": 8, "speculative_num_draft_tokens": 9}
    output = generate("deepseek_v4", options=options, status=1, SGLANG_DSV4_KV_LAYOUT="v41")
    assert "serve --enable-deepseek-v4-fp4-indexer True, or --speculative-num-steps 8" in output
    assert "or DeepSeek-V4 with fp16" in output
    assert "or DeepSeek-V4 with SGLANG_DSV4_KV_LAYOUT=v41" in output


def test_deepseek_v41_with_chunked_prefill_and_prefix_caching():
    output = generate("deepseek_v41")
    assert output.count(TAKES_OVER) == 1
    assert figure(output, "cached_tokens") == 256


def test_deepseek_v41_with_the_keys_of_nvidia_and_preemption():
    variables = {"ONE_KEY_BUFFER": "1", "SGLANG_TEST_RETRACT": "1"}
    output = generate("deepseek_v41", "--k", "16", fresh=True, **variables)
    assert figure(output, "num_retractions") > 0


@pytest.mark.parametrize("layout, suffix", [("v41", "_split"), ("v41_new", "")])
def test_deepseek_v41_in_528_and_288_bytes(layout, suffix):
    output = generate("deepseek_v41", *SHORT, SGLANG_DSV4_KV_LAYOUT=layout)
    assert formats(output) == {f"deepseek_v41{suffix}", f"deepseek_v41_fp4{suffix}"}


def test_deepseek_v41_in_another_form_stops_at_start_up():
    options = {"enable_decoder_swa_bounded_replay": True}
    output = generate(
        "deepseek_v41", options=options, status=1, SGLANG_DSV4_COMPRESSED_KV_LAYOUT="fp4"
    )
    assert "cannot serve --enable-decoder-swa-bounded-replay True" in output
    assert "or SGLANG_DSV4_COMPRESSED_KV_LAYOUT=fp4 beside a window of 584 bytes" in output


def test_dense_bf16_with_chunked_prefill_and_prefix_caching():
    output = generate("glm4_moe_lite")
    assert output.count(TAKES_OVER) == 1
    assert figure(output, "cached_tokens") > 0


def test_dense_fp8_with_drafts():
    options = DRAFTS | {"speculative_num_steps": 3, "speculative_num_draft_tokens": 4}
    output = generate("deepseek_v3", *FP8, "--k", "32", options=options)
    assert figure(output, "spec_num_correct_drafts") > 0


def test_dense_data_parallelism_with_pages_of_one_token():
    options = {"tp_size": 2, "attn_dp_size": 2, "page_size": 1}
    generate("deepseek_v3", *SHORT, options=options, SGLANG_CPU_OMP_THREADS_BIND="0|0")


def test_dense_context_parallelism_stops_at_start_up():
    output = generate("deepseek_v3", options={"tp_size": 2, "dcp_size": 2}, status=1)
    assert "cannot serve --dcp-size 2" in output


def test_an_idle_plug_in_imports_nothing():
    checks.assert_idle_plug_in_imports_nothing("sglang.srt.plugins")


def test_another_release_stops_the_engine():
    program = """
from importlib import metadata
from sglang.srt.plugins import load_plugins
real = metadata.version
metadata.version = lambda package: "1.1" if package == "sglang" else real(package)
load_plugins()
"""
    assert "cannot serve sglang 1.1, only 1.0.1" in run_python(
        "-c", program, status=1, HIPKV_ENABLE="1"
    )


def test_what_cannot_be_served_stops_at_start_up():
    options = {"enable_two_batch_overlap": True, "dsa_decode_backend": "tilelang"}
    options["speculative_algorithm"] = "DFLASH"
    output = generate("deepseek_v32", options=options, status=1)
    assert "cannot serve --enable-two-batch-overlap, or --speculative-algorithm DFLASH" in output
    assert "DFLASH, or --dsa-decode-backend tilelang" in output
