#include "params/select/compress.h"

#include "core/indexer.h"

enum {
    KNOWN_FLAGS = HIPKV_COMPRESS_OVERLAP | HIPKV_COMPRESS_ROUND_NORMED |
                  HIPKV_COMPRESS_ROUND_ROTATED | HIPKV_COMPRESS_DECODE | HIPKV_WRITE_SKIP_RESERVED |
                  HIPKV_INDEXER_HADAMARD,
    /* Up to so many rows, each has a block of its own, so that decode's groups run side by side. */
    ENOUGH_BLOCKS = 256,
    MOST_SAVING_ROWS = 32, /* a lane for each */
    /* The blocks of a larger step would queue, and then smaller ones are faster. */
    MOST_STEP_ELEMENTS = 128 * HK_COMPRESS_MLA_WIDTH
};

/* D. A tensor of another rank is left to the check of its shape. */
static int32_t check_width(hk_call *call, const hipkv_tensor *values, int groups) {
    const int columns = values->rank == 2 ? (int)hk_min(hk_max(values->shape[1], 0), INT32_MAX) : 0;
    const bool is_key = columns == groups * HIPKV_INDEXER_DIM;
    HK_SUPPORT(call, !columns || is_key || columns == groups * HK_COMPRESS_MLA_WIDTH,
               "values has a width of %d; expected %d or %d %s overlap", columns,
               groups * HIPKV_INDEXER_DIM, groups * HK_COMPRESS_MLA_WIDTH,
               groups > 1 ? "with" : "without");
    return is_key ? HIPKV_INDEXER_DIM : HK_COMPRESS_MLA_WIDTH;
}

/* Returns whether it is there. The positions come first. */
static bool set_indices(hk_compress_params *p, int which, hk_view view) {
    p->indices[which] = view.dtype ? (hk_index_vector){view.data, view.strides[0],
                                                       view.dtype == HIPKV_INT64 ? 4 : 0}
                                   : p->indices[HK_POSITIONS];
    return view.dtype;
}

static void check_states(hk_call *call, const hipkv_compress_args *args, int64_t columns,
                         hk_compress_params *p) {
    const uint32_t allowed = HK_TYPE(HIPKV_FP32) | HK_OUTPUT;
    p->is_paged = args->state_table != NULL;
    const hk_tensor states =
        hk_check_tensor(call, "value_states", &args->value_states, allowed,
                        HK_SHAPE(HK_ANY, HK_AT_LEAST(p->is_paged ? 1 : p->span), columns));
    const int64_t pages = states.shape[0], page_size = states.shape[1];
    p->value_states = states.view;
    p->gate_states = hk_check_tensor(call, "gate_states", &args->gate_states, allowed,
                                     HK_SHAPE(pages, page_size, columns))
                         .view;
    hk_check_limit(call, "the number of rows in value_states", pages * page_size, HIPKV_MAX_SLOTS);
    p->num_state_slots = call->status ? 0 : (int32_t)(pages * page_size);
    p->page_size = hk_divisor_of(page_size);
    if (!p->is_paged)
        return;
    p->has_requests = set_indices(
        p, HK_REQUESTS,
        hk_check_index_vector(call, "requests", &args->requests, HK_OPTIONAL, p->rows.count));
    p->state_table =
        hk_check_cache_table(call, "state_table", args->state_table,
                             p->has_requests ? 0 : p->rows.count, (int32_t)page_size, pages);
    HK_SUPPORT(call, p->state_table.round.value == p->state_table.interleave,
               "state_table.world_size is more than 1; expected all of a request's states here");
}

static void check_tokens(hk_call *call, const hipkv_compress_args *args, int64_t columns,
                         hk_compress_params *p) {
    const bool is_gated = hk_is_given(&args->gates);
    const hk_shape shape = HK_SHAPE(HK_AT_LEAST(p->rows.count), columns);
    p->values = hk_check_tensor(call, "values", &args->values, HK_UNSCALED_TYPES, shape).view;
    p->has_state_slots =
        set_indices(p, HK_STATE_SLOTS,
                    hk_check_index_vector(call, "state_slots", &args->state_slots,
                                          is_gated ? 0 : HK_OPTIONAL, p->rows.count));
    HK_REQUIRE(call, args->state_table || !hk_is_given(&args->requests),
               "requests is set; expected a state_table with it");
    if (!is_gated) {
        HK_REQUIRE(call,
                   !(args->flags & HIPKV_COMPRESS_OVERLAP || hk_is_given(&args->gate_bias) ||
                     hk_is_given(&args->value_states) || hk_is_given(&args->gate_states) ||
                     args->state_table),
                   "gates is absent; expected it with overlap, a gate_bias or states");
        p->span = 1;
        p->num_state_slots = INT32_MAX;
        p->page_size = hk_divisor_of(1);
        return;
    }
    p->gates =
        hk_check_tensor(call, "gates", &args->gates, HK_SAME_TYPE(p->values.dtype), shape).view;
    p->gate_bias = hk_check_tensor(call, "gate_bias", &args->gate_bias,
                                   HK_UNSCALED_TYPES | HK_OPTIONAL, HK_SHAPE(p->ratio, columns))
                       .view;
    check_states(call, args, columns, p);
}

/* Each of these two returns the cache's slots. */
static int32_t check_mla_cache(hk_call *call, const hipkv_compress_args *args, bool has_rows,
                               hk_row_writer *writer) {
    const hk_cache cache = hk_check_cache(call, "cache", args->cache, HK_FLOAT_TYPES, has_rows);
    const hk_cache_view *view = &cache.view;
    HK_REQUIRE(call, view->width == HK_COMPRESS_MLA_WIDTH,
               "the cache has rows of %d elements; expected %d, as values has", view->width,
               HK_COMPRESS_MLA_WIDTH);
    HK_REQUIRE(call,
               !args->rotation || writer->angles.pairs * 2 == cache.given.rope_dim ||
                   !cache.given.rope_dim,
               "rotation.cos_sin has %d columns; expected the cache's rope_dim, %d",
               writer->angles.pairs * 2, cache.given.rope_dim);
    const bool has_scales = hk_has_own_scales(cache.format);
    const hipkv_dtype dtype = has_scales ? view->dtype_16bit : cache.given.dtype;
    const int32_t offset = has_scales ? view->offset_16bit : 0;
    writer->cache = *view;
    writer->first_element = has_scales ? view->code_width : 0;
    writer->elements = (hk_view){view->data ? view->data + offset : NULL,
                                 {0, hk_dtype_bytes(dtype)},
                                 dtype,
                                 view->is_aligned && offset % 16 == 0};
    writer->scaling = hk_check_mla_scaling(call, args->scaling, &cache);
    return view->num_slots;
}

static int32_t check_indexer_cache(hk_call *call, const hipkv_compress_args *args, bool has_rows,
                                   hk_row_writer *writer) {
    const hk_cache cache =
        hk_check_key_cache(call, "cache", args->cache, args->scale_cache, has_rows);
    HK_REQUIRE(call, cache.view.width == HIPKV_INDEXER_DIM,
               "the cache has keys of %d elements; expected %d, as values has", cache.view.width,
               HIPKV_INDEXER_DIM);
    writer->keys = hk_key_view_of(&cache);
    writer->scaling = hk_check_indexer_scaling(call, args->scaling, cache.given.dtype);
    return cache.view.num_slots;
}

static hk_row_writer check_writer(hk_call *call, const hipkv_compress_args *args, int64_t rows,
                                  int32_t width) {
    const bool is_key = width == HIPKV_INDEXER_DIM;
    hk_row_writer writer = {.flags = args->flags, .norm = HK_CHECK_NORM(call, args, norm, width)};
    writer.out =
        hk_check_tensor(call, "out", &args->out, HK_UNSCALED_TYPES | HK_OUTPUT | HK_OPTIONAL,
                        HK_SHAPE(HK_AT_LEAST(rows), width))
            .view;
    HK_SUPPORT(call, !(args->flags & HIPKV_INDEXER_HADAMARD) || (is_key && args->cache),
               "args.flags has HIPKV_INDEXER_HADAMARD; expected an indexer cache with it");
    HK_REQUIRE(call, !args->scale_cache || (is_key && args->cache),
               "scale_cache is set; expected an indexer cache with it");
    const int64_t reserved = hk_check_reserved_slot(call, args->flags, args->reserved_slot);
    if (!args->cache) {
        HK_REQUIRE(call,
                   writer.out.dtype && !hk_is_given(&args->slots) && !args->rotation &&
                       !(args->flags & HIPKV_WRITE_SKIP_RESERVED),
                   "cache is null; expected one with slots, a rotation or a reserved slot, and "
                   "without out");
        hk_check_optional_scaling(call, args->scaling, false, HIPKV_DTYPE_NONE, 0);
        return writer;
    }
    writer.angles = hk_check_row_rotation(call, args->rotation, rows, width);
    const int32_t bound =
        (is_key ? check_indexer_cache : check_mla_cache)(call, args, rows > 0, &writer);
    writer.slots = hk_check_slots(call, "slots", &args->slots, rows, bound, reserved);
    return writer;
}

static bool is_usual(const hk_compress_params *p) {
    const hk_row_writer *writer = &p->writer;
    const hk_view *views[] = {&p->values,
                              &p->gates,
                              &p->gate_bias,
                              &p->value_states,
                              &p->gate_states,
                              &writer->norm.weight,
                              &writer->angles.cos_sin,
                              &writer->out,
                              &writer->elements};
    for (size_t i = 0; i < sizeof views / sizeof views[0]; i++)
        if (views[i]->dtype && !views[i]->is_packed)
            return false;
    const hk_angles *angles = &writer->angles;
    return (!writer->keys.dtype || writer->keys.is_aligned) && !writer->norm.subtracts_mean &&
           !writer->norm.bias.dtype && (writer->norm.weight.dtype || !writer->norm.width) &&
           writer->norm.weight.dtype != HIPKV_FP16 && p->values.dtype != HIPKV_FP16 &&
           writer->out.dtype != HIPKV_FP16 &&
           (!angles->pairs || (angles->is_adjacent && angles->cos_sin.dtype == HIPKV_FP32));
}

static hk_kernel *choose_kernel(const hk_device *device, hk_compress_kernels *kernels,
                                const hk_compress_params *p, bool is_small_step) {
    if (!p->gates.dtype)
        return is_usual(p) ? &kernels->ungated : &kernels->ungated_any;
    if (!is_usual(p) || p->values.dtype != HIPKV_FP32 ||
        (p->gate_bias.dtype && p->gate_bias.dtype != HIPKV_FP32))
        return &kernels->any;
    if (p->span > HK_COMPRESS_SHORT_SPAN && !kernels->long_span.name)
        return &kernels->any;
    if (p->span > HK_COMPRESS_SHORT_SPAN)
        return device->clustered_units[HK_COMPRESS_LOG2_CLUSTER] ? &kernels->clustered
                                                                 : &kernels->long_span;
    if (is_small_step)
        return &kernels->step;
    return p->span <= 2 && !p->gate_bias.dtype && kernels->pairs.name ? &kernels->pairs
                                                                      : &kernels->short_span;
}

/* A block that pools fresh groups gets about one. Once blocks of pairs would queue, they get two,
 * since a new block's indices wait behind the others' tokens. */
static int64_t most_fresh_rows(const hk_device *device, bool has_pairs,
                               const hk_compress_params *p) {
    const int64_t resident = (int64_t)device->compute_units * HK_COMPRESS_PAIR_BLOCKS;
    return has_pairs && p->rows.count > resident * p->ratio ? 2 * p->ratio : p->ratio;
}

static int32_t choose_block_rows(const hk_device *device, const hk_compress_kernels *kernels,
                                 const hk_kernel *kernel, const hk_compress_params *p) {
    int64_t enough = ENOUGH_BLOCKS, most = HK_COMPRESS_MOST_BLOCK_ROWS(kernel->threads);
    if (kernel == &kernels->save)
        most = MOST_SAVING_ROWS;
    /* Unless it saves, a cluster that has no group only takes up room. */
    if (kernel == &kernels->clustered && !(p->jobs & HK_SAVE_STATES)) {
        enough /= 2;
        most = HK_COMPRESS_MOST_CLUSTER_ROWS;
    }
    if (p->jobs & HK_POOL_FRESH)
        most = hk_min(most, most_fresh_rows(device, kernel == &kernels->pairs, p));
    return (int32_t)hk_min(hk_max(p->rows.count / enough, 1), most);
}

static void launch_pooling(hk_call *call, const hk_device *device, hk_compress_kernels *kernels,
                           hk_kernel *kernel, hk_compress_params *p, bool is_decode) {
    /* A chunk's last tokens overwrite those in a ring that its first groups need. After a prefix
     * hit, a request may resume from pages that another one fills now. */
    const uint32_t later_jobs = is_decode ? 0 : p->is_paged ? HK_POOL_RESUMED : HK_SAVE_STATES;
    const uint32_t jobs[] = {(HK_SAVE_STATES | HK_POOL_FRESH | HK_POOL_RESUMED) & ~later_jobs,
                             later_jobs};
    for (int i = 0; i < 2 && jobs[i]; i++) {
        if (jobs[i] == HK_SAVE_STATES && kernel != &kernels->any)
            kernel = &kernels->save;
        p->jobs = jobs[i];
        p->is_second = i;
        p->block_rows = choose_block_rows(device, kernels, kernel, p);
        hk_launch_clusters(call, kernel, hk_ceil_div(p->rows.count, p->block_rows),
                           kernel == &kernels->clustered ? HK_COMPRESS_LOG2_CLUSTER : 0, p);
    }
}

hipkv_status hipkv_compress(const hipkv_compress_args *given, const hipkv_launch *launch) {
    hipkv_compress_args args;
    hk_call call = HK_BEGIN(args, given, KNOWN_FLAGS, launch);
    const hk_tensor positions =
        hk_check_tensor(&call, "positions", &args.positions, HK_INDEX_TYPES, HK_SHAPE(HK_ANY));
    const int64_t rows = positions.shape[0];
    const int groups = args.flags & HIPKV_COMPRESS_OVERLAP ? 2 : 1;
    const int32_t width = check_width(&call, &args.values, groups);
    hk_compress_params p = {.rows = hk_check_rows(&call, rows, args.live_count)};
    for (int i = 0; i < HK_COMPRESS_INDICES; i++)
        set_indices(&p, i, positions.view);
    p.ratio = 1 << hk_check_pool_size(&call, "ratio", args.ratio);
    p.span = groups * p.ratio;
    check_tokens(&call, &args, (int64_t)groups * width, &p);
    p.writer = check_writer(&call, &args, rows, width);
    set_indices(&p, HK_CACHE_SLOTS, p.writer.slots.listed);
    set_indices(&p, HK_ROPE_POSITIONS, p.writer.angles.positions);

    const hk_device *device = rows ? hk_current_device(&call) : NULL;
    if (!device)
        return hk_end(&call);
    hk_compress_kernels *kernels =
        width == HIPKV_INDEXER_DIM ? &hk_compress_indexer_kernels : &hk_compress_mla_kernels;
    const bool is_decode = args.flags & HIPKV_COMPRESS_DECODE;
    hk_kernel *kernel =
        choose_kernel(device, kernels, &p, is_decode && rows * width <= MOST_STEP_ELEMENTS);
    if (kernel == &kernels->step) {
        p.block_rows = 1;
        hk_launch(&call, kernel, 2 * rows, &p);
    } else if (p.gates.dtype) {
        launch_pooling(&call, device, kernels, kernel, &p, is_decode);
    } else {
        p.jobs = HK_POOL_FRESH;
        hk_launch(&call, kernel, hk_ceil_div(rows, HK_COMPRESS_UNGATED_ROWS), &p);
    }
    return hk_end(&call);
}
