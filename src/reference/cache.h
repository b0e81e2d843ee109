/* The cache formats, from their documented layouts. Addresses are the device's. */
#ifndef HK_REFERENCE_CACHE_H
#define HK_REFERENCE_CACHE_H

#include "reference/access.h"

/* In bytes, but for `group_width`. The plain format has zeros. */
typedef struct format_layout {
    int64_t row;       /* without scales that lie apart */
    int64_t rope_at;   /* in the row; 0 if that part is codes too */
    int64_t scales_at; /* in the row; 0 if they follow the page's rows */
    int64_t scales;    /* of a row, with their padding */
    int64_t zeros;     /* at the end of the row */
    int group_width;   /* the codes that share a scale */
    bool has_e8m0;     /* else its scales are fp32 */
    bool has_e2m1;     /* or, with these codes, e4m3 */
    float least_amax;  /* the default */
    int64_t page_multiple;
} format_layout;
format_layout layout_of(hipkv_format format);
/* The default stride of pages whose rows and scales take `bytes`. */
int64_t padded_page(hipkv_format format, int64_t bytes);

int64_t cache_slots(const hipkv_cache *cache);
size_t cache_bytes(const hipkv_cache *cache);
size_t cache_row_bytes(const hipkv_cache *cache);
char *cache_row(const hipkv_cache *cache, int64_t slot);

char *cache_row_scales(const hipkv_cache *cache, int64_t slot);
/* Those of its bytes that follow the page's rows. */
size_t cache_bytes_apart(const hipkv_cache *cache);
/* The columns that have scales of the row's own. */
int cache_scaled_columns(const hipkv_cache *cache);
/* It must be exact, unless it is rounded to e4m3. */
void set_cache_scale(const hipkv_cache *cache, int64_t slot, int group, float scale);

/* Where an element is stored, as what, and under which scale. */
char *cache_element(const hipkv_cache *cache, int64_t slot, int column);
hipkv_dtype cache_element_dtype(const hipkv_cache *cache, int column);
float cache_element_scale(const hipkv_cache *cache, int64_t slot, int column);

/* The element as stored. */
double cache_code(const hipkv_cache *cache, int64_t slot, int column);
void set_cache_code(const hipkv_cache *cache, int64_t slot, int column, double value);

/* The element times its scale, in fp32. */
float cache_value(const hipkv_cache *cache, int64_t slot, int column);

#endif
