# shellcheck shell=bash
# Finds or installs each platform's compilers.
source scripts/lib/install.sh

rocm=${ROCM_PATH:-/opt/rocm}
debian_hip=libamdhip64-dev=/usr/include/hip/hip_runtime_api.h
# ccache compiles once what the emulator's targets have in common.
export CCACHE_DIR=${CCACHE_DIR:-$PWD/build/ccache}

# The same rule as in scripts/cmake/platform.cmake.
present_platform() {
    if [[ -n ${HIPKV_PLATFORM:-} ]]; then
        echo "$HIPKV_PLATFORM"
    elif [[ -e /dev/kfd ]]; then
        echo amd
    elif [[ -e /dev/nvidiactl || -e /usr/lib/wsl/lib/libcuda.so ]]; then
        echo nvidia
    else
        echo emulator
    fi
}

# build_folder PLATFORM [ARCH]
build_folder() {
    if [[ $1 == emulator ]]; then echo "build/emulator-${2:-gfx942}"; else echo "build/$1"; fi
}

need_host_tools() {
    if have make; then need cmake g++; else need cmake g++ ninja-build=ninja; fi
}

need_criterion() {
    need pkgconf=pkg-config libcriterion-dev=criterion.pc
}

have_rocm() {
    [[ -x $rocm/bin/amdclang++ || -x $rocm/llvm/bin/clang++ ]] || have amdclang++
}

debian_amd_compiler=(clang-22 lld-22 clang-tools-22=clang-offload-bundler-22 "$debian_hip")

have_amd_compiler() {
    have_rocm || present "${debian_amd_compiler[@]}"
}

need_amd_compiler() {
    have_amd_compiler || need "${debian_amd_compiler[@]}"
}

need_simulator_libraries() {
    need pkgconf=pkg-config llvm-22-dev=/usr/lib/llvm-22/include/llvm-c libmsgpack-dev=msgpack.pc
    have_rocm || need "$debian_hip"
}

# Also puts nvcc on PATH, where CMake looks for it.
have_nvidia_compiler() {
    local toolkit
    have nvcc && return
    for toolkit in "${CUDA_HOME:-${CUDA_PATH:-/usr/local/cuda}}" "$downloads/cuda/nvidia/cu13"; do
        if [[ -x $toolkit/bin/nvcc ]]; then
            PATH=$toolkit/bin:$PATH
            return
        fi
    done
    return 1
}

cuda_folder() {
    realpath "$(dirname "$(realpath "$(command -v nvcc)")")/.."
}

fetch_cuda() {
    unpack_wheels nvidia-{cuda-nvcc,cuda-crt,cuda-runtime,cuda-cccl,nvvm}=='13.0.*' "$1" &&
        ln -s libcudart.so.13 "$1/nvidia/cu13/lib/libcudart.so" &&
        ln -s lib "$1/nvidia/cu13/lib64"
}

need_nvidia_compiler() {
    have_nvidia_compiler && return
    download cuda fetch_cuda
    have_nvidia_compiler
}

# Debian 12 has no hipify-perl. Debian 13's is one script, fetched from the mirror that apt uses.
fetch_hipify() {
    local mirror options=(-qq -o "Dir::Etc::SourceList=$1/sources.list" -o Dir::Etc::SourceParts=-
        -o "Dir::State::Lists=$1/lists" -o "Dir::Cache=$1" -o APT::Sandbox::User=root)
    apt_update
    # shellcheck disable=SC2016 # apt's own variable
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    [[ $mirror ]] || die "apt has no Debian mirror here; put hipify-perl on PATH"
    mkdir -p "$1/lists/partial"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" \
        >"$1/sources.list"
    (cd "$1" && apt-get "${options[@]}" update && apt-get "${options[@]}" download hipify-perl &&
        dpkg-deb --extract hipify-perl_*.deb . && rm -rf lists ./*.bin)
}

have_hipify() {
    PATH=$PATH:$rocm/bin:$downloads/hipify/usr/bin
    have hipify-perl
}

need_hipify() {
    need perl=/usr/share/perl
    have_hipify || download hipify fetch_hipify
}
