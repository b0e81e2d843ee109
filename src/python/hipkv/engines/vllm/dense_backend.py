"""hipkv's backend for dense MLA. It fits into vLLM's own layer, which absorbs the query.

vLLM calls a request a decode if it has few enough queries. Only those come to `forward_mqa`, and
the others go to its unabsorbed prefill.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import mla_attention as base
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport

import hipkv
from hipkv import BlockTable

from .._common import dense_attention_bytes, most_absorbed_queries, scratch
from . import backend
from .absorbed_prefill import AbsorbedPrefill
from .caches import mla_cache, sharing_of
from .config import DENSE_CACHE_DTYPES


class Step(base.MLACommonMetadata):
    rows: backend.Step

    def __post_init__(self) -> None:
        """vLLM's own would check the width against those of its kernels."""


class StepBuilder(base.MLACommonMetadataBuilder[Step]):
    _cudagraph_support: ClassVar = AttentionCGSupport.UNIFORM_BATCH
    query_len_support: ClassVar = base.QueryLenSupport.VARLEN
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], config: VllmConfig, device: torch.device
    ) -> None:
        layer = config.compilation_config.static_forward_context[layer_names[0]]
        most = config.scheduler_config.max_num_batched_tokens
        if not isinstance(layer.prefill_backend, AbsorbedPrefill):
            widths = layer.kv_lora_rank, layer.qk_nope_head_dim, layer.v_head_dim
            most = min(most, most_absorbed_queries(*widths))
        self.reorder_batch_threshold = most
        arguments = kv_cache_spec, layer_names, config, device
        super().__init__(*arguments, Step, supports_dcp_with_varlen=True)
        self.row_builder = backend.StepBuilder(*arguments)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        step: Step = super().build(common_prefix_len, common_attn_metadata, fast_build)
        step.rows = self.row_builder.build(common_prefix_len, common_attn_metadata)
        return step

    def update_draft_decode_metadata(self, step: Step) -> None:
        step.rows.locate_rows()


class Implementation(base.MLACommonImpl[Step]):
    supports_pcp = False
    supports_dcp = can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.supports_quant_query_input = False
        self.is_batch_invariant = envs.VLLM_BATCH_INVARIANT
        self.config, self.device = get_current_vllm_config(), current_platform.device_type
        self.sharing = sharing_of(self, self.config)
        rows = self.config.scheduler_config.max_num_batched_tokens
        self.most_queries = rows, self.num_heads * self.dcp_world_size
        needed = dense_attention_bytes(*self.most_queries, self.kv_lora_rank, self.qk_rope_head_dim)
        scratch.reserve_workspace(needed, torch.device(self.device))

    def reserve_workspace(self) -> None:
        """vLLM calls this as it measures its memory, having counted only unabsorbed prefill."""
        context = StepBuilder.determine_chunked_prefill_workspace_size(self.config)
        counted = context * self.num_heads * (self.qk_nope_head_dim + self.v_head_dim)
        rows, heads = self.most_queries
        # The query and the result. The collectives of context parallelism copy each once more.
        needed = rows * heads * self.head_size * (4 if self.sharing else 2)
        dtype = self.config.model_config.dtype
        torch.empty(max(needed - counted, 0), dtype=dtype, device=self.device)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_cache: Tensor, step: Step, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Under context parallelism, q is one tensor with the heads of all ranks."""
        q, q_rope = q if isinstance(q, tuple) else (q, None)
        result = hipkv.dense_mla(
            q,
            mla_cache(layer),
            BlockTable(step.rows.pages, **self.sharing),
            step.rows.lengths[: step.num_decodes],
            self.scale,
            query_indptr=step.rows.query_indptr[: step.num_decodes + 1],
            q_rope=q_rope if self.qk_rope_head_dim else None,
            lse=bool(self.sharing),
            batch_invariant=self.is_batch_invariant,
            launch=scratch.launch,
        )
        return result.out, result.lse


class DenseBackend(backend.MLABackend):
    supported_kv_cache_dtypes: ClassVar = DENSE_CACHE_DTYPES

    @staticmethod
    def get_impl_cls() -> type[Implementation]:
        return Implementation

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        """vLLM finds a batch's decodes on the host."""
        return False
