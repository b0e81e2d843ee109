"""The hipkv command, which a wheel carries so that users can check their own build."""

import importlib.util
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    """Replaces this process with the command."""
    # A ROCm from pip keeps its runtime where no loader looks.
    rocm = importlib.util.find_spec("_rocm_sdk_core")
    if rocm and rocm.origin:
        os.environ.setdefault("ROCM_PATH", str(Path(rocm.origin).parent))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that
    os.execv(Path(__file__).parent / "bin" / "hipkv", ["hipkv", *sys.argv[1:]])


if __name__ == "__main__":
    main()
