"""Generates with a small random model in an unedited engine on hipkv, and checks the result.

    python docs/examples/engines/generate.py --engine vllm --model deepseek_v32

It exits with 1 unless hipkv was called, and the logprobs and a sparse model's keys agree with
transformers in fp32, or for DeepSeek-V4.1 with deepseek_v41.py. Without a GPU, write
`scripts/engine ENGINE` in place of `python`.
"""

import argparse
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import recorder
import torch
from small_model import (
    DENSE_OPTIONS,
    DEVICE,
    IS_GPU,
    OWN_OPTIONS,
    VOCABULARY,
    Answer,
    Choices,
    build_model,
    run_transformers,
    save_model,
)

LEAST_AGREEMENT, FP8_ERROR = 0.97, 0.1


def make_prompts(k: int) -> list[list[list[int]]]:
    """Two batches. The second starts as a prompt of the first, for the prefix cache to find."""
    lengths = 2 * k + 23, k + k // 2 + 1, k + 5
    first = [torch.randint(VOCABULARY, (length,)).tolist() for length in lengths]
    return [first, [first[0][: 2 * k] + torch.randint(VOCABULARY, (9,)).tolist()]]


def check(
    model: Any, prompts: list[list[int]], answers: list[Answer], choices: Any, is_fp8: bool
) -> bool:
    runs = {}
    model.to(DEVICE)
    for dtype in (torch.float32, torch.bfloat16):
        for weight in model.parameters():  # RoPE's frequencies stay in fp32
            weight.data = weight.data.to(dtype)
        runs[dtype] = [
            run_transformers(model, prompt + answer.tokens[:-1], choices)
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
    errors, bf16_errors = [], []
    for prompt, answer, exact, bf16 in zip(prompts, answers, *runs.values(), strict=True):
        for row, step in enumerate(answer.logprobs, len(prompt) - 1):
            expected = exact.logprobs[row, list(step)]
            errors.append(torch.tensor(list(step.values())) - expected)
            bf16_errors.append(bf16.logprobs[row, list(step)] - expected)
    error, bf16_error = (torch.cat(each).square().mean().sqrt() for each in (errors, bf16_errors))
    allowed = FP8_ERROR if is_fp8 else 2 * bf16_error
    print(f"logprobs: RMS error {error:.4f}; allowed {allowed:.4f}; bf16's own {bf16_error:.4f}")
    if dense := choices.get(recorder.DENSE):  # this covers the drafts, which no logprob shows
        last, written = dense.tokens.T
        astray = ((last != written) & (written > 0)).sum()  # padding writes to slot 0 or to none
        print(f"rows whose last key is not their own: {astray}")
        return bool(error <= allowed and not astray)
    agreement = torch.cat([each for run in runs[torch.float32] for each in run.agreement]).mean()
    print(f"chosen keys: {agreement:.1%} agree; {LEAST_AGREEMENT:.0%} must")
    return bool(error <= allowed and agreement >= LEAST_AGREEMENT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", choices=["vllm", "sglang"], required=True)
    parser.add_argument("--model", choices=OWN_OPTIONS, required=True, help="transformers' type")
    parser.add_argument("--kv-cache-dtype", default="auto", help="as the engine names it")
    about_k = "the tokens that a sparse model's query chooses; prompts are up to twice as long"
    parser.add_argument("--k", type=int, help=about_k)
    parser.add_argument("--new-tokens", type=int, default=32 if IS_GPU else 8)
    parser.add_argument("--options", type=json.loads, default={}, help="the engine's, as JSON")
    arguments = parser.parse_args()

    # V4's caches are always fp8, and its shortest prefix hit has 256 tokens.
    is_v4 = arguments.model.startswith("deepseek_v4")
    is_fp8 = is_v4 or arguments.kv_cache_dtype.startswith("fp8")
    k = arguments.k or (2048 if IS_GPU else 128 if is_v4 else 64)

    os.environ.setdefault("HIPKV_ENABLE", "1")
    is_dense = arguments.model in DENSE_OPTIONS
    os.environ[recorder.IS_DENSE] = "1" if is_dense else ""
    engine = importlib.import_module(f"in_{arguments.engine}")
    torch.manual_seed(0)
    model, batches = build_model(arguments.model, k), make_prompts(k)
    if arguments.model == "deepseek_v41":
        model.config.has_fp4_rows = engine.has_fp4_rows(arguments.kv_cache_dtype)
        model.config.has_fp4_keys = engine.has_fp4_keys(arguments.options)
    with tempfile.TemporaryDirectory() as name:
        save_model(model, Path(name))
        options = {"kv_cache_dtype": arguments.kv_cache_dtype, **arguments.options}
        answers = engine.generate(Path(name), batches, arguments.new_tokens, options)
        noted = recorder.load(Path(name), DEVICE)
    if not any(len(positions) for positions, *_ in noted.values()):
        sys.exit("hipkv was not called")
    prompts = [prompt for batch in batches for prompt in batch]
    choices = {layer: Choices(*parts) for layer, parts in noted.items()}
    seen = choices[recorder.DENSE if is_dense else min(layer for layer in choices if layer >= 0)]
    print(f"rows through hipkv: {len(seen.positions)}")
    print(f"rows through graphs: {seen.replayed.sum()}")
    if drafts := choices.get(recorder.LATER_DRAFTS):  # transformers has none
        is_ahead = (drafts.tokens > drafts.positions[:, None]).any(1)
        print(f"draft rows with keys past their position: {is_ahead.sum()}")
    if not check(model, prompts, answers, choices, is_fp8):
        sys.exit("the engine disagrees with the reference")


if __name__ == "__main__":
    main()
