"""The backends of DeepSeek-V4's caches. Each step lists the slots that a cache's layers share."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import KVCacheLayout

import hipkv
from hipkv import BlockTable

from .._common import INDEXED_RATIO, most_keys
from .backend import AttentionBackend, Step, StepBuilder
from .config import V4_BLOCK_SIZE


@dataclass
class CacheStep(Step):
    table: BlockTable
    most_rows: int  # of a request
    token_slots: Tensor  # vLLM's own, which count tokens and not rows
    latest: Tensor | None = None  # the slot that each token's row or state goes to
    listed: Tensor | None = None  # the slots of all rows that it sees
    counts: Tensor | None = None

    @property
    def query_start_loc(self) -> Tensor:
        """DeepSeek-V4.1's n-gram embeddings read this from the window's step."""
        return self.query_indptr


class StateBuilder(StepBuilder):
    # Only then does `most_rows` hold for every replay of a full graph.
    _cudagraph_support: ClassVar = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = False

    def __init__(self, spec: Any, names: list[str], config: VllmConfig, device: Any) -> None:
        super().__init__(spec, names, config, device)
        self.ratio, self.page_size = spec.tokens_per_state, spec.num_states

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CacheStep:
        located = super().build(common_prefix_len, common_attn_metadata)
        batch, table = common_attn_metadata, BlockTable(located.pages, self.page_size)
        slots = batch.slot_mapping[: located.num_actual_tokens]
        step = CacheStep(
            **vars(located), table=table, most_rows=batch.max_query_len, token_slots=slots
        )
        self.list_slots(step)
        return step

    def list_slots(self, step: CacheStep) -> None:
        """vLLM itself gives the slots of the states."""

    def new_slots(self, width: int) -> Tensor:
        slots: Tensor = self.positions.new_empty(len(self.positions), width)
        return slots

    def list_last(self, step: CacheStep, slots: Tensor, counts: Tensor | bool = False) -> None:
        hipkv.window_slots(
            step.table,
            step.positions,
            slots.shape[1],
            requests=step.requests,
            compression=self.ratio,
            compact=True,
            slots=slots,
            counts=counts,
        )


class _WindowBuilder(StateBuilder):
    def __init__(self, spec: Any, names: list[str], config: VllmConfig, device: Any) -> None:
        super().__init__(spec, names, config, device)
        self.listed = self.new_slots(config.model_config.hf_config.sliding_window)

    def list_slots(self, step: CacheStep) -> None:
        step.listed = self.listed[: step.num_actual_tokens]
        self.list_last(step, step.listed)


class _CompressedBuilder(StateBuilder):
    def __init__(self, spec: Any, names: list[str], config: VllmConfig, device: Any) -> None:
        super().__init__(spec, names, config, device)
        self.latest = self.new_slots(1)
        if self.ratio != INDEXED_RATIO:
            self.listed = self.new_slots(most_keys(config.model_config.max_model_len, self.ratio))
            self.counts = torch.empty_like(self.positions)

    def list_slots(self, step: CacheStep) -> None:
        rows = step.num_actual_tokens
        self.list_last(step, self.latest[:rows])
        step.latest = self.latest[:rows, 0]
        if self.ratio != INDEXED_RATIO:
            step.listed, step.counts = self.listed[:rows], self.counts[:rows]
            self.list_last(step, step.listed[:, : most_keys(step.longest, self.ratio)], step.counts)


class StateBackend(AttentionBackend):
    """For the tokens that wait in a compressor."""

    builder: ClassVar[type] = StateBuilder

    @classmethod
    def get_builder_cls(cls) -> type:
        return cls.builder

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return V4_BLOCK_SIZE

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout]:
        """A block holds pages of different sizes, so the layers lie within it."""
        return (KVCacheLayout.BLHNC,)


class WindowBackend(StateBackend):
    builder = _WindowBuilder


class CompressedBackend(StateBackend):
    """For attention's compressed rows, and the indexer's keys."""

    builder = _CompressedBuilder
