/* Instructions that touch memory. Data moves at once; tickets tell when the code may rely on it. */
#include <inttypes.h>
#include <stdlib.h>

#include "allocations.h"
#include "numbers.h"

typedef enum { LDS, GLOBAL, SCRATCH, BUFFER } space;

typedef struct access {
    space space;
    enum {
        LOAD,
        LOAD_SIGNED,
        LOAD_TO_LDS,
        STORE,
        STORE_HIGH,
        ADD,
        UNSIGNED_MAX,
        OR,
        COMPARE_SWAP
    } kind;
    int bytes;
    int pair_unit; /* ds_read2 and ds_write2 have two offsets, which count in these bytes */
} access;

static char *in_global(const wave *w, uint64_t address, int bytes) {
    if (!find_allocation(address, (size_t)bytes))
        stop(EXIT_FAULT, w, "%d bytes at %#" PRIx64 " lie outside every allocation%s", bytes,
             address, nearest_allocation(address));
    return (char *)address;
}

static char *in_lds(const wave *w, uint64_t address, int bytes) {
    if (address + (uint64_t)bytes > w->block->lds_bytes)
        stop(EXIT_FAULT, w, "%d bytes at %#" PRIx64 " lie outside the block's %u bytes of LDS",
             bytes, address, w->block->lds_bytes);
    return w->block->lds + address;
}

static char *in_scratch(const wave *w, uint64_t lane, uint64_t address, int bytes) {
    const int size = w->block->kernel->scratch_bytes;
    if (address + (uint64_t)bytes > (uint64_t)size)
        stop(EXIT_FAULT, w, "%d bytes at %#" PRIx64 " lie outside the lane's %d bytes of scratch",
             bytes, address, size);
    return w->scratch + lane * (uint64_t)size + address;
}

/* Another wave's access counts as done only if that wave waited for it before a barrier. A wave's
 * own LDS accesses are in order, and stores and atomics may meet in any order. */
static void check_lds_tickets(const wave *w, const access *a, uint64_t address) {
    for (uint64_t word = address / 4; word * 4 < address + (uint64_t)a->bytes; word++) {
        const ticket last = w->block->lds_tickets[word];
        const wave *owner = &w->block->waves[last.wave];
        if (last.serial <= (owner == w ? w->waited : owner->waited_at_barrier)[last.queue])
            continue;
        if (last.queue == VM_QUEUE || (owner != w && a->kind <= LOAD_SIGNED))
            stop(EXIT_FAULT, w, "wave %d's %s to LDS at %#" PRIx64 " has not been waited for%s",
                 last.wave, last.queue == VM_QUEUE ? "load" : "store", word * 4,
                 owner == w ? "" : " before a barrier");
    }
}

/* Of whole words only, since waves may share a word's bytes. */
static void leave_lds_tickets(const wave *w, queue q, uint64_t address, int bytes) {
    for (uint64_t word = (address + 3) / 4; word < (address + (uint64_t)bytes) / 4; word++)
        w->block->lds_tickets[word] = (ticket){w->issued[q], (uint8_t)q, (uint8_t)w->index};
}

/* Lanes land side by side from M0 on, in slots of 4 or 16 bytes. */
static void load_to_lds(wave *w, const instruction *in, uint64_t lane, const char *from,
                        int bytes) {
    const uint32_t address =
        w->scalars[M0] + (uint32_t)in->offsets[0] + (uint32_t)lane * (bytes > 4 ? 16 : 4);
    memcpy(in_lds(w, address, bytes), from, (size_t)bytes);
    leave_lds_tickets(w, VM_QUEUE, address, bytes);
}

/* The operands, wherever the text has them. */
typedef struct access_operands {
    const operand *address, *base, *data;
} access_operands;

static bool returns_old_value(const instruction *in, const access *a) {
    return a->kind >= ADD && in->operation->results;
}

static access_operands operands_of(const instruction *in, const access *a) {
    const operand *o = in->operands;
    if (returns_old_value(in, a))
        return (access_operands){&o[1], &o[3], &o[2]};
    if (a->space == BUFFER || in->operation->results)
        return (access_operands){&o[1], &o[2], &o[0]};
    return (access_operands){&o[0], &o[a->kind == LOAD_TO_LDS ? 1 : 2], &o[1]};
}

/* What all lanes add to their own address. */
static uint64_t common_address(const wave *w, const instruction *in, const access *a,
                               const operand *base, int part) {
    const uint64_t offset = (uint64_t)((int64_t)in->offsets[part] * MAX(a->pair_unit, 1));
    if (a->space != BUFFER)
        return offset + (a->space == LDS ? 0 : scalar_value(w, base));
    if (scalar_pair(w, base->first) != SCRATCH_BASE)
        stop(EXIT_CANNOT_JUDGE, w, "only the scratch buffer's descriptor is simulated");
    /* The scalar offset counts the bytes of all lanes. */
    return offset + scalar_value(w, base + 1) / LANES;
}

/* Returns what an atomic operation found. */
static uint64_t transfer(const access *a, char *memory, uint32_t *registers) {
    uint64_t value = 0, old = 0;
    if (a->kind <= LOAD_SIGNED && a->bytes < 4) {
        memcpy(&value, memory, (size_t)a->bytes);
        *registers = (uint32_t)(a->kind == LOAD ? value : (u64)sign_extended(value, 8 * a->bytes));
    } else if (a->kind == LOAD) {
        for (int word = 0; word < a->bytes / 4; word++)
            memcpy(&registers[word * LANES], memory + 4 * word, 4);
    } else if (a->kind == STORE && a->bytes >= 4) {
        for (int word = 0; word < a->bytes / 4; word++)
            memcpy(memory + 4 * word, &registers[word * LANES], 4);
    } else {
        memcpy(&old, memory, (size_t)a->bytes);
        value = registers[0] | (a->bytes == 8 ? (uint64_t)registers[LANES] << 32 : 0);
        value = a->kind == STORE_HIGH     ? value >> 16
                : a->kind == ADD          ? old + value
                : a->kind == UNSIGNED_MAX ? MAX(old, value)
                : a->kind == OR           ? old | value
                                          : value;
        memcpy(memory, &value, (size_t)a->bytes);
    }
    return old;
}

/* The operands are the result, the address, what is expected, and what replaces that. */
static void compare_and_swap(wave *w, const instruction *in, int lane, char *memory) {
    uint32_t old = 0;
    memcpy(&old, memory, sizeof old);
    if (old == lanes_of(w, &in->operands[2])[lane])
        memcpy(memory, &lanes_of(w, &in->operands[3])[lane], sizeof old);
    lanes_of(w, in->operands)[lane] = old;
}

static void trace_addresses(const wave *w, const uint64_t *addresses) {
    FOR_LANES (lane) {
        if (scalar_pair(w, EXEC) >> lane & 1)
            fprintf(w->block->trace, " %" PRIx64, addresses[lane]);
        else
            fputs(" -", w->block->trace);
    }
}

/* Most accesses load whole words in every lane, from LDS or from one allocation. Returns false,
 * having done nothing, for any other. */
static bool load_words(const wave *w, const access *a, const uint64_t *addresses, uint32_t *to) {
    if (a->kind != LOAD || a->bytes < 4 || a->space > GLOBAL || scalar_pair(w, EXEC) != UINT64_MAX)
        return false;
    const allocation lds = {.start = NULL, .bytes = w->block->lds_bytes};
    const allocation *owner =
        a->space == LDS ? &lds : find_allocation(*addresses, (size_t)a->bytes);
    if (!owner || owner->bytes < (size_t)a->bytes)
        return false;
    uint64_t strays = 0;
    FOR_LANES (lane)
        strays += addresses[lane] - (uintptr_t)owner->start > owner->bytes - (size_t)a->bytes;
    if (strays)
        return false;
    if (a->space == LDS)
        FOR_LANES (lane)
            check_lds_tickets(w, a, addresses[lane]);
    const uintptr_t base = a->space == LDS ? (uintptr_t)w->block->lds : 0;
    for (int word = 0, words = a->bytes / 4; word < words; word++)
        FOR_LANES (lane)
            memcpy(&to[word * LANES + lane], (const char *)(base + addresses[lane]) + 4 * word, 4);
    return true;
}

static void access_lanes(wave *w, const instruction *in) {
    const access *a = in->operation->detail;
    const access_operands o = operands_of(in, a);
    const int parts = a->pair_unit ? 2 : 1;
    static const uint32_t zeros[LANES];
    const uint32_t *low = o.address->count ? lanes_of(w, o.address) : zeros;
    const uint32_t *high = o.address->count == 2 ? low + LANES : zeros;
    /* A load may overwrite its own address. */
    uint64_t addresses[2][LANES];
    for (int part = 0; part < parts; part++) {
        const uint64_t common = common_address(w, in, a, o.base, part);
        const uint64_t kept = a->space == GLOBAL ? UINT64_MAX : UINT32_MAX;
        FOR_LANES (lane)
            addresses[part][lane] = (common + (low[lane] | (uint64_t)high[lane] << 32)) & kept;
    }
    if (w->block->trace)
        fprintf(w->block->trace, " | %d", a->bytes);
    for (int part = 0; part < parts; part++) {
        if (w->block->trace)
            trace_addresses(w, addresses[part]);
        uint32_t *data = a->kind == LOAD ? lanes_of(w, o.data) + part * a->bytes / 4 * LANES
                                         : lanes_of(w, o.data + part);
        if (load_words(w, a, addresses[part], data))
            continue;
        FOR_ACTIVE_LANES (lane, w) {
            const uint64_t address = addresses[part][lane];
            char *memory = a->space == GLOBAL ? in_global(w, address, a->bytes)
                           : a->space == LDS  ? in_lds(w, address, a->bytes)
                                              : in_scratch(w, lane, address, a->bytes);
            if (a->space == LDS)
                check_lds_tickets(w, a, address);
            if (a->space == LDS && a->kind >= STORE)
                leave_lds_tickets(w, LDS_QUEUE, address, a->bytes);
            if (a->kind == LOAD_TO_LDS)
                load_to_lds(w, in, lane, memory, a->bytes);
            else if (a->kind == COMPARE_SWAP)
                compare_and_swap(w, in, lane, memory);
            else if (returns_old_value(in, a))
                lanes_of(w, in->operands)[lane] = (uint32_t)transfer(a, memory, data + lane);
            else
                transfer(a, memory, data + lane);
        }
    }
}

/* Each 16 lanes have read 128 bytes, in order. Element j of lane i is number 16 * j + i of those.
 */
static void read_transposed(wave *w, const instruction *in, size_t element_bytes) {
    if (scalar_pair(w, EXEC) != UINT64_MAX)
        stop(EXIT_FAULT, w, "a transposed read needs every lane");
    access_lanes(w, in);
    uint32_t *words = lanes_of(w, in->operands), read[LANES][2];
    FOR_LANES (lane)
        for (int word = 0; word < 2; word++)
            read[lane][word] = words[word * LANES + lane];
    FOR_LANES (lane)
        for (size_t byte = 0; byte < 8; byte += element_bytes)
            memcpy((char *)&words[byte / 4 * LANES + lane] + byte % 4,
                   (char *)read + lane / 16 * 128 + 16 * byte + lane % 16 * element_bytes,
                   element_bytes);
}

static void read_transposed_b8(wave *w, const instruction *in) {
    read_transposed(w, in, 1);
}

static void read_transposed_b16(wave *w, const instruction *in) {
    read_transposed(w, in, 2);
}

/* The address loses its two low bits. */
static void load_scalars(wave *w, const instruction *in) {
    const operand *o = in->operands;
    const int64_t offset = o[2].count ? scalar_value(w, &o[2]) : (u64)(i32)o[2].constant;
    const uint64_t address = scalar_value(w, &o[1]) + (uint64_t)(offset + in->offsets[0]);
    memcpy(&w->scalars[o[0].first], in_global(w, address & ~UINT64_C(3), 4 * o[0].count),
           4 * (size_t)o[0].count);
}

/* There are no caches to write back or to invalidate. */
static void control_cache(wave *w, const instruction *in) {
    (void)w, (void)in;
}

// clang-format off
#define ROW(name, space, kind, ...)                                                                \
    {name, access_lanes, (kind) <= LOAD_SIGNED, .queue = (space) == LDS ? LDS_QUEUE : VM_QUEUE,    \
     .detail = &(const access){space, kind, __VA_ARGS__}},
/* Flat addresses are global ones: the operands that name the other apertures are unknown here. */
#define ANY_SPACE(name, kind, bytes)                                                               \
    ROW("global_" name, GLOBAL, kind, bytes) ROW("flat_" name, GLOBAL, kind, bytes)                \
    ROW("scratch_" name, SCRATCH, kind, bytes) ROW("buffer_" name, BUFFER, kind, bytes)
#define LDS_ATOMIC(name, type, kind)                                                               \
    ROW("ds_" name "_" type, LDS, kind, 4)                                                         \
    {"ds_" name "_rtn_" type, access_lanes, 1, .queue = LDS_QUEUE,                                 \
     .detail = &(const access){LDS, kind, 4}},
#define SCALAR_LOAD(name) {name, load_scalars, 1, .queue = SCALAR_QUEUE},

const operation memory_operations[] = {
    SCALAR_LOAD("s_load_dword")
    SCALAR_LOAD("s_load_dwordx2")
    SCALAR_LOAD("s_load_dwordx4")
    SCALAR_LOAD("s_load_dwordx8")
    SCALAR_LOAD("s_load_dwordx16")

    ANY_SPACE("load_ubyte",          LOAD,        1)
    ANY_SPACE("load_sbyte",          LOAD_SIGNED, 1)
    ANY_SPACE("load_ushort",         LOAD,        2)
    ANY_SPACE("load_sshort",         LOAD_SIGNED, 2)
    ANY_SPACE("load_dword",          LOAD,        4)
    ANY_SPACE("load_dwordx2",        LOAD,        8)
    ANY_SPACE("load_dwordx3",        LOAD,        12)
    ANY_SPACE("load_dwordx4",        LOAD,        16)
    ANY_SPACE("store_byte",          STORE,       1)
    ANY_SPACE("store_byte_d16_hi",   STORE_HIGH,  1)
    ANY_SPACE("store_short",         STORE,       2)
    ANY_SPACE("store_short_d16_hi",  STORE_HIGH,  2)
    ANY_SPACE("store_dword",         STORE,       4)
    ANY_SPACE("store_dwordx2",       STORE,       8)
    ANY_SPACE("store_dwordx3",       STORE,       12)
    ANY_SPACE("store_dwordx4",       STORE,       16)
    ROW("global_atomic_umax_x2",     GLOBAL, UNSIGNED_MAX, 8)
    ROW("flat_atomic_umax_x2",       GLOBAL, UNSIGNED_MAX, 8)
    ROW("global_atomic_add",         GLOBAL, ADD,          4)
    {"global_atomic_add_rtn", access_lanes, 1, .queue = VM_QUEUE, .detail = &(const access){GLOBAL, ADD, 4}},
    {"buffer_wbl2", control_cache}, {"buffer_inv", control_cache}, {"buffer_wbinvl1_vol", control_cache},
    ROW("global_load_dword_lds",     GLOBAL, LOAD_TO_LDS,  4) /* gfx90a: the lds modifier */
    ROW("global_load_lds_dword",     GLOBAL, LOAD_TO_LDS,  4)
    ROW("global_load_lds_dwordx4",   GLOBAL, LOAD_TO_LDS,  16)

    ROW("ds_read_u8",          LDS, LOAD,        1)
    ROW("ds_read_i8",          LDS, LOAD_SIGNED, 1)
    ROW("ds_read_u16",         LDS, LOAD,        2)
    ROW("ds_read_i16",         LDS, LOAD_SIGNED, 2)
    ROW("ds_read_b32",         LDS, LOAD,        4)
    ROW("ds_read_b64",         LDS, LOAD,        8)
    ROW("ds_read_b96",         LDS, LOAD,        12)
    ROW("ds_read_b128",        LDS, LOAD,        16)
    ROW("ds_read2_b32",        LDS, LOAD,        4, 4)
    ROW("ds_read2_b64",        LDS, LOAD,        8, 8)
    ROW("ds_read2st64_b32",    LDS, LOAD,        4, 256)
    ROW("ds_read2st64_b64",    LDS, LOAD,        8, 512)
    ROW("ds_write_b8",         LDS, STORE,       1)
    ROW("ds_write_b8_d16_hi",  LDS, STORE_HIGH,  1)
    ROW("ds_write_b16",        LDS, STORE,       2)
    ROW("ds_write_b16_d16_hi", LDS, STORE_HIGH,  2)
    ROW("ds_write_b32",        LDS, STORE,       4)
    ROW("ds_write_b64",        LDS, STORE,       8)
    ROW("ds_write_b96",        LDS, STORE,       12)
    ROW("ds_write_b128",       LDS, STORE,       16)
    ROW("ds_write2_b32",       LDS, STORE,       4, 4)
    ROW("ds_write2_b64",       LDS, STORE,       8, 8)
    ROW("ds_write2st64_b32",   LDS, STORE,       4, 256)
    ROW("ds_write2st64_b64",   LDS, STORE,       8, 512)
    LDS_ATOMIC("add", "u32", ADD)
    LDS_ATOMIC("max", "u32", UNSIGNED_MAX)
    LDS_ATOMIC("or",  "b32", OR)
    {"ds_read_b64_tr_b8",  read_transposed_b8,  1, .queue = LDS_QUEUE, .detail = &(const access){LDS, LOAD, 8}},
    {"ds_read_b64_tr_b16", read_transposed_b16, 1, .queue = LDS_QUEUE, .detail = &(const access){LDS, LOAD, 8}},
    {"ds_cmpst_rtn_b32", access_lanes, 1, .queue = LDS_QUEUE, .detail = &(const access){LDS, COMPARE_SWAP, 4}},
    {0}};
// clang-format on
