"""DeepSeek-V4: vLLM's own model and projections for this platform, with hipkv between them."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.models.deepseek_v4.attention import DeepseekV4Indexer
from vllm.platforms import current_platform

import hipkv
from hipkv import Cache, IndexerKeys, Keys, Norm, Rotation

from .._common import (
    INDEXED_RATIO,
    KEY_SCALING,
    attention_bytes,
    most_keys,
    scratch,
    selection_bytes,
    write_window,
)
from .caches import device_fp8, mla_cache
from .deepseek_v4_backend import CompressedBackend, StateBackend, WindowBackend
from .layer import slots_of, step_of
from .patches import replace_class, use_backend

# The emulator is an AMD chip, so it gets AMD's model too.
_IS_AMD = not current_platform.is_cuda()
_package = f"vllm.models.deepseek_v4.{'amd' if _IS_AMD else 'nvidia'}"
_model = importlib.import_module(f"{_package}.model")
_Base: Any = (
    _model.DeepseekV4ROCMAiterMLAAttention if _IS_AMD else _model.DeepseekV4FlashMLAAttention
)


def _step_of(cache_name: str) -> Any:
    """A CacheStep, which has the lists of that kind of cache."""
    return step_of(cache_name)


def _window_cache(layer: Any) -> Cache:
    return Cache(layer.kv_cache, "deepseek_v4", device_fp8())


def _compressed_cache(layer: Any) -> Cache:
    """vLLM's compressor writes OCP codes on every GPU."""
    return Cache(layer.kv_cache, "deepseek_v4", "fp8_e4m3")


def _key_cache(layer: Any) -> Cache:
    return Cache(layer.kv_cache, "indexer", device_fp8())


def _compress(
    compressor: Any, projected: Tensor, cos_sin: Tensor, cache: Cache, **options: Any
) -> None:
    states = compressor.state_cache
    step = _step_of(states.prefix)
    values, gates = projected[: step.num_actual_tokens].chunk(2, -1)
    value_states, gate_states = states.kv_cache.chunk(2, -1)
    hipkv.compress(
        values,
        step.positions,
        compressor.compress_ratio,
        gates=gates,
        gate_bias=compressor.ape,
        overlap=compressor.overlap,
        value_states=value_states,
        gate_states=gate_states,
        state_slots=slots_of(states.prefix)[: len(values)],
        state_table=step.table,
        requests=step.requests,
        # So few tokens after a prefix hit end no group, and so read no other request's states.
        decode=step.most_rows < INDEXED_RATIO,
        norm=Norm("rms", compressor.norm.weight, compressor.rms_norm_eps),
        rotation=Rotation("adjacent", step.positions, cos_sin, turns_last=True),
        round_rotated=True,
        cache=cache,
        slots=_step_of(compressor.k_cache_prefix).latest,
        launch=scratch.launch,
        **options,
    )


class _Indexer(DeepseekV4Indexer):
    def _get_attn_cls(self) -> type:
        """vLLM's own would ask for DeepGEMM or AITER as it is built. This one is never called."""
        return nn.Identity


class Attention(_Base):
    backend_cls, swa_backend_cls = CompressedBackend, WindowBackend

    def __init__(self, vllm_config: Any, **options: Any) -> None:
        super().__init__(vllm_config, **options)
        self.is_batch_invariant = envs.VLLM_BATCH_INVARIANT
        if _IS_AMD:  # its projections overlap only within its own forward pass
            self.aux_stream_list = None
        rows, device = self.max_num_batched_tokens, self.attn_sink.device
        keys, needed = 0, 0
        if self.compressor is not None:
            use_backend(self.compressor.state_cache, StateBackend)
            keys = most_keys(self.max_model_len, self.compress_ratio)
        if (indexer := self.indexer) is not None:
            use_backend(indexer.compressor.state_cache, StateBackend)
            use_backend(indexer.k_cache, CompressedBackend)
            needed = selection_bytes(rows, indexer.n_head, indexer.topk_tokens, keys)
            keys = indexer.topk_tokens
            self.slots = scratch.reserve("slots", rows * keys, torch.int32, device).view(rows, keys)
        widths = self.nope_head_dim, self.rope_head_dim
        attending = attention_bytes(rows, self.n_local_heads, self.window_size + keys, *widths)
        scratch.reserve_workspace(max(needed, attending), device)

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    def _get_indexer_cls(self, vllm_config: Any) -> type:
        return _Indexer

    def forward(self, positions: Tensor, hidden_states: Tensor, unused: None = None) -> Tensor:
        latents, projected, index_projected, weights = self._run_parallel_input_projections(
            hidden_states
        )
        q_latent, q_scale, row = self._split_qkv_and_norm(latents)
        q = self._wq_b_proj(q_latent, q_scale).view(-1, self.n_local_heads, self.head_dim)
        rotation = Rotation("adjacent", positions, self.rotary_emb.cos_sin_cache, turns_last=True)
        window = self.swa_cache_layer
        if _step_of(window.prefix) is not None:
            slots = slots_of(window.prefix)[: len(q)]
            write_window(mla_cache(window, _window_cache), slots, row, q, rotation, self.eps)
        query = None
        if (indexer := self.indexer) is not None:
            query, weights = hipkv.indexer_quantize(
                indexer._wq_b_proj(q_latent, q_scale).view(-1, indexer.n_head, indexer.head_dim),
                weights,
                dtype=device_fp8(),
                scaling=KEY_SCALING,
                weight_factor=indexer.softmax_scale * indexer.n_head**-0.5,
                rotation=rotation,
                launch=scratch.launch,
            )
        out = torch.empty_like(q)
        self._attend(q, projected, index_projected, query, weights, out)
        output: Tensor = self._o_proj(out, positions)
        return output

    # A piecewise graph calls this anew in each step, when the step's requests are known.
    @eager_break_during_capture
    def _attend(
        self, q: Tensor, projected: Any, index_projected: Any, query: Any, weights: Any, out: Tensor
    ) -> None:
        step = _step_of(self.swa_cache_layer.prefix)
        if step is None:  # vLLM is measuring its memory
            out.zero_()
            return
        rows, cos_sin = step.num_actual_tokens, self.rotary_emb.cos_sin_cache
        compressed = None
        if self.compressor is not None:
            cache = mla_cache(self, _compressed_cache)
            _compress(self.compressor, projected, cos_sin, cache)
            if self.indexer is None:
                compressed = self._all_rows(cache)
            else:
                compressed = self._chosen_rows(cache, index_projected, query, weights)
        # vLLM's other projections undo RoPE themselves, as they quantise their input.
        undoes_rope = _IS_AMD and self._wo_a_fp8_weight is None
        hipkv.sparse_mla(
            q[:rows],
            Keys(mla_cache(self.swa_cache_layer, _window_cache), step.listed),
            self.scale,
            extra_keys=compressed,
            sinks=self.attn_sink,
            inverse_rotation=Rotation("adjacent", step.positions, cos_sin) if undoes_rope else None,
            out=out[:rows],
            batch_invariant=self.is_batch_invariant,
            splits=1 if compressed is None else 0,  # a window is too short to pay for a merge
            launch=scratch.launch,
        )

    def _all_rows(self, cache: Cache) -> Keys:
        step = _step_of(self.prefix)
        width = most_keys(step.longest, self.compress_ratio)
        return Keys(cache, step.listed[:, :width], step.counts)

    def _chosen_rows(self, cache: Cache, projected: Tensor, query: Tensor, weights: Tensor) -> Keys:
        """This first caches the indexer's keys."""
        indexer, step = self.indexer, _step_of(self.indexer.k_cache.prefix)
        rows, cos_sin = step.num_actual_tokens, self.rotary_emb.cos_sin_cache
        key_cache = mla_cache(indexer.k_cache, _key_cache)
        _compress(indexer.compressor, projected, cos_sin, key_cache, scaling=KEY_SCALING)
        keys = IndexerKeys(
            key_cache,
            step.table,
            positions=step.positions,
            requests=step.requests,
            pool_size=INDEXED_RATIO,
        )
        hipkv.select(
            query[:rows],
            weights[:rows],
            keys,
            indexer.topk_tokens,
            _step_of(self.prefix).table,
            max_keys=most_keys(step.longest, INDEXED_RATIO),
            keep_pools=True,
            slots=self.slots[:rows],
            tokens=self.topk_indices_buffer[:rows],
            launch=scratch.launch,
        )
        return Keys(cache, self.slots[:rows])


if _IS_AMD:
    replace_class(_model, "DeepseekV4ROCMAiterMLAAttention", Attention)
else:
    replace_class(_model, "_select_dsv4_attn_cls", lambda config: Attention)
ForCausalLM = _model.DeepseekV4ForCausalLM
MTP = importlib.import_module(f"{_package}.mtp").DeepSeekV4MTP
