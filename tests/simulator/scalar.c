/* Scalar arithmetic and control flow. */
#include "numbers.h"

static uint64_t next_address(const wave *w) {
    return (uintptr_t)w->block->kernel->image + w->current->address + w->current->bytes;
}

static bool jump(wave *w, uint64_t address) {
    const kernel *k = w->block->kernel;
    const uint64_t offset = address - (uintptr_t)k->image - k->address;
    if (offset >= k->code_bytes || offset % 4 || k->index_at_word[offset / 4] < 0)
        stop(EXIT_FAULT, w, "it jumps to no instruction of the kernel");
    w->next = k->index_at_word[offset / 4];
    return true;
}

static void wait_until(wave *w, queue q, int most_outstanding) {
    if (most_outstanding >= 0 && w->issued[q] - w->waited[q] > (uint32_t)most_outstanding)
        w->waited[q] = w->issued[q] - (uint32_t)most_outstanding;
}

/* LDS and scalar loads share a counter. Any of the scalar ones may be the last to return. */
static bool wait_for_counts(wave *w, const instruction *in) {
    wait_until(w, VM_QUEUE, in->vmcnt);
    wait_until(w, LDS_QUEUE, in->lgkmcnt);
    if (in->lgkmcnt == 0)
        wait_until(w, SCALAR_QUEUE, 0);
    return true;
}

static uint64_t with_scc(wave *w, uint64_t value, bool scc) {
    w->scc = scc;
    return value;
}

#define SCC (w->scc)
#define NONZERO(value) with_scc(w, (u64)(value), (value) != 0)
#define CARRY(value) with_scc(w, value, (value) >> 32 != 0)
#define OVERFLOW(value) with_scc(w, (u64)(value), (value) != (i32)(value))
#define BRANCH_IF(condition) ((condition) && jump(w, next_address(w) + (u64)(4 * a)))
#define SAVE_EXEC(value)                                                                           \
    ({                                                                                             \
        const u64 b = scalar_pair(w, EXEC);                                                        \
        set_scalar_pair(w, EXEC, NONZERO(value));                                                  \
        b;                                                                                         \
    })

#define SCALAR(name, Result, A, B, value)                                                          \
    static void name(wave *w, const instruction *in) {                                             \
        const operand *sources = in->operands + (T_##Result != T_none);                            \
        __attribute__((unused)) const A a = (A)scalar_value(w, sources);                           \
        __attribute__((unused)) const B b = (B)scalar_value(w, sources + 1);                       \
        const Result result = (Result)(value);                                                     \
        if (T_##Result != T_none)                                                                  \
            memcpy(&w->scalars[in->operands[0].first], &result, sizeof result);                    \
    }
#include "scalar_table.h"
#undef SCALAR

const operation scalar_operations[] = {
#define SCALAR(name, Result, A, B, value)                                                          \
    {#name, name, T_##Result != T_none, T_##Result, {T_##A, T_##B}},
#include "scalar_table.h"
    {0}};
