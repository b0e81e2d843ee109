"""vLLM's CPU platform, less its limits for MLA and the C++ that its CUDA wheel lacks."""

import os
from types import SimpleNamespace

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform, PlatformEnum

import hipkv

# DeepSeek-V4's AMD model asks for this as it is imported.
torch.cuda.get_device_properties = lambda device: SimpleNamespace(
    gcnArchName=hipkv.device_info().architecture
)


class EmulatorPlatform(CpuPlatform):
    _enum = PlatformEnum.OOT
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        if selected_backend is None:
            raise NotImplementedError("vLLM has no attention of its own for this CPU")
        return selected_backend.get_path()

    @classmethod
    def get_device_communicator_cls(cls):
        return Platform.get_device_communicator_cls()

    @classmethod
    def fp8_dtype(cls):
        is_fnuz = hipkv.device_info().fp8_dtype == "fp8_e4m3_fnuz"
        return torch.float8_e4m3fnuz if is_fnuz else torch.float8_e4m3fn

    @classmethod
    def check_and_update_config(cls, config):
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
        config.parallel_config.worker_cls = "hipkv_engine_host.vllm_worker.Worker"
        config.scheduler_config.async_scheduling = False
        compilation = config.compilation_config
        compilation.cudagraph_capture_sizes, compilation.compile_sizes = [], []
        compilation.pass_config.fuse_norm_quant = compilation.pass_config.fuse_act_quant = False
        config.kernel_config.enable_jit_warmup = False
