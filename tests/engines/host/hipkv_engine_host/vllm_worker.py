"""vLLM's CPU worker, less the calls that need its C++ for CPUs, or a GPU."""

import contextlib

import torch
from torch.nn.functional import rms_norm
from vllm.models.deepseek_v32.common import kernels
from vllm.v1.worker import cpu_worker, gpu_worker

from .faults import plant_fault
from .linear_attention import silent_linear_attention


def fused_eh_norm(positions, embeddings, hidden, embedding_weight, hidden_weight, epsilon):
    """The input of a draft layer. Triton's interpreter cannot run vLLM's kernel in bf16."""
    parts = (embeddings * (positions != 0)[:, None], embedding_weight), (hidden, hidden_weight)
    return torch.cat([rms_norm(x, weight.shape, weight, epsilon) for x, weight in parts], 1)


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
        if self.model_config.architecture.startswith("Glm5Next"):
            adapt_glm5_next()
        plant_fault()

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def shutdown(self):
        pass
