# shellcheck shell=bash
# The test suite and the hipkv command: in the emulator, and on the GPU if there is one.
source scripts/lib/stage.sh

# test_emulator ARCH [NAME=VALUE...]
test_emulator() {
    scripts/build emulator "$1" -DHIPKV_BUILD_TESTS=ON
    run_criterion env "${@:2}" "build/emulator-$1/hipkv-tests"
}

test_sanitized() {
    scripts/build emulator "$1" --into "build/sanitized-$1" -DHIPKV_BUILD_TESTS=ON \
        -DHIPKV_SANITIZE=ON
    run_criterion "build/sanitized-$1/hipkv-tests"
}

# test_command FOLDER
test_command() {
    local command
    for command in info demo selftest; do
        "$1/hipkv" "$command"
    done
}

# Eight processes start together with no compiler to be found, and leave no file behind.
test_cold_start() {
    local home=$scratch/home jobs=() job
    mkdir "$home"
    for job in {1..8}; do
        env -i -C "$home" PATH=/none HOME="$home" TMPDIR="$home" \
            "$PWD/$1/hipkv" selftest mla_set sparse_mla_two_caches >/dev/null &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do
        wait "$job"
    done
    refuse "files that a first call left" "$(ls -A "$home")"
}

test_emulated_command() {
    scripts/build emulator "$1" --target hipkv_tool
    test_command "build/emulator-$1"
    test_cold_start "build/emulator-$1"
}

# Enough to show that the fuzzer works; the seed keeps CI repeatable.
test_fuzzer() {
    want clang-22
    scripts/fuzz 20 -runs=200000 -seed=1 -verbosity=0 2>&1 | sed '/^fuzzing/s/^/note: /'
}

# One process at a time: each has a GPU context, and some fill the GPU's memory.
test_gpu() {
    scripts/build "$1" -DHIPKV_BUILD_TESTS=ON
    run_criterion "build/$1/hipkv-tests" -j1
    test_command "build/$1"
}

gpu=$(present_platform)
[[ $gpu == emulator ]] || add_stage gpu "the suite, demo and selftest on this GPU" test_gpu "$gpu"
add_stage emulator-gfx90a "the suite as MI200, under ASan and UBSan" test_sanitized gfx90a
add_stage emulator-gfx942 "the suite as MI300, with waves and blocks shuffled" \
    test_emulator gfx942 HIPKV_EMULATOR_SEED=1
add_stage emulator-gfx950 "the suite as MI350, shuffled" test_emulator gfx950 HIPKV_EMULATOR_SEED=2
add_stage emulator-gfx1100 "the suite as RDNA 3, shuffled" \
    test_emulator gfx1100 HIPKV_EMULATOR_SEED=3
add_stage emulator-gfx1201 "the suite as RDNA 4, with a grid limit of 17 blocks" \
    test_emulator gfx1201 HIPKV_EMULATOR_MAX_BLOCKS=17
add_stage command "info, demo and selftest in the emulator" test_emulated_command gfx942
add_stage fuzz "a short run of the fuzzer of argument checks" test_fuzzer
