# shellcheck shell=bash
# What a C user relies on.
source scripts/lib/stage.sh

# check_library FOLDER: its name, what it exports, and what it needs.
check_library() {
    local library=$1/libhipkv.so
    objdump -p "$library" | grep -x ' *SONAME *libhipkv\.so\.0'
    refuse "exports that are not versioned hipkv functions" \
        "$(nm -D --defined-only "$library" | awk '$2 != "A" { print $3 }' |
            grep -vxE 'hipkv_emulator_\w+@@HIPKV_PRIVATE|hipkv_\w+@@HIPKV_[0-9.]+' || true)"
    refuse "needs libraries besides the C and C++ runtimes" \
        "$(objdump -p "$library" | awk '$1 == "NEEDED" { print $2 }' |
            grep -vE '^(ld-linux|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so)' || true)"
    refuse "needs symbols that they lack" "$(ldd -r "$library" 2>&1 | grep undefined || true)"
}
