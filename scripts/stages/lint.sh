# shellcheck shell=bash
source scripts/lib/stage.sh

stage_lint() {
    need_nvidia_compiler
    scripts/lint
}
