"""The dense models: vLLM 0.35.0's, whose attention leaves the keys' norm and RoPE to hipkv."""

import pkgutil
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers import mla
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.models import deepseek_v2

import hipkv
from hipkv import Norm, Rotation

from .._common import scratch
from . import DENSE_MODELS
from .caches import mla_cache
from .dense_backend import DenseBackend, Step
from .layer import keep_absorbed_weights, slots_of
from .patches import replace_class


class DenseAttention(MLAAttention):
    """Gets the latent before its norm, and the query and the key before their RoPE."""

    prologue: tuple[Any, Any]  # those two modules, which stay children of the model's layer

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, attn_backend=DenseBackend)
        keep_absorbed_weights(self)

    def update_kv_cache(self, *arguments: Any) -> None:
        """vLLM's operator for this has no query to rotate, so `forward_impl` writes the cache."""

    def forward_impl(
        self,
        q: Tensor,
        latent: Tensor,
        rope: Tensor,
        kv_cache: Tensor,
        step: Step | None,
        output: Tensor,
        q_dcp_replicated: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """vLLM calls this inside an operator, so torch.compile does not trace it."""
        if step is not None:
            if q_dcp_replicated is not None:  # vLLM's q is a copy, which would not be rotated
                q = q_dcp_replicated.split(self.num_heads, 1)[self.impl.dcp_rank]
            self._write(q if q_dcp_replicated is None else q_dcp_replicated, latent, rope, step)
            if step.num_prefills:  # unabsorbed prefill does not read the new rows from the cache
                latent = self.prologue[0](latent)
        arguments = q, latent, rope, kv_cache, step, output
        return super().forward_impl(*arguments, q_dcp_replicated=q_dcp_replicated, **options)

    def _write(self, q: Tensor, latent: Tensor, rope: Tensor, step: Step) -> None:
        """Also rotates the query and the key in place. Nothing but this layer reads them."""
        (norm, rotary), rows = self.prologue, slice(step.num_actual_tokens)
        rope, q_rope = rope[rows, 0], q[rows, :, self.qk_nope_head_dim :]
        rotating: dict[str, Any] = {}
        if self.qk_rope_head_dim:
            rotation = Rotation("adjacent", step.rows.positions, rotary.cos_sin_cache)
            rotating = {
                "rotation": rotation,
                "rope_out": rope,
                "query": q_rope,
                "query_out": q_rope,
            }
        hipkv.mla_set(
            mla_cache(self),
            slots_of(self.layer_name)[rows],
            latent[rows],
            rope,
            norm=Norm("rms", norm.weight, norm.variance_epsilon),
            launch=scratch.launch,
            **rotating,
        )


class Layer(mla.MultiHeadLatentAttentionWrapper):
    kv_a_layernorm: nn.Module
    rotary_emb: nn.Module | None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.mla_attn.prologue = self.kv_a_layernorm, self.rotary_emb
        self.kv_a_layernorm, self.rotary_emb = nn.Identity(), None


def _build_attention(**options: Any) -> MLAAttention:
    return (MLAAttention if options["use_sparse"] else DenseAttention)(**options)


def __getattr__(architecture: str) -> Any:
    """vLLM's registry finds the models here, so that it never has one without hipkv's layer."""
    if architecture not in DENSE_MODELS:
        raise AttributeError(architecture)
    return pkgutil.resolve_name(f"vllm.model_executor.models.{DENSE_MODELS[architecture]}")


replace_class(deepseek_v2, "MultiHeadLatentAttentionWrapper", Layer)
replace_class(mla, "MLAAttention", _build_attention)
