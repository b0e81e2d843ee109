# The stages of scripts/test, which configures this project and lets CTest schedule them.
cmake_minimum_required(VERSION 3.22)
project(hipkv_stages NONE)
enable_testing()

set(list ${PROJECT_BINARY_DIR}/list.txt)
file(WRITE ${list} "")
math(EXPR half_the_cores "(${CORES} + 1) / 2")

# stage(NAME COST PURPOSE RUN FUNCTION [ARGUMENT...] [NEEDS STAGE...] [SERIAL])
#
# COST is roughly its CPU seconds: the dearest start first, so that none runs alone at the end.
# FUNCTION is in one of the .sh files here. The stages that it NEEDS run before it, asked for or not.
# A SERIAL stage uses one core. Of the others, two run at a time, so that one works while the other
# links or waits.
function(stage name cost purpose)
    cmake_parse_arguments(PARSE_ARGV 3 stage SERIAL "" "RUN;NEEDS")
    add_test(NAME ${name} COMMAND ${PROJECT_SOURCE_DIR}/run ${name} ${stage_RUN})
    set_tests_properties(${name} PROPERTIES COST ${cost} SKIP_RETURN_CODE 77
        FIXTURES_SETUP ${name} FIXTURES_REQUIRED "${stage_NEEDS}")
    if(NOT stage_SERIAL)
        set_tests_properties(${name} PROPERTIES PROCESSORS ${half_the_cores})
    endif()
    string(SUBSTRING "${name}                    " 0 19 column)
    file(APPEND ${list} "${column} ${purpose}\n")
endfunction()

# What several stages share.
stage(build-emulator 170 "builds the library, the command and the suite as MI300, for the emulator"
    RUN scripts/build emulator -DHIPKV_BUILD_TESTS=ON)
stage(build-amd 900 "builds the library, the command and the suites for AMD" RUN build_amd)
stage(build-nvidia 1400 "builds the library, the command and the suite for NVIDIA"
    RUN scripts/build nvidia -DHIPKV_BUILD_TESTS=ON)
stage(build-simulator 20 "builds the simulator" RUN scripts/simulate gfx942 true)
stage(install-python 30 "installs PyTorch for the CPU, pytest and Python's linters"
    RUN install_python SERIAL)

if(PLATFORM STREQUAL emulator)
    set(default_stages emulator-gfx942 python)
else()
    set(default_stages gpu python-gpu)
    stage(gpu 300 "the suite, demo and selftest on this GPU"
        RUN test_gpu ${PLATFORM} NEEDS build-${PLATFORM} SERIAL)
    stage(python-gpu 300 "pytest on this GPU"
        RUN stage_python_gpu ${PLATFORM} NEEDS build-${PLATFORM} SERIAL)
    set_tests_properties(${default_stages} PROPERTIES RESOURCE_LOCK gpu)
endif()

# emulator.sh. The other targets find most of MI300's C objects in ccache, if they wait for them.
stage(emulator-gfx90a 600 "the suite as MI200, under ASan and UBSan" RUN test_sanitized gfx90a)
stage(emulator-gfx942 120 "the suite as MI300, with waves and blocks shuffled"
    RUN test_emulator gfx942 HIPKV_EMULATOR_SEED=1 NEEDS build-emulator)
stage(emulator-gfx950 160 "the suite as MI350, shuffled"
    RUN test_emulator gfx950 HIPKV_EMULATOR_SEED=2 NEEDS build-emulator)
stage(emulator-gfx1100 180 "the suite as RDNA 3, shuffled"
    RUN test_emulator gfx1100 HIPKV_EMULATOR_SEED=3 NEEDS build-emulator)
stage(emulator-gfx1201 160 "the suite as RDNA 4, with a grid limit of 17 blocks"
    RUN test_emulator gfx1201 HIPKV_EMULATOR_MAX_BLOCKS=17 NEEDS build-emulator)
stage(command 7 "info, demo and selftest in the emulator"
    RUN test_emulated_command NEEDS build-emulator)
stage(fuzz 60 "a short run of the fuzzer of argument checks" RUN test_fuzzer NEEDS build-emulator)

# simulator.sh
set(simulated build-amd build-simulator)
stage(simulator 30 "planted faults stop the simulator; its trace; gfx90a's selftest"
    RUN stage_simulator NEEDS ${simulated})
stage(simulator-gfx942 210 "the suite as MI300's machine code"
    RUN stage_suite gfx942 NEEDS ${simulated})
stage(simulator-gfx950 210 "the suite as MI350's machine code"
    RUN stage_suite gfx950 NEEDS ${simulated})
stage(simulator-triton 20 "kernels that Triton compiled give NumPy's results in the simulator"
    RUN stage_triton NEEDS build-simulator)
stage(amd-hipcc 200 "selftest as gfx90a's machine code from Debian's hipcc"
    RUN stage_hipcc NEEDS build-simulator)
stage(amd-clang20 450 "selftest as CDNA code from clang 20 and ROCm 7's headers; no scratch"
    RUN stage_clang20 NEEDS build-simulator)
stage(amd-clang23 450 "selftest as CDNA machine code from clang 23; no scratch"
    RUN stage_clang23 NEEDS build-simulator)

# amd.sh
stage(amd 1 "the AMD library binds a mock runtime; its exports and size"
    RUN stage_amd NEEDS build-amd SERIAL)
stage(amd-code 20 "no scratch on any target; matrix instructions in attention"
    RUN stage_amd_code NEEDS build-amd SERIAL)
stage(amd-runtime5 1 "binds Debian's HIP runtime 5" RUN stage_amd_runtime5 NEEDS build-amd SERIAL)
stage(amd-runtime6 10 "binds conda-forge's HIP runtime 6"
    RUN stage_amd_runtime6 NEEDS build-amd SERIAL)
stage(amd-rocm7 2 "binds a mock runtime that is built from ROCm 7's headers"
    RUN stage_amd_rocm7 NEEDS build-amd SERIAL)
stage(amd-pip-rocm 1 "finds a ROCm that pip installed" RUN stage_amd_pip_rocm SERIAL)

# nvidia.sh
stage(nvidia 1 "the NVIDIA library loads; its exports" RUN stage_nvidia NEEDS build-nvidia SERIAL)
stage(nvidia-code 120 "no global access before the PDL wait; builds for sm_120"
    RUN stage_nvidia_code NEEDS build-nvidia)
stage(nvidia-names 6 "hipify-perl translates each CUDA name back to its HIP name"
    RUN stage_hip_names SERIAL)

# library.sh
stage(headers 1 "each public header alone, as C99 and C++17" RUN stage_headers SERIAL)
stage(exports 1 "the library exports the functions of the public headers, and no others"
    RUN check_library build/emulator-gfx942 NEEDS build-emulator SERIAL)
stage(readme 1 "the manual's C program" RUN stage_readme NEEDS build-emulator SERIAL)
stage(subproject 7 "add_subdirectory and FetchContent" RUN stage_subproject NEEDS build-emulator)
stage(abi 10 "the ABI against its baseline" RUN stage_abi NEEDS build-emulator)

# package.sh
set(purpose "lintian; programs built against the installed .deb files")
stage(package-emulator 15 "${purpose}" RUN stage_package emulator NEEDS build-emulator SERIAL)
stage(package-amd 110 "${purpose}" RUN stage_package amd NEEDS ${simulated} SERIAL)
stage(package-nvidia 25 "${purpose}" RUN stage_package nvidia NEEDS build-nvidia SERIAL)

# python.sh and upstream.sh
set(emulated_python build-emulator install-python)
stage(python 400 "pytest in the emulator, against plain PyTorch"
    RUN stage_python NEEDS ${emulated_python})
stage(python-lint 35 "ruff on all Python, and mypy on the package"
    RUN stage_python_lint NEEDS install-python SERIAL)
stage(python-install 100 "a wheel and a git URL install and run"
    RUN stage_python_install NEEDS ${emulated_python})
stage(python-amd 3 "Python uses the HIP runtime that is already loaded"
    RUN stage_python_amd NEEDS build-amd install-python)
stage(upstream 14 "each drop-in takes the arguments of its pinned upstream"
    RUN stage_upstream NEEDS ${emulated_python} SERIAL)

# engines.sh
stage(engine-vllm 1100 "unedited vLLM generates on hipkv, and agrees with transformers"
    RUN stage_engine vllm NEEDS build-emulator)
stage(engine-sglang 1100 "unedited SGLang likewise" RUN stage_engine sglang NEEDS build-emulator)

# lint.sh
stage(lint 180 "scripts/lint on the whole tree" RUN stage_lint)

set_tests_properties(${default_stages} PROPERTIES LABELS default)
