"""vLLM builds no dense MLA layer without a backend for unabsorbed prefill.

This one takes that place where vLLM has none, and tells hipkv's backend to keep every request.
"""

from typing import Any, NoReturn

from vllm.v1.attention.backends.mla.prefill import MLAPrefillBackend


class AbsorbedPrefill(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def run_prefill_new_tokens(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("hipkv's backend attends to prompts itself")

    run_prefill_context_chunk = run_prefill_new_tokens
