"""Makes SGLang run its MLA models on hipkv.

For sparse models SGLang keeps its own `dsa` backend, which describes each step. Dense models and
DeepSeek-V4 get backends of hipkv's. patches.py lists what is replaced.
"""

from .._common import require_release

RELEASE = "1.0.1"


def activate() -> None:
    """SGLang calls this once in each of its processes, if HIPKV_ENABLE is 1."""
    require_release("sglang", RELEASE)

    from .patches import apply_patches

    apply_patches()
