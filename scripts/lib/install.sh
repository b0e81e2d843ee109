# shellcheck shell=bash
# Installs what the scripts need. Nothing here touches the network when nothing is missing.

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Prints the comment at the top of the running script.
usage() {
    sed -n '1d; /^#/!q; s/^# \?//p' "scripts/${0##*/}"
}

apt_get() {
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 "$@" >&2
}

is_present() {
    case $1 in
    *=*.pc) pkg-config --exists "$(basename "${1#*=}" .pc)" 2>/dev/null ;;
    *=/*) [[ -e ${1#*=} ]] ;;
    *) have "${1#*=}" ;;
    esac
}

# need PACKAGE[=PROOF]...: installs each Debian package whose proof is absent. A proof is a command,
# an absolute path or a NAME.pc, so that a copy from elsewhere serves too.
need() {
    local item missing=()
    for item; do
        is_present "$item" || missing+=("${item%%=*}")
    done
    ((${#missing[@]})) || return 0
    have apt-get || die "install these and try again: ${missing[*]}"
    echo "Installing ${missing[*]}" >&2
    # A broken third-party source fails the update, yet leaves Debian's own lists fresh.
    apt_get update || true
    apt_get install -y --no-install-recommends "${missing[@]}" ||
        die "could not install ${missing[*]}"
}
