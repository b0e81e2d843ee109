# shellcheck shell=bash
source scripts/lib/stage.sh

stage_lint() {
    want clang-format-22 clang-tidy-22 shellcheck
    ! $in_ci || need_nvidia_compiler
    scripts/lint
}
add_stage lint "scripts/lint on the whole tree" stage_lint
