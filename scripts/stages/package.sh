# shellcheck shell=bash
# The .deb files, as a user meets them. dpkg installs them under a root of their own, so that the
# machine's packages stay as they are.
source scripts/lib/stage.sh

# expect_to_run PLATFORM COMMAND...: without its GPU, a program must load and say so.
expect_to_run() {
    if [[ $1 == emulator || $1 == "$(present_platform)" ]]; then
        "${@:2}"
    else
        { "${@:2}" 2>&1 || true; } | grep 'no device'
    fi
}

install_packages() {
    local packages
    scripts/package "$1" | tee "$scratch/package.log"
    mapfile -t packages < <(grep '\.deb$' "$scratch/package.log")
    ((${#packages[@]} == 3))
    lintian --fail-on error "${packages[@]}"
    apt-get --simulate install "${packages[@]}"
    mkdir -p "$scratch/root/var/lib/dpkg"
    PATH=$PATH:/usr/sbin:/sbin dpkg "--root=$scratch/root" "--log=$scratch/dpkg.log" \
        --force-not-root --force-depends --install "${packages[@]}"
}

# The main job as AMD machine code, on its matrix loops. The current folder has the manual's program.
simulate_installed() {
    local target model
    for target in gfx942 gfx950; do
        for model in glm-5.3-flash glm-5 deepseek-v3.2 deepseek-v4; do
            "$checkout/scripts/simulate" $target "$usr/bin/hipkv" demo --model $model | tee demo.log
            (($(grep -c 'with sparse_mla_mfma_h[0-9]' demo.log) == 2))
        done
        "$checkout/scripts/simulate" $target "$usr/bin/hipkv" selftest
        "$checkout/scripts/simulate" $target ./readme | grep -x 0x4040
    done
}

stage_package() {
    local checkout=$PWD usr=$scratch/root/usr examples program shared static
    need dpkg-dev=dpkg-shlibdeps lintian
    [[ $1 != nvidia ]] || need_nvidia_compiler
    install_packages "$1"
    examples=$usr/share/doc/libhipkv-$1-dev/examples

    cmake -S tests/package -B "$scratch/user" "-DCMAKE_PREFIX_PATH=$usr"
    readme_program >"$scratch/readme.c"
    cd "$scratch"
    cmake -S "$examples" -B examples "-DCMAKE_PREFIX_PATH=$usr"
    cmake --build user
    cmake --build examples

    export PKG_CONFIG_PATH=$usr/lib/pkgconfig
    read -ra shared < <(pkg-config --cflags --libs hipkv)
    PKG_CONFIG_PATH=$usr/lib/$(dpkg-architecture -qDEB_HOST_MULTIARCH)/pkgconfig
    read -ra static < <(pkg-config --cflags --libs --static hipkv | sed 's/-lhipkv/-l:libhipkv.a/')
    [[ $1 != nvidia ]] || static+=("-L$(cuda_folder)/lib64")
    cc -std=c99 "${strict[@]}" "$examples/decode.c" -o shared "${shared[@]}" "-Wl,-rpath,$usr/lib"
    cc readme.c -o readme "${shared[@]}" "-Wl,-rpath,$usr/lib"
    cc -std=c99 "$examples/decode.c" -o static "${static[@]}"
    c++ -std=c++17 "${strict[@]}" "$examples/copy_pages.cpp" -o static++ "${static[@]}"

    for program in examples/{decode,copy_pages} user/decode_{hipkv,static} shared static{,++}; do
        expect_to_run "$1" "./$program"
    done
    expect_to_run "$1" "$usr/bin/hipkv" demo
    [[ $1 != amd ]] || simulate_installed
}
