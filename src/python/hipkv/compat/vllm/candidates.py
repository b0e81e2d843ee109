"""DeepSeek-V4.1's candidate blocks."""

import torch
from torch import Tensor

import hipkv

from .._shared.topk import store_rows


def _for_each_row(bounds: Tensor | None, row_repeat: int, logits: Tensor) -> Tensor | None:
    """Upstream's rows of a group have one end, where hipkv's would end causally."""
    if row_repeat < 1:
        raise hipkv.ArgumentError(f"row_repeat is {row_repeat}; expected 1 or more")
    if bounds is not None and row_repeat > 1:
        bounds = bounds.repeat_interleave(row_repeat)
    return None if bounds is None else bounds[: logits.shape[0]]


def select_candidate_blocks(
    logits: Tensor,
    row_ks: Tensor | None,
    row_ke: Tensor,
    topk_blocks: int,
    block_size: int,
    out: Tensor,
    row_repeat: int = 1,
    score_dtype: torch.dtype | None = None,
) -> None:
    """Each row's best blocks, with its newest among them, counted from its start; then -1."""
    starts, ends = (_for_each_row(bounds, row_repeat, logits) for bounds in (row_ks, row_ke))
    # Rounding keeps the order, so the maxima of rounded scores are the rounded maxima.
    scores = logits if score_dtype is None else logits.to(score_dtype)
    blocks = hipkv.top_blocks(scores, topk_blocks, block_size, starts=starts, ends=ends)
    store_rows(blocks, out, "out")


def apply_candidate_mask(
    logits: Tensor,
    row_ks: Tensor | None,
    row_ke: Tensor,
    candidate_blocks: Tensor,
    block_size: int,
    row_repeat: int = 1,
) -> None:
    """Leaves -inf outside each row's range and outside its blocks."""
    rows, width = logits.shape
    if width == 0:
        return
    starts, ends = (_for_each_row(bounds, row_repeat, logits) for bounds in (row_ks, row_ke))
    assert ends is not None
    blocks, last = candidate_blocks[:rows], logits[:, -1].clone()
    hipkv.mask_blocks(logits, blocks, block_size, starts=starts, ends=ends)
    # For a block that starts past the width, upstream keeps the last column if the row sees it.
    room = width - (torch.zeros_like(ends) if starts is None else starts)
    has_far_block = (blocks.long() * block_size >= room[:, None]).any(1)
    logits[:, -1] = last.where(has_far_block & (room > 0) & (ends >= width), logits[:, -1])
