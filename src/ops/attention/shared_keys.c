#include "ops/attention/shared_keys.h"

#include <math.h>

#include "core/cache.h"
#include "ops/attention/kernel_table.h"
#include "ops/attention/keys.h"
#include "params/attention/unite_keys.h"

enum {
    /* Together they keep the workspace of 4,096 rows under 64 MB. */
    MAX_SHARED_PARTIAL_BYTES = 36 << 20,
    UNION_ROWS = 4096,
    UNION_ROW_WORDS = 1536,
    MAX_GROUP_TOKENS = HK_MAX_UNION_ROWS / HK_RUN_ROWS
};

/* A union is seldom worth it above 2/3 of the listed keys, and takes 5/4 of a word for each. */
static int64_t union_width(int64_t slots) {
    return hk_ceil_div(slots * 5, 6) + 2 * HK_UNION_HEADER_WORDS;
}

/* As many as the device's largest query tile holds. A short request is cut into equal groups. */
static int64_t group_tokens_for(const hk_device *device, int64_t token_runs, int64_t request_rows) {
    const int64_t tile_rows = hk_min(hk_attention_most_tile_rows(device), HK_MAX_UNION_ROWS);
    int64_t tokens = hk_max(tile_rows / (token_runs * HK_RUN_ROWS), 1);
    while (request_rows > 0 && request_rows <= 2 * MAX_GROUP_TOKENS && request_rows % tokens != 0)
        tokens--;
    return tokens;
}

static void launch_unite(hk_call *call, hk_unite_keys_params *params) {
    params->rows.fault = NULL;
    hk_launch(call, &hk_unite_keys_kernel,
              hk_ceil_div(params->rows.count, params->group_tokens) * params->num_lists, params);
}

hipkv_status hipkv_unite_keys(const hipkv_unite_keys_args *given, const hipkv_launch *launch) {
    hipkv_unite_keys_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const hk_tensor unions = hk_check_unions(&call, "unions", &args.unions, HK_OUTPUT, HK_ANY);
    const int64_t rows = unions.shape[0];
    const hipkv_keys keys = hk_read_keys(&call, HK_KEY_NAMES("keys"), args.keys);
    const hk_cache cache =
        hk_check_cache(&call, "keys.cache", keys.cache, HK_16BIT_TYPES | HK_FP8_TYPES, rows > 0);
    hk_unite_keys_params params = {
        .rows = hk_check_rows(&call, rows, args.live_count),
        .num_lists = 1,
        .lists = {hk_check_key_list(&call, HK_KEY_NAMES("keys"), &keys, cache.view, rows)},
        .unions = {unions.view}};
    hk_check_size(&call, "heads", args.heads, 1, HK_MAX_GROUP_ROWS);
    const hk_device *device = rows > 0 ? hk_current_device(&call) : NULL;
    if (!device)
        return hk_end(&call);
    params.token_runs = (int32_t)hk_min(hk_ceil_div(args.heads, HK_RUN_ROWS), MAX_GROUP_TOKENS);
    params.group_tokens = (int32_t)group_tokens_for(device, params.token_runs, keys.request_rows);
    launch_unite(&call, &params);
    return hk_end(&call);
}

/* Of all rows of a list. Never less for more rows or slots. */
static int64_t wanted_words(const hk_attention_params *params, int list) {
    const int64_t rows = params->rows.count, width = union_width(params->lists[list].width);
    return params->lists[list].is_ragged ? width + rows * union_width(1) : rows * width;
}

static int64_t workspace_words(const hk_attention_params *params) {
    const int64_t most = hk_max(params->rows.count, UNION_ROWS) * UNION_ROW_WORDS;
    const int64_t second = params->num_lists > 1 ? hk_min(wanted_words(params, 1), most) : 0;
    return hk_min(hk_min(wanted_words(params, 0), most) + second, most);
}

/* Gives the unions that the caller has not kept their shares of `words`, and returns them. */
static hk_unite_keys_params place_missing_unions(char *memory, int64_t words,
                                                 hk_attention_params *params) {
    const int64_t rows = params->rows.count;
    hk_unite_keys_params missing = {.rows = params->rows,
                                    .group_tokens = params->union_tokens.value,
                                    .token_runs = params->token_runs.value};
    const int64_t spare = words / rows - params->num_lists * (int64_t)HK_UNION_HEADER_WORDS;
    const double wanted = (double)wanted_words(params, 0) +
                          (params->num_lists > 1 ? (double)wanted_words(params, 1) : 0);
    for (int i = 0; i < params->num_lists; i++) {
        if (params->unions[i].dtype)
            continue;
        const int64_t width = HK_UNION_HEADER_WORDS +
                              (int64_t)((double)spare * ((double)wanted_words(params, i) / wanted));
        params->unions[i] = (hk_view){memory, {4 * width, 4}, .dtype = HIPKV_INT32};
        memory = memory ? memory + 4 * width * rows : NULL;
        missing.lists[missing.num_lists] = params->lists[i];
        missing.unions[missing.num_lists++] = params->unions[i];
    }
    return missing;
}

/* The first pass, which reads the unions in place of the lists. */
static hk_attention_params as_united(hk_attention_params params) {
    params.source = HK_UNITED_KEYS;
    for (int i = 0; i < params.num_lists; i++)
        params.lists[i].entries = params.unions[i];
    return params;
}

/* Only the device knows if the rows do share their keys. So the time that it takes to find out must
 * be a small part of the call's. */
static bool is_worth_trying(const hk_device *device, const hk_attention_params *params,
                            const hk_sharing *sharing, const hk_attention_choice *united,
                            const hk_attention_choice *listed) {
    /* On an H100, beside the launches: a compute unit's time for each row, and for each of its
     * keys. */
    const float row_ns = 2000, key_ns = 0.8F, rows = (float)params->rows.count;
    float units_ns = rows * row_ns;
    for (int i = 0; i < params->num_lists; i++)
        if (!sharing->unions[i].dtype)
            units_ns +=
                key_ns * (float)params->lists[i].width * (params->lists[i].is_ragged ? 1 : rows);
    const float trial_ns = 11 * listed->costs->combine_ns + units_ns / (float)device->compute_units;
    return trial_ns < 0.13F * listed->ns && united->ns + trial_ns < 0.9F * listed->ns;
}

static float key_ns_of(const hk_attention_choice *c) {
    return c->costs->kernels[c->kernel_index].key_ns * (float)c->query_tiles;
}

void hk_run_shared_attention(hk_call *call, const hipkv_sparse_mla_args *args,
                             const hk_sharing *sharing, hk_attention_params *params) {
    const hk_device *device = params->rows.count > 0 ? hk_current_device(call) : NULL;
    if (!device)
        return;
    hk_attention_workspace workspace = {.partial_bytes = hk_partial_bytes_for(args, params)};
    const int64_t partial_bytes = hk_min(workspace.partial_bytes, MAX_SHARED_PARTIAL_BYTES);
    const int64_t words = workspace_words(params);
    workspace.memory = hk_claim_workspace(
        call,
        (size_t)(HK_RECORD_BYTES + hk_max(workspace.partial_bytes, partial_bytes + 4 * words)));
    params->union_tokens =
        hk_divisor_of(group_tokens_for(device, params->token_runs.value, sharing->request_rows));
    const hk_attention_choice listed =
        hk_choose_attention(call, args, params, workspace.partial_bytes);
    const bool may_share = listed.kernel && params->union_tokens.value > 1 &&
                           !(args->flags & HIPKV_SPARSE_MLA_BATCH_INVARIANT);
    hk_attention_params first = as_united(*params);
    const hk_attention_choice united =
        may_share ? hk_choose_attention(call, args, &first, partial_bytes) : listed;
    if (!may_share ||
        !(args->variant || is_worth_trying(device, params, sharing, &united, &listed))) {
        hk_launch_attention(call, hk_schedule_attention(call, args, &listed, workspace, params));
        return;
    }

    workspace.partial_bytes = partial_bytes;
    params->unions[0] = sharing->unions[0];
    params->unions[1] = sharing->unions[1];
    params->most_union_share =
        args->variant ? 1 : fminf(0.9F * key_ns_of(&listed) / key_ns_of(&united), 1);
    hk_unite_keys_params missing = place_missing_unions(
        workspace.memory ? workspace.memory + HK_RECORD_BYTES + partial_bytes : NULL, words,
        params);
    first = as_united(*params);
    const hk_attention_pass first_pass =
        hk_schedule_attention(call, args, &united, workspace, &first);
    const hk_attention_choice rest = hk_choose_attention(call, args, params, partial_bytes);
    const hk_attention_pass second_pass =
        hk_schedule_attention(call, args, &rest, workspace, params);
    launch_unite(call, &missing);
    hk_launch_attention(call, first_pass);
    hk_launch_attention(call, second_pass);
    call->plan.kernel = united.kernel->kernel.name;
}
