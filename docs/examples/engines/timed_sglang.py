"""Runs SGLang through the steps that time_layer.py times."""

from collections.abc import Callable
from functools import partial
from typing import Any

from layer_timer import BATCH, CHUNK, LONGEST, Timer, reach_every_step
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers import scheduler
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_forward


def run_scheduler(timer: Timer, *arguments: Any, **options: Any) -> None:
    def repeat(forward: Callable[..., Any], layer: Any, **inputs: Any) -> Any:
        def call() -> Any:
            get_forward().attn_inputs.qkv_latent_ = None  # SGLang keeps the first projection
            return forward(layer, **inputs)

        result = call()
        timer.offer(layer.layer_id, layer, inputs["positions"], call)
        return result

    timer.share_gpu()
    target = "sglang.srt.models.deepseek_v2.DeepseekV2AttentionMLA.forward"
    HookRegistry.register(target, repeat, HookType.AROUND)
    scheduler.run_scheduler_process(*arguments, **options)


def run(folder: str, timer: Timer) -> None:
    class TimedEngine(Engine):
        run_scheduler_process_func = staticmethod(partial(run_scheduler, timer))

    def generate(prompts: list[list[int]], new_tokens: int) -> None:
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        engine.generate(input_ids=prompts, sampling_params=sampling)

    backends = {}
    if timer.case.backend != "hipkv":
        prefill, decode = timer.case.backend.split("/")
        backends = {"dsa_prefill_backend": prefill, "dsa_decode_backend": decode}
    engine = TimedEngine(
        model_path=folder,
        skip_tokenizer_init=True,
        enable_multimodal=False,
        log_level="error",
        host="127.0.0.1",
        attention_backend="dsa",
        disable_cuda_graph=True,
        disable_radix_cache=True,
        disable_overlap_schedule=True,
        kv_cache_dtype=timer.case.cache,
        mem_fraction_static=0.95,
        max_total_tokens=BATCH * LONGEST,
        context_length=LONGEST,
        chunked_prefill_size=CHUNK,
        max_running_requests=BATCH,
        watchdog_timeout=3600,  # a step lasts until this engine has had its turn
        **backends,
    )
    reach_every_step(generate)
    engine.shutdown()
