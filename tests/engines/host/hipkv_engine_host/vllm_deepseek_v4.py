"""PyTorch for the parts of vLLM's DeepSeek-V4 that are not hipkv's business, and need a GPU."""

import torch
from torch.nn.functional import rms_norm

from .experts import silent_experts


def norm(rows, weight, epsilon):
    return rms_norm(rows, weight.shape, weight, epsilon)


def norm_both(first, second, first_weight, second_weight, epsilon):
    return norm(first, first_weight, epsilon), norm(second, second_weight, epsilon)


def norm_draft_inputs(embeddings, positions, hidden, embedding_weight, hidden_weight, epsilon, _):
    embeddings = embeddings * (positions != 0)[:, None]
    return norm_both(embeddings, hidden, embedding_weight, hidden_weight, epsilon)


def mix_streams(operation, streams, weight, scale, base, norm_epsilon, epsilon):
    flat = rms_norm(streams.flatten(1).float(), weight.shape[1:], None, norm_epsilon)
    gates = (flat @ weight.T * scale + base).sigmoid() + epsilon
    return (gates[..., None] * streams).sum(1).to(streams.dtype)


def collapse_streams(streams, shares):
    return (shares[..., None] * streams).sum(1).to(streams.dtype)


def mm(a, b, out_dtype=None):
    return a.to(out_dtype or a.dtype) @ b.to(out_dtype or b.dtype)


def pretend_streams():
    """The model makes these, but on hipkv it never uses them."""
    torch.cuda.Stream = torch.cuda.Event = type("Unused", (), {})


def adapt_deepseek_v4():
    from vllm.model_executor.layers.mhc import HCHeadOp
    from vllm.models.deepseek_v4 import attention
    from vllm.models.deepseek_v4.amd import model, mtp

    pretend_streams()
    torch.mm = mm
    attention.fused_q_kv_rmsnorm = norm_both
    HCHeadOp.forward_native = mix_streams
    model.DeepseekV4MoE.forward = silent_experts
    mtp._FUSED_MTP_INPUT_RMSNORM_KERNEL = norm_draft_inputs
    mtp._MTP_SHARED_HEAD_RMSNORM_KERNEL = norm


def adapt_deepseek_v41():
    from vllm.models.deepseek_v41 import attention

    from hipkv.engines import _deepseek_v41

    _deepseek_v41._MOST_SCORES = 1 << 13  # so that even these prompts need several rounds
    attention.fused_q_kv_rmsnorm = norm_both
    torch.ops.vllm.hc_collapse_triton = collapse_streams
