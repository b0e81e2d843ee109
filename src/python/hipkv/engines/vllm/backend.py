"""hipkv's sparse backend. It describes the caches to vLLM, and each step to the layers."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention import backend as base
from vllm.v1.kv_cache_interface import KVCacheLayout

import hipkv

from .config import CACHE_DTYPES


@dataclass
class Step(base.AttentionMetadata):
    """The tensors keep their addresses from step to step, as a graph needs."""

    num_actual_tokens: int
    pages: Tensor
    lengths: Tensor
    query_indptr: Tensor
    positions: Tensor
    requests: Tensor  # -1 for padding
    longest: int  # no request has more tokens

    def locate_rows(self) -> None:
        hipkv.slot_mapping(
            None,
            self.lengths,
            self.num_actual_tokens,
            query_indptr=self.query_indptr,
            positions=self.positions,
            requests=self.requests,
        )


class StepBuilder(base.AttentionMetadataBuilder[Step]):
    # Rows are independent, so a graph serves any mix of prefill and decode, in any order.
    _cudagraph_support: ClassVar = base.AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, config, device)
        rows = config.scheduler_config.max_num_batched_tokens
        self.positions, self.requests = torch.empty(2, rows, dtype=torch.int32, device=device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: base.CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        batch, rows = common_attn_metadata, common_attn_metadata.num_actual_tokens
        step = Step(
            rows,
            batch.block_table_tensor,
            batch.seq_lens[: batch.num_reqs],
            batch.query_start_loc[: batch.num_reqs + 1],
            self.positions[:rows],
            self.requests[:rows],
            batch.max_seq_len,
        )
        step.locate_rows()
        return step

    def update_draft_decode_metadata(self, step: Step) -> None:
        step.longest = self.vllm_config.model_config.max_model_len
        step.locate_rows()

    def build_for_cudagraph_capture(
        self, common_attn_metadata: base.CommonAttentionMetadata
    ) -> Step:
        step = self.build(0, common_attn_metadata)
        step.longest = self.vllm_config.model_config.max_model_len
        return step


class Implementation(base.MLAAttentionImpl[Step]):
    """Only declares what is supported. The work is in layer.py, which sees the whole layer."""

    is_sparse: ClassVar = True
    supports_dense_mha_prefill = supports_pcp = False
    supports_dcp = can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(self, num_heads: int, head_size: int, scale: float, **options: Any) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale

    def forward_mqa(self, *arguments: Any) -> None:
        raise NotImplementedError("hipkv's backend serves only the layers of its own plug-in")


class _Backend(base.AttentionBackend):
    supported_kv_cache_dtypes: ClassVar = CACHE_DTYPES

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return Implementation

    @staticmethod
    def get_builder_cls() -> type:
        return StepBuilder

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class RingBackend(_Backend):
    """For the cache in which kpool's unfinished pools wait."""

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout]:
        return (KVCacheLayout.BLHNC,)


class MLABackend(_Backend):
    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 64

    @classmethod
    def is_mla(cls) -> bool:
        return True


class AttentionBackend(MLABackend):
    """For a sparse model's MLA cache and its indexer's."""

    @classmethod
    def is_sparse(cls) -> bool:
        return True
