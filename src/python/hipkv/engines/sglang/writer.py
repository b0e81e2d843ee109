"""The writer of the MLA cache, for sparse and for dense models."""

from typing import Any

from torch import Tensor

import hipkv
from hipkv import Cache, Norm, Rotation, Scaling

from .._common import scratch

# SGLang's padding rows all name this slot.
PADDING_SLOT = 0


def write_step(
    cache: Cache,
    slots: Tensor,
    layer: Any,
    batch: Any,
    latent: Tensor,
    scaling: Scaling | None = None,
    *,
    q_rope: Tensor | None,
    k_rope: Tensor | None,
    cos_sin_cache: Tensor | None = None,
    is_neox: bool = False,
    **unused: Any,
) -> None:
    """Does what layer.py has left undone, and so rotates `q_rope` in place."""
    rows = len(latent)
    options: dict[str, Any] = {}
    if (norm := getattr(layer, "latent_norm", None)) is not None:
        options["norm"] = Norm("rms", norm.weight, norm.variance_epsilon)
    if cos_sin_cache is not None:
        pairs: Any = "halves" if is_neox else "adjacent"
        rotation = Rotation(pairs, batch.positions[:rows], cos_sin_cache)
        options |= {"rotation": rotation, "query": q_rope, "query_out": q_rope}
    hipkv.mla_set(
        cache,
        slots[:rows],
        latent,
        k_rope if layer.head_dim > layer.v_head_dim else None,
        scaling=scaling,
        reserved_slot=PADDING_SLOT,
        launch=scratch.launch,
        **options,
    )
