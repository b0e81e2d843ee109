#include <string.h>

#include "reference/reference.h"

REFERENCE(slice_update) {
    const hipkv_cache *cache = args->cache;
    for (int64_t slice = 0; slice < count_live(args->live_count, args->slices.shape[1]); slice++) {
        const int64_t slot = get_index(&args->slices, 0, slice);
        const int64_t row = get_index(&args->slices, 1, slice);
        const int64_t length = get_index(&args->slices, 2, slice);
        if (slot < 0 || row < 0 || length <= 0)
            continue;
        if ((uint64_t)slot + (uint64_t)length > (uint64_t)cache_slots(cache))
            note_fault(launch, HIPKV_FAULT_SLOT, slice, 0);
        else if ((uint64_t)row + (uint64_t)length > (uint64_t)args->source.shape[0])
            note_fault(launch, HIPKV_FAULT_LENGTH, slice, 0);
        else
            for (int64_t i = 0; i < length; i++)
                for (int column = 0; column < args->source.shape[1]; column++)
                    memcpy(mirror_host(cache_element(cache, slot + i, column)),
                           host_element(&args->source, row + i, column, 0),
                           hipkv_dtype_size(cache->dtype));
    }
}
