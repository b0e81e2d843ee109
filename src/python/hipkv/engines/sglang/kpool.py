"""The indexer of GLM-5.3-Flash, which has a key for each pool of tokens."""

from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from torch import Tensor

import hipkv
from hipkv import BlockTable, Cache

from .._common import KEY_SCALING, scratch


def project(indexer: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The keys, the heads' weights, and the keys' gates."""
    gates = torch.nn.functional.linear(x, indexer.index_kpool_compress_gate)
    return indexer.k_norm(indexer.wk(x)[0]), indexer.weights_proj(x.float())[0], gates


def table_of(pages: Tensor, pool_size: int) -> BlockTable:
    """A page of keys belongs to a run of so many pages of tokens."""
    return BlockTable(pages[:, ::pool_size] // pool_size)


def write(
    indexer: Any,
    batch: Any,
    cache: Cache,
    table: BlockTable,
    requests: Tensor | None,
    positions: Tensor,
    keys: Tensor,
    gates: Tensor,
) -> None:
    states = batch.req_pool_indices
    # Outside prefill the table has a row for each query, and a request may have several.
    if requests is None and (drafts := len(keys) // len(states)) > 1:
        table = BlockTable(table.pages[::drafts])
        requests = torch.arange(len(keys), device=keys.device) // drafts
    hipkv.kpool_set(
        cache,
        table,
        keys,
        gates,
        indexer.index_kpool_compress_ape,
        positions,
        *get_token_to_kv_pool().get_compress_tail_buffers(indexer.layer_id),
        requests=requests,
        states=states,
        scaling=KEY_SCALING,
        launch=scratch.launch,
    )
