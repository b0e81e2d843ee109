"""Refuses at start-up what the plug-in cannot serve, and names what it takes over."""

import os
from collections.abc import Iterator

from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill import MLAPrefillBackendEnum, get_mla_prefill_backend
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import hipkv

from .._common import dtype_obstacles, refuse, require_platform, takeover_message
from .._deepseek_v41 import lacks_an_indexer
from . import DENSE_MODELS, SPARSE_MODELS

# vLLM's own prefill reads a dense model's cache too, so that has only the types of its backends.
DENSE_CACHE_DTYPES = ["auto", "bfloat16", "float16", "fp8", "fp8_e4m3"]
CACHE_DTYPES = [*DENSE_CACHE_DTYPES, "fp8_e5m2", "fp8_ds_mla"]
V4_CACHE_DTYPES = ["auto", "fp8", "fp8_ds_mla"]  # all three mean rows of 584 bytes
V4_BLOCK_SIZE = 256

# Only loggers under "vllm" have its handlers.
_logger = init_logger("vllm.hipkv")


def is_dense(config: VllmConfig) -> bool:
    return config.model_config.architecture in DENSE_MODELS


def _has_kpool(config: VllmConfig) -> bool:
    return SPARSE_MODELS.get(config.model_config.architecture, "").startswith("glm5_next")


def _is_v4(config: VllmConfig) -> bool:
    """Or V4.1."""
    return SPARSE_MODELS.get(config.model_config.architecture, "").startswith("deepseek_v4")


def _is_v41(config: VllmConfig) -> bool:
    return bool(config.model_config.architecture == "DeepseekV41ForCausalLM")


def _v4_options(config: VllmConfig) -> dict[str, bool]:
    cache, keys = config.cache_config, config.attention_config.indexer_kv_dtype
    model, dtypes, sizes, key_types = "V4", V4_CACHE_DTYPES, [V4_BLOCK_SIZE], ["auto", "fp8"]
    if _is_v41(config):
        model, dtypes, sizes = "V4.1", [*dtypes, "nvfp4_ds_mla"], [64, 128, *sizes]
        key_types.append("mxfp4")
    # Once it has made the caches, vLLM puts their least size here, and checks everything again.
    is_users_size = cache.user_specified_block_size and "hipkv" not in config.additional_config
    options = {
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype not in dtypes,
        f"--block-size {cache.block_size}": is_users_size and cache.block_size not in sizes,
        f"an indexer in {keys}": keys not in key_types,
        "fp16": str(config.model_config.dtype) == "torch.float16",
        "context parallelism": config.parallel_config.decode_context_parallel_size > 1,
        "--monokernel": config.kernel_config.monokernel,
    }
    if _is_v41(config):
        options["a compressor but no indexer"] = lacks_an_indexer(config.model_config.hf_config)
    return {f"DeepSeek-{model} with {name}": is_set for name, is_set in options.items()}


def _obstacles(config: VllmConfig) -> Iterator[str]:
    model, parallel = config.model_config, config.parallel_config
    attention = config.attention_config
    if is_dense(config):
        if hasattr(model.hf_text_config, "index_topk"):
            yield f"{model.architecture} with an indexer"
        if not model.use_mla:
            yield "a model whose MLA is missing or turned off"
    elif model.architecture not in SPARSE_MODELS:
        yield f"the model {model.architecture}"
    elif getattr(model.hf_text_config, "index_topk", None) is None:
        yield "a model without an indexer"
    if model.model_impl not in ("auto", "vllm"):
        yield f"--model-impl {model.model_impl}"
    yield from dtype_obstacles(model.dtype)
    if not _is_v4(config) and config.cache_config.cache_dtype not in (
        DENSE_CACHE_DTYPES if is_dense(config) else CACHE_DTYPES
    ):
        yield f"--kv-cache-dtype {config.cache_config.cache_dtype}"
    if attention.backend not in (None, AttentionBackendEnum.CUSTOM):
        yield f"--attention-backend {attention.backend.name}"
    if attention.backend_per_kind:
        yield "an attention backend for a kind of layer"
    if config.speculative_config and config.speculative_config.method not in ("mtp", "ngram"):
        yield f"speculative decoding by {config.speculative_config.method}"
    options = {
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "sequence-parallel experts": current_platform.is_cuda()
        and parallel.use_sequence_parallel_moe
        and not is_dense(config),
        "dual-batch overlap": parallel.use_ubatching,
        "LoRA": config.lora_config is not None,
        "a KV connector": config.kv_transfer_config is not None,
        "the pass fuse_rope_kvcache_cat_mla": is_dense(config)
        and config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla,
    }
    if _has_kpool(config):
        options |= {
            "kpool with context parallelism": parallel.decode_context_parallel_size > 1,
            "kpool in fp16, whose rings are bf16": str(model.dtype) == "torch.float16",
            "kpool with RoPE": model.hf_text_config.qk_rope_head_dim > 0,
            "the specialized decode backend": (
                config.additional_config.get("decode_backend") == "latency_specialized"
            ),
        }
    if _is_v4(config):
        options |= _v4_options(config)
    yield from (name for name, is_set in options.items() if is_set)


def _choose_prefill(config: VllmConfig) -> str:
    """vLLM's unabsorbed prefill needs a flash attention, which ROCm may lack."""
    attention = config.attention_config
    # The batch decides where a prompt is cut, so invariant results need one way for every length.
    if envs.VLLM_BATCH_INVARIANT and attention.mla_prefill_backend is None:
        attention.mla_prefill_backend = MLAPrefillBackendEnum.CUSTOM
    try:
        return str(get_mla_prefill_backend(config).get_name())
    except ValueError:
        if attention.mla_prefill_backend is not None:
            raise
    attention.mla_prefill_backend = MLAPrefillBackendEnum.CUSTOM
    return "CUSTOM"


def adopt_config(config: VllmConfig) -> None:
    if config.model_config is None:
        return
    platform = current_platform
    require_platform(platform.device_type == "cpu", platform.is_rocm(), platform.is_cuda())
    if obstacles := list(_obstacles(config)):
        raise refuse(", or ".join(obstacles))
    message = takeover_message(config.model_config.architecture, is_dense(config))
    if is_dense(config):
        # This pass looks for vLLM's own writer.
        config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False
        if (prefill := _choose_prefill(config)) != "CUSTOM":
            message += f" Long prompts keep vLLM's unabsorbed prefill, on {prefill}."
    else:  # these have no other piecewise graphs, but on ROCm vLLM would stop and ask for this
        os.environ.setdefault("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    if _has_kpool(config):  # any other would attend with vLLM's own kernels
        config.additional_config["decode_backend"] = "stock"
    if _is_v41(config):
        config.attention_config.indexer_sparse_logits = False  # which would build vLLM's own
        config.cache_config.swa_bounded_replay = False
        message += " The window takes part in prefix caching, in place of its bounded replay."
    elif _is_v4(config):  # on gfx950 vLLM would choose MXFP4
        config.attention_config.indexer_kv_dtype = "fp8"
    config.attention_config.backend = AttentionBackendEnum.CUSTOM
    # vLLM checks copies of the configuration too, for parts of the model and in other processes.
    if config.additional_config.get("hipkv") is None:
        config.additional_config["hipkv"] = hipkv.__version__
        _logger.info(message)
