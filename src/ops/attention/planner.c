/* The planner filters the table of kernels by what the call needs, ranks what is left by a model of
 * time, and lays out the winner's schedule. */
#include "ops/attention/planner.h"

#include <math.h>
#include <string.h>

#include "ops/attention/kernel_table.h"

enum {
    PARTIAL_HEAD_BYTES = HK_VALUE_WIDTH * sizeof(float) + sizeof(hk_softmax),
    NARROW_PARTIAL_HEAD_BYTES = HK_VALUE_WIDTH * sizeof(uint16_t) + sizeof(hk_softmax),
    MAX_PARTIAL_BYTES = 56 << 20,
    MAX_CAPACITY = 1024,
    SCHEDULER_BYTES = (MAX_CAPACITY + HK_SCHEDULER_MAX_ROWS) * sizeof(hk_kv_split) +
                      MAX_CAPACITY * sizeof(hk_row_partials),
    LEAST_TILE_KEYS = 16,
    /* Keeps the blocks of one launch, and of its combine kernel, within 32 bits. */
    MAX_LAUNCH_ROWS = 1 << 20,
    /* The combine kernel has so many loads in flight. It takes more, but the model of time does not
     * know what they cost. */
    MOST_CHOSEN_SPLITS = 32,
    MOST_ROUNDS = 6,
    /* From this many splits on, even the longest row is short work. */
    SPLITS_WITHOUT_SCHEDULER = 16,
    /* Batch-invariant calls get the kernel that is best for the models' usual top-k. */
    INVARIANT_PLAN_KEYS = 2048
};

typedef struct choice {
    hk_attention_kernel *kernel;
    int64_t head_groups;
    int64_t resident_splits; /* that the device holds at once */
    int64_t splits;
    float ns;
} choice;

/* The batch as the host sees it. */
typedef struct batch {
    int64_t rows, heads;
    int64_t keys[2]; /* of a row, by list: the most, or the mean if ragged */
    int64_t most_keys[2];
    float memory_ns;
} batch;

static int64_t tiles_in(int64_t first_keys, int64_t second_keys, int64_t tile_keys) {
    return hk_ceil_div(first_keys, tile_keys) + hk_ceil_div(second_keys, tile_keys);
}

static int64_t most_tiles(const hk_attention_params *params, int64_t tile_keys) {
    return tiles_in(params->lists[0].width, params->lists[1].width, tile_keys);
}

static int64_t wanted_partials(const hipkv_sparse_mla_args *args,
                               const hk_attention_params *params) {
    return params->rows.count * hk_min(most_tiles(params, LEAST_TILE_KEYS),
                                       hk_max(args->splits, HK_SCHEDULER_MAX_SPLITS));
}

static int64_t partials_in(int64_t bytes, const hk_attention_params *params) {
    const int64_t head_bytes =
        params->has_narrow_partials ? NARROW_PARTIAL_HEAD_BYTES : PARTIAL_HEAD_BYTES;
    return bytes / (params->heads * head_bytes);
}

static int64_t partials_limit(const hk_attention_params *params) {
    return partials_in(MAX_PARTIAL_BYTES, params);
}

size_t hk_attention_workspace_bytes(const hipkv_sparse_mla_args *args,
                                    const hk_attention_params *params) {
    const int64_t wanted = wanted_partials(args, params) * params->heads * PARTIAL_HEAD_BYTES;
    return params->rows.count ? (size_t)(SCHEDULER_BYTES + hk_min(wanted, MAX_PARTIAL_BYTES)) : 0;
}

static float device_bytes_per_ns(const hk_device *device) {
    return hk_traits_of(device->target).unit_bytes_per_ns * (float)device->compute_units;
}

static batch batch_of(const hk_device *device, const hk_attention_params *params) {
    batch b = {.rows = params->rows.count, .heads = params->heads};
    for (int i = 0; i < params->num_lists; i++) {
        const hk_key_list *list = &params->lists[i];
        b.most_keys[i] = list->width;
        b.keys[i] = hk_ceil_div(list->width, list->is_ragged ? b.rows : 1);
        const float rows_read = (float)hk_min(b.rows * b.keys[i], list->cache.num_slots);
        b.memory_ns += rows_read * (float)(2 * list->cache.width - list->cache.code_width) /
                       device_bytes_per_ns(device);
    }
    return b;
}

static float estimate_ns(const hk_device *device, const batch *b, const choice *c, int64_t splits) {
    const hk_traits traits = hk_traits_of(device->target);
    const int64_t tile_keys = c->kernel->cost.tile_keys;
    const int64_t tiles = tiles_in(b->keys[0], b->keys[1], tile_keys);
    const float rounds = (float)hk_ceil_div(b->rows * splits, c->resident_splits);
    const float sharers =
        (float)(c->resident_splits * c->head_groups) / (float)device->compute_units;
    const float split_ns =
        (float)(hk_ceil_div(tiles, splits) * tile_keys * c->kernel->cost.key_ns) *
        fmaxf(sharers, 1);
    const float block_ns =
        traits.block_ns + traits.block_head_ns * (float)c->kernel->cost.tile_heads;
    const float partial_bytes = 2.0F * (float)(b->rows * splits * b->heads * PARTIAL_HEAD_BYTES);
    const float combine_ns = traits.combine_ns + partial_bytes / device_bytes_per_ns(device);
    /* L2 serves most, not all, of what a second group of heads reads again. */
    const float memory_ns = b->memory_ns * (c->head_groups > 1 ? 1.1F : 1);
    const float compute_ns = rounds * (split_ns + block_ns);
    /* The two overlap, though not perfectly. */
    return fmaxf(compute_ns, memory_ns + block_ns) + 0.1F * fminf(compute_ns, memory_ns) +
           (splits > 1 ? combine_ns : 0);
}

/* Tries the splits that just fill the device once, twice, and so on. */
static choice best_splits(const hk_device *device, const hk_attention_params *params,
                          const batch *b, hk_attention_kernel *kernel) {
    choice c = {.kernel = kernel,
                .head_groups = hk_ceil_div(params->heads, kernel->cost.tile_heads),
                .splits = 1};
    const int64_t unit_bytes =
        hk_traits_of(device->target).units_per_reported_unit * (int64_t)device->shared_bytes;
    const int64_t fitting = unit_bytes / hk_max(c.kernel->kernel.shared_bytes, 1);
    const int64_t blocks = device->compute_units * hk_min(c.kernel->cost.blocks_per_unit, fitting);
    c.resident_splits = hk_max(blocks / c.head_groups, 1);
    c.ns = estimate_ns(device, b, &c, 1);
    const int64_t tiles = tiles_in(b->most_keys[0], b->most_keys[1], c.kernel->cost.tile_keys);
    const int64_t most =
        hk_min(hk_min(tiles, MOST_CHOSEN_SPLITS), partials_limit(params) / b->rows);
    for (int64_t rounds = 1, splits = 0; rounds <= MOST_ROUNDS && splits < most; rounds++) {
        splits = hk_min(rounds * c.resident_splits / b->rows, most);
        const float ns = splits > 1 ? estimate_ns(device, b, &c, splits) : INFINITY;
        if (ns < c.ns) {
            c.ns = ns;
            c.splits = splits;
        }
    }
    return c;
}

/* The cheapest of `best` and those of a variant's kernels that support the call. */
static choice rank(const hk_device *device, const hk_attention_params *params, const batch *b,
                   hk_attention_kernel *variant, choice best) {
    const hk_attention_features needs = hk_attention_needs(device, params);
    for (hk_attention_kernel *kernel = variant; kernel->kernel.name; kernel++) {
        if (!hk_attention_supports(kernel, device, &needs))
            continue;
        const choice c = best_splits(device, params, b, kernel);
        best = c.ns < best.ns ? c : best;
    }
    return best;
}

static hk_attention_kernel *find_variant(hk_call *call, const hk_device *device, const char *name) {
    for (hk_attention_kernel *const *variant = hk_attention_variants; *variant; variant++)
        if (strcmp(name, (*variant)->kernel.name) == 0 &&
            hk_attention_is_available(*variant, device))
            return *variant;
    hk_fail(call, HIPKV_ERROR_UNSUPPORTED,
            "variant is \"%.64s\"; expected a name from hipkv_sparse_mla_variant", name);
    return NULL;
}

static choice choose(hk_call *call, const hk_device *device, const hipkv_sparse_mla_args *args,
                     const hk_attention_params *params) {
    /* The bits depend on the kernel, so then it is chosen for one batch, whatever the real one. */
    const batch fixed = {.rows = device->compute_units,
                         .heads = params->heads,
                         .keys = {INVARIANT_PLAN_KEYS},
                         .most_keys = {INVARIANT_PLAN_KEYS}};
    const batch b =
        args->flags & HIPKV_SPARSE_MLA_BATCH_INVARIANT ? fixed : batch_of(device, params);
    choice best = {.ns = INFINITY};
    hk_attention_kernel *forced = args->variant ? find_variant(call, device, args->variant) : NULL;
    if (forced)
        best = rank(device, params, &b, forced, best);
    if (best.kernel || call->status)
        return best;
    /* The plain kernel is many times slower than any that a caller could fall back on. */
    for (hk_attention_kernel *const *variant = hk_attention_variants; *variant; variant++)
        if (*variant != hk_sparse_mla_plain)
            best = rank(device, params, &b, *variant, best);
    if (!best.kernel)
        hk_fail(call, HIPKV_ERROR_UNSUPPORTED,
                "only the variant sparse_mla_plain takes this call: no matrix kernel reads the "
                "cache's format, or %s has too little shared memory",
                device->name);
    return best;
}

/* A compromise, timed on an H100: one row wants short splits, and a large batch long ones. With
 * many heads the partial results outweigh the keys, so they are narrow and the splits longer. fp8
 * keys take longer each, so fewer make a split. */
static void choose_invariant_splits(const choice *c, hk_attention_params *params) {
    enum {
        FEW_HEADS_KEYS = 192,
        MANY_HEADS_KEYS = 384,
        FP8_64_HEADS_KEYS = 256,
        FP8_128_HEADS_KEYS = 320
    };
    params->has_narrow_partials = hk_max(c->kernel->cost.tile_heads, params->heads) > 32;
    const int keys = !params->has_narrow_partials             ? FEW_HEADS_KEYS
                     : params->lists[0].cache.code_width == 0 ? MANY_HEADS_KEYS
                     : params->heads > 64                     ? FP8_128_HEADS_KEYS
                                                              : FP8_64_HEADS_KEYS;
    params->schedule.least_tiles = keys / c->kernel->cost.tile_keys;
    params->schedule.divisor = hk_divisor_of(params->has_narrow_partials ? 16 : 8);
}

/* The splits of a row then follow from its own length alone. */
static void fix_splits(const hipkv_sparse_mla_args *args, const choice *c,
                       hk_attention_params *params) {
    hk_schedule *schedule = &params->schedule;
    if (args->splits)
        schedule->divisor = hk_divisor_of(hk_min(args->splits, partials_limit(params)));
    else
        choose_invariant_splits(c, params);
    schedule->splits = hk_divisor_of(
        hk_min(schedule->divisor.value,
               hk_ceil_div(most_tiles(params, c->kernel->cost.tile_keys), schedule->least_tiles)));
}

static void consider_scheduler(const choice *c, hk_attention_params *params) {
    hk_schedule *schedule = &params->schedule;
    const bool is_uneven =
        params->rows.live_count || params->lists[0].bounds.dtype || params->lists[1].bounds.dtype;
    /* A split's result is as large as 2 * heads keys, so shorter splits cost more than they save.
     */
    const int64_t least_tiles =
        hk_ceil_div(4 * (int64_t)c->kernel->cost.tile_heads, c->kernel->cost.tile_keys);
    const int64_t useful = hk_ceil_div(most_tiles(params, c->kernel->cost.tile_keys), least_tiles);
    if (!is_uneven || params->rows.count > HK_SCHEDULER_MAX_ROWS ||
        c->splits >= hk_min(useful, SPLITS_WITHOUT_SCHEDULER))
        return;
    const int64_t splits =
        hk_max(c->resident_splits, c->splits > 1 ? params->rows.count * c->splits : 0);
    schedule->is_dynamic = true;
    schedule->least_tiles = (int32_t)least_tiles;
    schedule->capacity = (int32_t)hk_min(hk_min(splits, MAX_CAPACITY), partials_limit(params) / 2);
}

/* A large batch with fixed splits goes in several launches, each of whole rounds of the device,
 * whose partial results are combined while L2 still holds them. With many heads, launches that
 * small cost more than they save. */
static int64_t launch_rows(const hk_device *device, const choice *c,
                           const hk_attention_params *params) {
    const int64_t splits = params->schedule.splits.value;
    const int64_t l2_bytes = (int64_t)hk_traits_of(device->target).l2_partial_mib << 20;
    const int64_t cached =
        partials_in(params->has_narrow_partials ? MAX_PARTIAL_BYTES : l2_bytes, params);
    const int64_t at_once = hk_max(cached / c->resident_splits, 1) * c->resident_splits;
    return splits == 1 ? MAX_LAUNCH_ROWS
                       : hk_max(hk_min(at_once, partials_limit(params)) / splits, 1);
}

hk_kernel *hk_plan_attention(hk_call *call, const hipkv_sparse_mla_args *args, char *workspace,
                             hk_attention_params *params) {
    const hk_device *device = hk_current_device(call);
    const choice c = device ? choose(call, device, args, params) : (choice){0};
    if (!c.kernel)
        return NULL;
    hk_schedule *schedule = &params->schedule;
    params->by_heads = hk_divisor_of(params->heads);
    schedule->log2_tile_keys = __builtin_ctz((unsigned)c.kernel->cost.tile_keys);
    schedule->head_groups = hk_divisor_of(c.head_groups);
    schedule->xcds = hk_divisor_of(device->xcds);
    schedule->splits = schedule->divisor = hk_divisor_of(c.splits);
    schedule->least_tiles = 1;
    schedule->num_rows = MAX_LAUNCH_ROWS;
    if (args->splits || (args->flags & HIPKV_SPARSE_MLA_BATCH_INVARIANT)) {
        fix_splits(args, &c, params);
        schedule->num_rows = (int32_t)launch_rows(device, &c, params);
    } else {
        consider_scheduler(&c, params);
    }

    const int64_t partials = hk_min(wanted_partials(args, params), partials_limit(params));
    if (workspace) {
        schedule->split_list = (hk_kv_split *)workspace;
        schedule->split_rows =
            (hk_row_partials *)(schedule->split_list + MAX_CAPACITY + HK_SCHEDULER_MAX_ROWS);
        params->partial_softmaxes = (hk_softmax *)(workspace + SCHEDULER_BYTES);
        params->partial_o = params->partial_softmaxes + partials * params->heads;
    }
    return &c.kernel->kernel;
}
