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
    # The library beside the command is this build, whatever else is installed.
    folder = Path(__file__).parent / "bin"
    paths = [str(folder), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
    os.execv(folder / "hipkv", ["hipkv", *sys.argv[1:]])


if __name__ == "__main__":
    main()
