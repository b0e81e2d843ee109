/* The chips of an RDNA generation run the same machine code, but a runtime loads only a code object
 * that is labelled with the very chip. LLVM's generic targets lift that rule, but need code object
 * version 6, which ROCm 6.0 cannot load. Compiling for each chip would nearly triple the library
 * and its build. So one chip is compiled, and its code is relabelled here for the chips that are
 * present.
 *
 * A chip may share only where LLVM has one generic target for it and its donor, and the donor's
 * code has all of that target's workarounds (AMDGPU.td). gfx1201 has exactly gfx12-generic's
 * features. gfx1100 has each of gfx11-generic's workarounds that applies to a kernel. It also has
 * half again as many VGPRs as some of the others, so scripts/check-amd-code sees that each block
 * fits those. */
#include "bundle.h"

#include <elf.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "target/targets.h"

/* A bundle is the magic, a count of entries, the entries, and then their code objects. */
static const char MAGIC[] = "__CLANG_OFFLOAD_BUNDLE__";
enum {
    COUNT_AT = sizeof MAGIC - 1,
    ENTRIES_AT = COUNT_AT + sizeof(uint64_t),
    CODE_ALIGNMENT = 4096
};

/* Its id follows, which ends with the chip. */
typedef struct __attribute__((packed)) entry {
    uint64_t code_at, code_bytes, id_bytes;
} entry;

hk_chip hk_chip_named(const char *name) {
    enum { COMPILE, SHARE, OPTION };
#define TARGET_ROW(unused, target, ...) {NULL, HK_##target, 0, OPTION},
#define CHIP_ROW(unused, chip, build, elf_machine) {#chip, 0, elf_machine, build},
    static const struct row {
        const char *chip;
        uint32_t target;
        uint8_t elf_machine, build;
    } rows[] = {HK_AMD_TABLE(TARGET_ROW, CHIP_ROW, )};

    const char *compiled = NULL;
    uint32_t target = 0;
    for (const struct row *row = rows; row < rows + sizeof rows / sizeof *rows; row++) {
        if (row->target)
            target = row->target;
        else if (strcmp(name, row->chip) == 0 && strstr(HK_ARCHITECTURES, name))
            return (hk_chip){row->chip, target, row->elf_machine,
                             row->build == SHARE ? compiled : NULL};
        else if (row->build == COMPILE)
            compiled = row->chip;
    }
    return (hk_chip){0};
}

/* The chip's name in an entry's id or a code object's metadata, or null. */
static char *find_label(const void *text, size_t bytes, const char *chip) {
    char label[64];
    const size_t length = (size_t)snprintf(label, sizeof label, "amdgcn-amd-amdhsa--%s", chip);
    char *found = memmem(text, bytes, label, length);
    return found ? found + length - strlen(chip) : NULL;
}

static bool relabel(void *text, size_t bytes, const hk_chip *chip) {
    const size_t length = strlen(chip->name);
    char *label = length == strlen(chip->donor) ? find_label(text, bytes, chip->donor) : NULL;
    if (label)
        memcpy(label, chip->name, length);
    return label;
}

static size_t aligned(size_t bytes) {
    return (bytes + CODE_ALIGNMENT - 1) / CODE_ALIGNMENT * CODE_ALIGNMENT;
}

const char *hk_bundle_for(const char *bundle, const hk_chip *chip) {
    if (!chip->donor || memcmp(bundle, MAGIC, COUNT_AT) != 0)
        return bundle;
    uint64_t count = 0;
    memcpy(&count, bundle + COUNT_AT, sizeof count);
    const entry *donor = NULL;
    size_t entries_end = ENTRIES_AT, code_start = SIZE_MAX, code_end = 0;
    for (uint64_t i = 0; i < count; i++) {
        const entry *e = (const entry *)(bundle + entries_end);
        if (find_label(e + 1, e->id_bytes, chip->name))
            return bundle;
        donor = find_label(e + 1, e->id_bytes, chip->donor) ? e : donor;
        entries_end += sizeof *e + e->id_bytes;
        code_start = e->code_at < code_start ? e->code_at : code_start;
        code_end = e->code_at + e->code_bytes > code_end ? e->code_at + e->code_bytes : code_end;
    }
    /* The new entry goes in the padding before the first code object. */
    if (!donor || entries_end + sizeof *donor + donor->id_bytes > code_start)
        return NULL;
    char *copy = aligned_alloc(CODE_ALIGNMENT, aligned(code_end) + aligned(donor->code_bytes));
    if (!copy)
        return NULL;

    count++;
    memcpy(copy, bundle, code_end);
    memcpy(copy + COUNT_AT, &count, sizeof count);
    entry *added = memcpy(copy + entries_end, donor, sizeof *donor + donor->id_bytes);
    added->code_at = aligned(code_end);
    Elf64_Ehdr *code = memcpy(copy + added->code_at, bundle + donor->code_at, donor->code_bytes);
    code->e_flags = (code->e_flags & ~0xFFU) | chip->elf_machine;
    if (relabel(added + 1, added->id_bytes, chip) && relabel(code, added->code_bytes, chip))
        return copy;
    free(copy);
    return NULL;
}
