"""What hipkv does inside SGLang's `dsa` backend: it writes the MLA cache, and attends to it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec, get_model, get_parallel, get_schedule
from torch import Tensor

import hipkv
from hipkv import BlockTable, Cache, Keys

from .._common import ROW_SCALING, scratch
from .writer import PADDING_SLOT, write_step

_BYTES_WITH_ROPE = hipkv.format_info("deepseek_v32").row_bytes
_BYTES_WITHOUT_ROPE = hipkv.format_info("deepseek_v32_no_rope").row_bytes


def largest_step(model: Any) -> tuple[int, int]:
    """The most rows of a step, and the most tokens of a request."""
    schedule, longest = get_schedule(), get_model().context_length or model.max_position_embeddings
    chunk = schedule.chunked_prefill_size if schedule.chunked_prefill_size > 0 else longest
    return max(schedule.max_prefill_tokens, chunk), longest


def _cache_of(rows: Tensor, rope_dim: int) -> Cache:
    """This backend's pools have one format with scales for each model, and it is the wider."""
    if rows.shape[-1] == (_BYTES_WITH_ROPE if rope_dim else _BYTES_WITHOUT_ROPE):
        return Cache(rows, "deepseek_v32" if rope_dim else "deepseek_v32_no_rope")
    return Cache(rows, rope_dim=rope_dim)


def _scaling_of(pool: Any) -> hipkv.Scaling | None:
    return ROW_SCALING if pool.kv_scale_ue8m0 else None


@functools.cache
def _first_page(device: torch.device) -> Tensor:
    return torch.zeros(1, 1, dtype=torch.int32, device=device)


def _own_slots(slots: Tensor, ranks: int, compact: bool = False) -> Any:
    """Under context parallelism, slot s is slot s // ranks of rank s % ranks: one endless page."""
    pages, rank = _first_page(slots.device).expand(len(slots), 1), get_parallel().attn_dcp_rank
    table = BlockTable(pages, (2**31 - 1) // ranks, world_size=ranks, rank=rank, interleave=1)
    return hipkv.index_to_slot(table, slots, compact=compact, launch=scratch.launch).slots


class _OwnSlots:
    """`_own_slots`, found once for the layers of a step that pass the same tensor."""

    def __init__(self, ranks: int, compact: bool = False) -> None:
        self.ranks, self.compact = ranks, compact
        self.given: Tensor | None = None
        self.layer_id = -1

    def __call__(self, layer: Any, given: Tensor) -> Any:
        # A later step may refill the same tensor, but starts with an earlier layer.
        if given is not self.given or layer.layer_id <= self.layer_id:
            lists = given if given.dim() == 2 else given[:, None]
            self.found = _own_slots(lists, self.ranks, self.compact)
        self.given, self.layer_id = given, layer.layer_id
        return self.found


def build_backend(
    build: Callable[..., None], backend: Any, *arguments: Any, **options: Any
) -> None:
    build(backend, *arguments, **options)
    backend.supports_mha_one_shot = False  # so that short prompts also come here
    backend.use_fused_topk = True  # the indexer returns slots
    backend.own_new_slots = _OwnSlots(backend.attn_dcp_size)
    backend.own_chosen_slots = _OwnSlots(backend.attn_dcp_size, compact=True)


def write_and_attend(
    attend: Callable[..., Any],
    backend: Any,
    q: Tensor,
    latent: Tensor | None,
    values: Tensor | None,
    layer: Any,
    batch: Any,
    save_kv_cache: bool = True,
    **options: Any,
) -> Any:
    if latent is not None and save_kv_cache:
        pool, slots = backend.kv_layers.layer(layer.layer_id).view, batch.out_cache_loc
        if pool._write_loc_dcp_span > 1:
            slots = backend.own_new_slots(layer, slots)[:, 0]
        rows = backend.kv_layers.read(layer.layer_id).key()
        cache = _cache_of(rows, pool.qk_rope_head_dim)
        write_step(cache, slots, layer, batch, latent, _scaling_of(pool), **options)
    return attend(backend, q, latent, values, layer, batch, False, **options)


def write_rows(pool: Any, rows: Tensor, slots: Tensor, nope: Tensor, rope: Tensor | None) -> None:
    """For finished rows that no query follows, as in a draft model's prefill."""
    if pool._write_loc_dcp_span > 1:
        slots = _own_slots(slots[:, None], pool._write_loc_dcp_span)[:, 0]
    nope = nope.flatten(1)
    nope, rope = (nope, rope.flatten(1)) if rope is not None else nope.split(pool.kv_lora_rank, 1)
    hipkv.mla_set(
        _cache_of(rows.view(pool.dtype), pool.qk_rope_head_dim),
        slots,
        nope,
        rope,
        scaling=_scaling_of(pool),
        reserved_slot=PADDING_SLOT,
        launch=scratch.launch,
    )


def _attend(
    q: Tensor,
    q_rope: Tensor,
    rows: Tensor,
    slots: Tensor,
    scale: float,
    lse: bool = False,
    shared: bool = False,
) -> Any:
    return hipkv.sparse_mla(
        q,
        Keys(_cache_of(rows, q_rope.shape[-1]), slots, shared=shared),
        scale,
        q_rope=q_rope if q_rope.shape[-1] else None,
        lse=lse,
        batch_invariant=get_exec().deterministic.enable_deterministic_inference,
        launch=scratch.launch,
    )


def decode(
    backend: Any,
    q_nope: Tensor,
    q_rope: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    page_table_1: Tensor,
    sm_scale: float,
) -> Any:
    return _attend(q_nope, q_rope, kv_cache, page_table_1, sm_scale).out


def attend_to_own_keys(
    backend: Any,
    q_nope: Tensor,
    q_rope: Tensor,
    kv_cache: Tensor,
    page_table_1: Tensor,
    sm_scale: float,
    layer: Any,
    **unused: Any,
) -> tuple[Tensor, Tensor]:
    """A rank's part of the result under context parallelism. SGLang merges the parts."""
    slots = backend.own_chosen_slots(layer, page_table_1)[: len(q_nope)]
    result = _attend(q_nope, q_rope, kv_cache, slots, sm_scale, lse=True)
    return result.out, result.lse


def prefill(
    q_nope: Tensor,
    q_rope: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int,
    topk_length: None,
    max_topk_length: int | None,
) -> Any:
    """No row has more keys than `max_topk_length`, and `select` lists them first."""
    slots = indices[:, 0, :max_topk_length]
    return _attend(q_nope, q_rope, kv, slots, sm_scale, shared=True).out[None]
