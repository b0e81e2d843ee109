# shellcheck shell=bash
# AMD machine code, from every compiler that users have, in the simulator.
source scripts/lib/stage.sh
source scripts/lib/targets.sh

mapfile -t cdna < <(list_chips 'CDNA.*COMPILE')

# selftest_in_simulator FOLDER TARGET...: here the simulator must be able to judge.
selftest_in_simulator() {
    local target
    for target in "${@:2}"; do
        scripts/simulate "$target" "$1/hipkv" selftest | tee "$scratch/selftest.log"
        grep -q "CPU simulating $target" "$scratch/selftest.log"
        note "$target: $(tail -n 1 "$scratch/selftest.log")"
    done
}

stage_suite() {
    export HIPKV_SIMULATOR_COVERAGE=$scratch
    run_criterion scripts/simulate "$1" build/amd/hipkv-tests
    selftest_in_simulator build/amd "$1"
    cat "$scratch"/libhipkv.so* >"$scratch/marks"
    note "that executed $(tr -cd 1 <"$scratch/marks" | wc -c) of the library's" \
        "$(wc -c <"$scratch/marks") instructions"
}

# Each wave's line of a memory access lists 64 lanes, or 128, and twice the keys take more products.
test_trace() {
    local keys products=()
    for keys in 512 1024; do
        HIPKV_SIMULATOR_TRACE=$scratch/trace scripts/simulate gfx942 build/amd/hipkv bench --no-floor \
            --splits 1 --variant sparse_mla_mfma_h16 "decode/bf16-576/h16/b1/k$keys"
        head -n 1 "$scratch/trace" | grep -xE 'kernel gfx942 [0-9]+ [0-9]+'
        refuse "malformed lines of the trace" "$(tail -n +2 "$scratch/trace" |
            grep -vP '^[0-3] [0-9a-f]+ (?!global_|ds_(read|write))[a-z][^|]*$|^[0-3] [0-9a-f]+ [^|]+\| \d+(( [0-9a-f]+| -){64}){1,2}$' | head)"
        products+=("$(grep -c ' v_mfma' "$scratch/trace")")
    done
    ((products[0] > 0 && products[1] == 2 * products[0]))
    HIPKV_SIMULATOR_TRACE=$scratch/trace HIPKV_SIMULATOR_TRACE_KERNEL=topk \
        scripts/simulate gfx942 build/amd/hipkv bench topk/r1/n999/k8
    grep -q ' ds_add_u32' "$scratch/trace"
}

# judge_changed_library WORD NEW_WORD: checks a copy of the build in which one instruction has become
# another. The words are little-endian hex.
judge_changed_library() {
    cp build/amd/hipkv "$scratch"
    perl -0777 -pe "BEGIN { \$old = pack('H*', '$1') } s/\\Q\$old/pack('H*', '$2')/ge" \
        build/amd/libhipkv.so >"$scratch/libhipkv.so.0"
    scripts/check-in-simulator "$scratch/hipkv" gfx1100 gfx942 >"$scratch/verdict" 2>&1
}

test_verdicts() {
    local nop=000080bf wait=700f8cbf barrier=00008abf message=010090bf
    if judge_changed_library $wait $nop; then die "a library without its waits passed"; fi
    grep 'has not been waited for' "$scratch/verdict"
    if judge_changed_library $barrier $nop; then die "a library without its barriers passed"; fi
    grep -E 'FAILED|simulator: fault' "$scratch/verdict"
    judge_changed_library $barrier $message
    grep 'gfx1100: the simulator cannot judge' "$scratch/verdict"
    grep 'not judged: sparse_mla_16_bit' "$scratch/verdict"
}

stage_simulator() {
    local target
    need perl
    for target in "${cdna[@]}"; do
        run_criterion scripts/simulate "$target" build/amd/hipkv-simulator-tests
    done
    selftest_in_simulator build/amd gfx90a
    run_criterion scripts/simulate gfx90a build/amd/hipkv-tests --filter 'sparse_mla_values/*'
    test_trace
    test_verdicts
}

stage_triton() {
    local target
    need python3
    download triton-3.8.0 unpack_wheels triton==3.8.0 'numpy==2.*'
    for target in "${cdna[@]}"; do
        PYTHONPATH=$downloads/triton-3.8.0 TRITON_CACHE_DIR=$scratch \
            scripts/simulate "$target" python3 tests/amd/triton_kernels.py
    done
}

# test_compiler NAME COMPILER HEADERS TARGET...
test_compiler() {
    local IFS=';'
    scripts/build amd --into "build/amd-$1" --target hipkv_tool "-DHIPKV_ARCHITECTURES=${*:4}" \
        "-DHIPKV_HIP_COMPILER=$2" "-DHIPKV_HIP_INCLUDE_DIR=$3"
    IFS=' '
    selftest_in_simulator "build/amd-$1" "${@:4}"
    scripts/check-amd-code "build/amd-$1/libhipkv.so" "${@:4}" | tee "$scratch/code.log" |
        sed 's/^/note: /'
}

stage_hipcc() {
    need hipcc=/usr/bin/hipcc "$debian_hip"
    test_compiler hipcc /usr/bin/hipcc /usr/include gfx90a
}

# conda-forge lacks clang 23's linker and bundler, so both versions borrow Debian's. The old driver
# keeps the making of machine code in the compiler itself.
fetch_clang() {
    conda_create "$2" "clang-$1" &&
        printf '#!/bin/sh\nexec "%s" --no-offload-new-driver -B/usr/lib/llvm-22/bin "$@"\n' \
            "$2/bin/clang++-$1" >"$2/compiler" && chmod +x "$2/compiler"
}

# test_clang VERSION HEADERS
test_clang() {
    need "${debian_amd_compiler[@]}"
    download_from_conda "clang-$1" fetch_clang "$1"
    test_compiler "clang$1" "$downloads/clang-$1/compiler" "$2" "${cdna[@]}"
    refuse spills "$(grep ' use scratch' "$scratch/code.log" || true)"
}

# ROCm 7's compiler is based on clang 20, so one build stands for both its compiler and its headers.
stage_clang20() {
    need_rocm7_headers
    test_clang 20 "$downloads/rocm7-headers"
}

stage_clang23() {
    test_clang 23 /usr/include
}
