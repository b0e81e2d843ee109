"""Runs docs/examples/engines/generate.py as a user would, and reads what it prints."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from forked import run_forked

import hipkv

EXAMPLES = Path(__file__).parents[2] / "docs/examples/engines"
TAKES_OVER = "takes over the cache writes"
DISAGREES = "the engine disagrees with the reference"
SHORT = "--k", "16", "--new-tokens", "4"
PREFILL_ROWS = 4096  # on a GPU the prompts have more, and decode far fewer
TIMEOUT = 900


def _checked(status, expected_status, output):
    print(output)
    assert status == expected_status, output[-20000:]
    return output


def run_python(*arguments, status=0, **environment):
    result = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT,
    )
    return _checked(result.returncode, status, result.stdout)


def generate(engine, model, *flags, options=None, status=0, fresh=False, **environment):
    """`fresh` starts every process anew, which a variable that is read on import needs."""
    flags += "--engine", engine, "--model", model, "--options", json.dumps(options or {})
    script = EXAMPLES / "generate.py"
    if fresh or hipkv.platform != "emulator":
        return run_python(script, *flags, status=status, **environment)
    found, output = run_forked(engine, script, flags, environment, TIMEOUT)
    return _checked(found, status, output)


def figure(output, name):
    return float(re.search(rf"^{name}:? ([\d.]+)", output, re.MULTILINE)[1])


def assert_faults_are_noticed(output, fault):
    assert DISAGREES in output
    if fault in ("indexer-layout", "candidates"):
        assert figure(output, "chosen keys") < 90
    else:
        assert figure(output, "logprobs: RMS error") > 0.1


def assert_idle_plug_in_imports_nothing(group):
    program = f"""
import sys
from importlib.metadata import entry_points
entry_points(group="{group}")["hipkv"].load()()
assert not {{"hipkv", "torch", "sglang", "vllm"}} & sys.modules.keys()
"""
    run_python("-c", program, HIPKV_ENABLE="")
