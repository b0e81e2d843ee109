#include "ops/attention/planner.h"

#include <math.h>
#include <string.h>

#include "ops/attention/kernel_table.h"

enum {
    PARTIAL_HEAD_BYTES = HK_VALUE_WIDTH * sizeof(float) + sizeof(hk_softmax),
    NARROW_PARTIAL_HEAD_BYTES = HK_VALUE_WIDTH * sizeof(uint16_t) + sizeof(hk_softmax),
    MAX_PARTIAL_BYTES = 56 << 20,
    CACHED_PARTIAL_BYTES = 20 << 20,
    MAX_CAPACITY = 1024,
    BALANCE_BYTES = (MAX_CAPACITY + HK_BALANCE_MAX_ROWS) * sizeof(hk_span) +
                    MAX_CAPACITY * sizeof(hk_row_partials),
    LEAST_TILE_KEYS = 16,
    /* Keeps the blocks of one launch, and of its merge, within 32 bits. */
    MAX_LAUNCH_ROWS = 1 << 20,
    MOST_CHOSEN_SPLITS = 32, /* what the merge has in flight */
    MOST_ROUNDS = 6,
    /* From this many splits on, even the longest row is short work. */
    SPLITS_WITHOUT_BALANCE = 16
};

/* A model of time, fitted on an H100. Only the ratios matter. */
static const float BLOCK_NS = 2500, BLOCK_HEAD_NS = 30, MERGE_NS = 2500;
static const float UNIT_BYTES_PER_NS = 22; /* a compute unit's share of memory */

typedef struct choice {
    hk_attention_variant *variant;
    hk_attention_kernel *kernel;
    int64_t head_groups;
    int64_t resident_spans; /* that the device holds at once */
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

static int64_t most_tiles(const hk_attention_params *p, int64_t tile_keys) {
    return tiles_in(p->lists[0].width, p->lists[1].width, tile_keys);
}

static int64_t wanted_partials(const hk_attention_params *p) {
    return p->rows.count * hk_min(most_tiles(p, LEAST_TILE_KEYS), HK_MAX_SPLITS);
}

static int64_t partials_in(int64_t bytes, const hk_attention_params *p) {
    const int64_t head_bytes =
        p->has_narrow_partials ? NARROW_PARTIAL_HEAD_BYTES : PARTIAL_HEAD_BYTES;
    return bytes / (p->heads * head_bytes);
}

static int64_t partials_limit(const hk_attention_params *p) {
    return partials_in(MAX_PARTIAL_BYTES, p);
}

size_t hk_attention_workspace_bytes(const hk_attention_params *p) {
    const int64_t wanted = wanted_partials(p) * p->heads * PARTIAL_HEAD_BYTES;
    return p->rows.count ? (size_t)(BALANCE_BYTES + hk_min(wanted, MAX_PARTIAL_BYTES)) : 0;
}

static batch batch_of(const hk_device *device, const hk_attention_params *p) {
    batch b = {.rows = p->rows.count, .heads = p->heads};
    for (int i = 0; i < p->num_lists; i++) {
        const hk_key_list *list = &p->lists[i];
        b.most_keys[i] = list->width;
        b.keys[i] = hk_ceil_div(list->width, list->is_ragged ? b.rows : 1);
        const float rows_read = (float)hk_min(b.rows * b.keys[i], list->cache.num_slots);
        b.memory_ns += rows_read * (float)(2 * list->cache.width - list->cache.fp8_width) /
                       (UNIT_BYTES_PER_NS * (float)device->compute_units);
    }
    return b;
}

static float estimate_ns(const hk_device *device, const batch *b, const choice *c, int64_t splits) {
    const int64_t tile_keys = c->kernel->tile_keys;
    const int64_t tiles = tiles_in(b->keys[0], b->keys[1], tile_keys);
    const float rounds = (float)hk_ceil_div(b->rows * splits, c->resident_spans);
    const float sharers =
        (float)(c->resident_spans * c->head_groups) / (float)device->compute_units;
    const float span_ns =
        (float)(hk_ceil_div(tiles, splits) * tile_keys * c->kernel->key_ns) * fmaxf(sharers, 1);
    const float block_ns = BLOCK_NS + BLOCK_HEAD_NS * (float)c->variant->heads;
    const float partial_bytes = 2.0F * (float)(b->rows * splits * b->heads * PARTIAL_HEAD_BYTES);
    const float merge_ns =
        MERGE_NS + partial_bytes / (UNIT_BYTES_PER_NS * (float)device->compute_units);
    /* L2 serves most, not all, of what a second group of heads reads again. */
    const float memory_ns = b->memory_ns * (c->head_groups > 1 ? 1.1F : 1);
    const float compute_ns = rounds * (span_ns + block_ns);
    /* The two overlap, though not perfectly. */
    return fmaxf(compute_ns, memory_ns + block_ns) + 0.1F * fminf(compute_ns, memory_ns) +
           (splits > 1 ? merge_ns : 0);
}

/* Tries the splits that just fill the device once, twice, and so on. */
static choice best_splits(const hk_device *device, const hk_attention_params *p, const batch *b,
                          hk_attention_variant *variant) {
    const hk_cache_view *cache = &p->lists[0].cache;
    const bool is_fp16 = p->out.dtype == HIPKV_FP16;
    choice c = {
        .variant = variant,
        .kernel =
            cache->scale_kind == HK_SCALE_E8M0_PER_64 && !is_fp16
                ? &variant->power_fp8
                : &variant->kernels[is_fp16][cache->width > HK_VALUE_WIDTH][cache->fp8_width > 0],
        .head_groups = hk_ceil_div(p->heads, variant->heads),
        .splits = 1};
    /* What RDNA reports as a unit is a pair of them, with twice the LDS that a block may have. */
    const int64_t unit_bytes = (device->target & HK_RDNA ? 2 : 1) * (int64_t)device->shared_bytes;
    const int64_t fitting = unit_bytes / hk_max(c.kernel->kernel.shared_bytes, 1);
    const int64_t blocks = device->compute_units * hk_min(c.kernel->blocks_per_unit, fitting);
    c.resident_spans = hk_max(blocks / c.head_groups, 1);
    c.ns = estimate_ns(device, b, &c, 1);
    const int64_t tiles = tiles_in(b->most_keys[0], b->most_keys[1], c.kernel->tile_keys);
    const int64_t most = hk_min(hk_min(tiles, MOST_CHOSEN_SPLITS), partials_limit(p) / b->rows);
    for (int64_t rounds = 1, splits = 0; rounds <= MOST_ROUNDS && splits < most; rounds++) {
        splits = hk_min(rounds * c.resident_spans / b->rows, most);
        const float ns = splits > 1 ? estimate_ns(device, b, &c, splits) : INFINITY;
        if (ns < c.ns) {
            c.ns = ns;
            c.splits = splits;
        }
    }
    return c;
}

static choice choose(hk_call *call, const hk_device *device, const hipkv_sparse_mla_args *args,
                     const hk_attention_params *p) {
    /* The bits depend on the variant, so then it is chosen for one batch, whatever the real one. */
    const batch usual = {
        .rows = device->compute_units, .heads = p->heads, .keys = {2048}, .most_keys = {2048}};
    const batch b = args->flags & HIPKV_SPARSE_MLA_BATCH_INVARIANT ? usual : batch_of(device, p);
    hk_attention_variant *variants[HK_MAX_VARIANTS];
    const int count = hk_attention_variants(device, variants);
    choice best = {.ns = INFINITY};
    for (int i = 0; i < count; i++) {
        if (args->variant ? strcmp(args->variant, hk_variant_name(variants[i])) != 0
                          : i == count - 1)
            continue;
        const choice c = best_splits(device, p, &b, variants[i]);
        best = c.ns < best.ns ? c : best;
    }
    if (!best.variant && args->variant)
        hk_fail(call, HIPKV_ERROR_UNSUPPORTED,
                "variant is \"%.64s\"; expected a name from hipkv_sparse_mla_variant",
                args->variant);
    else if (!best.variant)
        hk_fail(call, HIPKV_ERROR_UNSUPPORTED, "%s has too little shared memory", device->name);
    return best;
}

/* A compromise: one row wants short spans, and a large batch long ones. With many heads the partial
 * results outweigh the keys, so they are halved. */
static void choose_invariant_spans(const choice *c, hk_attention_params *p) {
    const bool is_fp8 = p->lists[0].cache.fp8_width > 0;
    p->has_narrow_partials = hk_max(c->variant->heads, p->heads) > 32;
    const int keys = !p->has_narrow_partials ? 192 : !is_fp8 ? 384 : p->heads > 64 ? 320 : 256;
    p->schedule.least_tiles = keys / c->kernel->tile_keys;
    p->schedule.divisor = hk_divisor_of(p->has_narrow_partials ? 16 : 8);
}

/* The spans of a row then follow from its own length alone. */
static void fix_splits(const hipkv_sparse_mla_args *args, const choice *c, hk_attention_params *p) {
    hk_schedule *schedule = &p->schedule;
    if (args->splits)
        schedule->divisor = hk_divisor_of(args->splits);
    else
        choose_invariant_spans(c, p);
    schedule->splits = hk_divisor_of(
        hk_min(schedule->divisor.value,
               hk_ceil_div(most_tiles(p, c->kernel->tile_keys), schedule->least_tiles)));
}

static void consider_balance(const choice *c, hk_attention_params *p) {
    hk_schedule *schedule = &p->schedule;
    const bool is_uneven =
        p->rows.live_count || p->lists[0].bounds.dtype || p->lists[1].bounds.dtype;
    /* A span's result is as large as 2 * heads keys, so shorter spans cost more than they save. */
    const int64_t least_tiles = hk_ceil_div(4 * (int64_t)c->variant->heads, c->kernel->tile_keys);
    const int64_t useful = hk_ceil_div(most_tiles(p, c->kernel->tile_keys), least_tiles);
    if (!is_uneven || p->rows.count > HK_BALANCE_MAX_ROWS ||
        c->splits >= hk_min(useful, SPLITS_WITHOUT_BALANCE))
        return;
    const int64_t spans = hk_max(c->resident_spans, c->splits > 1 ? p->rows.count * c->splits : 0);
    schedule->is_balanced = true;
    schedule->least_tiles = (int32_t)least_tiles;
    schedule->capacity = (int32_t)hk_min(hk_min(spans, MAX_CAPACITY), partials_limit(p) / 2);
}

/* A large batch with fixed splits goes in several launches, each of whole rounds of the device,
 * whose partial results are merged while L2 still holds them. With many heads, launches that small
 * cost more than they save. */
static int64_t launch_rows(const choice *c, const hk_attention_params *p) {
    const int64_t splits = p->schedule.splits.value;
    const int64_t cached =
        partials_in(p->has_narrow_partials ? MAX_PARTIAL_BYTES : CACHED_PARTIAL_BYTES, p);
    const int64_t spans = hk_max(cached / c->resident_spans, 1) * c->resident_spans;
    return splits == 1 ? MAX_LAUNCH_ROWS : hk_max(hk_min(spans, partials_limit(p)) / splits, 1);
}

hk_kernel *hk_plan_attention(hk_call *call, const hipkv_sparse_mla_args *args, char *workspace,
                             hk_attention_params *p) {
    const hk_device *device = hk_current_device(call);
    const choice c = device ? choose(call, device, args, p) : (choice){0};
    if (!c.variant)
        return NULL;
    hk_schedule *schedule = &p->schedule;
    p->by_heads = hk_divisor_of(p->heads);
    schedule->log2_tile_keys = __builtin_ctz((unsigned)c.kernel->tile_keys);
    schedule->head_groups = hk_divisor_of(c.head_groups);
    schedule->xcds = hk_divisor_of(device->xcds);
    schedule->splits = schedule->divisor = hk_divisor_of(c.splits);
    schedule->least_tiles = 1;
    schedule->num_rows = MAX_LAUNCH_ROWS;
    if (args->splits || (args->flags & HIPKV_SPARSE_MLA_BATCH_INVARIANT)) {
        fix_splits(args, &c, p);
        schedule->num_rows = (int32_t)launch_rows(&c, p);
    } else {
        consider_balance(&c, p);
    }

    const int64_t partials = hk_min(wanted_partials(p), partials_limit(p));
    if (workspace) {
        schedule->spans = (hk_span *)workspace;
        schedule->split_rows =
            (hk_row_partials *)(schedule->spans + MAX_CAPACITY + HK_BALANCE_MAX_ROWS);
        p->partial_softmaxes = (hk_softmax *)(workspace + BALANCE_BYTES);
        p->partial_sums = p->partial_softmaxes + partials * p->heads;
    }
    return &c.kernel->kernel;
}
