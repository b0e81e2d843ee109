"""What hipkv's own backends share: each step's pages and lengths, also for drafts and in graphs."""

from typing import Any, NamedTuple

import torch
from sglang.kernels.ops.attention import kv_indices
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import maybe_create_verify_mask
from sglang.srt.runtime_context import get_exec, get_spec
from torch import Tensor

from .._common import refuse


class Step(NamedTuple):
    pages: Tensor
    lengths: Tensor  # with this step's tokens
    query_indptr: Tensor
    uniform_rows: int | None  # their number, if all requests have equally many


class PagedBackend(AttentionBackend):
    """`draft_step` counts the draft model's decode steps from 1."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, draft_step: int = 0) -> None:
        if get_spec().speculative_eagle_topk not in (None, 1):  # SGLang may have chosen it late
            raise refuse("drafts that form a tree")
        self.token_to_kv_pool, self.runner_ids = runner.token_to_kv_pool, runner.runner_ids
        self.req_to_token_pool, self.page_size = runner.req_to_token_pool, runner.page_size
        self.draft_step, self.drafts = draft_step, get_spec().speculative_num_draft_tokens
        self.is_batch_invariant = get_exec().deterministic.enable_deterministic_inference
        self.slots = runner.req_to_token_pool.req_to_token
        # A chain needs no mask. Without this small one, SGLang would fill one over all tokens.
        self._verify_mask = maybe_create_verify_mask(
            is_draft_runner=runner.is_draft_worker,
            skip_prefill=False,
            max_bs=len(self.slots),
            max_kv_len=self.slots.shape[1],
            num_draft_tokens=self.drafts,
            device=self.slots.device,
            is_read=False,
        )

    @property
    def verify_mask(self) -> Any:
        return self._verify_mask

    def update_verify_buffers_to_fill_after_draft(self, *arguments: Any) -> None:
        """A step does not depend on the drafts' values."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def _allocate(self, requests: int) -> tuple[Tensor, ...]:
        columns = -(-self.slots.shape[1] // self.page_size)
        empty = self.slots.new_empty
        return empty(requests, columns), empty(requests), self.slots.new_zeros(requests + 1)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self.graph_buffers = self._allocate(max_bs)

    def init_forward_metadata(self, batch: Any) -> None:
        self._describe(batch, *self._allocate(batch.batch_size))

    def init_forward_metadata_out_graph(self, batch: Any, in_capture: bool = False) -> None:
        self._describe(batch, *self.graph_buffers)

    def _describe(self, batch: Any, *buffers: Tensor) -> None:
        mode, requests = batch.forward_mode, batch.batch_size
        pages, lengths, indptr = buffers
        pages, lengths, indptr = pages[:requests], lengths[:requests], indptr[: requests + 1]
        # SGLang's lengths leave out the drafts that are being made or verified.
        uncounted = self.drafts if mode.is_target_verify() else self.draft_step
        torch.add(batch.seq_lens[:requests], uncounted, out=lengths)
        if mode.is_extend_without_speculative():
            torch.cumsum(batch.extend_seq_lens, 0, dtype=indptr.dtype, out=indptr[1:])
            rows = None
        else:
            queries = self.drafts if mode.is_target_verify() or mode.is_draft_extend_v2() else 1
            rows = requests * queries
            torch.arange(0, rows + 1, queries, out=indptr)
        self.forward_metadata = Step(pages, lengths, indptr, rows)
        if requests:
            blocks = kv_indices.get_num_kv_index_blocks_flashmla(pages.shape[1], self.page_size)
            tables = self.slots, batch.req_pool_indices, lengths, None, pages
            kv_indices.create_flashmla_kv_indices_triton[requests, blocks](
                *tables, self.slots.stride(0), pages.stride(0), self.page_size
            )


class DraftSteps:
    """What SGLang calls a multi-step backend: one for each decode step of the draft model."""

    needs_cpu_seq_lens = False

    def __init__(self, backend: type[PagedBackend], runner: Any, steps: int) -> None:
        self.runner_ids = runner.runner_ids
        self.attn_backends = [backend(runner, step) for step in range(1, steps)]

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        for backend in self.attn_backends:
            backend.init_cuda_graph_state(max_bs, max_num_tokens)

    def init_forward_metadata(self, batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(batch)

    def init_forward_metadata_out_graph(self, batch: Any, in_capture: bool = False) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_out_graph(batch)

    def init_forward_metadata_in_graph(self, batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_in_graph(batch)
