"""The engines' entry points. They lie outside hipkv, so that an idle plug-in loads none of it."""

import os


def _is_enabled() -> bool:
    value = os.environ.get("HIPKV_ENABLE", "")
    if value not in ("", "0", "1"):
        raise ValueError(f"HIPKV_ENABLE is {value!r}; expected 0 or 1")
    return value == "1"


def vllm() -> None:
    if _is_enabled():
        from hipkv.engines.vllm import activate

        activate()


def sglang() -> None:
    """SGLang would only log an Exception, and then serve without hipkv."""
    try:
        if _is_enabled():
            from hipkv.engines.sglang import activate

            activate()
    except Exception as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from error
