"""Answers the questions that SGLang would put to a GPU, and selects its ROCm model code."""

import os

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .faults import plant_fault


def rope_of_any_kind(*arguments, device=None, **options):
    from sglang.srt.layers.rotary_embedding.factory import get_rope

    return get_rope(*arguments, **options)


def plain_row_width(model_config, kv_cache_dtype):
    return model_config.kv_lora_rank + model_config.qk_rope_head_dim


def lengths_of_rows(new_tokens, lengths, *sizes):
    return torch.cat(
        [torch.arange(end - new, end) + 1 for new, end in zip(new_tokens, lengths, strict=True)]
    ).int()


def activate():
    torch.cuda.get_device_capability = lambda device=None: (9, 4)
    torch.cuda.synchronize = lambda device=None: None
    hooks = {
        "layers.attention.dsa_backend.seqlens_expand_triton": lengths_of_rows,
        "layers.rotary_embedding.factory.get_rope_wrapper": rope_of_any_kind,
        # SGLang gives every draft layer experts, and the small models have none.
        "models.deepseek_v2.DeepseekV2DecoderLayer._is_layer_sparse": lambda *_, **__: False,
    }
    # SGLang's fp8 rows are plain on ROCm, and have 656 bytes elsewhere.
    if os.environ.get("FP8_ROWS") != "656":
        hooks["mem_cache.kv_cache_configurator.calculate_mla_kv_cache_dim"] = plain_row_width
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.REPLACE)

    from sglang.kernels.ops.speculative import spec_tree
    from sglang.srt.models.deepseek_common import attention_backend_handler

    spec_tree._is_xpu = True  # which selects its Triton kernels
    attention_backend_handler._is_hip = True
    plant_fault()
