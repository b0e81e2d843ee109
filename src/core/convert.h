/* Checks and plans that the writers and gathers of every cache share. */
#ifndef HK_CORE_CONVERT_H
#define HK_CORE_CONVERT_H

#include <hipkv/norm.h>
#include <hipkv/rotation.h>

#include "core/block_table.h"
#include "core/cache.h"
#include "params/angles.h"
#include "params/convert.h"
#include "params/norm.h"

enum {
    HK_UNSCALED_TYPES = HK_16BIT_TYPES | HK_TYPE(HIPKV_FP32),
    HK_WRITE_FLAGS = HIPKV_WRITE_SKIP_RESERVED | HIPKV_WRITE_SANITIZE
};

/* Of each side: its type, and whether its scale applies. `flags` are HIPKV_WRITE_*. */
hk_conversion hk_plan_conversion(hipkv_dtype from, bool is_from_scaled, hipkv_dtype to,
                                 bool is_to_scaled, uint32_t flags);

/* The types that rows may have outside a cache of this type. */
uint32_t hk_row_types(hipkv_dtype dtype, bool has_given_scale, bool has_own_scales);

/* Whether a view's pieces are as IS_FAST_PATH promises: see device/convert.h. */
bool hk_fits_fast_path(const hk_view *view, int32_t width);

/* As hk_check_scaling if the writer makes scales; if not, the formula must be zeros. */
hipkv_scaling hk_check_optional_scaling(hk_call *call, hipkv_scaling given, bool makes_scales,
                                        hipkv_dtype dtype, float default_least_amax);

/* That of a writer to this MLA cache. */
hipkv_scaling hk_check_mla_scaling(hk_call *call, hipkv_scaling given, const hk_cache *cache);

/* `rope_dim` may be HK_ANY. */
hk_angles hk_check_angles(hk_call *call, const hipkv_rotation *rotation, int64_t rows,
                          int64_t rope_dim);

/* For kernels whose lanes hold a whole row: an indexer key, or an MLA row, which is wider. Null
 * gives no pairs. */
hk_angles hk_check_row_rotation(hk_call *call, const hipkv_rotation *rotation, int64_t rows,
                                int32_t row_width);

/* Of the field `name` of these arguments. Null gives a width of 0. */
#define HK_CHECK_NORM(call, args, name, width)                                                     \
    hk_check_norm(call, (hk_norm_names){#name, #name ".weight", #name ".bias"}, (args)->name, width)
typedef struct hk_norm_names {
    const char *norm, *weight, *bias;
} hk_norm_names;
hk_norm hk_check_norm(hk_call *call, hk_norm_names names, const hipkv_norm *norm, int32_t width);

/* A call's rows, which are those of its slots or, with sequences, of its output. */
int64_t hk_count_rows(const hipkv_tensor *slots, const hipkv_sequences *sequences,
                      const hipkv_tensor *output);

hk_slots hk_check_slots(hk_call *call, const char *name, const hipkv_tensor *slots, int64_t rows,
                        int32_t bound, int64_t reserved);

/* A gather's slots or sequences, in a cache of this geometry. */
hk_slots hk_check_gathered_slots(hk_call *call, const hipkv_tensor *slots,
                                 const hipkv_sequences *sequences, int32_t page_size,
                                 int64_t num_pages, hk_sequences *checked_sequences);

#endif
