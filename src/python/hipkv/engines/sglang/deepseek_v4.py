"""The attention layer of DeepSeek-V4 and V4.1: SGLang's projections, with hipkv between them."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.kernels.ops.attention.dsv4.rope import precompute_cos_sin_table
from sglang.srt.layers.attention.dsa.utils import is_graph_dsa_split_op_surface
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import eager_on_graph
from sglang.srt.models import deepseek_v4 as model
from torch import Tensor

import hipkv
from hipkv import IndexerKeys, Keys, Rotation

from .._common import (
    INDEXED_RATIO,
    KEY_SCALING,
    attention_bytes,
    indexer_cache,
    most_keys,
    scratch,
    selection_bytes,
    write_window,
)
from .attention import largest_step
from .deepseek_v4_caches import compressed_cache, scaling_of, window_cache
from .deepseek_v4_compressor import compress
from .deepseek_v41 import SharedRows


def build(
    build: Callable[..., None], layer: Any, config: Any, *arguments: Any, **options: Any
) -> None:
    """Also reserves the workspace, since SGLang measures its memory once the model is built."""
    build(layer, config, *arguments, **options)
    layer.cos_sin = precompute_cos_sin_table(**layer.rope_kwargs)
    # On gfx950, SGLang undoes RoPE as it quantises the input of fp8 weights.
    layer.undoes_rope = not layer.wo_a_fp8 or model._wo_a_fp8_mxscale_fused_invrope is None
    layer.undoes_rope &= not layer.use_fused_wo_a  # which is V4.1's, and always does so itself
    (rows, longest), ratio = largest_step(config), layer.compress_ratio
    keys, needed = most_keys(longest, ratio) if ratio else 0, 0
    layer.shared = SharedRows(layer, config, rows, longest) if ratio in (1, 2) else None
    if layer.shared is not None:
        keys, needed = config.index_topk, layer.shared.chooser.workspace_bytes
    elif (indexer := layer.indexer) is not None:
        needed = selection_bytes(rows, indexer.n_heads, indexer.index_topk, keys)
        indexer.cos_sin, keys = layer.cos_sin, indexer.index_topk
    widths = layer.qk_nope_head_dim, layer.qk_rope_head_dim
    attending = attention_bytes(rows, layer.n_local_heads, config.sliding_window + keys, *widths)
    scratch.reserve_workspace(max(needed, attending), layer.attn_sink.device)


def _with_step(work: Callable[..., None], batch: Any, *arguments: Any) -> None:
    """A prefill graph calls `work` anew each time, since the step's lists have no fixed address."""
    (eager_on_graph(work) if is_graph_dsa_split_op_surface(batch) else work)(*arguments)


def _rotation(module: Any) -> Rotation:
    return Rotation("adjacent", get_attn_backend().rows.positions, module.cos_sin, turns_last=True)


def _choose(indexer: Any, projected: Tensor, query: Tensor, weights: Tensor, slots: Tensor) -> None:
    backend, rotation = get_attn_backend(), _rotation(indexer)
    (positions, requests, _), step = backend.rows, backend.compressed[INDEXED_RATIO]
    pages = backend.token_to_kv_pool.get_index_k_with_scale_buffer(indexer.layer_id)
    cache, rows = indexer_cache(pages.unflatten(1, (step.table.page_size, -1))), len(positions)
    options: dict[str, Any] = {"rotation": rotation, "hadamard": True, "scaling": KEY_SCALING}
    compress(indexer.compressor, backend, projected, step.calls, cache=cache, **options)
    quantized = hipkv.indexer_quantize(
        query[:rows],
        weights[:rows],
        dtype=cache.dtype,
        weight_factor=indexer.weight_scale,
        launch=scratch.launch,
        **options,
    )
    hipkv.select(
        *quantized,
        IndexerKeys(
            cache, step.table, positions=positions, requests=requests, pool_size=INDEXED_RATIO
        ),
        indexer.index_topk,
        step.table,
        max_keys=step.most_keys,
        keep_pools=True,
        slots=slots[:rows],
        launch=scratch.launch,
    )


def choose(indexer: Any, x: Tensor, q_lora: Any, positions: Tensor, forward_batch: Any) -> Tensor:
    """Caches the indexer's keys, and returns the slots of the compressed rows that it chooses."""
    projected = indexer.compressor.compute_kv_score(x, forward_batch)
    query = indexer.wq_b(q_lora)[0].unflatten(1, (indexer.n_heads, indexer.head_dim))
    slots = positions.new_empty(len(positions), indexer.index_topk, dtype=torch.int32)
    _with_step(_choose, forward_batch, indexer, projected, query, indexer.weights_proj(x)[0], slots)
    return slots


def _attend(
    layer: Any, q: Tensor, row: Tensor, out: Tensor, chosen: Tensor | None, *projected: Any
) -> None:
    backend, rotation = get_attn_backend(), _rotation(layer)
    pool, rows = backend.token_to_kv_pool, len(rotation.positions)
    window, slots = window_cache(pool, layer.layer_id), backend.rows.window_slots
    epsilon = layer.eps if layer.q_head_norm else None
    write_window(window, slots, row, q[:rows], rotation, epsilon, scaling_of(window))
    extra_keys = None
    if layer.shared is not None:
        cache = compressed_cache(pool, layer.layer_id)
        extra_keys = Keys(cache, layer.shared.update(cache, rotation, *projected))
    elif layer.compressor is not None:
        step = backend.compressed[layer.compress_ratio]
        cache = compressed_cache(pool, layer.layer_id)
        compress(
            layer.compressor, backend, projected[0], step.calls, cache=cache, rotation=rotation
        )
        extra_keys = Keys(cache, *step.listed) if chosen is None else Keys(cache, chosen[:rows])
    hipkv.sparse_mla(
        q[:rows],
        Keys(window, backend.window),
        layer.softmax_scale,
        extra_keys=extra_keys,
        sinks=layer._local_attn_sink(layer.n_local_heads),
        inverse_rotation=rotation if layer.undoes_rope else None,
        out=out[:rows],
        batch_invariant=backend.is_batch_invariant,
        splits=1 if extra_keys is None else 0,  # a window is too short to pay for a merge
        launch=scratch.launch,
    )
    if rows < len(out):  # as a graph or data-parallel attention pads them
        out[rows:] = 0


def forward(
    layer: Any,
    x: Tensor,
    positions: Tensor,
    forward_batch: Any,
    x_quant: Any = None,
    defer_all_reduce: bool = False,
) -> Any:
    if not len(x):
        return x
    inputs = x if x_quant is None else x_quant
    if layer.fuse_wqa_wkv:
        q_latent, row = layer.wqkv_a(inputs)[0].tensor_split([layer.q_lora_rank], 1)
    else:
        q_latent, row = layer.wq_a(inputs)[0], layer.wkv(inputs)[0]
    q_latent, for_query = layer._normalize_q_lora(q_latent)
    q = layer.wq_b(for_query)[0].unflatten(1, (layer.n_local_heads, layer.head_dim))
    projected: tuple[Any, ...] = ()
    chosen = None
    if layer.shared is not None:
        projected = layer.shared.project(x, q_latent)
    elif layer.compressor is not None:
        projected = (layer.compressor.compute_kv_score(x, forward_batch),)
        if layer.indexer is not None:
            chosen = layer.indexer(
                x=x, q_lora=q_latent, positions=positions, forward_batch=forward_batch
            )
    out = torch.empty_like(q)
    _with_step(_attend, forward_batch, layer, q, layer.kv_norm(row), out, chosen, *projected)
    grouped = layer._project_wo_a(
        out,
        positions=positions,
        forward_batch=forward_batch,
        inv_rope=layer.undoes_rope or None,
        wo_a_quant_freqs=None,
    )
    return layer._project_wo_b(grouped, defer_all_reduce)
