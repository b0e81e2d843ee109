# shellcheck shell=bash
# What the stages in scripts/stages/*.sh share.
set -euo pipefail
shopt -s inherit_errexit
source scripts/lib/toolchains.sh

declare scratch # scripts/stages/run makes it
# shellcheck disable=SC2034 # for programs that stand for a user's
strict=(-Wall -Wextra -Wpedantic -Werror)

# A line that scripts/test repeats at its end.
note() {
    echo "note: $*"
}

skip() {
    [[ ${CI:-} != true ]] || die "CI skips nothing, but: $*"
    note "skipped: $*"
    exit 77 # SKIP_RETURN_CODE in scripts/stages/CMakeLists.txt
}

# refuse WHAT LINES: fails if there are any.
refuse() {
    [[ -z $2 ]] || die "$1:"$'\n'"$2"
}

# download_from_conda NAME COMMAND...: `download`, for a command that needs conda-forge.
download_from_conda() {
    [[ -e $downloads/$1.done ]] || have_conda || skip "needs micromamba or conda"
    download "$@"
}

# Copies the checkout to $scratch/source. A build that runs two folders below that, as those under
# build/ do here, finds the emulator's objects in ccache.
copy_checkout() {
    mkdir "$scratch/source"
    tar --exclude=./build --exclude=./.git -c . | tar -x --no-same-owner -C "$scratch/source"
    export CCACHE_BASEDIR=$scratch
}

# run_criterion PROGRAM [OPTION...]: Criterion succeeds even if its filter matches nothing. Its
# own --timeout spares a test that has none of its own, so a hang is ended from outside.
run_criterion() {
    timeout --foreground --verbose 1h "$@" --color=never 2>&1 | tee "$scratch/criterion.log"
    grep -q 'Synthesis: Tested: [1-9]' "$scratch/criterion.log" || die "$1 ran no test"
}
