#include "ops/attention/queries.h"

#include <math.h>

enum { MAX_HEADS = HK_MAX_GROUP_ROWS, MAX_SPLITS = 512, ROPE_WIDTH = 64 };

hk_attention_params hk_check_attention_output(hk_call *call, const hipkv_sparse_mla_args *args) {
    const hk_tensor out = hk_check_tensor(call, "out", &args->out, HK_16BIT_TYPES | HK_OUTPUT,
                                          HK_SHAPE(HK_ANY, HK_AT_LEAST(1), HK_ANY));
    HK_SUPPORT(call, out.shape[2] == HK_VALUE_WIDTH_OF(out.shape[2]),
               "out has width %lld; expected 512 or 256", (long long)out.shape[2]);
    const int64_t rows = out.shape[0], heads = out.shape[1];
    if (heads > MAX_HEADS)
        hk_fail(call, HIPKV_ERROR_UNSUPPORTED, "out has %d heads; expected at most %d", (int)heads,
                MAX_HEADS);
    return (hk_attention_params){.rows = hk_check_rows(call, rows, args->live_count),
                                 .heads = (int32_t)heads,
                                 .value_width = (int32_t)out.shape[2],
                                 .by_heads = hk_divisor_of(heads),
                                 .token_runs = hk_divisor_of(hk_ceil_div(heads, HK_RUN_ROWS)),
                                 .num_lists = 1,
                                 .out = out.view};
}

static void check_widths(hk_call *call, const char *name, const hipkv_cache *cache,
                         int32_t value_width) {
    const int32_t width = cache->nope_dim + cache->rope_dim;
    const bool may_have_scales =
        hipkv_dtype_size(cache->dtype) == 1 && cache->nope_dim > HK_MAX_VALUE_WIDTH + ROPE_WIDTH;
    HK_SUPPORT(
        call,
        (cache->rope_dim == ROPE_WIDTH || cache->rope_dim == 0) &&
            (cache->nope_dim == HK_VALUE_WIDTH_OF(width) || width == HK_MAX_VALUE_WIDTH),
        "%s has rows of %d + %d; expected 512 + 64, 512 + 0, 448 + 64, 256 + 64 or 256 + 0%s", name,
        cache->nope_dim, cache->rope_dim,
        may_have_scales ? ". If they hold scales, name their format, such as deepseek_v32" : "");
    HK_SUPPORT(call, value_width == HK_VALUE_WIDTH_OF(width),
               "out has width %d; expected %d, as the values of %s have", value_width,
               HK_VALUE_WIDTH_OF(width), name);
}

hk_cache hk_check_attention_cache(hk_call *call, const char *name, const hipkv_cache *cache,
                                  const hk_attention_params *params) {
    const hk_cache checked = hk_check_cache(
        call, name, cache, HK_TYPE(params->out.dtype) | HK_FP8_TYPES, params->rows.count > 0);
    check_widths(call, name, &checked.given, params->value_width);
    HK_SUPPORT(call, !hk_is_microscaled(&checked.view) || params->out.dtype == HIPKV_BF16,
               "out has type %s; expected bf16, since %s has the format %s",
               hipkv_dtype_name(params->out.dtype), name, checked.format->name);
    return checked;
}

void hk_check_attention_queries(hk_call *call, const hipkv_sparse_mla_args *args,
                                const hipkv_cache *cache, hk_attention_params *params) {
    const int64_t rows = params->rows.count, heads = params->heads;
    params->q_width = cache->nope_dim + (hk_is_given(&args->q_rope) ? 0 : cache->rope_dim);
    params->q = hk_check_tensor(call, "q", &args->q, HK_TYPE(params->out.dtype) | HK_FP8_TYPES,
                                HK_SHAPE(rows, heads, params->q_width))
                    .view;
    params->q_rope =
        hk_check_tensor(call, "q_rope", &args->q_rope, HK_SAME_TYPE(params->q.dtype) | HK_OPTIONAL,
                        HK_SHAPE(rows, heads, cache->rope_dim))
            .view;
    params->q_scale = args->q_scale;
    hk_check_pointer(call, "q_scale", args->q_scale, sizeof(float), false);
    HK_REQUIRE(call, !args->q_scale || params->q.dtype != params->out.dtype,
               "q_scale is set; expected null, since q is not fp8");
    params->allows_fp8_products = (args->flags & HIPKV_SPARSE_MLA_FP8_PRODUCTS) != 0;
    params->log2_scale = (float)(args->softmax_scale * M_LOG2E);
    HK_REQUIRE(call, isnormal(params->log2_scale) && params->log2_scale > 0,
               "softmax_scale is %g; expected a positive, finite number", args->softmax_scale);

    const uint32_t statistic = HK_TYPE(HIPKV_FP32) | HK_OPTIONAL;
    params->sinks = hk_check_tensor(call, "sinks", &args->sinks, statistic, HK_SHAPE(heads)).view;
    params->lse =
        hk_check_tensor(call, "lse", &args->lse, statistic | HK_OUTPUT, HK_SHAPE(rows, heads)).view;
    params->max_logit = hk_check_tensor(call, "max_logit", &args->max_logit, statistic | HK_OUTPUT,
                                        HK_SHAPE(rows, heads))
                            .view;
    params->empty_lse = args->flags & HIPKV_SPARSE_MLA_POSITIVE_EMPTY_LSE ? INFINITY : -INFINITY;
    hk_check_size(call, "splits", args->splits, 0, MAX_SPLITS);
}
