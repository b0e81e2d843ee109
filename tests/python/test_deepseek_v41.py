"""DeepSeek-V4.1's attention layers on hipkv, in chunks and in decode, against plain PyTorch."""

from collections import defaultdict

import pytest
import torch

import hipkv
import v41_model as model
from hipkv import BlockTable, Cache, IndexerKeys, Keys, Norm, Rotation
from support import DEVICE, INF, IS_EMULATOR, assert_near, distinct, full, zero_bytes
from v4_support import angles
from v41_model import BLOCK_SIZE, EPSILON, INDEXER_HEADS, ROLES, SOFTMAX_SCALE

# A GPU takes the model's own sizes, with which candidates matter only past 16,384 keys.
TOKENS, CHUNK, WINDOW, K, BLOCKS = (
    (128, 41, 16, 8, 4) if IS_EMULATOR else (20480, 509, 128, 512, 2048)
)
PAGE_SIZE, DECODE_STEPS, LEAST_AGREEMENT = 64, 4, 0.99
PAGES = TOKENS // PAGE_SIZE


def new_cache(format, ratio=1):
    shape = PAGES, PAGE_SIZE // ratio
    if format == "plain":
        return Cache(full((*shape, 512), torch.nan, torch.bfloat16), rope_dim=64)
    data = zero_bytes(*shape, hipkv.format_info(format).row_bytes)
    return Cache(data, format, None if "fp4" in format else "fp8_e4m3")


class Stack:
    """One request's caches, and what its layers hand on within a step."""

    def __init__(self, layers, window_format, compressed_format):
        self.pages = distinct(PAGES, PAGES, torch.int32)[None]
        self.windows = {layer: new_cache(window_format) for layer in layers}
        self.written = {
            layer: (
                new_cache(compressed_format, layer.role.ratio),
                new_cache("indexer_mxfp4", layer.role.ratio),
                full((2, 1, 2, 512), torch.nan, torch.float32),
            )
            for layer in layers
            if layer.role.writes
        }

    def last_slots(self, width, ratio=1):
        table = BlockTable(self.pages, PAGE_SIZE // ratio)
        options = {"requests": self.requests, "compression": ratio}
        return hipkv.window_slots(table, self.positions, width, **options).slots

    def rows_of(self, layer):
        size = PAGE_SIZE // layer.role.ratio
        slots = self.pages[0, :, None] * size + torch.arange(size, device=DEVICE)
        return torch.cat(hipkv.mla_get(self.written[layer][0], slots.flatten()), 1)

    def write(self, layer):
        positions, ratio = self.positions, layer.role.ratio
        self.rows, self.keys, (value_states, gate_states) = self.written[layer]
        options = {"rotation": self.rotation, "slots": self.last_slots(1, ratio)[:, 0]}
        options |= {"round_normed": True}
        pooling = {"value_states": value_states, "gate_states": gate_states}
        pooling |= {"gates": layer.gates[positions], "state_slots": positions % 2}
        unrotated = full((len(positions), 512), 0, torch.bfloat16)
        hipkv.compress(
            layer.values[positions],
            positions,
            ratio,
            norm=Norm("rms", layer.row_norm, EPSILON),
            cache=self.rows,
            out=unrotated,
            round_rotated="v41" not in self.rows.format,
            **options | (pooling if ratio > 1 else {}),
        )
        keys = (unrotated.float() @ layer.key_projection.float()).bfloat16()
        norm = Norm("rms", layer.key_norm, EPSILON)
        hipkv.compress(
            keys, positions, ratio, norm=norm, cache=self.keys, round_rotated=True, **options
        )

    def select(self, layer):
        positions, (ratio, writes, _) = self.positions, layer.role
        scales = zero_bytes(len(positions), INDEXER_HEADS, 4)
        query = hipkv.indexer_quantize(
            layer.query[positions],
            layer.weights[positions],
            rotation=self.rotation,
            out_scales=scales,
        )
        table = BlockTable(self.pages, PAGE_SIZE // ratio)
        keys = IndexerKeys(
            self.keys, table, positions=positions, requests=self.requests, pool_size=ratio
        )
        if ratio == 1 and writes:
            scores = hipkv.indexer_scores(*query, keys, TOKENS, query_scales=scales)
            self.blocks = hipkv.top_blocks(scores, BLOCKS, BLOCK_SIZE, ends=positions + 1)
            self.chosen = hipkv.topk(scores, K, ends=positions + 1).indices
            self.slots = hipkv.index_to_slot(table, self.chosen, requests=self.requests).slots
            return
        candidates = {} if writes else {"blocks": self.blocks, "block_size": BLOCK_SIZE}
        self.slots, self.chosen, *_ = hipkv.select(
            *query, keys, K, table, query_scales=scales, keep_pools=True, tokens=True, **candidates
        )

    def forward(self, layer, positions):
        self.positions, self.requests = positions, torch.zeros_like(positions)
        self.rotation = Rotation("adjacent", positions, layer.cos_sin, turns_last=True)
        q, window = layer.q[positions], self.windows[layer]
        hipkv.mla_set(
            window,
            self.last_slots(1)[:, 0],
            *layer.window_rows[positions].split(window.widths, 1),
            rotation=self.rotation,
            query=q[..., -64:],
            query_out=q[..., -64:],
        )
        if layer.role.writes:
            self.write(layer)
        if layer.role.selects:
            self.select(layer)
        return hipkv.sparse_mla(
            q,
            Keys(window, self.last_slots(WINDOW)),
            SOFTMAX_SCALE,
            extra_keys=Keys(self.rows, self.slots) if layer.role.ratio else None,
            sinks=layer.sinks,
            inverse_rotation=self.rotation,
        ).out


def agreement(chosen, scores):
    """For each row that has a choice, the share of the best that are among `chosen`."""
    k, counts = chosen.shape[1], (scores > -INF).sum(1)
    is_chosen = model.as_mask(chosen, scores.shape[1])
    assert torch.equal(is_chosen.sum(1), counts.clamp(max=k))
    assert (scores[is_chosen] > -INF).all() and is_chosen[scores == INF].all()
    return is_chosen.gather(1, scores.topk(k).indices).float().mean(1)[counts > k]


def steps():
    positions = torch.arange(TOKENS, device=DEVICE)
    return *positions[:-DECODE_STEPS].split(CHUNK), *positions[-DECODE_STEPS:].split(1)


@pytest.mark.parametrize(
    "window_format, compressed_format",
    [["plain"] * 2, ["deepseek_v4"] * 2, ["deepseek_v41", "deepseek_v41_fp4"]],
)
def test_shared_caches_candidate_blocks_and_the_mxfp4_indexer(window_format, compressed_format):
    """A near tie may swap keys, so the model follows hipkv's choices, which are checked apart.

    The same holds for rows in fp4, where one code that rounds the other way outweighs all else.
    """
    tables = angles(TOKENS), angles(TOKENS)
    layers = [model.Layer(role, TOKENS, tables[role.ratio > 0]) for role in ROLES]
    stack = Stack(layers, window_format, compressed_format)
    windows = {layer: model.window_rows(layer, window_format) for layer in layers}
    written = {
        each: model.compressed_rows_and_keys(each, compressed_format) for each in stack.written
    }
    shares = defaultdict(list)
    for positions in steps():
        rows = chosen = None
        for index, layer in enumerate(layers):
            out, (ratio, writes, selects) = stack.forward(layer, positions), layer.role
            if writes:
                rows, keys = written[layer]
                rows = stack.rows_of(layer) if "fp4" in compressed_format else rows
            if selects:
                scores, chosen = model.scores(layer, keys, positions), stack.chosen
                if not writes:
                    scores = model.within(scores, stack.blocks)
                elif ratio == 1:
                    shares["blocks"] += [
                        agreement(stack.blocks, model.block_scores(scores, positions))
                    ]
                shares[f"keys of layer {index}"] += [agreement(chosen, scores)]
            expected = model.attend(layer, windows[layer], WINDOW, rows, chosen, positions)
            assert_near(out, expected, 1e-2)
    means = {name: torch.cat(each).mean().item() for name, each in shares.items()}
    print(means)
    if "fp4" in compressed_format:
        for layer, (rows, _) in written.items():
            assert (stack.rows_of(layer) != rows).float().mean() <= 1e-4
    assert len(means) == 5 and all(mean >= LEAST_AGREEMENT for mean in means.values()), means
