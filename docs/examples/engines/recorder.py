"""Notes which keys an engine's layers choose, in the process that runs them.

A dense model chooses none, so a row's notes are the slot of its last key and the slot it wrote.
The notes are made on the device, so they also work in a replayed graph.
"""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import hipkv

CAPACITY = 1 << 15
LATER_DRAFTS = -1  # in place of a layer: drafts that reuse the selection of the first
DENSE = -2  # in place of a layer: all of a dense model's
CANDIDATES = -3  # in place of a layer: DeepSeek-V4.1's candidate blocks
IS_DENSE = "GENERATE_DENSE_MODEL"  # the environment variable by which the workers know


class Notes:
    def __init__(self, input_width: int, width: int, device: torch.device) -> None:
        self.count = torch.zeros((), dtype=torch.int64, device=device)
        self.eager_count = 0  # a replay advances only `count`
        self.positions = torch.full((CAPACITY,), -1, device=device)
        self.inputs = torch.zeros(CAPACITY, input_width, device=device)
        self.tokens = torch.zeros(CAPACITY, width, dtype=torch.int32, device=device)

    def add(self, positions: Tensor, inputs: Tensor, tokens: Tensor) -> None:
        rows = (self.count + torch.arange(len(positions), device=positions.device)) % CAPACITY
        self.positions[rows] = positions.long()
        self.inputs[rows] = inputs[:, : self.inputs.shape[1]].float()
        self.tokens[rows] = tokens[: len(rows)]
        self.count += len(rows)


_notes: dict[int, Notes] = {}


def _watch_dense_attention() -> None:
    mla_set, dense_mla, written = hipkv.mla_set, hipkv.dense_mla, {}

    def write(cache: hipkv.Cache, slots: Tensor, *arguments: Any, **options: Any) -> None:
        written["slots"] = slots
        mla_set(cache, slots, *arguments, **options)

    def attend(q: Tensor, cache: Any, table: Any, lengths: Any, *rest: Any, **options: Any) -> Any:
        if not q.is_meta:  # as in a plan
            paged = dataclasses.replace(table, page_size=cache.data.shape[1])
            last = hipkv.slot_mapping(
                paged, lengths, len(q), query_indptr=options["query_indptr"], positions=True
            )
            slots = torch.stack([last.slots, written["slots"][: len(q)]], 1)
            note(DENSE, last.positions, q[:, 0], slots.int())
        return dense_mla(q, cache, table, lengths, *rest, **options)

    hipkv.mla_set, hipkv.dense_mla = write, attend


def watch(hook: Callable[..., None]) -> None:
    """`hook` sees every module of a sparse model. It would get in the way of compiling others."""
    if os.environ.get(IS_DENSE):
        _watch_dense_attention()
    else:
        torch.nn.modules.module.register_module_forward_hook(hook, with_kwargs=True)


def note(
    layer: int,
    positions: Tensor,
    inputs: Tensor,
    tokens: Tensor,
    is_replayed: bool = False,
    input_width: int = 16,
) -> None:
    """`is_replayed`: the call comes from between the pieces of a graph."""
    if layer not in _notes:
        _notes[layer] = Notes(input_width, tokens.shape[1], tokens.device)
    _notes[layer].add(positions, inputs, tokens)
    _notes[layer].eager_count += 0 if is_replayed else len(positions)


@torch.inference_mode()
def clear() -> None:
    for notes in _notes.values():
        notes.count.zero_()
        notes.eager_count = 0


def save(folder: str) -> None:
    choices = {}
    for layer, notes in _notes.items():
        count = int(notes.count)
        assert count <= CAPACITY, "there were too many rows to note"
        parts = [part[:count].cpu() for part in (notes.positions, notes.inputs, notes.tokens)]
        choices[layer] = *parts, torch.tensor([count - notes.eager_count])
    torch.save(choices, f"{folder}/choices-{os.getpid()}.pt")


def load(folder: Path, device: str) -> dict[int, list[Tensor]]:
    """The rows of all ranks. Those may have seen the same rows, or each its own."""
    ranks = [torch.load(path, map_location=device) for path in folder.glob("choices-*.pt")]
    return {
        layer: list(map(torch.cat, zip(*(r[layer] for r in ranks if layer in r), strict=True)))
        for layer in set().union(*ranks)
    }
