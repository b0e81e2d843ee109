/* The two operations that make a dense table ragged. */
#include <hipkv/indices.h>

#include "core/block_table.h"
#include "params/step/pack_table.h"

static void pack(hk_call *call, hk_pack_table_params *params, const char *packed_name,
                 const hipkv_tensor *packed, const hipkv_tensor *indptr) {
    const int64_t rows = params->rows.count;
    const hk_tensor entries =
        hk_check_tensor(call, packed_name, packed, HK_INDEX_TYPES | HK_OUTPUT, HK_SHAPE(HK_ANY));
    hk_check_limit(call, "the number of columns", params->table.num_columns, HK_PACK_MAX_COLUMNS);
    params->packed = entries.view;
    params->capacity = (int32_t)entries.shape[0];
    if (rows == 0 && !indptr->data)
        return;
    params->indptr = hk_check_index_vector(call, "indptr", indptr, HK_OUTPUT, rows + 1);
    hk_launch(call, &hk_pack_indptr_kernel, 1, params);
    hk_launch(call, &hk_pack_entries_kernel, rows, params);
}

hipkv_status hipkv_pack_indices(const hipkv_pack_indices_args *given, const hipkv_launch *launch) {
    hipkv_pack_indices_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const hk_tensor indices =
        hk_check_tensor(&call, "indices", &args.indices, HK_INDEX_TYPES, HK_SHAPE(HK_ANY, HK_ANY));
    const int64_t rows = indices.shape[0];
    hk_check_size(&call, "num_slots", args.num_slots, 0, HIPKV_MAX_SLOTS);
    const hipkv_block_table table =
        HIPKV_MAKE(hipkv_block_table, .pages = args.indices, .page_size = 1,
                   .num_pages = (int32_t)args.num_slots);
    hk_pack_table_params params = {.entry_fault = HIPKV_FAULT_SLOT};
    params.rows = hk_check_rows(&call, rows, args.live_count);
    params.table = hk_check_block_table(&call, "indices", &table, rows);
    params.lengths = hk_check_index_vector(&call, "lengths", &args.lengths, 0, rows);
    pack(&call, &params, "packed", &args.packed, &args.indptr);
    return hk_end(&call);
}

hipkv_status hipkv_list_pages(const hipkv_list_pages_args *given, const hipkv_launch *launch) {
    hipkv_list_pages_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const hk_tensor seq_lens =
        hk_check_tensor(&call, "seq_lens", &args.seq_lens, HK_INDEX_TYPES, HK_SHAPE(HK_ANY));
    const int64_t requests = seq_lens.shape[0];
    hk_pack_table_params params = {.lengths = seq_lens.view, .entry_fault = HIPKV_FAULT_PAGE};
    params.rows = hk_check_rows(&call, requests, args.live_count);
    params.table = hk_check_block_table(&call, "table", args.table, requests);
    params.last_page_lens = hk_check_index_vector(&call, "last_page_lens", &args.last_page_lens,
                                                  HK_OUTPUT | HK_OPTIONAL, requests);
    pack(&call, &params, "pages", &args.pages, &args.indptr);
    return hk_end(&call);
}
