# shellcheck shell=bash
# The NVIDIA build, without an NVIDIA GPU.
source scripts/lib/stage.sh

stage_nvidia() {
    check_library build/nvidia
    if [[ $(present_platform) != nvidia ]]; then
        { build/nvidia/hipkv info 2>&1 || true; } | grep 'no device'
    fi
}

have_disassembler() {
    PATH=$PATH:$downloads/cuobjdump/nvidia/cu13/bin
    present cuobjdump nvdisasm
}

stage_nvidia_code() {
    local ptx
    need_nvidia_compiler
    need ninja-build=ninja # make cannot build one object by name
    have_disassembler ||
        download cuobjdump unpack_wheels nvidia-cuda-{cuobjdump,nvdisasm}=='13.2.*'
    scripts/check-pdl-wait build/nvidia/libhipkv.so | sed 's/^/note: /'

    # Later chips get their code from the PTX. Assembling it does what their driver will do.
    if [[ $(nvcc --list-gpu-code) != *sm_120* ]]; then
        skip "this nvcc predates sm_120"
    fi
    (cd "$scratch" && cuobjdump --extract-ptx all "$OLDPWD/build/nvidia/libhipkv.so")
    ptx=("$scratch"/*.ptx)
    printf '%s\0' "${ptx[@]}" | xargs -0 -P"$(nproc)" -I{} ptxas -O1 -arch=sm_120 {} -o {}.cubin
    note "${#ptx[@]} PTX files assemble for sm_120"
    scripts/build nvidia --into build/nvidia-sm120 -DHIPKV_ARCHITECTURES=sm_120 \
        --target hipkv_static.kernels/hip/kernels/cache/mla_copy.hip.o
}

stage_hip_names() {
    scripts/check-hip-names | sed 's/^/note: /'
}
