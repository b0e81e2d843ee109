"""The indexer: SGLang's projections, and hipkv's writer and selection."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import _skips_eager_idle
from sglang.srt.layers.attention.dsa.utils import is_graph_dsa_split_op_surface
from sglang.srt.model_executor.forward_context import get_attn_backend, get_token_to_kv_pool
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import eager_on_graph
from sglang.srt.model_executor.runner_utils.forward_batch import get_forward_batch
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

import hipkv
from hipkv import BlockTable, IndexerKeys

from .._common import KEY_SCALING, attention_bytes, indexer_cache, scratch, selection_bytes
from . import gfx950, keys, kpool
from .attention import largest_step


def _has_kpool(indexer: Any) -> bool:
    return hasattr(indexer, "index_kpool")


def build(build: Callable[..., None], indexer: Any, *arguments: Any, **options: Any) -> None:
    """Also reserves the workspace, since SGLang measures its memory once the model is built."""
    build(indexer, *arguments, **options)
    model = options["config"]
    rows, longest = largest_step(model)
    parallel, pool_size = get_parallel(), getattr(indexer, "index_kpool", 1)
    heads = model.num_attention_heads // parallel.attn_tp_size * parallel.attn_dcp_size
    widths, k = (model.kv_lora_rank, model.qk_rope_head_dim), indexer.index_topk // pool_size
    needed = max(
        attention_bytes(rows, heads, indexer.topk_output_width, *widths),
        selection_bytes(rows, indexer.n_heads, k, -(-longest // pool_size)),
    )
    scratch.reserve_workspace(needed, indexer.k_norm.weight.device)
    if not _has_kpool(indexer):
        keys.cos_sin_of(indexer.rotary_emb)  # which may allocate


def _index(
    indexer: Any,
    batch: Any,
    positions: Tensor,
    projections: tuple[Tensor, ...],
    query: Tensor | None,
    slots: Tensor | None = None,
) -> Tensor | None:
    """Caches the keys. With a query, it returns the slots of the keys that each row chooses."""
    step = get_attn_backend().get_indexer_metadata(indexer.layer_id, batch)
    # Outside prefill there are no `requests`: the table has a row for each query.
    ends, requests = step.get_seqlens_expanded(), step.get_token_to_batch_idx()
    rows = min(len(ends), len(positions))
    positions, new_keys, weights, *gates = (each[:rows] for each in (positions, *projections))
    pool, pool_size = get_token_to_kv_pool(), getattr(indexer, "index_kpool", 1)
    pages = pool.get_index_k_with_scale_buffer(layer_id=indexer.layer_id)
    cache = indexer_cache(pages.unflatten(1, (pool.index_page_size, -1)))
    table = kv_table = BlockTable(step.get_page_table_64(), step.attn_metadata.page_size)

    options: dict[str, Any] = {"scaling": KEY_SCALING, "launch": scratch.launch}
    if _has_kpool(indexer):
        table = kpool.table_of(table.pages, pool_size)
        kpool.write(indexer, batch, cache, table, requests, positions, new_keys, *gates)
        options["hadamard"] = True
    else:
        options |= keys.write_options(indexer, batch, cache, positions, new_keys)
        if query is None:
            hipkv.indexer_set(**options)
    if query is None:
        return None
    quantized = hipkv.indexer_quantize(
        query[:rows].unflatten(1, (indexer.n_heads, indexer.head_dim)),
        weights,
        dtype=cache.dtype,
        weight_factor=indexer.softmax_scale * indexer.n_heads**-0.5,
        **options,
    )
    seen = IndexerKeys(cache, table, ends=ends[:rows], requests=requests, pool_size=pool_size)
    k, slots = indexer.index_topk // pool_size, None if slots is None else slots[:rows]
    return hipkv.select(*quantized, seen, k, kv_table, slots=slots, launch=scratch.launch).slots


# A prefill graph calls this anew in each step, because the step's tables have no fixed address.
@eager_on_graph
def _index_between_graphs(indexer: Any, *tensors: Any) -> None:
    _index(indexer, get_forward_batch(), *tensors)


def forward(
    indexer: Any,
    x: Any,
    q_lora: Any,
    positions: Tensor,
    forward_batch: Any,
    layer_id: int,
    return_indices: bool = True,
    use_cuda_graph: bool = True,
) -> Tensor | None:
    """SGLang pads the slots of its padding rows with -1."""
    # On gfx950, `x` may come after its fp8 codes and their scales.
    quantized, x = (x, x[2]) if isinstance(x, tuple) else (None, x)
    query: Tensor | None
    projections: tuple[Tensor, ...]
    if return_indices and (fused := gfx950.project_indexer(indexer, x, q_lora, forward_batch)):
        query, projections = fused[0], tuple(fused[1:])
    else:
        if _has_kpool(indexer):
            projections = kpool.project(indexer, x)
        else:
            projections = keys.project(indexer, x, quantized)
        query = indexer.wq_b(q_lora)[0] if return_indices else None
    is_idle = _skips_eager_idle(forward_batch)  # as a rank of data-parallel attention may be
    if not is_idle and not is_graph_dsa_split_op_surface(forward_batch):
        return _index(indexer, forward_batch, positions, projections, query)
    shape = len(x), indexer.topk_output_width
    slots = x.new_full(shape, -1, dtype=torch.int32) if return_indices else None
    if not is_idle:
        _index_between_graphs(indexer, positions, projections, query, slots)
    return slots


def cache_keys(indexer: Any, x: Any, positions: Tensor, forward_batch: Any, layer_id: int) -> None:
    forward(indexer, x, None, positions, forward_batch, layer_id, return_indices=False)
