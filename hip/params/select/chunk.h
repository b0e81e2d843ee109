/* `select` scores as many rows as its workspace holds, and then chooses from them. */
#ifndef HK_PARAMS_SELECT_CHUNK_H
#define HK_PARAMS_SELECT_CHUNK_H

#include <hipkv/address.h>

typedef struct hk_chunk {
    int32_t first_row, end_row;
    int64_t row_bytes; /* from one row's scores to the next's */
} hk_chunk;

/* In the workspace, where the device sizes the chunks by the rows' real lengths. The scores' kernel
 * fills it in. */
typedef struct hk_progress {
    hk_chunk first;
    uint32_t taken, finished; /* of the tasks of the later chunks */
} hk_progress;

/* Of a row of four-byte elements. Rows start on cache lines if the workspace does. */
HIPKV_INLINE int64_t hk_workspace_row_bytes(int64_t columns) {
    return (columns + 31) / 32 * 128;
}

#endif
