/* A table in other forms: ragged, split, or transposed. */
#include "reference/reference.h"

/* How many of a sequence's tokens are this rank's, or more than any table holds. */
static int64_t owned_tokens(const hipkv_block_table *table, int64_t length) {
    if (length > INT32_MAX)
        return INT64_MAX;
    for (; length > 0; length--)
        if (table_local_position(table, length - 1) >= 0)
            return table_local_position(table, length - 1) + 1;
    return 0;
}

static void pack(const hipkv_list_pages_args *args, const hipkv_launch *launch,
                 hipkv_fault_kind entry_fault) {
    const hipkv_block_table *table = args->table;
    const int64_t rows = args->seq_lens.shape[0], live = count_live(args->live_count, rows);
    int64_t used = 0;
    if (args->indptr.data)
        set_index(&args->indptr, 0, 0, 0);
    for (int64_t row = 0; row < rows; row++) {
        int64_t left = row < live ? owned_tokens(table, get_index(&args->seq_lens, row, 0)) : 0;
        int64_t in_page = 0;
        for (int64_t column = 0; left > 0; column++, left -= in_page) {
            if (column == table->pages.shape[1] || used == args->pages.shape[0]) {
                note_fault(launch, HIPKV_FAULT_LENGTH, row, column);
                break;
            }
            const int64_t page = get_index(&table->pages, row, column);
            const bool is_real =
                is_in_range(page, table_page_bound(table), launch, entry_fault, row, column);
            set_index(&args->pages, used++, 0, is_real ? page : -1);
            in_page = left < table->page_size ? left : table->page_size;
        }
        set_index(&args->indptr, row + 1, 0, used);
        if (args->last_page_lens.rank)
            set_index(&args->last_page_lens, row, 0, in_page);
    }
}

REFERENCE(list_pages) {
    pack(args, launch, HIPKV_FAULT_PAGE);
}

REFERENCE(pack_indices) {
    const hipkv_block_table table = {
        .pages = args->indices, .page_size = 1, .num_pages = (int32_t)args->num_slots};
    pack(&(hipkv_list_pages_args){.table = &table,
                                  .seq_lens = args->lengths,
                                  .pages = args->packed,
                                  .indptr = args->indptr,
                                  .live_count = args->live_count},
         launch, HIPKV_FAULT_SLOT);
}

REFERENCE(split_pages) {
    const int64_t rows = args->out.shape[0], factor = args->factor;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t c = 0; c < args->out.shape[1]; c++) {
            const int64_t page = row < count_live(args->live_count, rows)
                                     ? get_index(&args->pages, row, c / factor)
                                     : -1;
            const bool is_real =
                is_in_range(page, INT32_MAX / factor, launch, HIPKV_FAULT_PAGE, row, c / factor);
            set_index(&args->out, row, c, is_real ? page * factor + c % factor : -1);
        }
}

REFERENCE(block_table_transform) {
    const int64_t live = count_live(args->live_count, args->pages.shape[0]);
    const int64_t entries = args->out.shape[0] * 128, heads = args->num_heads ? args->num_heads : 1;
    for (int64_t tile = 0; tile < args->out.shape[2]; tile++)
        for (int64_t j = 0; j < entries; j++) {
            const int64_t factor = entries / args->pages.shape[1];
            const int64_t page = tile < live ? get_index(&args->pages, tile, j / factor) : 0;
            const bool is_real = is_in_range(page, INT32_MAX / heads / factor, launch,
                                             HIPKV_FAULT_PAGE, tile, j / factor);
            *(int32_t *)host_element(&args->out, j / 128, j % 128, tile) =
                is_real ? (int32_t)((page * heads + args->head) * factor + j % factor) : -1;
        }
}
