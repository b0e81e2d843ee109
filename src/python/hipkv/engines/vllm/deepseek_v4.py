"""DeepSeek-V4: vLLM 0.35.0's model and projections for this platform, with hipkv between them."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.models.deepseek_v4.attention import DeepseekV4Indexer

import hipkv
from hipkv import Cache, Keys, Norm, Rotation

from .._common import INDEXED_RATIO, KEY_SCALING, most_keys, scratch, selection_bytes
from .caches import device_fp8, mla_cache
from .deepseek_v4_backend import CompressedBackend, StateBackend
from .deepseek_v4_layer import IS_AMD, WindowedLayer, cache_step, compressed_cache
from .layer import slots_of
from .patches import replace_class, use_backend

_package = f"vllm.models.deepseek_v4.{'amd' if IS_AMD else 'nvidia'}"
_model = importlib.import_module(f"{_package}.model")
_Base: Any = (
    _model.DeepseekV4ROCMAiterMLAAttention if IS_AMD else _model.DeepseekV4FlashMLAAttention
)


def _key_cache(layer: Any) -> Cache:
    return Cache(layer.kv_cache, "indexer", device_fp8())


def _compress(
    compressor: Any, projected: Tensor, cos_sin: Tensor, cache: Cache, **options: Any
) -> None:
    states = compressor.state_cache
    step = cache_step(states.prefix)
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
        slots=cache_step(compressor.k_cache_prefix).latest,
        launch=scratch.launch,
        **options,
    )


class _Indexer(DeepseekV4Indexer):
    def _get_attn_cls(self) -> type:
        """vLLM's own would ask for DeepGEMM or AITER as it is built. This one is never called."""
        return nn.Identity


class Attention(WindowedLayer, _Base):
    backend_cls = CompressedBackend

    def __init__(self, vllm_config: Any, **options: Any) -> None:
        super().__init__(vllm_config, **options)
        rows, keys, needed = self.max_num_batched_tokens, 0, 0
        if self.compressor is not None:
            use_backend(self.compressor.state_cache, StateBackend)
            keys = most_keys(self.max_model_len, self.compress_ratio)
        if (indexer := self.indexer) is not None:
            use_backend(indexer.compressor.state_cache, StateBackend)
            use_backend(indexer.k_cache, CompressedBackend)
            needed = selection_bytes(rows, indexer.n_head, indexer.topk_tokens, keys)
            keys = indexer.topk_tokens
            self.reserve_slots(keys)
        self.reserve_workspace(keys, needed)

    def _get_indexer_cls(self, vllm_config: Any) -> type:
        return _Indexer

    def forward(self, positions: Tensor, hidden_states: Tensor, unused: None = None) -> Tensor:
        latents, projected, index_projected, weights = self._run_parallel_input_projections(
            hidden_states
        )
        q, query = self.prepare(latents, positions, self.eps)
        if query is not None:
            query, weights = self.quantize(
                query, weights, positions, dtype=device_fp8(), scaling=KEY_SCALING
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
        if cache_step(self.swa_cache_layer.prefix) is None:  # vLLM is measuring its memory
            out.zero_()
            return
        compressed = None
        if self.compressor is not None:
            cache = mla_cache(self, compressed_cache)
            _compress(self.compressor, projected, self.rotary_emb.cos_sin_cache, cache)
            if self.indexer is None:
                compressed = self._all_rows(cache)
            else:
                compressed = self._chosen_rows(cache, index_projected, query, weights)
        # vLLM's other projections undo RoPE themselves, as they quantise their input.
        self.attend(q, compressed, out, undoes_rope=IS_AMD and self._wo_a_fp8_weight is None)

    def _all_rows(self, cache: Cache) -> Keys:
        step = cache_step(self.prefix)
        width = most_keys(step.longest, self.compress_ratio)
        return Keys(cache, step.listed[:, :width], step.counts)

    def _chosen_rows(self, cache: Cache, projected: Tensor, query: Tensor, weights: Tensor) -> Keys:
        """This first caches the indexer's keys."""
        indexer, step, cos_sin = (
            self.indexer,
            cache_step(self.prefix),
            self.rotary_emb.cos_sin_cache,
        )
        key_cache = mla_cache(indexer.k_cache, _key_cache)
        _compress(indexer.compressor, projected, cos_sin, key_cache, scaling=KEY_SCALING)
        rows = step.num_actual_tokens
        hipkv.select(
            query[:rows],
            weights[:rows],
            self.indexer_keys(key_cache),
            indexer.topk_tokens,
            step.table,
            max_keys=most_keys(step.longest, INDEXED_RATIO),
            keep_pools=True,
            slots=self.slots[:rows],
            tokens=self.topk_indices_buffer[:rows],
            launch=scratch.launch,
        )
        return Keys(cache, self.slots[:rows])


if IS_AMD:
    replace_class(_model, "DeepseekV4ROCMAiterMLAAttention", Attention)
else:
    replace_class(_model, "_select_dsv4_attn_cls", lambda config: Attention)
ForCausalLM = _model.DeepseekV4ForCausalLM
MTP = importlib.import_module(f"{_package}.mtp").DeepSeekV4MTP
