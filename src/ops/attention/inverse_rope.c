#include "ops/attention/inverse_rope.h"

#include "core/convert.h"
#include "params/attention/merge_attention.h"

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
