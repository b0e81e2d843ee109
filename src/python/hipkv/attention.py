"""MLA attention, to the cache slots that each query row lists, or to whole requests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import _native
from ._arrays import Array, optional_output, output, shape_of
from ._call import Descriptor, flag, run
from ._writes import writes
from .block_table import BlockTable
from .caches import Cache
from .errors import ArgumentError
from .launch import Launch

_VALUE_DIM = 512


@dataclass(frozen=True)
class Keys(Descriptor):
    """The keys of each query row, as slots of one cache. Negative slots are padding.

    Dense: slots[row], or slots[row, :lengths[row]]. Ragged: slots[indptr[row] : indptr[row + 1]].
    """

    cache: Cache
    slots: Array
    lengths: Array | None = None
    indptr: Array | None = None


class Attention(NamedTuple):
    out: Array
    lse: Array | None = None
    max_logit: Array | None = None


def _outputs(q: Array, out: Array | None, lse: Array | bool, max_logit: Array | bool) -> Attention:
    rows, heads, _ = shape_of(q, "q", 3)
    return Attention(
        output(out, q, (rows, heads, _VALUE_DIM), "bf16" if q.dtype.itemsize == 1 else None),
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
    out: Array | None = None,
    lse: Array | bool = False,
    max_logit: Array | bool = False,
    batch_invariant: bool = False,
    positive_empty_lse: bool = False,
    splits: int = 0,
    variant: str | None = None,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Attention:
    """With s = softmax_scale * q . key: out = sum(exp(s) * key[:512]) / (sum(exp(s)) + exp(sink)).

    q: [rows, heads, nope_dim + rope_dim], or with `q_rope`, its two parts. fp8 has `q_scale`.
    extra_keys: more keys under the same softmax, from a cache of the same format.
    sinks: [heads], fp32, not scaled.
    out: [rows, heads, 512]. A new one has q's type, or bf16 if that is fp8.
    lse, max_logit: [rows, heads], fp32, of the keys alone; -inf for a row with none.
    batch_invariant: a row's bits do not depend on the rest of its batch.
    positive_empty_lse: a row with no keys has lse +inf, as in FlashMLA.
    splits, variant: override the schedule; see `sparse_mla_variants`.
    """
    out, lse, max_logit = _outputs(q, out, lse, max_logit)
    flags = flag("SPARSE_MLA_BATCH_INVARIANT", batch_invariant)
    flags |= flag("SPARSE_MLA_POSITIVE_EMPTY_LSE", positive_empty_lse)
    run(
        "sparse_mla",
        launch,
        flags=flags,
        q=q,
        q_rope=q_rope,
        q_scale=q_scale,
        keys=keys,
        extra_keys=extra_keys,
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
    out: Array | None = None,
    lse: Array | bool = False,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> Attention:
    """Joins attention over separate sets of keys into attention over all of them.

    Each part is [rows, heads, dim] with an LSE of [rows, heads], computed without sinks. An
    infinite LSE marks a part that had no keys.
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
        sinks=sinks,
        out=out,
        lse=lse,
        live_count=live_count,
    )
    return Attention(out, lse)
