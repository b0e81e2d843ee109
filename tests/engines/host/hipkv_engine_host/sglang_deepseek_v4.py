"""Runs SGLang's DeepSeek-V4 on a CPU, with PyTorch for the parts that are not hipkv's business."""

import functools
import os

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend

from .experts import silent_experts


def mix_before(layer, streams, weight, scale, base, **unused):
    from sglang.kernels.ops.layernorm.mhc import _mhc_pre_torch

    constants = layer.rms_norm_eps, layer.hc_eps, layer.hc_eps, 2.0, layer.hc_sinkhorn_iters
    after, across, mixed = _mhc_pre_torch(streams, weight, scale, base, *constants)
    return mixed, after.squeeze(-1), across, False


def split_gates(logits, scale, base, count, rounds, epsilon):
    logits = logits * scale.repeat_interleave(torch.tensor([count, count, count**2])) + base
    before, after, across = logits.tensor_split([count, 2 * count], -1)
    across = across.unflatten(-1, (count, count)).softmax(-1) + epsilon
    for step in range(2 * rounds - 1):
        across = across / (across.sum(step % 2 - 2, keepdim=True) + epsilon)
    return before.sigmoid() + epsilon, 2 * after.sigmoid(), across


def collapse_streams(streams, shares, count, dtype):
    return (shares[..., None] * streams.unflatten(1, (count, -1))).sum(1).to(dtype)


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
    from sglang.kernels.ops.layernorm import mhc, mhc_head
    from sglang.srt.mem_cache import deepseek_v4_memory_pool, kv_cache_configurator
    from sglang.srt.models import deepseek_v2, deepseek_v4

    # SGLang builds this model's pools only for its own platforms, but they are plain tensors.
    kv_cache_configurator.reject_out_of_tree_path = lambda *arguments, **options: None
    deepseek_v2.DeepseekV2MoE.forward = silent_experts
    deepseek_v4.DeepseekV4DecoderLayerBase.hc_pre = mix_before
    deepseek_v4.should_async_load = lambda weight: False  # new threads fail in a forked PyTorch
    torch.cpu.empty_cache = lambda: None
    mhc.hc_split_sinkhorn, mhc.mhc_combine = split_gates, collapse_streams
    # On ROCm, V4.1's keys have two buffers.
    deepseek_v4_memory_pool._is_hip = not os.environ.get("ONE_KEY_BUFFER")
    mhc_head.fused_hc_head = deepseek_v4.hc_head_torch
    torch.nn.modules.module.register_module_forward_hook(check_rows, with_kwargs=True)
