/* What the references of writers and gathers share. */
#ifndef HK_REFERENCE_CONVERT_H
#define HK_REFERENCE_CONVERT_H

#include "reference/access.h"

/* An element in host memory, which stands for its value times its scale. */
typedef struct stored_number {
    hipkv_dtype dtype;
    void *host; /* null is padding, which reads as zero */
    bool is_scaled;
    float scale;
    bool is_e2m1;
    int column; /* of such a code */
} stored_number;

stored_number tensor_number(const hipkv_tensor *tensor, int64_t i, int64_t j, int64_t k);

/* `flags` are HIPKV_WRITE_*. */
void convert_number(stored_number from, stored_number to, uint32_t flags);

/* The scale that a writer makes for this group, in fp8 of this type. */
float scale_for_numbers(const stored_number *group, int count, hipkv_dtype dtype,
                        hipkv_scaling scaling);

/* Each gives a live row's slot, or -1. */
int64_t written_slot(const hipkv_tensor *slots, uint32_t flags, int64_t reserved_slot,
                     int64_t bound, const hipkv_launch *launch, int64_t row);
int64_t gathered_slot(const hipkv_tensor *slots, const hipkv_sequences *sequences,
                      int32_t page_size, int64_t num_pages, const hipkv_launch *launch, int64_t row,
                      int64_t rows);

/* A live row's position, or -1. A group of tokens has that of its first. */
int64_t rotation_position(const hipkv_rotation *rotation, const hipkv_launch *launch, int64_t row,
                          int64_t group_size);

/* A tensor of two dimensions has one head a row. */
void read_values(const hipkv_tensor *tensor, int64_t row, int64_t head, float *values);

/* These change a row in place, and only the first rounds to anything but fp32. */
void round_values(hipkv_dtype dtype, float *values, int64_t width);
void normalize_values(const hipkv_norm *norm, float *values, int64_t width);
/* Zeros for a negative position. */
void rotate_values(const hipkv_rotation *rotation, int64_t position, float *values, int64_t width);
/* The same at the row's rotation_position. False if that is padding. */
bool rotate_group(const hipkv_rotation *rotation, const hipkv_launch *launch, int64_t row,
                  int64_t group_size, float *values, int64_t width);

/* What the rotation's inverse makes of a column that turns, at a position that is not padding:
 * own * head[column] + partner * head[column ^ 1]. */
typedef struct pair_weights {
    double own, partner;
} pair_weights;
pair_weights inverse_weights(const hipkv_rotation *rotation, int64_t position, int64_t column,
                             int64_t width);

void write_mla_row(const hipkv_cache *cache, int64_t slot, const float *values,
                   hipkv_scaling scaling);

#endif
