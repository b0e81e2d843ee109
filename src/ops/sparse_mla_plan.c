#include "ops/sparse_mla_plan.h"

#include <string.h>

/* The one table of variants, by rising heads in a block. The last is never chosen, only forced. */
static hk_attention_variant *const variants[] = {hk_sparse_mla_h16, hk_sparse_mla_h32,
                                                 hk_sparse_mla_h64, hk_sparse_mla_plain};
enum { NUM_VARIANTS = sizeof variants / sizeof *variants };

enum {
    PARTIAL_HEAD_BYTES = HK_VALUE_WIDTH * sizeof(float) + sizeof(hk_softmax),
    MAX_PARTIAL_BYTES = 48 << 20,
    MAX_CAPACITY = 1024,
    BALANCE_BYTES = (MAX_CAPACITY + HK_BALANCE_MAX_ROWS) * sizeof(hk_span) +
                    HK_BALANCE_MAX_ROWS * sizeof(hk_row_partials),
    LEAST_TILE_KEYS = 16,
    /* Keeps the blocks of one launch, and of its merge, within 32 bits. */
    MAX_LAUNCH_ROWS = 1 << 20,
    /* From this many splits on, even the longest row is short work. */
    SPLITS_WITHOUT_BALANCE = 16,
    INVARIANT_DIVISOR = 16
};

/* The variant's row for the device, if its largest kernel fits there. */
static hk_attention_variant *on_device(hk_attention_variant *variant, const hk_device *device) {
    for (; variant->targets; variant++)
        if (variant->targets & device->target) {
            const hk_attention_kernel *widest = variant->kernels[0][1];
            const int64_t bytes =
                hk_max(widest[0].kernel.shared_bytes, widest[1].kernel.shared_bytes);
            return bytes <= device->shared_bytes ? variant : NULL;
        }
    return NULL;
}

static const char *name_of(const hk_attention_variant *variant) {
    return variant->kernels[0][0][0].kernel.name;
}

const char *hipkv_sparse_mla_variant(int32_t index) {
    hk_call call = {.operation = __func__};
    const hk_device *device = hk_current_device(&call);
    for (int i = 0; device && index >= 0 && i < NUM_VARIANTS; i++)
        if (on_device(variants[i], device) && index-- == 0)
            return name_of(variants[i]);
    return NULL;
}

static hk_attention_kernel *kernel_for(hk_attention_variant *variant,
                                       const hk_attention_params *p) {
    const hk_cache_view *cache = &p->lists[0].cache;
    return &variant->kernels[p->out.dtype == HIPKV_FP16][cache->width > HK_VALUE_WIDTH]
                            [cache->fp8_width > 0];
}

/* A row's tiles: the most that it can have, or the mean where the keys are ragged. */
static int64_t row_tiles(const hk_attention_params *p, int64_t tile_keys, bool wants_most) {
    int64_t tiles = 0;
    for (int i = 0; i < p->num_lists; i++) {
        const hk_key_list *list = &p->lists[i];
        const int64_t sharers = list->is_ragged && !wants_most ? p->rows.count : 1;
        tiles += hk_ceil_div(list->width, sharers * tile_keys);
    }
    return tiles;
}

static int64_t max_partials(const hk_attention_params *p) {
    const int64_t splits = hk_min(row_tiles(p, LEAST_TILE_KEYS, true), HK_MAX_SPLITS);
    return hk_min(p->rows.count * splits, MAX_PARTIAL_BYTES / (p->heads * PARTIAL_HEAD_BYTES));
}

size_t hk_attention_workspace_bytes(const hk_attention_params *p) {
    const int64_t splits = hk_min(row_tiles(p, LEAST_TILE_KEYS, true), HK_MAX_SPLITS);
    const int64_t wanted = p->rows.count * splits * p->heads * PARTIAL_HEAD_BYTES;
    return p->rows.count ? (size_t)(BALANCE_BYTES + hk_min(wanted, MAX_PARTIAL_BYTES)) : 0;
}

/* A span's result is as large as 2 * heads keys, so shorter spans cost more than they save. */
static int64_t least_span_keys(const hk_attention_variant *variant) {
    return INT64_C(4) * variant->heads;
}

static hk_attention_variant *choose_variant(hk_call *call, const hk_device *device,
                                            const hipkv_sparse_mla_args *args,
                                            const hk_attention_params *p) {
    const bool is_invariant = args->flags & HIPKV_SPARSE_MLA_BATCH_INVARIANT;
    const int64_t keys = row_tiles(p, 1, false);
    hk_attention_variant *chosen = NULL;
    for (int i = 0; i < NUM_VARIANTS; i++) {
        hk_attention_variant *variant = on_device(variants[i], device);
        if (variant && args->variant && strcmp(args->variant, name_of(variant)) == 0)
            return variant;
        if (!variant || args->variant || i == NUM_VARIANTS - 1)
            continue;
        /* More heads in a block read a row fewer times, but pay only if the device stays full. */
        const int64_t spans = p->rows.count * hk_ceil_div(keys, least_span_keys(variant));
        const bool fills = spans * hk_ceil_div(p->heads, variant->heads) >= device->compute_units;
        if (!chosen || (chosen->heads < p->heads && (fills || is_invariant)))
            chosen = variant;
    }
    if (args->variant)
        hk_fail(call, HIPKV_ERROR_UNSUPPORTED,
                "variant is \"%.64s\"; expected a name from hipkv_sparse_mla_variant",
                args->variant);
    else if (!chosen)
        hk_fail(call, HIPKV_ERROR_UNSUPPORTED, "%s has too little shared memory", device->name);
    return chosen;
}

static bool is_uneven(const hk_attention_params *p) {
    return p->rows.live_count || p->lists[0].bounds.dtype || p->lists[1].bounds.dtype;
}

/* Returns whether the device is to balance the batch. */
static bool choose_splits(const hk_device *device, const hipkv_sparse_mla_args *args,
                          const hk_attention_variant *variant, const hk_attention_kernel *kernel,
                          hk_attention_params *p) {
    hk_schedule *schedule = &p->schedule;
    const int64_t most_tiles = hk_max(row_tiles(p, kernel->tile_keys, true), 1);
    if (args->splits || (args->flags & HIPKV_SPARSE_MLA_BATCH_INVARIANT)) {
        /* The spans of a row then follow from its own length alone. */
        const int64_t keys = args->splits ? 1 : variant->heads > 32 ? 512 : 256;
        schedule->least_tiles = (int32_t)hk_ceil_div(keys, kernel->tile_keys);
        schedule->divisor = args->splits ? args->splits : INVARIANT_DIVISOR;
        schedule->splits =
            (int32_t)hk_min(schedule->divisor, hk_ceil_div(most_tiles, schedule->least_tiles));
        return false;
    }
    const int64_t fitting = device->shared_bytes / hk_max(kernel->kernel.shared_bytes, 1);
    const int64_t blocks = device->compute_units * hk_min(kernel->blocks_per_unit, fitting);
    const int64_t capacity = hk_min(hk_min(blocks / schedule->head_groups, MAX_CAPACITY),
                                    MAX_PARTIAL_BYTES / (2 * p->heads * PARTIAL_HEAD_BYTES));
    const int64_t splits = hk_min(capacity / p->rows.count, HK_MAX_SPLITS);
    schedule->capacity = (int32_t)hk_max(capacity, 1);
    schedule->least_tiles = (int32_t)hk_ceil_div(least_span_keys(variant), kernel->tile_keys);
    const int64_t useful = hk_ceil_div(most_tiles, schedule->least_tiles);
    schedule->splits = schedule->divisor = (int32_t)hk_max(hk_min(splits, useful), 1);
    return is_uneven(p) && splits < hk_min(useful, SPLITS_WITHOUT_BALANCE) && useful > 1 &&
           p->rows.count <= HK_BALANCE_MAX_ROWS;
}

hk_kernel *hk_plan_attention(hk_call *call, const hipkv_sparse_mla_args *args, char *workspace,
                             hk_attention_params *p) {
    const hk_device *device = hk_current_device(call);
    hk_attention_variant *variant = device ? choose_variant(call, device, args, p) : NULL;
    if (!variant)
        return NULL;
    hk_attention_kernel *kernel = kernel_for(variant, p);
    hk_schedule *schedule = &p->schedule;
    schedule->log2_tile_keys = __builtin_ctz((unsigned)kernel->tile_keys);
    schedule->head_groups = (int32_t)hk_ceil_div(p->heads, variant->heads);
    schedule->is_balanced = choose_splits(device, args, variant, kernel, p);

    const int64_t partials = max_partials(p);
    const bool keeps_partials = !schedule->is_balanced && schedule->splits > 1;
    schedule->num_rows = (int32_t)(keeps_partials ? partials / schedule->splits : MAX_LAUNCH_ROWS);
    if (workspace) {
        schedule->spans = (hk_span *)workspace;
        schedule->row_partials =
            (hk_row_partials *)(schedule->spans + MAX_CAPACITY + HK_BALANCE_MAX_ROWS);
        p->partial_softmaxes = (hk_softmax *)(workspace + BALANCE_BYTES);
        p->partial_sums = (float *)(p->partial_softmaxes + partials * p->heads);
    }
    return &kernel->kernel;
}
