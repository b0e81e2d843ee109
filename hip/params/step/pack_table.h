#ifndef HK_PARAMS_STEP_PACK_TABLE_H
#define HK_PARAMS_STEP_PACK_TABLE_H

#include "params/block_table.h"

enum { HK_PACK_MAX_COLUMNS = (1 << 23) - 1 };

/* Dense indices are packed as a table whose pages have one row. */
typedef struct hk_pack_table_params {
    hk_rows rows;
    hk_table_view table;
    hk_view lengths, packed, indptr, last_page_lens;
    int32_t capacity;
    hipkv_fault_kind entry_fault;
} hk_pack_table_params;

/* One block writes indptr; then a block a row copies. */
HK_EXTERN hk_kernel hk_pack_indptr_kernel, hk_pack_entries_kernel;

#endif
