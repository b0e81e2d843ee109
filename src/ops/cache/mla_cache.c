#include <hipkv/mla_cache.h>

#include "core/convert.h"
#include "params/cache/mla_copy.h"
#include "params/cache/mla_prologue.h"

enum { NORM_COLUMNS = HK_MLA_LANE_COLUMNS << HK_MLA_NORM_LOG2_LANES };

static hk_mla_side side_of_cache(const hk_cache *cache, hk_slots slots) {
    const hk_cache_view *view = &cache->view;
    const hipkv_dtype dtype = cache->given.dtype;
    if (hk_is_microscaled(view)) { /* its kernels find the codes through the view */
        const hk_view codes = {.dtype = dtype, .is_packed = view->is_aligned};
        return (hk_mla_side){slots, {codes, codes}, *view};
    }
    const hipkv_dtype rope_dtype = hk_has_own_scales(cache->format) ? view->dtype_16bit : dtype;
    const int rope_size = hk_dtype_bytes(rope_dtype);
    const int32_t rope_offset = cache->row_bytes - cache->given.rope_dim * rope_size;
    return (hk_mla_side){
        .slots = slots,
        .parts = {{view->data, {0, hk_dtype_bytes(dtype)}, dtype, view->is_aligned},
                  {view->data ? view->data + rope_offset : NULL,
                   {0, rope_size},
                   rope_dtype,
                   view->is_aligned && rope_offset % 16 == 0}},
        .cache = *view};
}

/* `usage` says whether the tensors are outputs. */
static hk_mla_side check_tensors(hk_call *call, const hk_cache *cache, const hipkv_tensor *nope,
                                 const hipkv_tensor *rope, int64_t rows, uint32_t usage) {
    const hipkv_cache *given = &cache->given;
    const uint32_t allowed =
        hk_row_types(given->dtype, given->scale, hk_has_own_scales(cache->format)) | usage;
    hk_mla_side side = {.slots.kind = HK_SLOT_IS_ROW};
    side.parts[HK_NOPE] =
        hk_check_tensor(call, "nope", nope, allowed, HK_SHAPE(HK_AT_LEAST(rows), given->nope_dim))
            .view;
    side.parts[HK_ROPE] =
        hk_check_tensor(call, "rope", rope, allowed | (given->rope_dim ? 0 : HK_OPTIONAL),
                        HK_SHAPE(HK_AT_LEAST(rows), given->rope_dim))
            .view;
    return side;
}

/* Needs p->rows and p->from. */
static hk_mla_rotation check_rotation(hk_call *call, const hipkv_mla_set_args *args,
                                      const hk_mla_convert_params *p, const hipkv_cache *cache) {
    const int32_t rope_dim = cache->rope_dim;
    if (!args->rotation) {
        HK_REQUIRE(call,
                   !hk_is_given(&args->rope_out) && !hk_is_given(&args->query) &&
                       !hk_is_given(&args->query_out),
                   "rope_out, query or query_out is set; expected a rotation with them");
        return (hk_mla_rotation){0};
    }
    hipkv_rotation given;
    hk_read_struct(call, "rotation", &given, sizeof given, args->rotation);
    HK_REQUIRE(call, rope_dim > 0 && rope_dim % 2 == 0,
               "cache.rope_dim is %d; expected one pair or more, and whole pairs, with a rotation",
               rope_dim);
    const int64_t rows = HK_AT_LEAST(p->rows.count);
    const hipkv_dtype key_dtype = p->from.parts[HK_ROPE].dtype;
    hk_check_dtype(call, "rope", key_dtype, HK_UNSCALED_TYPES);
    const hk_angles angles = hk_check_angles(call, &given, p->rows.count, rope_dim);
    const hk_tensor rope_out = hk_check_tensor(call, "rope_out", &args->rope_out,
                                               HK_SAME_TYPE(key_dtype) | HK_OUTPUT | HK_OPTIONAL,
                                               HK_SHAPE(rows, rope_dim));
    const hk_tensor query =
        hk_check_tensor(call, "query", &args->query,
                        HK_UNSCALED_TYPES | (hk_is_given(&args->query_out) ? 0 : HK_OPTIONAL),
                        HK_SHAPE(rows, HK_ANY, rope_dim));
    const int64_t heads = query.shape[1];
    const bool is_joined = hk_is_given(&args->query_nope);
    const hk_tensor query_out =
        hk_check_tensor(call, "query_out", &args->query_out,
                        HK_SAME_TYPE(query.view.dtype) | HK_OUTPUT |
                            (is_joined ? HK_FP8_TYPES : 0) | (query.view.dtype ? 0 : HK_OPTIONAL),
                        HK_SHAPE(rows, heads, rope_dim + (is_joined ? cache->nope_dim : 0)));
    const int64_t threads_a_head = hk_max(hk_ceil_div(rope_dim, 16), 1);
    const int64_t threads_a_row = hk_min((heads + 1) * threads_a_head, INT32_MAX);
    hk_check_size(call, "the number of heads in query", heads, 0,
                  INT32_MAX / threads_a_head / hk_max(p->rows.count, 1) - 1);
    return (hk_mla_rotation){.threads_a_row = hk_divisor_of(threads_a_row),
                             .threads_a_head = hk_divisor_of(threads_a_head),
                             .angles = angles,
                             .rope_out = rope_out.view,
                             .query = query.view,
                             .query_out = query_out.view};
}

static hk_norm check_query_norm(hk_call *call, const hipkv_mla_set_args *args, int32_t nope_dim,
                                int32_t rope_dim) {
    HK_SUPPORT(call,
               !args->query_norm || (nope_dim % HK_MLA_LANE_COLUMNS == 0 &&
                                     rope_dim % (2 * HK_MLA_LANE_COLUMNS) == 0 &&
                                     nope_dim + rope_dim <= NORM_COLUMNS),
               "the cache has rows of %d + %d; expected multiples of 16 and 32, and at most %d in "
               "all, with a query_norm",
               nope_dim, rope_dim, NORM_COLUMNS);
    return HK_CHECK_NORM(call, args, query_norm, nope_dim + rope_dim);
}

/* Points the rotation's output at the RoPE part of the joined query. */
static hk_query_join check_join(hk_call *call, const hipkv_mla_set_args *args, int32_t nope_dim,
                                hk_mla_convert_params *p) {
    hk_view *out = &p->rotation.query_out;
    HK_REQUIRE(call, !args->query_scale || HK_TYPE(out->dtype) & HK_FP8_TYPES,
               "query_scale is set; expected null unless query_out is fp8");
    hk_check_pointer(call, "query_scale", args->query_scale, sizeof(float), false);
    HK_REQUIRE(call, !args->query_norm || hk_is_given(&args->query_nope),
               "query_norm is set; expected query_nope with it");
    if (!hk_is_given(&args->query_nope))
        return (hk_query_join){0};
    HK_REQUIRE(call, out->dtype, "query_nope is set; expected a rotation and a query with it");
    const hk_norm norm = check_query_norm(call, args, nope_dim, 2 * p->rotation.angles.pairs);
    const int64_t heads = args->query.shape[1];
    const int64_t threads = norm.width ? 1 << HK_MLA_NORM_LOG2_LANES : hk_ceil_div(nope_dim, 8);
    const hk_tensor nope = hk_check_tensor(call, "query_nope", &args->query_nope,
                                           HK_SAME_TYPE(p->rotation.query.dtype),
                                           HK_SHAPE(HK_AT_LEAST(p->rows.count), heads, nope_dim));
    hk_check_size(call, "the number of heads in query_nope", heads, 0,
                  INT32_MAX / hk_max(threads, 1) / hk_max(p->rows.count, 1));
    if (call->status || heads == 0)
        return (hk_query_join){0};
    const hk_query_join join = {
        .width = nope_dim,
        .threads_a_row = hk_divisor_of(heads * threads),
        .threads_a_head = hk_divisor_of(threads),
        .norm = norm,
        .conversion = hk_plan_conversion(nope.view.dtype, false, out->dtype, args->query_scale, 0),
        .nope = nope.view,
        .out = *out,
        .scale = args->query_scale};
    if (norm.width) { /* the join then rotates the query, which leaves the key */
        p->rotation.threads_a_row = p->rotation.threads_a_head;
        p->rotation.angles.first_column = nope_dim;
    }
    out->data = out->data ? out->data + nope_dim * out->strides[2] : NULL;
    out->is_packed &= nope_dim % 16 == 0;
    return join;
}

static hk_norm check_norm(hk_call *call, const hipkv_mla_set_args *args, const hipkv_cache *cache) {
    if (args->norm) {
        HK_SUPPORT(call, cache->nope_dim <= NORM_COLUMNS && cache->rope_dim <= NORM_COLUMNS / 2,
                   "the cache has rows of %d + %d; expected at most %d + %d with a norm",
                   cache->nope_dim, cache->rope_dim, NORM_COLUMNS, NORM_COLUMNS / 2);
        hk_check_dtype(call, "nope", args->nope.dtype, HK_UNSCALED_TYPES);
    }
    return HK_CHECK_NORM(call, args, norm, cache->nope_dim);
}

static void check_scaling(hk_call *call, hipkv_scaling given, const hk_cache *cache,
                          hk_mla_convert_params *p) {
    p->makes_scales = hk_has_own_scales(cache->format);
    p->scaling = hk_check_mla_scaling(call, given, cache);
}

static bool is_scaled(const hk_mla_side *side, int part) {
    return side->cache.scale_type == HK_SCALE_TENSOR || hk_is_microscaled(&side->cache) ||
           (side->cache.scale_type != HK_SCALE_NONE && part == HK_NOPE);
}

/* Codes under a plain cache's scale need no conversion while they stay under it. */
static bool keeps_codes(const hk_mla_side *cache, const hk_mla_side *other, int part) {
    return cache->cache.scale_type == HK_SCALE_TENSOR &&
           cache->parts[part].dtype == other->parts[part].dtype &&
           (other->slots.kind == HK_SLOT_IS_ROW || (other->cache.scale_type == HK_SCALE_TENSOR &&
                                                    other->cache.scales == cache->cache.scales));
}

static void plan_conversions(hk_mla_convert_params *p, const hk_cache *cache, uint32_t flags) {
    p->widths[HK_NOPE] = cache->given.nope_dim;
    p->widths[HK_ROPE] = cache->given.rope_dim;
    for (int part = 0; part < HK_PARTS; part++) {
        const bool rescales =
            !keeps_codes(&p->from, &p->to, part) && !keeps_codes(&p->to, &p->from, part);
        p->conversions[part] =
            hk_plan_conversion(p->from.parts[part].dtype, rescales && is_scaled(&p->from, part),
                               p->to.parts[part].dtype, rescales && is_scaled(&p->to, part), flags);
    }
}

static bool is_copy(const hk_mla_convert_params *p) {
    return p->conversions[HK_NOPE].is_copy &&
           (p->conversions[HK_ROPE].is_copy || !p->widths[HK_ROPE]) && !p->rotation.angles.pairs;
}

static bool fits_fast_path(const hk_mla_convert_params *p) {
    const hk_mla_rotation *r = &p->rotation;
    const hk_view *rotated[] = {&r->rope_out, &r->query, &r->query_out};
    bool is_fast = r->angles.pairs % 8 == 0;
    for (int i = 0; i < 3; i++)
        is_fast &= !rotated[i]->dtype || hk_fits_fast_path(rotated[i], r->angles.pairs);
    for (int part = 0; part < HK_PARTS; part++)
        is_fast &= hk_fits_fast_path(&p->from.parts[part], p->widths[part]) &&
                   hk_fits_fast_path(&p->to.parts[part], p->widths[part]);
    return is_fast;
}

static bool has_16bit_tensors(const hk_mla_convert_params *p, const hk_mla_side *side) {
    return side->slots.kind == HK_SLOT_IS_ROW && hk_dtype_bytes(side->parts[HK_NOPE].dtype) == 2 &&
           (!p->widths[HK_ROPE] || hk_dtype_bytes(side->parts[HK_ROPE].dtype) == 2);
}

static hk_kernel *quantize_kernel(const hk_mla_convert_params *p) {
    const int32_t index = HK_LOG2_MAX_GROUP_WIDTH - p->to.cache.log2_group_width;
    if (p->log2_lanes != HK_MLA_QUANTIZE_LOG2_LANES)
        return &hk_mla_convert_kernel;
    if (index == 0 && p->widths[HK_ROPE] == 0)
        return &hk_mla_quantize_nope_kernel;
    const bool is_compiled =
        index < HK_MLA_QUANTIZE_GROUP_WIDTHS && p->widths[HK_ROPE] == HK_MLA_QUANTIZE_ROPE_WIDTH;
    return is_compiled ? &hk_mla_quantize_kernels[index] : &hk_mla_convert_kernel;
}

static hk_kernel *fast_kernel(const hk_mla_convert_params *p) {
    if (p->rotation.angles.pairs)
        return has_16bit_tensors(p, &p->from) ? &hk_mla_rotate_kernel : &hk_mla_convert_any_kernel;
    if (has_16bit_tensors(p, &p->from))
        return p->makes_scales ? quantize_kernel(p) : &hk_mla_write_kernel;
    return has_16bit_tensors(p, &p->to) ? &hk_mla_gather_kernel : &hk_mla_convert_kernel;
}

/* Gives rows their lanes, and returns whether the fast path can take them. */
static bool deal_rows(hk_mla_convert_params *p) {
    const int64_t scaled_columns = (int64_t)p->to.cache.num_scales << p->to.cache.log2_group_width;
    const int64_t columns =
        hk_max(hk_max(p->widths[HK_NOPE], scaled_columns), INT64_C(2) * p->widths[HK_ROPE]);
    while (1 << p->log2_lanes < HK_COPY_THREADS && HK_MLA_LANE_COLUMNS << p->log2_lanes < columns)
        p->log2_lanes++;
    return fits_fast_path(p) && columns <= HK_MLA_LANE_COLUMNS << p->log2_lanes;
}

/* Puts the blocks that rotate after those that convert, and returns the count of all. */
static int64_t deal_blocks(hk_mla_convert_params *p) {
    if (p->rotation.angles.pairs)
        p->widths[HK_ROPE] = 0;
    p->rotation.first_block = hk_copy_blocks(p->rows.count, p->log2_lanes);
    return p->rotation.first_block +
           hk_copy_blocks(p->rows.count * p->rotation.threads_a_row.value, 0);
}

static bool is_microscaled(const hk_mla_convert_params *p) {
    return hk_is_microscaled(&p->from.cache) || hk_is_microscaled(&p->to.cache);
}

static void launch_prologue(hk_call *call, hk_mla_prologue_params *p) {
    hk_query_join *join = &p->join;
    p->write.log2_lanes = p->norm.width ? HK_MLA_NORM_LOG2_LANES : 0;
    const bool is_fast =
        deal_rows(&p->write) && has_16bit_tensors(&p->write, &p->write.from) &&
        hk_fits_fast_path(&join->nope, join->width) && hk_fits_fast_path(&join->out, join->width) &&
        !(join->norm.weight.dtype || join->norm.bias.dtype || join->norm.subtracts_mean);
    join->first_block = deal_blocks(&p->write);
    hk_kernel *kernel = is_fast ? &hk_mla_prologue_kernel : &hk_mla_prologue_any_kernel;
    if (is_microscaled(&p->write)) {
        hk_angles *angles = &p->write.rotation.angles;
        angles->first_column = HK_MICROSCALED_WIDTH - 2 * angles->pairs;
        kernel = is_fast ? &hk_mla_microscaled_prologue_kernel : &hk_mla_microscaled_any_kernel;
    }
    hk_launch(
        call, kernel,
        join->first_block + hk_copy_blocks(p->write.rows.count * join->threads_a_row.value, 0), p);
}

static void launch_conversion(hk_call *call, hk_mla_convert_params *p) {
    const bool is_fast = deal_rows(p), writes = has_16bit_tensors(p, &p->from);
    hk_kernel *kernel = is_fast ? fast_kernel(p) : &hk_mla_convert_any_kernel;
    if (is_microscaled(p)) {
        if (!is_fast || p->rotation.angles.pairs || !(writes || has_16bit_tensors(p, &p->to))) {
            launch_prologue(call, &(hk_mla_prologue_params){.write = *p});
            return;
        }
        kernel = writes ? &hk_mla_microscaled_write_kernel : &hk_mla_microscaled_gather_kernel;
    }
    hk_launch(call, kernel, deal_blocks(p), p);
}

static void launch_copy(hk_call *call, hk_kernel *kernel, hk_rows rows, const hk_cache *cache,
                        const hk_slots *slots, const hk_view *parts) {
    const int element_bytes = hk_dtype_bytes(cache->given.dtype);
    const int32_t nope_bytes = cache->given.nope_dim * element_bytes;
    const hk_mla_copy_params params = {
        .rows = rows,
        .slots = slots->listed,
        .nope = parts[HK_NOPE],
        /* The kernel works out addresses that it does not use, so this is never null. */
        .rope = parts[cache->given.rope_dim ? HK_ROPE : HK_NOPE],
        .cache = cache->view.data,
        .cache_rows = cache->view.rows,
        .num_slots = cache->view.num_slots,
        .log2_lanes = hk_copy_log2_lanes(cache->row_bytes),
        .nope_bytes = nope_bytes,
        .row_bytes = cache->row_bytes,
        .element_bytes = element_bytes,
        .is_packed = cache->view.is_aligned && parts[HK_NOPE].is_packed &&
                     (!cache->given.rope_dim || parts[HK_ROPE].is_packed) &&
                     (nope_bytes | cache->row_bytes) % 16 == 0,
        .reserved_slot = slots->reserved,
    };
    hk_launch(call, kernel, hk_copy_blocks(rows.count, params.log2_lanes), &params);
}

hipkv_status hipkv_mla_set(const hipkv_mla_set_args *given, const hipkv_launch *launch) {
    hipkv_mla_set_args args;
    hk_call call = HK_BEGIN(args, given, HK_WRITE_FLAGS, launch);
    const int64_t rows = hk_count_rows(&args.slots, NULL, NULL);
    const bool needs_numbers = args.rotation || args.norm || (args.flags & HIPKV_WRITE_SANITIZE);
    const hk_cache cache = hk_check_cache(&call, "cache", args.cache,
                                          needs_numbers ? HK_FLOAT_TYPES : HK_ALL_TYPES, rows > 0);
    const int64_t reserved = hk_check_reserved_slot(&call, args.flags, args.reserved_slot);
    hk_mla_convert_params p = {.rows = hk_check_rows(&call, rows, args.live_count)};
    p.to = side_of_cache(&cache, hk_check_slots(&call, "slots", &args.slots, HK_ANY,
                                                cache.view.num_slots, reserved));
    p.from = check_tensors(&call, &cache, &args.nope, &args.rope, rows, 0);
    p.rotation = check_rotation(&call, &args, &p, &cache.given);
    const hk_query_join join = check_join(&call, &args, cache.given.nope_dim, &p);
    const hk_norm norm = check_norm(&call, &args, &cache.given);
    check_scaling(&call, args.scaling, &cache, &p);
    if (call.status)
        return hk_end(&call);

    plan_conversions(&p, &cache, args.flags);
    if (norm.width || join.width)
        launch_prologue(&call, &(hk_mla_prologue_params){p, norm, join});
    else if (is_copy(&p))
        launch_copy(&call, &hk_mla_set_kernel, p.rows, &cache, &p.to.slots, p.from.parts);
    else
        launch_conversion(&call, &p);
    return hk_end(&call);
}

hipkv_status hipkv_mla_get(const hipkv_mla_get_args *given, const hipkv_launch *launch) {
    hipkv_mla_get_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const int64_t rows = hk_count_rows(&args.slots, args.sequences, &args.nope);
    const hk_cache cache = hk_check_cache(&call, "cache", args.cache, HK_ALL_TYPES, rows > 0);
    HK_SUPPORT(&call, !args.sequences || !(HK_TYPE(cache.given.dtype) & HK_INDEX_TYPES),
               "cache has type %s; expected a floating-point type or uint8 with sequences",
               hipkv_dtype_name(cache.given.dtype));
    hk_mla_convert_params p = {.rows = hk_check_rows(&call, rows, args.live_count)};
    p.from = side_of_cache(&cache, hk_check_gathered_slots(&call, &args.slots, args.sequences,
                                                           cache.given.page_size,
                                                           cache.given.num_pages, &p.sequences));
    p.to = check_tensors(&call, &cache, &args.nope, &args.rope, rows, HK_OUTPUT);
    if (call.status)
        return hk_end(&call);

    plan_conversions(&p, &cache, 0);
    if (is_copy(&p) && !args.sequences)
        launch_copy(&call, &hk_mla_get_kernel, p.rows, &cache, &p.from.slots, p.to.parts);
    else
        launch_conversion(&call, &p);
    return hk_end(&call);
}

hipkv_status hipkv_mla_convert(const hipkv_mla_convert_args *given, const hipkv_launch *launch) {
    hipkv_mla_convert_args args;
    hk_call call = HK_BEGIN(args, given, HK_WRITE_FLAGS, launch);
    const int64_t rows = hk_count_rows(&args.source_slots, NULL, NULL);
    const hk_cache from = hk_check_cache(&call, "source", args.source, HK_FLOAT_TYPES, rows > 0);
    const hk_cache to =
        hk_check_cache(&call, "destination", args.destination, HK_FLOAT_TYPES, rows > 0);
    const int32_t nope_dim = from.given.nope_dim, rope_dim = from.given.rope_dim;
    hk_check_field(&call, "destination", "nope_dim", to.given.nope_dim, nope_dim, nope_dim);
    hk_check_field(&call, "destination", "rope_dim", to.given.rope_dim, rope_dim, rope_dim);
    const int64_t reserved = hk_check_reserved_slot(&call, args.flags, args.reserved_slot);
    hk_mla_convert_params p = {.rows = hk_check_rows(&call, rows, args.live_count)};
    p.from = side_of_cache(&from, hk_check_slots(&call, "source_slots", &args.source_slots, HK_ANY,
                                                 from.view.num_slots, -1));
    p.to = side_of_cache(&to, hk_check_slots(&call, "destination_slots", &args.destination_slots,
                                             rows, to.view.num_slots, reserved));
    check_scaling(&call, args.scaling, &to, &p);
    if (call.status)
        return hk_end(&call);

    plan_conversions(&p, &to, args.flags);
    launch_conversion(&call, &p);
    return hk_end(&call);
}
