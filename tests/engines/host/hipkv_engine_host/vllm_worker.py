"""vLLM's CPU worker, less the calls that need its C++ for CPUs, or a GPU."""

import contextlib
import itertools

import torch
from torch.nn.functional import rms_norm
from vllm import _custom_ops
from vllm.model_executor.layers.attention import mla_attention
from vllm.models.deepseek_v32.common import kernels
from vllm.platforms import current_platform
from vllm.v1.attention.ops import dcp
from vllm.v1.attention.ops.merge_attn_states import _merge_attn_states_torch
from vllm.v1.worker import cpu_worker, gpu_worker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from .experts import silent_experts
from .faults import plant_fault
from .linear_attention import silent_linear_attention
from .vllm_deepseek_v4 import adapt_deepseek_v4, adapt_deepseek_v41


def fused_eh_norm(positions, embeddings, hidden, embedding_weight, hidden_weight, epsilon):
    """The input of a draft layer. Triton's interpreter cannot run vLLM's kernel in bf16."""
    parts = (embeddings * (positions != 0)[:, None], embedding_weight), (hidden, hidden_weight)
    return torch.cat([rms_norm(x, weight.shape, weight, epsilon) for x, weight in parts], 1)


def gather_context(src_cache, dst, block_table, cu_seq_lens, seq_starts, scale=1, **unused):
    """For unabsorbed prefill. Not hipkv's gather, so it shows that the bytes are vLLM's."""
    if src_cache.dtype.itemsize == 1:
        src_cache = src_cache.view(current_platform.fp8_dtype()).float() * scale
    for request, (first, end) in enumerate(itertools.pairwise(cu_seq_lens.tolist())):
        rows = src_cache[block_table[request].long()].flatten(0, 1)
        dst[first:end] = rows[seq_starts[request] :][: end - first]


def adapt_glm4_moe_lite():
    from vllm.model_executor.models.glm4_moe_lite import Glm4MoeLite

    Glm4MoeLite.forward = silent_experts


def adapt_glm5_next():
    from vllm.model_executor.layers.mhc import MHCFusedPostPreOp, MHCPreOp
    from vllm.models.glm5next.common.kda import Glm5NextLinearAttention

    Glm5NextLinearAttention.forward = silent_linear_attention
    # Their native methods leave out a norm. Those for ROCm add it, in PyTorch.
    for operation in (MHCPreOp, MHCFusedPostPreOp):
        operation.dispatch_forward = lambda self, *arguments, **options: self.forward_hip


class Worker(cpu_worker.CPUWorker):
    def __init__(self, *arguments, **options):
        gpu_worker.Worker.__init__(self, *arguments, **options)
        self.parallel_config.disable_custom_all_reduce = True
        torch.accelerator.empty_host_cache = lambda: None
        kernels.fused_eh_norm = fused_eh_norm
        _custom_ops.gather_and_maybe_dequant_cache = _custom_ops.cp_gather_cache = gather_context
        mla_attention.merge_attn_states = _merge_attn_states_torch
        # Triton's interpreter lacks this attribute, and cannot run the warm-up's random sampling.
        dcp._CORRECT_ATTN_CP_OUT_KERNEL.kernel.constexprs = []
        GPUModelRunner._dummy_sampler_run = lambda *arguments, **options: None
        if self.model_config.architecture.startswith("Glm4MoeLite"):
            adapt_glm4_moe_lite()
        if self.model_config.architecture.startswith("Glm5Next"):
            adapt_glm5_next()
        if self.model_config.architecture.startswith("DeepseekV4"):
            adapt_deepseek_v4()
        if self.model_config.architecture.startswith("DeepseekV41"):
            adapt_deepseek_v41()
        plant_fault()

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def shutdown(self):
        pass
