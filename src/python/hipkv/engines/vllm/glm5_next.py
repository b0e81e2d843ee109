"""GLM-5.3-Flash: vLLM 0.35.0's model, with hipkv in its sparse layers. Those have no RoPE."""

from typing import Any

from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.models import glm5next
from vllm.models.glm5next.common import attention

import hipkv
from hipkv import BlockTable, Norm

from .._common import KEY_SCALING
from .backend import AttentionBackend, RingBackend
from .layer import SparseLayer, slots_of, step_of
from .patches import replace_class


@attention.SparseAttnIndexerKpool.register_oot
class _UnusedIndexerOp(attention.SparseAttnIndexerKpool):
    """vLLM's own would ask for DeepGEMM or AITER as it is built."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        nn.Module.__init__(self)


class _IndexerCache(attention.Glm5NextIndexerCache):
    def get_attn_backend(self) -> type[AttentionBackend]:
        return AttentionBackend


class _TailCache(attention.Glm5NextTailCache):
    def get_attn_backend(self) -> type[RingBackend]:
        return RingBackend


@MultiHeadLatentAttentionWrapper.register_oot
class Attention(MultiHeadLatentAttentionWrapper):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        pool_size = self.indexer.index_kpool
        pools = self.indexer.topk_tokens // pool_size
        self.sparse = SparseLayer(self.mla_attn, self, pools, pool_size)

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        widths = self.q_lora_rank, self.kv_lora_rank
        q_latent, latent = self.fused_qkv_a_proj(hidden_states)[0].split(widths, -1)
        q_latent = self.q_a_layernorm(q_latent)
        q = self.q_b_proj(q_latent)[0].view(-1, self.num_heads, self.qk_head_dim)

        layer_name, norm = self.mla_attn.layer_name, self.kv_a_layernorm
        query = None if self.skip_topk else self._index(hidden_states, q_latent)
        if step_of(layer_name) is not None:
            hipkv.mla_set(
                self.sparse.cache,
                slots_of(layer_name)[: q.shape[0]],
                latent,
                latent[:, :0],
                norm=Norm("rms", norm.weight, norm.variance_epsilon),
                scaling=self.sparse.row_scaling,
                launch=self.sparse.launch,
            )
        values = self.sparse.attend(self.sparse.absorb(q), None, query)
        output: Tensor = self.o_proj(values)[0]
        return output

    def _index(self, hidden_states: Tensor, q_latent: Tensor) -> hipkv.QuantizedQuery:
        """Caches the keys of the pools that end in this step, and returns the indexer's query."""
        indexer, norm = self.indexer, self.indexer.k_norm
        keys, weights = indexer.wk_weights_proj(hidden_states)
        keys = attention._fused_indexer_k_norm(
            keys, norm.weight, norm.bias, indexer.head_dim, norm.eps
        )
        self._pool(keys, nn.functional.linear(hidden_states, indexer.index_kpool_compress_gate))
        return self.sparse.quantize_query(q_latent, weights, hadamard=True)

    # The number of rows that are not padding changes between replays of a piecewise graph.
    @eager_break_during_capture
    def _pool(self, keys: Tensor, gates: Tensor) -> None:
        indexer = self.indexer
        step, rings = step_of(indexer.k_cache.prefix), step_of(indexer.tail_cache.prefix)
        if step is None or rings is None:
            return
        # A request has one block of the tail cache, whose two heads are its keys and its gates.
        key_rings, gate_rings = indexer.tail_cache.kv_cache.unbind(1)
        hipkv.kpool_set(
            self.sparse.key_cache,
            BlockTable(step.pages),
            keys[: step.num_actual_tokens],
            gates[: step.num_actual_tokens],
            indexer.index_kpool_compress_ape,
            step.positions,
            key_rings,
            gate_rings,
            requests=step.requests,
            states=rings.pages[:, 0],
            scaling=KEY_SCALING,
            launch=self.sparse.launch,
        )


replace_class(attention, "Glm5NextIndexerCache", _IndexerCache)
replace_class(attention, "Glm5NextTailCache", _TailCache)
ForCausalLM = glm5next.Glm5NextForCausalLM
ForConditionalGeneration = glm5next.Glm5NextForConditionalGeneration
MTP = glm5next.Glm5NextMTP
