#include "ops/select/candidates.h"
#include "ops/select/indexer_scores.h"
#include "ops/select/kpool.h"
#include "ops/select/topk.h"
#include "params/select/later_chunks.h"

/* The workspace has this much besides the extents, unless one row alone needs more. */
enum { WORKSPACE_BYTES = 224 << 20, PROGRESS_BYTES = 128 };
/* Each block that sizes chunks reads the lengths of so many rows. */
enum { MOST_FITTED_ROWS = 1 << 15 };

typedef struct selection {
    hk_scores_params scoring;
    hk_topk_params topk;
    bool expands_pools;
} selection;

static void check_outputs(hk_call *call, const hipkv_select_args *args, selection *s) {
    const hk_visible_keys *visible = &s->scoring.visible;
    const int64_t rows = s->scoring.rows.count, k = call->status ? 1 : args->k;
    const uint32_t usage = HK_OUTPUT | HK_OPTIONAL;
    s->topk.chosen.ids = hk_check_tensor(call, "top_keys", &args->top_keys, HK_INDEX_TYPES | usage,
                                         HK_SHAPE(rows, k))
                             .view;
    s->topk.chosen.scores = hk_check_tensor(call, "top_scores", &args->top_scores,
                                            HK_TYPE(HIPKV_FP32) | usage, HK_SHAPE(rows, k))
                                .view;

    hk_expand_params *expansion = &s->topk.expansion;
    const int32_t log2_pool_size = s->expands_pools ? visible->ranges.log2_pool_size : 0;
    const int64_t least_width = HK_AT_LEAST(((k + 1) << log2_pool_size) - 1);
    const hk_tensor slots = hk_check_tensor(call, "slots", &args->slots, HK_INDEX_TYPES | usage,
                                            HK_SHAPE(rows, least_width));
    const bool has_slots = hk_is_given(&args->slots);
    const hk_tensor tokens =
        hk_check_tensor(call, "tokens", &args->tokens, HK_INDEX_TYPES | usage,
                        HK_SHAPE(rows, has_slots ? slots.shape[1] : least_width));
    expansion->ranges.log2_pool_size = log2_pool_size;
    const int64_t width = hk_max(slots.shape[1], tokens.shape[1]);
    hk_check_limit(call, "the width of a row of tokens", width, HIPKV_MAX_SCORES);
    expansion->width = (int32_t)width;
    expansion->slots = slots.view;
    expansion->tokens = tokens.view;
    expansion->counts = hk_check_index_vector(call, "lengths", &args->lengths, usage, rows);
    HK_REQUIRE(call, has_slots || !args->kv_table, "kv_table is set; expected slots with it");
    if (has_slots)
        expansion->table = hk_check_block_table(
            call, "kv_table", args->kv_table,
            visible->requests.dtype ? 0 : hk_count_requests(&visible->ranges, rows));

    const bool has_tokens = has_slots || tokens.view.dtype || expansion->counts.dtype;
    HK_REQUIRE(call, has_tokens || s->topk.chosen.ids.dtype || s->topk.chosen.scores.dtype,
               "no output is set; expected slots, tokens, lengths, top_keys or top_scores");
    expansion->k = has_tokens ? (int32_t)k : 0;
    expansion->is_usual = (!tokens.view.dtype || hk_is_dense_int32(&tokens.view)) &&
                          hk_is_dense_int32(&slots.view) &&
                          hk_is_dense_int32(&expansion->table.pages) &&
                          expansion->table.round.value == expansion->table.interleave;
    if (visible->table.round.value == visible->table.interleave)
        return;
    HK_SUPPORT(call, !has_tokens,
               "keys.table is one rank's share; expected only top_keys and top_scores with it");
    HK_SUPPORT(call, !args->first_keys && !args->latest_keys,
               "keys.table is one rank's share; expected no first_keys or latest_keys with it");
    s->expands_pools = false;
    *expansion = (hk_expand_params){.tokens = s->topk.chosen.ids,
                                    .table = visible->table,
                                    .k = s->topk.chosen.ids.dtype ? (int32_t)k : 0,
                                    .width = (int32_t)k,
                                    .makes_global = true};
    s->topk.chosen.ids = (hk_view){0};
}

/* The rows of `chunk`, at most, then take turns in the workspace for scores. */
static void launch_rows(hk_call *call, selection s, uint32_t flags, hk_chunk chunk,
                        char *topk_workspace) {
    s.scoring.chunk = s.topk.chunk = chunk;
    const hk_scores_variant *variant = hk_launch_scores(call, &s.scoring, flags);
    hk_launch_topk(call, s.topk, topk_workspace);
    if (variant && s.scoring.workspace_bytes) {
        const hk_later_chunks_params later = {s.scoring, s.topk};
        hk_launch(call, variant->later_chunks, s.scoring.resident_blocks, &later);
    }
}

/* A few chunks of many rows lose little even if the rows are far shorter than they may be. */
static bool suits_fixed_chunks(int64_t rows, int64_t fitting) {
    enum { MOST_CHUNKS = 4, LEAST_ROWS = 1024 };
    return rows <= fitting || (fitting >= LEAST_ROWS && rows <= MOST_CHUNKS * fitting);
}

/* The workspace holds scores, top-k's parts, the progress and the extents. */
static void launch_select(hk_call *call, selection s, uint32_t flags) {
    const int64_t rows = s.scoring.rows.count, columns = s.scoring.visible.ranges.columns;
    const int64_t row_bytes = hk_workspace_row_bytes(hk_max(columns, 1));
    const int64_t topk_bytes = hk_topk_workspace_bytes(rows, columns, s.topk.k);
    const int64_t room = hk_max(WORKSPACE_BYTES, row_bytes + topk_bytes + PROGRESS_BYTES);
    const int64_t bytes = hk_min(rows * row_bytes + topk_bytes, room);
    char *workspace = hk_claim_workspace(call, (size_t)bytes + rows * sizeof(hk_extent));
    /* The scores' kernel checks each row's range once, and top-k reads what it found. */
    s.topk.extents = s.scoring.extents = (hk_extent *)hk_workspace_at(workspace, bytes);
    s.topk.ranges.columns = (int32_t)columns;
    s.scoring.scores = s.topk.given.scores = (hk_view){workspace, {0, 4}, HIPKV_FP32, true};

    const int64_t scores_bytes = bytes - topk_bytes;
    int64_t step = hk_rows_in_chunk((int32_t)(scores_bytes / row_bytes), (int32_t)rows);
    if (!suits_fixed_chunks(rows, step)) {
        s.scoring.workspace_bytes = (uint32_t)(scores_bytes - PROGRESS_BYTES);
        s.topk.progress = s.scoring.progress =
            (hk_progress *)hk_workspace_at(workspace, s.scoring.workspace_bytes);
        step = MOST_FITTED_ROWS;
    }
    for (int64_t first = 0; first < rows && !call->status; first += step)
        launch_rows(call, s, flags,
                    (hk_chunk){(int32_t)first, (int32_t)hk_min(first + step, rows), row_bytes},
                    hk_workspace_at(workspace, scores_bytes));
}

/* Top-k takes each column's key as its id, and then does not expand. The workspace holds a chunk's
 * scores and ids, top-k's parts, the extents and the chosen keys. */
static void launch_among_blocks(hk_call *call, selection s, hk_block_lists lists, uint32_t flags) {
    const int64_t rows = s.scoring.rows.count, columns = hk_listed_columns(&lists), k = s.topk.k;
    const int64_t ids_offset = hk_workspace_row_bytes(hk_max(columns, 1));
    const int64_t row_bytes = 2 * ids_offset;
    const int64_t scores_bytes = hk_min(rows * row_bytes, hk_max(WORKSPACE_BYTES, row_bytes));
    const int64_t extents_offset = scores_bytes + hk_topk_workspace_bytes(rows, columns, k);
    const int64_t chosen_offset = extents_offset + rows * (int64_t)sizeof(hk_extent);
    char *workspace = hk_claim_workspace(call, (size_t)(chosen_offset + rows * k * 4));
    s.scoring.extents = (hk_extent *)hk_workspace_at(workspace, extents_offset);
    s.scoring.scores = s.topk.given.scores = (hk_view){workspace, {0, 4}, HIPKV_FP32, true};
    char *ids = hk_workspace_at(workspace, ids_offset);
    s.topk.given.ids = (hk_view){ids, {row_bytes, 4}, HIPKV_INT32, true};
    if (!s.topk.chosen.ids.dtype)
        s.topk.chosen.ids =
            (hk_view){hk_workspace_at(workspace, chosen_offset), {4 * k, 4}, HIPKV_INT32, false};
    s.topk.ranges = (hk_ranges){.rows_per_request = hk_divisor_of(1), .columns = (int32_t)columns};
    s.topk.is_sorted = !(flags & HIPKV_TOPK_ANY_ORDER);

    const int64_t step = scores_bytes / row_bytes;
    hk_check_row_chunks(call, rows, step);
    hk_check_expansion(call, &s.topk.expansion);
    for (int64_t first = 0; first < rows && !call->status; first += step) {
        s.scoring.chunk = s.topk.chunk =
            (hk_chunk){(int32_t)first, (int32_t)hk_min(first + step, rows), row_bytes};
        hk_launch_listed_scores(
            call,
            (hk_listed_scores_params){
                .scoring = s.scoring, .lists = lists, .fills_rest = true, .ids = (int32_t *)ids},
            flags);
        hk_launch_topk(call, s.topk, hk_workspace_at(workspace, scores_bytes));
    }
    if (s.topk.expansion.k)
        hk_launch_expansion(call, &s.topk.expansion, s.topk.chosen.ids, s.scoring.extents);
}

hipkv_status hipkv_select(const hipkv_select_args *given, const hipkv_launch *launch) {
    hipkv_select_args args;
    hk_call call = HK_BEGIN(args, given,
                            HIPKV_TOPK_BY_SCORE | HIPKV_TOPK_ANY_ORDER |
                                HIPKV_INDEXER_FP16_PRODUCTS | HIPKV_INDEXER_KEEP_POOLS,
                            launch);
    hk_check_size(&call, "k", args.k, 1, HIPKV_MAX_TOPK);
    hk_check_size(&call, "max_keys", args.max_keys, 0, HIPKV_MAX_SCORES);
    selection s = {.scoring = hk_check_scoring(&call, &args.query, &args.query_scales,
                                               &args.weights, args.keys, args.live_count,
                                               args.max_keys ? args.max_keys : INT64_MAX),
                   .expands_pools = !(args.flags & HIPKV_INDEXER_KEEP_POOLS)};
    /* Scores lie at their keys' own columns, so the cut could not count from a row's start. */
    if (args.max_keys && s.scoring.visible.ranges.starts.dtype)
        hk_fail(&call, HIPKV_ERROR_UNSUPPORTED, "max_keys is %d; expected 0 with keys.starts",
                args.max_keys);
    check_outputs(&call, &args, &s);
    s.topk.k = args.k;
    hk_check_topk_options(&call, args.flags, args.first_keys, args.latest_keys, &s.topk);
    const hk_block_lists lists =
        hk_check_scored_blocks(&call, &s.scoring, &args.blocks, args.block_size);
    HK_SUPPORT(&call, !lists.blocks.dtype || !(args.first_keys || args.latest_keys),
               "blocks is set; expected no first_keys or latest_keys with it");
    if (call.status)
        return hk_end(&call);
    s.topk.rows = s.topk.expansion.rows = s.scoring.rows;
    if (lists.blocks.dtype) {
        launch_among_blocks(&call, s, lists, args.flags);
        return hk_end(&call);
    }
    s.topk.lists_short_rows = !s.topk.is_by_score && !s.topk.chosen.scores.dtype;
    s.scoring.unscored = s.topk.lists_short_rows ? args.k : 0;
    launch_select(&call, s, args.flags);
    return hk_end(&call);
}
