"""Times an engine's attention layer, on hipkv and on the engine's own backends. It needs a GPU.

    python docs/examples/engines/time_layer.py --engine vllm --model deepseek_v32 --heads 16 128

The layer has DeepSeek-V3.2's widths and random weights, and includes its projections. Each path has
an engine and a process of its own. They start together, and then take turns on the GPU.
"""

import argparse
import importlib
import itertools
import multiprocessing
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from layer_timer import COLUMNS, Case, Timer
from small_model import SPARSE_OPTIONS, build_model, save_model

# For each engine and type of cache. SGLang has one backend for prefill and one for decode.
BACKENDS = {
    "vllm": {
        "auto": ["FLASH_ATTN_MLA_SPARSE", "FLASHMLA_SPARSE"],
        "fp8_ds_mla": ["FLASHMLA_SPARSE"],
    },
    "sglang": {
        "auto": ["flashmla_sparse/fa3", "fa3/flashmla_sparse"],
        "fp8_e4m3": ["flashmla_kv/flashmla_kv", "flashmla_sparse/flashmla_kv"],
    },
}
WIDTHS = {"hidden_size": 7168, "q_lora_rank": 1536, "index_n_heads": 64}
# No more layers than are timed, where the model allows that.
LAYERS: dict[str, dict[str, Any]] = {
    "deepseek_v32": {"num_hidden_layers": 1},
    "glm_moe_dsa": {"num_hidden_layers": 2, "index_topk_pattern": "FS"},
}
K = 2048


def run(engine: str, folder: str, timer: Timer) -> None:
    os.environ["HIPKV_ENABLE"] = str(int(timer.case.backend == "hipkv"))
    importlib.import_module(f"timed_{engine}").run(folder, timer)
    os._exit(0)  # the compiler's workers would keep this process alive


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", choices=BACKENDS, default="vllm")
    # The layers of V4 and V4.1 differ in kind.
    models = sorted(SPARSE_OPTIONS.keys() - {"deepseek_v4", "deepseek_v41"})
    parser.add_argument("--model", choices=models, required=True, help="transformers' type")
    parser.add_argument("--heads", type=int, nargs="+", default=[16])
    parser.add_argument("--kv-cache-dtype", nargs="+", default=["auto"], help="the engine's names")
    parser.add_argument("--launches", action="store_true", help="list the kernels of each step")
    arguments = parser.parse_args()
    backends = BACKENDS[arguments.engine]
    if not backends.keys() >= set(arguments.kv_cache_dtype):
        parser.error(f"in {arguments.engine}, --kv-cache-dtype takes {' and '.join(backends)}")

    cases = [
        Case(heads, cache, backend)
        for heads, cache in itertools.product(arguments.heads, arguments.kv_cache_dtype)
        for backend in ("hipkv", *backends[cache])
    ]
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        for heads in arguments.heads:
            sizes = WIDTHS | LAYERS.get(arguments.model, {})
            sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads}
            with torch.device("cuda"):
                save_model(build_model(arguments.model, K, **sizes), Path(folder, str(heads)))
        torch.cuda.empty_cache()
        print(*Case._fields, *COLUMNS, sep="\t", flush=True)
        timers = [Timer(case, f"{folder}/gpu.lock", arguments.launches) for case in cases]
        workers = [
            context.Process(target=run, args=(arguments.engine, f"{folder}/{t.case.heads}", t))
            for t in timers
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    if failed := [case for case, worker in zip(cases, workers, strict=True) if worker.exitcode]:
        raise SystemExit(f"these cases failed: {failed}")


if __name__ == "__main__":
    main()
