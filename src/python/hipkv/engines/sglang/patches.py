"""What hipkv replaces or extends in SGLang 1.0.1."""

import functools
from collections.abc import Callable
from typing import Any

from sglang.kernels.ops.kvcache import dsa_index_k_cache
from sglang.srt.mem_cache import index_key_cache
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .._common import SHUFFLES_KEYS, refuse
from . import attention, backends, config, gfx950, indexer, layer

_ARGUMENTS = "sglang.srt.arg_groups"
_BACKEND = "sglang.srt.layers.attention.dsa_backend.DeepseekSparseAttnBackend"
_DSA = "sglang.srt.layers.attention.dsa"
_DRAFTS = "sglang.srt.speculative.draft_utils.DraftBackendFactory"
_GRAPHS = "sglang.srt.layers.attention.graph_variants"
_INDEXER = f"{_DSA}.dsa_indexer.Indexer"
_KPOOL_INDEXER = f"{_DSA}.dsa_indexer_kpool.IndexerKPool"
_LAYER = "sglang.srt.models.deepseek_v2.DeepseekV2AttentionMLA"
_POOL = "sglang.srt.mem_cache.memory_pool.MLATokenToKVPool"
_PREFILL = "sglang.kernels.ops.attention.dsa.triton_sparse_mla"
_V4_COMPRESSOR = "sglang.srt.layers.attention.dsv4.compressor.Compressor"
_V4_INDEXER = "sglang.srt.layers.attention.dsv4.indexer.C4Indexer"
_V4_LAYER = "sglang.srt.models.deepseek_v4.MQALayer"
_V4_POOLS = "sglang.srt.mem_cache.deepseek_v4_memory_pool"
_V4_POOL = f"{_V4_POOLS}.DeepSeekV4TokenToKVPool"

_Hooks = dict[HookType, dict[str, Callable[..., Any]]]


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *arguments, **options: answer


@functools.cache
def _patch_deepseek_v4() -> None:
    from . import deepseek_v4, deepseek_v4_caches

    around = {f"{_V4_LAYER}.__init__": deepseek_v4.build}
    replaced: dict[str, Callable[..., Any]] = {
        f"{_V4_LAYER}.forward": deepseek_v4.forward,
        f"{_V4_INDEXER}.forward": deepseek_v4.choose,
        f"{_V4_POOLS}.select_dsv4_kv_layout": deepseek_v4_caches.choose_layouts,
        # hipkv takes the bias as the checkpoint has it, and never reads a rejected draft's state.
        f"{_V4_COMPRESSOR}._apply_ape_hotfix": _always(None),
        f"{_V4_POOL}.clear_unaccepted_c128_draft_states": _always(None),
        # One graph serves V4.1 at every length.
        f"{_GRAPHS}.create_dsv41_candidate_graph_variants": _always(None),
    }
    _apply({HookType.AROUND: around, HookType.REPLACE: replaced})


def _before_building(model_config: Any, *arguments: Any, **options: Any) -> None:
    """V4's modules import many kernels, on which no other model should depend."""
    if model_config.hf_config.architectures[0].startswith(config.V4_MODEL):  # or its draft model
        _patch_deepseek_v4()


_HOOKS: _Hooks = {
    HookType.BEFORE: {"sglang.srt.model_loader.loader._initialize_model": _before_building},
    HookType.AROUND: {
        f"{_ARGUMENTS}.model_hook.handle_model_specific_adjustments": config.adopt_arguments,
        f"{_INDEXER}.__init__": indexer.build,
        f"{_KPOOL_INDEXER}.__init__": indexer.build,
        f"{_BACKEND}.__init__": attention.build_backend,
        f"{_BACKEND}.forward_decode": attention.write_and_attend,
        f"{_BACKEND}.forward_extend": attention.write_and_attend,
        f"{_LAYER}.__init__": layer.build,
        f"{_LAYER}.forward_absorb_prepare": layer.prepare,
        f"{_LAYER}.forward_absorb_rocm_prepare": layer.prepare,
        f"{_LAYER}._skip_rope_for_dsa_tilelang_fused": gfx950.writes_with_aiter,
        f"{_DRAFTS}._create_backend": backends.build_draft_backend,
    },
    HookType.REPLACE: {
        f"{_ARGUMENTS}.overrides._dsa_split_backend_resolution": config.choose_backends,
        f"{_INDEXER}.forward": indexer.forward,
        f"{_INDEXER}.forward_k_only": indexer.cache_keys,
        f"{_KPOOL_INDEXER}.forward": indexer.forward,
        f"{_KPOOL_INDEXER}.forward_k_only": indexer.cache_keys,
        f"{_LAYER}._fuse_rope_for_trtllm_mla": layer.leaves_rope_to_backend,
        f"{_POOL}._write_mla_kv_buffer": attention.write_rows,
        f"{_BACKEND}._forward_triton_decode": attention.decode,
        f"{_PREFILL}.triton_sparse_mla_fwd": attention.prefill,
        f"{_BACKEND}._forward_triton_dcp": attention.attend_to_own_keys,
        f"{_LAYER}._dcp_lse_base_on_e": _always(True),
        # Without AITER, SGLang would fall back on pages of one token, which cannot hold pools.
        f"{_DSA}.utils.aiter_can_use_preshuffle_paged_mqa": _always(SHUFFLES_KEYS),
        # hipkv's attention takes kpool's tail, and its indexer needs no plans.
        f"{_BACKEND}._check_kpool_tail_backend": _always(None),
        f"{_BACKEND}._init_kpool_metadata": lambda backend, metadata, *_, **__: metadata,
        f"{_BACKEND}._init_kpool_metadata_capture": lambda backend, metadata, *_, **__: metadata,
        f"{_BACKEND}._update_kpool_metadata_replay": _always(None),
        f"{_BACKEND}._update_kpool_metadata_from_precomputed": _always(None),
        # Each of these would pass hipkv by for a kernel of AITER's or SGLang's, or round the query.
        f"{_BACKEND}.init_dcp_prefill_crossover": _always(None),
        f"{_LAYER}._dcp_asm_mla_eligible": _always(False),
        f"{_LAYER}._dcp_q_gather_dtype": _always(None),
    },
}


def _apply(hooks: _Hooks) -> None:
    for kind, targets in hooks.items():
        for target, hook in targets.items():
            HookRegistry.register(target, hook, kind)
    # SGLang only logs a hook that fails, and would go on with the others.
    HookRegistry.apply_hooks()
    if missing := [t for each in hooks.values() for t in each if t not in HookRegistry._patched]:
        raise refuse(f"an SGLang in which {missing[0]} cannot be replaced")


def apply_patches() -> None:
    # These move the indexer's keys, and asked about their layout when they were imported.
    index_key_cache._use_aiter_preshuffle = dsa_index_k_cache._use_aiter_preshuffle = SHUFFLES_KEYS
    backends.register_backends()
    _apply(_HOOKS)
