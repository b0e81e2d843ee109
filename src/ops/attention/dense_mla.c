#include <hipkv/dense_attention.h>

#include "core/block_table.h"
#include "ops/attention/queries.h"
#include "ops/attention/schedule.h"

enum { MAX_REQUESTS = 1 << 24, MAX_ROWS = 1 << 30 };

static void check_requests(hk_call *call, const hipkv_dense_mla_args *args,
                           hk_attention_params *params) {
    hk_paged_keys *paged = &params->paged;
    paged->has_last_page_lens = hk_is_given(&args->last_page_lens);
    HK_REQUIRE(call, hk_is_given(&args->seq_lens) != paged->has_last_page_lens,
               "seq_lens and last_page_lens are both %s; expected one of them",
               paged->has_last_page_lens ? "set" : "missing");
    const hk_tensor lengths =
        hk_check_tensor(call, paged->has_last_page_lens ? "last_page_lens" : "seq_lens",
                        paged->has_last_page_lens ? &args->last_page_lens : &args->seq_lens,
                        HK_INDEX_TYPES, HK_SHAPE(HK_ANY));
    const int64_t requests = lengths.shape[0], rows = params->rows.count;
    hk_check_size(call, "requests", requests, 0, MAX_REQUESTS);
    hk_check_size(call, "rows", rows, 0, MAX_ROWS);
    paged->lengths = lengths.view;
    paged->requests = (int32_t)requests;
    paged->request_rows = (int32_t)hk_ceil_div(rows, hk_max(requests, 1));
    paged->query_indptr =
        hk_check_tensor(call, "query_indptr", &args->query_indptr, HK_INDEX_TYPES | HK_OPTIONAL,
                        HK_SHAPE(requests ? requests + 1 : HK_ANY))
            .view;
    HK_REQUIRE(call, paged->query_indptr.dtype || paged->request_rows * requests == rows,
               "q has %lld rows; expected as many for each of %lld requests, or a query_indptr",
               (long long)rows, (long long)requests);
    hk_check_size(call, "window", args->window, 0, INT32_MAX);
    paged->window = args->window ? (int32_t)args->window : INT32_MAX;
    paged->is_causal = !(args->flags & HIPKV_DENSE_MLA_NON_CAUSAL);
}

static void check_pages(hk_call *call, const hipkv_dense_mla_args *args, const hk_cache *cache,
                        hk_attention_params *params) {
    hk_paged_keys *paged = &params->paged;
    const bool is_ragged = hk_is_given(&args->page_indptr);
    const hk_table_view table =
        hk_check_cache_table(call, "table", args->table, is_ragged ? 1 : paged->requests,
                             cache->given.page_size, cache->given.num_pages);
    HK_REQUIRE(call, !is_ragged || table.num_requests == 1,
               "table.pages has %d rows; expected 1 with page_indptr", table.num_requests);
    HK_REQUIRE(call,
               !paged->has_last_page_lens || (is_ragged && table.round.value == table.interleave),
               "last_page_lens is set; expected it only with page_indptr, and with one rank");
    paged->table = table;
    paged->interleave = hk_divisor_of(table.interleave);
    hk_key_list *list = &params->lists[0];
    *list = (hk_key_list){cache->view, table.pages, .width = table.num_columns,
                          .is_ragged = is_ragged, .entry_bound = table.num_pages};
    list->entries.strides[0] *= !is_ragged;
    list->bounds =
        hk_check_tensor(call, "page_indptr", &args->page_indptr, HK_INDEX_TYPES | HK_OPTIONAL,
                        HK_SHAPE(paged->requests ? (int64_t)paged->requests + 1 : HK_ANY))
            .view;
}

hipkv_status hipkv_dense_mla(const hipkv_dense_mla_args *given, const hipkv_launch *launch) {
    hipkv_dense_mla_args args;
    hk_call call = HK_BEGIN(args, given,
                            HIPKV_DENSE_MLA_BATCH_INVARIANT | HIPKV_DENSE_MLA_POSITIVE_EMPTY_LSE |
                                HIPKV_DENSE_MLA_FP8_PRODUCTS | HIPKV_DENSE_MLA_NON_CAUSAL,
                            launch);
    const hipkv_sparse_mla_args common = {.flags = args.flags,
                                          .q = args.q,
                                          .q_rope = args.q_rope,
                                          .q_scale = args.q_scale,
                                          .sinks = args.sinks,
                                          .out = args.out,
                                          .lse = args.lse,
                                          .max_logit = args.max_logit,
                                          .softmax_scale = args.softmax_scale,
                                          .splits = args.splits,
                                          .variant = args.variant,
                                          .live_count = args.live_count};
    hk_attention_params params = hk_check_attention_output(&call, &common);
    params.source = HK_PAGED_KEYS;
    const hk_cache cache = hk_check_attention_cache(&call, "cache", args.cache, &params);
    check_requests(&call, &args, &params);
    check_pages(&call, &args, &cache, &params);
    hk_check_attention_queries(&call, &common, &cache.given, &params);
    hk_run_attention(&call, &common, &params);
    return hk_end(&call);
}
