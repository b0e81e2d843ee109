"""usage: python -m hipkv_engine_host.vllm_rocm ARCHITECTURE MODEL_FOLDER...

Builds each model with vLLM's checks for ROCm true, on a machine that has no AITER.
"""

import sys
import tempfile
from importlib.util import find_spec
from types import SimpleNamespace

import torch
from vllm.platforms import current_platform
from vllm.platforms.interface import PlatformEnum

from .vllm_deepseek_v4 import pretend_streams


def pretend_rocm(architecture):
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(gcnArchName=architecture)
    torch.ops._C.silu_and_mul = torch.ops._C.silu_and_mul_with_clamp = None  # only looked up
    torch._C._accelerator_isAllocatorInitialized = lambda: False
    type(current_platform)._enum = PlatformEnum.ROCM
    assert current_platform.is_rocm() and not find_spec("aiter")


def build(folder):
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.model_executor.model_loader import get_model

    options = {"skip_tokenizer_init": True, "language_model_only": True, "enforce_eager": True}
    arguments = EngineArgs(folder, max_model_len=256, **options)
    config = arguments.create_engine_config()
    pretend_streams()
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as scratch:
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
            distributed.initialize_model_parallel()
        model = get_model(vllm_config=config)
    attentions = {module for module in model.modules() if isinstance(module, MLAAttention)}
    served = {module.sparse.attention for module in model.modules() if hasattr(module, "sparse")}
    served |= {each for each in attentions if type(each).__name__ == "DenseAttention"}
    windowed = {module for module in model.modules() if hasattr(module, "swa_cache_layer")}
    attentions |= windowed
    served |= {each for each in windowed if type(each).__module__.startswith("hipkv")}
    assert served == attentions != set()
    print(f"{type(model).__module__} has hipkv's layers")


if __name__ == "__main__":
    pretend_rocm(sys.argv[1])
    for folder in sys.argv[2:]:
        build(folder)
