/* Runs a launch: one block after another, and each wave in turn up to the next barrier. */
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#include "allocations.h"
#include "kernels.h"
#include "numbers.h"

enum { MAX_STEPS = 1 << 28 };

void stop(int status, const wave *w, const char *format, ...) {
    fflush(NULL);
    fprintf(stderr, "\nsimulator: %s: ", status == EXIT_FAULT ? "fault" : "cannot judge");
    va_list values;
    va_start(values, format);
    vfprintf(stderr, format, values);
    va_end(values);
    if (w)
        fprintf(stderr, "\n  in %s, block %u, wave %d\n  at %#x: %s", w->block->kernel->name,
                w->block->index, w->index, w->current->address, w->current->text);
    fputc('\n', stderr);
    _exit(status);
}

void *must_allocate(size_t count, size_t size) {
    void *memory = calloc(MAX(count, 1), size);
    if (!memory)
        stop(EXIT_CANNOT_JUDGE, NULL, "out of memory");
    return memory;
}

static _Noreturn void stop_for_register(const wave *w, int index, const char *problem) {
    const int vector = index - FIRST_VECTOR, offset = w->block->kernel->accumulator_offset;
    stop(EXIT_FAULT, w, "%c%d %s",
         vector < 0        ? 's'
         : vector < offset ? 'v'
                           : 'a',
         vector < 0        ? index
         : vector < offset ? vector
                           : vector - offset,
         problem);
}

static bool uses_suspect(const wave *w, const instruction *in) {
    uint64_t common = 0;
    for (int i = 0; i < SET_WORDS; i++)
        common |= in->registers.words[i] & w->suspects.words[i];
    return common;
}

/* A late load would also undo a write. Only a later load of the same queue is safe from that. */
static void check_registers(wave *w, const instruction *in) {
    const operation *op = in->operation;
    for (int i = 0; i < in->num_operands; i++) {
        const operand *o = &in->operands[i];
        if (o->first + o->count > FIRST_VECTOR + w->block->kernel->vector_registers)
            stop_for_register(w, o->first + o->count - 1, "is past the kernel's registers");
        for (int index = o->first; index < o->first + o->count; index++) {
            const ticket load = w->tickets[index];
            if (load.serial <= w->waited[load.queue])
                w->suspects.words[index / 64] &= ~(UINT64_C(1) << index % 64);
            else if (!(i < op->results && load.queue == op->queue && op->queue != SCALAR_QUEUE))
                stop_for_register(w, index, "has a load that has not been waited for");
        }
    }
}

static void step(wave *w) {
    const kernel *k = w->block->kernel;
    if (w->next == k->num_instructions)
        stop(EXIT_FAULT, w, "it runs past the end of the kernel");
    if (++w->steps == MAX_STEPS)
        stop(EXIT_FAULT, w, "the wave has not ended after %d instructions", MAX_STEPS);
    /* Other processes share these marks, and each write would take the line from their caches. */
    if (!k->executed[w->next])
        k->executed[w->next] = '1';
    const instruction *in = w->current = &k->instructions[w->next++];
    const operation *op = in->operation;
    if (!op)
        stop(EXIT_CANNOT_JUDGE, w, "unknown instruction");
    if (uses_suspect(w, in))
        check_registers(w, in);
    if (op->queue) {
        const ticket load = {++w->issued[op->queue], (uint8_t)op->queue, (uint8_t)w->index};
        for (int i = 0; op->results && i < in->operands[0].count; i++) {
            w->tickets[in->operands[0].first + i] = load;
            add_register(&w->suspects, in->operands[0].first + i);
        }
    }
    if (w->block->trace)
        fprintf(w->block->trace, "%d %x %s", w->index, in->address, in->text);
    op->execute(w, in);
    if (w->block->trace)
        fputc('\n', w->block->trace);
}

static uint32_t garbage_of(const block *b) {
    return b->is_odd ? HUGE_GARBAGE : NAN_GARBAGE;
}

static void start_wave(block *b, int index, uint32_t threads, const char *arguments) {
    const kernel *k = b->kernel;
    wave *w = &b->waves[index];
    char *scratch = w->scratch;
    memset(&w->scc, 0, sizeof *w - offsetof(wave, scc));
    w->scc = b->is_odd;
    w->index = index;
    w->block = b;
    w->scratch = scratch;
    for (int i = 0, owned = FIRST_VECTOR + k->vector_registers; i < SET_WORDS; i++)
        w->suspects.words[i] = ~low_bits((unsigned)MAX(owned - 64 * i, 0));
    fill_with_garbage(w->scratch, (size_t)k->scratch_bytes * LANES, garbage_of(b));
    fill_with_garbage(w->vectors, (size_t)k->vector_registers * sizeof *w->vectors, garbage_of(b));
    fill_with_garbage(w->scalars, sizeof w->scalars, garbage_of(b));
    FOR_LANES (lane)
        w->vectors[0][lane] = (uint32_t)(index * LANES + lane);
    set_scalar_pair(w, EXEC, low_bits(threads - (uint32_t)index * LANES));
    if (k->entry.scratch_descriptor >= 0)
        set_scalar_pair(w, k->entry.scratch_descriptor, SCRATCH_BASE);
    if (k->entry.arguments >= 0)
        set_scalar_pair(w, k->entry.arguments, (uintptr_t)arguments);
    if (k->entry.block_index >= 0)
        w->scalars[k->entry.block_index] = b->index;
    if (k->entry.scratch_offset >= 0)
        w->scalars[k->entry.scratch_offset] = 0;
}

/* A barrier does not wait for waves that have ended. */
static void run_block(block *b, uint32_t threads, const char *arguments) {
    const int waves = (int)(threads + LANES - 1) / LANES;
    fill_with_garbage(b->lds, b->lds_bytes + 3, garbage_of(b));
    b->lds_tickets = must_allocate(b->lds_bytes / 4 + 1, sizeof(ticket));
    for (int i = 0; i < waves; i++)
        start_wave(b, i, threads, arguments);
    for (bool has_arrivals = true; has_arrivals;) {
        for (int i = 0; i < waves; i++)
            for (wave *w = &b->waves[b->is_odd ? waves - 1 - i : i]; w->state == RUNNING;)
                step(w);
        has_arrivals = false;
        for (wave *w = b->waves; w < b->waves + waves; w++) {
            memcpy(w->waited_at_barrier, w->waited, sizeof w->waited);
            has_arrivals |= w->state == AT_BARRIER;
            w->state = w->state == AT_BARRIER ? RUNNING : ENDED;
        }
    }
    free(b->lds_tickets);
}

/* Each block that may be the wanted one starts the file anew, until one is. So does
 * the very first, so that an old trace does not stay. */
static void run_traced_block(block *b, uint32_t threads, const char *arguments) {
    static bool is_started, is_traced;
    const char *path = getenv("HIPKV_SIMULATOR_TRACE");
    const char *name = getenv("HIPKV_SIMULATOR_TRACE_KERNEL");
    const bool is_named = name && strstr(b->kernel->name, name);
    const bool is_wanted = name ? is_named : b->kernel->has_matrix_instruction;
    if (!path || !*path || is_traced || (is_started && !is_wanted))
        return run_block(b, threads, arguments);
    is_started = true;
    if (!(b->trace = fopen(path, "w")))
        stop(EXIT_CANNOT_JUDGE, NULL, "cannot write the trace %s: %m", path);
    fprintf(b->trace, "kernel %s %d %u\n", simulated_chip()->name, b->kernel->used_vector_registers,
            b->lds_bytes);
    run_block(b, threads, arguments);
    is_traced = name ? is_named : b->has_multiplied;
    if (ferror(b->trace) | fclose(b->trace) || (!is_traced && truncate(path, 0) != 0))
        stop(EXIT_CANNOT_JUDGE, NULL, "cannot write the trace %s: %m", path);
}

void run_grid(const kernel *k, const char *arguments, uint32_t blocks, uint32_t threads,
              uint32_t dynamic_lds_bytes) {
    static wave waves[MAX_WAVES];
    static uint32_t launches;
    const uint32_t lds_bytes = (uint32_t)k->static_lds_bytes + dynamic_lds_bytes;
    const size_t scratch_bytes = (size_t)k->scratch_bytes * LANES;
    /* The ABI pads the arguments to 16 bytes, and scalar loads may read that. */
    char *segment = allocate((size_t)MAX(k->argument_bytes + 15, 16) / 16 * 16, THE_RUNTIMES);
    if (!segment)
        stop(EXIT_CANNOT_JUDGE, NULL, "out of memory");
    memcpy(segment, arguments, (size_t)k->argument_bytes);
    char *lds = must_allocate(lds_bytes + 3, 1), *scratch = must_allocate(scratch_bytes, MAX_WAVES);
    for (int i = 0; i < MAX_WAVES; i++)
        waves[i].scratch = scratch + (size_t)i * scratch_bytes;
    for (uint32_t index = 0; index < blocks; index++)
        run_traced_block(
            &(block){k, index, waves, lds, lds_bytes, .is_odd = (launches + index) % 2}, threads,
            segment);
    launches++;
    free(scratch);
    free(lds);
    release(segment);
}
