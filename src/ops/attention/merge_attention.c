#include "params/attention/merge_attention.h"

#include <stdio.h>

#include "core/tensor.h"
#include "ops/attention/inverse_rope.h"

enum { MAX_DIM = 1 << 20 };

/* `out` is checked first, so the call never keeps this name as its witness's. */
static hk_view check_part(hk_call *call, const char *array, const hipkv_tensor *tensors, int index,
                          uint32_t allowed, hk_shape shape) {
    char name[32];
    snprintf(name, sizeof name, "%s[%d]", array, index);
    return hk_check_tensor(call, name, &tensors[index], allowed, shape).view;
}

static int log2_lanes_for(int32_t dim) {
    int log2_lanes = 0;
    while (1 << log2_lanes < HK_COPY_THREADS && HK_MERGE_LANE_COLUMNS << log2_lanes < dim)
        log2_lanes++;
    return log2_lanes;
}

static hk_kernel *choose_kernel(const hk_merge_params *params) {
    bool is_packed = params->dim % HK_MERGE_LANE_COLUMNS == 0 && params->out.is_packed;
    for (int i = 0; i < params->num_parts; i++)
        is_packed &= params->parts[i].out.is_packed;
    if (!is_packed || params->angles.pairs || params->out.dtype == HIPKV_FP32 ||
        params->parts[0].out.dtype == HIPKV_FP32)
        return &hk_merge_general_kernel;
    return params->num_parts <= 2 ? &hk_merge_pair_kernel : &hk_merge_many_kernel;
}

hipkv_status hipkv_merge_attention(const hipkv_merge_attention_args *given,
                                   const hipkv_launch *launch) {
    hipkv_merge_attention_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const uint32_t fp32 = HK_TYPE(HIPKV_FP32), floats = HK_16BIT_TYPES | fp32;
    const hk_tensor out = hk_check_tensor(&call, "out", &args.out, floats | HK_OUTPUT,
                                          HK_SHAPE(HK_ANY, HK_ANY, HK_AT_LEAST(1)));
    const int64_t rows = out.shape[0], heads = out.shape[1], dim = out.shape[2];
    const hk_tensor lse = hk_check_tensor(&call, "lse", &args.lse, fp32 | HK_OUTPUT | HK_OPTIONAL,
                                          HK_SHAPE(rows, heads));
    const hk_tensor sinks =
        hk_check_tensor(&call, "sinks", &args.sinks, fp32 | HK_OPTIONAL, HK_SHAPE(heads));
    hk_check_limit(&call, "rows times heads", rows * heads, INT32_MAX);
    hk_check_limit(&call, "a head's width", dim, MAX_DIM);
    hk_check_size(&call, "num_parts", args.num_parts, 1, HIPKV_MAX_MERGE_PARTS);
    HK_REQUIRE(&call, args.part_outs && args.part_lses, "%s is null; expected an array of tensors",
               args.part_outs ? "part_lses" : "part_outs");
    hk_merge_params params = {.rows = hk_check_rows(&call, rows, args.live_count),
                              .out = out.view,
                              .lse = lse.view,
                              .sinks = sinks.view,
                              .heads = hk_divisor_of(heads),
                              .dim = (int32_t)dim,
                              .num_parts = (int32_t)args.num_parts};
    for (int i = 0; args.part_outs && args.part_lses && i < args.num_parts && !call.status; i++) {
        const uint32_t allowed = i ? HK_SAME_TYPE(params.parts[0].out.dtype) : floats;
        params.parts[i].out =
            check_part(&call, "part_outs", args.part_outs, i, allowed, HK_SHAPE(rows, heads, dim));
        params.parts[i].lse =
            check_part(&call, "part_lses", args.part_lses, i, fp32, HK_SHAPE(rows, heads));
    }
    params.angles = hk_check_inverse_rotation(&call, args.inverse_rotation, rows, dim);
    if (call.status)
        return hk_end(&call);

    params.log2_lanes = log2_lanes_for(params.dim);
    hk_launch(&call, choose_kernel(&params), hk_copy_blocks(rows * heads, params.log2_lanes),
              &params);
    return hk_end(&call);
}
