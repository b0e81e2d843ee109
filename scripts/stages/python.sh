# shellcheck shell=bash
# The Python package. Its tools are under build/downloads/python, with a PyTorch for the CPU.
source scripts/lib/stage.sh

python=$downloads/python/bin/python

# conda-forge's PyTorch takes a fraction of the space of PyPI's, which brings all of CUDA along.
fetch_python() {
    if have_conda; then
        conda_create "$1" python=3.12 'pytorch=2.13.*=cpu_generic*' pip
    else
        python3 -c 'import ensurepip' 2>/dev/null || (apt_update && apt_get install -y python3-venv)
        python3 -m venv "$1"
    fi
}

# pip runs every time, so that an older download gains what this list has gained since.
install_python() {
    download python fetch_python
    PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --disable-pip-version-check \
        'torch==2.13.*' numpy ml_dtypes pytest pytest-xdist build 'nanobind==3.*' 'ruff==0.17.*' \
        'mypy==2.5.*' 'transformers==5.17.*'
}

# build_module PYTHON PLATFORM: adds the module to the platform's build, and puts it on the path.
build_module() {
    scripts/build "$2" -DHIPKV_BUILD_PYTHON=ON "-DPython_EXECUTABLE=$1" --target hipkv_python
    PYTHONPATH=$PWD/$(build_folder "$2")/python
    export PYTHONPATH
}

# run_pytest PYTHON PLATFORM [OPTION...]
run_pytest() {
    build_module "$1" "$2"
    OMP_NUM_THREADS=1 "$1" -m pytest --quiet "${@:3}" | tee "$scratch/pytest.log"
    note "$(tail -n 1 "$scratch/pytest.log")"
}

# Each worker imports PyTorch, so more than eight gain little.
stage_python() {
    run_pytest "$python" emulator --numprocesses "$(nproc)" --maxprocesses 8 --dist worksteal
}

# A PyTorch for this GPU is the user's to choose.
stage_python_gpu() {
    python3 -c 'import ml_dtypes, nanobind, pytest, torch, transformers; assert torch.cuda.is_available()' ||
        skip "needs a python3 with ml_dtypes, nanobind, pytest, transformers and PyTorch for this GPU"
    run_pytest "$(command -v python3)" "$1"
}

stage_python_lint() {
    "$python" -m ruff format --check
    "$python" -m ruff check
    "$python" -m mypy
}

# run_installed REQUIREMENT: in a new environment, which has no PyTorch.
run_installed() {
    "$python" -m venv --clear --without-pip environment
    "$python" -m pip --python environment/bin/python install --quiet "$1" numpy
    environment/bin/python -I source/docs/examples/decode.py
    environment/bin/hipkv selftest mla_set
    environment/bin/python -I -m hipkv --version
}

stage_python_install() {
    need git
    copy_checkout
    cd "$scratch"
    git -C source init --quiet
    git -C source add --all
    git -C source -c user.name=test -c user.email=test@localhost commit --quiet --message test
    # These give both builds the commands of the emulator's own, so ccache has their kernels.
    export HIPKV_PLATFORM=emulator SKBUILD_BUILD_DIR=build/wheel TMPDIR=$scratch \
        CC=${CC:-cc} CXX=${CXX:-c++} CMAKE_ARGS=-DHIPKV_WERROR=${HIPKV_WERROR:-OFF}
    "$python" -m build --outdir dist source
    run_installed dist/hipkv-*-abi3-*.whl
    run_installed "git+file://$scratch/source"
}

stage_python_amd() {
    build_module "$python" amd
    "$python" tests/python/check_amd_runtime.py build/amd/mock/libamdhip64.so.7
}
