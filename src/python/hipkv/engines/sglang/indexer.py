"""The indexer: SGLang's projections, and hipkv's writer and selection."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend, get_token_to_kv_pool
from sglang.srt.runtime_context import get_model, get_parallel, get_schedule
from torch import Tensor

import hipkv
from hipkv import BlockTable, Cache, IndexerKeys, Norm, Rotation

from .._common import KEY_SCALING, attention_bytes, indexer_cache, scratch, selection_bytes
from .attention import PADDING_SLOT


def build(build: Callable[..., None], indexer: Any, *arguments: Any, **options: Any) -> None:
    """Also reserves the workspace, since SGLang measures its memory once the model is built."""
    build(indexer, *arguments, **options)
    model, schedule = options["config"], get_schedule()
    longest = get_model().context_length or model.max_position_embeddings
    is_chunked = schedule.chunked_prefill_size > 0
    rows = max(
        schedule.max_prefill_tokens, schedule.chunked_prefill_size if is_chunked else longest
    )
    heads = model.num_attention_heads // get_parallel().attn_tp_size
    k, widths = indexer.index_topk, (model.kv_lora_rank, model.qk_rope_head_dim)
    needed = max(
        attention_bytes(rows, heads, k, *widths), selection_bytes(rows, indexer.n_heads, k, longest)
    )
    scratch.reserve(indexer.k_norm.weight.device, needed)
    _cos_sin(indexer.rotary_emb)  # which may allocate


@functools.cache
def _join(cosines: Tensor, sines: Tensor) -> Tensor:
    return torch.cat([cosines.flatten(1), sines.flatten(1)], 1)


def _cos_sin(rope: Any) -> Any:
    """SGLang may replace the table with a longer one. AITER's modules keep it in two parts."""
    if hasattr(rope, "cos_sin_cache"):
        return rope.cos_sin_cache
    return _join(rope.cos_cache, rope.sin_cache)


def _key_cache(layer_id: int) -> Cache:
    pool = get_token_to_kv_pool()
    pages = pool.get_index_k_with_scale_buffer(layer_id=layer_id)
    return indexer_cache(pages.unflatten(1, (pool.index_page_size, -1)))


def _transforms(indexer: Any, positions: Tensor) -> dict[str, Any]:
    """The Hadamard matrix is applied where SGLang's own writer would, so the bytes are its too."""
    cos_sin = _cos_sin(indexer.rotary_emb)
    is_left_out = indexer.use_aiter_fused_fp8_writer or (
        indexer.use_dsa_indexer_fusion and not indexer.fused_indexer_hadamard
    )
    return {
        "rotation": Rotation("halves" if indexer.is_neox_style else "adjacent", positions, cos_sin),
        "hadamard": indexer.apply_hadamard and not is_left_out,
        "scaling": KEY_SCALING,
        "launch": scratch.launch,
    }


def cache_keys(indexer: Any, x: Any, positions: Tensor, forward_batch: Any, layer_id: int) -> Any:
    """Returns the heads' weights, which may come from the same product as the keys."""
    x = x[2] if isinstance(x, tuple) else x  # after its fp8 codes and their scales
    if indexer.use_dsa_indexer_fusion:
        keys, weights = indexer._fused_k_weights(x)
    else:
        keys, weights = indexer.wk(x)[0], indexer.weights_proj(x)[0]
    norm = indexer.k_norm
    hipkv.indexer_set(
        _key_cache(layer_id),
        forward_batch.out_cache_loc,
        keys,
        norm=Norm("layer", norm.weight, norm.variance_epsilon, norm.bias),
        reserved_slot=PADDING_SLOT,
        **_transforms(indexer, positions),
    )
    return weights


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
    """Returns the slots of each row's keys. SGLang pads those of its padding rows with -1."""
    step = get_attn_backend().get_indexer_metadata(layer_id, forward_batch)
    if step is None:
        return None
    weights = cache_keys(indexer, x, positions, forward_batch, layer_id)
    if not return_indices:
        return None
    ends = step.get_seqlens_expanded()
    rows = min(len(ends), len(weights))
    cache = _key_cache(layer_id)
    query = hipkv.indexer_quantize(
        indexer.wq_b(q_lora)[0][:rows].unflatten(1, (indexer.n_heads, indexer.head_dim)),
        weights[:rows],
        dtype=cache.dtype,
        weight_factor=indexer.softmax_scale * indexer.n_heads**-0.5,
        **_transforms(indexer, positions),
    )
    # Outside prefill there are no `requests`: the table has a row for each query.
    table = BlockTable(step.get_page_table_64(), cache.data.shape[1])
    keys = IndexerKeys(cache, table, ends=ends[:rows], requests=step.get_token_to_batch_idx())
    return hipkv.select(*query, keys, indexer.index_topk, table, launch=scratch.launch).slots
