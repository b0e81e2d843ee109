/* A table never changes once a device uses it, so calls read it without a lock. */
#include "ops/attention/costs.h"

#include <hipkv/cost_table.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "ops/attention/cost_file.h"
#include "ops/attention/kernel_table.h"
#include "ops/attention/tuning.h"

typedef struct loaded_table {
    hk_costs costs;
    struct loaded_table *previous; /* which another thread may still be reading */
} loaded_table;

typedef struct device_costs {
    const void *_Atomic runtime;    /* that described the device */
    const hk_costs *_Atomic in_use; /* null if first_table was refused */
    hk_costs built_in, first_table;
    char refusal[HK_COST_PROBLEM_BYTES];
    loaded_table *last_loaded;
} device_costs;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

int hk_call_class(uint32_t storage, int64_t heads) {
    return storage >> HK_COSTED_STORAGES ? HK_NO_CALL_CLASS
                                         : __builtin_ctz(storage) * HK_HEAD_CLASSES +
                                               (heads > HK_FEW_HEADS) + (heads > HK_MANY_HEADS);
}

static void list_built_in(hk_call *call, const hk_device *device, hk_costs *costs) {
    const hk_traits traits = hk_traits_of(device->target);
    *costs = (hk_costs){device, traits.block_ns, traits.block_head_ns, traits.combine_ns,
                        .unit_bytes_per_ns = traits.unit_bytes_per_ns};
    for (hk_attention_kernel *const *variant = hk_attention_variants; *variant; variant++)
        for (hk_attention_kernel *kernel = *variant; kernel->kernel.name; kernel++) {
            if (!hk_attention_runs_on(kernel, device))
                continue;
            hk_check_limit(call, "the number of attention's kernels", costs->num_kernels + 1,
                           HK_MAX_COSTED_KERNELS);
            if (!call->status)
                costs->kernels[costs->num_kernels++] = (hk_kernel_costs){
                    *variant, kernel, (float)kernel->cost.key_ns, (float)kernel->cost.start_ns};
        }
}

/* Another runtime may number the devices differently, so a table in use is then read anew. */
static void set_up(hk_call *call, const hk_device *device, device_costs *state) {
    const hk_costs *earlier = state->in_use;
    const char *path = earlier ? earlier->path : secure_getenv("HIPKV_COST_TABLE");
    hk_costs table;
    list_built_in(call, device, &table);
    state->built_in = table;
    if (!path || !*path) {
        state->in_use = &state->built_in;
    } else if (hk_read_cost_file(path, &table, state->refusal)) {
        state->first_table = table;
        state->in_use = &state->first_table;
    } else {
        state->in_use = NULL;
    }
}

static device_costs *costs_of(hk_call *call, const hk_device *device) {
    static device_costs states[HK_MAX_DEVICES];
    if (call->status)
        return NULL;
    device_costs *state = &states[device->index];
    const void *runtime = hk_platform_runtime();
    if (state->runtime != runtime) {
        pthread_mutex_lock(&lock);
        if (state->runtime != runtime) {
            set_up(call, device, state);
            state->runtime = call->status ? NULL : runtime;
        }
        pthread_mutex_unlock(&lock);
    }
    return call->status ? NULL : state;
}

static const hk_costs *costs_in_use(hk_call *call, const device_costs *state) {
    const hk_costs *costs = state ? state->in_use : NULL;
    HK_REQUIRE(call, !state || costs, "HIPKV_COST_TABLE is refused: %s", state->refusal);
    return costs;
}

const hk_costs *hk_costs_for(hk_call *call, const hk_device *device, int call_class) {
    const device_costs *state = costs_of(call, device);
    const hk_costs *costs = costs_in_use(call, state);
    if (!costs)
        return NULL;
    return call_class != HK_NO_CALL_CLASS && costs->is_used_for[call_class] ? costs
                                                                            : &state->built_in;
}

const hk_costs *hipkv_private_built_in_costs(void) {
    hk_call call = {.operation = __func__};
    const device_costs *state = costs_of(&call, hk_current_device(&call));
    return state ? &state->built_in : NULL;
}

static void load(hk_call *call, const char *path, device_costs *state) {
    loaded_table *table = malloc(sizeof *table);
    if (!table) {
        hk_fail(call, HIPKV_ERROR_RUNTIME, "there is no host memory for the table");
        return;
    }
    *table = (loaded_table){state->built_in, state->last_loaded};
    char problem[HK_COST_PROBLEM_BYTES];
    if (hk_read_cost_file(path, &table->costs, problem)) {
        state->last_loaded = table;
        state->in_use = &table->costs;
    } else {
        hk_fail(call, HIPKV_ERROR_ARGUMENT, "%s", problem);
        free(table);
    }
}

hipkv_status hipkv_load_cost_table(const char *path) {
    hk_call call = {.operation = __func__};
    device_costs *state = costs_of(&call, hk_current_device(&call));
    if (!state)
        return call.status;
    pthread_mutex_lock(&lock);
    if (path)
        load(&call, path, state);
    else
        state->in_use = &state->built_in;
    pthread_mutex_unlock(&lock);
    return call.status;
}

hipkv_status hipkv_get_cost_table_path(const char **path) {
    hk_call call = {.operation = __func__};
    HK_REQUIRE(&call, path, "path is null");
    const hk_costs *costs = costs_in_use(&call, costs_of(&call, hk_current_device(&call)));
    if (costs && path)
        *path = *costs->path ? costs->path : NULL;
    return call.status;
}
