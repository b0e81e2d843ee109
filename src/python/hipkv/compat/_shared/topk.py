"""Top-k as the engines define it."""

import torch
from torch import Tensor

import hipkv
from hipkv import ArgumentError, UnsupportedError

from .rows import count_up


def top_k(scores: Tensor, k: int, lengths: Tensor, starts: Tensor | None = None) -> Tensor:
    """Indices from each row's start. A row of at most k lists them all, even those of NaN."""
    ends = lengths if starts is None else starts + lengths
    chosen: Tensor = hipkv.topk(scores, k, starts=starts, ends=ends).indices
    columns, lengths = count_up(k, scores), lengths[:, None]
    return chosen.where(lengths > k, columns.where(columns < lengths, -1))


def shifted(indices: Tensor, offsets: Tensor) -> Tensor:
    return (indices + offsets.view(-1, 1)).where(indices >= 0, -1).int()


def leading_rows(logits: Tensor, rows: int, stride0: int, stride1: int) -> Tensor:
    """Upstream's kernels step by the given strides, so those must be the tensor's."""
    if logits.ndim != 2 or not 0 <= rows <= logits.shape[0]:
        raise ArgumentError(f"logits has shape {list(logits.shape)}; expected {rows} rows")
    for axis, (extent, stride) in enumerate([(rows, stride0), (logits.shape[1], stride1)]):
        if extent > 1 and logits.numel() and stride != logits.stride(axis):
            raise UnsupportedError(
                f"stride{axis} is {stride}; expected that of logits, {logits.stride(axis)}"
            )
    return logits[:rows]


def decode_lengths(seq_lens: Tensor, next_n: int, rows: int) -> Tensor:
    """seq_lens: [batch], for rows that end causally; or [batch, next_n], one for each row."""
    if seq_lens.ndim == 1 and next_n != 1:
        seq_lens = seq_lens[:, None] - count_up(next_n, seq_lens).flip(0)
    return seq_lens.flatten()[:rows]


def store_rows(values: Tensor, destination: Tensor, name: str) -> None:
    """Into the corner of a buffer that may be larger."""
    rows, width = values.shape
    if destination.ndim != 2 or destination.shape[0] < rows or destination.shape[1] < width:
        raise ArgumentError(
            f"{name} has shape {list(destination.shape)}; expected at least {[rows, width]}"
        )
    if destination.dtype not in (values.dtype, torch.int64):
        raise hipkv.DTypeError(f"{name} has type {destination.dtype}; expected {values.dtype}")
    destination[:rows, :width] = values
