import torch

import hipkv
from hipkv import BlockTable, Cache, Launch
from support import (
    assert_same_bits,
    distinct,
    ints,
    randn,
    slots_of,
)

MORE_TRACERS = ["dynamic", "symbolic_fx", "jit"]


def table(**options):
    return BlockTable(ints([[7, 3], [5, 6]]), 16, **options)


def test_advance_step(call):
    seq_lens = ints([16, 3, 9])
    step = call(
        hipkv.advance_step, table(), ints([[11, 12], [21, 22]]), seq_lens, accepted=ints([1, 2])
    )
    assert seq_lens.tolist() == [17, 5, 9]
    assert [each.tolist() for each in step] == [[11, 22, 0], [16, 4, 0], [48, 84, -1]]


def test_slot_mapping(call):
    mapping = call(
        hipkv.slot_mapping,
        table(),
        ints([17, 1]),
        4,
        query_indptr=ints([0, 2, 3]),
        positions=True,
        requests=True,
    )
    assert [each.tolist() for each in mapping] == [[127, 48, 80, -1], [15, 16, 0, 0], [0, 0, 1, -1]]


def test_index_to_slot(call):
    indices, fault = ints([[-1, 17, 32, 2]]), ints([0], torch.int64)
    slots, counts = call(
        hipkv.index_to_slot,
        table(),
        indices,
        requests=ints([1]),
        compact=True,
        counts=True,
        launch=Launch(fault=fault),
    )
    assert (slots.tolist(), counts.tolist()) == ([[97, 82, -1, -1]], [2])
    assert hipkv.decode_fault(fault) == ("position", 0, 2)


def test_index_to_slot_for_one_rank():
    slots, _ = hipkv.index_to_slot(table(world_size=2, rank=1, interleave=2), ints([[1, 2, 7]]))
    assert slots.tolist() == [[-1, 112, 115]]


def test_window_slots(call):
    slots, counts = call(hipkv.window_slots, table(), ints([33, 3]), 3, compression=2, counts=True)
    assert (slots.tolist(), counts.tolist()) == ([[126, 127, 48], [80, 81, -1]], [3, 2])


def test_window_slots_with_starts_and_ends(call):
    bounds = {"starts": ints([32, 0]), "ends": ints([34, 6]), "compression": 2}
    slots = call(hipkv.window_slots, table(), ints([0, 3]), 3, **bounds).slots
    assert slots.tolist() == [[48, -1, -1], [80, 81, 82]]


def test_pack_indices(call):
    packed, indptr = call(
        hipkv.pack_indices, ints([[4, 9, 6], [1, 2, 3]]), ints([2, 1]), num_slots=8
    )
    assert (packed[:3].tolist(), indptr.tolist()) == ([4, -1, 1], [0, 2, 3])


def test_kpool_fit(call):
    assert call(hipkv.kpool_fit, ints([[9, 8, 7, 100, -1]]), 3).tolist() == [[9, 8, 100]]


def test_row_offsets(call):
    cache = Cache(randn(2, 2, 16, 576)[:, 0])
    assert call(hipkv.row_offsets, cache, ints([17, -1])).tolist() == [19008, -1]


def test_list_pages(call):
    pages, indptr, last = call(hipkv.list_pages, table(), ints([17, 16]), last_page_lens=True)
    assert (pages[:3].tolist(), indptr.tolist(), last.tolist()) == ([7, 3, 5], [0, 2, 3], [1, 16])


def test_split_pages(call):
    assert call(hipkv.split_pages, ints([[3, 7]]), 2).tolist() == [[6, 7, 14, 15]]


def test_block_table_transform(call):
    pages = distinct(3 * 32, 1000, torch.int32).view(3, 32)
    padded = torch.nn.functional.pad(pages, (0, 0, 0, 125))
    out = call(hipkv.block_table_transform, pages, num_heads=3, head=1)
    assert_same_bits(out, slots_of(padded * 3 + 1, 4).T[None].int())


def test_slot_mapping_without_a_table(call):
    mapped = call(hipkv.slot_mapping, None, ints([6, 2]), 4, requests=True)
    assert (mapped.slots, mapped.positions.tolist()) == (None, [4, 5, 0, 1])
    assert mapped.requests.tolist() == [0, 0, 1, 1]
