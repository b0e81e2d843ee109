/* How the reference reads and writes its arguments: through their mirrors, an element at a time.
 * Indices past a tensor's rank are 0. */
#ifndef HK_REFERENCE_ACCESS_H
#define HK_REFERENCE_ACCESS_H

#include "harness/mirror.h"
#include "reference/numbers.h"

int64_t stride_of(const hipkv_tensor *tensor, int dimension);
char *device_element(const hipkv_tensor *tensor, int64_t i, int64_t j, int64_t k);
void *host_element(const hipkv_tensor *tensor, int64_t i, int64_t j, int64_t k);

/* Of an int32 or int64 tensor. */
int64_t get_index(const hipkv_tensor *tensor, int64_t i, int64_t j);
void set_index(const hipkv_tensor *tensor, int64_t i, int64_t j, int64_t value);

/* Of a floating-point tensor. */
double get_value(const hipkv_tensor *tensor, int64_t i, int64_t j, int64_t k);
void set_value(const hipkv_tensor *tensor, int64_t i, int64_t j, int64_t k, double value);

/* For results that need not be exact. Brings a row's elements from the device to the mirror, but
 * not the gaps between them: those are still checked. */
void accept_row(const hipkv_tensor *tensor, int64_t row);

/* 0 between two NaNs or equal infinities, and infinite between NaN and a number. */
double distance(double got, double expected);

/* One value in device memory, or 1 for null. */
float get_scale(const float *scale);

int64_t count_live(const int32_t *live_count, int64_t rows);

/* Keeps the lowest (row, column) in the launch's fault record, if it has one. */
void note_fault(const hipkv_launch *launch, hipkv_fault_kind kind, int64_t row, int64_t column);

/* Whether 0 <= index < bound. An index past the bound is a fault. */
bool is_in_range(int64_t index, int64_t bound, const hipkv_launch *launch, hipkv_fault_kind kind,
                 int64_t row, int64_t column);

#endif
