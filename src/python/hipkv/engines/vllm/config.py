"""Refuses at start-up what the plug-in cannot serve, and names what it takes over."""

from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import hipkv

from .._common import refuse, require_platform, takeover_message
from . import MODELS

CACHE_DTYPES = ["auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"]

# Only loggers under "vllm" have its handlers.
_logger = init_logger("vllm.hipkv")


def _has_kpool(config: VllmConfig) -> bool:
    return MODELS.get(config.model_config.architecture, "").startswith("glm5_next")


def _obstacles(config: VllmConfig) -> Iterator[str]:
    model, parallel = config.model_config, config.parallel_config
    attention = config.attention_config
    if model.architecture not in MODELS:
        yield f"the model {model.architecture}"
    elif getattr(model.hf_text_config, "index_topk", None) is None:
        yield "a model without an indexer"
    if model.model_impl not in ("auto", "vllm"):
        yield f"--model-impl {model.model_impl}"
    if str(model.dtype) not in ("torch.bfloat16", "torch.float16"):
        yield f"a model in {model.dtype}"
    if config.cache_config.cache_dtype not in CACHE_DTYPES:
        yield f"--kv-cache-dtype {config.cache_config.cache_dtype}"
    if attention.backend not in (None, AttentionBackendEnum.CUSTOM):
        yield f"--attention-backend {attention.backend.name}"
    if config.speculative_config and config.speculative_config.method not in ("mtp", "ngram"):
        yield f"speculative decoding by {config.speculative_config.method}"
    options = {
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "sequence-parallel experts": current_platform.is_cuda()
        and parallel.use_sequence_parallel_moe,
        "dual-batch overlap": parallel.use_ubatching,
        "LoRA": config.lora_config is not None,
        "a KV connector": config.kv_transfer_config is not None,
    }
    if _has_kpool(config):
        options |= {
            "rows without RoPE as fp8_ds_mla": config.cache_config.cache_dtype == "fp8_ds_mla",
            "kpool with context parallelism": parallel.decode_context_parallel_size > 1,
            "kpool in fp16, whose rings are bf16": str(model.dtype) == "torch.float16",
            "kpool with RoPE": model.hf_text_config.qk_rope_head_dim > 0,
            "the specialized decode backend": (
                config.additional_config.get("decode_backend") == "latency_specialized"
            ),
        }
    yield from (name for name, is_set in options.items() if is_set)


def adopt_config(config: VllmConfig) -> None:
    if config.model_config is None:
        return
    platform = current_platform
    require_platform(platform.device_type == "cpu", platform.is_rocm(), platform.is_cuda())
    if obstacles := list(_obstacles(config)):
        raise refuse(", or ".join(obstacles))
    if _has_kpool(config):  # any other would attend with vLLM's own kernels
        config.additional_config["decode_backend"] = "stock"
    config.attention_config.backend = AttentionBackendEnum.CUSTOM
    # vLLM checks copies of the configuration too, for parts of the model and in other processes.
    if config.additional_config.get("hipkv") is None:
        config.additional_config["hipkv"] = hipkv.__version__
        _logger.info(takeover_message(config.model_config.architecture))
