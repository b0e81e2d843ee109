"""Stands in for a GPU: a platform for each engine, and PyTorch for kernels that are not hipkv's."""


def vllm_platform_class():
    return "hipkv_engine_host.vllm_platform.EmulatorPlatform"


def sglang_platform_class():
    return "hipkv_engine_host.sglang_platform.EmulatorPlatform"
