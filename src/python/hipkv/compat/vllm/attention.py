"""The sparse attention of vLLM's ROCm backends, and the merge of two results."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import hipkv
from hipkv import ArgumentError, Cache, DType, Keys
from hipkv._tracers import is_in_dynamo
from hipkv.formats import FORMATS

from .._shared.attention import attend, check_value_dim, dense_keys, ragged_keys, refuse_given
from .._shared.rows import mla_cache
from .._shared.tracing import fixed
from .caches import convert, is_quantized, named_encoding


def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    """Merges two results, whose LSEs are [heads, tokens].

    Tokens from `prefill_tokens_with_context` on take the suffix alone. With `output_scale`,
    `output` is fp8.
    """
    tokens = output.shape[0]
    cut = tokens if prefill_tokens_with_context is None else prefill_tokens_with_context
    if cut < 0:
        raise ArgumentError(f"prefill_tokens_with_context is {cut}; expected 0 or more")
    cut = cut if fixed(cut < tokens) else tokens
    merged = output if output_scale is None else output.new_empty(output.shape, dtype=torch.float32)
    prefix, suffix = prefix_lse.T[:cut], suffix_lse.T[:cut]
    # Two empty parts give the prefix's output, which any finite LSE brings about.
    is_empty = prefix.isinf() & suffix.isinf()
    lse = False if output_lse is None else output_lse.T[:cut]
    hipkv.merge_attention(
        [prefix_output[:cut], suffix_output[:cut]],
        [prefix.masked_fill(is_empty, 0), suffix],
        out=merged[:cut],
        lse=lse,
    )
    if isinstance(lse, Tensor):
        lse.masked_fill_(is_empty, -math.inf)
    if cut < tokens:
        merged[cut:] = suffix_output[cut:tokens]
        if output_lse is not None:
            output_lse[:, cut:tokens] = suffix_lse[:, cut:tokens]
    if output_scale is not None:
        convert(output, merged, output_scale, "fp8")


def rocm_sparse_decode_bf16_num_splits(num_queries: int, num_heads: int, sparse_len: int) -> int:
    """Upstream's only tunes its decode kernel. hipkv chooses its own splits in each call."""
    return 1


def _use_rocm_sparse_triton(
    *,
    kv_cache_dtype: str,
    head_size: int,
    kv_lora_rank: int,
    num_prefills: int,
    num_decodes: int,
    num_decode_tokens: int,
    max_query_len: int,
) -> bool:
    dtype: DType = "fp8_e4m3" if kv_cache_dtype.startswith("fp8") else "bf16"
    return hipkv.routes_to_sparse_mla(dtype, head_size, kv_lora_rank, num_prefills, num_decodes)


def _assert_dims(check: Callable[[int, int, int], None], op_name: str, *dims: int) -> None:
    if is_in_dynamo():  # the checks are native, and no operations
        return
    try:
        check(*map(int, dims))
    except hipkv.Error as error:
        raise AssertionError(f"{op_name}: {error}") from None


def _validate_sparse_dims(
    head_dim: int, nope_head_dim: int, rope_head_dim: int, op_name: str
) -> None:
    _assert_dims(hipkv.check_mla_dims, op_name, head_dim, nope_head_dim, rope_head_dim)


def _validate_dsv4_sparse_dims(
    head_dim: int, nope_head_dim: int, rope_head_dim: int, op_name: str
) -> None:
    _assert_dims(hipkv.check_deepseek_v4_dims, op_name, head_dim, nope_head_dim, rope_head_dim)


def _keys(
    cache: Cache,
    rows: int,
    dense: tuple[Tensor | None, Tensor | None],
    ragged: tuple[Tensor | None, Tensor | None],
) -> Keys:
    """The ragged indices with their indptr, if given; else the dense with their lengths."""
    if ragged[0] is not None and ragged[1] is not None:
        return ragged_keys(cache, ragged[0], ragged[1], rows)
    indices, lengths = dense
    assert indices is not None, "there are neither dense nor ragged indices"
    if lengths is None:  # so each hole costs a row its last column, as upstream
        lengths = (indices.flatten(1) >= 0).sum(1)
    return dense_keys(cache, indices, lengths)


def _flat_cache(kv: Tensor, kv_cache_dtype: str) -> Cache:
    assert kv.ndim == 3 and kv.shape[1] == 1, f"kv has shape {kv.shape}; expected [slots, 1, dim]"
    if not is_quantized(kv_cache_dtype) and not kv.is_floating_point():
        raise hipkv.DTypeError(f"kv has type {kv.dtype}; expected kv_cache_dtype to name its fp8")
    return mla_cache(kv, "vllm", named_encoding(kv_cache_dtype))


def rocm_sparse_attn_prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None,
    topk_length: Tensor | None,
    scale: float,
    head_dim: int,
    nope_head_dim: int,
    rope_head_dim: int,
    attn_sink: Tensor | None,
    output: Tensor,
    ragged_indices: Tensor | None = None,
    ragged_indptr: Tensor | None = None,
    kv_cache_dtype: str = "auto",
) -> None:
    """Attention over kv [slots, 1, head_dim], by the ragged indices if given, else the dense."""
    cache = _flat_cache(kv, kv_cache_dtype)
    _validate_sparse_dims(head_dim, nope_head_dim, rope_head_dim, "rocm_sparse_attn_prefill")
    keys = _keys(cache, q.shape[0], (indices, topk_length), (ragged_indices, ragged_indptr))
    attend(q, keys, scale, output, attn_sink)


def rocm_sparse_attn_decode_bf16(
    q: Tensor,
    kv: Tensor,
    scale: float,
    head_dim: int,
    nope_head_dim: int,
    rope_head_dim: int,
    attn_sink: Tensor | None,
    output: Tensor,
    ragged_indices: Tensor,
    ragged_indptr: Tensor,
    num_splits: int,
    kv_cache_dtype: str = "auto",
) -> None:
    """`rocm_sparse_attn_prefill` by ragged indices. hipkv chooses its own splits."""
    cache = _flat_cache(kv, kv_cache_dtype)
    _validate_sparse_dims(head_dim, nope_head_dim, rope_head_dim, "rocm_sparse_attn_decode_bf16")
    keys = ragged_keys(cache, ragged_indices, ragged_indptr, q.shape[0])
    attend(q, keys, scale, output, attn_sink)


def _extra_cache(data: Tensor, scale: Tensor | None = None) -> Cache:
    """DeepSeek-V4's compressor writes OCP on every GPU, while its window has the device's."""
    is_compressed = data.shape[-1] == FORMATS["deepseek_v4"].row_bytes
    return mla_cache(data, "vllm", "fp8_e4m3" if is_compressed else None, scale)


def rocm_sparse_attn_decode(
    q: Tensor,
    kv_cache: Tensor | None,
    swa_k_cache: Tensor,
    swa_only: bool,
    topk_indices: Tensor | None,
    topk_lens: Tensor | None,
    swa_indices: Tensor,
    swa_lens: Tensor,
    swa_ragged_indices: Tensor | None,
    swa_ragged_indptr: Tensor | None,
    topk_ragged_indices: Tensor | None,
    topk_ragged_indptr: Tensor | None,
    attn_sink: Tensor | None,
    scale: float,
    head_dim: int,
    nope_head_dim: int,
    rope_head_dim: int,
    output: Tensor | None,
    extra_cache_nan_free: bool = False,
    adaptive_splits: bool = False,
    inv_rope_positions: Tensor | None = None,
    inv_rope_cos_sin_cache: Tensor | None = None,
    output_mxfp8: tuple[Tensor, Tensor] | None = None,
) -> int:
    """DeepSeek-V4's window and compressed keys under one softmax.

    Returns how many rows had their RoPE undone, which is none.
    """
    refuse_given(inv_rope_positions=inv_rope_positions, output_mxfp8=output_mxfp8)
    _validate_dsv4_sparse_dims(head_dim, nope_head_dim, rope_head_dim, "rocm_sparse_attn_decode")
    assert output is not None, "output is missing"
    rows = q.shape[0]
    ragged = swa_ragged_indices, swa_ragged_indptr
    window = _keys(mla_cache(swa_k_cache, "vllm"), rows, (swa_indices, swa_lens), ragged)
    chosen = None
    if not swa_only:
        assert kv_cache is not None, "kv_cache is missing"
        ragged = topk_ragged_indices, topk_ragged_indptr
        chosen = _keys(_extra_cache(kv_cache), rows, (topk_indices, topk_lens), ragged)
    attend(q, window, scale, output, attn_sink, extra_keys=chosen)
    return 0


def triton_sparse_mla_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor | None,
    sm_scale: float,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_lora_rank: int = 512,
    qk_rope_head_dim: int = 64,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_kv_buffer: Tensor | None = None,
    extra_kv_indptr: Tensor | None = None,
    extra_kv_indices: Tensor | None = None,
    has_invalid: bool = True,
    inv_rope_positions: Tensor | None = None,
    inv_rope_cos_sin_cache: Tensor | None = None,
    out_mxfp8: tuple[Tensor, Tensor] | None = None,
    return_lse: bool = False,
    dot_precision: str | None = None,
) -> Tensor | None:
    """The method of `rocm_aiter_ops`: ragged attention to any cache. Returns the LSE, if asked."""
    refuse_given(inv_rope_positions=inv_rope_positions, out_mxfp8=out_mxfp8)
    assert o is not None, "o is missing"
    check_value_dim(kv_lora_rank, "kv_lora_rank")
    if return_lse and attn_sink is not None:
        raise hipkv.UnsupportedError("return_lse and attn_sink are both set; expected one of them")
    rows = q.shape[0]
    keys = ragged_keys(mla_cache(kv_buffer, "vllm", scale=kv_scale), kv_indices, kv_indptr, rows)
    # DeepSeek-V4's callers leave qk_rope_head_dim at 64, though their q is 512 wide.
    if keys.cache.format != "deepseek_v4" and q.shape[-1] != kv_lora_rank + qk_rope_head_dim:
        raise ArgumentError(
            f"q has heads of {q.shape[-1]}; expected {kv_lora_rank} + {qk_rope_head_dim}"
        )
    extra_keys = None
    if extra_kv_buffer is not None:
        ragged = extra_kv_indices, extra_kv_indptr
        extra_keys = _keys(_extra_cache(extra_kv_buffer, kv_scale), rows, (None, None), ragged)
    return attend(
        q, keys, sm_scale, o, attn_sink, q_scale=q_scale, extra_keys=extra_keys, lse=return_lse
    ).lse
