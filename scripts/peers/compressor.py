"""A decode step of the compressors of DeepSeek-V4 and V4.1, and vLLM's Triton kernels for it."""

import importlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hipkv

from .workloads import FP8, PAGE_SIZE, Entry, choose_calls, normal, shrink

VLLM_COMPRESSOR = "vllm.models.deepseek_v4.common.ops.fused_compress_quant_cache"
VLLM_V41_COMPRESSOR = VLLM_COMPRESSOR.replace("v4.", "v41.")
EPSILON, ROPE_DIM = 1e-6, 64


class Compress:
    """Each request ends a group, and each call has requests of its own.

    V4.1 has the ratios 1 and 2. It keeps its state in rings, and also wants the unrotated row.
    """

    def __init__(self, width: int, ratio: int, requests: int) -> None:
        self.width, self.ratio, self.overlap = width, ratio, ratio == 4
        self.requests, self.state_page_size = shrink(requests, 2), 4 if self.overlap else 8
        self.is_v41 = ratio <= 2
        self.columns, span = width * (1 + self.overlap), ratio * (1 + self.overlap)
        self.calls = choose_calls(self.requests * span * width * 8)
        rows = self.calls, self.requests
        pages = self.calls * self.requests * max(span // self.state_page_size, 1)
        self.states = torch.randn(pages, self.state_page_size, 2 * self.columns)
        self.tables = torch.randperm(pages, dtype=torch.int32).view(*rows, -1)
        in_page = (span - 1) % self.state_page_size
        self.state_slots = self.tables[..., -1].long() * self.state_page_size + in_page
        self.inputs = torch.randn(*rows, min(ratio, 2) * self.columns)
        self.values, self.gates = self.inputs[..., : self.columns], self.inputs[..., self.columns :]
        self.out = torch.empty(*rows, width, dtype=torch.bfloat16)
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

    def options_of_model(self, call: int) -> dict[str, Any]:
        options: dict[str, Any] = {"state_slots": self.state_slots[call]}
        if self.ratio > 1:
            options["gates"] = self.gates[call]
            options["value_states"], options["gate_states"] = self.states.split(self.columns, 2)
        if self.is_v41:
            return options | {"out": self.out[call], "round_normed": True}
        options["state_table"] = hipkv.BlockTable(self.tables[call])
        return options | {"requests": self.owners, "gate_bias": self.bias, "overlap": self.overlap}

    def entries(self, launch: hipkv.Launch) -> list[Entry]:
        def run(call: int) -> None:
            hipkv.compress(
                self.values[call],
                self.positions[call],
                self.ratio,
                **self.options_of_model(call),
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
    if not isinstance(work, Compress) or work.is_v41:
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


def vllm_v41_compressor(peer: Any, work: object) -> Iterator[Entry]:
    """It has a chain of two kernels. For 584 bytes on ROCm, the first can also store the row."""
    if not isinstance(work, Compress) or not work.is_v41:
        return
    starts = torch.arange(work.requests + 1, dtype=torch.int32)

    def pool(call: int, **cache: Tensor) -> None:
        peer.fused_save_compress_norm(
            *(work.inputs[call], work.positions[call], work.states, work.state_slots[call]),
            *(starts, work.owners, work.weight, EPSILON, work.ratio, work.out[call]),
            **cache,
        )

    def chain(call: int) -> None:
        pool(call)
        rows = work.out[call], work.positions[call], work.cos_sin
        peer.rope_quant_insert(*rows, work.data, work.slots[call], work.ratio)

    def fused(call: int) -> None:
        pool(call, kv_cache=work.data, kv_slot_mapping=work.slots[call], cos_sin_cache=work.cos_sin)

    for name, run in ("vLLM-Triton", chain), ("vLLM-Triton-fused", fused):
        work.data.zero_()
        yield Entry(name, run, work.take_written)
