"""DeepSeek-V4.1: vLLM 0.35.0's model and projections for this platform, with hipkv between them."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.models.deepseek_v41 import attention

import hipkv
from hipkv import Cache, Keys

from .._common import KEY_SCALING, indexer_cache, most_keys
from .._deepseek_v41 import Choice, Chooser, Query, compress
from .caches import device_fp8, mla_cache
from .deepseek_v4_layer import IS_AMD, WindowedLayer, cache_step, compressed_cache, window_cache
from .deepseek_v41_backend import RingBackend, SharedBackend
from .patches import replace_class, use_backend

_package = f"vllm.models.deepseek_v41.{'amd' if IS_AMD else 'nvidia'}"
_model = importlib.import_module(f"{_package}.model")
_Base: Any = (
    _model.DeepseekV41ROCMAiterMLAAttention if IS_AMD else _model.DeepseekV4FlashMLAAttention
)
_has_528_bytes_by_default = attention._use_v41_mxfp8_kv_record


def _is_mxfp4(config: VllmConfig) -> bool:
    return bool(config.attention_config.indexer_kv_dtype == "mxfp4")


def _quantized_cache(layer: Any) -> Cache:
    """Of 288 bytes, or else of 528."""
    if layer.kv_cache.shape[-1] == hipkv.format_info("deepseek_v41_fp4").row_bytes:
        return Cache(layer.kv_cache, "deepseek_v41_fp4")
    return Cache(layer.kv_cache, "deepseek_v41", "fp8_e4m3")


def _fp8_keys(layer: Any) -> Cache:
    return indexer_cache(layer.kv_cache)


def _mxfp4_keys(layer: Any) -> Cache:
    return Cache(layer.kv_cache, "indexer_mxfp4_shuffled" if IS_AMD else "indexer_mxfp4")


class _Indexer(attention.DeepseekV4Indexer):
    attn_cls = nn.Identity  # vLLM's own would ask for DeepGEMM or AITER. It is never called.


class Attention(WindowedLayer, _Base):
    backend_cls = SharedBackend

    def __init__(self, vllm_config: VllmConfig, **options: Any) -> None:
        # vLLM ties these formats to the GPUs on which its own kernels read them.
        is_fp4 = vllm_config.cache_config.cache_dtype == "nvfp4_ds_mla"
        has_528_bytes = is_fp4 or _has_528_bytes_by_default()
        replace_class(attention, "_use_v41_mxfp8_kv_record", lambda: has_528_bytes)
        super().__init__(vllm_config, **options)
        model, needed = vllm_config.model_config.hf_config, 0
        if self.indexer is not None:
            use_backend(self.indexer.k_cache, SharedBackend)
            sizes = self.max_num_batched_tokens, self.max_model_len
            self.chooser = Chooser(model, self.layer_id, *sizes, self.attn_sink.device)
            needed = self.chooser.workspace_bytes
        self.reserve_slots(model.index_topk)
        self.reserve_workspace(model.index_topk, needed)
        if self.compressor is not None and self.compressor.state_cache is not None:
            use_backend(self.compressor.state_cache, RingBackend)

    def _indexer_cls(self, k_cache: Any) -> type:
        return _Indexer

    @property
    def window(self) -> Cache:
        return mla_cache(self.swa_cache_layer, _quantized_cache if self.kv_mxfp8 else window_cache)

    @property
    def compressed(self) -> Cache:
        writer = self._static_forward_context[self.compressed_cache_prefix]
        return mla_cache(writer, _quantized_cache if self.kv_mxfp8 else compressed_cache)

    @property
    def key_cache(self) -> Cache:
        return mla_cache(
            self.indexer.k_cache, _mxfp4_keys if self.indexer.use_fp4_kv else _fp8_keys
        )

    @property
    def quantizes_output(self) -> bool:
        """On gfx950, vLLM undoes RoPE as it quantises the input of MXFP8 weights."""
        return IS_AMD and _rocm._ON_GFX950 and hasattr(self.wo_a, "weight_scale")

    def forward(self, positions: Tensor, hidden_states: Tensor, unused: None = None) -> Tensor:
        latents, projected, weights = self._run_parallel_input_projections(hidden_states)
        q, query = self.prepare(latents, positions, None)
        scales = None
        if query is not None:
            options: dict[str, Any] = {"dtype": device_fp8(), "scaling": KEY_SCALING}
            if self.indexer.use_fp4_kv:
                scales = query.new_empty(*query.shape[:2], 4, dtype=torch.uint8)
                options = {"out_scales": scales}
            query, weights = self.quantize(query, weights, positions, **options)
        out = torch.empty_like(q)
        self._attend(q, projected, query, weights, scales, out)
        if self.quantizes_output:
            rotated, out = out, self._alloc_attn_out(len(out), out)
            rope = positions, self.rotary_emb.cos_sin_cache, self.rope_head_dim
            _rocm.rocm_inverse_rope_mxfp8_rows(rotated, *rope, out.data, out.scale)
        output: Tensor = self._o_proj(out, positions)
        return output

    # A piecewise graph calls this anew in each step, when the step's requests are known.
    @eager_break_during_capture
    def _attend(
        self, q: Tensor, projected: Any, query: Any, weights: Any, scales: Any, out: Tensor
    ) -> None:
        if cache_step(self.swa_cache_layer.prefix) is None:  # vLLM is measuring its memory
            out.zero_()
            return
        compressed = None
        if self.compress_ratio:
            step = cache_step(self.compressed_cache_prefix)
            rows = step.num_actual_tokens
            if self.compressor is not None:
                self._write_keys(self._write_rows(projected[:rows], step))
            if self.indexer is not None:
                self._choose(Query(query, weights, scales), step)
            compressed = Keys(self.compressed, self.slots[:rows])
        self.attend(q, compressed, out, undoes_rope=IS_AMD and not self.quantizes_output)

    def _compress(self, values: Tensor, step: Any, norm: Any, **options: Any) -> None:
        rotation, weight = self.rotation(step.positions), norm.weight
        compress(
            values, self.compress_ratio, weight, self.eps, rotation, slots=step.latest, **options
        )

    def _write_rows(self, projected: Tensor, step: Any) -> Tensor:
        """Returns the rows before RoPE, each at the last token of its group."""
        values, options = projected, {}
        if (rings := self.compressor.state_cache) is not None:
            values, gates = projected.chunk(2, -1)
            value_states, gate_states = rings.kv_cache.chunk(2, -1)
            options = {"gates": gates, "value_states": value_states, "gate_states": gate_states}
            options["state_slots"] = cache_step(rings.prefix).latest
            options["decode"] = step.most_rows < rings.block_size
        out = torch.empty(values.shape, dtype=torch.bfloat16, device=values.device)
        options |= {"cache": self.compressed, "out": out, "round_rotated": not self.kv_mxfp8}
        self._compress(values, step, self.compressor.norm, **options)
        return out

    def _write_keys(self, rows: Tensor) -> None:
        indexer = self.indexer
        self._compress(
            indexer.wk(rows)[0],
            cache_step(indexer.k_cache.prefix),
            indexer.k_norm,
            cache=self.key_cache,
            round_rotated=True,
            scaling=None if indexer.use_fp4_kv else KEY_SCALING,
        )

    def _choose(self, query: Query, step: Any) -> None:
        rows, blocks = slice(step.num_actual_tokens), self.candidate_block_buffer
        blocks = None if blocks is None else blocks[rows]
        choice = Choice(self.slots[rows], self.topk_indices_buffer[rows], blocks)
        keys, most = self.indexer_keys(self.key_cache), most_keys(step.longest, self.compress_ratio)
        self.chooser.choose(query.rows(rows), keys, step.table, most, choice)


replace_class(_model, "_select_dsv4_attn_cls", lambda config: Attention)
replace_class(attention, "_indexer_uses_fp4", _is_mxfp4)
replace_class(attention, "dsa_indexer_uses_fp4", _is_mxfp4)
if IS_AMD:
    _rocm = importlib.import_module(f"{_package}.rocm")
else:  # it would import CuTe DSL kernels, for backends that are not in use
    replace_class(_model, "records_decode_metadata", lambda config: False)
ForCausalLM = importlib.import_module(f"{_package}.vl_model").DeepseekV41ForCausalLM
