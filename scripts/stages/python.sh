# shellcheck shell=bash
# The Python package. Its tools are under build/downloads/python, with a PyTorch for the CPU.
source scripts/lib/stage.sh

python=$downloads/python/bin/python

# conda-forge's PyTorch takes a fraction of the space of PyPI's, which brings all of CUDA along.
fetch_python() {
    if have_conda; then
        conda_create "$1" python=3.12 'pytorch=2.13.*=cpu_generic*' pip || return
    else
        python3 -c 'import ensurepip' 2>/dev/null || (apt_update && apt_get install -y python3-venv)
        python3 -m venv "$1" || return
    fi
    PIP_ROOT_USER_ACTION=ignore "$1/bin/python" -m pip install --quiet 'torch==2.13.*' numpy \
        ml_dtypes pytest build 'nanobind==3.*' 'ruff==0.17.*' 'mypy==2.5.*' 'transformers==5.17.*'
}

want_python() {
    optional "PyTorch and pytest" test -e "$downloads/python.done"
    download python fetch_python
}

# build_module PYTHON PLATFORM: adds the module to the platform's build, and puts it on the path.
build_module() {
    scripts/build "$2" -DHIPKV_BUILD_PYTHON=ON "-DPython_EXECUTABLE=$1" --target hipkv_python
    PYTHONPATH=$PWD/$(build_folder "$2")/python
    export PYTHONPATH
}

# run_pytest PYTHON PLATFORM
run_pytest() {
    build_module "$@"
    OMP_NUM_THREADS=1 "$1" -m pytest --quiet | tee "$scratch/pytest.log"
    note "$(tail -n 1 "$scratch/pytest.log")"
}

stage_python() {
    want_python
    run_pytest "$python" emulator
}

# A PyTorch for this GPU is the user's to choose.
stage_python_gpu() {
    python3 -c 'import ml_dtypes, nanobind, pytest, torch, transformers; assert torch.cuda.is_available()' ||
        skip "needs a python3 with ml_dtypes, nanobind, pytest, transformers and PyTorch for this GPU"
    run_pytest "$(command -v python3)" "$1"
}

stage_python_lint() {
    want_python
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
    want_python
    need git
    mkdir "$scratch/source"
    tar --exclude=./build --exclude=./.git -c . | tar -x --no-same-owner -C "$scratch/source"
    cd "$scratch"
    git -C source init --quiet
    git -C source add --all
    git -C source -c user.name=test -c user.email=test@localhost commit --quiet --message test
    # With the same relative paths in both builds, ccache compiles the kernels once.
    export HIPKV_PLATFORM=emulator SKBUILD_BUILD_DIR=build TMPDIR=$scratch CCACHE_BASEDIR=$scratch
    "$python" -m build --outdir dist source
    run_installed dist/hipkv-*-abi3-*.whl
    run_installed "git+file://$scratch/source"
}

stage_python_amd() {
    want_python
    build_amd
    build_module "$python" amd
    "$python" tests/python/check_amd_runtime.py build/amd/mock/libamdhip64.so.7
}

gpu=$(present_platform)
[[ $gpu == emulator ]] || add_stage python-gpu "pytest on this GPU" stage_python_gpu "$gpu"
add_stage python "pytest in the emulator, against plain PyTorch" stage_python
add_stage python-lint "ruff on all Python, and mypy on the package" stage_python_lint
add_stage python-install "a wheel and a git URL install and run" stage_python_install
add_stage python-amd "Python uses the HIP runtime that is already loaded" stage_python_amd
