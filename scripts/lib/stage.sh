# shellcheck shell=bash
# Runs the stages that scripts/stages/*.sh declare. A stage is a command that runs in the checkout
# under `set -e`, beside one other stage. It builds what it needs; a finished build costs nothing.
! declare -F add_stage >/dev/null || return 0
source scripts/lib/toolchains.sh

readonly SKIPPED=77 LANES=2
stages=()
# shellcheck disable=SC2034 # for programs that stand for a user's
strict=(-Wall -Wextra -Wpedantic -Werror)
declare -A stage_command stage_purpose
in_ci=false
[[ ${CI:-} != true ]] || in_ci=true
installs_optional_tools=$in_ci
! $in_ci || export HIPKV_WERROR=ON

# add_stage NAME PURPOSE COMMAND...
add_stage() {
    stages+=("$1")
    stage_purpose[$1]=$2
    stage_command[$1]=$(printf '%q ' "${@:3}")
}

list_stages() {
    local stage
    for stage in "${stages[@]}"; do
        printf '%-18s %s\n' "$stage" "${stage_purpose[$stage]}"
    done
}

# A line that the summary repeats under the stage's name.
note() {
    echo "note: $*"
}

skip() {
    ! $in_ci || die "CI skips nothing, but: $*"
    note "$*"
    exit "$SKIPPED"
}

# refuse WHAT LINES: fails if there are any.
refuse() {
    [[ -z $2 ]] || die "$1:"$'\n'"$2"
}

# optional WHAT TEST...: where TEST fails, skips the stage unless it may install WHAT.
optional() {
    $installs_optional_tools || "${@:2}" || skip "needs $1; naming the stage installs it"
}

# want PACKAGE[=PROOF]...: `need`, for packages that most users have no use for.
want() {
    optional "${*%%=*}" present "$@"
    need "$@"
}

# want_from_conda NAME COMMAND...: `download`, for a command that needs conda-forge.
want_from_conda() {
    optional "conda-forge's $1" test -e "$downloads/$1.done"
    [[ -e $downloads/$1.done ]] || have_conda || skip "needs micromamba or conda"
    download "$@"
}

# run_criterion PROGRAM [OPTION...]: Criterion succeeds even if its filter matches nothing. Its
# own --timeout spares a test that has none of its own, so a hang is ended from outside.
run_criterion() {
    timeout --foreground --verbose 1h "$@" --color=never 2>&1 | tee "$scratch/criterion.log"
    grep -q 'Synthesis: Tested: [1-9]' "$scratch/criterion.log" || die "$1 ran no test"
}

# Each stage has an empty folder outside the checkout, $scratch.
run_stage() {
    local log=build/logs/$1.log start=$SECONDS status verdict=FAILED
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    # A background job would otherwise ignore Ctrl-C.
    trap 'exit 130' INT
    set +e
    (
        set -eE
        trap 'echo "failed: $BASH_COMMAND" >&2' ERR
        eval "${stage_command[$1]}"
    ) &>"$log" </dev/null
    status=$?
    ((status != 0)) || verdict=passed
    ((status != SKIPPED)) || verdict=skipped
    {
        printf '%-8s %-18s %4d s  %s\n' $verdict "$1" $((SECONDS - start)) "${stage_purpose[$1]}"
        if [[ $verdict == FAILED ]]; then tail -n 80 "$log"; else
            sed -n 's/^note: //p; /Synthesis: /p' "$log"
        fi | sed 's/^/         /'
    } >"$log.report"
    cat "$log.report"
}

# run_stages NAME...: two at a time, so that one compiles while the other links or waits.
run_stages() {
    local stage running=0
    mkdir -p build/logs
    for stage; do
        ((running++ < LANES)) || wait -n || true
        printf '%-8s %s\n' started "$stage" | tee "build/logs/$stage.log.report"
        run_stage "$stage" &
    done
    wait
    summarise "$@"
}

summarise() {
    local stage verdict line passed=0 failed=0 skipped=0
    printf '\nSummary after %d s; the logs are in build/logs\n' $SECONDS
    for stage; do
        IFS= read -r line <"build/logs/$stage.log.report"
        echo "$line"
        verdict=${line%% *}
        case $verdict in
        passed) passed=$((passed + 1)) ;;
        skipped) skipped=$((skipped + 1)) ;;
        *) failed=$((failed + 1)) ;;
        esac
    done
    echo "stages: $passed passed, $failed failed, $skipped skipped"
    ((failed == 0))
}
