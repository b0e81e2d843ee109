"""Times an attention layer in vLLM, on hipkv and on vLLM's own backends. It needs a GPU.

    python docs/examples/engines/time_layer.py --model deepseek_v32 --heads 16 128

The layer has DeepSeek-V3.2's widths and random weights, and includes its projections. Each path has
an engine and a process of its own. They start together, and then take turns on the GPU.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from small_model import SPARSE_OPTIONS, VOCABULARY, build_model, save_model

BACKENDS = {
    "auto": ["hipkv", "FLASH_ATTN_MLA_SPARSE", "FLASHMLA_SPARSE"],
    "fp8_ds_mla": ["hipkv", "FLASHMLA_SPARSE"],
}
WIDTHS = {"hidden_size": 7168, "q_lora_rank": 1536, "index_n_heads": 64}
K, CONTEXT, CHUNK, BATCHES = 2048, 16384, 4096, (1, 32)
CALLS, ROUNDS, HEAD_START_CYCLES = 10, 5, 100_000_000


class Case(NamedTuple):
    heads: int
    cache: str
    backend: str


def measure(call: Callable[[], Any]) -> tuple[float, float, list[tuple[str, float]]]:
    """Microseconds on the host and on the device, and those of each launch."""
    host, device = [], []
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(ROUNDS):
        torch.cuda._sleep(HEAD_START_CYCLES)  # so that the device never waits for the host
        start.record()
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        host.append((time.perf_counter() - began) * 1e6 / CALLS)
        end.record()
        end.synchronize()
        device.append(start.elapsed_time(end) * 1e3 / CALLS)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    launches = [(e.name, e.device_time) for e in profile.events() if e.device_type.name == "CUDA"]
    return statistics.median(host), statistics.median(device), launches


def step_name(positions: torch.Tensor) -> str | None:
    if len(positions) in BATCHES and positions.min() >= CONTEXT:
        return f"decode/{len(positions)}"
    if len(positions) == CHUNK and positions[-1] == CONTEXT - 1:
        return f"prefill/{len(positions)}"
    return None


def run(case: Case, folder: str, barrier: Any, turn: Any, shows_launches: bool) -> None:
    is_ours = case.backend == "hipkv"
    os.environ |= {"HIPKV_ENABLE": str(int(is_ours)), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm import LLM, SamplingParams

    def generate(batch: int) -> None:
        prompts = torch.randint(VOCABULARY, (batch, CONTEXT)).tolist()
        # The first request must still be there when the last prompt is through.
        sampling = SamplingParams(max_tokens=batch * (CONTEXT // CHUNK + 1), ignore_eos=True)
        llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)

    timed: set[tuple[str | None, int]] = set()

    def watch(index: int) -> Callable[..., None]:
        def repeat(layer: Any, arguments: Any, keywords: dict[str, Any], result: Any) -> None:
            inputs = *arguments, *keywords.values()
            step = step_name(next(each for each in inputs if each.dim() == 1))
            if step is None or (step, index) in timed:
                return
            timed.add((step, index))
            host, device, launches = measure(lambda: layer.forward(*arguments, **keywords))
            figures = f"{host:.0f}", f"{device:.1f}", len(launches)
            print(*case, index, step, *figures, sep="\t", flush=True)
            for name, duration in launches * shows_launches:
                print(f"    {duration:7.1f}  {name[:90]}", flush=True)

        return repeat

    try:
        llm = LLM(
            folder,
            skip_tokenizer_init=True,
            language_model_only=True,
            enforce_eager=True,
            enable_prefix_caching=False,
            attention_backend=None if is_ours else case.backend,
            kv_cache_dtype=case.cache,
            kv_cache_memory_bytes=5 << 29,
            gpu_memory_utilization=0.05,
            max_model_len=CONTEXT + 256,
            max_num_batched_tokens=CHUNK,
            max_num_seqs=max(BATCHES),
        )
        generate(2)  # vLLM compiles some of its kernels at their first use
    finally:
        barrier.wait()  # a path that cannot run here must not hold up the others
    modules = llm.apply_model(lambda model: list(model.modules()))[0]
    for index, layer in enumerate(each for each in modules if hasattr(each, "self_attn")):
        # Of GLM-5's layers, the second shares the selection of the first.
        if index == 0 or getattr(layer.self_attn, "indexer", True) is None:
            layer.self_attn.register_forward_hook(watch(index), with_kwargs=True)
    with turn:
        for batch in BATCHES:
            generate(batch)
    os._exit(0)  # the compiler's workers would keep this process alive


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=SPARSE_OPTIONS, required=True, help="transformers' type")
    parser.add_argument("--heads", type=int, nargs="+", default=[16])
    parser.add_argument("--kv-cache-dtype", choices=BACKENDS, nargs="+", default=["auto"])
    parser.add_argument("--launches", action="store_true", help="list the kernels of each step")
    arguments = parser.parse_args()

    cases = [
        Case(heads, cache, backend)
        for heads, cache in itertools.product(arguments.heads, arguments.kv_cache_dtype)
        for backend in BACKENDS[cache]
    ]
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(cases)), context.Lock(), arguments.launches
    with tempfile.TemporaryDirectory() as folder:
        for heads in arguments.heads:
            sizes = WIDTHS | {"num_attention_heads": heads, "num_key_value_heads": heads}
            with torch.device("cuda"):
                save_model(build_model(arguments.model, K, **sizes), Path(folder, str(heads)))
        torch.cuda.empty_cache()
        print(*Case._fields, "layer", "step", "host_us", "device_us", "launches", sep="\t")
        workers = [
            context.Process(target=run, args=(case, f"{folder}/{case.heads}", *shared))
            for case in cases
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()


if __name__ == "__main__":
    main()
