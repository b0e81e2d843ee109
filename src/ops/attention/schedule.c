#include "ops/attention/schedule.h"

#include "ops/attention/kernel_table.h"
#include "ops/attention/tuning.h"

enum {
    MAX_PARTIAL_BYTES = 56 << 20,
    MAX_LINE_UNITS = 1 << 29,
    MAX_XCD_RUN = 32 /* about an XCD's compute units */
};

typedef hk_attention_choice choice;

/* Short rows may be cut finer than long ones. */
int64_t hk_partial_bytes_for(const hipkv_sparse_mla_args *args, const hk_attention_params *params) {
    const int64_t splits = hk_max(hk_min(hk_most_tiles(params, 16), hk_max(args->splits, 64)),
                                  hk_min(hk_most_tiles(params, 64), HK_MAX_SHARES));
    return hk_min(params->rows.count * (splits + 1) * params->heads * HK_PARTIAL_HEAD_BYTES,
                  MAX_PARTIAL_BYTES);
}

static int64_t partials_in(int64_t bytes, const hk_attention_params *params) {
    const int64_t head_bytes =
        params->has_narrow_partials ? HK_NARROW_PARTIAL_HEAD_BYTES : HK_PARTIAL_HEAD_BYTES;
    return bytes / (head_bytes * params->group_tokens.value * params->heads);
}

/* As hip/kernels/attention/sources numbers them. */
static int64_t count_groups(hk_attention_params *params) {
    hk_paged_keys *paged = &params->paged;
    const int64_t tokens = params->group_tokens.value;
    if (params->source != HK_PAGED_KEYS)
        return hk_ceil_div(params->rows.count, tokens);
    if (paged->query_indptr.dtype)
        return hk_ceil_div(params->rows.count + paged->requests * (tokens - 1), tokens);
    paged->request_groups = hk_divisor_of(hk_ceil_div(paged->request_rows, tokens));
    return (int64_t)paged->requests * paged->request_groups.value;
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
    params->has_narrow_partials = hk_max(c->kernel->cost.tile_rows, params->heads) > 32;
    const int keys = !params->has_narrow_partials             ? FEW_HEADS_KEYS
                     : params->lists[0].cache.code_width == 0 ? MANY_HEADS_KEYS
                     : params->heads > 64                     ? FP8_128_HEADS_KEYS
                                                              : FP8_64_HEADS_KEYS;
    params->schedule.fixed.tiles = keys / c->kernel->cost.tile_keys;
    params->schedule.divisor = hk_divisor_of(params->has_narrow_partials ? 16 : 8);
}

/* The splits of a group then follow from its own length alone. */
static void fix_splits(const hipkv_sparse_mla_args *args, const choice *c, int64_t partial_bytes,
                       hk_attention_params *params) {
    hk_schedule *schedule = &params->schedule;
    const int64_t room = params->unions[0].dtype ? partial_bytes : MAX_PARTIAL_BYTES;
    if (args->splits)
        schedule->divisor =
            hk_divisor_of(hk_max(hk_min(args->splits, partials_in(room, params)), 1));
    else
        choose_invariant_splits(c, params);
    const int64_t tiles = hk_most_tiles(params, c->kernel->cost.tile_keys);
    schedule->fixed.splits =
        hk_divisor_of(hk_min(schedule->divisor.value, hk_ceil_div(tiles, schedule->fixed.tiles)));
}

/* A large batch with fixed splits goes in several launches, each of whole rounds of the device,
 * whose partial results are combined while L2 still holds them. With many heads, launches that
 * small cost more than they save. */
static int64_t fixed_launch_groups(const hk_device *device, const choice *c, int64_t partial_bytes,
                                   const hk_attention_params *params) {
    const int64_t splits = params->schedule.fixed.splits.value;
    const int64_t l2_bytes = (int64_t)hk_traits_of(device->target).l2_partial_mib << 20;
    const int64_t cached =
        partials_in(params->has_narrow_partials ? MAX_PARTIAL_BYTES : l2_bytes, params);
    const int64_t at_once = hk_max(cached / c->resident_splits, 1) * c->resident_splits;
    return splits == 1
               ? HK_MAX_LAUNCH_GROUPS
               : hk_min(hk_max(hk_min(at_once, partials_in(partial_bytes, params)) / splits, 1),
                        HK_MAX_SHARES);
}

static int64_t greatest_common_divisor(int64_t a, int64_t b) {
    return b ? greatest_common_divisor(b, a % b) : a;
}

static void form_line(const choice *c, int64_t first, int64_t groups, hk_attention_params *params) {
    hk_line *line = &params->schedule.line;
    line->shares = groups ? hk_divisor_of(c->shares) : (hk_divisor){0};
    line->first_group = (int32_t)first;
    line->keeps_groups_whole = c->keeps_groups_whole;
    line->groups = hk_divisor_of(groups);
    line->stride = groups > c->shares ? (int32_t)c->shares : 1;
    line->cycle = hk_divisor_of(groups / greatest_common_divisor(groups, line->stride));
    line->overhead = (int32_t)hk_min(c->overhead_tiles, MAX_LINE_UNITS / HK_MAX_LAUNCH_GROUPS / 2);
    const int64_t tiles = groups * hk_most_tiles(params, c->kernel->cost.tile_keys);
    for (line->log2_unit_tiles = 0; tiles >> line->log2_unit_tiles > MAX_LINE_UNITS;)
        line->log2_unit_tiles++;
}

/* Neighbouring rows select much the same keys. */
static void order_by_xcd(hk_schedule *schedule, int64_t blocks) {
    const int64_t run = hk_min(MAX_XCD_RUN, blocks / schedule->xcds.value);
    schedule->log2_xcd_run = 31 - __builtin_clz((unsigned)run | 1);
    schedule->ordered_blocks =
        (int32_t)(blocks - blocks % (schedule->xcds.value << schedule->log2_xcd_run));
}

static void launch_combine(hk_call *call, int64_t groups, int64_t splits,
                           hk_attention_params *params) {
    if (call->status)
        return;
    const bool has_many = splits > HK_FEW_SPLITS && !params->has_narrow_partials;
    hk_kernel *kernel = has_many                      ? &hk_attention_combine_many_kernel
                        : params->has_narrow_partials ? &hk_attention_combine_narrow_kernel
                                                      : &hk_attention_combine_few_kernel;
    const int64_t row_threads =
        HK_MAX_VALUE_WIDTH / (has_many ? HK_MANY_SPLITS_COLUMNS : HK_FEW_SPLITS_COLUMNS);
    params->schedule.combined_groups = (int32_t)groups;
    const int64_t turns = hk_ceil_div(
        groups * params->group_tokens.value * params->heads * row_threads, kernel->threads);
    const int64_t round =
        hk_current_device(call)->compute_units * (int64_t)HK_COMBINE_BLOCKS_PER_UNIT;
    params->schedule.combine_turns =
        has_many || !params->schedule.line.shares.value ? 1 : (int32_t)hk_ceil_div(turns, round);
    hk_launch(call, kernel, hk_ceil_div(turns, params->schedule.combine_turns), params);
}

/* As an uneven batch's groups are cut on the device, so that a row's bits are the same in both. */
static hk_fixed_cut even_cut(const choice *c, int64_t divisor, int64_t least_tiles,
                             const hk_attention_params *params) {
    const int64_t tiles = hk_most_tiles(params, c->kernel->cost.tile_keys);
    const int64_t each = hk_max(hk_ceil_div(tiles, divisor), least_tiles);
    return (hk_fixed_cut){.splits = hk_divisor_of(hk_ceil_div(tiles, each)),
                          .tiles = (int32_t)each};
}

static void form_overflow(const choice *c, hk_attention_params *params) {
    hk_schedule *schedule = &params->schedule;
    schedule->overflow = even_cut(c, c->overflow_splits, 1, params);
    schedule->overflow.first_group = (int32_t)(c->groups - c->overflow_groups);
    schedule->overflow_splits = (int32_t)c->overflow_groups * schedule->overflow.splits.value;
}

static void launch_groups(hk_call *call, const choice *c, int64_t first, int64_t groups,
                          int64_t line_groups, hk_attention_params *params) {
    hk_schedule *schedule = &params->schedule;
    schedule->fixed.first_group = (int32_t)first;
    schedule->fixed_splits =
        (int32_t)(groups - line_groups - c->overflow_groups) * schedule->fixed.splits.value;
    form_line(c, first + groups - line_groups, line_groups, params);
    const int64_t blocks = (schedule->fixed_splits + schedule->line.shares.value +
                            hk_ceil_div(schedule->overflow_splits, 1 << c->log2_cluster)) *
                           c->query_tiles;
    /* A small grid finds units free. An uneven batch needs most of the parameters anyway. */
    schedule->has_time_to_warm = !schedule->is_even || 2 * blocks << c->log2_cluster <=
                                                           hk_current_device(call)->compute_units;
    order_by_xcd(schedule, blocks);
    hk_launch_clusters(call, &c->kernel->kernel, blocks, c->log2_cluster, params);
    if (line_groups && !c->keeps_groups_whole)
        launch_combine(call, hk_min(line_groups, c->shares), c->shares / line_groups, params);
    else if (schedule->overflow.splits.value > 1)
        launch_combine(call, c->overflow_groups, schedule->overflow.splits.value, params);
    else if (schedule->fixed.splits.value > 1)
        launch_combine(call, groups, schedule->fixed.splits.value, params);
}

static _Thread_local hk_attention_trace *wanted_trace;

void hipkv_private_trace_attention(hk_attention_trace *trace) {
    wanted_trace = trace;
}

static void fill_trace(hk_attention_trace *trace, const choice *c,
                       const hk_attention_params *params) {
    trace->params = *params;
    trace->choice = *c;
    trace->choice.splits = params->schedule.fixed.splits.value;
    trace->call_class =
        hk_call_class(hk_attention_needs(c->costs->device, params).storages, params->heads);
}

hk_attention_pass hk_schedule_attention(hk_call *call, const hipkv_sparse_mla_args *args,
                                        const choice *c, hk_attention_workspace workspace,
                                        hk_attention_params *params) {
    if (call->status)
        return (hk_attention_pass){0};
    call->plan.kernel = c->kernel->kernel.name;
    const hk_device *device = hk_current_device(call);
    hk_schedule *schedule = &params->schedule;
    params->group_tokens = hk_divisor_of(c->group_tokens);
    schedule->log2_tile_keys = __builtin_ctz((unsigned)c->kernel->cost.tile_keys);
    schedule->query_tiles = hk_divisor_of(c->query_tiles);
    schedule->xcds = hk_divisor_of(device->xcds);
    schedule->divisor = hk_divisor_of(c->splits);
    schedule->fixed = (hk_fixed_cut){.splits = schedule->divisor, .tiles = 1};
    schedule->log2_cluster = c->log2_cluster;

    const int64_t groups = count_groups(params);
    const int64_t line_groups = c->line_groups == c->groups ? groups : c->line_groups;
    int64_t chunk = HK_MAX_LAUNCH_GROUPS;
    if (args->splits || (args->flags & HIPKV_SPARSE_MLA_BATCH_INVARIANT)) {
        fix_splits(args, c, workspace.partial_bytes, params);
        chunk = fixed_launch_groups(device, c, workspace.partial_bytes, params);
    } else {
        params->has_narrow_partials = c->shares + hk_min(line_groups, c->shares) >
                                      partials_in(workspace.partial_bytes, params);
    }
    if (hk_is_even(params)) {
        schedule->is_even = true;
        for (int i = 0; i < params->num_lists; i++)
            schedule->even_lengths[i] = params->lists[i].width;
        schedule->fixed = even_cut(c, schedule->divisor.value, schedule->fixed.tiles, params);
    }
    if (c->overflow_groups)
        form_overflow(c, params);
    if (call->launch.plan && wanted_trace)
        fill_trace(wanted_trace, c, params);
    if (workspace.memory) {
        schedule->records = (hk_group_partials *)workspace.memory;
        params->partial_softmaxes = (hk_softmax *)(workspace.memory + HK_RECORD_BYTES);
        params->partial_o =
            params->partial_softmaxes +
            partials_in(workspace.partial_bytes, params) * c->group_tokens * params->heads;
    }

    hk_check_row_chunks(call, groups, chunk);
    return (hk_attention_pass){c, params, groups, line_groups, chunk};
}

void hk_launch_attention(hk_call *call, hk_attention_pass pass) {
    for (int64_t first = 0; first < pass.groups && !call->status; first += pass.groups_a_launch) {
        const int64_t end = hk_min(first + pass.groups_a_launch, pass.groups);
        const int64_t in_line = hk_max(end - hk_max(first, pass.groups - pass.line_groups), 0);
        launch_groups(call, pass.choice, first, end - first, in_line, pass.params);
    }
}

void hk_run_attention(hk_call *call, const hipkv_sparse_mla_args *args,
                      hk_attention_params *params) {
    if (call->status || params->rows.count == 0)
        return;
    hk_attention_workspace workspace = {.partial_bytes = hk_partial_bytes_for(args, params)};
    workspace.memory =
        hk_claim_workspace(call, (size_t)(HK_RECORD_BYTES + workspace.partial_bytes));
    const choice c = hk_choose_attention(call, args, params, workspace.partial_bytes);
    hk_launch_attention(call, hk_schedule_attention(call, args, &c, workspace, params));
}
