"""Refuses at start-up what the plug-in cannot serve, and names what it takes over."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.arg_groups import model_hook
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_platform

from .._common import dtype_obstacles, refuse, require_platform, takeover_message
from .._deepseek_v41 import lacks_an_indexer
from . import gfx950

SPARSE_MODELS = [
    "DeepseekV32ForCausalLM",
    "GlmMoeDsaForCausalLM",
    "Glm5NextForConditionalGeneration",
]
DENSE_MODELS = [
    "DeepseekV2ForCausalLM",
    "DeepseekV3ForCausalLM",
    "Glm4MoeLiteForCausalLM",
    "KimiK25ForConditionalGeneration",
]
V4_MODEL = "DeepseekV4ForCausalLM"
DENSE_BACKEND = "hipkv"
V4_BACKEND = "dsv4"  # SGLang insists on this name
_SCALED_LATENT = 512
# SGLang's own default of one token would make every step copy a table of all tokens.
_DENSE_PAGE_SIZE = 64
_DENSE_CACHE_DTYPES = None, "auto", "bf16", "bfloat16", "fp8_e4m3"
_DENSE_VALUES: dict[str, tuple[Any, ...]] = {
    "dcp_size": (1,),
    "kv_cache_dtype": _DENSE_CACHE_DTYPES,
    "speculative_draft_kv_cache_dtype": _DENSE_CACHE_DTYPES,
    "page_size": (None, *(1 << bits for bits in range(13))),  # as SGLang's kernel for tables needs
}
_UNSUPPORTED_DENSE_FLAGS = [
    "enable_kv_cache_sharding",
    "enable_multi_layer_eagle",
    "enable_page_major_kv_layout",
    "prefill_only_disable_kv_cache",
]
_V4_VALUES: dict[str, tuple[Any, ...]] = {
    "dcp_size": (1,),
    "dsv4_attn_backend": ("auto", "flashmla"),  # the others have other rows or queries
    "enable_decoder_swa_bounded_replay": (None, False),
    "enable_deepseek_v4_fp4_indexer": (False,),
    "enable_encoder_swa_bounded_replay": (False,),
    "kv_cache_dtype": ("auto", "fp8_e4m3"),
    "speculative_adaptive": (False,),
    "speculative_draft_kv_cache_dtype": (None, "auto", "fp8_e4m3"),
    "speculative_num_steps": (None, *range(8)),  # a ring of 16 has 8 rows beside a softmax's
}
# SGLang would turn replay on for a GPU, and choose its fused attention on sm_100.
_V41_DEFAULTS = {"enable_decoder_swa_bounded_replay": False, "dsv4_attn_backend": "flashmla"}
# Each of these changes the layout of a cache or of the compressors' state.
_V4_VARIABLES = [
    "SGLANG_DSV4_COMPRESS_STATE_DTYPE",
    "SGLANG_HACK_FLASHMLA_BACKEND",
    "SGLANG_HIP_DSV41_INDEX_K_PAGE8",
    "SGLANG_OPT_USE_ONLINE_COMPRESS",
]
# The names under which SGLang calls the two functions that hipkv replaces.
_BACKENDS = {"dsa_prefill_backend": "triton", "dsa_decode_backend": "triton"}
_UNSUPPORTED_FLAGS = [
    "enable_amd_monokernel",
    "enable_dsa_cache_layer_split",
    "enable_dsa_fp4_indexer",
    "enable_fp4_indexer",
    "enable_hisparse",
    "enable_lora",
    "enable_nvidia_megakernel",
    "enable_prefill_cp",
    "enable_return_indexer_topk",
    "enable_torch_compile",
    "enable_two_batch_overlap",
    "enable_unified_memory",
]
_UNSUPPORTED_FIELDS = [
    "index_init_tokens",
    "index_local_tokens",
    "indexer_ssmax_scaling",
    "learnable_sink",
]

_logger = logging.getLogger("sglang.hipkv")


def _is_v41(model: Any) -> bool:
    """It has V4's class."""
    return bool(model.hf_text_config.model_type == "deepseek_v41")


def _layout_obstacles(is_v41: bool) -> Iterator[str]:
    window, compressed = envs.SGLANG_DSV4_KV_LAYOUT, envs.SGLANG_DSV4_COMPRESSED_KV_LAYOUT
    is_smaller = is_v41 and window.get().lower() in ("auto", "v41", "v41_new")
    model, beside = "DeepSeek-V4.1" if is_v41 else "DeepSeek-V4", 528 if is_smaller else 584
    if not is_smaller and window.get().lower() != "v4":
        yield f"{model} with {window.name}={window.get()}"
    if compressed.get().lower() not in ("auto", "fp8", *(["fp4"] if is_smaller else [])):
        yield f"{compressed.name}={compressed.get()} beside a window of {beside} bytes"


def _v4_obstacles(arguments: Any, model: Any) -> Iterator[str]:
    if _is_v41(model) and lacks_an_indexer(model.hf_text_config):
        yield "DeepSeek-V4.1 with a compressor but no indexer"
    if model.dtype == torch.float16:
        yield "DeepSeek-V4 with fp16"
    # These may bring the compressors' bias in the order of SGLang's own kernels.
    if arguments.load_format in ("presharded", "remote", "remote_instance", "sharded_state"):
        yield f"DeepSeek-V4 with --load-format {arguments.load_format}"
    yield from _layout_obstacles(_is_v41(model))
    for name in _V4_VARIABLES:
        if (variable := getattr(envs, name)).get() != variable.default:
            yield f"DeepSeek-V4 with {name}={variable.get()}"


def _obstacles(arguments: Any, architecture: str, model: Any) -> Iterator[str]:
    is_dense, is_v4 = architecture in DENSE_MODELS, architecture == V4_MODEL
    if not is_dense and not is_v4 and architecture not in SPARSE_MODELS:
        yield f"the model {architecture}"
    if is_dense:
        fields = "index_topk", "llama_4_scaling"
        yield from (f"{architecture} with {name}" for name in fields if getattr(model, name, 0))
    has_kpool = getattr(model, "index_kpool", 1) > 1
    if has_kpool and model.qk_rope_head_dim:
        yield "kpool with RoPE"
    has_scales = get_platform().is_cuda and arguments.kv_cache_dtype.startswith("fp8")
    if has_scales and architecture in SPARSE_MODELS and model.kv_lora_rank != _SCALED_LATENT:
        yield f"a latent of {model.kv_lora_rank} as fp8 with scales, only one of {_SCALED_LATENT}"
    is_dealt = arguments.dcp_size > 1 and architecture in SPARSE_MODELS
    if is_dealt and (has_kpool or get_platform().is_cuda):
        yield "context parallelism with kpool or on NVIDIA"
    yield from (f"a model with {name}" for name in _UNSUPPORTED_FIELDS if getattr(model, name, 0))
    if getattr(model, "index_k_norm_type", "layer") != "layer":
        yield f"an indexer whose keys have a {model.index_k_norm_type} norm"

    if arguments.cuda_graph_config.prefill.backend == "full":
        yield "--cuda-graph-backend-prefill full"
    unsupported = _UNSUPPORTED_FLAGS + (_UNSUPPORTED_DENSE_FLAGS if is_dense else [])
    flags = [name for name in unsupported if getattr(arguments, name)]
    backends = None, DENSE_BACKEND if is_dense else V4_BACKEND if is_v4 else "dsa"
    allowed: dict[str, tuple[Any, ...]] = {
        "attention_backend": backends,
        "prefill_attention_backend": backends,
        "decode_attention_backend": backends,
        "speculative_draft_attention_backend": backends,
        "dsa_topk_backend": (None, "sgl-kernel"),
        "speculative_dsa_topk_backend": (None, "sgl-kernel"),
        "disaggregation_mode": ("null",),
        # Other drafts run MLA layers on other backends, which would not apply RoPE or the norm.
        "speculative_algorithm": (None, "EAGLE", "NEXTN"),
        "speculative_eagle_topk": (None, 1),
        **{name: (None, value) for name, value in _BACKENDS.items()},
        **(_DENSE_VALUES if is_dense else _V4_VALUES if is_v4 else {}),
    }
    yield from ("--" + name.replace("_", "-") for name in flags)
    for name, values in allowed.items():
        if getattr(arguments, name) not in values:
            yield f"--{name.replace('_', '-')} {getattr(arguments, name)}"


def _check(server_args: Any) -> str:
    """Returns the model's architecture."""
    arguments, model = (
        model_hook.resolving_view(server_args),
        model_hook.model_config_of(server_args),
    )
    architecture: str = model.hf_config.architectures[0]
    platform = get_platform()
    require_platform(arguments.device == "cpu", platform.is_hip, platform.is_cuda)
    obstacles = list(_obstacles(arguments, architecture, model.hf_text_config))
    if architecture == V4_MODEL:
        obstacles += _v4_obstacles(arguments, model)
    if obstacles := obstacles + dtype_obstacles(model.dtype):
        raise refuse(", or ".join(obstacles))
    return architecture


def adopt_arguments(adjust: Callable[[Any], None], server_args: Any) -> None:
    is_dense = _check(server_args) in DENSE_MODELS
    if is_dense:
        page_size = model_hook.resolving_view(server_args).page_size or _DENSE_PAGE_SIZE
        model_hook.declare_resolution(
            server_args, "hipkv", attention_backend=DENSE_BACKEND, page_size=page_size
        )
    if _is_v41(model_hook.model_config_of(server_args)):
        model_hook.declare_resolution(server_args, "hipkv", **_V41_DEFAULTS)
    adjust(server_args)
    architecture = _check(server_args)  # now with SGLang's defaults for this model
    message = takeover_message(architecture, is_dense)
    model = model_hook.model_config_of(server_args).hf_text_config
    dcp_size = model_hook.resolving_view(server_args).dcp_size
    if architecture in SPARSE_MODELS and gfx950.may_write_with_aiter(model, dcp_size):
        message += f" {gfx950.WRITER_NOTE}"
    _logger.warning(message)


def choose_backends(arguments: Any) -> dict[str, str]:
    return dict(_BACKENDS)
