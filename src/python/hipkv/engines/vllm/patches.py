"""What vLLM 0.35.0 has no hook for."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm.config import VllmConfig

from .config import adopt_config


def check_every_config() -> None:
    """Only a platform is asked about the configuration, and hipkv is not one."""
    original = VllmConfig.__post_init__

    @functools.wraps(original)
    def post_init(config: VllmConfig) -> None:
        adopt_config(config)
        original(config)

    VllmConfig.__post_init__ = post_init


def replace_class(module: ModuleType, name: str, replacement: Callable[..., object]) -> None:
    """The models choose their attention's classes and formats in their own code."""
    getattr(module, name)  # if it has moved, this fails
    setattr(module, name, replacement)


def use_backend(cache_layer: Any, backend: type) -> None:
    """DeepSeek-V4's caches name their backends in their own code too."""
    cache_layer.get_attn_backend = lambda: backend
