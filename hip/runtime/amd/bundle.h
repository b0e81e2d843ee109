/* Clang's offload bundles, which hold a code object for each chip. */
#ifndef HK_RUNTIME_AMD_BUNDLE_H
#define HK_RUNTIME_AMD_BUNDLE_H

#include <stdint.h>

typedef struct hk_chip {
    const char *name;
    uint32_t target;
    uint8_t elf_machine;
    const char *donor; /* whose code it runs where it has none of its own; may be null */
} hk_chip;

/* By a name such as "gfx942". The target is 0 unless this build serves the chip. */
hk_chip hk_chip_named(const char *name);

/* Returns `bundle` if the chip needs nothing from a donor, else an allocated copy with an entry for
 * the chip, or null if that cannot be made. */
const char *hk_bundle_for(const char *bundle, const hk_chip *chip);

#endif
