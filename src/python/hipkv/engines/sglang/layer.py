"""Makes SGLang's MLA layer leave its RoPE and the latent's norm to hipkv's writer."""

from collections.abc import Callable
from typing import Any

from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mla_rocm
from torch import Tensor

from .._common import dense_attention_bytes, scratch
from .attention import largest_step
from .keys import cos_sin_of


def build(
    build: Callable[..., None], layer: Any, config: Any, *arguments: Any, **options: Any
) -> None:
    """Also reserves a dense layer's workspace. A sparse layer's is reserved by its indexer."""
    build(layer, config, *arguments, **options)
    if layer.rotary_emb is not None:  # the layer passes this on, and AITER's modules lack it
        layer.rotary_emb.cos_sin_cache = cos_sin_of(layer.rotary_emb)
    # AITER norms the latent in the same launch as the query, so nothing would be saved.
    norm = None if forward_mla_rocm._use_aiter else layer.kv_a_layernorm
    for name in ("attn_mqa", "attn_mqa_for_dcp_decode"):
        if hasattr(layer, name):  # not as a submodule, which would give its weight a second name
            vars(getattr(layer, name))["latent_norm"] = norm
    if not layer.use_dsa:
        rows, widths = largest_step(config)[0], (layer.kv_lora_rank, layer.qk_rope_head_dim)
        needed = dense_attention_bytes(rows, layer.num_local_heads, *widths)
        scratch.reserve_workspace(needed, layer.kv_a_layernorm.weight.device)


def _unchanged(latent: Tensor) -> Tensor:
    return latent


def prepare(
    prepare: Callable[..., Any], layer: Any, positions: Tensor, x: Any, batch: Any, *rest: Any
) -> Any:
    """The norm is hidden only here, since a draft model's prefill writes its rows another way."""
    layer.is_prefill = batch.forward_mode.is_extend_or_draft_extend_or_mixed()
    if layer.attn_mqa.latent_norm is not None:
        vars(layer)["kv_a_layernorm"] = _unchanged
    try:
        return prepare(layer, positions, x, batch, *rest)
    finally:
        vars(layer).pop("kv_a_layernorm", None)


def leaves_rope_to_backend(layer: Any, batch: Any) -> bool:
    return layer.rotary_emb is not None
