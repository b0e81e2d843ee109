# shellcheck shell=bash
# Installs what the scripts need: Debian's packages with apt, all else under build/downloads.
# Nothing here touches the network when nothing is missing. The current folder is the checkout.

downloads=$PWD/build/downloads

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

# locked NAME COMMAND...: test stages run side by side, and share builds and the package manager.
locked() (
    mkdir -p build/locks
    exec 9>"build/locks/${1//\//-}"
    flock 9
    "${@:2}" 9>&-
)

apt_get() {
    locked apt as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq -o DPkg::Lock::Timeout=600 "$@" >&2
}

# A broken third-party source fails the update, yet leaves Debian's own lists fresh.
apt_update() {
    apt_get update || true
}

# present PACKAGE[=PROOF]...: a proof is a command (by default the package's name), an absolute path
# or a NAME.pc, so that a copy from elsewhere serves too.
present() {
    local item proof
    for item; do
        proof=${item#*=}
        case $proof in
        *.pc) pkg-config --exists "${proof%.pc}" 2>/dev/null ;;
        /*) [[ -e $proof ]] ;;
        *) have "$proof" ;;
        esac || return 1
    done
}

# need PACKAGE[=PROOF]...: installs the Debian packages that are not present.
need() {
    local item missing=()
    for item; do
        present "$item" || missing+=("${item%%=*}")
    done
    ((${#missing[@]})) || return 0
    have apt-get || die "install these and try again: ${missing[*]}"
    echo "Installing ${missing[*]}" >&2
    apt_update
    apt_get install -y --no-install-recommends "${missing[@]}" ||
        die "could not install ${missing[*]}"
}

# download NAME COMMAND...: runs COMMAND FOLDER once, to fill build/downloads/NAME.
download() {
    locked "download-$1" download_unless_done "$@"
}

download_unless_done() {
    local folder=$downloads/$1
    [[ ! -e $folder.done ]] || return 0
    echo "Downloading $1" >&2
    rm -rf "$folder"
    mkdir -p "$downloads"
    "${@:2}" "$folder" >&2 || die "could not download $1"
    touch "$folder.done"
}

have_conda() {
    have micromamba || have mamba || have conda
}

# conda_create FOLDER PACKAGE...
conda_create() {
    "$(command -v micromamba mamba conda | sed -n 1p)" create --quiet --yes --override-channels \
        -c conda-forge -p "$@"
}

# unpack_wheels REQUIREMENT... FOLDER
unpack_wheels() {
    python3 -m pip --version &>/dev/null || need python3-pip=/usr/lib/python3/dist-packages/pip
    PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --no-deps --no-compile \
        --only-binary :all: --target "${!#}" "${@:1:$#-1}"
}
