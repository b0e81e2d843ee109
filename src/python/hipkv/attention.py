"""MLA attention, to the cache slots that each query row lists, or to whole requests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from . import _native
from ._arrays import Array, empty, optional_output, output, shape_of
from ._call import Descriptor, check_descriptor, flag, run
from ._writes import writes
from .block_table import BlockTable
from .caches import Cache
from .errors import ArgumentError
from .launch import Launch
from .transforms import Rotation


@dataclass(frozen=True)
class Keys(Descriptor):
    """The keys of each query row, as slots of one cache. Negative slots are padding.

    Dense: slots[row], or slots[row, :lengths[row]]. Ragged: slots[indptr[row] : indptr[row + 1]].
    shared: consecutive rows list much the same slots, as drafts and a prefill's queries do. Where
        it saves time, a few rows then attend to their union together, each with its own result.
    request_rows: for shared keys, how many rows each request has, if all have the same, up to 16.
    unions: from `unite_keys`, for the same lists, heads and `request_rows`. It implies `shared`.
    """

    cache: Cache
    slots: Array
    lengths: Array | None = None
    indptr: Array | None = None
    _: KW_ONLY
    shared: bool = False
    request_rows: int = 0
    unions: Array | None = None

    @property
    def _struct(self) -> dict[str, Any]:
        fields = dict(self.__dict__)
        fields["flags"] = flag("KEYS_SHARED", fields.pop("shared"))
        return fields


@writes("unions")
def unite_keys(
    keys: Keys,
    heads: int,
    *,
    unions: Array | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Array:
    """Finds the unions of shared keys once, for all the layers that reuse a selection.

    unions: [rows, slots a row + 8], int32. Rows whose union does not fit get none.
    """
    if unions is None:
        check_descriptor(keys, "keys", Keys)
        if keys.indptr is None:
            rows, slots = shape_of(keys.slots, "keys.slots", 2)
        else:
            rows = max(shape_of(keys.indptr, "keys.indptr", 1)[0] - 1, 0)
            slots = -(-shape_of(keys.slots, "keys.slots", 1)[0] // max(rows, 1))
        unions = empty(keys.slots, (rows, slots + 8), "int32")
    run("unite_keys", launch, keys=keys, heads=heads, unions=unions, live_count=live_count)
    return unions


class Attention(NamedTuple):
    out: Array
    lse: Array | None = None
    max_logit: Array | None = None


def _outputs(q: Array, out: Array | None, lse: Array | bool, max_logit: Array | bool) -> Attention:
    rows, heads, width = shape_of(q, "q", 3)
    value_dim = 256 if width in (256, 256 + 64) else 512
    return Attention(
        output(out, q, (rows, heads, value_dim), "bf16" if q.dtype.itemsize == 1 else None),
        optional_output(lse, q, (rows, heads), "fp32"),
        optional_output(max_logit, q, (rows, heads), "fp32"),
    )


@writes("out", "lse", "max_logit")
def sparse_mla(
    q: Array,
    keys: Keys,
    softmax_scale: float,
    *,
    q_rope: Array | None = None,
    q_scale: Array | None = None,
    extra_keys: Keys | None = None,
    sinks: Array | None = None,
    inverse_rotation: Rotation | None = None,
    out: Array | None = None,
    lse: Array | bool = False,
    max_logit: Array | bool = False,
    batch_invariant: bool = False,
    positive_empty_lse: bool = False,
    fp8_products: bool = False,
    splits: int = 0,
    variant: str | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Attention:
    """With s = softmax_scale * q . key: out = sum(exp(s) * key[:D]) / (sum(exp(s)) + exp(sink)).

    q: [rows, heads, nope_dim + rope_dim], or with `q_rope`, its two parts. fp8 has `q_scale`.
    extra_keys: more keys under the same softmax, from a cache of the same widths.
    sinks: [heads], fp32, not scaled.
    inverse_rotation: the RoPE, of adjacent pairs, to undo on the last elements of `out`.
    out: [rows, heads, D], with D = 512, or 256 if that is nope_dim. A new one has q's type, or
        bf16 if that is fp8.
    lse, max_logit: [rows, heads], fp32, of the keys alone; -inf for a row with none.
    batch_invariant: a row's bits do not depend on the rest of its batch.
    positive_empty_lse: a row with no keys has lse +inf, as in FlashMLA.
    fp8_products: allows the chip's fp8 instruction, and an error of 2e-2, if q and a plain cache
        both have the chip's e4m3 encoding.
    splits, variant: override the schedule; see `sparse_mla_variants`.
    """
    out, lse, max_logit = _outputs(q, out, lse, max_logit)
    flags = flag("SPARSE_MLA_BATCH_INVARIANT", batch_invariant)
    flags |= flag("SPARSE_MLA_POSITIVE_EMPTY_LSE", positive_empty_lse)
    flags |= flag("SPARSE_MLA_FP8_PRODUCTS", fp8_products)
    run(
        "sparse_mla",
        launch,
        flags=flags,
        q=q,
        q_rope=q_rope,
        q_scale=q_scale,
        keys=keys,
        extra_keys=extra_keys,
        inverse_rotation=inverse_rotation,
        sinks=sinks,
        out=out,
        lse=lse,
        max_logit=max_logit,
        softmax_scale=softmax_scale,
        splits=splits,
        variant=variant,
        live_count=live_count,
    )
    return Attention(out, lse, max_logit)


@writes("out", "lse", "max_logit")
def dense_mla(
    q: Array,
    cache: Cache,
    table: BlockTable,
    seq_lens: Array | None,
    softmax_scale: float,
    *,
    query_indptr: Array | None = None,
    causal: bool = True,
    window: int | None = None,
    page_indptr: Array | None = None,
    last_page_lens: Array | None = None,
    q_rope: Array | None = None,
    q_scale: Array | None = None,
    sinks: Array | None = None,
    out: Array | None = None,
    lse: Array | bool = False,
    max_logit: Array | bool = False,
    batch_invariant: bool = False,
    positive_empty_lse: bool = False,
    fp8_products: bool = False,
    splits: int = 0,
    variant: str | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Attention:
    """Each request's queries, which are its last tokens, attend to its tokens in the cache.

    seq_lens: [requests], this step's tokens included.
    query_indptr: [requests + 1], into q's rows. Without it, all requests have equally many.
    causal: a query sees no later token. Otherwise each sees what the request's last one does.
    window: a query sees only so many tokens, the latest.
    page_indptr: the table then has one row, with every request's pages, as from `list_pages`.
    last_page_lens: with `page_indptr`, in place of `seq_lens`.
    live_count: counts requests. The other options are those of `sparse_mla`.
    """
    if window == 0:  # which the C library takes for none
        raise ArgumentError("window is 0; expected at least 1, or None")
    out, lse, max_logit = _outputs(q, out, lse, max_logit)
    flags = flag("DENSE_MLA_BATCH_INVARIANT", batch_invariant)
    flags |= flag("DENSE_MLA_POSITIVE_EMPTY_LSE", positive_empty_lse)
    flags |= flag("DENSE_MLA_FP8_PRODUCTS", fp8_products)
    flags |= flag("DENSE_MLA_NON_CAUSAL", not causal)
    run(
        "dense_mla",
        launch,
        flags=flags,
        q=q,
        q_rope=q_rope,
        q_scale=q_scale,
        cache=cache,
        table=table,
        seq_lens=seq_lens,
        query_indptr=query_indptr,
        page_indptr=page_indptr,
        last_page_lens=last_page_lens,
        window=window,
        sinks=sinks,
        out=out,
        lse=lse,
        max_logit=max_logit,
        softmax_scale=softmax_scale,
        splits=splits,
        variant=variant,
        live_count=live_count,
    )
    return Attention(out, lse, max_logit)


def sparse_mla_variants() -> list[str]:
    """The attention kernels that the current device can run."""
    names: list[str] = []
    while name := _native.sparse_mla_variant(len(names)):
        names.append(name)
    return names


@writes("out", "lse")
def merge_attention(
    part_outs: Sequence[Array],
    part_lses: Sequence[Array],
    *,
    sinks: Array | None = None,
    inverse_rotation: Rotation | None = None,
    out: Array | None = None,
    lse: Array | bool = False,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Attention:
    """Joins attention over separate sets of keys into attention over all of them.

    Each part is [rows, heads, dim] with an LSE of [rows, heads], computed without sinks. An
    infinite LSE marks a part that had no keys. `inverse_rotation` is as in `sparse_mla`.
    """
    num_parts = len(part_outs)
    if num_parts == 0 or len(part_lses) != num_parts:
        raise ArgumentError(f"{num_parts} outputs have {len(part_lses)} LSEs; expected one each")
    first = part_outs[0]
    shape = shape_of(first, "part_outs[0]", 3)
    out = output(out, first, shape)
    lse = optional_output(lse, first, shape[:2], "fp32")
    run(
        "merge_attention",
        launch,
        part_outs=part_outs,
        part_lses=part_lses,
        num_parts=num_parts,
        inverse_rotation=inverse_rotation,
        sinks=sinks,
        out=out,
        lse=lse,
        live_count=live_count,
    )
    return Attention(out, lse)
