"""How each peer is called. A function takes its module, and yields what it has for a case."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .compressor import (
    VLLM_COMPRESSOR,
    VLLM_V41_COMPRESSOR,
    Compress,
    vllm_compressor,
    vllm_v41_compressor,
)
from .selection import SGLANG_TOPK, Select, TopK, deep_gemm, sglang_topk
from .workloads import FP8, Attention, Copy, Dense, Entry, Paged

Workload = Attention | Dense | TopK | Select | Copy | Compress
LATENT, TILE_HEADS = 512, 64


def pad_heads(tensor: Tensor, axis: int, heads: int) -> Tensor:
    shape = list(tensor.shape)
    shape[axis] = heads - shape[axis]
    return torch.cat([tensor, tensor.new_zeros(shape)], axis)


def whole_tiles(heads: int) -> int:
    return heads + -heads % TILE_HEADS


def padded_name(name: str, work: Attention, heads: int) -> str:
    return name if heads == work.heads else f"{name}@{heads}heads"


def flash_mla_sparse(name: str, peer: Any, work: Attention, heads: int, **options: Any) -> Entry:
    q, sinks = pad_heads(work.q, 2, heads), pad_heads(work.sinks, 0, heads)
    schedule = peer.get_mla_metadata()

    def from_plain_rows(call: int) -> Tensor:
        i, rows = call % work.inputs, work.cache.data.flatten(0, 1)[:, None]
        keys = rows, work.slots[0][i, :, None]
        return peer.flash_mla_sparse_fwd(
            q[i], *keys, work.scale, LATENT, sinks, work.lengths, **options
        )[0]

    def from_scaled_rows(call: int) -> Tensor:
        i, requests = call % work.inputs, (work.requests, -1)
        pages = [each.data[:, :, None] for each in work.caches]
        slots = [each[i].unflatten(0, requests) for each in work.slots]
        extra = (
            {"extra_k_cache": pages[1], "extra_indices_in_kvcache": slots[1]} if pages[1:] else {}
        )
        return peer.flash_mla_with_kvcache(
            *(q[i].unflatten(0, requests), pages[0], None, None, LATENT, *schedule),
            softmax_scale=work.scale,
            is_fp8_kvcache=True,
            indices=slots[0],
            attn_sink=sinks,
            **extra | options,
        )[0].flatten(0, 1)

    run = from_plain_rows if work.cache.format == "plain" else from_scaled_rows
    return Entry(padded_name(name, work, heads), run, lambda out: out[:, : work.heads])


def flash_mla_dense(
    name: str, attend: Callable[..., Any], schedule: Any, work: Dense, **options: Any
) -> Entry:
    if work.has_fp8_products:
        options |= {"descale_q": torch.ones(1), "descale_k": torch.ones(1)}

    def run(call: int) -> Tensor:
        keys = work.cache.data[:, :, None], work.pages[call], work.lengths, LATENT
        return attend(work.q[call], *keys, *schedule, work.scale, True, **options)[0]

    return Entry(name, run, lambda out: out.flatten(0, 1))


def suits_flash_mla(work: Workload) -> bool:
    if isinstance(work, Attention):
        return work.cache.format != "plain" or work.cache.data.dtype == torch.bfloat16
    return isinstance(work, Dense) and work.cache.data.dtype == work.q.dtype


def flash_mla(peer: Any, work: Workload) -> Iterator[Entry]:
    """Upstream has dropped Hopper and these formats, and SGLang's fork keeps them as `legacy`."""
    if not suits_flash_mla(work):
        return
    is_fork = "use_legacy" in inspect.signature(peer.flash_mla_with_kvcache).parameters
    options = {"use_legacy": True} if is_fork else {}
    if isinstance(work, Attention):
        yield flash_mla_sparse("FlashMLA", peer, work, whole_tiles(work.heads), **options)
    elif is_fork or not work.has_fp8_products:
        schedule, _ = peer.get_mla_metadata()
        if work.has_fp8_products:
            options["is_fp8_kvcache"] = True
            schedule.tile_scheduler_metadata, schedule.num_splits = peer.get_mla_decoding_metadata(
                work.lengths, work.q.shape[3], 1, **options
            )
        attend = peer.flash_mla_with_kvcache
        yield flash_mla_dense("FlashMLA", attend, (schedule, None), work, **options)


def vllm_flash_mla(peer: Any, work: Workload) -> Iterator[Entry]:
    """It also takes few heads of bf16 rows unpadded, which is slower in a small batch."""
    name = "FlashMLA-vLLM"
    if not suits_flash_mla(work):
        return
    if isinstance(work, Attention):
        yield flash_mla_sparse(name, peer, work, whole_tiles(work.heads))
        if work.cache.format == "plain" and work.heads in (8, 16, 32):
            yield flash_mla_sparse(name, peer, work, work.heads)
    elif work.has_fp8_products:
        schedule = peer.get_mla_metadata_dense_fp8(work.lengths, work.q.shape[3], 1)
        yield flash_mla_dense(name, peer.flash_mla_with_kvcache_fp8, schedule, work)
    else:
        yield flash_mla_dense(name, peer.flash_mla_with_kvcache, peer.get_mla_metadata(), work)


def flash_attention_3(peer: Any, work: Workload) -> Iterator[Entry]:
    """As vLLM calls it, which gives rows without RoPE a RoPE part of zeros in the query."""
    if not isinstance(work, Attention | Dense) or work.cache.data.dtype == FP8:
        return
    paged = work.paged()
    data, indptr = paged.data[:, :, None], paged.query_indptr()
    q_rope, k_rope = paged.q[..., LATENT:], data[..., LATENT:]
    if data.shape[-1] == LATENT:
        q_rope, k_rope = paged.q.new_zeros(*paged.q.shape[:3], 64), data[..., :64]
    sizes = {"max_seqlen_q": paged.queries, "max_seqlen_k": int(paged.lengths.max())}
    sizes |= {"cu_seqlens_q": indptr, "causal": True}
    schedule = peer.get_scheduler_metadata(
        batch_size=len(paged.lengths),
        num_heads_q=paged.q.shape[2],
        num_heads_kv=1,
        headdim=k_rope.shape[-1],
        headdim_v=LATENT,
        cache_seqlens=paged.lengths,
        qkv_dtype=data.dtype,
        page_size=data.shape[1],
        **sizes,
    )

    def run(call: int) -> Tensor:
        i = call % len(paged.q)
        return peer.flash_attn_varlen_func(
            *(q_rope[i], k_rope, data[..., :LATENT]),
            q_v=paged.q[i, ..., :LATENT],
            seqused_k=paged.lengths,
            block_table=paged.tables[i],
            softmax_scale=work.scale,
            scheduler_metadata=schedule,
            fa_version=3,
            **sizes,
        )

    yield Entry("FA3", run, expected=paged.expected)


@functools.cache
def flashinfer_workspace() -> Tensor:
    return torch.empty(128 << 20, dtype=torch.uint8)


def flashinfer_paged(peer: Any, paged: Paged, scale: float) -> Entry:
    _, page_size, width = paged.data.shape
    kept = torch.arange(paged.tables.shape[2]) * page_size < paged.lengths[:, None]
    indptrs = paged.query_indptr(), torch.nn.functional.pad(kept.sum(1).cumsum(0), (1, 0)).int()
    workspace, plans = flashinfer_workspace(), []
    for table in paged.tables:
        with torch.device("cpu"):  # where it expects its pinned buffers
            plans.append(peer.mla.BatchMLAPagedAttentionWrapper(workspace))
            plans[-1].plan(
                metadata=peer.mla.MLAPlanMetadata.csr(*indptrs, table[kept], paged.lengths),
                num_heads=paged.q.shape[2],
                head_dim_ckv=LATENT,
                head_dim_kpe=width - LATENT,
                page_size=page_size,
                causal=paged.queries > 1,
                sm_scale=scale,
                q_data_type=paged.q.dtype,
                kv_data_type=paged.data.dtype,
            )
    scales = {"ckv_scale": 1.0, "kpe_scale": 1.0} if paged.data.dtype == FP8 else {}

    def run(call: int) -> Tensor:
        i = call % len(plans)
        return plans[i].run(query=paged.q[i], kv_cache=paged.data, **scales)

    return Entry("FlashInfer", run, expected=paged.expected)


def flashinfer_sparse(peer: Any, work: Attention) -> Entry:
    requests, data = (work.requests, -1), work.cache.data.view(torch.uint8)
    q, slots = work.q.unflatten(1, requests), work.slots[0].unflatten(1, requests)
    lengths = torch.full((work.requests,), slots.shape[-1], dtype=torch.int32)

    def run(call: int) -> Tensor:
        i = call % work.inputs
        arguments = q[i], data, slots[i], lengths, flashinfer_workspace()
        return peer.mla.sparse_mla_decode_sm90(
            *arguments, sm_scale=work.scale, backend="specialized"
        )

    return Entry("FlashInfer", run, lambda out: out.flatten(0, 1), work.without_sinks())


def flashinfer(peer: Any, work: Workload) -> Iterator[Entry]:
    """Its kernel for 656 bytes has one shape."""
    if isinstance(work, TopK):
        options = {"deterministic": True, "tie_break": 1}
        yield work.entry("FlashInfer", lambda _: peer.top_k(work.scores, work.k, **options)[1])
    elif not isinstance(work, Attention | Dense) or work.has_fp8_products:
        return
    elif work.cache.format == "plain":
        yield flashinfer_paged(peer, work.paged(), work.scale)
    elif isinstance(work, Attention) and work.cache.format == "deepseek_v32":
        heads_and_keys = work.heads, work.slots[0].shape[-1]
        if heads_and_keys == (8, 2048) and work.rows <= 64:
            yield flashinfer_sparse(peer, work)


def sglang_q8kv8(peer: Any, work: Workload) -> Iterator[Entry]:
    """With sinks it would wait for the host."""
    if not isinstance(work, Attention) or not work.has_fp8_products:
        return
    heads, one = whole_tiles(work.heads), torch.ones(())
    q, rows = pad_heads(work.q, 2, heads), work.cache.data.flatten(0, 1)[:, None]

    def run(call: int) -> Tensor:
        i = call % work.inputs
        slots = work.slots[0][i, :, None]
        return peer.sparse_mla_q8kv8_prefill_fwd(q[i], rows, slots, work.scale, one, one)[0]

    name = padded_name("SGLang-q8kv8", work, heads)
    yield Entry(name, run, lambda out: out[:, : work.heads], work.without_sinks())


LIBRARIES: dict[str, Callable[[Any, Workload], Iterator[Entry]]] = {
    "flash_mla": flash_mla,
    "vllm.v1.attention.ops.flashmla": vllm_flash_mla,
    "vllm.vllm_flash_attn": flash_attention_3,
    "flashinfer": flashinfer,
    "sglang.kernels.ops.attention.sparse_mla_q8kv8_prefill_sm90": sglang_q8kv8,
    SGLANG_TOPK: sglang_topk,
    "vllm.third_party.deep_gemm": deep_gemm,
    VLLM_COMPRESSOR: vllm_compressor,
    VLLM_V41_COMPRESSOR: vllm_v41_compressor,
}
