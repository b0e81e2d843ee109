"""An attention layer of transformers' deepseek_v32, glm_moe_dsa or glm5_next, on hipkv.

The module keeps its weights, projections and norms. hipkv has the paged caches, chooses the tokens
and attends to them. Prefill and decode are the same code, and one step may mix them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import hipkv

PAGE_SIZE = 64
FP8 = hipkv.device_info().fp8_dtype
INDEXER_PAIRINGS: dict[str, Any] = {"deepseek_v32": "halves", "glm_moe_dsa": "adjacent"}


class Step(NamedTuple):
    """A step's new tokens, one request after the other. All layers share it."""

    table: hipkv.BlockTable
    slots: Tensor
    positions: Tensor
    requests: Tensor


def make_step(pages: Tensor, seq_lens: Tensor, new_tokens: list[int]) -> Step:
    """`seq_lens` include the new tokens."""
    table = hipkv.BlockTable(pages, PAGE_SIZE)
    indptr = seq_lens.new_tensor([0, *new_tokens]).cumsum(0)
    mapping = hipkv.slot_mapping(
        table, seq_lens, sum(new_tokens), query_indptr=indptr, positions=True, requests=True
    )
    return Step(table, *mapping)


class PagedLayer:
    """`cos_sin` is [positions, 64], or None for a model without RoPE."""

    def __init__(self, module: Any, cos_sin: Tensor | None, pages: int, requests: int) -> None:
        self.module, self.cos_sin = module, cos_sin
        weight = module.kv_b_proj.weight
        heads = weight.unflatten(0, (module.num_heads, -1))
        self.key_up, self.value_up = heads.split([module.qk_nope_head_dim, module.v_head_dim], 1)
        width = module.kv_lora_rank + module.qk_rope_head_dim
        self.cache = hipkv.Cache(weight.new_empty(pages, PAGE_SIZE, width))

        # A page of the indexer has a key for each pool of the page's tokens, so one table serves.
        self.pool_size = getattr(module.config, "index_kpool", 1)
        key_bytes = weight.new_empty(pages, PAGE_SIZE // self.pool_size, 132, dtype=torch.uint8)
        self.key_cache = hipkv.Cache(key_bytes, "indexer", FP8)
        self.key_rings, self.gate_rings = weight.new_empty(2, requests, self.pool_size, 128)

    def __call__(
        self, x: Tensor, step: Step, tokens: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """From x [rows, hidden] to the output, and the tokens that each row attended to.

        A layer that has no indexer of its own takes the `tokens` of the layer before it.
        """
        q_latent = self.module.q_a_layernorm(self.module.q_a_proj(x))
        if tokens is None:
            slots, tokens, *_ = self.select(x, q_latent, step)
        else:
            slots = hipkv.index_to_slot(step.table, tokens, requests=step.requests).slots
        return self.attend(x, q_latent, step, slots), tokens

    def select(self, x: Tensor, q_latent: Tensor, step: Step) -> hipkv.Selection:
        indexer = self.module.indexer
        q = indexer.wq_b(q_latent).unflatten(1, (-1, 128))
        key = indexer.k_norm(indexer.wk(x))
        rotation = None
        if self.cos_sin is not None:
            pairing = INDEXER_PAIRINGS[indexer.config.model_type]
            rotation = hipkv.Rotation(pairing, step.positions, self.cos_sin)

        key_table = hipkv.BlockTable(step.table.pages)
        if self.pool_size == 1:
            hipkv.indexer_set(self.key_cache, step.slots, key, rotation=rotation, hadamard=True)
        else:
            hipkv.kpool_set(
                self.key_cache,
                key_table,
                key,
                x @ indexer.index_kpool_compress_gate.T,
                indexer.index_kpool_compress_ape,
                step.positions,
                self.key_rings,
                self.gate_rings,
                requests=step.requests,
            )

        factor = indexer.softmax_scale * indexer.n_heads**-0.5
        quantized = hipkv.indexer_quantize(
            q,
            indexer.weights_proj(x),
            dtype=FP8,
            rotation=rotation,
            hadamard=True,
            weight_factor=factor,
        )
        keys = hipkv.IndexerKeys(
            self.key_cache,
            key_table,
            positions=step.positions,
            requests=step.requests,
            pool_size=self.pool_size,
        )
        k = indexer.index_topk // self.pool_size
        return hipkv.select(quantized.query, quantized.weights, keys, k, step.table, tokens=True)

    def attend(self, x: Tensor, q_latent: Tensor, step: Step, slots: Tensor) -> Tensor:
        module = self.module
        q = module.q_b_proj(q_latent).unflatten(1, (module.num_heads, -1))
        q, q_rope = q.tensor_split([module.qk_nope_head_dim], dim=2)
        latent, rope = module.kv_a_proj_with_mqa(x).tensor_split([module.kv_lora_rank], dim=1)
        latent = module.kv_a_layernorm(latent)
        if self.cos_sin is None:
            hipkv.mla_set(self.cache, step.slots, latent, rope)
        else:
            rotation = hipkv.Rotation("adjacent", step.positions, self.cos_sin)
            hipkv.mla_set(
                self.cache,
                step.slots,
                latent,
                rope,
                rotation=rotation,
                query=q_rope,
                query_out=q_rope,
            )

        # Absorption: the query goes down to the latent, so no key or value is ever expanded.
        q = torch.einsum("rhd,hdl->rhl", q, self.key_up)
        out = hipkv.sparse_mla(q, hipkv.Keys(self.cache, slots), module.scaling, q_rope=q_rope).out
        return module.o_proj(torch.einsum("rhl,hdl->rhd", out, self.value_up).flatten(1))
