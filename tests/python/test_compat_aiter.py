"""AITER's decode, its schedules and its fused write."""

import itertools

import pytest
import torch

import hipkv
from compat_support import padded
from hipkv.compat import aiter
from support import (
    DEVICE,
    FP8,
    INF,
    assert_close,
    assert_near,
    assert_same_bits,
    attention,
    distinct,
    floats,
    full,
    indptr_of,
    ints,
    key_lists,
    randn,
    seen_slots,
    zero_bytes,
)

MORE_TRACERS = ["jit"]

SCALE = 576**-0.5


def eagerly(function, *args, **kwargs):
    return function(*args, **kwargs)


def check_decode(call, lists, kv, queries, pages, kv_indices, last=None, heads=4, **options):
    """`lists` has the slots that each row should see. `queries` and `pages` count by request."""
    q, o = randn(len(lists), heads, 576), randn(len(lists), heads, 512)
    last = ints(last or [1] * len(queries))
    options = {"max_seqlen_q": max(queries, default=1), "page_size": kv.shape[1], **options}
    indptrs = indptr_of(queries), indptr_of(pages, kv_indices.dtype)
    _, lse = call(
        aiter.mla_decode_fwd, q, kv, o, *indptrs, kv_indices, last, return_lse=True, **options
    )
    expected = attention(q, kv.view(-1, 576), ints(padded(lists)), SCALE)
    assert_near(o, expected[0])
    assert_close(lse, expected[1])


def schedule_of(works):
    """AITER's buffers for (first row, end row, start, end, rest), and a stale work after them."""
    info = [[0, -1, *work, 0] for work in [*works, (0, 1, 0, 40, 0)]]
    return {
        "work_meta_data": zero_bytes(16).view(torch.uint64),
        "work_indptr": ints([0, 1, len(works), len(works)]),
        "work_info_set": ints(info),
    }


@pytest.mark.parametrize("causal", [True, False])
def test_several_queries_a_request(call, causal):
    kv, slots = randn(24, 1, 1, 576), distinct(17, 24, torch.int32)
    first, second = slots[:10].tolist(), slots[10:].tolist()
    lists = [first[:8], first[:9], first, second[:5], second[:6], second]
    lists = lists if causal else [first] * 3 + [second] * 3
    check_decode(call, lists, kv, [3, 3], [10, 7], slots, causal=causal)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_requests_of_any_number_of_queries(call, dtype):
    kv, slots = randn(12, 1, 1, 576), ints(range(12), dtype)
    lists = [[0, 1, 2], [], [7], [7, 8], [9, 10], [9, 10, 11], []]  # the last row is padding
    check_decode(call, lists, kv, [1, 0, 3, 2], [3, 4, 2, 3], slots)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_request_without_a_query_takes_no_row(call, dtype):
    kv, lists = randn(9, 1, 1, 576), [[0, 1], [5, 6, 7, 8], []]
    check_decode(call, lists, kv, [1, 0, 1], [2, 3, 4], ints(range(9), dtype))


@pytest.mark.parametrize("queries", list(itertools.product([0, 1], repeat=4)), ids=str)
@pytest.mark.parametrize("pages", [(2, 3, 1, 4), (0, 3, 0, 2), (0, 0, 1, 0)], ids=str)
def test_any_requests_may_lack_their_query(queries, pages):
    slots = distinct(sum(pages), 12, torch.int32)
    lists = [each.tolist() for each in itertools.compress(slots.split(pages), queries)]
    lists += [[]] * (4 - len(lists))
    check_decode(eagerly, lists, randn(12, 1, 1, 576), queries, pages, slots, max_seqlen_q=1)


def test_padding_may_leave_kv_indptr_stale(call):
    kv, lists = randn(6, 1, 1, 576), [[0, 1], [2, 3, 4], [], [], []]
    check_decode(call, lists, kv, [1, 1, 0, 0, 0], [2, 3, -5, 0, 99], ints(range(6)))


def test_pages_of_several_rows(call):
    kv = randn(5, 4, 1, 576)
    lists = [[12, 13, 14, 15], [12, 13, 14, 15, 0], [4, 5], [4, 5, 6]]
    check_decode(call, lists, kv, [2, 2], [2, 1], ints([3, 0, 1]), last=[1, 3])


@pytest.mark.parametrize(("rank", "lengths"), [(0, [3, 4, 4]), (1, [3, 3, 4])])
def test_context_parallel_queries_are_causal_in_the_whole_sequence(call, rank, lengths):
    kv, lists = randn(4, 1, 1, 576), [range(length) for length in lengths]
    options = {"g_kv_indptr": ints([0, 8]), "cp_world_size": 2, "cp_rank": rank}
    check_decode(call, lists, kv, [3], [4], ints(range(4)), **options)


@pytest.mark.parametrize("splits", [None, 16])
def test_a_sparse_schedule_puts_each_rows_keys_at_a_multiple_of_k(call, splits):
    kv, slots = randn(64, 1, 1, 576), key_lists(3, 16, 64)
    works = [(0, 1, 0, 8, 8), (0, 1, 8, 16, 0), (1, 2, 16, 21, 0), (2, 3, 32, 48, 0)]
    lists = [slots[0].tolist(), slots[1, :5].tolist(), slots[2].tolist()]
    options = {"num_kv_splits": splits, **schedule_of(works)}
    check_decode(call, lists, kv, [1, 1, 1], [20, 5, 18], slots.flatten(), **options)


@pytest.mark.parametrize("fold", [1, 2])
@pytest.mark.parametrize("queries", [1, 2])
def test_a_schedule_may_fold_heads_into_requests(queries, fold):
    kv, bounds = randn(16, 1, 1, 576), [(2, 6), (9, 12)]
    works = [
        (i * queries, (i + 1) * queries, *bounds[i // fold], 0) for i in range(len(bounds) * fold)
    ]
    lists = [range(start, end - later) for start, end in bounds for later in range(queries)[::-1]]
    arguments = lists, kv, [queries] * 2, [8, 8], ints(range(16))
    check_decode(eagerly, *arguments, heads=32, **schedule_of(works))


def test_an_empty_schedule_leaves_the_keys_to_kv_indptr(call):
    options = {**schedule_of([]), "work_indptr": ints([0, 0])}
    lists = [[0, 1], [2, 3, 4]]
    check_decode(call, lists, randn(5, 1, 1, 576), [1, 1], [2, 3], ints(range(5)), **options)


@pytest.mark.parametrize(
    ("topk", "max_seqlen_q", "lists"),
    [
        (-1, 2, [[0, 1], [0, 1, 2], range(3, 8), range(3, 9)]),
        (4, 1, [[0, 1, 2], [4, 5, 6], range(8, 12), range(12, 16)]),
        (4, 2, [[0, 1, 2], [4, 5, 6], range(8, 12), range(12, 16)]),
    ],
)
def test_our_own_schedule(call, topk, max_seqlen_q, lists):
    sizes = aiter.get_mla_metadata_info_v1(3, 2, 4, torch.bfloat16, torch.bfloat16, topk > 0)
    data, indptr, works, *reduction = (
        torch.empty(shape, dtype=dtype, device=DEVICE) for shape, dtype in sizes
    )
    lengths = indptr_of([2, 2]), indptr_of([3, 6]), ints([1, 1])
    call(
        aiter.get_mla_metadata_v1, *lengths, 4, 1, True, data, works, indptr, *reduction, topk=topk
    )
    options = {"work_meta_data": data, "work_indptr": indptr, "work_info_set": works}
    kv, slots = randn(16, 1, 1, 576), ints(range(16))
    check_decode(call, lists, kv, [2, 2], [3, 6], slots, max_seqlen_q=max_seqlen_q, **options)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("page_size", [1, 16])
def test_many_queries_read_the_cache_together(monkeypatch, page_size, causal):
    monkeypatch.delattr("hipkv.compat._shared.attention.sparse_mla")
    lengths, queries, columns = [45, 16, 33], [9, 1, 20], 48 // page_size
    table = distinct(3 * columns, 3 * columns, torch.int32).view(3, columns)
    pages = [-(-length // page_size) for length in lengths]
    kv_indices = torch.cat([row[:count] for row, count in zip(table, pages, strict=True)])
    lists = seen_slots(table, page_size, lengths, queries, causal).tolist()
    last, kv = (
        [(each - 1) % page_size + 1 for each in lengths],
        randn(3 * columns, page_size, 1, 576),
    )
    check_decode(eagerly, lists, kv, queries, pages, kv_indices, last, heads=12, causal=causal)


@pytest.mark.parametrize("page_size", [1, 2])
@pytest.mark.parametrize("causal", [True, False])
def test_context_parallel_requests_in_any_pages(page_size, causal):
    """Rank 1 of 3 has the positions 1, 4 and 7 of the first request, and 1 of the second."""
    lists = [[0, 1], [0, 1, 2], [0, 1, 2], [], [4]] if causal else [[0, 1, 2]] * 3 + [[4]] * 2
    pages, kv_indices = ([3, 1], [0, 1, 2, 4]) if page_size == 1 else ([2, 1], [0, 1, 2])
    options = {"g_kv_indptr": ints([0, 9, 11]), "cp_world_size": 3, "cp_rank": 1, "causal": causal}
    kv = randn(6, page_size, 1, 576)
    check_decode(eagerly, lists, kv, [3, 2], pages, ints(kv_indices), **options)


def test_fp8_drafts_into_fp32(call):
    q, kv, o = randn(2, 4, 576, dtype=FP8), randn(2, 4, 1, 576, dtype=FP8), randn(2, 4, 512).float()
    lists = ints([0, 2]), ints([0, 2]), ints([1, 0]), ints([3])
    call(aiter.mla_decode_fwd, q, kv, o, *lists, 2, 4, q_scale=floats(0.7), kv_scale=floats(1.3))
    slots = seen_slots(ints([[1, 0]]), 4, [7], [2])
    assert_near(o, attention(q.double() * 0.7, kv.view(8, 576).double() * 1.3, slots, SCALE)[0])


def test_values_that_are_not_the_latent_are_refused():
    q, kv, indptr = randn(1, 8, 576), randn(1, 1, 1, 576), ints([0, 1])
    with pytest.raises(hipkv.Error, match="128"):
        aiter.mla_decode_fwd(q, kv, randn(1, 8, 128), indptr, indptr, ints([0]), ints([1]), 1)


@pytest.mark.parametrize("has_schedule", [False, True])
def test_no_keys_at_all(call, has_schedule):
    options = schedule_of([]) if has_schedule else {}
    check_decode(call, [[], []], randn(1, 1, 1, 576), [2], [0], ints([]), **options)


def test_rows_without_any_request():
    kv, slots = randn(1, 1, 1, 576), ints([0])
    check_decode(eagerly, [[], []], kv, [], [], slots, max_seqlen_q=1)


def test_aiters_packed_bytes_are_unsupported():
    q, o, indptr = randn(1, 8, 576), randn(1, 8, 512), ints([0, 1])
    with pytest.raises(hipkv.UnsupportedError, match="kv_buffer has type"):
        aiter.mla_decode_fwd(
            q, zero_bytes(1, 1, 1, 656), o, indptr, indptr, ints([0]), ints([1]), 1
        )


def rotated(x, angles, is_neox):
    pairs = x.double().unflatten(-1, (2, -1)).mT if is_neox else x.double().unflatten(-1, (-1, 2))
    turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * (1j * angles).exp())
    return (turned.mT if is_neox else turned).flatten(-2)


@pytest.mark.parametrize(("dtype", "is_neox"), [(torch.bfloat16, True), (FP8, False)])
def test_fused_rope_and_write(call, dtype, is_neox):
    q, k, cache = randn(2, 3, 576), randn(3, 1, 576), full((6, 1, 576), 0, dtype)
    q[0, 0, 0], angles, positions = (
        INF if dtype == FP8 else 1,
        randn(9, 1, 1, 32).float(),
        ints([7, 2]),
    )
    q_out, decode_q_pe, k_pe, zeros = call(
        aiter.fused_qk_rope_cat_and_cache_mla,
        *q.split(512, -1),
        *k.split(512, -1),
        cache,
        ints([4, 0, 2], torch.int64),
        positions,
        angles.cos(),
        angles.sin(),
        floats(0.5),
        is_neox,
        num_decode_toks_for_zeros=2,
        q_out_dtype=dtype,
    )
    expected_q, expected_k = q.double().clamp(max=448), k.double()
    for each in expected_q, expected_k[:2]:
        each[..., 512:] = rotated(each[..., 512:], angles[positions, 0].double(), is_neox)
    tolerance = 0.04 if dtype == FP8 else 5e-3
    assert q_out.dtype == dtype
    assert_near(q_out, expected_q, tolerance)
    assert_near(cache.float()[[4, 0, 2]], expected_k * 2, tolerance)
    assert not cache.float()[1::2].any()
    assert_near(k_pe, expected_k[..., 512:])
    assert_near(decode_q_pe, expected_q[..., 512:])
    assert_same_bits(zeros, full((2, 3, 512), 0, torch.bfloat16))


@pytest.mark.parametrize("left_out", ["qo_indptr", "its elements", "works"])
def test_decode_needs_only_what_the_first_release_read(call, left_out):
    q, kv, o, lists = randn(3, 4, 576), randn(9, 1, 1, 576), randn(3, 4, 512), key_lists(3, 4, 9)
    qo_indptr = {"qo_indptr": None, "its elements": ints([]), "works": indptr_of([1] * 3)}[left_out]
    options = {"work_meta_data": ints([0, 0])} if left_out == "works" else {}
    keys = indptr_of([4] * 3), lists.flatten(), None
    call(aiter.mla_decode_fwd, q, kv, o, qo_indptr, *keys, 1, **options)
    assert_near(o, attention(q, kv.view(-1, 576), lists, SCALE)[0])
