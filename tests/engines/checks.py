"""Runs docs/examples/engines/generate.py as a user would, and reads what it prints."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "docs/examples/engines"
TAKES_OVER = "takes over the cache writes"
DISAGREES = "the engine disagrees with transformers"
SHORT = "--k", "16", "--new-tokens", "4"
PREFILL_ROWS = 4096  # on a GPU the prompts have more, and decode far fewer


def run_python(*arguments, status=0, **environment):
    result = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    print(result.stdout)
    assert result.returncode == status, result.stdout[-20000:]
    return result.stdout


def generate(engine, model, *flags, options=None, **keywords):
    flags += "--engine", engine, "--model", model, "--options", json.dumps(options or {})
    return run_python(EXAMPLES / "generate.py", *flags, **keywords)


def figure(output, name):
    return float(re.search(rf"^{name}:? ([\d.]+)", output, re.MULTILINE)[1])


def assert_faults_are_noticed(output, fault):
    assert DISAGREES in output
    if fault == "indexer-layout":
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
