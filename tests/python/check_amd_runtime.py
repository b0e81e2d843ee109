"""usage: check_amd_runtime.py MOCK_RUNTIME

With hipkv built for AMD: a HIP runtime that a framework has loaded is the one that gets the calls,
even if hipkv was imported first and ROCM_PATH offers another.
"""

import ctypes
import os
import shutil
import sys
import tempfile

import numpy

import hipkv
from disguise import OnDevice

with tempfile.TemporaryDirectory() as folder:
    os.mkdir(f"{folder}/lib")
    os.environ["ROCM_PATH"] = folder
    installed = shutil.copy(sys.argv[1], f"{folder}/lib/libamdhip64.so.7")
    bundled = shutil.copy(sys.argv[1], f"{folder}/libamdhip64-1a2b3c.so")  # as wheels name it
    runtime = ctypes.CDLL(bundled)

    data, slots = numpy.zeros((4, 8), numpy.float16), numpy.arange(4)
    hipkv.mla_set(hipkv.Cache(OnDevice(data, "amd")), OnDevice(slots, "amd"), OnDevice(data, "amd"))

    launches = (ctypes.c_int * 7).in_dll(runtime, "mock")[6]  # of mock_state
    assert launches == 1, f"the loaded runtime saw {launches} launches"
    assert hipkv.device_info().name == "Mock Instinct"
    with open("/proc/self/maps") as maps:
        assert installed not in maps.read(), "a second runtime was loaded"
