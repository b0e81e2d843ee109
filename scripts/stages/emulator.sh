# shellcheck shell=bash
# The test suite and the hipkv command: in the emulator, and on the GPU if there is one.
source scripts/lib/stage.sh

# Kernels run faster with this CPU's instructions, and give the same bits. The build as gfx942 is the
# one that is packaged, so it stays portable. The C objects do too, for ccache to find them.
for_this_cpu=-DCMAKE_CXX_FLAGS=
[[ $(uname -m) != x86_64 ]] || for_this_cpu+='-march=native -mtune=generic'

# test_emulator ARCH [NAME=VALUE...]
test_emulator() {
    local options=(-DHIPKV_BUILD_TESTS=ON)
    [[ $1 == gfx942 ]] || options+=("$for_this_cpu")
    scripts/build emulator "$1" "${options[@]}"
    run_criterion env "${@:2}" "build/emulator-$1/hipkv-tests"
}

test_sanitized() {
    scripts/build emulator "$1" --into "build/sanitized-$1" -DHIPKV_BUILD_TESTS=ON \
        -DHIPKV_SANITIZE=ON "$for_this_cpu"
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
    test_command build/emulator-gfx942
    test_cold_start build/emulator-gfx942
}

# Enough to show that the fuzzer works; the seed keeps CI repeatable.
test_fuzzer() {
    scripts/fuzz 20 -runs=200000 -seed=1 -verbosity=0 2>&1 | sed '/^fuzzing/s/^/note: /'
}

# One process at a time: each has a GPU context, and some fill the GPU's memory.
test_gpu() {
    run_criterion "build/$1/hipkv-tests" -j1
    test_command "build/$1"
}
