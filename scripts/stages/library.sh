# shellcheck shell=bash
# What a C user relies on.
source scripts/lib/stage.sh

public_functions() {
    printf '#include "%s"\n' include/hipkv/*.h >"$scratch/all.c"
    gcc -I. -fsyntax-only "$scratch/all.c" -aux-info "$scratch/prototypes"
    grep -oP 'include/hipkv/\S+ \*/ extern [^(]*?\K\w+(?= \()' "$scratch/prototypes" | sort
}

# check_library FOLDER: its name, what it exports, and what it needs.
check_library() {
    local library=$1/libhipkv.so
    public_functions >"$scratch/declared"
    nm -D --defined-only "$library" | grep -oP '\w+(?=@@HIPKV_[0-9])' | sort >"$scratch/exported"
    objdump -p "$library" | grep -x ' *SONAME *libhipkv\.so\.0'
    refuse "exports that are not versioned hipkv functions" \
        "$(nm -D --defined-only "$library" | awk '$2 != "A" { print $3 }' |
            grep -vxE 'hipkv_(emulator|private)_\w+@@HIPKV_PRIVATE|hipkv_\w+@@HIPKV_[0-9.]+' || true)"
    refuse "functions of the public headers that scripts/cmake/exports.map does not export" \
        "$(comm -23 "$scratch"/{declared,exported})"
    refuse "exports that no public header declares" \
        "$(comm -13 "$scratch"/{declared,exported})"
    refuse "needs libraries besides the C and C++ runtimes" \
        "$(objdump -p "$library" | awk '$1 == "NEEDED" { print $2 }' |
            grep -vE '^(ld-linux|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so)' || true)"
    refuse "needs symbols that they lack" "$(ldd -r "$library" 2>&1 | grep undefined || true)"
}

stage_headers() {
    local header
    for header in include/hipkv/*.h; do
        printf '#include <%s>\nint main(void) {}\n' "${header#include/}" >"$scratch/one.c"
        cc -std=c99 "${strict[@]}" -Wpadded -Iinclude -fsyntax-only "$scratch/one.c"
        c++ -std=c++17 "${strict[@]}" -Iinclude -fsyntax-only -x c++ "$scratch/one.c"
    done
}

readme_program() {
    # shellcheck disable=SC2016 # Markdown's backticks
    sed -n '/^```c$/,/^```$/{/^```/!p}' docs/api.md
}

stage_readme() {
    local folder=$PWD/build/emulator-gfx942
    readme_program >"$scratch/readme.c"
    cc -std=c99 "${strict[@]}" -Iinclude "$scratch/readme.c" -o "$scratch/readme" \
        "-L$folder" -lhipkv "-Wl,-rpath,$folder"
    "$scratch/readme" | grep -x 0x4040
}

stage_subproject() {
    local from
    copy_checkout
    cd "$scratch/source"
    for from in add_subdirectory FetchContent; do
        cmake -S tests/package -B build "-DFROM=$from" -DHIPKV_PLATFORM=emulator \
            -DCMAKE_BUILD_TYPE=Release "-DHIPKV_WERROR=${HIPKV_WERROR:-OFF}"
        cmake --build build --parallel "$(nproc)"
        build/decode_hipkv
        build/decode_static
    done
}

stage_abi() {
    scripts/abi check | sed 's/^/note: /'
}
