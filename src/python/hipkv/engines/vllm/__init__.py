"""Makes vLLM run its MLA models on hipkv.

Everything goes through vLLM's registries, except what patches.py lists.
"""

from .._common import require_release

RELEASE = "0.35.0"

# vLLM imports these only when a model needs them.
SPARSE_MODELS = {
    "DeepseekV32ForCausalLM": "deepseek_v32:ForCausalLM",
    "GlmMoeDsaForCausalLM": "deepseek_v32:ForCausalLM",
    "DeepseekV32MTPModel": "deepseek_v32:MTP",
    "DeepseekV4ForCausalLM": "deepseek_v4:ForCausalLM",
    "DeepSeekV4MTPModel": "deepseek_v4:MTP",
    "DeepseekV41ForCausalLM": "deepseek_v41:ForCausalLM",
    "Glm5NextForCausalLM": "glm5_next:ForCausalLM",
    "Glm5NextForConditionalGeneration": "glm5_next:ForConditionalGeneration",
    "Glm5NextMTPModel": "glm5_next:MTP",
}
# These stay vLLM's own classes, in vllm.model_executor.models. All have DeepSeek-V2's attention.
DENSE_MODELS = {
    "DeepseekV2ForCausalLM": "deepseek_v2:DeepseekV2ForCausalLM",
    "DeepseekV3ForCausalLM": "deepseek_v2:DeepseekV3ForCausalLM",
    "DeepSeekMTPModel": "deepseek_mtp:DeepSeekMTP",
    "Glm4MoeLiteForCausalLM": "glm4_moe_lite:Glm4MoeLiteForCausalLM",
    "Glm4MoeLiteMTPModel": "glm4_moe_lite_mtp:Glm4MoeLiteMTP",
    "KimiK25ForConditionalGeneration": "kimi_k25:KimiK25ForConditionalGeneration",
    "MistralLarge3ForCausalLM": "mistral_large_3:MistralLarge3ForCausalLM",
}


def activate() -> None:
    """vLLM calls this once in each of its processes, if HIPKV_ENABLE is 1."""
    require_release("vllm", RELEASE)

    from vllm import ModelRegistry
    from vllm.v1.attention.backends.mla import prefill
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from .patches import check_every_config

    register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.backend.AttentionBackend")
    prefill.register_mla_prefill_backend(
        prefill.MLAPrefillBackendEnum.CUSTOM, f"{__name__}.absorbed_prefill.AbsorbedPrefill"
    )
    for architecture, path in SPARSE_MODELS.items():
        ModelRegistry.register_model(architecture, f"{__name__}.{path}")
    for architecture in DENSE_MODELS:
        ModelRegistry.register_model(architecture, f"{__name__}.dense_models:{architecture}")
    check_every_config()
