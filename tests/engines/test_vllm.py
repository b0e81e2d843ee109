"""Unedited vLLM on hipkv. Run `scripts/engine vllm -m pytest tests/engines/test_vllm.py`."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from functools import partial
from importlib import metadata

import checks
import pytest
import torch
from checks import SHORT, TAKES_OVER, figure, run_python

import hipkv

sys.path.append(str(checks.EXAMPLES))
import small_model

generate = partial(checks.generate, "vllm")
FP8 = "--kv-cache-dtype", "fp8"
DRAFTS = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
ABSORBED = {"attention_config": {"mla_prefill_backend": "CUSTOM"}}
MXFP4 = {"indexer_kv_dtype": "mxfp4"}
FP4 = "--kv-cache-dtype", "nvfp4_ds_mla"
NGRAMS = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1}
UNABSORBED = "Long prompts keep vLLM's unabsorbed prefill"


@pytest.mark.parametrize("model", ["deepseek_v32", "glm_moe_dsa", "glm5_next"])
def test_bf16_with_chunked_prefill_and_prefix_caching(model):
    output = generate(model)
    assert output.count(TAKES_OVER) == 1
    assert figure(output, "prefix_cache_hits") > 0


@pytest.mark.parametrize("model", ["glm_moe_dsa", "glm5_next"])
def test_656_bytes(model):
    generate(model, "--kv-cache-dtype", "fp8_ds_mla")


def test_plain_fp8_without_rope():
    generate("glm5_next", *FP8)


def test_plain_fp8_with_preemption():
    # The first two prompts fit together, but not once they have grown.
    options = {"block_size": 16, "num_gpu_blocks_override": 18}
    output = generate("deepseek_v32", *FP8, "--new-tokens", "20", options=options)
    assert figure(output, "num_preemptions") > 0


@pytest.mark.parametrize("model", ["deepseek_v32", "glm5_next"])
def test_speculative_drafts_that_share_a_selection(model):
    output = generate(model, options=DRAFTS)
    assert figure(output, "spec_decode_num_accepted_tokens") > 0
    assert figure(output, "draft rows with keys past their position") == 0


@pytest.mark.parametrize("context_ranks", [1, 2])
def test_tensor_and_context_parallelism(context_ranks):
    options = {"tensor_parallel_size": 2, "decode_context_parallel_size": context_ranks}
    generate("glm_moe_dsa", options=options)


@pytest.mark.parametrize("fault", ["indexer-layout", "slot"])
def test_the_check_notices(fault):
    checks.assert_faults_are_noticed(generate("deepseek_v32", status=1, PLANTED_FAULT=fault), fault)


def test_deepseek_v4_with_chunked_prefill_and_prefix_caching():
    output = generate("deepseek_v4")
    assert output.count(TAKES_OVER) == 1
    assert figure(output, "prefix_cache_hits") == 256


def test_deepseek_v4_with_drafts_and_tensor_parallelism():
    output = generate("deepseek_v4", "--k", "64", options=DRAFTS | {"tensor_parallel_size": 2})
    assert figure(output, "spec_decode_num_accepted_tokens") > 0


def test_the_check_notices_one_misplaced_row_of_128_tokens():
    flags = "--k", "64", "--new-tokens", "4"
    output = generate("deepseek_v4", *flags, status=1, PLANTED_FAULT="compressed-slot")
    checks.assert_faults_are_noticed(output, "compressed-slot")


def test_deepseek_v41_with_chunked_prefill_and_prefix_caching():
    output = generate("deepseek_v41", "--k", "64", options={"block_size": 64})
    assert output.count(TAKES_OVER) == 1
    assert figure(output, "prefix_cache_hits") == 128


def test_deepseek_v41_in_fp4_with_drafts_and_tensor_parallelism():
    options = {"attention_config": MXFP4, "speculative_config": NGRAMS, "tensor_parallel_size": 2}
    output = generate("deepseek_v41", *FP4, "--k", "32", options=options)
    assert figure(output, "spec_decode_num_draft_tokens") > 0


@pytest.mark.parametrize("fault", ["candidates", "rings"])
def test_the_check_of_deepseek_v41_notices(fault):
    output = generate("deepseek_v41", "--k", "16", status=1, PLANTED_FAULT=fault)
    checks.assert_faults_are_noticed(output, fault)


def test_dense_compiled_with_long_chunks_and_prefix_caching():
    k, chunk = 176, 184  # the first prompt starts with two chunks that are too long to absorb
    options = {"max_num_batched_tokens": chunk, "enforce_eager": False}
    flags = "--k", str(k), "--new-tokens", "4"
    output = generate(
        "deepseek_v3", *flags, options=options, fresh=True, VLLM_DISABLE_COMPILE_CACHE="1"
    )
    assert output.count(TAKES_OVER) == 1 and UNABSORBED in output
    assert "Compiling a graph" in output
    assert figure(output, "prefix_cache_hits") > 0
    assert figure(output, "rows through hipkv") < small_model.LAYERS * (5 * k - 2 * chunk)


def test_dense_fp8_with_drafts_and_absorbed_prefill():
    output = generate("glm4_moe_lite", *FP8, options=DRAFTS | ABSORBED)
    assert UNABSORBED not in output
    assert figure(output, "spec_decode_num_accepted_tokens") > 0


def test_dense_tensor_and_context_parallelism():
    sizes = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    generate("deepseek_v3", *SHORT, options=sizes | {"dcp_q_replicate": True})


def test_the_dense_check_notices():
    output = generate("deepseek_v3", *SHORT, status=1, PLANTED_FAULT="slot")
    checks.assert_faults_are_noticed(output, "slot")
    assert figure(output, "rows whose last key is not their own") > 0


def saved_model(folder, model_type="deepseek_v32"):
    folder.mkdir(exist_ok=True)
    model = small_model.build_model(model_type, k=64)
    small_model.save_model(model, folder)
    return model


@pytest.mark.parametrize("architecture", ["gfx90a", "gfx1201"])
def test_models_build_on_rocm_without_aiter(tmp_path, architecture):
    folders = [tmp_path / model_type for model_type in small_model.OWN_OPTIONS]
    for folder in folders:
        saved_model(folder, folder.name)
    script = "-m", "hipkv_engine_host.vllm_rocm", architecture, *folders
    output = run_python(*script, HIPKV_ENABLE="1")
    assert output.count("has hipkv's layers") == len(folders)


def test_an_idle_plug_in_imports_nothing():
    checks.assert_idle_plug_in_imports_nothing("vllm.general_plugins")


def test_another_release_is_refused(monkeypatch):
    from hipkv.engines.vllm import activate

    monkeypatch.setattr(metadata, "version", lambda package: "0.36.0")
    with pytest.raises(hipkv.UnsupportedError, match=r"vllm 0\.36\.0, only 0\.35\.0"):
        activate()


def test_what_cannot_be_served_stops_at_start_up(tmp_path, monkeypatch):
    monkeypatch.setenv("HIPKV_ENABLE", "1")
    from transformers import LlamaConfig
    from vllm import EngineArgs

    saved_model(tmp_path / "v32")
    saved_model(tmp_path / "v3", "deepseek_v3")
    saved_model(tmp_path / "v4", "deepseek_v4")
    saved_model(tmp_path / "v41", "deepseek_v41")
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path / "llama")
    for folder, options, cause in [
        ("llama", {}, "the model LlamaForCausalLM"),
        ("v32", {"dtype": "float32"}, "a model in torch.float32"),
        ("v32", {"attention_backend": "TRITON_MLA"}, "--attention-backend TRITON_MLA"),
        ("v32", {"kv_cache_dtype": "nvfp4"}, "--kv-cache-dtype nvfp4"),
        ("v32", {"enable_lora": True}, "LoRA"),
        ("v3", {"kv_cache_dtype": "fp8_ds_mla"}, "--kv-cache-dtype fp8_ds_mla"),
        ("v3", {"hf_overrides": {"index_topk": 64}}, "DeepseekV3ForCausalLM with an indexer"),
        ("v4", {"kv_cache_dtype": "bfloat16"}, "DeepSeek-V4 with --kv-cache-dtype bfloat16"),
        ("v4", {"block_size": 64}, "DeepSeek-V4 with --block-size 64"),
        ("v4", {"dtype": "float16"}, "DeepSeek-V4 with fp16"),
        ("v4", {"attention_config": MXFP4}, "DeepSeek-V4 with an indexer in mxfp4"),
        ("v4", {"kv_cache_dtype": FP4[1]}, "DeepSeek-V4 with --kv-cache-dtype nvfp4_ds_mla"),
        ("v41", {"kv_cache_dtype": "fp8_e4m3"}, "DeepSeek-V4.1 with --kv-cache-dtype fp8_e4m3"),
        ("v41", {"block_size": 16}, "DeepSeek-V4.1 with --block-size 16"),
        ("v41", {"hf_overrides": {"index_source_layer_ids": [1]}}, "DeepSeek-V4.1 with a comp"),
    ]:
        arguments = EngineArgs(str(tmp_path / folder), skip_tokenizer_init=True, **options)
        with pytest.raises(ValueError, match=f"hipkv cannot serve {cause}"):
            arguments.create_engine_config()


def test_vllm_serve_answers_a_request(tmp_path):
    torch.manual_seed(0)
    model, log = saved_model(tmp_path), tmp_path / "log"
    # With no more tokens than k, every key is chosen, so transformers needs no help.
    prompt = torch.randint(small_model.VOCABULARY, (1, 40))
    expected = model.float()(prompt, use_cache=False).logits[0, -1].log_softmax(0)
    flags = "--host 127.0.0.1 --port 8731 --served-model-name small --skip-tokenizer-init"
    flags += " --enforce-eager --max-model-len 128 --kv-cache-memory-bytes 100000000"
    server = subprocess.Popen(
        ["vllm", "serve", tmp_path, *flags.split()],
        env=os.environ | {"HIPKV_ENABLE": "1"},
        stdout=log.open("w"),
        stderr=subprocess.STDOUT,
    )
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        body = {"model": "small", "prompt": prompt[0].tolist(), "max_tokens": 1, "temperature": 0}
        body |= {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
        request = urllib.request.Request(
            "http://127.0.0.1:8731/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        choice = json.load(urllib.request.urlopen(request))["choices"][0]
    finally:
        server.terminate()
        server.wait()
    assert TAKES_OVER in log.read_text()
    assert choice["token_ids"] == [expected.argmax()]
    assert choice["logprobs"]["token_logprobs"] == [pytest.approx(expected.max().item(), abs=0.05)]
