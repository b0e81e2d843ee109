"""SGLang's CPU platform, less the C++ that its wheel lacks."""

from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities, SRTPlatform


class EmulatorPlatform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities(supports_triton=True)

    def is_pin_memory_available(self, device=None):
        return False

    def get_default_attention_backend(self):
        return "dsa"

    def get_default_speculative_draft_attention_backend(self, algorithm):
        return "dsa"

    def supports_speculative_algorithm(self, algorithm):
        return True

    def supports_speculative_draft_attention_backend(self, algorithm, backend):
        return True

    def support_mamba_cache_extra_buffer(self):
        return True

    def supports_kv_cache_dtype(self, kv_cache_dtype):
        return True
