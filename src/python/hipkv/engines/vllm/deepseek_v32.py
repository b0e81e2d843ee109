"""DeepSeek-V3.2 and GLM-5: vLLM 0.35.0's model for this platform, with hipkv's attention layer."""

import importlib
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.models.deepseek_v32.attention import DeepseekV32Attention, DeepseekV32Indexer
from vllm.platforms import current_platform

import hipkv
from hipkv import Norm, Rotation

from .backend import AttentionBackend
from .layer import SparseLayer, slots_of, step_of
from .patches import replace_class


@SparseAttnIndexer.register_oot
class _UnusedIndexerOp(SparseAttnIndexer):
    """vLLM's own would ask for DeepGEMM or AITER as it is built."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        nn.Module.__init__(self)


class _IndexerCache(DeepseekV32IndexerCache):
    def get_attn_backend(self) -> type[AttentionBackend]:
        return AttentionBackend


class _Indexer(DeepseekV32Indexer):
    indexer_cache_cls = _IndexerCache


class Attention(DeepseekV32Attention):
    """vLLM's weights and names, so that its loaders and its drafters find them."""

    indexer_cls = _Indexer

    def __init__(
        self, vllm_config: Any, config: Any, prefix: str, topk_indices_buffer: Tensor, **unused: Any
    ) -> None:
        super().__init__(vllm_config, config, prefix, topk_indices_buffer, AttentionBackend)
        self.sparse = SparseLayer(self, self, config.index_topk)

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        widths = self.q_lora_rank, self.kv_lora_rank, self.qk_rope_head_dim
        q_latent, nope, rope = self.fused_qkv_a_proj(hidden_states)[0].split(widths, -1)
        q_latent = self.q_a_layernorm(q_latent)
        q = self.q_b_proj(q_latent)[0].view(-1, self.num_heads, self.qk_head_dim)
        q_nope, q_rope = q.split((self.qk_nope_head_dim, self.qk_rope_head_dim), -1)
        q = self.sparse.absorb(q_nope)

        has_caches = step_of(self.layer_name) is not None
        selects = self.indexer is not None and not self.skip_topk
        query = self._index(positions, hidden_states, q_latent, has_caches) if selects else None
        # Ranks gather their queries as one tensor. Otherwise attention takes the two parts.
        joined = q.new_empty(*q.shape[:2], self.head_size) if self.sparse.ranks > 1 else None
        if has_caches:
            hipkv.mla_set(
                self.sparse.cache,
                slots_of(self.layer_name)[: q.shape[0]],
                nope,
                rope,
                scaling=self.sparse.row_scaling,
                norm=Norm("rms", self.kv_a_layernorm.weight, self.kv_a_layernorm.variance_epsilon),
                rotation=Rotation("adjacent", positions, self.rotary_emb.cos_sin_cache),
                query=q_rope,
                query_nope=None if joined is None else q,
                query_out=q_rope if joined is None else joined,
                launch=self.sparse.launch,
            )
        if joined is None:
            values = self.sparse.attend(q, q_rope, query)
        else:
            values = self.sparse.attend(joined, None, query)
        output: Tensor = self.o_proj(values)[0]
        return output

    def _index(
        self, positions: Tensor, hidden_states: Tensor, q_latent: Tensor, has_caches: bool
    ) -> hipkv.QuantizedQuery:
        """Caches the indexer's keys, and returns its query and weights."""
        indexer, norm = self.indexer, self.indexer.k_norm
        widths = indexer.head_dim, indexer.n_head
        keys, weights = indexer.wk_weights_proj(hidden_states)[0].split(widths, -1)
        rotation = Rotation(
            "adjacent" if self._index_rope_interleave else "halves",
            positions,
            self.indexer_rope_emb.cos_sin_cache,
        )
        if not has_caches:
            return self.sparse.quantize_query(q_latent, weights, rotation=rotation)
        return self.sparse.quantize_query(
            q_latent,
            weights,
            rotation=rotation,
            cache=self.sparse.key_cache,
            slots=slots_of(indexer.k_cache.prefix)[: keys.shape[0]],
            keys=keys,
            norm=Norm("layer", norm.weight, norm.eps, norm.bias),
        )


# The emulator is an AMD chip, so it gets AMD's model too.
_vendor, _name = (
    ("nvidia", "DeepseekV32Attention")
    if current_platform.is_cuda()
    else ("amd", "DeepseekV32MLAAttention")
)
_model = importlib.import_module(f"vllm.models.deepseek_v32.{_vendor}.model")
replace_class(_model, _name, Attention)
ForCausalLM = _model.DeepseekV32ForCausalLM
MTP = importlib.import_module(f"vllm.models.deepseek_v32.{_vendor}.mtp").DeepseekV32MTP
