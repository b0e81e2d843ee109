"""Makes vLLM run its sparse MLA models on hipkv.

Everything goes through vLLM's registries, except what patches.py lists.
"""

import os

from .._common import require_release

RELEASE = "0.35.0"

# vLLM imports these only when a model needs them.
MODELS = {
    "DeepseekV32ForCausalLM": "deepseek_v32:ForCausalLM",
    "GlmMoeDsaForCausalLM": "deepseek_v32:ForCausalLM",
    "DeepseekV32MTPModel": "deepseek_v32:MTP",
    "Glm5NextForCausalLM": "glm5_next:ForCausalLM",
    "Glm5NextForConditionalGeneration": "glm5_next:ForConditionalGeneration",
    "Glm5NextMTPModel": "glm5_next:MTP",
}


def activate() -> None:
    """vLLM calls this once in each of its processes, if HIPKV_ENABLE is 1."""
    require_release("vllm", RELEASE)
    # These models have no other piecewise graphs, but on ROCm vLLM would stop and ask for this.
    os.environ.setdefault("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")

    from vllm import ModelRegistry
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from .patches import check_every_config

    register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.backend.AttentionBackend")
    for architecture, path in MODELS.items():
        ModelRegistry.register_model(architecture, f"{__name__}.{path}")
    check_every_config()
