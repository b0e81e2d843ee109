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
    hk_fiber fiber;
} gpu_thread;

typedef struct compute_unit {
    const emulated_kernel *kernel;
    const void *parameters;
    int64_t first_block;
    uint64_t random; /* 0 keeps the natural order */
    hk_fiber scheduler;
    gpu_thread *running;
    uint32_t started_fibers;
    void *operands[EMULATED_MAX_THREADS];
    gpu_thread threads[EMULATED_MAX_THREADS];
} compute_unit;

static _Thread_local compute_unit *unit;
static pthread_key_t unit_owner;

static void free_unit(void *finished) {
    for (int i = 0; i < EMULATED_MAX_THREADS; i++)
        hk_fiber_free(&((compute_unit *)finished)->threads[i].fiber);
    free(finished);
}

static void create_unit_owner(void) {
    pthread_key_create(&unit_owner, free_unit);
}

static void suspend(compute_unit *self, thread_state state) {
    self->running->state = state;
    hk_fiber_switch(&self->running->fiber, &self->scheduler);
}

static void serve_launches(void) {
    for (compute_unit *self = unit;;) {
        self->kernel->run(self->parameters, self->first_block);
        suspend(self, FINISHED);
    }
}

const emulated_thread *hipkv_emulator_thread(void) {
    return &unit->running->visible;
}

void hipkv_emulator_block_barrier(void) {
    suspend(unit, AT_BARRIER);
}

void hipkv_emulator_wave_operation(emulated_wave_operation *operation, void *operands) {
    compute_unit *self = unit;
    self->running->operation = operation;
    self->operands[self->running->visible.index] = operands;
    suspend(self, AT_WAVE_OPERATION);
}

static uint32_t draw(void) {
    if (unit->random)
        unit->random = (unit->random * 6364136223846793005U + 1442695040888963407U) | 1;
    return (uint32_t)(unit->random >> 32);
}

/* Visits 0 to count - 1 from a drawn start, in a drawn direction. */
static uint32_t in_drawn_order(uint32_t step, uint32_t count, uint32_t drawn) {
    const uint32_t index = (uint32_t)(((uint64_t)step + drawn / 2) % count);
    return drawn % 2 ? count - 1 - index : index;
}

/* Runs a wave until all its lanes have finished or reached the barrier. */
static const char *run_wave(gpu_thread *lanes, bool *at_barrier) {
    compute_unit *self = unit;
    for (;;) {
        const uint32_t drawn = draw();
        int counts[FINISHED + 1] = {0};
        for (uint32_t step = 0; step < EMULATED_WAVE_SIZE; step++) {
            gpu_thread *lane = &lanes[in_drawn_order(step, EMULATED_WAVE_SIZE, drawn)];
            if (lane->state != FINISHED) {
                self->running = lane;
                hk_fiber_switch(&self->scheduler, &lane->fiber);
            }
            counts[lane->state]++;
        }
        hk_lds_end_round();
        if (counts[AT_WAVE_OPERATION] == 0) {
            *at_barrier |= counts[AT_BARRIER] > 0;
            return counts[AT_BARRIER] % EMULATED_WAVE_SIZE ? "divergent barrier" : NULL;
        }
        for (int i = 0; i < EMULATED_WAVE_SIZE; i++)
            if (lanes[i].state != AT_WAVE_OPERATION || lanes[i].operation != lanes->operation)
                return "divergent wave operation";
        lanes->operation(&self->operands[lanes->visible.index]);
    }
}

static const char *run_block(uint32_t block, uint32_t threads, char *shared) {
    for (uint32_t i = 0; i < threads; i++) {
        unit->threads[i].visible = (emulated_thread){i, block, shared};
        unit->threads[i].state = RUNNABLE;
    }
    const uint32_t waves = threads / EMULATED_WAVE_SIZE;
    for (bool at_barrier = true; at_barrier;) {
        at_barrier = false;
        const uint32_t drawn = draw();
        for (uint32_t step = 0; step < waves; step++) {
            const size_t wave = in_drawn_order(step, waves, drawn);
            const char *error = run_wave(&unit->threads[wave * EMULATED_WAVE_SIZE], &at_barrier);
            if (error)
                return error;
        }
    }
    return NULL;
}

static bool prepare_unit(uint32_t threads) {
    if (!unit) {
        static pthread_once_t once = PTHREAD_ONCE_INIT;
        pthread_once(&once, create_unit_owner);
        unit = calloc(1, sizeof *unit);
        pthread_setspecific(unit_owner, unit);
    }
    for (; unit && unit->started_fibers < threads; unit->started_fibers++)
        if (!hk_fiber_start(&unit->threads[unit->started_fibers].fiber, serve_launches))
            return false;
    return unit != NULL;
}

const char *hk_emulate_grid(const emulated_kernel *kernel, const void *parameters,
                            int64_t first_block, uint32_t blocks, uint32_t threads,
                            size_t shared_bytes) {
    /* Exactly as much as was asked for, so that a sanitiser sees any overrun. */
    void *shared = NULL;
    if (!prepare_unit(threads) || posix_memalign(&shared, 1024, shared_bytes + !shared_bytes))
        return "out of host memory";
    const char *seed = getenv("HIPKV_EMULATOR_SEED");
    unit->random = seed ? strtoull(seed, NULL, 0) : 0;
    unit->kernel = kernel;
    unit->parameters = parameters;
    unit->first_block = first_block;
    hk_lds_watch(kernel, shared, shared_bytes);

    const char *error = NULL;
    const uint32_t drawn = draw();
    for (uint32_t step = 0; step < blocks && !error; step++) {
        memset(shared, 0xFF, shared_bytes); /* NaN in every float type but FNUZ */
        error = run_block(in_drawn_order(step, blocks, drawn), threads, shared);
    }
    if (error)
        unit->started_fibers = 0; /* they stopped in mid-kernel */
    hk_lds_watch(NULL, NULL, 0);
    free(shared);
    return error;
}
