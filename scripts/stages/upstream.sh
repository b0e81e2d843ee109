# shellcheck shell=bash
# The drop-ins against the releases that they follow. The wheels are only read, never run.
source scripts/lib/stage.sh

upstream_releases=(vllm==0.35.0 sglang==1.0.1 tokenspeed-kernel==0.1.4)

# fetch_sources REQUIREMENT FOLDER: the Python files of a wheel, whichever Python is installed.
fetch_sources() {
    unpack_wheels --python-version 3.12 "$@" && find "$2" -type f ! -name '*.py' -delete
}

stage_upstream() {
    local release name folders=()
    for release in "${upstream_releases[@]}"; do
        name=${release/==/-}
        download "$name" fetch_sources "$release"
        folders+=("$downloads/$name")
    done
    # shellcheck disable=SC2154 # python.sh sets it
    build_module "$python" emulator
    "$python" tests/python/check_upstream_signatures.py "${folders[@]}"
}
