"""The part of a sparse MLA layer that touches the caches, for every model."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import MLAAttention

import hipkv
from hipkv import BlockTable, Cache, IndexerKeys, Keys, QuantizedQuery

from .._common import (
    KEY_SCALING,
    ROW_SCALING,
    attention_bytes,
    indexer_cache,
    scratch,
    selection_bytes,
)
from .backend import Step
from .caches import device_fp8, mla_cache, sharing_of

# With so many rows a request, a step gains from shared keys. Drafts gain as much from L2 alone.
_PREFILL_ROWS = 16


def step_of(layer_name: str) -> Step | None:
    """None while vLLM measures its memory, when there are no caches yet."""
    steps = get_forward_context().attn_metadata
    step: Step | None = steps and steps[layer_name]
    return step


def slots_of(layer_name: str) -> Tensor:
    slots: Tensor = get_forward_context().slot_mapping[layer_name]
    return slots


def keep_absorbed_weights(attention: MLAAttention) -> None:
    """AITER's products would need them quantised, and may scale the query for fp8 attention."""
    attention.is_aiter_triton_fp8_bmm_enabled = False
    attention.is_aiter_triton_fp4_bmm_enabled = False


class SparseLayer:
    """`owner` is the module that has vLLM's `topk_indices_buffer` and `indexer`.

    That indexer is None where the layer shares an earlier one's selection.
    """

    def __init__(self, attention: MLAAttention, owner: Any, k: int, pool_size: int = 1) -> None:
        config, indexer = get_current_vllm_config(), owner.indexer
        self.attention, self.owner, self.indexer = attention, owner, indexer
        self.k, self.pool_size, self.width = k, pool_size, (k + 1) * pool_size - 1
        self.fp8 = device_fp8()
        self.is_batch_invariant = envs.VLLM_BATCH_INVARIANT
        self.row_scaling = ROW_SCALING if attention.kv_cache_dtype == "fp8_ds_mla" else None
        self.ranks = attention.impl.dcp_world_size
        self.sharing = sharing_of(attention.impl, config)
        self._key_cache: Cache | None = None
        keep_absorbed_weights(attention)

        rows = config.scheduler_config.max_num_batched_tokens
        heads = attention.num_heads * self.ranks
        widths = attention.kv_lora_rank, attention.qk_rope_head_dim
        most_keys = -(-config.model_config.max_model_len // pool_size)
        needed = max(
            attention_bytes(rows, heads, self.width, *widths),
            selection_bytes(rows, indexer.n_head, k, most_keys) if indexer else 0,
        )
        scratch.reserve_workspace(needed, self.chosen.device)
        slots = scratch.reserve("slots", rows * self.width, torch.int32, self.chosen.device)
        self.slots = slots.view(rows, self.width)
        # All MLA layers have one table, so the layer that chose the keys has left their slots.
        self.has_slots = indexer is None and config.parallel_config.pipeline_parallel_size == 1

    @property
    def chosen(self) -> Tensor:
        """vLLM gives a draft layer the target's buffer, after both are built."""
        buffer: Tensor = self.owner.topk_indices_buffer
        return buffer[:, : self.width]

    @property
    def launch(self) -> hipkv.Launch:
        return scratch.launch

    @property
    def cache(self) -> Cache:
        return mla_cache(self.attention)

    @property
    def key_cache(self) -> Cache:
        data = self.indexer.k_cache.kv_cache
        if self._key_cache is None or self._key_cache.data is not data:
            self._key_cache = indexer_cache(data)
        return self._key_cache

    def quantize_query(self, latent: Tensor, weights: Tensor, **options: Any) -> QuantizedQuery:
        indexer = self.indexer
        return hipkv.indexer_quantize(
            indexer.wq_b(latent)[0].view(-1, indexer.n_head, indexer.head_dim),
            weights,
            dtype=self.fp8,
            scaling=KEY_SCALING,
            weight_factor=indexer.softmax_scale * indexer.n_head**-0.5,
            launch=self.launch,
            **options,
        )

    def absorb(self, q_nope: Tensor) -> Tensor:
        return torch.bmm(q_nope.transpose(0, 1), self.attention.W_UK_T).transpose(0, 1)

    def attend(self, q: Tensor, q_rope: Tensor | None, query: QuantizedQuery | None) -> Tensor:
        """Returns [rows, heads * v_head_dim].

        With the indexer's `query` this fills `chosen` with the positions of each row's keys.
        Without it, it reads those, as an earlier layer or draft left them.
        """
        attention = self.attention
        output = q.new_empty(q.shape[0], attention.num_heads * attention.v_head_dim)
        self._attend(q, q_rope, *(query or (None, None)), output)
        return output

    # A piecewise graph calls this anew in each step, when the step's longest request is known.
    @eager_break_during_capture
    def _attend(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        query: Any,
        weights: Any,
        output: Tensor,
    ) -> None:
        attention, step = self.attention, step_of(self.attention.layer_name)
        rows = q.shape[0] if step is None else step.num_actual_tokens
        out = q.new_empty(rows, attention.num_heads * self.ranks, attention.kv_lora_rank)
        if step is None:  # `out` has now counted towards vLLM's measure of its memory
            output.zero_()
            return
        cache, slots, chosen = self.cache, self.slots[:rows], self.chosen[:rows]
        table = BlockTable(step.pages, cache.data.shape[1], **self.sharing)
        if query is not None and self.ranks == 1:
            self._select(query[:rows], weights[:rows], kv_table=table, slots=slots, tokens=chosen)
        elif not self.has_slots:
            if query is not None:
                self._select_among_ranks(query[:rows], weights[:rows], chosen)
            hipkv.index_to_slot(
                table,
                chosen,
                requests=step.requests,
                slots=slots,
                compact=self.ranks > 1,
                launch=self.launch,
            )
        result = hipkv.sparse_mla(
            attention.dcp_manager.query_gather(q[:rows]) if self.ranks > 1 else q[:rows],
            Keys(cache, slots, shared=rows >= _PREFILL_ROWS * len(step.lengths)),
            attention.scale,
            q_rope=None if q_rope is None else q_rope[:rows],
            out=out,
            lse=self.ranks > 1,
            batch_invariant=self.is_batch_invariant,
            launch=self.launch,
        )
        if self.ranks > 1:
            out = attention.dcp_manager.combine(out, result.lse)
        values = output[:rows].view(rows, attention.num_heads, attention.v_head_dim)
        torch.bmm(out.transpose(0, 1), attention.W_UV, out=values.transpose(0, 1))

    def _select(self, query: Tensor, weights: Tensor, **outputs: Any) -> hipkv.Selection:
        step = step_of(self.indexer.k_cache.prefix)
        assert step is not None
        keys = IndexerKeys(
            cache=self.key_cache,
            table=BlockTable(step.pages, **self.sharing),
            positions=step.positions,
            requests=step.requests,
            pool_size=self.pool_size,
        )
        max_keys = max(step.longest // self.pool_size, 1)
        return hipkv.select(
            query, weights, keys, self.k, max_keys=max_keys, launch=self.launch, **outputs
        )

    def _select_among_ranks(self, query: Tensor, weights: Tensor, chosen: Tensor) -> None:
        """Under context parallelism, each rank offers the best of its own keys."""
        both = weights.new_empty(query.shape[0], 2, self.k)
        self._select(query, weights, top_scores=both[:, 0], top_keys=both[:, 1].view(torch.int32))
        scores, keys = self.attention.dcp_manager.group.all_gather(both, dim=2).unbind(1)
        hipkv.topk(scores, self.k, ids=keys.view(torch.int32), indices=chosen, launch=self.launch)
