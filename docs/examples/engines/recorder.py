"""Notes which keys an engine's layers choose, in the process that runs them.

The notes are made on the device, so they also work in a replayed graph.
"""

from collections.abc import Callable

import torch
from torch import Tensor

CAPACITY, INPUT_ELEMENTS = 1 << 15, 16


class Notes:
    def __init__(self, width: int, device: torch.device) -> None:
        self.count = torch.zeros((), dtype=torch.int64, device=device)
        self.positions = torch.full((CAPACITY,), -1, device=device)
        self.inputs = torch.zeros(CAPACITY, INPUT_ELEMENTS, device=device)
        self.tokens = torch.zeros(CAPACITY, width, dtype=torch.int32, device=device)

    def add(self, positions: Tensor, inputs: Tensor, tokens: Tensor) -> None:
        rows = (self.count + torch.arange(len(positions), device=positions.device)) % CAPACITY
        self.positions[rows] = positions.long()
        self.inputs[rows] = inputs[:, :INPUT_ELEMENTS].float()
        self.tokens[rows] = tokens[: len(rows)]
        self.count += len(rows)


_notes: dict[int, Notes] = {}


def watch(hook: Callable[..., None]) -> None:
    torch.nn.modules.module.register_module_forward_hook(hook, with_kwargs=True)


def note(layer: int, positions: Tensor, inputs: Tensor, tokens: Tensor) -> None:
    if layer not in _notes:
        _notes[layer] = Notes(tokens.shape[1], tokens.device)
    _notes[layer].add(positions, inputs, tokens)


@torch.inference_mode()
def clear() -> None:
    for notes in _notes.values():
        notes.count.zero_()


def save(path: str) -> None:
    counts = {layer: int(notes.count) for layer, notes in _notes.items()}
    assert max(counts.values(), default=0) <= CAPACITY, "there were too many rows to note"
    choices = {
        layer: [part[: counts[layer]].cpu() for part in (n.positions, n.inputs, n.tokens)]
        for layer, n in _notes.items()
    }
    torch.save(choices, path)
