"""Generates in SGLang, and notes the keys that its indexers choose."""

import os
from pathlib import Path
from typing import Any

import recorder
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa.utils import is_graph_dsa_split_op_surface
from sglang.srt.managers import scheduler
from sglang.srt.managers.io_struct import RpcReqOutput
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import eager_on_graph
from sglang.srt.model_executor.runner_utils.forward_batch import get_forward_batch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from small_model import DEVICE, IS_GPU, TOP_LOGPROBS, Answer

import hipkv

# SGLang gives every draft layer experts, and these small models have none.
for layer in ("deepseek_v2.DeepseekV2DecoderLayer", "glm5_next.Glm5NextDecoderLayer"):
    question = f"sglang.srt.models.{layer}._is_layer_sparse"
    HookRegistry.register(question, lambda *_, **__: False, HookType.REPLACE)


def pages_of_rows(layer: int, batch: Any) -> tuple[Any, int]:
    """Each row's pages in the cache that it chooses from, and their size."""
    backend = get_attn_backend()
    if hasattr(backend, "compressed"):  # DeepSeek-V4 chooses among groups of four tokens
        table = backend.compressed[4].table
        return table.pages[backend.rows.requests], table.page_size
    step = backend.get_indexer_metadata(layer, batch)
    pages, requests = step.get_page_table_64(), step.get_token_to_batch_idx()
    return pages if requests is None else pages[requests], step.attn_metadata.page_size


def note_rows(layer: int, batch: Any, positions: Any, x: Any, slots: Any, **options: bool) -> None:
    pages, page_size = pages_of_rows(layer, batch)
    rows = slice(min(len(slots), len(pages)))
    is_page = slots[rows, :, None] // page_size == pages[rows, None]
    tokens = is_page.byte().argmax(2) * page_size + slots[rows] % page_size
    tokens = tokens.where(slots[rows] >= 0, -1).int()
    recorder.note(layer, positions[rows], x[rows], tokens, **options)


@eager_on_graph
def note_between_graphs(layer: int, *tensors: Any) -> None:
    note_rows(layer, get_forward_batch(), *tensors, is_replayed=True)


def note_shared_rows(layer: Any, positions: Any, x: Any) -> None:
    """DeepSeek-V4.1's layers leave their keys in buffers of their own, which a graph can read."""
    choice = layer.shared.choice(len(x))
    recorder.note(layer.layer_id, positions, x, choice.keys, input_width=x.shape[1])
    if layer.shared.chooser.is_source:
        recorder.note(recorder.CANDIDATES, positions, x, choice.blocks)


def note(module: Any, arguments: Any, keywords: dict[str, Any], slots: Any) -> None:
    if type(module).__name__ == "MQALayer" and module.shared and module.indexer:
        note_shared_rows(module, keywords["positions"], keywords["x"])
    is_indexer = type(module).__name__.startswith(("Indexer", "C4Indexer"))
    if not is_indexer or slots is None or not len(slots):
        return
    x = keywords["x"][2] if isinstance(keywords["x"], tuple) else keywords["x"]  # as on gfx950
    batch, tensors = keywords["forward_batch"], (keywords["positions"], x, slots)
    if is_graph_dsa_split_op_surface(batch):
        note_between_graphs(module.layer_id, *tensors)
    elif not batch.forward_mode.is_idle():
        note_rows(module.layer_id, batch, *tensors)


def answer_call(worker: Any, call: Any) -> RpcReqOutput:
    """SGLang's own handler lets only calls about weights through."""
    if call.method == "clear_choices":
        recorder.clear()
    else:
        recorder.save(call.parameters["folder"])
    control_request_all_gather_object(None)  # one rank answers for all, so it must wait for them
    return RpcReqOutput(success=True, message="")


def report_formats() -> None:
    sparse_mla, seen = hipkv.sparse_mla, set()

    def attend(q: Any, keys: Any, *rest: Any, extra_keys: Any = None, **options: Any) -> Any:
        if not q.is_meta:  # as in a plan
            for name in {each.cache.format for each in (keys, extra_keys) if each} - seen:
                print(f"attention reads the format {name}.", flush=True)
                seen.add(name)
        return sparse_mla(q, keys, *rest, extra_keys=extra_keys, **options)

    hipkv.sparse_mla = attend


def run_scheduler(*arguments: Any, **options: Any) -> None:
    report_formats()
    recorder.watch(note)
    scheduler.Scheduler.handle_rpc_request = answer_call
    scheduler.run_scheduler_process(*arguments, **options)


class WatchedEngine(Engine):
    run_scheduler_process_func = staticmethod(run_scheduler)


def has_fp4_rows(kv_cache_dtype: str) -> bool:
    """Of DeepSeek-V4.1, whose formats are chosen by two variables."""
    window, compressed = envs.SGLANG_DSV4_KV_LAYOUT, envs.SGLANG_DSV4_COMPRESSED_KV_LAYOUT
    return bool(window.get().lower() != "v4" and compressed.get().lower() != "fp8")


def has_fp4_keys(options: dict[str, Any]) -> bool:
    """Of DeepSeek-V4.1, which has no others here."""
    return True


def generate(
    folder: Path, batches: list[list[list[int]]], new_tokens: int, options: dict[str, Any]
) -> list[Answer]:
    config = (folder / "config.json").read_text()
    has_kpool, is_v4 = "index_kpool" in config, "deepseek_v4" in config
    chunk = 1024 if IS_GPU else 256 if has_kpool or is_v4 else 128  # whole pages
    defaults = {
        "device": DEVICE,
        "log_level": "warning",
        "host": "127.0.0.1",
        "attention_backend": None if is_v4 or os.environ.get(recorder.IS_DENSE) else "dsa",
        "enable_multimodal": False,
        "context_length": max(map(len, batches[0])) + new_tokens + 64,
        "chunked_prefill_size": chunk,  # so that prompts come in chunks
        "max_running_requests": 4,
        "max_total_tokens": 1 << 15,
        "disable_cuda_graph": not IS_GPU,
    }
    if IS_GPU:
        defaults |= {"cuda_graph_backend_prefill": "breakable", "cuda_graph_bs_prefill": [64, 1024]}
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
    engine.collective_rpc("save_choices", folder=str(folder))
    engine.shutdown()
    for counter in ("cached_tokens", "num_retractions", "spec_num_correct_drafts"):
        print(f"{counter}: {sum(result['meta_info'].get(counter, 0) for result in results)}")
    answers = []
    for result in results:
        steps = result["meta_info"]["output_top_logprobs"]
        logprobs = [{token: logprob for logprob, token, _ in step} for step in steps]
        answers.append(Answer(result["output_ids"], logprobs))
    return answers
