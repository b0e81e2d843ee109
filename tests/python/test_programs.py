"""The examples and scripts, as a user runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import IS_EMULATOR

ROOT = Path(__file__).parents[2]


def python(*arguments, **environment):
    command, environment = [sys.executable, *arguments], {**os.environ, **environment}
    return subprocess.check_output(command, env=environment, text=True, timeout=600)


def test_decode():
    assert "[2.0, 3.0]" in python(ROOT / "docs/examples/decode.py")


@pytest.mark.parametrize("ranks", [2, 4] if IS_EMULATOR else [torch.cuda.device_count()])
def test_context_parallel(ranks):
    torchrun = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--local-addr=127.0.0.1",
    ]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    example = ROOT / "docs/examples/context_parallel.py"
    output = python(*torchrun, example, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    assert f"{ranks} ranks chose the tokens of one" in output


def test_models():
    models = "deepseek_v32", "glm_moe_dsa", "glm5_next"
    lines = python(ROOT / "docs/examples/models/compare.py", "--small", *models).splitlines()
    rows = [line.replace("%", "").split()[2:] for line in lines if line[:1].isdigit()]
    table = torch.tensor([list(map(float, row)) for row in rows]).view(len(models), 6, 7)
    their_error, our_error, _, _, our_agreement, _, _ = table.unbind(2)
    assert (our_error <= 1.5 * their_error).all() and (their_error < 1).all()
    # The wrong RoPE pairing gives about 70, and kpool without its bias about 80.
    assert (our_agreement.mean(1) > 93).all()


def test_compare_peers():
    cases = [f"decode/{format}/h4/b2" for format in ("fp8-512", "fp8-656", "dsv4-584")]
    cases += ["prefill/bf16-576/h4/k128", "topk/r2/n999/k8", "mla_set/fp8/n9", "mla_get/bf16/n9"]
    cases += [
        "decode/dsv4-584/h4/b2/q3",
        "dense/bf16-576/h4/b2/n99/q2",
        "dense/fp8-576/h4/b2/n99/qfp8",
    ]
    cases += [f"prefill/bf16-576/h4/k128/{kind}" for kind in ("overlap", "causal")]
    cases += ["decode/fp8-576/h4/b2/qfp8", "prefill/fp8-576/h4/k128/qfp8"]
    cases += ["select/decode/h4/b2/n99/k8/q2", "select/prefill/h4/t3/n99/k8"]
    cases += ["compress/decode/d512/r4/pages/b2"]  # which has no form in plain PyTorch
    output = python(ROOT / "scripts/compare-peers", "--json", *cases)
    lines = [*map(json.loads, output.splitlines())]
    assert [line["case"] for line in lines if line["library"] == "PyTorch"] == cases[:-1]
    assert [line["case"] for line in lines if line["library"] == "hipkv"] == cases


def test_host_time():
    assert "mla_set" in python(ROOT / "scripts/host-time")
