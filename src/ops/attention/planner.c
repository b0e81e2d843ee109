/* The planner filters the table of kernels by what the call needs, and ranks what is left by a
 * model of time. */
#include "ops/attention/planner.h"

#include <math.h>
#include <string.h>

#include "ops/attention/kernel_table.h"
#include "ops/attention/tuning.h"

enum {
    COMBINED_AT_ONCE = 32,
    MOST_ROUNDS = 3,
    MANY_GROUPS = 6,
    SHORT_LIST_KEYS = 4096,
    /* Batch-invariant calls get the kernel that is best for the models' usual top-k. */
    INVARIANT_PLAN_KEYS = 2048
};

typedef hk_attention_choice choice;

/* The batch as the host sees it. A listed row is a request of its own. */
typedef struct batch {
    const hk_device *device;
    const hk_costs *costs;
    const hk_attention_params *params;
    int64_t requests, request_rows;
    bool has_query_indptr;
    bool is_even;
    bool is_fixed;   /* a row's splits must follow from its own length */
    int64_t keys[2]; /* of a request, by list: the most, or the mean if ragged */
    int64_t partial_bytes;
    float memory_ns;
} batch;

static int64_t capacity_of(const hk_attention_params *params, int list) {
    const int64_t entry_keys =
        params->source == HK_PAGED_KEYS ? params->paged.table.page_size.value : 1;
    const bool is_union = params->source == HK_UNITED_KEYS && !params->lists[list].is_ragged;
    return hk_min(params->lists[list].width * (is_union ? params->union_tokens.value : entry_keys),
                  INT32_MAX);
}

static int64_t tiles_in(int64_t first_keys, int64_t second_keys, int64_t tile_keys) {
    return hk_ceil_div(first_keys, tile_keys) + hk_ceil_div(second_keys, tile_keys);
}

int64_t hk_most_tiles(const hk_attention_params *params, int64_t tile_keys) {
    const int64_t window = params->source == HK_PAGED_KEYS ? params->paged.window : INT32_MAX;
    return tiles_in(hk_min(capacity_of(params, 0), window + HK_MAX_GROUP_ROWS / HK_RUN_ROWS),
                    capacity_of(params, 1), tile_keys);
}

bool hk_is_even(const hk_attention_params *params) {
    return params->source == HK_LISTED_KEYS && !params->unions[0].dtype &&
           !params->rows.live_count && !params->lists[0].bounds.dtype &&
           !params->lists[1].bounds.dtype;
}

static float device_bytes_per_ns(const hk_costs *costs) {
    return costs->unit_bytes_per_ns * (float)costs->device->compute_units;
}

static batch batch_of(const hk_costs *costs, const hk_attention_params *params) {
    const bool is_paged = params->source == HK_PAGED_KEYS;
    const int64_t tokens = params->source == HK_UNITED_KEYS ? params->union_tokens.value : 1;
    batch b = {.device = costs->device,
               .costs = costs,
               .params = params,
               .requests = is_paged ? hk_max(params->paged.requests, 1)
                                    : hk_ceil_div(params->rows.count, tokens),
               .request_rows = is_paged ? params->paged.request_rows : tokens,
               .has_query_indptr = params->paged.query_indptr.dtype,
               .is_even = hk_is_even(params)};
    for (int i = 0; i < params->num_lists; i++) {
        const hk_key_list *list = &params->lists[i];
        b.keys[i] = hk_ceil_div(capacity_of(params, i), list->is_ragged ? b.requests : 1);
        if (is_paged)
            b.keys[i] = hk_min(b.keys[i], params->paged.window);
        /* Neighbours share about 90% of their keys. */
        if (tokens > 1)
            b.keys[i] = b.keys[i] * (9 + tokens) / (10 * tokens);
        const float rows_read = (float)hk_min(b.requests * b.keys[i], list->cache.num_slots);
        b.memory_ns += rows_read * (float)(2 * list->cache.width - list->cache.code_width) /
                       device_bytes_per_ns(costs);
    }
    return b;
}

/* The most tokens for which a request takes the fewest query tiles. */
static void choose_groups(const batch *b, bool is_invariant, choice *c) {
    const int64_t token_rows = (int64_t)b->params->token_runs.value * HK_RUN_ROWS;
    const int64_t most = is_invariant ? 1 : hk_min(b->request_rows, HK_MAX_GROUP_ROWS / token_rows);
    int64_t fewest = INT64_MAX;
    for (int64_t tokens = b->params->source == HK_UNITED_KEYS ? most : 1; tokens <= most;
         tokens++) {
        const int64_t tiles = hk_ceil_div(tokens * token_rows, c->kernel->cost.tile_rows);
        const int64_t groups = hk_ceil_div(b->request_rows, tokens);
        if (groups * tiles > fewest)
            continue;
        fewest = groups * tiles;
        c->group_tokens = tokens;
        c->query_tiles = tiles;
        c->groups = b->requests * groups;
    }
}

static float tile_ns_of(const batch *b, const choice *c) {
    const float sharers = (float)(c->resident_splits * c->query_tiles << c->log2_cluster) /
                          (float)b->device->compute_units;
    return (float)c->kernel->cost.tile_keys * b->costs->kernels[c->kernel_index].key_ns *
           fmaxf(sharers, 1);
}

static float lone_split_ns_of(const batch *b, const choice *c) {
    return b->costs->block_ns + b->costs->block_head_ns * (float)c->kernel->cost.tile_rows +
           b->costs->kernels[c->kernel_index].start_ns;
}

static float split_ns_of(const batch *b, const choice *c) {
    const float rows_ns = b->costs->block_head_ns * (float)c->kernel->cost.tile_rows;
    const float join_ns =
        b->costs->block_ns * (0.25F + 0.08F * (float)c->log2_cluster) + 1.7F * rows_ns;
    return lone_split_ns_of(b, c) + (c->log2_cluster ? join_ns : 0);
}

/* A unit's time for so many tiles, in one split. */
static float run_ns(const batch *b, const choice *c, int64_t tiles, int64_t parts) {
    return (float)hk_ceil_div(tiles, parts << c->log2_cluster) * tile_ns_of(b, c) +
           split_ns_of(b, c);
}

/* Of a block's share in a line. */
static float finding_ns(const batch *b) {
    return 1.5F * b->costs->combine_ns;
}

static double cube(double x) {
    return x * x * x;
}

static float estimate_ns(const batch *b, const choice *c) {
    const float combine_ns = b->costs->combine_ns, split_ns = split_ns_of(b, c);
    const int64_t tiles = tiles_in(b->keys[0], b->keys[1], c->kernel->cost.tile_keys);
    const int64_t fixed_splits = (c->groups - c->line_groups - c->overflow_groups) * c->splits;
    float compute_ns =
        (float)hk_ceil_div(fixed_splits, c->resident_splits) * run_ns(b, c, tiles, c->splits);
    int64_t partials = c->splits > 1 ? fixed_splits : 0, group_partials = c->splits;
    if (c->overflow_groups) {
        compute_ns += (float)hk_ceil_div(tiles, c->overflow_splits) * tile_ns_of(b, c) +
                      lone_split_ns_of(b, c);
        group_partials = c->overflow_splits;
        partials = group_partials > 1 ? c->overflow_groups * group_partials : 0;
    }
    if (c->shares) {
        const int64_t each = c->shares / c->line_groups;
        const float anywhere_ns = run_ns(b, c, c->line_groups * tiles, c->shares) +
                                  (float)c->line_groups / (float)c->shares * split_ns;
        const float at_borders_ns = each ? run_ns(b, c, tiles, each) : INFINITY;
        compute_ns += fminf(anywhere_ns, at_borders_ns) + finding_ns(b);
        partials = anywhere_ns < at_borders_ns ? c->shares + hk_min(c->line_groups, c->shares)
                   : each > 1                  ? each * c->line_groups
                                               : 1;
        group_partials = hk_max(each, 1);
    }
    const float partial_bytes =
        2.0F * (float)(partials * c->group_tokens * b->params->heads * HK_PARTIAL_HEAD_BYTES);
    const int64_t later_rounds = (group_partials - 1) / COMBINED_AT_ONCE;
    /* The two overlap, though not perfectly. */
    const float memory_ns = b->memory_ns + split_ns;
    return (float)cbrt(cube(compute_ns) + cube(memory_ns)) +
           (partials ? combine_ns * (1 + 0.5F * (float)later_rounds) : 0) +
           partial_bytes / device_bytes_per_ns(b->costs);
}

float hipkv_private_estimate_ns(const hk_attention_trace *trace, const hk_costs *costs) {
    const batch b = batch_of(costs, &trace->params);
    return estimate_ns(&b, &trace->choice);
}

static choice cheaper(const batch *b, choice best, choice other) {
    other.ns = estimate_ns(b, &other);
    return other.ns < best.ns ? other : best;
}

/* A share of many groups whose lists are short gains little from a cut, and would need a combine.
 */
static bool has_short_lists(const hk_attention_params *params) {
    const hk_key_list *lists = params->lists;
    return params->source != HK_PAGED_KEYS && !lists[0].is_ragged && !lists[1].is_ragged &&
           (int64_t)lists[0].width + lists[1].width <= SHORT_LIST_KEYS;
}

/* With the last `groups` in a line, if there is room for more than one share. */
static choice with_line(const batch *b, choice c, int64_t groups) {
    const int64_t partials =
        b->partial_bytes / (c.group_tokens * b->params->heads * HK_NARROW_PARTIAL_HEAD_BYTES);
    const int64_t tiles = groups * hk_most_tiles(b->params, c.kernel->cost.tile_keys);
    c.shares = hk_min(hk_min(c.resident_splits, tiles),
                      b->has_query_indptr ? partials / 2 : hk_max(partials / 2, partials - groups));
    c.line_groups = c.shares > 1 ? groups : 0;
    c.shares = c.shares > 1 ? c.shares : 0;
    c.keeps_groups_whole = has_short_lists(b->params) && groups >= MANY_GROUPS * c.shares;
    return c;
}

/* With the last `groups` cut so finely that they fill one more round. */
static choice with_overflow(const batch *b, choice c, int64_t groups) {
    const int64_t tiles = hk_most_tiles(b->params, c.kernel->cost.tile_keys);
    const int64_t partials = b->partial_bytes / (b->params->heads * HK_PARTIAL_HEAD_BYTES);
    const int64_t each = hk_ceil_div(
        tiles, hk_max(hk_min(c.resident_splits << c.log2_cluster, partials) / groups, 1));
    c.overflow_groups = groups;
    c.overflow_splits = hk_ceil_div(tiles, each);
    return c;
}

/* If its lists are half full, a line saves half of a block's tiles. In a small batch that is less
 * than it takes to find them. */
static bool is_worth_a_line(const batch *b, const choice *c, int64_t tiles) {
    if (b->is_even || b->is_fixed || tiles <= c->overhead_tiles)
        return false;
    if (b->has_query_indptr || (b->params->unions[0].dtype && c->groups > 1))
        return true;
    const int64_t own = hk_ceil_div(c->groups * tiles, c->resident_splits << c->log2_cluster);
    return c->groups > 1 && (float)own * tile_ns_of(b, c) > 2 * finding_ns(b);
}

/* An even batch may have the fixed splits that just fill the device once, twice, and so on. */
static choice best_cut(const batch *b, choice whole) {
    const int64_t tiles = hk_most_tiles(b->params, whole.kernel->cost.tile_keys);
    choice best = {.ns = INFINITY};
    if (is_worth_a_line(b, &whole, tiles))
        return cheaper(b, best, with_line(b, whole, whole.groups));

    best = cheaper(b, best, whole);
    const int64_t group_bytes = whole.group_tokens * b->params->heads * HK_PARTIAL_HEAD_BYTES;
    const int64_t most =
        b->has_query_indptr ? 1 : hk_min(tiles, b->partial_bytes / (whole.groups * group_bytes));
    choice c = whole;
    for (int64_t rounds = 1; rounds <= MOST_ROUNDS && c.splits < most; rounds++) {
        c.splits = hk_max(hk_min(rounds * c.resident_splits / c.groups, most), 1);
        best = cheaper(b, best, c);
    }
    if (c.groups * COMBINED_AT_ONCE < c.resident_splits && COMBINED_AT_ONCE < most) {
        c.splits = COMBINED_AT_ONCE;
        best = cheaper(b, best, c);
    }
    const int64_t rest = whole.groups % whole.resident_splits;
    if (!b->is_even || b->is_fixed || !rest)
        return best;
    if (tiles > 0 && rest < whole.groups && whole.groups <= HK_MAX_LAUNCH_GROUPS)
        best = cheaper(b, best, with_overflow(b, whole, rest));
    return cheaper(b, best, with_line(b, whole, rest));
}

/* The cheapest kernel that supports the call, in the forced variant or else in any. The plain
 * kernel is many times slower than any that a caller could fall back on, so it must be forced. */
static choice rank(const batch *b, bool is_invariant, const hk_attention_features *needs,
                   const hk_attention_kernel *forced) {
    const hk_device *device = b->device;
    choice best = {.ns = INFINITY};
    const int64_t unit_bytes =
        hk_traits_of(device->target).units_per_reported_unit * (int64_t)device->shared_bytes;
    for (int i = 0; i < b->costs->num_kernels; i++) {
        hk_attention_kernel *variant = b->costs->kernels[i].variant,
                            *kernel = b->costs->kernels[i].kernel;
        if ((forced ? variant != forced : variant == hk_sparse_mla_plain) ||
            !hk_attention_supports(kernel, device, needs))
            continue;
        choice c = {.kernel = kernel,
                    .costs = b->costs,
                    .kernel_index = i,
                    .group_tokens = 1,
                    .groups = 1,
                    .query_tiles = 1,
                    .splits = 1};
        choose_groups(b, is_invariant, &c);
        const int64_t fitting = unit_bytes / hk_max(kernel->kernel.shared_bytes, 1);
        for (; c.log2_cluster <= HK_LOG2_MAX_CLUSTER; c.log2_cluster++) {
            const int64_t units =
                c.log2_cluster ? device->clustered_units[c.log2_cluster] : device->compute_units;
            if (c.log2_cluster &&
                (!units || !kernel->cost.can_cluster || b->is_fixed ||
                 c.groups * c.query_tiles << c.log2_cluster > MOST_ROUNDS * units))
                break;
            const int64_t clusters =
                units * hk_min(kernel->cost.blocks_per_unit, fitting) >> c.log2_cluster;
            if (c.log2_cluster && clusters < c.query_tiles)
                break;
            c.resident_splits = hk_min(hk_max(clusters / c.query_tiles, 1), HK_MAX_SHARES);
            c.overhead_tiles = hk_max(lroundf(split_ns_of(b, &c) / tile_ns_of(b, &c)), 1)
                               << c.log2_cluster;
            const choice cut = best_cut(b, c);
            best = cut.ns < best.ns ? cut : best;
        }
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

choice hk_choose_attention(hk_call *call, const hipkv_sparse_mla_args *args,
                           const hk_attention_params *params, int64_t partial_bytes) {
    choice best = {.ns = INFINITY};
    const hk_device *device = hk_current_device(call);
    if (!device)
        return best;
    const bool is_invariant = args->flags & HIPKV_SPARSE_MLA_BATCH_INVARIANT;
    const hk_attention_features needs = hk_attention_needs(device, params);
    /* No table may change the bits of a batch-invariant call. */
    const hk_costs *costs = hk_costs_for(
        call, device,
        is_invariant ? HK_NO_CALL_CLASS : hk_call_class(needs.storages, params->heads));
    if (!costs)
        return best;
    batch b = batch_of(costs, params);
    b.is_fixed = is_invariant || args->splits;
    b.partial_bytes = partial_bytes;
    /* The bits depend on the kernel, so then it is chosen for one batch, whatever the real one. */
    if (is_invariant)
        b = (batch){device,
                    costs,
                    params,
                    device->compute_units,
                    .request_rows = 1,
                    .is_fixed = true,
                    .keys = {INVARIANT_PLAN_KEYS}};
    hk_attention_kernel *forced = args->variant ? find_variant(call, device, args->variant) : NULL;
    if (forced)
        best = rank(&b, is_invariant, &needs, forced);
    if (best.kernel || call->status)
        return best;
    best = rank(&b, is_invariant, &needs, NULL);
    if (!best.kernel)
        hk_fail(call, HIPKV_ERROR_UNSUPPORTED,
                "only the variant sparse_mla_plain takes this call: no matrix kernel reads the "
                "cache's format, or %s has too little shared memory",
                device->name);
    return best;
}
