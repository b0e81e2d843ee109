"""Runs SGLang's DeepSeek-V4 on a CPU, with PyTorch for the parts that are not hipkv's business."""

import functools

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend

from .experts import silent_experts


def mix_before(layer, streams, weight, scale, base, **unused):
    from sglang.kernels.ops.layernorm.mhc import _mhc_pre_torch

    constants = layer.rms_norm_eps, layer.hc_eps, layer.hc_eps, 2.0, layer.hc_sinkhorn_iters
    after, across, mixed = _mhc_pre_torch(streams, weight, scale, base, *constants)
    return mixed, after.squeeze(-1), across, False


def check_rows(module, arguments, keywords, result):
    """hipkv finds each row's position and slot anew. No logprob would show a draft's wrong ones."""
    if type(module).__name__ == "MQALayer" and len(keywords["x"]):
        backend, slots = get_attn_backend(), keywords["forward_batch"].out_cache_loc
        (live,) = slots.nonzero().T
        window_slots = backend.token_to_kv_pool.translate_loc_from_full_to_swa(slots[live])
        assert backend.rows.positions[live].tolist() == keywords["positions"][live].tolist()
        assert backend.rows.window_slots[live].tolist() == window_slots.tolist()


@functools.cache
def adapt_deepseek_v4():
    from sglang.kernels.ops.layernorm import mhc_head
    from sglang.srt.mem_cache import kv_cache_configurator
    from sglang.srt.models import deepseek_v2, deepseek_v4

    # SGLang builds this model's pools only for its own platforms, but they are plain tensors.
    kv_cache_configurator.reject_out_of_tree_path = lambda *arguments, **options: None
    deepseek_v2.DeepseekV2MoE.forward = silent_experts
    deepseek_v4.DeepseekV4DecoderLayerBase.hc_pre = mix_before
    deepseek_v4.should_async_load = lambda weight: False  # new threads fail in a forked PyTorch
    torch.cpu.empty_cache = lambda: None
    mhc_head.fused_hc_head = deepseek_v4.hc_head_torch
    torch.nn.modules.module.register_module_forward_hook(check_rows, with_kwargs=True)
