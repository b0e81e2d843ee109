"""Answers the questions that SGLang would put to a GPU, and selects its ROCm model code."""

import os
import time
from pathlib import Path

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .experts import silent_experts
from .faults import plant_fault
from .linear_attention import silent_linear_attention
from .sglang_deepseek_v4 import adapt_deepseek_v4


def leave_attention_unset(server_args):
    from sglang.srt.arg_groups.model_hook import declare_resolution

    declare_resolution(server_args, "emulator", sampling_backend="pytorch")


def leave_heads_unpadded(config, *sizes):
    """On a CPU, SGLang would give DeepSeek-V4 a head of keys for each rank."""
    return config


def rope_of_any_kind(*arguments, device=None, **options):
    from sglang.srt.layers.rotary_embedding.factory import get_rope

    return get_rope(*arguments, **options)


def plain_row_width(model_config, kv_cache_dtype):
    return model_config.kv_lora_rank + model_config.qk_rope_head_dim


def lengths_of_rows(new_tokens, lengths, *sizes):
    return torch.cat(
        [torch.arange(end - new, end) + 1 for new, end in zip(new_tokens, lengths, strict=True)]
    ).int()


def silu_and_mul_clamp(both, output, limit):
    gate, up = both.float().chunk(2, -1)
    output.copy_(torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))


def collective(method):
    from sglang.srt.distributed.parallel_state import _groups

    return lambda *tensors, group_name: getattr(_groups[group_name](), method)(*tensors)


def report_unfused_launches(result, layer):
    print("watching for unfused launches", flush=True)
    for name in ("rotary_emb", "kv_a_layernorm"):
        if (module := getattr(layer, name)) is not None:
            module.register_forward_hook(lambda *_, n=name: print(f"unfused: {n}", flush=True))


def adapt_model(result, config):
    if "DeepseekV4" in result[1]:
        adapt_deepseek_v4()


def delay_later_ranks(save):
    def delayed(value, path):
        if torch.distributed.get_rank():
            Path(path).touch()
            time.sleep(3)
        save(value, path)

    return delayed


def activate():
    os.environ["SGLANG_OPT_USE_TILELANG_MHC_PRE"] = "0"
    os.environ["SGLANG_OPT_USE_TILELANG_MHC_POST"] = "0"
    torch.cuda.get_device_capability = lambda device=None: (9, 4)
    torch.cuda.synchronize = lambda device=None: None
    torch.Tensor.pin_memory = lambda tensor: tensor
    hooks = {
        "arg_groups.platform_hook.handle_cpu_backends": leave_attention_unset,
        "configs.update_config.adjust_config_with_unaligned_cpu_tp": leave_heads_unpadded,
        "layers.attention.dsa_backend.seqlens_expand_triton": lengths_of_rows,
        "layers.rotary_embedding.factory.get_rope_wrapper": rope_of_any_kind,
        "models.deepseek_v2.silu_and_mul_clamp": silu_and_mul_clamp,
        "models.glm4_moe_lite.Glm4MoeLiteSparseMoeBlock.forward": silent_experts,
        "models.glm5_next.Glm5NextLinearAttention.forward": silent_linear_attention,
        "speculative.spec_utils.commit_mamba_states_after_verify": lambda *_, **__: None,
    }
    # SGLang's fp8 rows are plain on ROCm, and have scales elsewhere.
    if not os.environ.get("FP8_SCALES"):
        hooks["mem_cache.kv_cache_configurator.calculate_mla_kv_cache_dim"] = plain_row_width
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.REPLACE)
    # Not `__init__`, since SGLang ignores a hook on what the plug-in has already patched.
    built = "sglang.srt.models.deepseek_v2.DeepseekV2AttentionMLA.init_mla_forward"
    HookRegistry.register(built, report_unfused_launches, HookType.AFTER)
    found = "sglang.srt.model_loader.utils.get_model_architecture"
    HookRegistry.register(found, adapt_model, HookType.AFTER)

    from sglang.kernels.ops.speculative import spec_tree
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.attention import dsa_backend
    from sglang.srt.mem_cache import memory_pool
    from sglang.srt.models.deepseek_common import attention_backend_handler, deepseek_weight_loader

    deepseek_weight_loader.should_async_load = lambda weight: False  # threads race after a fork
    spec_tree._is_xpu = True  # which selects its Triton kernels
    attention_backend_handler._is_hip = dsa_backend._is_hip = memory_pool._is_hip = True
    parallel_state.is_hip = lambda: True
    parallel_state.reg_all_gather_into_tensor = collective("_all_gather_into_tensor")
    parallel_state.reg_reduce_scatter_tensor = collective("_reduce_scatter_tensor")
    parallel_state.inplace_all_reduce = collective("_all_reduce_in_place")
    if os.environ.get("SLOW_RANKS"):
        torch.save = delay_later_ranks(torch.save)
    if os.environ.get("AS_GFX950"):
        from . import sglang_gfx950

        sglang_gfx950.activate()
    plant_fault()
