"""hipkv's backend for dense MLA. SGLang's layer absorbs the query, in prefill as in decode."""

from typing import Any

from torch import Tensor

import hipkv
from hipkv import BlockTable, Cache

from .._common import refuse, scratch
from .steps import PagedBackend
from .writer import write_step


class DenseBackend(PagedBackend):
    def __init__(self, runner: Any, draft_step: int = 0) -> None:
        if not runner.use_mla_backend:
            raise refuse("a draft model without MLA")
        super().__init__(runner, draft_step)

    def forward_extend(
        self,
        q: Tensor,
        latent: Tensor,
        values: Tensor,
        layer: Any,
        batch: Any,
        *,
        q_rope: Tensor | None,
        **options: Any,
    ) -> Any:
        step, rows, rope_dim = self.forward_metadata, len(q), layer.head_dim - layer.v_head_dim
        slots = self.kv_layers.read(layer.layer_id).key()
        cache = Cache(slots.view(-1, self.page_size, layer.head_dim), rope_dim=rope_dim)
        write_step(cache, batch.out_cache_loc, layer, batch, latent, q_rope=q_rope, **options)
        return hipkv.dense_mla(
            q,
            cache,
            BlockTable(step.pages),
            step.lengths,
            layer.scaling,
            # Data-parallel attention may add rows to a step that is already described.
            query_indptr=None if rows == step.uniform_rows else step.query_indptr,
            q_rope=q_rope if rope_dim else None,
            batch_invariant=self.is_batch_invariant,
            launch=scratch.launch,
        ).out.flatten(1)

    forward_decode = forward_extend
