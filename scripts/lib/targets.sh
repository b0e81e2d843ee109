# shellcheck shell=bash

# list_chips PATTERN: the chips of hip/target/targets.def, one a line, whose target's row followed by
# their own matches. So 'CDNA.*COMPILE' gives the CDNA chips of a default build.
list_chips() {
    awk -F '[ ,]+' -v pattern="$1" '$2 == "TARGET(a" { target = $0 }
        $2 == "CHIP(a" && (target $0) ~ pattern { print $3 }' hip/target/targets.def
}
