"""A decode step of DeepSeek-V4's compressor, and vLLM's chain of Triton kernels for it."""

import importlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hipkv

from .workloads import FP8, PAGE_SIZE, Entry, choose_calls, normal, shrink

VLLM_COMPRESSOR = "vllm.models.deepseek_v4.common.ops.fused_compress_quant_cache"
EPSILON, ROPE_DIM = 1e-6, 64


class Compress:
    """Each request ends a group, and each call has requests of its own."""

    def __init__(self, width: int, ratio: int, requests: int) -> None:
        self.width, self.ratio, self.overlap = width, ratio, ratio == 4
        self.requests, self.state_page_size = shrink(requests, 2), 4 if self.overlap else 8
        self.columns, span = width * (1 + self.overlap), ratio * (1 + self.overlap)
        self.calls = choose_calls(self.requests * span * width * 8)
        rows = self.calls, self.requests
        pages = self.calls * self.requests * span // self.state_page_size
        self.states = torch.randn(pages, self.state_page_size, 2 * self.columns)
        self.tables = torch.randperm(pages, dtype=torch.int32).view(*rows, -1)
        self.state_slots = (self.tables[..., -1].long() + 1) * self.state_page_size - 1
        self.values, self.gates = torch.randn(*rows, 2 * self.columns).split(self.columns, 2)
        self.bias, self.weight = torch.randn(ratio, self.columns), normal(width)
        self.positions, self.cos_sin = torch.full(rows, span - 1), torch.randn(span, ROPE_DIM)
        self.slots = torch.arange(self.calls * self.requests).view(rows)
        self.owners = torch.arange(self.requests, dtype=torch.int32)
        self.format = "deepseek_v4" if width == 512 else "indexer"
        shape = self.slots.numel() // PAGE_SIZE + 1, PAGE_SIZE
        self.data = torch.zeros(*shape, hipkv.format_info(self.format).row_bytes, dtype=torch.uint8)

    def take_written(self, _: object) -> Tensor:
        written = self.data[: -(-self.requests // PAGE_SIZE)].clone()
        self.data.zero_()
        return written

    def entries(self, launch: hipkv.Launch) -> list[Entry]:
        def run(call: int) -> None:
            hipkv.compress(
                self.values[call],
                self.positions[call],
                self.ratio,
                gates=self.gates[call],
                gate_bias=self.bias,
                overlap=self.overlap,
                value_states=self.states[..., : self.columns],
                gate_states=self.states[..., self.columns :],
                state_slots=self.state_slots[call],
                state_table=hipkv.BlockTable(self.tables[call]),
                requests=self.owners,
                decode=True,
                norm=hipkv.Norm("rms", self.weight, EPSILON),
                rotation=hipkv.Rotation(
                    "adjacent", self.positions[call], self.cos_sin, turns_last=True
                ),
                round_rotated=True,
                cache=hipkv.Cache(self.data, self.format, FP8),
                slots=self.slots[call],
                scaling=hipkv.Scaling(is_power_of_two=True),
                launch=launch,
            )

        return [Entry("hipkv", run, self.take_written)]


def vllm_compressor(peer: Any, work: object) -> Iterator[Entry]:
    """As on ROCm. On NVIDIA, vLLM pools rows of 512 with CuTe DSL."""
    if not isinstance(work, Compress):
        return
    saving = importlib.import_module(f"{peer.__package__}.save_partial_states")
    group, code_bytes, scale_bytes = (64, 576, 8) if work.width == 512 else (128, 128, 4)
    work.data.zero_()

    def run(call: int) -> None:
        shared = {
            "positions": work.positions[call],
            "state_cache": work.states,
            "slot_mapping": work.state_slots[call],
            "block_size": work.state_page_size,
            "state_width": work.columns,
            "compress_ratio": work.ratio,
            "pdl_kwargs": {"launch_pdl": False},  # as vLLM has it, since they would race
        }
        saving._SAVE_PARTIAL_STATES_KERNEL(
            kv=work.values[call], score=work.gates[call], ape=work.bias, **shared
        )
        peer.compress_norm_rope_store_triton(
            num_actual=work.requests,
            token_to_req_indices=work.owners,
            block_table=work.tables[call],
            cos_sin_cache=work.cos_sin,
            kv_cache=work.data,
            k_cache_metadata=SimpleNamespace(slot_mapping=work.slots[call]),
            head_dim=work.width,
            rope_head_dim=ROPE_DIM,
            overlap=work.overlap,
            use_fp4_cache=False,
            rms_norm_weight=work.weight,
            rms_norm_eps=EPSILON,
            quant_block=group,
            token_stride=code_bytes,
            scale_dim=scale_bytes,
            **shared,
        )

    yield Entry("vLLM-Triton", run, work.take_written)
