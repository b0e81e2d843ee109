"""Refuses at start-up what the plug-in cannot serve, and names what it takes over."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.arg_groups import model_hook
from sglang.srt.runtime_context import get_platform

from .._common import refuse, require_platform, takeover_message

ARCHITECTURES = [
    "DeepseekV32ForCausalLM",
    "GlmMoeDsaForCausalLM",
    "Glm5NextForConditionalGeneration",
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


def _obstacles(arguments: Any, architecture: str, model: Any) -> Iterator[str]:
    if architecture not in ARCHITECTURES:
        yield f"the model {architecture}"
    has_kpool = getattr(model, "index_kpool", 1) > 1
    if has_kpool and model.qk_rope_head_dim:
        yield "kpool with RoPE"
    if has_kpool and get_platform().is_cuda and arguments.kv_cache_dtype.startswith("fp8"):
        yield "rows without RoPE as fp8 with scales"
    if arguments.dcp_size > 1 and (has_kpool or get_platform().is_cuda):
        yield "context parallelism with kpool or on NVIDIA"
    yield from (f"a model with {name}" for name in _UNSUPPORTED_FIELDS if getattr(model, name, 0))
    if getattr(model, "index_k_norm_type", "layer") != "layer":
        yield f"an indexer whose keys have a {model.index_k_norm_type} norm"

    if arguments.cuda_graph_config.prefill.backend == "full":
        yield "--cuda-graph-backend-prefill full"
    flags = [name for name in _UNSUPPORTED_FLAGS if getattr(arguments, name)]
    allowed: dict[str, tuple[Any, ...]] = {
        "attention_backend": (None, "dsa"),
        "prefill_attention_backend": (None, "dsa"),
        "decode_attention_backend": (None, "dsa"),
        "speculative_draft_attention_backend": (None, "dsa"),
        "dsa_topk_backend": (None, "sgl-kernel"),
        "speculative_dsa_topk_backend": (None, "sgl-kernel"),
        "disaggregation_mode": ("null",),
        "speculative_eagle_topk": (None, 1),
        **{name: (None, value) for name, value in _BACKENDS.items()},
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
    if obstacles := list(_obstacles(arguments, architecture, model.hf_text_config)):
        raise refuse(", or ".join(obstacles))
    return architecture


def adopt_arguments(adjust: Callable[[Any], None], server_args: Any) -> None:
    _check(server_args)
    adjust(server_args)
    architecture = _check(server_args)  # now with SGLang's defaults for this model
    _logger.warning(takeover_message(architecture, is_dense=False))


def choose_backends(arguments: Any) -> dict[str, str]:
    return dict(_BACKENDS)
