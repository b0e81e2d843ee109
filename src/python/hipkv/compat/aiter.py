"""aiter.mla, at e404860, as vLLM's ROCm sparse backend calls it."""

from torch import Tensor

from .. import Cache, Keys, UnsupportedError, sparse_mla


def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    page_size: int = 1,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: Tensor | None = None,
    work_meta_data: Tensor | None = None,
    work_indptr: Tensor | None = None,
    work_info_set: Tensor | None = None,
    reduce_indptr: Tensor | None = None,
    reduce_final_map: Tensor | None = None,
    reduce_partial_map: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    intra_batch_mode: bool = False,
    return_logits: bool = False,
    return_lse: bool = False,
    g_kv_indptr: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    causal: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Writes `o`, and returns it with the LSE, if that is asked for.

    Pages have one row, and each query has its own list of them. AITER's schedules are ignored.
    """
    assert logit_cap <= 0, "logit_cap is not supported"
    if (max_seqlen_q, page_size, nhead_kv) != (1, 1, 1) or kv_buffer.shape[1:3] != (1, 1):
        raise UnsupportedError("expected max_seqlen_q 1, and kv_buffer of [slots, 1, 1, dim]")
    if cp_world_size != 1:
        raise UnsupportedError(f"cp_world_size is {cp_world_size}; expected 1")
    if return_logits:
        raise UnsupportedError("return_logits is set; hipkv returns no partial results")
    # vLLM passes its scales whatever the types are.
    cache = Cache(kv_buffer[:, 0], scale=kv_scale if kv_buffer.dtype.itemsize == 1 else None)
    _, lse, _ = sparse_mla(
        q,
        Keys(cache, kv_indices, indptr=kv_indptr),
        q.shape[-1] ** -0.5 if sm_scale is None else sm_scale,
        q_scale=q_scale if q.dtype.itemsize == 1 else None,
        out=o,
        lse=return_lse,
    )
    return o, lse
