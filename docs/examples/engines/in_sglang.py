"""Generates in SGLang, and notes the keys that its indexers choose."""

from pathlib import Path
from typing import Any

import recorder
import torch
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers import scheduler
from sglang.srt.managers.io_struct import RpcReqOutput
from sglang.srt.model_executor.forward_context import get_attn_backend
from small_model import IS_GPU, TOP_LOGPROBS, Answer


def note(module: Any, arguments: Any, keywords: dict[str, Any], slots: Any) -> None:
    if type(module).__name__ != "Indexer" or slots is None:
        return
    step = get_attn_backend().get_indexer_metadata(module.layer_id, keywords["forward_batch"])
    pages, requests = step.get_page_table_64(), step.get_token_to_batch_idx()
    pages, page_size = pages if requests is None else pages[requests], step.attn_metadata.page_size
    is_page = slots[:, :, None] // page_size == pages[: len(slots), None]
    tokens = is_page.byte().argmax(2) * page_size + slots % page_size
    rows = slice(len(slots))
    inputs = keywords["positions"][rows], keywords["x"][rows]
    recorder.note(module.layer_id, *inputs, tokens.where(slots >= 0, -1).int())


def answer_call(worker: Any, call: Any) -> RpcReqOutput:
    """SGLang's own handler lets only calls about weights through."""
    if call.method == "clear_choices":
        recorder.clear()
    elif torch.distributed.get_rank() == 0:
        recorder.save(call.parameters["path"])
    return RpcReqOutput(success=True, message="")


def run_scheduler(*arguments: Any, **options: Any) -> None:
    recorder.watch(note)
    scheduler.Scheduler.handle_rpc_request = answer_call
    scheduler.run_scheduler_process(*arguments, **options)


class WatchedEngine(Engine):
    run_scheduler_process_func = staticmethod(run_scheduler)


def generate(
    folder: Path, batches: list[list[list[int]]], new_tokens: int, options: dict[str, Any]
) -> list[Answer]:
    defaults = {
        "device": "cuda" if IS_GPU else "cpu",
        "log_level": "warning",
        "host": "127.0.0.1",
        "attention_backend": "dsa",
        "context_length": max(map(len, batches[0])) + new_tokens + 64,
        "chunked_prefill_size": 1024 if IS_GPU else 128,  # so that prompts come in chunks
        "max_running_requests": 4,
        "max_total_tokens": 1 << 15,
        "disable_cuda_graph": not IS_GPU,
    }
    engine = WatchedEngine(model_path=str(folder), skip_tokenizer_init=True, **defaults | options)
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    engine.collective_rpc("clear_choices")
    results = [
        result
        for batch in batches
        for result in engine.generate(
            input_ids=batch,
            sampling_params=sampling,
            return_logprob=True,
            top_logprobs_num=TOP_LOGPROBS,
        )
    ]
    engine.collective_rpc("save_choices", path=str(folder / "choices.pt"))
    engine.shutdown()
    for counter in ("cached_tokens", "num_retractions", "spec_num_correct_drafts"):
        print(f"{counter}: {sum(result['meta_info'].get(counter, 0) for result in results)}")
    answers = []
    for result in results:
        steps = result["meta_info"]["output_top_logprobs"]
        logprobs = [{token: logprob for logprob, token, _ in step} for step in steps]
        answers.append(Answer(result["output_ids"], logprobs))
    return answers
