/* Reads code objects, in the formats that LLVM's AMDGPUUsage and ClangOffloadBundler give. */
#include <elf.h>
#include <msgpack.h>

#include "allocations.h"
#include "kernels.h"
#include "numbers.h"

enum { NT_AMDGPU_METADATA = 32 };

#define FOR_SECTIONS(section, file)                                                                \
    for (const Elf64_Shdr *section = sections_of(file);                                            \
         section < sections_of(file) + ((const Elf64_Ehdr *)(file))->e_shnum; section++)

static const Elf64_Shdr *sections_of(const char *file) {
    return (const Elf64_Shdr *)(file + ((const Elf64_Ehdr *)file)->e_shoff);
}

/* An entry's name ends in its target, such as "hipv4-amdgcn-amd-amdhsa--gfx942:xnack-". */
static const char *find_in_bundle(const char *bundle) {
    static const char magic[] = "__CLANG_OFFLOAD_BUNDLE__";
    if (memcmp(bundle, magic, strlen(magic)) != 0)
        stop(EXIT_CANNOT_JUDGE, NULL, "the program's code is no plain offload bundle");
    uint64_t count = 0;
    memcpy(&count, bundle + strlen(magic), sizeof count);
    struct {
        uint64_t offset, bytes, name_bytes;
    } entry;
    const char *at = bundle + strlen(magic) + sizeof count, *name = simulated_chip()->name;
    for (; count > 0; count--, at += sizeof entry + entry.name_bytes) {
        memcpy(&entry, at, sizeof entry);
        if (memmem(at + sizeof entry, entry.name_bytes, name, strlen(name)))
            return bundle + entry.offset;
    }
    return NULL;
}

code_object load_code_object(const char *bundle) {
    const char *file = find_in_bundle(bundle);
    if (!file)
        return (code_object){0};
    size_t bytes = 0;
    FOR_SECTIONS (section, file) {
        if (section->sh_type == SHT_RELA)
            stop(EXIT_CANNOT_JUDGE, NULL, "a code object has relocations");
        if (section->sh_flags & SHF_ALLOC)
            bytes = MAX(bytes, section->sh_addr + section->sh_size);
    }
    char *image = allocate(bytes, THE_RUNTIMES);
    if (!image)
        stop(EXIT_CANNOT_JUDGE, NULL, "no memory for a code object");
    FOR_SECTIONS (section, file)
        if (section->sh_flags & SHF_ALLOC && section->sh_type == SHT_NOBITS)
            memset(image + section->sh_addr, 0, section->sh_size);
        else if (section->sh_flags & SHF_ALLOC)
            memcpy(image + section->sh_addr, file + section->sh_offset, section->sh_size);
    return (code_object){file, image};
}

static const Elf64_Sym *find_symbol(const char *file, const char *name, const char *suffix) {
    FOR_SECTIONS (section, file) {
        if (section->sh_type != SHT_DYNSYM)
            continue;
        const Elf64_Sym *symbols = (const Elf64_Sym *)(file + section->sh_offset);
        const char *names = file + sections_of(file)[section->sh_link].sh_offset;
        for (size_t i = 0; i < section->sh_size / sizeof *symbols; i++) {
            const char *found = names + symbols[i].st_name;
            if (strncmp(found, name, strlen(name)) == 0 &&
                strcmp(found + strlen(name), suffix) == 0)
                return &symbols[i];
        }
    }
    stop(EXIT_FAULT, NULL, "the code object has no symbol %s%s", name, suffix);
}

static bool is_text(msgpack_object object, const char *text) {
    return object.type == MSGPACK_OBJECT_STR && object.via.str.size == strlen(text) &&
           memcmp(object.via.str.ptr, text, strlen(text)) == 0;
}

/* Nil, with a value of zero, if the map lacks it. */
static msgpack_object field(msgpack_object map, const char *key) {
    for (uint32_t i = 0; i < map.via.map.size; i++)
        if (is_text(map.via.map.ptr[i].key, key))
            return map.via.map.ptr[i].val;
    return (msgpack_object){.via.array = {0}};
}

static int number(msgpack_object map, const char *key) {
    return (int)field(map, key).via.u64;
}

static void read_kernel_metadata(msgpack_object metadata, kernel *k) {
    k->used_vector_registers = number(metadata, ".vgpr_count");
    k->max_threads = number(metadata, ".max_flat_workgroup_size");
    k->argument_bytes = number(metadata, ".kernarg_segment_size");
    const msgpack_object_array arguments = field(metadata, ".args").via.array;
    for (const msgpack_object *a = arguments.ptr; a < arguments.ptr + arguments.size; a++) {
        const msgpack_object kind = field(*a, ".value_kind");
        if (k->num_arguments == MAX_ARGUMENTS ||
            !(is_text(kind, "by_value") || is_text(kind, "global_buffer"))) {
            k->unsupported = "it has hidden arguments, or too many";
            return;
        }
        k->arguments[k->num_arguments].offset = number(*a, ".offset");
        k->arguments[k->num_arguments++].bytes = number(*a, ".size");
    }
}

static void read_metadata(const char *file, kernel *k) {
    FOR_SECTIONS (section, file) {
        const Elf64_Nhdr *note = (const Elf64_Nhdr *)(file + section->sh_offset);
        if (section->sh_type != SHT_NOTE || note->n_type != NT_AMDGPU_METADATA)
            continue;
        msgpack_unpacked all;
        msgpack_unpacked_init(&all);
        if (msgpack_unpack_next(&all, (const char *)(note + 1) + (note->n_namesz + 3) / 4 * 4,
                                note->n_descsz, NULL) == MSGPACK_UNPACK_SUCCESS) {
            const msgpack_object_array kernels = field(all.data, "amdhsa.kernels").via.array;
            for (uint32_t i = 0; i < kernels.size; i++)
                if (is_text(field(kernels.ptr[i], ".name"), k->name))
                    read_kernel_metadata(kernels.ptr[i], k);
        }
        msgpack_unpacked_destroy(&all);
    }
    if (!k->max_threads)
        k->unsupported = "its metadata cannot be read";
}

typedef struct descriptor {
    uint32_t lds_bytes, scratch_bytes, argument_bytes, reserved;
    int64_t entry_offset;
    uint32_t reserved_too[5], rsrc3, rsrc1, rsrc2;
    uint16_t properties, preloaded_arguments;
} descriptor;

/* Bits of `properties` enable these user registers, which come in this order. */
enum { SCRATCH_DESCRIPTOR = 1, ARGUMENTS = 8, FLAT_SCRATCH_INIT = 32 };

static int take_registers(int *next, bool is_enabled, int count) {
    *next += is_enabled ? count : 0;
    return is_enabled ? *next - count : -1;
}

static void read_descriptor(const descriptor *d, kernel *k) {
    k->static_lds_bytes = (int)d->lds_bytes;
    k->scratch_bytes = (int)d->scratch_bytes;
    k->vector_registers = (int)((d->rsrc1 & 63) + 1) * 8;
    k->accumulator_offset = (int)((d->rsrc3 & 63) + 1) * 4;
    int next = 0;
    k->entry.scratch_descriptor = take_registers(&next, d->properties & SCRATCH_DESCRIPTOR, 4);
    k->entry.arguments = take_registers(&next, d->properties & ARGUMENTS, 2);
    next = (int)(d->rsrc2 >> 1 & 31);
    k->entry.block_index = take_registers(&next, d->rsrc2 >> 7 & 1, 1);
    /* Later chips find their scratch by themselves. */
    k->entry.scratch_offset =
        take_registers(&next, d->rsrc2 & 1 && d->properties & SCRATCH_DESCRIPTOR, 1);

    enum { ROUNDING_AND_SUBNORMALS = 0xFF << 12, KEEP_SUBNORMALS = 0xF0 << 12 };
    enum { IEEE_MODE = 1 << 23, FP16_OVERFLOW = 1 << 26, INDICES_PAST_X = 0x1F << 8 };
    if ((d->rsrc1 & (ROUNDING_AND_SUBNORMALS | IEEE_MODE | FP16_OVERFLOW)) !=
        (KEEP_SUBNORMALS | IEEE_MODE))
        k->unsupported = "it asks for another floating-point mode than HIP's default";
    /* Code that asks for preloaded arguments starts by loading them, for firmware that does not. */
    if (d->properties & ~(SCRATCH_DESCRIPTOR | ARGUMENTS | FLAT_SCRATCH_INIT) ||
        d->rsrc2 & INDICES_PAST_X)
        k->unsupported = "it starts with registers that are not simulated";
}

void describe_kernel(const code_object *code, const char *name, kernel *described) {
    const Elf64_Sym *function = find_symbol(code->file, name, "");
    *described = (kernel){.name = name,
                          .image = code->image,
                          .address = (uint32_t)function->st_value,
                          .code_bytes = (uint32_t)function->st_size};
    read_metadata(code->file, described);
    const Elf64_Addr at = find_symbol(code->file, name, ".kd")->st_value;
    read_descriptor((const descriptor *)(code->image + at), described);
}
