# shellcheck shell=bash
# Unedited vLLM and SGLang on the emulator.
source scripts/lib/stage.sh

# An engine has several processes, but mostly one of them works at a time.
stage_engine() {
    export PYTHONPATH=$PWD/scripts/engines/startup
    OMP_NUM_THREADS=1 scripts/engine "$1" -m pytest --quiet --numprocesses "$(nproc)" \
        --maxprocesses 4 --dist worksteal "tests/engines/test_$1.py" | tee "$scratch/pytest.log"
    note "$(tail -n 1 "$scratch/pytest.log")"
}
