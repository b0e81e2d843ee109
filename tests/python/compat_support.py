"""What the tests of the drop-ins share."""

import itertools

import torch

import hipkv
from support import FP8, as_bytes, randn

FNUZ = torch.float8_e4m3fnuz
IS_FNUZ = hipkv.device_info().architecture == "gfx942"
DEVICE_FP8, VLLM_DIVISOR = (FNUZ, 224) if IS_FNUZ else (FP8, 448)


def indexer_pages(pages, page_size, dtype=DEVICE_FP8, is_shuffled=False):
    """Random bytes [pages, page_size, 132], with their keys and scales."""
    keys = randn(pages * page_size, 128, dtype=dtype)
    scales = randn(pages * page_size).float().abs() + 0.5
    return packed_pages(keys, scales, page_size, is_shuffled), keys, scales


def packed_pages(keys, scales, page_size, is_shuffled):
    codes = as_bytes(keys)
    if is_shuffled:
        codes = codes.view(-1, 16, 8, 16).transpose(1, 2)
    parts = codes.reshape(-1, page_size * 128), as_bytes(scales).view(-1, page_size * 4)
    return torch.cat(parts, 1).view(-1, page_size, 132)


def sorted_top_k(scores, k, lengths, starts=None):
    """Ascending indices from each row's start, by Python's sort, and then -1."""
    rows = []
    for row, length, start in zip(
        scores.tolist(), lengths, starts or [0] * len(lengths), strict=True
    ):
        best = sorted(range(length), key=lambda i, row=row[start:]: -row[i])[:k]
        rows.append(sorted(best) + [-1] * (k - len(best)))
    return rows


def padded(lists):
    width = max(1, *map(len, lists))
    return [[*each, *[-1] * (width - len(each))] for each in lists]


def unpacked(values, indptr):
    bounds = indptr.tolist()
    return [values[start:end].tolist() for start, end in itertools.pairwise(bounds)]
