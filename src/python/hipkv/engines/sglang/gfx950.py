"""On gfx950 with AITER, SGLang fuses some projections in decode. They stay SGLang's."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.kernels.ops.attention.dsa.hip_gfx950 import loader
from sglang.srt.layers.attention.dsa.gfx950_fused_indexer import MAX_ROWS
from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mla_rocm
from torch import Tensor

WRITER_NOTE = "Where AITER absorbs the query with fp8 weights, in decode, it writes the MLA cache."


def may_write_with_aiter(model: Any, dcp_size: int) -> bool:
    """Before the weights are known."""
    return bool(forward_mla_rocm._use_aiter_gfx95 and model.qk_rope_head_dim and dcp_size == 1)


def writes_with_aiter(ask: Callable[[Any], bool], layer: Any) -> bool:
    """Only where that kernel also absorbs the query. It would scale the rows, unlike hipkv."""
    return (
        ask(layer)
        and not layer.is_prefill
        and layer.w_kc.dtype == torch.float8_e4m3fn
        and layer.attn_mqa.k_scale_float in (None, 1.0)
    )


def project_indexer(indexer: Any, x: Tensor, q_lora: Tensor, batch: Any) -> list[Tensor] | None:
    """The query, the keys and the heads' weights, where SGLang makes them in one launch."""
    fused, mode = getattr(indexer, "_gfx950_fused", None), batch.forward_mode
    if fused is None or len(x) > MAX_ROWS or not (mode.is_decode() or mode.is_target_verify()):
        return None
    for_query, for_rest, *_ = fused._constants()
    if for_query is None:  # the weights are fp8
        return None
    query, rest = x.new_empty(len(x), len(for_query)), x.new_empty(len(x), len(for_rest))
    loader.modules()[0].dual_gemv_bf16(q_lora, for_query, query, x, for_rest, rest)
    return [query, *rest.tensor_split([indexer.head_dim], 1)]
