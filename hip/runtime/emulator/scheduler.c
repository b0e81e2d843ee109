/* Runs a kernel, one fiber a thread. A wave runs alone until it reaches a barrier, and a lane until
 * it reaches a wave operation, so a missing barrier gives a wrong result instead of a rare one. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "fiber.h"
#include "lds.h"

typedef enum { RUNNABLE, AT_WAVE_OPERATION, AT_BARRIER, FINISHED } thread_state;

typedef struct gpu_thread {
    emulated_thread visible;
    thread_state state;
    emulated_wave_operation *operation;
    struct gpu_thread *next; /* to run in this round; the scheduler follows the last lane */
    hk_fiber fiber;
} gpu_thread;

typedef struct compute_unit {
    const emulated_kernel *kernel;
    const void *parameters;
    int64_t first_block;
    uint64_t random; /* 0 keeps the natural order */
    gpu_thread scheduler, *running;
    uint32_t started_fibers;
    void *operands[EMULATED_MAX_THREADS];
    gpu_thread threads[EMULATED_MAX_THREADS];
} compute_unit;

/* Not _Thread_local: glibc before 2.39 finds those slowly once Python has loaded other libraries.
 */
static pthread_key_t unit_key;

static compute_unit *own_unit(void) {
    return pthread_getspecific(unit_key);
}

static void free_unit(void *finished) {
    for (int i = 0; i < EMULATED_MAX_THREADS; i++)
        hk_fiber_free(&((compute_unit *)finished)->threads[i].fiber);
    free(finished);
}

static void create_unit_key(void) {
    pthread_key_create(&unit_key, free_unit);
}

static void suspend(compute_unit *unit, thread_state state) {
    gpu_thread *thread = unit->running;
    thread->state = state;
    unit->running = thread->next;
    hk_fiber_switch(&thread->fiber, &thread->next->fiber);
}

static void serve_launches(void) {
    for (compute_unit *unit = own_unit();;) {
        unit->kernel->run(unit->parameters, unit->first_block);
        suspend(unit, FINISHED);
    }
}

const emulated_thread *hipkv_emulator_thread(void) {
    return &own_unit()->running->visible;
}

void hipkv_emulator_block_barrier(void) {
    suspend(own_unit(), AT_BARRIER);
}

void hipkv_emulator_wave_operation(emulated_wave_operation *operation, void *operands) {
    compute_unit *unit = own_unit();
    unit->running->operation = operation;
    unit->operands[unit->running->visible.index] = operands;
    suspend(unit, AT_WAVE_OPERATION);
}

static uint32_t draw(compute_unit *unit) {
    if (unit->random)
        unit->random = (unit->random * 6364136223846793005U + 1442695040888963407U) | 1;
    return (uint32_t)(unit->random >> 32);
}

/* Visits 0 to count - 1 from a drawn start, in a drawn direction. */
static uint32_t in_drawn_order(uint32_t step, uint32_t count, uint32_t drawn) {
    const uint32_t index = (uint32_t)(((uint64_t)step + drawn / 2) % count);
    return drawn % 2 ? count - 1 - index : index;
}

/* Runs each lane that has not finished to its next stop. Each hands over to the next itself. */
static void run_round(compute_unit *unit, gpu_thread *lanes) {
    const uint32_t drawn = draw(unit);
    gpu_thread *first = &unit->scheduler;
    for (uint32_t step = EMULATED_WAVE_SIZE; step-- > 0;) {
        gpu_thread *lane = &lanes[in_drawn_order(step, EMULATED_WAVE_SIZE, drawn)];
        lane->next = first;
        if (lane->state != FINISHED)
            first = lane;
    }
    unit->running = first;
    if (first != &unit->scheduler)
        hk_fiber_switch(&unit->scheduler.fiber, &first->fiber);
    hk_lds_end_round();
}

static bool is_at_one_operation(const gpu_thread *lanes) {
    for (int i = 0; i < EMULATED_WAVE_SIZE; i++)
        if (lanes[i].state != AT_WAVE_OPERATION || lanes[i].operation != lanes->operation)
            return false;
    return true;
}

/* Runs a wave until all its lanes have finished or reached the barrier. */
static const char *run_wave(compute_unit *unit, gpu_thread *lanes, bool *at_barrier) {
    for (run_round(unit, lanes); is_at_one_operation(lanes); run_round(unit, lanes))
        lanes->operation(&unit->operands[lanes->visible.index]);
    int waiting = 0;
    for (int i = 0; i < EMULATED_WAVE_SIZE; i++) {
        if (lanes[i].state == AT_WAVE_OPERATION)
            return "divergent wave operation";
        waiting += lanes[i].state == AT_BARRIER;
    }
    *at_barrier |= waiting > 0;
    return waiting % EMULATED_WAVE_SIZE ? "divergent barrier" : NULL;
}

static const char *run_block(compute_unit *unit, uint32_t block, uint32_t threads, char *shared) {
    for (uint32_t i = 0; i < threads; i++) {
        unit->threads[i].visible = (emulated_thread){i, block, shared};
        unit->threads[i].state = RUNNABLE;
    }
    const uint32_t waves = threads / EMULATED_WAVE_SIZE;
    for (bool at_barrier = true; at_barrier;) {
        at_barrier = false;
        const uint32_t drawn = draw(unit);
        for (uint32_t step = 0; step < waves; step++) {
            const size_t wave = in_drawn_order(step, waves, drawn);
            const char *error =
                run_wave(unit, &unit->threads[wave * EMULATED_WAVE_SIZE], &at_barrier);
            if (error)
                return error;
        }
    }
    return NULL;
}

/* Null if there is no memory. */
static compute_unit *prepare_unit(uint32_t threads) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_unit_key);
    compute_unit *unit = own_unit();
    if (!unit) {
        unit = calloc(1, sizeof *unit);
        if (!unit || pthread_setspecific(unit_key, unit) != 0) {
            free(unit);
            return NULL;
        }
    }
    for (; unit->started_fibers < threads; unit->started_fibers++)
        if (!hk_fiber_start(&unit->threads[unit->started_fibers].fiber, serve_launches))
            return NULL;
    return unit;
}

const char *hk_emulate_grid(const emulated_kernel *kernel, const void *parameters,
                            int64_t first_block, uint32_t blocks, uint32_t threads,
                            size_t shared_bytes) {
    compute_unit *unit = prepare_unit(threads);
    /* Exactly as much as was asked for, so that a sanitiser sees any overrun. */
    void *shared = NULL;
    if (!unit || posix_memalign(&shared, 1024, shared_bytes + !shared_bytes))
        return "out of host memory";
    const char *seed = getenv("HIPKV_EMULATOR_SEED");
    unit->random = seed ? strtoull(seed, NULL, 0) : 0;
    unit->kernel = kernel;
    unit->parameters = parameters;
    unit->first_block = first_block;
    hk_lds_watch(kernel, shared, shared_bytes);

    const char *error = NULL;
    const uint32_t drawn = draw(unit);
    for (uint32_t step = 0; step < blocks && !error; step++) {
        memset(shared, 0xFF, shared_bytes); /* NaN in every float type but FNUZ */
        error = run_block(unit, in_drawn_order(step, blocks, drawn), threads, shared);
    }
    if (error)
        unit->started_fibers = 0; /* they stopped in mid-kernel */
    hk_lds_watch(NULL, NULL, 0);
    free(shared);
    return error;
}
