"""Refuses at start-up what the plug-in cannot serve, and names what it takes over."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.arg_groups import model_hook
from sglang.srt.runtime_context import get_platform

from .._common import refuse, require_platform, takeover_message

ARCHITECTURES = ["DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"]
# The names under which SGLang calls the two functions that hipkv replaces.
_BACKENDS = {"dsa_prefill_backend": "triton", "dsa_decode_backend": "triton"}
_UNSUPPORTED_FLAGS = [
    "enable_dsa_cache_layer_split",
    "enable_dsa_fp4_indexer",
    "enable_hisparse",
    "enable_lora",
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


def _obstacles(arguments: Any, model: Any) -> Iterator[str]:
    if model.architectures[0] not in ARCHITECTURES:
        yield f"the model {model.architectures[0]}"
    yield from (f"a model with {name}" for name in _UNSUPPORTED_FIELDS if getattr(model, name, 0))
    if getattr(model, "index_k_norm_type", "layer") != "layer":
        yield f"an indexer whose keys have a {model.index_k_norm_type} norm"

    flags = [name for name in _UNSUPPORTED_FLAGS if getattr(arguments, name)]
    allowed: dict[str, tuple[Any, ...]] = {
        "attention_backend": (None, "dsa"),
        "prefill_attention_backend": (None, "dsa"),
        "decode_attention_backend": (None, "dsa"),
        "dcp_size": (1,),
        "disaggregation_mode": ("null",),
        "speculative_eagle_topk": (None, 1),
        **{name: (None, value) for name, value in _BACKENDS.items()},
    }
    yield from ("--" + name.replace("_", "-") for name in flags)
    for name, values in allowed.items():
        if getattr(arguments, name) not in values:
            yield f"--{name.replace('_', '-')} {getattr(arguments, name)}"


def adopt_arguments(adjust: Callable[[Any], None], server_args: Any) -> None:
    arguments = model_hook.resolving_view(server_args)
    model = model_hook.model_config_of(server_args).hf_config
    platform = get_platform()
    require_platform(arguments.device == "cpu", platform.is_hip, platform.is_cuda)
    if obstacles := list(_obstacles(arguments, model)):
        raise refuse(", or ".join(obstacles))
    adjust(server_args)
    # A prefill graph would call SGLang's own indexer between its pieces.
    graphs = model_hook.with_phase(
        arguments.cuda_graph_config, model_hook.Phase.PREFILL, backend=model_hook.Backend.DISABLED
    )
    model_hook.declare_resolution(server_args, "hipkv", cuda_graph_config=graphs)
    _logger.warning("%s Prefill runs without graphs.", takeover_message(model.architectures[0]))


def choose_backends(arguments: Any) -> dict[str, str]:
    return dict(_BACKENDS)
