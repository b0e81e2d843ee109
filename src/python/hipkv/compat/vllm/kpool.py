"""The writers of GLM-5.3-Flash's pooled keys on ROCm. One `hipkv.kpool_set` does all three."""

import torch
from torch import Tensor

import hipkv
from hipkv import BlockTable, Cache, UnsupportedError
from hipkv.errors import UnsupportedTypeError

from .._shared import indexer
from .._shared.rows import count_up
from .._shared.tracing import fixed
from .indexer import indexer_k_cache_is_shuffled


def _pooled_cache(data: Tensor) -> Cache:
    return indexer.indexer_cache(data, "vllm", indexer_k_cache_is_shuffled(data.shape[1]))


def _check_options(keys: Tensor, gates: Tensor, head_dim: int, round_scale: bool) -> None:
    indexer.check_group_size(head_dim, "head_dim")
    assert keys.dtype == torch.bfloat16, "the keys are not bf16"
    if gates.dtype != keys.dtype:
        raise UnsupportedTypeError(f"slot_score has type {gates.dtype}; expected that of the keys")
    if not round_scale:
        raise UnsupportedError("round_scale is false; a pool's scale is always a power of two")


def _write_pools(cache: Cache, slots: Tensor, keys: Tensor, gates: Tensor, bias: Tensor) -> None:
    """Each pool is a request of its own. None reads a ring, so they share one."""
    pools, pool_size, width = keys.shape
    page_size, rows = cache.data.shape[1], count_up(pools * pool_size, keys)
    positions = (slots % page_size * pool_size)[:, None] + count_up(pool_size, keys)
    hipkv.kpool_set(
        cache,
        BlockTable(slots[:, None] // page_size),
        keys.flatten(0, 1),
        gates.flatten(0, 1),
        bias,
        positions.flatten(),
        keys.new_empty((1, pool_size, width)),
        keys.new_empty((1, pool_size, width)),
        requests=rows // pool_size,
        states=torch.zeros_like(slots),
    )


def _write_rings(rings: Tensor, slots: Tensor, keys: Tensor, gates: Tensor) -> None:
    hipkv.mla_set(Cache(rings[:, 0]), slots, keys)
    hipkv.mla_set(Cache(rings[:, 1]), slots, gates)


def kpool_compress_and_write_cache(
    kv_cache: Tensor,
    slot_k: Tensor,
    slot_score: Tensor,
    ape: Tensor,
    loc: Tensor,
    pool_size: int,
    head_dim: int = 128,
    write_mask: Tensor | None = None,
    round_scale: bool = True,
    return_compressed: bool = False,
    write_cache: bool = True,
) -> tuple[Tensor, Tensor] | None:
    """Whole pools, [pools, pool_size, 128]. As upstream, that shape gives the pool's size."""
    _check_options(slot_k, slot_score, head_dim, round_scale)
    assert slot_score.shape == slot_k.shape, "slot_score and slot_k differ in shape"
    assert ape.shape == slot_k.shape[1:], "ape is not shaped as a pool"
    assert write_cache or return_compressed, "there is nothing to do"
    assert write_mask is None or not return_compressed, "write_mask rules out return_compressed"
    cache, pools = _pooled_cache(kv_cache), slot_k.shape[0]
    if write_cache:
        slots = loc[:pools] if write_mask is None else loc[:pools].where(write_mask.bool(), -1)
        _write_pools(cache, slots, slot_k, slot_score, ape)
    if not return_compressed:
        return None
    scratch = Cache(kv_cache.new_empty((pools, 1, kv_cache.shape[-1])), "indexer", cache.dtype)
    slots = count_up(pools, slot_k)
    _write_pools(scratch, slots, slot_k, slot_score, ape)
    keys, scales = hipkv.indexer_get(scratch, slots)
    return keys, scales


def kpool_seed_tail_cache(
    tail_kv_cache: Tensor,
    key: Tensor,
    gate_score: Tensor,
    tslot: Tensor,
    kpool: int,
    head_dim: int = 128,
) -> None:
    """Copies each request's last `kpool` keys and gates to its ring, [2, ring_size, 128]."""
    indexer.check_group_size(head_dim, "head_dim")
    rows, ring_size = tslot.shape[0], tail_kv_cache.shape[2]
    ahead = torch.nn.functional.pad(tslot, (0, kpool), value=-1)[kpool:]
    slots = tslot.where(ahead // ring_size != tslot // ring_size, -1)
    _write_rings(tail_kv_cache, slots, key[:rows], gate_score[:rows])


def kpool_decode_update_and_maybe_write_cache_batched(
    kv_cache: Tensor,
    tail_kv_cache: Tensor,
    tail_slot_mapping: Tensor,
    key: Tensor,
    slot_score: Tensor,
    ape: Tensor,
    slot_mapping: Tensor,
    positions: Tensor,
    pool_size: int,
    head_dim: int = 128,
    round_scale: bool = True,
) -> None:
    """[requests, tokens] each. A token may overwrite a pool in its ring, so they go in turn."""
    _check_options(key, slot_score, head_dim, round_scale)
    ring_size = tail_kv_cache.shape[2]
    assert ring_size % pool_size == 0, "a ring does not hold whole pools"
    assert ape.shape == (pool_size, head_dim), "ape is not shaped as a pool"
    cache, rings = _pooled_cache(kv_cache), tail_slot_mapping // ring_size
    is_real = (positions >= 0) & (rings >= 0) & (rings < tail_kv_cache.shape[0])
    entries = positions % ring_size
    ring_slots = (rings * ring_size + entries).where(is_real, -1)
    slots = slot_mapping.where(is_real & (entries % pool_size == pool_size - 1), -1)
    pool_entries = (entries - entries % pool_size)[..., None] + count_up(pool_size, entries)
    pool_rings = rings.where(is_real, 0)[..., None]
    for token in range(fixed(key.shape[1])):
        _write_rings(tail_kv_cache, ring_slots[:, token], key[:, token], slot_score[:, token])
        pools = tail_kv_cache[pool_rings[:, token], :, pool_entries[:, token]]
        _write_pools(cache, slots[:, token], pools[:, :, 0], pools[:, :, 1], ape)
