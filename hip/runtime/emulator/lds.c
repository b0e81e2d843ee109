/* LDS serves a wave's instruction in phases, each for a fixed group of lanes. A phase takes as many
 * cycles as its busiest bank has different words; lanes that want the same word share it.
 *
 * The groups are those of Composable Kernel's "Understanding AMD GPU LDS and Bank Conflicts", and
 * of published measurements of reads on MI300X, MI350X, W7900 and RX 9070 XT. Writes are taken to
 * see 32 banks on every target, and gfx90a to behave as gfx942. */
#include "lds.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WORD_BYTES = 4, WIDEST_BYTES = 16, MAX_BANKS = 64, MAX_PHASES = 8, BUCKETS = 1 << 12 };
enum { IDLE = -1 };

typedef int32_t lane_offsets[EMULATED_WAVE_SIZE];

/* One load or store in a kernel's code. An access of more than 16 bytes has several parts. */
typedef struct site {
    struct site *next, *next_in_round;
    const emulated_kernel *kernel;
    const void *code;
    int part, bytes;
    bool is_write;
    emulated_lds_counts counts;
    /* This round's instructions, and how many of them each lane has joined. */
    lane_offsets *instructions;
    int num_instructions, capacity, joined[EMULATED_WAVE_SIZE];
} site;

static _Thread_local struct {
    const emulated_kernel *kernel;
    const char *shared;
    size_t shared_bytes;
    site **buckets, *in_round;
} counter;

static int banks_for(const site *s) {
    return s->is_write ? 32 : hk_traits_of(HK_TARGET).lds_banks;
}

static int words_of(const site *s) {
    return (s->bytes + WORD_BYTES - 1) / WORD_BYTES;
}

static int phase_of(const site *s, int lane) {
    if (s->is_write || s->bytes < WIDEST_BYTES || HK_HAS(HK_READS_LDS_IN_LANE_ORDER))
        return lane * words_of(s) / banks_for(s);
    /* Wide reads deal each 32 lanes to phases in fours. */
    static const int of_32_banks[] = {0, 1, 2, 3, 1, 0, 3, 2};
    static const int of_64_banks[] = {0, 1, 1, 0, 1, 0, 0, 1};
    return lane / 32 * 4 + (banks_for(s) == 64 ? of_64_banks : of_32_banks)[lane % 32 / 4];
}

static void count_instruction(site *s, const lane_offsets offsets) {
    uint8_t words[MAX_PHASES][MAX_BANKS] = {{0}}, cycles[MAX_PHASES] = {0};
    for (int lane = 0; lane < EMULATED_WAVE_SIZE; lane++) {
        const int phase = phase_of(s, lane), first = offsets[lane] / WORD_BYTES;
        bool is_served = offsets[lane] == IDLE;
        for (int other = 0; other < lane && !is_served; other++)
            is_served = offsets[other] != IDLE && offsets[other] / WORD_BYTES == first &&
                        phase_of(s, other) == phase;
        for (int word = first; word < first + words_of(s) && !is_served; word++)
            if (++words[phase][word % banks_for(s)] > cycles[phase])
                cycles[phase]++;
    }
    s->counts.instructions++;
    for (int phase = 0; phase < MAX_PHASES; phase++)
        if (cycles[phase]) {
            s->counts.phases++;
            s->counts.conflicts += cycles[phase] - 1U;
        }
}

void hk_lds_watch(const emulated_kernel *kernel, const char *shared, size_t shared_bytes) {
    counter.kernel = kernel;
    counter.shared = shared;
    counter.shared_bytes = shared_bytes;
}

void hk_lds_end_round(void) {
    for (site *s; (s = counter.in_round); counter.in_round = s->next_in_round) {
        for (int i = 0; i < s->num_instructions; i++)
            count_instruction(s, s->instructions[i]);
        s->num_instructions = 0;
        memset(s->joined, 0, sizeof s->joined);
    }
}

#define FOR_EACH_SITE(s)                                                                           \
    for (int bucket = 0; counter.buckets && bucket < BUCKETS; bucket++)                            \
        for (const site *s = counter.buckets[bucket]; s; s = s->next)

/* Code is named as addr2line wants it: a file, and offsets into that. */
static void write_log(void) {
    const char *path = getenv("HIPKV_EMULATOR_LDS_LOG");
    FILE *log = path ? fopen(path, "we") : NULL;
    if (!log)
        return;
    FOR_EACH_SITE(s) {
        Dl_info module;
        if (!dladdr(s->code, &module))
            continue;
        const uintptr_t base = (uintptr_t)module.dli_fbase;
        fprintf(log,
                "%s\t%#" PRIxPTR "\t%#" PRIxPTR "\t%s %d\t%" PRIu64 "\t%" PRIu64 "\t%" PRIu64 "\n",
                module.dli_fname, (uintptr_t)s->kernel->run - base, (uintptr_t)s->code - base,
                s->is_write ? "write" : "read", s->bytes, s->counts.instructions, s->counts.phases,
                s->counts.conflicts);
    }
    fclose(log);
}

static void *allocated(void *memory) {
    if (!memory)
        abort(); /* a kernel cannot fail, and counts with holes would mislead */
    return memory;
}

static site *find_site(const void *code, int part, int bytes, bool is_write) {
    if (!counter.buckets) {
        counter.buckets = (site **)allocated(calloc(BUCKETS, sizeof(site *)));
        atexit(write_log);
    }
    site **bucket = &counter.buckets[(uintptr_t)code % BUCKETS];
    for (site *s = *bucket; s; s = s->next)
        if (s->code == code && s->part == part && s->kernel == counter.kernel)
            return s;
    site *s = allocated(malloc(sizeof *s));
    *s = (site){.next = *bucket,
                .kernel = counter.kernel,
                .code = code,
                .part = part,
                .bytes = bytes,
                .is_write = is_write};
    return *bucket = s;
}

static void join_instruction(site *s, uint32_t lane, int32_t offset) {
    if (s->num_instructions == 0) {
        s->next_in_round = counter.in_round;
        counter.in_round = s;
    }
    if (!s->instructions || s->joined[lane] == s->capacity) {
        s->capacity = 2 * s->capacity + 1;
        s->instructions =
            allocated(realloc(s->instructions, (size_t)s->capacity * sizeof(lane_offsets)));
    }
    if (s->joined[lane] == s->num_instructions)
        memset(s->instructions[s->num_instructions++], IDLE, sizeof(lane_offsets));
    s->instructions[s->joined[lane]++][lane] = offset;
}

void hipkv_emulator_note_access(const void *code, const void *address, size_t bytes,
                                bool is_write) {
    const size_t offset = (uintptr_t)address - (uintptr_t)counter.shared;
    if (offset >= counter.shared_bytes)
        return;
    const uint32_t lane = hipkv_emulator_thread()->index % EMULATED_WAVE_SIZE;
    for (size_t done = 0, width = WIDEST_BYTES; done < bytes; done += width) {
        while (width > bytes - done)
            width /= 2;
        join_instruction(find_site(code, (int)done, (int)width, is_write), lane,
                         (int32_t)(offset + done));
    }
}

emulated_lds_counts hipkv_emulator_lds_counts(const emulated_kernel *kernel) {
    emulated_lds_counts total = {0};
    FOR_EACH_SITE(s)
    if (s->kernel == kernel) {
        total.instructions += s->counts.instructions;
        total.phases += s->counts.phases;
        total.conflicts += s->counts.conflicts;
    }
    return total;
}
