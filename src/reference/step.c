#include "reference/reference.h"

REFERENCE(advance_step) {
    const int64_t live = count_live(args->live_count, args->sampled.shape[0]);
    const int64_t most = args->sampled.rank == 2 ? args->sampled.shape[1] : INT32_MAX;
    for (int64_t i = 0; i < args->seq_lens.shape[0]; i++) {
        const int64_t length = i < live ? get_index(&args->seq_lens, i, 0) : -1;
        int64_t gained = length < 0            ? 0
                         : args->accepted.rank ? get_index(&args->accepted, i, 0)
                                               : 1;
        if (gained > 0 && (gained > most || length > INT32_MAX || length + gained > INT32_MAX)) {
            note_fault(launch, HIPKV_FAULT_LENGTH, i, 0);
            gained = 0;
        }
        if (gained > 0) {
            const int64_t position = length + gained - 1;
            set_index(&args->seq_lens, i, 0, length + gained);
            set_index(&args->tokens, i, 0, get_index(&args->sampled, i, gained - 1));
            set_index(&args->positions, i, 0, position);
            set_index(&args->slots, i, 0, table_slot(args->table, i, position, launch, i, 0));
        } else if (args->flags & HIPKV_ADVANCE_RESET_PADDING) {
            set_index(&args->tokens, i, 0, 0);
            set_index(&args->positions, i, 0, 0);
            set_index(&args->slots, i, 0, -1);
        }
    }
}

static void map_token(const hipkv_slot_mapping_args *args, int64_t token, int64_t request,
                      int64_t position, int64_t slot) {
    if (args->table)
        set_index(&args->slots, token, 0, slot);
    if (args->positions.rank)
        set_index(&args->positions, token, 0, position);
    if (args->requests.rank)
        set_index(&args->requests, token, 0, request);
}

/* A bad range costs the other requests nothing here. The kernel may leave some of them out. */
REFERENCE(slot_mapping) {
    const int64_t tokens = (args->table ? &args->slots : &args->positions)->shape[0],
                  requests = args->seq_lens.shape[0];
    const hipkv_tensor *indptr = &args->query_indptr;
    for (int64_t token = 0; token < tokens; token++)
        map_token(args, token, -1, 0, -1);
    for (int64_t r = 0; tokens && r < count_live(args->live_count, requests); r++) {
        const int64_t length = get_index(&args->seq_lens, r, 0), each = tokens / requests;
        const int64_t begin = indptr->rank ? get_index(indptr, r, 0) : r * each;
        const int64_t end = indptr->rank ? get_index(indptr, r + 1, 0) : begin + each;
        if (end < 0)
            continue;
        if (begin < 0 || begin > end || end > tokens || length > INT32_MAX ||
            (length >= 0 && length < end - begin)) {
            note_fault(launch, HIPKV_FAULT_LENGTH, r, 0);
            continue;
        }
        for (int64_t token = begin; token < end && length >= 0; token++) {
            const int64_t position = length - (end - token);
            map_token(args, token, r, position,
                      args->table ? table_slot(args->table, r, position, launch, r, token - begin)
                                  : -1);
        }
    }
}

REFERENCE(slice_table) {
    const hipkv_tensor *slices = &args->slices;
    for (int64_t i = 0; i < 3 * slices->shape[1]; i++)
        set_index(slices, i % 3, i / 3, 0);
    int64_t count = 0, next_slot = -1;
    for (int64_t token = 0; token < count_live(args->live_count, args->slots.shape[0]); token++) {
        const int64_t slot = get_index(&args->slots, token, 0);
        const bool continues = slot == next_slot && slot % args->page_size != 0;
        next_slot = -1;
        if (!is_in_range(slot, HIPKV_MAX_SLOTS, launch, HIPKV_FAULT_SLOT, token, 0))
            continue;
        if (!continues) {
            if (!is_in_range(count, slices->shape[1], launch, HIPKV_FAULT_LENGTH, token, 0))
                continue;
            set_index(slices, 0, count, slot);
            set_index(slices, 1, count++, token);
        }
        set_index(slices, 2, count - 1, get_index(slices, 2, count - 1) + 1);
        next_slot = slot + 1;
    }
    if (args->count.data)
        set_index(&args->count, 0, 0, count);
}
