"""Generates in vLLM, and notes the keys that hipkv's layers choose. vLLM's workers import this."""

import re
from pathlib import Path
from typing import Any

import recorder
from small_model import IS_GPU, TOP_LOGPROBS, Answer
from vllm import LLM, SamplingParams


def layer_of(name: str) -> int:
    return int(re.findall(r"layers\.(\d+)", name)[0])


def note(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], result: Any) -> None:
    if not type(module).__module__.startswith("hipkv.engines"):
        return
    positions, inputs = (*arguments, *keywords.values())[:2]
    if hasattr(module, "sparse"):
        layer = layer_of(module.sparse.attention.layer_name)
        if module.skip_topk and module.indexer is not None:
            layer = recorder.LATER_DRAFTS
        recorder.note(layer, positions, inputs, module.sparse.chosen)
    elif hasattr(module, "compressor") and module.indexer is not None:
        options = {"input_width": inputs.shape[1]} if module.indexer.use_fp4_kv else {}
        chosen = module.topk_indices_buffer
        recorder.note(layer_of(module.prefix), positions, inputs, chosen, **options)
        if hasattr(module, "chooser") and module.chooser.is_source:
            recorder.note(recorder.CANDIDATES, positions, inputs, module.candidate_block_buffer)


recorder.watch(note)


class WorkerExtension:
    def clear_choices(self) -> None:
        recorder.clear()

    def save_choices(self, folder: str) -> None:
        recorder.save(folder)


def has_fp4_rows(kv_cache_dtype: str) -> bool:
    return kv_cache_dtype == "nvfp4_ds_mla"


def has_fp4_keys(options: dict[str, Any]) -> bool:
    return bool(options.get("attention_config", {}).get("indexer_kv_dtype") == "mxfp4")


def generate(
    folder: Path, batches: list[list[list[int]]], new_tokens: int, options: dict[str, Any]
) -> list[Answer]:
    defaults = {
        "max_model_len": max(map(len, batches[0])) + new_tokens + 8,
        "max_num_batched_tokens": 1024 if IS_GPU else 96,  # so that prompts come in chunks
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 1 << 28,
        "gpu_memory_utilization": 0.05,
        "enforce_eager": not IS_GPU,
        "disable_log_stats": False,
    }
    graphs = {"prefill_cudagraph_capture_token_sizes": [4, 64, 1024]} if IS_GPU else {}
    graphs |= options.get("compilation_config", {})
    llm = LLM(
        str(folder),
        skip_tokenizer_init=True,
        language_model_only=True,
        worker_extension_cls="in_vllm.WorkerExtension",
        **defaults | options | {"compilation_config": graphs},
    )
    sampling = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=TOP_LOGPROBS
    )
    llm.collective_rpc("clear_choices")
    answers = []
    for batch in batches:
        prompts = [{"prompt_token_ids": prompt} for prompt in batch]
        for request in llm.generate(prompts, sampling, use_tqdm=False):
            output = request.outputs[0]
            steps = [{token: each.logprob for token, each in s.items()} for s in output.logprobs]
            answers.append(Answer(list(output.token_ids), steps))
    llm.collective_rpc("save_choices", args=(str(folder),))
    counters: tuple[str, ...] = ("prefix_cache_hits", "num_preemptions")
    counters += ("spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")
    for metric in llm.get_metrics():
        if (name := metric.name.removeprefix("vllm:")) in counters:
            print(f"{name}: {metric.value}")
    return answers
