"""What hipkv replaces or extends in SGLang 1.0.1."""

from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .._common import refuse
from . import attention, config, indexer

_ARGUMENTS = "sglang.srt.arg_groups"
_BACKEND = "sglang.srt.layers.attention.dsa_backend.DeepseekSparseAttnBackend"
_INDEXER = "sglang.srt.layers.attention.dsa.dsa_indexer.Indexer"
_POOL = "sglang.srt.mem_cache.memory_pool.MLATokenToKVPool"
_PREFILL = "sglang.kernels.ops.attention.dsa.triton_sparse_mla"

_HOOKS: dict[HookType, dict[str, Callable[..., Any]]] = {
    HookType.AROUND: {
        f"{_ARGUMENTS}.model_hook.handle_model_specific_adjustments": config.adopt_arguments,
        f"{_INDEXER}.__init__": indexer.build,
        f"{_BACKEND}.__init__": attention.build_backend,
    },
    HookType.REPLACE: {
        f"{_ARGUMENTS}.overrides._dsa_split_backend_resolution": config.choose_backends,
        f"{_INDEXER}.forward": indexer.forward,
        f"{_INDEXER}.forward_k_only": indexer.cache_keys,
        f"{_POOL}._write_mla_kv_buffer": attention.write_rows,
        f"{_BACKEND}._forward_triton_decode": attention.decode,
        f"{_PREFILL}.triton_sparse_mla_fwd": attention.prefill,
    },
}


def apply_patches() -> None:
    for kind, hooks in _HOOKS.items():
        for target, hook in hooks.items():
            HookRegistry.register(target, hook, kind)
    # SGLang only logs a hook that fails, and would go on with the others.
    HookRegistry.apply_hooks()
    if missing := [t for hooks in _HOOKS.values() for t in hooks if t not in HookRegistry._patched]:
        raise refuse(f"an SGLang in which {missing[0]} cannot be replaced")
