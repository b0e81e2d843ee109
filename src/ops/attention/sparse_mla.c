#include <math.h>

#include "core/cache.h"
#include "ops/attention/planner.h"

enum {
    MAX_HEADS = 128,
    MAX_SPLITS = 512,
    ROPE_WIDTH = 64,
    MAX_XCD_RUN = 32 /* about an XCD's compute units */
};

typedef struct key_names {
    const char *keys, *flags, *cache, *slots, *lengths, *indptr;
} key_names;
#define KEY_NAMES(keys)                                                                            \
    ((key_names){keys, keys ".flags", keys ".cache", keys ".slots", keys ".lengths",               \
                 keys ".indptr"})

static void check_widths(hk_call *call, const char *name, const hipkv_cache *cache) {
    const bool has_rope = cache->rope_dim == ROPE_WIDTH;
    const bool may_have_scales =
        hipkv_dtype_size(cache->dtype) == 1 && cache->nope_dim > HK_VALUE_WIDTH + ROPE_WIDTH;
    if (cache->nope_dim == HK_VALUE_WIDTH
            ? !has_rope && cache->rope_dim != 0
            : !has_rope || cache->nope_dim != HK_VALUE_WIDTH - ROPE_WIDTH)
        hk_fail(call, HIPKV_ERROR_UNSUPPORTED,
                "%s has rows of %d + %d; expected 512 + 64, 512 + 0 or 448 + 64%s", name,
                cache->nope_dim, cache->rope_dim,
                may_have_scales ? ". If they hold scales, name their format, such as deepseek_v32"
                                : "");
}

static hipkv_cache check_keys(hk_call *call, key_names names, const hipkv_keys *given, int64_t rows,
                              hipkv_dtype out_dtype, hk_key_list *list) {
    hipkv_keys keys;
    hk_read_struct(call, names.keys, &keys, sizeof keys, given);
    hk_check_flags(call, names.flags, keys.flags, 0);
    const hk_cache cache =
        hk_check_cache(call, names.cache, keys.cache, HK_TYPE(out_dtype) | HK_FP8_TYPES, rows > 0);
    check_widths(call, names.cache, &cache.given);
    list->cache = cache.view;
    list->is_ragged = hk_is_given(&keys.indptr);

    const hk_tensor slots =
        hk_check_tensor(call, names.slots, &keys.slots, HK_INDEX_TYPES,
                        list->is_ragged ? HK_SHAPE(HK_ANY) : HK_SHAPE(rows, HK_ANY));
    list->slots = slots.view;
    list->width = (int32_t)slots.shape[list->is_ragged ? 0 : 1];
    if (list->is_ragged) {
        HK_REQUIRE(call, !hk_is_given(&keys.lengths), "%s is set; expected it left out beside %s",
                   names.lengths, names.indptr);
        list->slots.strides[1] = slots.view.strides[0];
        list->slots.strides[0] = 0;
        /* With no rows, indptr may be empty too. */
        const hk_shape shape = HK_SHAPE(rows ? rows + 1 : HK_ANY);
        list->bounds =
            hk_check_tensor(call, names.indptr, &keys.indptr, HK_INDEX_TYPES, shape).view;
    } else {
        list->bounds = hk_check_tensor(call, names.lengths, &keys.lengths,
                                       HK_INDEX_TYPES | HK_OPTIONAL, HK_SHAPE(rows))
                           .view;
    }
    return cache.given;
}

static void check_extra_keys(hk_call *call, const hipkv_keys *keys, const hipkv_cache *first,
                             hk_attention_params *params) {
    const hipkv_cache second = check_keys(call, KEY_NAMES("extra_keys"), keys, params->rows.count,
                                          params->out.dtype, &params->lists[1]);
    if (second.format != first->format || second.nope_dim != first->nope_dim ||
        second.rope_dim != first->rope_dim ||
        hk_dtype_bytes(second.dtype) != hk_dtype_bytes(first->dtype))
        hk_fail(call, HIPKV_ERROR_UNSUPPORTED,
                "extra_keys.cache is format %d, %s, %d + %d; expected the format, element size and "
                "widths of keys.cache: format %d, %s, %d + %d",
                second.format, hipkv_dtype_name(second.dtype), second.nope_dim, second.rope_dim,
                first->format, hipkv_dtype_name(first->dtype), first->nope_dim, first->rope_dim);
    params->num_lists = 2;
    /* The gather takes one path for both. */
    params->lists[1].cache.is_aligned &= params->lists[0].cache.is_aligned;
    params->lists[0].cache.is_aligned = params->lists[1].cache.is_aligned;
}

static void check_query(hk_call *call, const hipkv_sparse_mla_args *args, const hipkv_cache *cache,
                        hk_attention_params *params) {
    const int64_t rows = params->rows.count;
    params->q_width = cache->nope_dim + (hk_is_given(&args->q_rope) ? 0 : cache->rope_dim);
    params->q = hk_check_tensor(call, "q", &args->q, HK_TYPE(params->out.dtype) | HK_FP8_TYPES,
                                HK_SHAPE(rows, params->heads, params->q_width))
                    .view;
    params->q_rope =
        hk_check_tensor(call, "q_rope", &args->q_rope, HK_SAME_TYPE(params->q.dtype) | HK_OPTIONAL,
                        HK_SHAPE(rows, params->heads, cache->rope_dim))
            .view;
    params->q_scale = args->q_scale;
    hk_check_pointer(call, "q_scale", args->q_scale, sizeof(float), false);
    HK_REQUIRE(call, !args->q_scale || params->q.dtype != params->out.dtype,
               "q_scale is set; expected null, since q is not fp8");
    params->log2_scale = (float)(args->softmax_scale * M_LOG2E);
    HK_REQUIRE(call, isnormal(params->log2_scale) && params->log2_scale > 0,
               "softmax_scale is %g; expected a positive, finite number", args->softmax_scale);
}

static hk_attention_params check_args(hk_call *call, const hipkv_sparse_mla_args *args) {
    hk_check_width(call, "out", &args->out, 3, HK_VALUE_WIDTH);
    const hk_tensor out = hk_check_tensor(call, "out", &args->out, HK_16BIT_TYPES | HK_OUTPUT,
                                          HK_SHAPE(HK_ANY, HK_AT_LEAST(1), HK_VALUE_WIDTH));
    const int64_t rows = out.shape[0], heads = out.shape[1];
    if (heads > MAX_HEADS)
        hk_fail(call, HIPKV_ERROR_UNSUPPORTED, "out has %d heads; expected at most %d", (int)heads,
                MAX_HEADS);
    hk_attention_params params = {.rows = hk_check_rows(call, rows, args->live_count),
                                  .heads = (int32_t)heads,
                                  .num_lists = 1,
                                  .out = out.view};
    const hipkv_cache cache =
        check_keys(call, KEY_NAMES("keys"), args->keys, rows, out.view.dtype, &params.lists[0]);
    if (args->extra_keys)
        check_extra_keys(call, args->extra_keys, &cache, &params);
    check_query(call, args, &cache, &params);

    const uint32_t statistic = HK_TYPE(HIPKV_FP32) | HK_OPTIONAL;
    params.sinks = hk_check_tensor(call, "sinks", &args->sinks, statistic, HK_SHAPE(heads)).view;
    params.lse =
        hk_check_tensor(call, "lse", &args->lse, statistic | HK_OUTPUT, HK_SHAPE(rows, heads)).view;
    params.max_logit = hk_check_tensor(call, "max_logit", &args->max_logit, statistic | HK_OUTPUT,
                                       HK_SHAPE(rows, heads))
                           .view;
    params.empty_lse = args->flags & HIPKV_SPARSE_MLA_POSITIVE_EMPTY_LSE ? INFINITY : -INFINITY;
    hk_check_size(call, "splits", args->splits, 0, MAX_SPLITS);
    return params;
}

/* Neighbouring rows select much the same keys. A dynamic schedule is sorted by length instead, so
 * there only the head groups of a split stay together. */
static void order_by_xcd(hk_schedule *schedule, int64_t blocks) {
    const int64_t run = hk_min(schedule->is_dynamic ? schedule->head_groups.value : MAX_XCD_RUN,
                               blocks / schedule->xcds.value);
    schedule->log2_xcd_run = 31 - __builtin_clz((unsigned)run | 1);
    schedule->ordered_blocks =
        (int32_t)(blocks - blocks % (schedule->xcds.value << schedule->log2_xcd_run));
}

static void launch_rows(hk_call *call, hk_kernel *kernel, hk_attention_params *params) {
    hk_schedule *schedule = &params->schedule;
    const int64_t rows = schedule->num_rows, splits = schedule->splits.value;
    if (schedule->is_dynamic)
        hk_launch(call, &hk_attention_scheduler_kernel, hk_ceil_div(rows, HK_SCHEDULER_BLOCK_ROWS),
                  params);
    const int64_t all_splits = schedule->is_dynamic ? rows + schedule->capacity : rows * splits;
    order_by_xcd(schedule, all_splits * schedule->head_groups.value);
    hk_launch(call, kernel, all_splits * schedule->head_groups.value, params);
    const int64_t combined =
        params->heads * (schedule->is_dynamic ? hk_min(rows, schedule->capacity) : rows);
    if (splits > 1 && params->has_narrow_partials)
        hk_launch(call, &hk_attention_combine_narrow_kernel, combined, params);
    else if (splits > HK_FEW_SPLITS)
        hk_launch(call, &hk_attention_combine_many_kernel,
                  combined * (HK_VALUE_WIDTH / HK_MANY_SPLITS_COLUMNS /
                              hk_attention_combine_many_kernel.threads),
                  params);
    else if (splits > 1 || schedule->is_dynamic)
        hk_launch(call, &hk_attention_combine_few_kernel, combined, params);
}

hipkv_status hipkv_sparse_mla(const hipkv_sparse_mla_args *given, const hipkv_launch *launch) {
    hipkv_sparse_mla_args args;
    hk_call call =
        HK_BEGIN(args, given,
                 HIPKV_SPARSE_MLA_BATCH_INVARIANT | HIPKV_SPARSE_MLA_POSITIVE_EMPTY_LSE, launch);
    hk_attention_params params = check_args(&call, &args);
    if (call.status || params.rows.count == 0)
        return hk_end(&call);

    char *workspace = hk_claim_workspace(&call, hk_attention_workspace_bytes(&args, &params));
    hk_kernel *kernel = hk_plan_attention(&call, &args, workspace, &params);
    if (!kernel)
        return hk_end(&call);
    call.plan.kernel = kernel->name;
    const int64_t chunk_rows = params.schedule.num_rows;
    hk_check_row_chunks(&call, params.rows.count, chunk_rows);
    for (int64_t first = 0; first < params.rows.count && !call.status; first += chunk_rows) {
        params.schedule.first_row = (int32_t)first;
        params.schedule.num_rows = (int32_t)hk_min(chunk_rows, params.rows.count - first);
        launch_rows(&call, kernel, &params);
    }
    return hk_end(&call);
}
