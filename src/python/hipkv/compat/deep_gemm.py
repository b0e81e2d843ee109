"""DeepGEMM's indexer scores, at 54e2261."""

from torch import Tensor

from .. import BlockTable, Cache, IndexerKeys, UnsupportedError, indexer_scores
from .._arrays import dtype_of


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Scores [queries, keys] of ragged keys; with `clean_logits`, -inf outside each row's range."""
    if max_seqlen_k:
        raise UnsupportedError("max_seqlen_k is set; hipkv has no compressed logits")
    data, scales = kv
    keys = IndexerKeys(data=data, scales=scales, starts=cu_seq_len_k_start, ends=cu_seq_len_k_end)
    logits: Tensor = indexer_scores(q, weights, keys, data.shape[0], fill_rest=clean_logits)
    return logits


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """A tensor of upstream's shape that nothing reads: hipkv needs no schedule."""
    return context_lens.new_empty((num_sms + 1, 2))


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """Scores [batch * next_n, max_context_len] of paged keys.

    context_lens: [batch, next_n], one for each query; or [batch], for queries that end causally.
    """
    keys = IndexerKeys(
        Cache(kv_cache.squeeze(2), "indexer", dtype_of(q, "q")),
        BlockTable(block_table),
        ends=context_lens.flatten(),
        rows_per_request=q.shape[1],
    )
    logits: Tensor = indexer_scores(
        q.flatten(0, 1), weights, keys, max_context_len, fill_rest=clean_logits
    )
    return logits
