"""What the plug-ins share."""

import sys
from collections import defaultdict
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

import hipkv
from hipkv import BlockTable, Cache, IndexerKeys, Keys, Launch, Norm, Rotation, UnsupportedError

# The formulas of the engines' own writers.
ROW_SCALING = hipkv.Scaling(least_scale=1e-4, is_power_of_two=True)
KEY_SCALING = hipkv.Scaling(is_power_of_two=True)
SHUFFLES_KEYS = hipkv.platform != "nvidia"
INDEXED_RATIO = 4  # DeepSeek-V4's layers of the other ratio attend to all of their compressed rows


def refuse(cause: str) -> UnsupportedError:
    return UnsupportedError(f"hipkv cannot serve {cause}. Unset HIPKV_ENABLE to run without it.")


def require_release(package: str, release: str) -> None:
    """A plug-in relies on the engine's internal classes, which any release may change."""
    installed = metadata.version(package)
    if installed.split("+")[0] != release:
        raise refuse(f"{package} {installed}, only {release}")


def require_platform(is_cpu: bool, is_rocm: bool, is_cuda: bool) -> None:
    platform = (
        "emulator" if is_cpu else "amd" if is_rocm else "nvidia" if is_cuda else "this device"
    )
    if platform != hipkv.platform:
        raise refuse(f"an engine on {platform}, since it was built for {hipkv.platform}")


def dtype_obstacles(dtype: torch.dtype) -> list[str]:
    return [] if dtype in (torch.bfloat16, torch.float16) else [f"a model in {dtype}"]


def takeover_message(architecture: str, is_dense: bool) -> str:
    parts = "the cache writes" if is_dense else "the cache writes, the indexer, top-k"
    return (
        f"hipkv {hipkv.__version__} for {hipkv.platform} takes over {parts} "
        f"and attention of {architecture}."
    )


def indexer_cache(pages: Tensor) -> Cache:
    """In the layout that the engines' own kernels give it on this platform."""
    tile = hipkv.format_info("indexer_shuffled").page_size_multiple
    is_shuffled = SHUFFLES_KEYS and pages.shape[1] % tile == 0
    return Cache(
        pages, "indexer_shuffled" if is_shuffled else "indexer", hipkv.device_info().fp8_dtype
    )


def most_keys(tokens: int, ratio: int) -> int:
    return max(tokens // ratio, 1)


def shaped(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def selection_bytes(rows: int, heads: int, k: int, keys: int, **options: Any) -> int:
    """The workspace of `select` for at most so many rows, which each see at most `keys`."""
    page_size, fp8 = 64, torch.float8_e4m3fn
    cache = Cache(
        shaped(1, page_size, hipkv.format_info("indexer").row_bytes, dtype=fp8), "indexer"
    )
    table = BlockTable(shaped(rows, -(-keys // page_size), dtype=torch.int32))
    seen = IndexerKeys(cache=cache, table=table, ends=shaped(rows, dtype=torch.int32))
    query = (
        shaped(rows, heads, cache.widths[0], dtype=fp8),
        shaped(rows, heads, dtype=torch.float32),
    )
    options |= {"tokens": True, "top_scores": True}
    return hipkv.plan(hipkv.select, *query, seen, k, **options).workspace_bytes


def _shaped_attention(rows: int, heads: int, nope_dim: int, rope_dim: int) -> tuple[Tensor, Cache]:
    cache = Cache(shaped(1, 64, nope_dim + rope_dim, dtype=torch.bfloat16), rope_dim=rope_dim)
    return shaped(rows, heads, nope_dim + rope_dim, dtype=torch.bfloat16), cache


def attention_bytes(rows: int, heads: int, keys: int, nope_dim: int, rope_dim: int) -> int:
    """Likewise for `sparse_mla`. Planning also refuses the shapes that it cannot take."""
    q, cache = _shaped_attention(rows, heads, nope_dim, rope_dim)
    listed = Keys(cache, shaped(rows, keys, dtype=torch.int32), shared=True)
    return hipkv.plan(hipkv.sparse_mla, q, listed, 1.0).workspace_bytes


def dense_attention_bytes(rows: int, heads: int, nope_dim: int, rope_dim: int) -> int:
    """Likewise for `dense_mla`, with a table so wide that no wider one needs more."""
    q, cache = _shaped_attention(rows, heads, nope_dim, rope_dim)
    table, lengths = shaped(rows, 1 << 18, dtype=torch.int32), shaped(rows, dtype=torch.int32)
    return hipkv.plan(hipkv.dense_mla, q, cache, BlockTable(table), lengths, 1.0).workspace_bytes


def most_absorbed_queries(latent_dim: int, nope_dim: int, value_dim: int) -> int:
    """Up to so many queries of a request, absorbed attention takes the fewer products.

    The other way expands each key for each head, and its products are then narrower.
    """
    expanded = nope_dim + value_dim
    saved = 2 * latent_dim - expanded
    return latent_dim * expanded // saved if saved > 0 else sys.maxsize


class Scratch:
    """The memory that all layers of a process share, since they run one after the other.

    Layers reserve it while the model is built, which is before the engine measures its memory.
    """

    launch: Launch

    def __init__(self) -> None:
        # A graph may have captured a buffer before a later model needs a larger one.
        self._buffers: dict[str, list[Tensor]] = defaultdict(list)

    def reserve(self, name: str, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        buffers = self._buffers[name]
        if not buffers or len(buffers[-1]) < count:
            buffers.append(torch.empty(count, dtype=dtype, device=device))
        return buffers[-1][:count]

    def reserve_workspace(self, size: int, device: torch.device) -> None:
        self.reserve("workspace", size, torch.uint8, device)
        self.launch = Launch(pdl=True, workspace=self._buffers["workspace"][-1])


scratch = Scratch()


def write_window(
    cache: Cache,
    slots: Tensor,
    rows: Tensor,
    q: Tensor,
    rotation: Rotation,
    epsilon: float | None,
    scaling: hipkv.Scaling | None = None,
) -> None:
    """Of DeepSeek-V4. This also rotates the query in place, after a norm if it has an `epsilon`."""
    q_nope, q_rope = q.split(cache.widths, -1)
    options: dict[str, Any] = {"query_out": q_rope}
    if epsilon is not None:
        options = {"query_out": q, "query_nope": q_nope, "query_norm": Norm("rms", None, epsilon)}
    hipkv.mla_set(
        cache,
        slots,
        *rows.split(cache.widths, -1),
        rotation=rotation,
        query=q_rope,
        scaling=scaling,
        launch=scratch.launch,
        **options,
    )
