#include "ops/attention/inverse_rope.h"

#include "core/convert.h"

hk_angles hk_check_inverse_rotation(hk_call *call, const hipkv_rotation *rotation, int64_t rows,
                                    int64_t dim) {
    if (!rotation)
        return (hk_angles){0};
    hipkv_rotation given;
    hk_read_struct(call, "inverse_rotation", &given, sizeof given, rotation);
    hk_angles angles = hk_check_angles(call, &given, rows, HK_ANY);
    const long long width = given.cos_sin.shape[1];
    HK_SUPPORT(call, angles.is_adjacent,
               "inverse_rotation.pairing is halves; expected adjacent pairs");
    HK_REQUIRE(call, width > 0 && width <= dim && width % 2 == 0,
               "inverse_rotation.cos_sin has %lld columns; expected an even number from 2 to %lld",
               width, (long long)dim);
    HK_SUPPORT(call, width % HK_MERGE_LANE_COLUMNS == 0 && dim % HK_MERGE_LANE_COLUMNS == 0,
               "inverse_rotation turns %lld of %lld elements; expected multiples of %d", width,
               (long long)dim, HK_MERGE_LANE_COLUMNS);
    angles.first_column = (int32_t)dim - 2 * angles.pairs;
    return angles;
}

/* As a merge of one part without an LSE, which has only the columns that turn. */
void hk_launch_inverse_rope(hk_call *call, const hk_attention_params *attention, hk_angles angles) {
    const int64_t all_heads = attention->rows.count * attention->heads;
    if (call->status || !angles.pairs || !all_heads)
        return;
    hk_view turned = attention->out;
    if (turned.data)
        turned.data += angles.first_column * turned.strides[2];
    angles.first_column = 0;
    const hk_merge_params params = {.rows = attention->rows,
                                    .out = turned,
                                    .angles = angles,
                                    .heads = attention->by_heads,
                                    .dim = 2 * angles.pairs,
                                    .log2_lanes = hk_merge_log2_lanes(2 * angles.pairs),
                                    .num_parts = 1,
                                    .parts = {{.out = turned}}};
    hk_launch(call, &hk_merge_general_kernel, hk_copy_blocks(all_heads, params.log2_lanes),
              &params);
}
