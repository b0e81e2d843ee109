"""The backends of the caches that DeepSeek-V4.1 has beside V4's window."""

from typing import Any

import torch
from vllm.config import VllmConfig

import hipkv

from .deepseek_v4_backend import CacheStep, StateBackend, StateBuilder


class _SharedBuilder(StateBuilder):
    def __init__(self, spec: Any, names: list[str], config: VllmConfig, device: Any) -> None:
        super().__init__(spec, names, config, device)
        self.latest = torch.empty_like(self.positions, dtype=torch.int64)

    def list_slots(self, step: CacheStep) -> None:
        """The slots of the tokens are -1 in vLLM's dummy runs, which so write nothing."""
        rows = step.num_actual_tokens
        step.latest = torch.floor_divide(step.token_slots, self.ratio, out=self.latest[:rows])


class _RingBuilder(StateBuilder):
    def __init__(self, spec: Any, names: list[str], config: VllmConfig, device: Any) -> None:
        super().__init__(spec, names, config, device)
        self.latest = self.new_slots(1)

    def list_slots(self, step: CacheStep) -> None:
        """A request's ring is its only page. That of a dummy run is page 0, which is padding."""
        slots, entries = self.latest[: step.num_actual_tokens], step.positions % self.page_size
        hipkv.window_slots(step.table, entries, 1, requests=step.requests, slots=slots)
        step.latest = torch.threshold_(slots, self.page_size - 1, -1)[:, 0]


class SharedBackend(StateBackend):
    """For the compressed rows and the indexer's keys, which several layers read."""

    builder = _SharedBuilder


class RingBackend(StateBackend):
    """For the token that waits in a compressor."""

    builder = _RingBuilder
