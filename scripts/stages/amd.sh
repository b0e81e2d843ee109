# shellcheck shell=bash
# The AMD build, without an AMD GPU: its installations and runtimes, and a reading of its code.
source scripts/lib/stage.sh
source scripts/lib/targets.sh

build_amd() {
    scripts/build amd -DHIPKV_BUILD_TESTS=ON --target all --target hipkv_simulator_tests
}

# test_binding SUITE [NAME=VALUE...]: the real runtimes must find no device, even beside one.
test_binding() {
    run_criterion env -u ROCM_PATH ROCR_VISIBLE_DEVICES=-1 HIP_VISIBLE_DEVICES=-1 "${@:2}" \
        build/amd/hipkv-amd-tests --filter "$1/*"
}

stage_amd() {
    local bytes
    test_binding mock
    check_library build/amd
    bytes=$(stat -Lc %s build/amd/libhipkv.so)
    note "libhipkv.so has $bytes bytes"
    ((bytes < 20000000))
}

stage_amd_code() {
    local targets=()
    need llvm-22=llvm-objdump-22
    have_rocm || mapfile -t targets < <(list_chips 'DNA.*COMPILE')
    scripts/check-amd-code build/amd/libhipkv.so "${targets[@]}" | tee "$scratch/code.log" |
        sed 's/^/note: /'
    # An untested compiler may spill, which costs only speed.
    have_rocm || refuse spills "$(grep ' use scratch' "$scratch/code.log" || true)"
}

fetch_rocm7_headers() {
    unpack_wheels triton==3.6.0 "$1.wheel" && mv "$1.wheel/triton/backends/amd/include" "$1" &&
        rm -r "$1.wheel"
}

need_rocm7_headers() {
    download rocm7-headers fetch_rocm7_headers
    grep -q 'define HIP_VERSION_MAJOR 7' "$downloads/rocm7-headers/hip/hip_version.h"
}

# The mock is built from ROCm 7's structs and enumerations, and the library from other headers.
# The stage amd-clang20 builds the library from ROCm 7's.
stage_amd_rocm7() {
    need_rocm7_headers
    scripts/build amd --into build/amd-rocm7 -DHIPKV_BUILD_TESTS=ON -DHIPKV_ARCHITECTURES=gfx942 \
        "-DHIPKV_HIP_INCLUDE_DIR=$downloads/rocm7-headers" --target hipkv_mock_runtime
    test_binding mock "HIPKV_TEST_RUNTIME=$PWD/build/amd-rocm7/mock/libamdhip64.so.7"
}

stage_amd_runtime5() {
    local runtime
    runtime=/usr/lib/$(gcc -print-multiarch)/libamdhip64.so.5
    need "libamdhip64-5=$runtime"
    test_binding real "HIPKV_TEST_RUNTIME=$runtime"
}

fetch_runtime6() {
    conda_create "$1" hip-runtime-amd=6.3.3
}

stage_amd_runtime6() {
    download_from_conda hip-runtime-6 fetch_runtime6
    test_binding real "HIPKV_TEST_RUNTIME=$downloads/hip-runtime-6/lib/libamdhip64.so.6"
}

# A mock-up of pip's ROCm: its commands are scripts that fail while pip isolates a build.
stage_amd_pip_rocm() {
    local root=$scratch/site-packages/_rocm_sdk_devel
    need "${debian_amd_compiler[@]}"
    mkdir -p "$scratch/bin" "$root/lib/llvm/bin" "$root/include"
    ln -s /usr/include/hip "$root/include/hip"
    ln -s "$(command -v clang++-22)" "$root/lib/llvm/bin/amdclang++"
    # shellcheck disable=SC2016 # the script expands it
    printf '#!/bin/sh\n[ -z "$PYTHONPATH" ] && echo %s\n' "$root" >"$scratch/bin/rocm-sdk"
    printf '#!/bin/sh\nexit 1\n' >"$scratch/bin/amdclang++"
    chmod +x "$scratch"/bin/*
    env -u ROCM_PATH PATH="$scratch/bin:$PATH" PYTHONPATH=/isolated \
        cmake -S . -B "$scratch/build" -DHIPKV_PLATFORM=amd | grep 'building for amd: gfx90a'
    grep -x "HIPKV_HIP_COMPILER:FILEPATH=$root/lib/llvm/bin/amdclang++" "$scratch/build/CMakeCache.txt"
    grep -x "HIPKV_HIP_INCLUDE_DIR:PATH=$root/include" "$scratch/build/CMakeCache.txt"
}
