#include "core/convert.h"

#include <float.h>
#include <hipkv/indexer.h>
#include <math.h>

hk_conversion hk_plan_conversion(hipkv_dtype from, bool is_from_scaled, hipkv_dtype to,
                                 bool is_to_scaled, uint32_t flags) {
    hk_conversion conversion = {.is_from_scaled = is_from_scaled, .is_to_scaled = is_to_scaled};
    if (!(flags & HIPKV_WRITE_SANITIZE)) {
        conversion.is_copy = from == to && !is_from_scaled && !is_to_scaled;
        return conversion;
    }
    /* With a scale, what fp8 holds is known only on the device. There an infinity saturates. */
    const float from_largest = hk_largest_value(is_from_scaled ? HIPKV_FP32 : from);
    const float to_largest = hk_largest_value(to);
    conversion.sanitized_infinity = is_to_scaled                ? INFINITY
                                    : from_largest < to_largest ? from_largest
                                                                : to_largest;
    return conversion;
}

uint32_t hk_row_types(hipkv_dtype dtype, bool has_given_scale, bool has_own_scales) {
    if (has_own_scales)
        return HK_UNSCALED_TYPES;
    if (!(HK_TYPE(dtype) & HK_FLOAT_TYPES))
        return HK_SAME_TYPE(dtype);
    return has_given_scale ? HK_UNSCALED_TYPES | HK_TYPE(dtype) : HK_FLOAT_TYPES;
}

bool hk_fits_fast_path(const hk_view *view, int32_t width) {
    return width == 0 || (view->is_packed && width % 8 == 0 && hk_dtype_bytes(view->dtype) <= 2);
}

hipkv_scaling hk_check_optional_scaling(hk_call *call, hipkv_scaling given, bool makes_scales,
                                        hipkv_dtype dtype, float default_least_amax) {
    if (makes_scales)
        return hk_check_scaling(call, given, dtype, default_least_amax);
    HK_REQUIRE(call,
               given.divisor == 0 && given.least_amax == 0 && given.least_scale == 0 &&
                   !given.is_power_of_two,
               "scaling is set; expected zeros, since the writer makes no scales for this cache");
    return given;
}

hipkv_scaling hk_check_mla_scaling(hk_call *call, hipkv_scaling given, const hk_cache *cache) {
    hipkv_scaling scaling =
        hk_check_optional_scaling(call, given, hk_has_own_scales(cache->format), cache->given.dtype,
                                  cache->format->least_amax);
    scaling.is_power_of_two |= cache->view.scale_type == HK_SCALE_E8M0;
    return scaling;
}

hk_angles hk_check_angles(hk_call *call, const hipkv_rotation *rotation, int64_t rows,
                          int64_t rope_dim) {
    hk_check_supported(call, "rotation", "pairing", rotation->pairing, 1, HIPKV_PAIRING_HALVES,
                       HIPKV_PAIRING_ADJACENT);
    hk_check_field(call, "rotation", "turns_last", rotation->turns_last, 0, 1);
    const hk_tensor positions = hk_check_tensor(call, "rotation.positions", &rotation->positions,
                                                HK_INDEX_TYPES, HK_SHAPE(HK_AT_LEAST(rows)));
    const hk_tensor cos_sin = hk_check_tensor(call, "rotation.cos_sin", &rotation->cos_sin,
                                              HK_UNSCALED_TYPES, HK_SHAPE(HK_ANY, rope_dim));
    return (hk_angles){.pairs = (int32_t)(cos_sin.shape[1] / 2),
                       .is_adjacent = rotation->pairing == HIPKV_PAIRING_ADJACENT,
                       .num_positions = (int32_t)cos_sin.shape[0],
                       .positions = positions.view,
                       .cos_sin = cos_sin.view};
}

hk_angles hk_check_row_rotation(hk_call *call, const hipkv_rotation *rotation, int64_t rows,
                                int32_t row_width) {
    if (!rotation)
        return (hk_angles){0};
    hipkv_rotation given;
    hk_read_struct(call, "rotation", &given, sizeof given, rotation);
    hk_angles angles = hk_check_angles(call, &given, rows, HK_ANY);
    const bool is_mla = row_width > HIPKV_INDEXER_DIM;
    const int multiple = is_mla ? 32 : 16; /* the columns of two lanes */
    const int64_t width = given.cos_sin.shape[1];
    const bool is_meaningful = width > 0 && width <= row_width && width % 2 == 0;
    if (!is_meaningful || width % multiple)
        hk_fail(call, is_meaningful ? HIPKV_ERROR_UNSUPPORTED : HIPKV_ERROR_ARGUMENT,
                "rotation.cos_sin has %lld columns; expected a multiple of %d, from %d to %d",
                (long long)width, multiple, multiple, row_width);
    angles.first_column = is_mla || given.turns_last ? row_width - 2 * angles.pairs : 0;
    return angles;
}

hk_norm hk_check_norm(hk_call *call, hk_norm_names names, const hipkv_norm *norm, int32_t width) {
    if (!norm)
        return (hk_norm){0};
    hipkv_norm given;
    hk_read_struct(call, names.norm, &given, sizeof given, norm);
    hk_check_supported(call, names.norm, "kind", given.kind, 1, HIPKV_NORM_RMS, HIPKV_NORM_LAYER);
    const bool is_normal = given.epsilon >= FLT_MIN && given.epsilon <= FLT_MAX;
    HK_REQUIRE(call, is_normal, "%s.epsilon is %g; expected a positive, normal fp32 number",
               names.norm, given.epsilon);
    hk_norm checked = {.width = width,
                       .subtracts_mean = given.kind == HIPKV_NORM_LAYER,
                       .epsilon = is_normal ? (float)given.epsilon : 0};
    const uint32_t allowed = HK_UNSCALED_TYPES | HK_OPTIONAL;
    checked.weight =
        hk_check_tensor(call, names.weight, &given.weight, allowed, HK_SHAPE(width)).view;
    checked.bias = hk_check_tensor(call, names.bias, &given.bias, allowed, HK_SHAPE(width)).view;
    return checked;
}

int64_t hk_count_rows(const hipkv_tensor *slots, const hipkv_sequences *sequences,
                      const hipkv_tensor *output) {
    /* The tensor's own check refuses what is cut off here. */
    return hk_min(hk_max((sequences ? output : slots)->shape[0], 0), INT32_MAX);
}

hk_slots hk_check_slots(hk_call *call, const char *name, const hipkv_tensor *slots, int64_t rows,
                        int32_t bound, int64_t reserved) {
    return (hk_slots){HK_SLOT_LISTED, bound, reserved,
                      hk_check_tensor(call, name, slots, HK_INDEX_TYPES, HK_SHAPE(rows)).view};
}

hk_slots hk_check_gathered_slots(hk_call *call, const hipkv_tensor *slots,
                                 const hipkv_sequences *sequences, int32_t page_size,
                                 int64_t num_pages, hk_sequences *checked_sequences) {
    if (!sequences)
        return hk_check_slots(call, "slots", slots, HK_ANY, (int32_t)(page_size * num_pages), -1);
    HK_REQUIRE(call, !hk_is_given(slots), "slots and sequences are both set; expected one of them");
    hipkv_sequences given;
    hk_read_struct(call, "sequences", &given, sizeof given, sequences);
    hk_check_flags(call, "sequences.flags", given.flags, 0);
    const hk_tensor indptr = hk_check_tensor(call, "sequences.indptr", &given.indptr,
                                             HK_INDEX_TYPES, HK_SHAPE(HK_AT_LEAST(1)));
    const int64_t count = hk_max(indptr.shape[0] - 1, 0);
    checked_sequences->count = (int32_t)count;
    checked_sequences->indptr = indptr.view;
    checked_sequences->starts =
        hk_check_tensor(call, "sequences.starts", &given.starts, HK_INDEX_TYPES | HK_OPTIONAL,
                        HK_SHAPE(HK_AT_LEAST(count)))
            .view;
    checked_sequences->table =
        hk_check_cache_table(call, "sequences.table", given.table, count, page_size, num_pages);
    return (hk_slots){.kind = HK_SLOT_IN_SEQUENCE};
}
