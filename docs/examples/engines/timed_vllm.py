"""Runs vLLM through the steps that time_layer.py times."""

import os
from functools import partial
from typing import Any

from layer_timer import BATCH, CHUNK, LONGEST, Timer, reach_every_step


def run(folder: str, timer: Timer) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm import LLM, SamplingParams

    def repeat(index: int, layer: Any, arguments: Any, keywords: Any, result: Any) -> None:
        positions = next(each for each in (*arguments, *keywords.values()) if each.dim() == 1)
        timer.offer(index, layer, positions, lambda: layer.forward(*arguments, **keywords))

    def generate(prompts: list[list[int]], new_tokens: int) -> None:
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True)
        llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)

    timer.share_gpu()
    llm = LLM(
        folder,
        skip_tokenizer_init=True,
        language_model_only=True,
        enforce_eager=True,
        enable_prefix_caching=False,
        attention_backend=None if timer.case.backend == "hipkv" else timer.case.backend,
        kv_cache_dtype=timer.case.cache,
        kv_cache_memory_bytes=5 << 29,
        gpu_memory_utilization=0.05,
        max_model_len=LONGEST,
        max_num_batched_tokens=CHUNK,
        max_num_seqs=BATCH,
    )
    modules = llm.apply_model(lambda model: list(model.modules()))[0]
    for index, layer in enumerate(each for each in modules if hasattr(each, "self_attn")):
        layer.self_attn.register_forward_hook(partial(repeat, index), with_kwargs=True)
    reach_every_step(generate)
