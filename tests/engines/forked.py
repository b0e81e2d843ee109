"""Runs a script in a fork of a process that has imported an engine, which takes most of a test.

The engine's own processes are then forks too. No GPU runtime allows that, but the emulator does.
"""

import atexit
import multiprocessing
import os
import runpy
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path

# generate.py imports these too before the engine loads its plug-ins, so no patch comes any later.
IMPORTS = {
    "vllm": ["vllm.entrypoints.llm"],
    "sglang": ["sglang.srt.entrypoints.engine", "sglang.srt.managers.scheduler"],
}
COMMON_IMPORTS = ["hipkv", "torch", "transformers.modeling_utils"]

# Waiting for the server adds its children to this process's CPU time.
atexit.register(forkserver._forkserver._stop)


def _run(script, arguments, environment, log):
    import torch

    with open(log, "a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.update(environment, VLLM_WORKER_MULTIPROC_METHOD="fork")
    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *arguments, **options: None  # SGLang asks for spawn
    sys.argv[1:] = arguments
    sys.path.insert(0, str(script.parent))
    runpy.run_path(str(script), run_name="__main__")


def run_forked(engine, script, arguments, environment, timeout):
    """Returns the exit status and the output."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(COMMON_IMPORTS + IMPORTS[engine])
    with tempfile.NamedTemporaryFile() as log:
        process = context.Process(target=_run, args=(script, arguments, environment, log.name))
        process.start()
        process.join(timeout)
        process.kill()
        return process.exitcode, Path(log.name).read_text(errors="replace")
