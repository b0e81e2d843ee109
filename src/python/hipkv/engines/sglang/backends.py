"""Leads SGLang's dense MLA layers, DeepSeek-V4 and their drafts to hipkv's backends."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.arg_groups import choices
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.models.deepseek_common import attention_backend_handler as handlers
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS

from .config import DENSE_BACKEND, V4_BACKEND
from .deepseek_v4_backend import CompressedBackend
from .dense_backend import DenseBackend
from .steps import DraftSteps

_BACKENDS = {DENSE_BACKEND: DenseBackend, V4_BACKEND: CompressedBackend}


def register_backends() -> None:
    for name, backend in _BACKENDS.items():
        register_attention_backend(name)(backend)
    choices.add_attention_backend_choices([DENSE_BACKEND])
    choices.add_deterministic_attention_backend_choices([DENSE_BACKEND])
    choices.add_radix_supported_deterministic_attention_backend_choices([DENSE_BACKEND])
    absorbed = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register(DENSE_BACKEND, lambda layer, batch: absorbed)
    # The layer then passes the query and the key in their two parts, and joins neither.
    FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append(DENSE_BACKEND)


def build_draft_backend(
    build: Callable[..., Any],
    factory: Any,
    phase: str,
    builders: dict[str, Callable[[], Any]],
    error: str,
    stamps_children: bool = False,
) -> Any:
    """SGLang has no registry for these. Only the decode steps have children."""
    runner, steps = factory.draft_model_runner, factory.speculative_num_steps

    def build_own(name: str) -> tuple[str, Any]:
        backend = _BACKENDS[name]
        return name, DraftSteps(backend, runner, steps) if stamps_children else backend(runner)

    own = {name: partial(build_own, name) for name in _BACKENDS}
    return build(factory, phase, builders | own, error, stamps_children)
