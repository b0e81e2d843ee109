/* Dense attention, as the sparse call that lists each query's slots. */
#ifndef HK_REFERENCE_DENSE_MLA_H
#define HK_REFERENCE_DENSE_MLA_H

#include "reference/sparse_mla.h"

/* The slots that a row sees, from the mirrors. It notes the faults of the row's request, and
 * returns the count. With null `slots` it only counts. */
int64_t list_dense_keys(const hipkv_dense_mla_args *args, const hipkv_launch *launch, int64_t row,
                        int32_t *slots);

/* Those of all rows, in new mirrors. Call it before mirror_upload. */
hipkv_keys list_dense_rows(const hipkv_dense_mla_args *args);

/* The same queries and outputs, with these keys. */
hipkv_sparse_mla_args as_sparse_mla(const hipkv_dense_mla_args *args, const hipkv_keys *keys);

/* As sparse_mla_difference, add_sparse_mla_workspace and mirror_run_sparse_mla. */
const char *dense_mla_difference(const hipkv_dense_mla_args *args, const hipkv_keys *keys,
                                 const hipkv_launch *launch);
const char *add_dense_mla_workspace(const hipkv_dense_mla_args *args, hipkv_launch *launch);
const char *mirror_run_dense_mla(const hipkv_dense_mla_args *args, hipkv_launch *launch);

#endif
