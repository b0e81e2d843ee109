/* Each operation as the plainest loop. It takes the operation's own arguments, which must be valid,
 * and works on their mirrors: see mirror.h. It shares no arithmetic with the kernels. */
#ifndef HK_REFERENCE_REFERENCE_H
#define HK_REFERENCE_REFERENCE_H

#include "reference/block_table.h"
#include "reference/cache.h"

#define REFERENCE(operation)                                                                       \
    void reference_##operation(const hipkv_##operation##_args *args, const hipkv_launch *launch)

REFERENCE(advance_step);
REFERENCE(block_table_transform);
REFERENCE(index_to_slot);
REFERENCE(kpool_fit);
REFERENCE(list_pages);
REFERENCE(kv_get);
REFERENCE(kv_set);
REFERENCE(mla_convert);
REFERENCE(mla_get);
REFERENCE(mla_set);
REFERENCE(slice_update);
REFERENCE(copy_pages);
REFERENCE(copy_rows);
REFERENCE(zero_pages);
REFERENCE(pad_heads);
REFERENCE(unpad_heads);
REFERENCE(merge_attention);
REFERENCE(pack_indices);
REFERENCE(row_offsets);
REFERENCE(slice_table);
REFERENCE(slot_mapping);
REFERENCE(split_pages);
REFERENCE(window_slots);
REFERENCE(topk);
REFERENCE(top_blocks);
REFERENCE(mask_blocks);
REFERENCE(indexer_set);
REFERENCE(indexer_get);
REFERENCE(indexer_quantize);
REFERENCE(indexer_scores);
REFERENCE(select);
REFERENCE(compress);
REFERENCE(kpool_set);
REFERENCE(kpool_expand);

#endif
